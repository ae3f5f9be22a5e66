"""Exclusive use of a recording directory."""

from __future__ import annotations

import errno
import fcntl
import logging
import os
from pathlib import Path

log = logging.getLogger(__name__)


class DirectoryLock:
    """An `flock` on the directory itself: it holds under any path, and ends with the process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    @property
    def is_held(self) -> bool:
        """False also if the path now leads to another directory, as after a deletion or a mount."""
        return self._descriptor is not None and os.path.samestat(
            os.fstat(self._descriptor), self._path.stat()
        )

    def acquire(self) -> None:
        """Raises `BlockingIOError` if another rig holds the lock."""
        self.release()
        descriptor = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise BlockingIOError(errno.EAGAIN, "another rig is recording there") from None
        except OSError as error:
            log.warning("cannot lock %s: %s; let no other rig record there", self._path, error.strerror)
        self._descriptor = descriptor

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
