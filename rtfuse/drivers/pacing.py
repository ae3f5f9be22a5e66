"""Real-time playback for sources that are not cameras."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from rtfuse.errors import EndOfStream
from rtfuse.frame import Frame


class Pacer:
    """Produces each frame in advance and returns it at its `captured_ns`, as a camera would."""

    def __init__(self, generate_frames: Callable[[int], Iterator[Frame]]) -> None:
        """`generate_frames` is called at the first `read`, with the start time in monotonic nanoseconds."""
        self._generate_frames = generate_frames
        self._frames: Iterator[Frame] | None = None
        self._pending_frame: Frame | None = None

    def read(self, timeout_s: float) -> Frame | None:
        if self._frames is None:
            self._frames = self._generate_frames(time.monotonic_ns())
        frame = self._pending_frame or next(self._frames, None)
        if frame is None:
            raise EndOfStream("the last frame has been played")
        remaining_s = (frame.captured_ns - time.monotonic_ns()) / 1e9
        if remaining_s > 0:
            time.sleep(min(remaining_s, timeout_s))
        self._pending_frame = frame if remaining_s > timeout_s else None
        return None if self._pending_frame else frame
