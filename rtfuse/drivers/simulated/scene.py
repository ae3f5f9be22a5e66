"""Renders the simulated scene at any time. Only the animated regions are redrawn for each frame."""

from __future__ import annotations

import itertools

import cv2
import numpy as np

from rtfuse.drivers.simulated.canvas import Box, Material, Region, SceneCanvas, generate_tiling_noise
from rtfuse.drivers.simulated.people import PEDESTRIANS, SCENE_PERIOD_S
from rtfuse.drivers.simulated.sensors import SENSORS, SimulatedPolarSensor, SimulatedSensor
from rtfuse.drivers.simulated.yard import EXTENT, GLASS, WATER, draw_yard
from rtfuse.frame import Pixels, Role, get_size_wh

SMOKE: Box = (130, 400, 560, 820)

_SMOKE_MATERIAL = Material((196, 198, 202), 12.0, 0.0)
_SMOKE_CELLS = 96
_BACKGROUND_FRAME_COUNT = 3
_RIPPLE_STEPS, _RIPPLE_HZ = 16, 16


class SimulatedScene:
    """One camera's view of the yard."""

    def __init__(self, role: Role, size: tuple[int, int] | None = None) -> None:
        self.sensor: SimulatedSensor = SENSORS[role](size or SENSORS[role].default_size)
        size = self.sensor.canvas_size
        self._canvas = canvas = SceneCanvas(
            size, self.sensor.compute_canvas_from_world(size), self.sensor.encode_material
        )
        full_region = (slice(0, size[1]), slice(0, size[0]))
        draw_yard(canvas)
        self._apply_surface_texture(full_region)
        self._water_region = canvas.get_region(WATER)
        self._ripples = self._draw_polarizing_surfaces() if role == "polar" else []
        self._background = canvas.pixels.copy()
        background_frames = [self.sensor.allocate_frame() for _ in range(_BACKGROUND_FRAME_COUNT)]
        for background_frame in background_frames:
            self.sensor.expose_region(self._background, full_region, background_frame)
        self._background_frames = itertools.cycle(background_frames)
        self._smoke = _SmokePlume(canvas) if self.sensor.sees_smoke else None

    def render(self, time_s: float) -> Pixels:
        """Return the raw frame at `time_s` as a new array."""
        canvas = self._canvas
        animated_regions = [
            canvas.get_region(pedestrian.get_bounding_box(time_s)) for pedestrian in PEDESTRIANS
        ]
        if self._ripples:
            canvas.pixels[self._water_region] = self._ripples[int(time_s * _RIPPLE_HZ) % _RIPPLE_STEPS]
            animated_regions.append(self._water_region)
        for pedestrian in PEDESTRIANS:
            pedestrian.draw(canvas, time_s)
        if self._smoke:
            animated_regions.append(self._smoke.draw(time_s))
        frame = next(self._background_frames).copy()
        animated_regions = [region for region in animated_regions if canvas.pixels[region].size]
        for region in animated_regions:
            self.sensor.expose_region(canvas.pixels, region, frame)
        for region in animated_regions:
            canvas.pixels[region] = self._background[region]
        return frame

    def _apply_surface_texture(self, full_region: Region) -> None:
        """Multiply the canvas by a noise texture that is fixed in world coordinates."""
        texture = np.tile(generate_tiling_noise(256, (8, 32, 128), seed=3), (4, 4))
        gain = self._canvas.project_texture(1 + self.sensor.texture_amplitude * texture, EXTENT, full_region)
        pixels = self._canvas.pixels
        for channel in range(1 if isinstance(self.sensor, SimulatedPolarSensor) else pixels.shape[2]):
            pixels[..., channel] = cv2.multiply(pixels[..., channel], gain, dtype=cv2.CV_8U)

    def _draw_polarizing_surfaces(self) -> list[Pixels]:
        """Draw the glass and the puddle, which affect only polarization, and return the ripple frames."""
        canvas = self._canvas
        intensity = canvas.pixels[..., 0].copy()
        left, top, right, bottom = GLASS
        middle = (left + right) / 2
        canvas.draw_box((left, top, middle - 3, bottom), Material((0, 0, 0), 0, 0.55, 90))
        canvas.draw_box((middle + 3, top, right, bottom), Material((0, 0, 0), 0, 0.45, 80))
        left, top, right, bottom = WATER
        centre, radii = np.array([left + right, top + bottom]) / 2, np.array([right - left, bottom - top]) / 2
        angles = np.linspace(0, 2 * np.pi, 64)[:, None]
        outline = np.hstack([np.cos(angles), np.sin(angles)]) * (
            0.86 + 0.08 * np.sin(3 * angles) + 0.05 * np.cos(5 * angles)
        )
        ripples = []
        for step in range(_RIPPLE_STEPS):
            for radius_fraction in np.linspace(1, 0.04, 25):
                dolp = 0.62 + 0.1 * np.sin(2 * np.pi * (4 * radius_fraction - step / _RIPPLE_STEPS))
                canvas.draw_polygon(centre + outline * radii * radius_fraction, Material((0, 0, 0), 0, dolp))
            canvas.pixels[(*self._water_region, 0)] = intensity[self._water_region]
            ripples.append(canvas.pixels[self._water_region].copy())
        canvas.pixels[..., 0] = intensity
        return ripples


class _SmokePlume:
    """A rising smoke plume that occludes the scene."""

    def __init__(self, canvas: SceneCanvas) -> None:
        self._canvas = canvas
        self._region = canvas.get_region(SMOKE)
        self._turbulence = generate_tiling_noise(_SMOKE_CELLS, (4, 9, 20), seed=5)
        x, y = np.meshgrid(*[np.linspace(-1, 1, _SMOKE_CELLS, dtype=np.float32)] * 2)
        self._density = np.maximum(1 - np.hypot(x + 0.12 * y, y) / 0.92, 0)
        self._channel_values = np.array(canvas.encode_material(_SMOKE_MATERIAL), np.float32)
        # Shading darkens colour and intensity, but must leave the polarization channels neutral.
        self._shading = (
            np.array(canvas.encode_material(_SMOKE_MATERIAL.scale_brightness(1.04)), np.float32)
            - self._channel_values
        )

    def draw(self, time_s: float) -> Region:
        background = self._canvas.pixels[self._region]
        if background.size:
            translation = np.array([[1, 0, 0], [0, 1, -4 * _SMOKE_CELLS * (time_s / SCENE_PERIOD_S % 1)]])
            turbulence = cv2.warpAffine(
                self._turbulence, translation, (_SMOKE_CELLS,) * 2, borderMode=cv2.BORDER_WRAP
            )
            transmittance = np.exp(-9 * self._density**1.5 * np.exp(0.45 * turbulence))[..., None]
            scattered_light = (1 - transmittance) * (
                self._channel_values + self._shading * turbulence[..., None]
            )
            transmittance, scattered_light = (
                cv2.convertScaleAbs(plane) for plane in (255 * transmittance, scattered_light)
            )
            size = get_size_wh(background)
            cv2.multiply(
                background,
                cv2.cvtColor(cv2.resize(transmittance, size), cv2.COLOR_GRAY2BGR),
                background,
                1 / 255,
            )
            cv2.add(background, cv2.resize(scattered_light, size), background)
        return self._region
