"""Reads raw recordings, reproducing the frames and frame sets of the live run."""

from __future__ import annotations

import io
import json
import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from rtfuse.errors import InputError
from rtfuse.formats.recording.names import RAW_SUFFIX, format_utc_time, list_segments
from rtfuse.formats.recording.records import (
    FORMAT_VERSION,
    MAGIC,
    PREFIX,
    RECORD_ADAPTER,
    FrameKey,
    FrameRecord,
    HeadRecord,
    PairRecord,
    Record,
    RigRecord,
    StreamRecord,
    get_frame_key,
)
from rtfuse.frame import Frame, Role, StreamInfo
from rtfuse.schema import RigSnapshot

_MAX_DESCRIPTION_BYTES = 1 << 20

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, eq=False)
class StoredFrame:
    """A frame whose pixels are still on disk."""

    record: FrameRecord
    stream: StreamInfo
    path: Path
    offset: int
    utc_ns: int
    """The capture time by the wall clock, as that read when the frame's file began."""

    @property
    def key(self) -> FrameKey:
        return self.record.sequence, self.record.captured_ns

    def load(self) -> Frame:
        record = self.record
        try:
            pixels = np.fromfile(self.path, record.dtype, math.prod(record.shape), offset=self.offset)
            pixels = pixels.reshape(record.shape)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path} changed while it was read; copy the recording first") from error
        return Frame(pixels, self.stream, record.sequence, record.captured_ns, record.device_ns)


@dataclass(frozen=True, slots=True, eq=False)
class StoredPair:
    frames: Mapping[Role, StoredFrame]
    captured_ns: int
    stale: frozenset[Role]


@dataclass(frozen=True, slots=True, eq=False)
class RawSet:
    """A `FrameSet` before preprocessing. Consecutive sets that share a frame share one `Frame` object."""

    frames: Mapping[Role, Frame]
    captured_ns: int
    stale: frozenset[Role]


@dataclass(frozen=True, slots=True)
class RecordingSummary:
    start_utc_ns: int
    duration_s: float
    pair_count: int
    frame_counts: Mapping[Role, int]
    rate_hz: Fraction
    """The frame rate of the fastest camera."""

    def __str__(self) -> str:
        frames = ", ".join(f"{count} {role}" for role, count in sorted(self.frame_counts.items()))
        start = format_utc_time(self.start_utc_ns)
        return f"{start}, {self.duration_s:.1f} s, {self.pair_count} pairs from {frames} frames"


@dataclass(frozen=True, slots=True)
class Take:
    """One raw recording session, from start to stop."""

    paths: tuple[Path, ...]
    utc_offset_ns: int
    """That of the first file. `StoredFrame.utc_ns` also follows later steps of the clock."""

    def read_rig_snapshot(self) -> RigSnapshot:
        """Return the session's last snapshot, which includes any registration found from the scene."""
        snapshot = RigSnapshot()
        for path in reversed(self.paths):
            for record, file in _iter_records(path):
                if isinstance(record, RigRecord):
                    files = {name: file.read(size) for name, size in record.file_bytes.items()}
                    snapshot = RigSnapshot(record.settings, files)
            if snapshot.settings:
                break
        return snapshot

    def iter_entries(self) -> Iterator[StoredFrame | StoredPair]:
        """Yield each frame once and each pair, in recording order, without reading pixels."""
        frames: dict[tuple[Role, FrameKey], StoredFrame] = {}
        for path in self.paths:
            previous_frames, frames = frames, {}
            streams: dict[Role, StreamInfo] = {}
            utc_offset_ns = self.utc_offset_ns
            try:
                for record, file in _iter_records(path, warn=True):
                    if isinstance(record, HeadRecord):
                        utc_offset_ns = record.utc_offset_ns
                    elif isinstance(record, StreamRecord):
                        streams[record.role] = record.to_stream_info()
                    elif isinstance(record, FrameRecord):
                        utc_ns = record.captured_ns + utc_offset_ns
                        frame = StoredFrame(record, streams[record.role], path, file.tell(), utc_ns)
                        frames[record.role, frame.key] = frame
                        if (record.role, frame.key) not in previous_frames:
                            yield frame
                    elif isinstance(record, PairRecord):
                        paired = {role: frames[role, key] for role, key in record.frames.items()}
                        yield StoredPair(paired, record.captured_ns, frozenset(record.stale))
            except KeyError:
                log.warning("%s is corrupt; reading stops at that record", path)

    def compute_summary(self) -> RecordingSummary:
        frame_counts: Counter[Role] = Counter()
        pair_count, rate_hz, first_ns, last_ns = 0, Fraction(0), 0, 0
        for entry in self.iter_entries():
            if isinstance(entry, StoredPair):
                pair_count += 1
                continue
            last_ns, rate_hz = entry.record.captured_ns, max(rate_hz, entry.stream.rate_hz)
            first_ns = first_ns if frame_counts else last_ns
            frame_counts[entry.record.role] += 1
        return RecordingSummary(
            first_ns + self.utc_offset_ns, (last_ns - first_ns) / 1e9, pair_count, frame_counts, rate_hz
        )

    def iter_pairs(self) -> Iterator[StoredPair]:
        return (entry for entry in self.iter_entries() if isinstance(entry, StoredPair))

    def frames(self) -> Iterator[tuple[Role, Frame]]:
        """Yield every frame of every camera, whether or not it was fused."""
        for entry in self.iter_entries():
            if isinstance(entry, StoredFrame):
                yield entry.record.role, entry.load()

    def sets(self) -> Iterator[RawSet]:
        """Yield the sets of frames that were fused together."""
        frames: dict[Role, Frame] = {}
        for pair in self.iter_pairs():
            loaded = {(role, get_frame_key(frame)): frame for role, frame in frames.items()}
            frames = {
                role: loaded.get((role, stored_frame.key)) or stored_frame.load()
                for role, stored_frame in pair.frames.items()
            }
            yield RawSet(frames, pair.captured_ns, pair.stale)


