"""The interfaces through which outputs inspect and control a running rig."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rtfuse.frame import FusedFrame, Image8

Json = dict[str, Any]


class Views(Protocol):
    """The named renderings of a frame. Any thread may call these methods."""

    @property
    def names(self) -> Sequence[str]:
        """The view names, starting with `fused`."""

    def render(self, view: str, frame: FusedFrame) -> Image8: ...

    def read(self, view: str, frame: FusedFrame, point: tuple[float, float] | None) -> Json:
        """Return temperature and polarization readings. Coordinates run from 0 to 1 across the view."""


class RigSettings(Protocol):
    """The part of the rig file that can change while the rig runs."""

    def current(self) -> Json: ...

    def change(self, patch: Mapping[str, Any]) -> None:
        """Apply a JSON merge patch, in which null restores a default. On `InputError` nothing changes."""

    def save(self) -> Path:
        """Write the changed keys to the rig file, and return its path."""


@dataclass(frozen=True, slots=True)
class RigControls:
    settings: RigSettings
    views: Views
    get_status: Callable[[Json], Json]
    """Returns the rig's status, given the value of its `outputs` key."""
    stop: Callable[[], None]
    """Stops the rig. Any thread may call it."""
