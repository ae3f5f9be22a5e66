"""The destination of a command that processes files: a directory, one file or a video."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path

from rtfuse.encode.video_file import is_video, write_video
from rtfuse.errors import InputError
from rtfuse.formats.files import check_overwrite, check_writable
from rtfuse.frame import Image8
from rtfuse.runtime.prefetch import open_write_queue

log = logging.getLogger(__name__)


@dataclass(slots=True)
class BatchResult:
    written_count: int = 0
    skipped_count: int = 0
    """Samples whose output already existed."""
    failed_count: int = 0
    input_faults: Sequence[str] = ()
    """Describes each input video that is corrupt or truncated."""

    def format_summary(self, output: Path) -> str:
        summary = f"wrote {self.written_count} image(s) to {output}"
        if self.skipped_count:
            summary += f"; skipped {self.skipped_count} existing (--overwrite replaces them)"
        return summary

    def raise_if_incomplete(self) -> None:
        if self.failed_count:
            total_count = self.written_count + self.skipped_count + self.failed_count
            raise InputError(f"{self.failed_count} of {total_count} failed; fix them and run this again")
        if self.input_faults:
            raise InputError(
                f"{', and '.join(self.input_faults)}; the output holds only what could be read, "
                "so run this again with an intact copy"
            )


def is_output_directory(output: Path, suffixes: Collection[str]) -> bool:
    """`suffixes` are those of the single files that the command can write."""
    return output.is_dir() or output.suffix.lower() not in suffixes


def check_no_input_overlap(output_paths: Iterable[Path], input_paths: Collection[Path]) -> None:
    for output_path in filter(Path.exists, output_paths):
        if source := next(filter(output_path.samefile, input_paths), None):
            raise InputError(
                f"the output would replace or mix with the input {source}; choose another output path"
            )


def check_output(output: Path, suffixes: Collection[str], overwrite: bool) -> None:
    """Raise `InputError` if `output` cannot be written. A directory is created, and need not be empty."""
    if not is_output_directory(output, suffixes):
        check_overwrite(output, overwrite)
        check_writable(output)
    elif not output.is_dir() and (output.exists() or output.suffix[1:].isalpha() or is_video(output)):
        file_hint = f", or a file that ends in {', '.join(sorted(suffixes))}" if suffixes else ""
        raise InputError(f"cannot write {output}; name a directory{file_hint}")
    else:
        check_writable(output / "image.png")


def save_video(output: Path, rate_hz: Fraction, timed_images: Iterable[tuple[Image8, float]]) -> int:
    """Encode each (image, time in seconds) while the next is computed, and return the frame count.

    On Ctrl-C the partial video is saved, unless it would replace an existing file.
    """
    frame_count, interrupt = 0, None
    with write_video(output, rate_hz) as video, open_write_queue(1) as submit_write:
        try:
            for image, time_s in timed_images:
                submit_write(partial(video.write, image, time_s))
                frame_count += 1
        except KeyboardInterrupt as error:
            if not frame_count or output.exists():
                raise
            interrupt = error
    if interrupt:
        log.warning("stopped early: %s holds the first %d frames", output, frame_count)
        raise interrupt
    return frame_count