def find_takes(path: Path) -> list[Take]:
    """Return the sessions in a recording directory, oldest first, or the session in a single file."""
    try:
        paths = [path] if path.is_file() else _list_raw_files(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    sessions: dict[str, Take] = {}
    for segment_path in paths:
        head = next((record for record, _ in _iter_records(segment_path)), None)
        if isinstance(head, HeadRecord):
            session = sessions.get(head.take, Take((), head.utc_offset_ns))
            sessions[head.take] = Take((*session.paths, segment_path), session.utc_offset_ns)
        elif segment_path != path:
            log.warning("%s is corrupt and is skipped", segment_path)
    if not sessions:
        raise InputError(f"{path} holds no raw recording; make one with raw = true under [record]")
    return list(sessions.values())


def _list_raw_files(directory: Path) -> list[Path]:
    """List the raw files: those with their original names by number, then any renamed ones."""
    original_paths = dict.fromkeys(segment.path for segment in list_segments(directory))
    renamed = sorted(
        path for path in directory.iterdir() if path not in original_paths and path.name[0] != "."
    )
    return [path for path in (*original_paths, *renamed) if path.suffix == RAW_SUFFIX and path.is_file()]


def _iter_records(path: Path, warn: bool = False) -> Iterator[tuple[Record, io.BufferedReader]]:
    """Yield each complete record, with the file positioned at its payload."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while file.tell() < size:
                try:
                    record, end = _read_record(file, size)
                except InputError:
                    raise
                except ValueError:
                    if warn:
                        log.warning("%s is truncated or corrupt; reading stops at that record", path)
                    return
                yield record, file
                file.seek(end)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error


def _read_record(file: io.BufferedReader, size: int) -> tuple[Record, int]:
    magic, description_bytes, payload_bytes = PREFIX.unpack(file.read(PREFIX.size).ljust(PREFIX.size))
    end = file.tell() + description_bytes + payload_bytes
    if magic != MAGIC or description_bytes > _MAX_DESCRIPTION_BYTES or end > size:
        raise ValueError("incomplete record")
    description = json.loads(file.read(description_bytes))
    match description:
        case {"record": "head", "version": int(version)} if version > FORMAT_VERSION:
            raise InputError(f"{file.name} is a raw recording of version {version}; upgrade rtfuse")
    record = RECORD_ADAPTER.validate_python(description)
    expected_bytes = 0
    if isinstance(record, FrameRecord):
        expected_bytes = math.prod(record.shape) * np.dtype(record.dtype).itemsize
    elif isinstance(record, RigRecord):
        expected_bytes = sum(record.file_bytes.values())
    if payload_bytes != expected_bytes:
        raise ValueError("payload_bytes does not match the description")
    return record, end
