"""The legends and labels of the polarization views."""

from __future__ import annotations

import math
from functools import lru_cache

import cv2
import numpy as np

from rtfuse.config.polar import PolarDisplayConfig
from rtfuse.frame import Image8, Pixels, get_size_wh
from rtfuse.imaging.overlay import FONT
from rtfuse.imaging.polar.false_colour import colourise_aolp, colourise_dolp
from rtfuse.schema import ANGLES

_LEGEND_FRACTION = 0.2  # of the image's shorter side
_MIN_LEGEND_PX = 96


def _compute_legend_side(image: Image8) -> int:
    """Return the legend's size in pixels, or 0 if it would cover most of `image`."""
    side = max(round(_LEGEND_FRACTION * min(get_size_wh(image))), _MIN_LEGEND_PX)
    return side if 2 * side <= min(get_size_wh(image)) else 0


def draw_dolp_legend(image: Image8, config: PolarDisplayConfig) -> None:
    """Draw the DoLP scale in the bottom right corner, if it fits."""
    if not (side := _compute_legend_side(image)):
        return
    margin, text_px = side // 16, 0.07 * side
    panel = image[-5 * margin :, -3 * side // 2 :]
    width = panel.shape[1]
    ramp = np.linspace(0, 255, width - 2 * margin).round().astype(np.uint8)[None]
    panel[:] = 0
    panel[margin : 2 * margin, margin:-margin] = colourise_dolp(ramp, config.dolp_colour_map)
    for text, x in ((f"{config.dolp_min:.3g}", 0.13), ("DoLP", 0.5), (f"{config.dolp_max:.3g}", 0.87)):
        _draw_text(panel, text, (x * width, 3.5 * margin), text_px)


def draw_aolp_legend(image: Image8) -> None:
    """Draw the AoLP wheel in the bottom right corner, if it fits."""
    if side := _compute_legend_side(image):
        image[-side:, -side:] = _render_colour_wheel(side)


@lru_cache(maxsize=4)
def _render_colour_wheel(side: int) -> Image8:
    """Render the legend: each direction has the hue of that AoLP, and DoLP rises to 1 at the rim."""
    centre, radius = (side - 1) / 2, 0.3 * side
    dy, dx = np.mgrid[:side, :side] - centre
    dolp = np.hypot(dx, dy) / radius
    rim = np.clip((1 - dolp) * radius, 0, 1) ** 2
    wheel = colourise_aolp(np.arctan2(-dy, dx) % math.pi, (255 * np.minimum(dolp, rim)).astype(np.uint8))
    for angle in ANGLES:
        label_radius = 0.4 * side
        position = (
            centre + label_radius * math.cos(math.radians(angle)),
            centre - label_radius * math.sin(math.radians(angle)),
        )
        _draw_text(wheel, str(angle), position, 0.07 * side)
    _draw_text(wheel, "AoLP, deg", (centre, 0.9 * side), 0.07 * side)
    return wheel


def tile_angle_images(images: list[Image8], legend: bool) -> Image8:
    """Tile the four angle images in a 2×2 grid of the size of one."""
    width, height = get_size_wh(images[0])
    size = max(width // 2, 1), max(height // 2, 1)
    tiles = [cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in images]
    text_px = max(0.02 * height, 8)
    for tile, angle in zip(tiles, ANGLES if legend else (), strict=False):
        tile[: round(2 * text_px), : round(7 * text_px)] = 0
        _draw_text(tile, f"{angle} deg", (3.5 * text_px, text_px), text_px)
    return np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])


def _draw_text(image: Pixels, text: str, centre: tuple[float, float], height_px: float) -> None:
    scale = height_px / cv2.getTextSize("0", FONT, 1.0, 1)[0][1] * 1.2
    (width, _), _ = cv2.getTextSize(text, FONT, scale, 1)
    origin = round(centre[0] - width / 2), round(centre[1] + height_px / 2)
    cv2.putText(image, text, origin, FONT, scale, (255, 255, 255), 1, cv2.LINE_AA)
