"""Base classes that start and stop a sink's thread, and report its exceptions."""

from __future__ import annotations

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, TypeVar

from rtfuse.errors import RtfuseError
from rtfuse.protocols import Reporter

_Self = TypeVar("_Self", bound="SinkThread")
_Server = TypeVar("_Server", bound="ServerThread")


class SinkThread(ABC):
    """Entering starts `_run` on a new thread. `_run` must return soon after `_is_closing` becomes true.

    Any other end of the thread is reported as a failure, so to end early `_run` calls `begin_closing`.
    """

    close_timeout_s = 0.3
    """The join timeout. A thread that is still blocked on a dead disk or peer is then abandoned."""

    def __init__(self, name: str, reporter: Reporter) -> None:
        self._name = name
        self._reporter = reporter
        self._condition = threading.Condition()
        self._deadline_s: float | None = None
        self._thread = threading.Thread(target=self._run_and_report, name=f"rtfuse-{name}", daemon=True)

    def __enter__(self: _Self) -> _Self:
        self._thread.start()
        return self

    def begin_closing(self) -> None:
        """Start the close timeout without waiting, so that several sinks can close concurrently."""
        with self._condition:
            self._deadline_s = self._deadline_s or time.monotonic() + self.close_timeout_s
            self._condition.notify()

    def __exit__(self, *exc_info: object) -> None:
        self.begin_closing()
        assert self._deadline_s is not None
        self.join_thread(self._deadline_s)

    def join_thread(self, deadline_s: float) -> bool:
        """Wait for the thread until `deadline_s` on the monotonic clock, and return whether it has ended."""
        self._thread.join(deadline_s - time.monotonic())
        return not self._thread.is_alive()

    @property
    def _is_closing(self) -> bool:
        return self._deadline_s is not None

    def _run_and_report(self) -> None:
        try:
            self._run()
            if not self._is_closing:
                raise RtfuseError(f"thread {self._thread.name} ended while the rig was running")
        except BaseException as error:
            self._reporter.report_failure(error)
            self.begin_closing()

    @abstractmethod
    def _run(self) -> None: ...


class ServerThread(SinkThread):
    """Runs `_serve` in an event loop. It must return soon after `_sleep_unless_stopped` returns False."""

    def __enter__(self: _Server) -> _Server:
        self._stop_event = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(self._handle_loop_error)
        return super().__enter__()

    def begin_closing(self) -> None:
        super().begin_closing()
        self._call_in_loop(self._stop_event.set)

    def _call_in_loop(self, function: Callable[..., None], *args: object) -> None:
        """Schedule `function(*args)` on the event loop, from any thread."""
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(function, *args)

    async def _sleep_unless_stopped(self, duration_s: float) -> bool:
        """Sleep for `duration_s` and return True, or return False as soon as closing begins."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._stop_event.wait(), duration_s)
        return not self._stop_event.is_set()

    def _run(self) -> None:
        with closing(self._loop) as loop:
            try:
                loop.run_until_complete(self._serve())
            finally:
                loop.run_until_complete(_cancel_remaining_tasks())

    def _handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if isinstance(error, Exception) and not isinstance(error, OSError):
            self._handle_callback_error(error)
        elif error and not isinstance(error, Exception | asyncio.CancelledError):
            self._reporter.report_failure(error)

    @abstractmethod
    def _handle_callback_error(self, error: Exception) -> None:
        """Handle an unexpected exception from an event loop callback."""

    @abstractmethod
    async def _serve(self) -> None: ...


async def _cancel_remaining_tasks() -> None:
    remaining_tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in remaining_tasks:
        task.cancel()
    await asyncio.gather(*remaining_tasks, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_default_executor()
