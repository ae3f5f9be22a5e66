"""The speed and quality baseline: Laplacian pyramid fusion in plain NumPy and OpenCV. Do not optimise it."""

from __future__ import annotations

import cv2
import numpy as np

from rtfuse.frame import Image8, Pixels, get_size_wh

_LEVELS = 4


def fuse_laplacian_baseline(first: Image8, second: Image8) -> Image8:
    """Fuse two grey images: the larger detail at each of four levels, plus the mean of the low-pass bands."""
    a: Pixels = first.astype(np.float32)
    b: Pixels = second.astype(np.float32)
    details = []
    for _ in range(_LEVELS):
        size, small_a, small_b = get_size_wh(a), cv2.pyrDown(a), cv2.pyrDown(b)
        detail_a, detail_b = a - cv2.pyrUp(small_a, dstsize=size), b - cv2.pyrUp(small_b, dstsize=size)
        details.append(np.where(np.abs(detail_a) > np.abs(detail_b), detail_a, detail_b))
        a, b = small_a, small_b
    fused = (a + b) / 2
    for detail in reversed(details):
        fused = cv2.pyrUp(fused, dstsize=get_size_wh(detail)) + detail
    image: Image8 = np.clip(fused, 0, 255).astype(np.uint8)
    return image
