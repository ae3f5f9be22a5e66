"""The progress-reporting interface, which keeps training independent of the terminal."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol, TypeVar

_Item = TypeVar("_Item")


class ProgressTracker(Protocol):
    def __call__(self, items: Iterable[_Item], label: str, total: int | None) -> Iterable[_Item]:
        """Yield `items`, reporting progress towards `total` under `label`."""


def ignore_progress(items: Iterable[_Item], label: str, total: int | None) -> Iterable[_Item]:
    return items
