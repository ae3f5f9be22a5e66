"""Detecting a camera that keeps delivering the same image."""

from __future__ import annotations

import numpy as np

from rtfuse.frame import Frame

_SUBSAMPLE_INDEX = np.s_[::16, ::16]


class FreezeDetector:
    """Sensor noise differs from frame to frame, so identical frames mean that the camera has hung."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._first_identical_frame: Frame | None = None

    def is_frozen(self, frame: Frame) -> bool:
        first, subsample = self._first_identical_frame, frame.pixels[_SUBSAMPLE_INDEX]
        # A uniform image, such as one clipped to black or white, repeats without any fault.
        subsample_matches = (
            first is not None
            and np.array_equal(subsample, first.pixels[_SUBSAMPLE_INDEX])
            and np.ptp(subsample) > 0
        )
        if first is None or not subsample_matches or not np.array_equal(frame.pixels, first.pixels):
            self._first_identical_frame = first = frame
        return frame.captured_ns - first.captured_ns > self._timeout_s * 1e9
