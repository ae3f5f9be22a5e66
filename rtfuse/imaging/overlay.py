"""Text banners and tiled layouts."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np

from rtfuse.frame import Image8, Pixels, get_size_wh
from rtfuse.imaging.colour import to_bgr

FONT = cv2.FONT_HERSHEY_SIMPLEX
_WARNING_BGR = (24, 24, 190)


def draw_banner(image: Image8, text: str) -> None:
    """Draw `text` on a bar across the top, in place."""
    width, height = get_size_wh(image)
    (text_width, text_height), _ = cv2.getTextSize(text, FONT, 1.0, 2)
    scale = min(0.96 * width / text_width, max(0.028 * height, 11) / text_height)
    bar_height = round(2 * scale * text_height)
    image[:bar_height] = _WARNING_BGR if image.ndim == 3 else 0
    origin = (round(0.02 * width), round(0.72 * bar_height))
    cv2.putText(image, text, origin, FONT, scale, (255, 255, 255), max(1, round(2 * scale)), cv2.LINE_AA)


def tile_images(images: Sequence[Image8], size: tuple[int, int]) -> Image8:
    """Return a BGR canvas of `size` with `images` in one row, or two rows from three on, keeping aspect."""
    canvas = np.zeros((size[1], size[0], 3), np.uint8)
    rows = 1 if len(images) < 3 else 2
    columns = max(1, -(-len(images) // rows))
    width, height = size[0] // columns, size[1] // rows
    for index, image in enumerate(images if width and height else ()):
        tile = resize_to_fit(image, (width, height))
        left = index % columns * width + (width - tile.shape[1]) // 2
        top = index // columns * height + (height - tile.shape[0]) // 2
        canvas[top : top + tile.shape[0], left : left + tile.shape[1]] = to_bgr(tile)
    return canvas


def resize_to_fit(image: Image8, size: tuple[int, int]) -> Pixels:
    width, height = get_size_wh(image)
    scale = min(size[0] / width, size[1] / height)
    return cv2.resize(image, (max(1, round(width * scale)), max(1, round(height * scale))))
