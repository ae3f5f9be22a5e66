"""The recording directory. Its thread syncs, closes and removes files, so that writers do not wait."""

from __future__ import annotations

import errno
import logging
import os
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rtfuse.config.outputs import RecordConfig
from rtfuse.errors import InputError
from rtfuse.formats.recording.names import format_segment_name, list_segments
from rtfuse.outputs.record.lock import DirectoryLock
from rtfuse.outputs.record.retention import RetentionPolicy
from rtfuse.outputs.record.space import LOW_SPACE_RESERVE_COUNT, DiskSpace, measure_disk_space
from rtfuse.protocols import Reporter
from rtfuse.runtime.threads import SinkThread

SYNC_INTERVAL_S = 1.0

_RETENTION_INTERVAL_S = 30.0
_MAX_SEGMENT_BYTES = 1 << 30  # well within FAT32, and small enough for retention to work with
_MIN_SEGMENTS_PER_DISK = 16
_LOW_SPACE_HINT = "remove files, or set max_gb under [record]"
_INVALID_PATH_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG)

log = logging.getLogger(__name__)


def _is_invalid_path(error: OSError) -> bool:
    """Return whether `error` is a mistake in `dir`. A dangling link may lead to a disk not yet mounted."""
    return error.errno in _INVALID_PATH_ERRNOS and not (
        error.errno == errno.EEXIST and not Path(error.filename).exists()
    )


