"""Running slow jobs beside the fusion thread, within a fraction of one core."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rtfuse.runtime.alarms import AlarmTracker

# At a lower priority the thread could be descheduled while it holds the GIL, which stalls fusion too.
_NICENESS = 5


class BackgroundExecutor:
    """Runs one job at a time: on its own thread if `is_threaded`, else inline, which is reproducible."""

    def __init__(self, is_threaded: bool, reporter: AlarmTracker) -> None:
        self.stop_event = threading.Event()
        """Set by `close`. Long jobs poll it."""
        self._reporter = reporter
        self._idle_at_s = 0.0
        self._pool = ThreadPoolExecutor(1, "rtfuse-register", _lower_priority) if is_threaded else None

    @property
    def is_idle(self) -> bool:
        return time.monotonic() >= self._idle_at_s and not self.stop_event.is_set()

    def submit(self, job: Callable[[], float]) -> None:
        """Run `job`, which returns the fraction of a core that it may use on average.

        `is_idle` then stays false for long enough to keep within that fraction.
        """
        if self._pool is None:
            job()
        else:
            self._idle_at_s = float("inf")
            self._pool.submit(self._run_throttled, job)

    def _run_throttled(self, job: Callable[[], float]) -> None:
        start_s, start_cpu_s = time.monotonic(), time.thread_time()
        try:
            cpu_fraction = job()
        except BaseException as error:
            self._reporter.report_failure(error)
        else:
            self._idle_at_s = start_s + (time.thread_time() - start_cpu_s) / cpu_fraction

    def close(self) -> None:
        self.stop_event.set()
        if self._pool is not None:
            self._pool.shutdown()


def _lower_priority() -> None:
    if sys.platform == "linux":  # on other systems `nice` applies to the whole process
        os.nice(_NICENESS)
