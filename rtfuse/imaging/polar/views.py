"""Rendering a Stokes result as views, and reading its values at a point."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias, get_args

import cv2
import numpy as np

from rtfuse.config.polar import PolarDisplayConfig
from rtfuse.errors import InputError
from rtfuse.frame import Image8, Pixels, get_size_wh
from rtfuse.imaging.polar.false_colour import colourise_aolp, colourise_dolp, overlay_aolp
from rtfuse.imaging.polar.images import render_dolp
from rtfuse.imaging.polar.legends import draw_aolp_legend, draw_dolp_legend, tile_angle_images
from rtfuse.imaging.polar.measure import Stokes
from rtfuse.imaging.polar.noise import estimate_noise_model
from rtfuse.imaging.polar.tone import encode_intensity, transfer_colour
from rtfuse.schema import ANGLES

View: TypeAlias = Literal[
    "s0",
    "dolp",
    "aolp",
    "aolp-overlay",
    "i0",
    "i45",
    "i90",
    "i135",
    "angles",
    "glare-free",
    "dehaze",
    "polarizer",
]
VIEWS: tuple[View, ...] = get_args(View)


class ViewWarp(Protocol):
    """The mapping from the polarization camera's frame to the output frame."""

    def warp_image(self, image: Image8, level: int) -> Image8:
        """Warp `image`, filling pixels outside the camera's coverage with `level`."""

    def warp_aolp(self, aolp_rad: Pixels) -> Pixels:
        """Warp `aolp_rad`, rotating and mirroring the angles with the image."""


def parse_view(name: str) -> View:
    for view in VIEWS:
        if view == str(name).strip().lower():
            return view
    raise InputError(f"{name!r} is not a view; use {', '.join(VIEWS)}")


def render_view(
    result: Stokes,
    view: View,
    *,
    polarizer_deg: float = 0.0,
    legend: bool = True,
    warp: ViewWarp | None = None,
) -> Image8:
    """Return a new 8-bit grey or BGR image. Analyser angles and `polarizer_deg` are camera-relative."""
    if not isinstance(result, Stokes):
        raise InputError(f"result is of type {type(result).__name__}; pass a result of rtfuse.stokes(raw)")
    view, config = parse_view(view), result.raw_frame.sensor.config
    if view == "angles":
        return tile_angle_images(
            [render_view(result, "polarizer", polarizer_deg=angle, warp=warp) for angle in ANGLES], legend
        )

    def warp_image(image: Image8) -> Image8:
        return warp.warp_image(image, 0).copy() if warp else image

    def render_counts(counts: Pixels, is_s0_scale: bool) -> Image8:
        # S0 is twice the mean of the four angles; a view through a polarizer is the count of one pixel.
        unit = float(estimate_noise_model(result.raw_frame, noiseless=True).unit)
        return warp_image(encode_intensity(counts, unit if is_s0_scale else 2 * unit, config.gamma))

    if view not in ("dolp", "aolp", "aolp-overlay"):
        return render_counts(compute_view_values(result, view, polarizer_deg), view in ("s0", "dehaze"))
    dolp = warp_image(render_dolp(result))
    if view == "dolp":
        image = colourise_dolp(dolp, config.dolp_colour_map)
        if legend and not has_plain_dolp_view(config):
            draw_dolp_legend(image, config)
        return image
    aolp = warp.warp_aolp(result.aolp) if warp else result.aolp
    if view == "aolp":
        image = colourise_aolp(aolp, dolp)
    else:
        image = overlay_aolp(aolp, dolp, render_counts(result.s0, True))
    if legend:
        draw_aolp_legend(image)
    return image


def has_plain_dolp_view(config: PolarDisplayConfig) -> bool:
    """Return whether the `dolp` view is the grey image that is fused, with 1 at 255."""
    return config.dolp_range == (0, 1) and config.dolp_colour_map == "grey"


def compute_view_values(result: Stokes, view: View, polarizer_deg: float = 0.0) -> Pixels:
    """Return a view's float32 values: DoLP, AoLP in radians, or counts (BGR for a colour sensor)."""
    if view in ("dolp", "aolp", "aolp-overlay"):
        return result.dolp if view == "dolp" else result.aolp
    if view == "dehaze":
        return result.scene.remove_haze(result.components, result.s0_bgr, result.raw_frame)
    if view == "angles":
        return np.vstack(
            [
                np.hstack([compute_view_values(result, "polarizer", angle) for angle in row])
                for row in (ANGLES[:2], ANGLES[2:])
            ]
        )
    if view == "s0":
        return result.s0 if result.s0_bgr is None else result.s0_bgr
    if view == "glare-free":
        counts = result.s0 * (1 - result.dolp) / 2
    else:
        counts = _simulate_polarizer(result, polarizer_deg if view == "polarizer" else int(view[1:]))
    return transfer_colour(counts, result.s0, result.s0_bgr)


def _simulate_polarizer(result: Stokes, angle_deg: float) -> Pixels:
    if not math.isfinite(angle_deg):
        raise InputError(f"the polarizer's angle is {angle_deg}; give it in degrees")
    doubled = 2 * math.radians(angle_deg)
    counts = cv2.addWeighted(result.s1, math.cos(doubled) / 2, result.s2, math.sin(doubled) / 2, 0)
    cv2.scaleAdd(result.s0, 0.5, counts, dst=counts)
    return cv2.threshold(counts, 0, 0, cv2.THRESH_TOZERO, dst=counts)[1]


@dataclass(frozen=True, slots=True)
class PolarReading:
    s0: float
    dolp: float
    aolp_deg: float
    valid: bool
    """False if any of the pixels is saturated or too dark."""


def read_point(
    result: Stokes,
    point_xy: tuple[float, float],
    *,
    radius_px: int = 2,
    rotation: tuple[float, bool] = (0.0, False),
) -> PolarReading:
    """Return the reading of the mean Stokes vector within `radius_px` of the pixel `point_xy`.

    `rotation` describes the displayed image: its clockwise rotation in radians, and whether it was mirrored
    before the rotation.
    """
    (x, y), (width, height) = (round(coordinate) for coordinate in point_xy), get_size_wh(result.s0)
    x, y = min(max(x, 0), width - 1), min(max(y, 0), height - 1)
    patch = np.s_[max(y - radius_px, 0) : y + radius_px + 1, max(x - radius_px, 0) : x + radius_px + 1]
    s0, s1, s2 = (float(plane[patch].mean(dtype=np.float64)) for plane in result.components)
    clockwise_rad, mirrored = rotation
    aolp_deg = math.degrees(math.atan2(-s2 if mirrored else s2, s1) / 2 - clockwise_rad)
    dolp = min(math.hypot(s1, s2) / s0, 1.0) if s0 > 0 else 0.0
    return PolarReading(s0, dolp, (aolp_deg + 360) % 180, bool(result.valid[patch].all()))
