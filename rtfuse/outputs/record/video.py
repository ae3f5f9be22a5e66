"""Video recording as fragmented MP4 segments, which stay playable when truncated."""

from __future__ import annotations

from collections.abc import Callable

from rtfuse.config.outputs import RecordConfig
from rtfuse.encode import h264
from rtfuse.encode.mux import MAX_GAP_NS, Mp4Muxer
from rtfuse.formats.recording.names import VIDEO_SUFFIX, format_utc_time
from rtfuse.frame import Packet
from rtfuse.outputs.record.directory import RecordingDirectory
from rtfuse.outputs.record.writer import SegmentWriter
from rtfuse.protocols import Reporter
from rtfuse.runtime.worker import KeyframeGate

_FRAGMENT_MS = 100  # a killed process loses at most this much plus one frame
_QUEUE_BYTES = 32 << 20


class VideoRecorder(SegmentWriter[Packet]):
    """A `Sink[Packet]`."""

    suffix = VIDEO_SUFFIX

    def __init__(
        self,
        config: RecordConfig,
        directory: RecordingDirectory,
        reporter: Reporter,
        request_keyframe: Callable[[], None],
    ) -> None:
        super().__init__("record", config, directory, reporter, _QUEUE_BYTES)
        self._request_keyframe = request_keyframe
        self._gate = KeyframeGate(reporter, "record.slow_disk")
        self._muxer: Mp4Muxer | None = None
        self._parameter_sets: list[bytes] = []
        self._last_captured_ns = 0
        self._has_long_gap = self._has_disk_error = False

    def start(self) -> None:
        super().start()
        self._request_keyframe()

    def write(self, packet: Packet, /) -> None:
        self._check_for_stall()
        if self._gate.admit_packet(packet, self._has_capacity(len(packet.data))):
            self._enqueue_if_recording(packet, len(packet.data))

    def _record_item(self, packet: Packet, /) -> None:
        self._has_long_gap |= packet.captured_ns - self._last_captured_ns > MAX_GAP_NS
        self._last_captured_ns = packet.captured_ns
        if packet.keyframe:
            self._start_segment_if_needed(packet)
        elif self._muxer and self._should_end_segment(packet.captured_ns):
            self._request_keyframe()
        if self._muxer:
            self._write_fragments(self._muxer.mux_packet(packet), buffered_count=1)
        elif self._has_disk_error:
            self._count_unwritten_as_lost()
        else:
            self._unwritten_count = 0  # recording begins at the first keyframe

    def _should_end_segment(self, captured_ns: int) -> bool:
        return self._has_long_gap or super()._should_end_segment(captured_ns)

    def _start_segment_if_needed(self, keyframe: Packet) -> None:
        parameter_sets = h264.extract_parameter_sets(keyframe.data)
        if (
            self._muxer
            and parameter_sets == self._parameter_sets
            and not self._should_end_segment(keyframe.captured_ns)
        ):
            return
        self._end_segment(buffered_count=1)
        self._set_segment_start(keyframe.captured_ns)
        self._parameter_sets, self._has_long_gap = parameter_sets, False
        self._muxer = Mp4Muxer(keyframe, _FRAGMENT_MS, format_utc_time(self._start_ns + self._utc_offset_ns))

    def _write_fragments(self, fragments: bytes, buffered_count: int) -> None:
        if fragments:
            self._write_parts([fragments])
            self._unwritten_count = buffered_count

    def _finish_recording(self) -> None:
        self._end_segment(buffered_count=0)

    def _end_segment(self, buffered_count: int) -> None:
        muxer, self._muxer, self._has_disk_error = self._muxer, None, False
        if muxer:
            self._write_fragments(muxer.close(), buffered_count)
        self._release_segment()

    def _handle_disk_error(self) -> None:
        """Discard the muxer. The next keyframe starts a new segment."""
        if self._muxer:
            self._muxer.close()
        self._muxer, self._has_disk_error = None, True
