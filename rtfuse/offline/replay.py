"""Fusing a raw recording again, with the frame sets that the live rig made."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path

from rtfuse.config.snapshot import remove_private_settings
from rtfuse.encode.video_file import VIDEO_SUFFIXES
from rtfuse.formats.images import write_image
from rtfuse.formats.recording.export import export_pairs, format_image_name
from rtfuse.formats.recording.reader import StoredPair, Take
from rtfuse.frame import ROLES, FusedFrame, Image8
from rtfuse.offline.destination import check_no_input_overlap, is_output_directory, save_video
from rtfuse.offline.output_directory import OutputDirectory
from rtfuse.offline.recorded import iter_frame_sets
from rtfuse.processing.processor import FrameProcessor
from rtfuse.processing.rendering import render_frame
from rtfuse.runtime.prefetch import open_write_queue
from rtfuse.runtime.thread_budget import get_thread_budget

_EXPORT_PATTERNS = [f"{name}/*.{suffix}" for name in (*ROLES, "polar/i*") for suffix in ("png", "tif")]


def iter_replayed_frames(take: Take, processor: FrameProcessor) -> Iterator[FusedFrame]:
    for frames in iter_frame_sets(take, processor.preprocessor):
        yield render_frame(processor.process_frames(frames), processor.settings.picture)


def write_frames(
    take: Take, numbered_frames: Iterable[tuple[int, FusedFrame]], output: Path, rate_hz: Fraction
) -> int:
    """Replace a video or a directory's images with frames of `take`. Return the frame count."""
    if not is_output_directory(output, VIDEO_SUFFIXES):
        return save_video(output, rate_hz, _add_timestamps(frame for _, frame in numbered_frames))
    frame_count, directory = 0, OutputDirectory(output, ["*.png"], take.paths, overwrite=True)
    with open_write_queue(get_thread_budget()) as submit_write:
        for number, frame in numbered_frames:
            path = output / f"{format_image_name(number)}.png"
            submit_write(partial(directory.write_file, write_image, path, frame.pixels))
            frame_count += 1
    directory.finish_output()
    return frame_count


def export_take(
    take: Take, pairs: Iterable[tuple[int, StoredPair]], output: Path, input_paths: Collection[Path]
) -> int:
    """Replace any earlier export in `output` with the numbered `pairs`, and return their count."""
    snapshot = remove_private_settings(take.read_rig_snapshot())
    calibration_paths = {output / name for name in snapshot.files}
    check_no_input_overlap(calibration_paths, input_paths)
    stale_paths = _list_exported_calibrations(output) - calibration_paths
    directory = OutputDirectory(output, _EXPORT_PATTERNS, [*take.paths, *input_paths], overwrite=True)
    pair_count = export_pairs(take, pairs, output, snapshot, partial(directory.write_file, write_image))
    for path in stale_paths:
        if not any(map(path.samefile, input_paths)):
            path.unlink()
    directory.finish_output()
    return pair_count


def _list_exported_calibrations(output: Path) -> set[Path]:
    """Return the calibration files that an earlier export's `take.json` names."""
    try:
        description = (output / "take.json").read_bytes()
    except FileNotFoundError:
        return set()
    return {path for path in output.glob("*.calibration*") if json.dumps(path.name).encode() in description}


def _add_timestamps(frames: Iterable[FusedFrame]) -> Iterator[tuple[Image8, float]]:
    start_ns = None
    for frame in frames:
        start_ns = frame.captured_ns if start_ns is None else start_ns
        yield frame.pixels, (frame.captured_ns - start_ns) / 1e9
