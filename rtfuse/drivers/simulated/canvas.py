"""Drawing primitives for the simulated world, projected into one camera."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from rtfuse.frame import Pixels, get_size_wh

Point = tuple[float, float]
Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in world units."""
Region = tuple[slice, slice]

_SUBPIXEL_BITS = 4  # OpenCV draws at 1/16 of a pixel


@dataclass(frozen=True, slots=True)
class Material:
    bgr: tuple[float, float, float]
    celsius: float
    dolp: float = 0.02
    aolp_deg: float = 0.0

    def scale_brightness(self, factor: float) -> Material:
        blue, green, red = (factor * channel for channel in self.bgr)
        return Material((blue, green, red), self.celsius, self.dolp, self.aolp_deg)


MaterialEncoder = Callable[[Material], tuple[float, ...]]
"""Converts a material to the 8-bit channel values that one camera records."""


class SceneCanvas:
    """An 8-bit image with drawing methods that take world coordinates and materials."""

    def __init__(
        self, size: tuple[int, int], canvas_from_world: Pixels, encode_material: MaterialEncoder
    ) -> None:
        self.encode_material = encode_material
        self.canvas_from_world = canvas_from_world
        self.pixels: Pixels = np.zeros(
            (size[1], size[0], len(encode_material(Material((0, 0, 0), 0)))), np.uint8
        )
        self._scale = math.hypot(*canvas_from_world[0, :2])

    def _to_subpixel_points(self, points: Sequence[Point] | Pixels) -> Pixels:
        projected = cv2.perspectiveTransform(np.array([points], np.float64), self.canvas_from_world)[0]
        return np.array(np.rint(projected * (1 << _SUBPIXEL_BITS)), np.int32)

    def draw_polygon(self, points: Sequence[Point] | Pixels, material: Material) -> None:
        cv2.fillPoly(
            self.pixels,
            [self._to_subpixel_points(points)],
            self.encode_material(material),
            cv2.LINE_AA,
            _SUBPIXEL_BITS,
        )

    def draw_box(self, box: Box, material: Material) -> None:
        self.draw_polygon(get_corners(box), material)

    def draw_ellipse(self, centre: Point, radii: Point, material: Material) -> None:
        self.draw_polygon(_UNIT_CIRCLE * radii + centre, material)

    def draw_polyline(self, points: Sequence[Point], width: float, material: Material) -> None:
        thickness = max(1, round(width * self._scale))
        cv2.polylines(
            self.pixels,
            [self._to_subpixel_points(points)],
            False,
            self.encode_material(material),
            thickness,
            cv2.LINE_AA,
            _SUBPIXEL_BITS,
        )

    def get_region(self, box: Box) -> Region:
        """Return the slices of the canvas that contain `box`. They may be empty."""
        projected = self._to_subpixel_points(get_corners(box)) >> _SUBPIXEL_BITS
        left, top = np.maximum(projected.min(axis=0) - 2, 0).tolist()
        right, bottom = np.clip(projected.max(axis=0) + 3, 0, get_size_wh(self.pixels)).tolist()
        return slice(top, bottom), slice(left, right)

    def project_texture(self, texture: Pixels, box: Box, region: Region) -> Pixels:
        """Stretch `texture` over `box` in the world, and return its projection into `region`."""
        (left, top, right, bottom), (width, height) = box, get_size_wh(texture)
        world_from_texture = [[(right - left) / width, 0, left], [0, (bottom - top) / height, top], [0, 0, 1]]
        rows, columns = region
        region_from_canvas = np.array([[1, 0, -columns.start], [0, 1, -rows.start], [0, 0, 1]])
        matrix = region_from_canvas @ self.canvas_from_world @ world_from_texture
        size = get_size_wh(self.pixels[region])
        return cv2.warpPerspective(texture, matrix, size, borderMode=cv2.BORDER_REPLICATE)


def get_corners(box: Box) -> list[Point]:
    left, top, right, bottom = box
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def generate_tiling_noise(size: int, cell_counts: Sequence[int], seed: int) -> Pixels:
    """Return tileable smooth noise with unit standard deviation, one octave for each of `cell_counts`."""
    rng = np.random.default_rng(seed)
    total = np.zeros((size, size), np.float32)
    for count in cell_counts:
        octave = np.tile(rng.standard_normal((count, count), np.float32), (3, 3))
        tiled = cv2.resize(octave, (3 * size, 3 * size), interpolation=cv2.INTER_CUBIC)
        total += tiled[size : 2 * size, size : 2 * size] / count**0.6
    total /= total.std()
    return total


_CIRCLE_ANGLES = np.linspace(0, 2 * np.pi, 28, endpoint=False)
_UNIT_CIRCLE = np.stack([np.cos(_CIRCLE_ANGLES), np.sin(_CIRCLE_ANGLES)], axis=1)
