"""Exports a recording session as directories of lossless images, paired by file name."""

from __future__ import annotations

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rtfuse.formats.files import write_atomically
from rtfuse.formats.images import write_image
from rtfuse.formats.recording.names import format_utc_time
from rtfuse.formats.recording.reader import StoredPair, Take
from rtfuse.formats.recording.records import StreamRecord
from rtfuse.frame import Frame, Pixels, Role
from rtfuse.schema import ANGLES, RigSnapshot


def export_pairs(
    take: Take,
    pairs: Iterable[tuple[int, StoredPair]],
    directory: Path,
    snapshot: RigSnapshot,
    save_image: Callable[[Path, Pixels], None] = write_image,
) -> int:
    """Write `snapshot` and each of the indexed `pairs` in which every camera was live. Return their count."""
    cameras, written_count = {}, 0
    roles = set(snapshot.settings.get("cameras", ()))
    with (
        write_atomically(directory / "pairs.csv") as temporary_path,
        temporary_path.open("w", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(("name", "camera", "sequence", "utc", "captured_ns", "device_ns"))
        for pair_index, pair in pairs:
            if pair.stale or not roles <= set(pair.frames):
                continue
            written_count += 1
            for role, stored_frame in pair.frames.items():
                frame, name = stored_frame.load(), format_image_name(pair_index)
                for subdirectory, pixels in _split_into_images(role, frame):
                    save_image(
                        directory / subdirectory / f"{name}.{'tif' if pixels.itemsize > 2 else 'png'}", pixels
                    )
                utc = format_utc_time(stored_frame.utc_ns)
                writer.writerow((name, role, frame.sequence, utc, frame.captured_ns, frame.device_ns))
                cameras[role] = StreamRecord.from_stream_info(role, frame.stream).model_dump(
                    exclude={"record", "role"}
                )
    description = json.dumps({"cameras": cameras, "rig": snapshot.settings}, indent=2)
    for name, content in {**snapshot.files, "take.json": description.encode()}.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)
    return written_count


def format_image_name(pair_index: int) -> str:
    return f"{pair_index:06d}"


def _split_into_images(role: Role, frame: Frame) -> Iterator[tuple[str, Pixels]]:
    if frame.stream.pixel_format in ("polar_angles", "angles"):
        yield from ((f"{role}/i{angle}", frame.pixels[..., index]) for index, angle in enumerate(ANGLES))
    else:
        yield role, frame.pixels
