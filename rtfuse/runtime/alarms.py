"""Active alarms and the first worker failure, reported from any thread."""

from __future__ import annotations

import logging
import threading

from rtfuse.errors import RtfuseError
from rtfuse.schema import mask_secrets

log = logging.getLogger(__name__)


class AlarmTracker:
    """Logs each alarm when its message changes and when it clears."""

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._lock = threading.Lock()
        self._alarms: dict[str, str] = {}

    def raise_alarm(self, name: str, message: str) -> None:
        message = mask_secrets(message)
        with self._lock:
            previous, self._alarms[name] = self._alarms.get(name), message
        if previous != message:
            log.warning("%s: %s", name, message)

    def clear_alarm(self, name: str) -> None:
        with self._lock:
            previous = self._alarms.pop(name, None)
        if previous is not None:
            log.info("%s: back to normal", name)

    def report_failure(self, error: BaseException) -> None:
        """Keep the first `error` for `raise_failure`, and show it as the alarm `failure`."""
        if not isinstance(error, Exception):  # on the main thread, SystemExit would pass for a normal exit
            cause, error = (
                error,
                RtfuseError(f"thread {threading.current_thread().name} ended with {error!r}"),
            )
            error.__cause__ = cause
        with self._lock:
            self.failure = self.failure or error
            message = str(error) if isinstance(error, RtfuseError) else f"{type(error).__name__} in a worker"
            self._alarms.setdefault("failure", mask_secrets(message))

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    @property
    def alarms(self) -> dict[str, str]:
        with self._lock:
            return dict(self._alarms)
