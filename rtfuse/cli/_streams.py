"""Standard streams that lose text, rather than raise or block, when their reader or disk has failed."""

from __future__ import annotations

import atexit
import io
import os
import queue
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn, TextIO

_MAX_QUEUED_WRITES = 1000
_DRAIN_TIMEOUT_S = 0.5


class _LossyFile(io.FileIO):
    """Discards what cannot be written. Each write is tried, so a log resumes once its disk has space."""

    def write(self, data: Any, /) -> int:
        unwritten = content = bytes(data)
        with suppress(OSError):
            while unwritten:
                unwritten = unwritten[os.write(self.fileno(), unwritten) :]
        return len(content)


class _QueuedFile(_LossyFile):
    """Writes on its own thread, and discards what exceeds `_MAX_QUEUED_WRITES` while that is blocked."""

    def __init__(self, descriptor: int, mode: str, closefd: bool) -> None:
        super().__init__(descriptor, mode, closefd)
        self._queue: queue.Queue[bytes] = queue.Queue(_MAX_QUEUED_WRITES)
        threading.Thread(target=self._write_queued, name="log", daemon=True).start()
        _queued_files.append(self)

    def write(self, data: Any, /) -> int:
        with suppress(queue.Full):
            self._queue.put_nowait(bytes(data))
        return len(data)

    def drain_queue(self) -> None:
        with self._queue.all_tasks_done:
            self._queue.all_tasks_done.wait_for(lambda: not self._queue.unfinished_tasks, _DRAIN_TIMEOUT_S)

    def _write_queued(self) -> None:
        while True:
            super().write(self._queue.get())
            self._queue.task_done()


_queued_files: list[_QueuedFile] = []


def _open_stream(file_class: type[_LossyFile], descriptor: int, original: TextIO | None) -> TextIO:
    encoding = original.encoding if original else "utf-8"
    file = file_class(descriptor, "w", closefd=False)
    return io.TextIOWrapper(file, encoding, "backslashreplace", write_through=True)


def protect_standard_error() -> None:
    """Make writes to `sys.stderr` never raise, and open /dev/null on any closed standard descriptor.

    Otherwise a recording could be given descriptor 2, and receive the messages of native libraries.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stderr = _open_stream(_LossyFile, 2, sys.stderr)


def queue_standard_streams() -> None:
    """Make writes to `sys.stdout` and `sys.stderr` never raise or block. For commands with no result."""
    sys.stdout = _open_stream(_QueuedFile, 1, sys.stdout)
    sys.stderr = _open_stream(_QueuedFile, 2, sys.stderr)
    atexit.register(_drain_queues)


def exit_immediately(status: int) -> NoReturn:
    """Flush the standard streams and exit with `status`, without finalizing the interpreter."""
    try:
        _drain_queues()
        sys.stdout.flush()
    finally:
        os._exit(status)


def _drain_queues() -> None:
    for file in _queued_files:
        file.drain_queue()
