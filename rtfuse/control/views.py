"""The views of a running rig: fused, each source, polarization, side by side and picture in picture."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rtfuse.analytics.readings import NormalizedPoint, measure_readings
from rtfuse.config import RigConfig
from rtfuse.errors import InputError
from rtfuse.frame import FusedFrame, Image8, PreprocessedFrame, Role, get_size_wh, select_reference_role
from rtfuse.geometry import CameraWarp
from rtfuse.imaging.colour import to_bgr
from rtfuse.imaging.overlay import draw_banner, tile_images
from rtfuse.imaging.palettes import lift_shadows
from rtfuse.imaging.polar import PolarPreprocessor
from rtfuse.imaging.polar.views import has_plain_dolp_view, parse_view, render_view
from rtfuse.processing.settings import ProcessorSettings
from rtfuse.processing.thermal_rendering import ThermalRenderer

_POLAR_VIEWS = ("s0", "dolp", "aolp", "aolp-overlay", "angles", "glare-free", "dehaze", "polarizer")
_ROLE_BY_VIEW: dict[str, Role] = {
    "visible": "visible",
    "thermal": "thermal",
    **dict.fromkeys(_POLAR_VIEWS, "polar"),
}
_MAX_TILED_WIDTH = 1920


class RigViews:
    """Renders views for the monitor and the window. In a registered frame all have the output's geometry."""

    def __init__(self, config: RigConfig, get_settings: Callable[[], ProcessorSettings]) -> None:
        self._get_settings = get_settings
        self._polar = PolarPreprocessor(config.polar)
        self._role_by_view = {view: role for view, role in _ROLE_BY_VIEW.items() if role in config.cameras}
        reference_role = select_reference_role(config.cameras)
        base_view = next(view for view, role in self._role_by_view.items() if role == reference_role)
        input_views = dict.fromkeys((base_view, "thermal", "dolp"))
        self._input_views = [view for view in input_views if view in self._role_by_view]
        self._tile_views = self._input_views if len(self._input_views) == 2 else [*self._input_views, "fused"]
        layouts = ("side-by-side", "pip") if len(self._input_views) > 1 else ()
        self.names = ["fused", *self._role_by_view, *layouts]

    def render(self, view: str, frame: FusedFrame) -> Image8:
        if view not in self.names:
            raise InputError(f"this rig has no view {view!r}; choose from {', '.join(self.names)}")
        if view == "fused":
            return frame.pixels
        if view == "side-by-side":
            return self._render_side_by_side(frame)
        if view == "pip":
            return self._render_picture_in_picture(frame)
        role = self._role_by_view[view]
        source = frame.aligned.get(role) or frame.sources.live.get(role)
        if source is None:
            blank = np.zeros((*frame.pixels.shape[:2], 3), np.uint8)
            draw_banner(blank, f"NO SIGNAL: {role}")
            return blank
        if view == "thermal":
            image = ThermalRenderer(frame, self._get_settings().picture).render_view()
        else:
            image = self._render_source(view, source, frame.geometry.warps[role] if frame.geometry else None)
        if role in frame.sources.frozen:
            image = np.array(to_bgr(image))
            draw_banner(image, f"FROZEN: {role}")
        return image

    def _render_source(self, view: str, source: PreprocessedFrame, warp: CameraWarp | None) -> Image8:
        settings = self._get_settings()
        config, polar = settings.picture, settings.polar
        if view == "visible" or view == polar.base == "s0":
            return lift_shadows(source.picture, config.shadow_lift)
        if view == "dolp" and source.dolp is not None and has_plain_dolp_view(polar):
            return source.dolp
        self._polar.config = polar
        stokes = self._polar.measure_stokes(source.raw)
        image = render_view(stokes, parse_view(view), polarizer_deg=config.polarizer_deg, warp=warp)
        return lift_shadows(image, config.shadow_lift) if view == "s0" else image

    def _render_side_by_side(self, frame: FusedFrame) -> Image8:
        width, height = get_size_wh(frame.pixels)
        if 2 * width > _MAX_TILED_WIDTH:
            width, height = width // 2, height // 2
        size = (2 * width, height * len(self._tile_views) // 2)
        return tile_images([self.render(view, frame) for view in self._tile_views], size)

    def _render_picture_in_picture(self, frame: FusedFrame) -> Image8:
        """Replace the centre of the first input with the same region of the second."""
        if frame.notice:
            return frame.pixels
        outer, inner = (self.render(view, frame) for view in self._input_views[:2])
        height, width = outer.shape[:2]
        window = np.s_[height // 4 : height - height // 4, width // 4 : width - width // 4]
        image = np.array(to_bgr(outer))
        image[window] = to_bgr(inner[window])
        return image

    def read(self, view: str, frame: FusedFrame, point: NormalizedPoint | None) -> dict[str, Any]:
        if view == "angles":
            return {"spot": self.read("s0", frame, point and (2 * point[0] % 1, 2 * point[1] % 1))["spot"]}
        if view != "side-by-side":
            return measure_readings(frame, point, self._role_by_view.get(view), self._polar)
        row_count = len(self._tile_views) // 2
        tile_point = point and (2 * point[0] % 1, row_count * point[1] % 1)
        readings = measure_readings(frame, tile_point, None, self._polar)
        for key in readings.keys() & {"hottest", "coldest"}:
            if readings[key]["x"] is not None:  # positioned in the thermal tile, which is the second
                readings[key].update(x=(1 + readings[key]["x"]) / 2, y=readings[key]["y"] / row_count)
        return readings