class Segment:
    """A file being recorded. Its writer appends and finishes; the directory's thread syncs and closes it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size_bytes = 0
        self.is_finished = False
        self.disk_error: OSError | None = None
        self.file = path.open("xb", buffering=0)

    def append(self, parts: Sequence[bytes | memoryview]) -> None:
        """Append all of `parts` or none, so that the file always ends with a complete record or fragment."""
        if self.disk_error:
            raise self.disk_error
        try:
            for part in parts:
                unwritten = memoryview(part)
                while unwritten:
                    unwritten = unwritten[self.file.write(unwritten) :]
        except OSError:
            with suppress(OSError):
                self.file.truncate(self.size_bytes)
            raise
        self.size_bytes += sum(map(len, parts))


class RecordingDirectory(SinkThread):
    close_timeout_s = 0.15

    def __init__(self, config: RecordConfig, reporter: Reporter) -> None:
        super().__init__("disk", reporter)
        self.path = config.dir
        self.free_bytes: int | None = None
        """Updated every SYNC_INTERVAL_S. None while the disk is unavailable."""
        self.max_segment_bytes = _MAX_SEGMENT_BYTES
        self._config = config
        self._retention: RetentionPolicy | None = None
        self._mount_point: Path | None = None
        self._directory_lock = DirectoryLock(self.path)
        self._segments: list[Segment] = []
        self._state_lock = threading.Lock()  # guards `_directory_lock`, `_retention` and the numbering
        self._last_number = 0
        self._is_closed = self._is_over_quota = False
        self._wake_event = threading.Event()

    def __enter__(self) -> RecordingDirectory:
        """Raises `InputError` if `dir` is invalid or in use. A fault of the disk only delays recording."""
        try:
            self._open_disk()
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            if isinstance(error, BlockingIOError) or _is_invalid_path(error):
                self._directory_lock.release()
                raise InputError(
                    f"cannot record in {self.path}: {error.strerror}; change dir under [record]"
                ) from error
            if self._config.autostart:
                self._reporter.raise_alarm("record", self.describe_error(error))
            else:
                log.warning("%s", self.describe_error(error))
        return super().__enter__()

    def describe_error(self, error: OSError) -> str:
        remedy = "recording resumes when that is fixed"
        if error.errno == errno.EROFS and "INVOCATION_ID" in os.environ:
            remedy += " (under systemd, the unit's ReadWritePaths= must include it)"
        return f"cannot record in {self.path}: {error.strerror}; {remedy}"

    def report_write_error(self, error: OSError) -> None:
        """Make retention free space if `error` is an exceeded quota."""
        if error.errno == errno.EDQUOT:
            self._is_over_quota = True

    def begin_closing(self) -> None:
        super().begin_closing()
        self._wake_event.set()

    def create_segment(self, suffix: str, utc_ns: int, first_parts: Sequence[bytes | memoryview]) -> Segment:
        """Create a segment that contains `first_parts`, so that no empty file remains. Raises OSError."""
        self._check_disk()
        with self._state_lock:
            self._last_number = 1 + max(
                [self._last_number, *(existing.number for existing in list_segments(self.path))]
            )
            segment = Segment(self.path / format_segment_name(utc_ns, self._last_number, suffix))
            self._segments.append(segment)
        try:
            segment.append(first_parts)
        except OSError:
            segment.path.unlink(missing_ok=True)
            self.finish_segment(segment)
            raise
        return segment

    def finish_segment(self, segment: Segment) -> None:
        segment.is_finished = True
        self._wake_event.set()

    def _open_disk(self) -> DiskSpace:
        """Create and lock the directory where needed, and return the free space. Raises OSError."""
        try:
            with self._state_lock:
                # An unmounted mount point is a directory on the system disk, which must not fill up.
                if self._mount_point and not os.path.ismount(self._mount_point):
                    self._directory_lock.release()
                    raise OSError(errno.ENODEV, f"the disk at {self._mount_point} is no longer mounted")
                self.path.mkdir(parents=True, exist_ok=True)
                if not self._directory_lock.is_held:
                    self._lock_directory()
            space = measure_disk_space(self.path)
        except OSError:
            self.free_bytes = None
            raise
        self.free_bytes = space.free_bytes
        if self._config.max_gb and space.total_bytes:  # retention cannot remove a file that is open
            self.max_segment_bytes = min(_MAX_SEGMENT_BYTES, space.total_bytes // _MIN_SEGMENTS_PER_DISK)
        return space

    def _lock_directory(self) -> None:
        if self._is_closed:  # a writer that was abandoned at shutdown has resumed
            raise OSError(errno.ESHUTDOWN, "the rig has stopped")
        self._retention = None
        self._directory_lock.acquire()
        resolved_path = self.path.resolve()
        self._mount_point = next(filter(os.path.ismount, (resolved_path, *resolved_path.parents)))
        try:
            if self._config.max_gb or self._config.max_age_days:
                self._retention = RetentionPolicy(self._config)
        except OSError:
            self._directory_lock.release()
            raise

    def _check_disk(self) -> None:
        """Raise OSError if the directory is unavailable, or if only the reserve is free."""
        space = self._open_disk()
        if space.free_bytes < space.reserve_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _run(self) -> None:
        next_retention_s, is_last_iteration = 0.0, False
        try:
            while not is_last_iteration:
                is_last_iteration = self._is_closing
                is_retention_due = self._sync_segments() or time.monotonic() >= next_retention_s
                if is_retention_due:
                    next_retention_s = time.monotonic() + _RETENTION_INTERVAL_S
                self._maintain_disk(is_retention_due or is_last_iteration)
                if not self._is_closing and self._wake_event.wait(SYNC_INTERVAL_S):
                    self._wake_event.clear()
            if self._retention and self.free_bytes is not None:
                self._retention.save_ages()
        finally:
            with self._state_lock:
                self._is_closed = True
                self._directory_lock.release()

    def _maintain_disk(self, is_retention_due: bool) -> None:
        """Apply retention and update the space alarm. If the disk stays unusable, tell the writers."""
        try:
            space, has_freed_space = self._open_disk(), False
            is_nearly_full = not space.has_reserves(LOW_SPACE_RESERVE_COUNT)
            if is_retention_due or ((is_nearly_full or self._is_over_quota) and self._config.max_gb):
                has_freed_space = self._apply_retention()
            if has_freed_space or space.has_reserves(LOW_SPACE_RESERVE_COUNT + 1):
                self._reporter.clear_alarm("record.space")
            elif is_nearly_full:
                hint = "remove other files from it" if self._config.max_gb else _LOW_SPACE_HINT
                self._reporter.raise_alarm("record.space", f"the disk of {self.path} is nearly full; {hint}")
            self._check_disk()
        except OSError as error:
            for segment in self._segments.copy():
                segment.disk_error = segment.disk_error or error

    def _sync_segments(self) -> bool:
        """Sync every segment, pass errors to its writer, and return whether a finished one was closed."""
        closed_any = False
        for segment in self._segments.copy():
            is_finished = segment.is_finished
            try:
                self._sync_segment(segment)
            except OSError as error:
                segment.disk_error = error
            if is_finished:
                with suppress(OSError):
                    segment.file.close()
                self._segments.remove(segment)
                closed_any = True
        return closed_any

    def _sync_segment(self, segment: Segment) -> None:
        descriptor = segment.file.fileno()
        os.fsync(descriptor)
        # On a Jetson the page cache competes with the GPU for memory.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        if not os.path.samestat(os.fstat(descriptor), segment.path.stat()):
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        directory_descriptor = os.open(self.path, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems cannot sync a directory
                os.fsync(directory_descriptor)
        finally:
            os.close(directory_descriptor)

    def _apply_retention(self) -> bool:
        """Return whether retention has ensured that the disk is not nearly full."""
        has_freed_space = False
        try:
            with self._state_lock:  # a file being created is in both lists or in neither
                if not (retention := self._retention):
                    return False
                recorded_paths = [segment.path for segment in list_segments(self.path)]
                open_paths = {segment.path for segment in self._segments}
            is_over_quota = self._is_over_quota
            has_freed_space = retention.remove_expired(recorded_paths, open_paths, is_over_quota)
            if is_over_quota:  # writes that failed during the removal need no further space
                self._is_over_quota = False
        except FileNotFoundError:
            pass  # the writers report a lost disk
        except OSError as error:
            self._reporter.raise_alarm("record.retention", f"cannot remove old recordings: {error.strerror}")
        else:
            self._reporter.clear_alarm("record.retention")
        return has_freed_space
