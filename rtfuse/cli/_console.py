"""Messages and progress, on standard error. Results go to standard output."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console

_MAX_DEFERRAL_S = 10.0

_Item = TypeVar("_Item")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints log lines above a progress bar or status line."""

    deferred_records: list[logging.LogRecord] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if record.levelno >= logging.WARNING:
                console.print(f"{record.levelname.lower()}: {self.format(record)}", style="yellow")
            elif self.deferred_records is None:
                console.print(self.format(record))
            else:
                self.deferred_records.append(record)
        except Exception:
            self.handleError(record)

    def flush_deferred(self) -> None:
        self.acquire()
        records, self.deferred_records = self.deferred_records or [], None
        for record in records:
            self.emit(record)
        self.release()


log_handler = _ConsoleHandler()


@contextmanager
def defer_log_messages() -> Iterator[None]:
    """Defer INFO lines for up to `_MAX_DEFERRAL_S`. An error drops them, so that it is the only line."""
    log_handler.deferred_records = []
    timer = threading.Timer(_MAX_DEFERRAL_S, log_handler.flush_deferred)
    timer.start()
    try:
        yield
        log_handler.flush_deferred()
    finally:
        timer.cancel()
        log_handler.deferred_records = None


def track_progress(items: Iterable[_Item], label: str, total: int | None) -> Iterator[_Item]:
    """Yield `items`, with a progress bar where a terminal can show one."""
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        yield from progress.track(items, total=total, description=label)
