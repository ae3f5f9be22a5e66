"""Offline video file writing: in order, at high quality, with no dropped frames."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av

from rtfuse.encode.yuv import YuvConverter, configure_frame_format, get_even_size
from rtfuse.errors import InputError, RtfuseError
from rtfuse.formats.files import write_atomically
from rtfuse.frame import Image8
from rtfuse.imaging.overlay import tile_images
from rtfuse.runtime.thread_budget import get_thread_budget

VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov", ".avi")

_X264_OPTIONS = {"preset": "superfast", "crf": "18", "bf": "0"}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


@contextmanager
def write_video(path: Path, rate_hz: Fraction) -> Iterator[VideoWriter]:
    """Write an H.264 file atomically: it replaces `path` only if the block exits without an exception."""
    if not is_video(path):
        raise InputError(f"{path} has no video extension; use one of {', '.join(VIDEO_SUFFIXES)}")
    with write_atomically(path) as temporary_path, av.open(f"file:{temporary_path}", "w") as container:
        writer = VideoWriter(container, Fraction(rate_hz).limit_denominator(1001), path)
        yield writer
        writer.finish()


class VideoWriter:
    """Created by `write_video`. The first image sets the size; other sizes are scaled to fit it."""

    def __init__(self, container: av.container.OutputContainer, rate_hz: Fraction, path: Path) -> None:
        self._container = container
        self._rate_hz = rate_hz
        self._path = path
        # AVI stores one frame slot per tick.
        self._ticks_per_frame = 1 if container.format.name == "avi" else 100
        self._stream = container.add_stream("libx264", rate=rate_hz, options=_X264_OPTIONS)
        self._converter: YuvConverter | None = None
        self._ticks = -self._ticks_per_frame

    def write(self, image: Image8, time_s: float | None = None) -> None:
        """Append `image` at `time_s` from the start of the video, or else one frame period after the last."""
        self._converter = self._converter or self._configure_stream(get_even_size(image))
        if get_even_size(image) != self._converter.size_wh:
            image = tile_images([image], self._converter.size_wh)
        if time_s is None:
            self._ticks += self._ticks_per_frame
        else:
            ticks = round(time_s * self._rate_hz * self._ticks_per_frame)
            self._ticks = max(ticks, self._ticks + max(1, self._ticks_per_frame // 10))
        frame = av.VideoFrame.from_numpy_buffer(self._converter.convert_image(image), "yuv420p")
        frame.pts = self._ticks
        with self._translate_errors():
            self._encode_frame(frame)

    def finish(self) -> None:
        if self._converter is None:
            raise InputError(f"there is no image to write to {self._path}; check the input")
        with self._translate_errors():
            self._encode_frame(None)
            self._container.close()

    def _configure_stream(self, size_wh: tuple[int, int]) -> YuvConverter:
        context = self._stream.codec_context
        configure_frame_format(context, size_wh)
        self._stream.time_base = context.time_base = 1 / (self._rate_hz * self._ticks_per_frame)
        context.thread_type = av.codec.context.ThreadType.FRAME
        context.thread_count = get_thread_budget()
        return YuvConverter(size_wh)

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._ticks_per_frame
            self._container.mux_one(packet)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise RtfuseError(f"cannot write {self._path}: {error.strerror}") from error
