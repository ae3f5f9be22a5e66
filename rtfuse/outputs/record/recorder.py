"""The video and raw recorders of a rig, started and stopped together."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack

from rtfuse.config.outputs import RecordConfig
from rtfuse.errors import RtfuseError
from rtfuse.frame import Packet
from rtfuse.outputs.record.directory import RecordingDirectory
from rtfuse.outputs.record.raw import RawRecorder
from rtfuse.outputs.record.video import VideoRecorder
from rtfuse.protocols import Reporter
from rtfuse.schema import RigSnapshot

SHUTDOWN_TIMEOUT_S = 12.0
"""The wait for a stalled disk. The rest of the rig must close within the remainder of `TimeoutStopSec`."""


class Recorder:
    """A `Sink[Packet]`. Only entering and exiting wait on the disk. Any thread may call the other methods."""

    def __init__(
        self, config: RecordConfig, rig: RigSnapshot, reporter: Reporter, request_keyframe: Callable[[], None]
    ) -> None:
        self._reporter = reporter
        self.directory = RecordingDirectory(config, reporter)
        self.video = VideoRecorder(config, self.directory, reporter, request_keyframe)
        self.raw = RawRecorder(config, self.directory, reporter, rig) if config.raw else None
        self._writers = (self.video, self.raw) if self.raw else (self.video,)

    def __enter__(self) -> Recorder:
        with ExitStack() as resources:
            resources.enter_context(self.directory)
            for writer in self._writers:
                resources.enter_context(writer)
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        deadline_s = time.monotonic() + SHUTDOWN_TIMEOUT_S
        with self._resources:
            for writer in self._writers:
                writer.begin_closing()
            blocked_writers = [writer for writer in self._writers if not writer.join_thread(deadline_s)]
            lost_count = sum(writer.discard_unwritten() for writer in blocked_writers)
            self.directory.begin_closing()
            if not self.directory.join_thread(deadline_s) or blocked_writers:
                loss = (
                    f"{lost_count} frames were not written" if lost_count else "the last files are not synced"
                )
                message = f"the disk of {self.directory.path} did not respond within {SHUTDOWN_TIMEOUT_S:g} s"
                self._reporter.report_failure(RtfuseError(f"{message}: {loss}; check the disk"))

    def write(self, packet: Packet, /) -> None:
        self.video.write(packet)

    def start(self) -> None:
        for writer in self._writers:
            writer.start()

    def stop(self) -> None:
        for writer in self._writers:
            writer.stop()

    def get_status(self) -> dict[str, object]:
        """Return the status: `recording` is the requested state, and `file` the segment being written."""
        segment = self.video.segment
        return {
            "recording": self.video.is_recording,
            "raw": self.raw is not None,
            "dir": str(self.directory.path),
            "file": segment.path.name if segment else None,
            "free_bytes": self.directory.free_bytes,
        }
