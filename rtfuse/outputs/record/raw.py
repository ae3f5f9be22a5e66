"""Raw recording: every camera frame, and which were fused together. Uncompressed, to save CPU time."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rtfuse.config.outputs import RecordConfig
from rtfuse.formats.recording.names import RAW_SUFFIX
from rtfuse.formats.recording.records import (
    FrameKey,
    FrameRecord,
    HeadRecord,
    PairRecord,
    RigRecord,
    StreamRecord,
    get_frame_key,
    pack_record,
)
from rtfuse.frame import Frame, FrameSet, Role, StreamInfo
from rtfuse.outputs.record.directory import RecordingDirectory
from rtfuse.outputs.record.writer import SegmentWriter
from rtfuse.protocols import Reporter
from rtfuse.schema import RigSnapshot

_QUEUE_BYTES = 256 << 20  # a frame counts once by itself and once in each set
_RETRY_INTERVAL_S = 1.0

_Parts = list[bytes | memoryview]


@dataclass(frozen=True, slots=True)
class _RawItem:
    frames: Mapping[Role, Frame]
    captured_ns: int
    pair: PairRecord | None = None


class RawRecorder(SegmentWriter[_RawItem]):
    """A `Sink[FrameSet]` that also takes individual frames, fused or not. Any thread may write."""

    suffix = RAW_SUFFIX

    def __init__(
        self, config: RecordConfig, directory: RecordingDirectory, reporter: Reporter, rig: RigSnapshot
    ) -> None:
        super().__init__("record.raw", config, directory, reporter, _QUEUE_BYTES)
        self.rig = rig
        """Replace this snapshot when the settings or the calibration change."""
        self._session_id = uuid.uuid4().hex
        self._retry_at_s = 0.0
        self._written_snapshot: RigSnapshot | None = None
        self._streams: dict[Role, StreamInfo] = {}
        self._written_frame_keys: set[tuple[Role, FrameKey]] = set()

    def write_frame(self, role: Role, frame: Frame) -> None:
        self._enqueue_or_drop(_RawItem({role: frame}, frame.captured_ns))

    def write(self, frames: FrameSet, /) -> None:
        raw_frames = {role: preprocessed.raw for role, preprocessed in frames.frames.items()}
        keys = {role: get_frame_key(frame) for role, frame in raw_frames.items()}
        pair = PairRecord(captured_ns=frames.captured_ns, frames=keys, stale=sorted(frames.stale))
        self._enqueue_or_drop(_RawItem(raw_frames, frames.captured_ns, pair))

    def _enqueue_or_drop(self, item: _RawItem) -> None:
        self._check_for_stall()
        cost = 1024 + sum(frame.pixels.nbytes for frame in item.frames.values())
        if self._has_capacity(cost):
            self._enqueue_if_recording(item, cost)
        elif self.is_recording:
            self._reporter.count_drop("record.raw.slow_disk")

    def _record_item(self, item: _RawItem, /) -> None:
        if time.monotonic() < self._retry_at_s:
            self._count_unwritten_as_lost()
            return
        parts = (
            self._begin_segment(item.captured_ns)
            if not self.segment or self._should_end_segment(item.captured_ns)
            else []
        )
        if (rig := self.rig) is not self._written_snapshot:
            self._written_snapshot = rig
            sizes = {name: len(content) for name, content in rig.files.items()}
            parts += pack_record(
                RigRecord(settings=dict(rig.settings), file_bytes=sizes), b"".join(rig.files.values())
            )
        for role, frame in item.frames.items():
            parts += self._pack_if_new(role, frame)
        self._write_parts(parts + (pack_record(item.pair) if item.pair else []))
        self._unwritten_count = 0

    def _begin_segment(self, captured_ns: int) -> _Parts:
        self._release_segment()
        self._set_segment_start(captured_ns)
        self._written_snapshot = None
        self._streams.clear()
        self._written_frame_keys.clear()
        return pack_record(HeadRecord(take=self._session_id, utc_offset_ns=self._utc_offset_ns))

    def _pack_if_new(self, role: Role, frame: Frame) -> _Parts:
        if (role, get_frame_key(frame)) in self._written_frame_keys:
            return []
        self._written_frame_keys.add((role, get_frame_key(frame)))
        parts, previous_stream = [], self._streams.get(role)
        if previous_stream != frame.stream or previous_stream.settings != frame.stream.settings:
            self._streams[role] = frame.stream
            parts = pack_record(StreamRecord.from_stream_info(role, frame.stream))
        pixels = np.ascontiguousarray(frame.pixels, frame.pixels.dtype.newbyteorder("<"))
        record = FrameRecord.model_validate(
            {
                "role": role,
                "sequence": frame.sequence,
                "captured_ns": frame.captured_ns,
                "device_ns": frame.device_ns,
                "dtype": pixels.dtype.name,
                "shape": pixels.shape,
            }
        )
        return parts + pack_record(record, pixels.reshape(-1).view(np.uint8).data)

    def _finish_recording(self) -> None:
        self._release_segment()
        self._session_id = uuid.uuid4().hex

    def _handle_disk_error(self) -> None:
        self._retry_at_s = time.monotonic() + _RETRY_INTERVAL_S
