"""The base of the video and raw writers: start and stop, segment rotation, and disk error recovery."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import TypeVar

from rtfuse.config.outputs import RecordConfig
from rtfuse.outputs.record.directory import RecordingDirectory, Segment
from rtfuse.protocols import Reporter
from rtfuse.runtime.clocks import get_utc_offset_ns, is_clock_step
from rtfuse.runtime.worker import QueueWorker

STALL_TIMEOUT_S = 5.0

_Item = TypeVar("_Item")


class SegmentWriter(QueueWorker[_Item | None]):
    """Writes queued items to segments. A None in the queue marks where recording was stopped."""

    suffix: str

    def __init__(
        self,
        name: str,
        config: RecordConfig,
        directory: RecordingDirectory,
        reporter: Reporter,
        capacity: int,
    ) -> None:
        super().__init__(name, reporter, capacity)
        self.is_recording = config.autostart
        self.segment: Segment | None = None
        self._directory = directory
        self._segment_duration_ns = config.segment_s * 1e9
        self._start_ns = self._utc_offset_ns = 0
        self._unwritten_count = 0
        """The items that have left the queue, but are not yet in a file."""
        self._job_start_s: float | None = None

    def start(self) -> None:
        self.is_recording = True

    def stop(self) -> None:
        with self._condition:
            if self.is_recording:
                self.is_recording = False
                self._enqueue_job(None, 0)

    def discard_unwritten(self) -> int:
        """Empty the queue of a writer that is blocked at shutdown. Count and return the items lost."""
        with self._condition:
            lost_count = self._unwritten_count + sum(item is not None for item, _ in self._jobs)
            self._jobs.clear()
        if lost_count:
            self._reporter.count_drop(f"{self._name}.shutdown", lost_count)
        return lost_count

    def _enqueue_if_recording(self, item: _Item, cost: int) -> None:
        with self._condition:  # no item may be queued after a stop marker
            if self.is_recording and self._is_closing:
                self._reporter.count_drop(f"{self._name}.shutdown")
            elif self.is_recording:
                self._enqueue_job(item, cost)

    def _check_for_stall(self) -> None:
        """Raise or clear the stall alarm. Producers call this, since the writer's thread may be blocked."""
        job_start_s = self._job_start_s
        if job_start_s is not None and time.monotonic() - job_start_s > STALL_TIMEOUT_S:
            self._reporter.raise_alarm(
                f"{self._name}.stall", f"the disk of {self._directory.path} does not respond; check the disk"
            )
        else:
            self._reporter.clear_alarm(f"{self._name}.stall")

    def _process_job(self, item: _Item | None, /) -> None:
        self._job_start_s = time.monotonic()
        try:
            if item is None:
                self._finish_recording()
                if not self.is_recording:  # at shutdown the alarm stays, for the final report
                    self._reporter.clear_alarm(self._name)
            else:
                self._unwritten_count += 1
                self._record_item(item)
        except OSError as error:
            self._reporter.raise_alarm(self._name, self._directory.describe_error(error))
            self._release_segment()
            self._directory.report_write_error(error)
            self._count_unwritten_as_lost()
            self._handle_disk_error()
        self._job_start_s = None

    def _count_unwritten_as_lost(self) -> None:
        lost_count, self._unwritten_count = self._unwritten_count, 0
        self._reporter.count_drop(f"{self._name}.no_disk", lost_count)

    def _finalize(self) -> None:
        self._process_job(None)

    def _set_segment_start(self, captured_ns: int) -> None:
        self._start_ns, self._utc_offset_ns = captured_ns, get_utc_offset_ns()

    def _should_end_segment(self, captured_ns: int) -> bool:
        """A segment has one UTC offset, so a step of the clock ends it, as do its duration and size."""
        size_bytes = self.segment.size_bytes if self.segment else 0
        return (
            captured_ns - self._start_ns >= self._segment_duration_ns
            or size_bytes >= self._directory.max_segment_bytes
            or is_clock_step(get_utc_offset_ns() - self._utc_offset_ns)
        )

    def _write_parts(self, parts: Sequence[bytes | memoryview]) -> None:
        if self.segment:
            self.segment.append(parts)
        else:
            self.segment = self._directory.create_segment(
                self.suffix, self._start_ns + self._utc_offset_ns, parts
            )
            self._reporter.clear_alarm(self._name)

    def _release_segment(self) -> None:
        if self.segment:
            self._directory.finish_segment(self.segment)
        self.segment = None

    @abstractmethod
    def _record_item(self, item: _Item, /) -> None:
        """Write `item`, which `_unwritten_count` includes, and update that count. May raise OSError."""

    @abstractmethod
    def _finish_recording(self) -> None:
        """Flush buffered data and release the segment, when recording stops."""

    @abstractmethod
    def _handle_disk_error(self) -> None:
        """Prepare to start a new segment after an OSError."""
