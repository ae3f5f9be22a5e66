"""The three simulated cameras: their mounting, their response to materials, and their noise."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import cv2
import numpy as np

from rtfuse.drivers.simulated.canvas import Material, Region
from rtfuse.drivers.simulated.yard import WORLD_WH
from rtfuse.frame import PixelFormat, Pixels, Role
from rtfuse.runtime.jit import kernel

_MAX_NOISE_OFFSET = 64  # noise is generated once, and read at a random offset


class SimulatedSensor(ABC):
    default_size: ClassVar[tuple[int, int]]
    default_rate_hz: ClassVar[int]
    pixel_format: ClassVar[PixelFormat]
    bit_depth: ClassVar[int] = 8
    kelvin_per_count: ClassVar[float | None] = None
    cell_size: ClassVar[int] = 1
    """Sensor pixels per canvas pixel, along each axis."""
    sees_smoke: ClassVar[bool] = True
    texture_amplitude: ClassVar[float] = 0.022
    """The standard deviation of the surface texture, as a fraction of the canvas value."""
    _mount: ClassVar[tuple[float, float, float, float]] = (1.0, 0.0, 0.0, 0.0)
    """Zoom, roll in degrees, and the x and y offset of the optical axis from the world's centre."""

    def __init__(self, size: tuple[int, int]) -> None:
        self.canvas_size = (size[0] // self.cell_size, size[1] // self.cell_size)
        self._rng = np.random.default_rng(11)

    @classmethod
    def compute_canvas_from_world(cls, canvas_size: tuple[int, int]) -> Pixels:
        zoom, roll_deg, x, y = cls._mount
        target = ((WORLD_WH[0] - 1) / 2 + x, (WORLD_WH[1] - 1) / 2 + y)
        matrix = cv2.getRotationMatrix2D(target, roll_deg, zoom * canvas_size[0] / WORLD_WH[0])
        matrix[:, 2] += (np.array(canvas_size) - 1) / 2 - target
        return np.vstack([matrix, (0, 0, 1)])

    def _crop_noise(self, noise: Pixels, target: Pixels) -> Pixels:
        y, x = self._rng.integers(_MAX_NOISE_OFFSET, size=2)
        return noise[y : y + target.shape[0], x : x + target.shape[1]]

    def _generate_noise(self, trial_count: int, *channels: int) -> Pixels:
        width, height = (side * self.cell_size + _MAX_NOISE_OFFSET for side in self.canvas_size)
        bit_counts = np.array(
            [value.bit_count() for value in range(1 << trial_count)], np.uint8
        )  # binomial noise
        tile = bit_counts[self._rng.integers(len(bit_counts), size=(251, width, *channels), dtype=np.uint8)]
        return np.resize(tile, (height, width, *channels))

    @staticmethod
    @abstractmethod
    def encode_material(material: Material) -> tuple[float, ...]: ...

    @abstractmethod
    def allocate_frame(self) -> Pixels: ...

    @abstractmethod
    def expose_region(self, canvas: Pixels, region: Region, out: Pixels) -> None:
        """Record `region` of the canvas in the frame `out`."""


class SimulatedColourSensor(SimulatedSensor):
    default_size, default_rate_hz, pixel_format = WORLD_WH, 30, "bgr"

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__(size)
        self._noise_table = self._generate_noise(3, 3)

    @staticmethod
    def encode_material(material: Material) -> tuple[float, ...]:
        return material.bgr

    def allocate_frame(self) -> Pixels:
        return np.empty((*self.canvas_size[::-1], 3), np.uint8)

    def expose_region(self, canvas: Pixels, region: Region, out: Pixels) -> None:
        cv2.add(canvas[region], self._crop_noise(self._noise_table, out[region]), dst=out[region])


class SimulatedThermalSensor(SimulatedSensor):
    """A 14-bit radiometric core with a wider, blurring lens, fixed column noise and radial shading."""

    default_size, default_rate_hz, pixel_format = (640, 512), 30, "mono"
    bit_depth, kelvin_per_count, sees_smoke, texture_amplitude = 14, 0.04, False, 0.008
    _mount = (0.93, 1.2, 14.0, -9.0)
    _MIN_CELSIUS, _STEP_K = -5.0, 0.16  # offset and step of the 8-bit canvas

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__(size)
        self._noise_table = self._generate_noise(8)
        x, y = np.meshgrid(np.linspace(-1, 1, size[0]), np.linspace(-1, 1, size[1]), sparse=True)
        pattern = 5 * (x * x + y * y) + self._rng.normal(-4, 0.7, size[0])
        self._offset = np.rint((273.15 + self._MIN_CELSIUS) / 0.04 + pattern).astype(np.uint16)

    @staticmethod
    def encode_material(material: Material) -> tuple[float, ...]:
        return ((material.celsius - SimulatedThermalSensor._MIN_CELSIUS) / SimulatedThermalSensor._STEP_K,)

    def allocate_frame(self) -> Pixels:
        return np.empty(self.canvas_size[::-1], np.uint16)

    def expose_region(self, canvas: Pixels, region: Region, out: Pixels) -> None:
        counts = canvas[region][..., 0] * np.uint16(round(self._STEP_K / 0.04))
        out[region] = (
            cv2.GaussianBlur(counts, (3, 3), 0)
            + self._offset[region]
            + self._crop_noise(self._noise_table, counts)
        )


class SimulatedPolarSensor(SimulatedSensor):
    """A monochrome mosaic. Its canvas holds intensity, S1/S0 and S2/S0, one pixel for each 2×2 cell."""

    default_size, default_rate_hz, pixel_format, cell_size = (2448, 2048), 24, "polar_mono", 2
    _mount = (0.97, -0.6, -8.0, 5.0)

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__(size)
        self._noise_table = self._generate_noise(2)

    @staticmethod
    def encode_material(material: Material) -> tuple[float, ...]:
        blue, green, red = material.bgr
        angle, amplitude = math.radians(2 * material.aolp_deg), 127 * material.dolp
        intensity = 0.85 * (0.114 * blue + 0.587 * green + 0.299 * red)
        return intensity, 128 + amplitude * math.cos(angle), 128 + amplitude * math.sin(angle)

    def allocate_frame(self) -> Pixels:
        return np.empty((2 * self.canvas_size[1], 2 * self.canvas_size[0]), np.uint8)

    def expose_region(self, canvas: Pixels, region: Region, out: Pixels) -> None:
        rows, columns = region
        shift = int(self._rng.integers(_MAX_NOISE_OFFSET))
        _expose_mosaic(
            canvas, rows.start, rows.stop, columns.start, columns.stop, self._noise_table, shift, out
        )


@kernel
def _expose_mosaic(
    canvas: Pixels, top: int, bottom: int, left: int, right: int, noise_table: Pixels, shift: int, out: Pixels
) -> None:
    """Sample intensity at each analyser's position in the cell, so that edges have real mosaic artefacts."""
    height, width, _ = canvas.shape
    column_count = right - left
    planes = np.empty((4, column_count + 2), np.float32)
    centre, adjacent_row, s1, s2 = planes[0], planes[1], planes[2], planes[3]
    for y in range(2 * top, 2 * bottom):
        is_odd_row = y % 2
        row = canvas[y // 2]
        cells, adjacent_cells = (
            row[left:right].ravel(),
            canvas[min(max(y // 2 + 2 * is_odd_row - 1, 0), height - 1), left:right].ravel(),
        )
        for x in range(column_count):
            centre[x + 1], adjacent_row[x] = cells[3 * x], adjacent_cells[3 * x]
            s1[x] = (np.float32(cells[3 * x + 1]) - np.float32(128)) * np.float32(1 / 127)
            s2[x] = (np.float32(cells[3 * x + 2]) - np.float32(128)) * np.float32(1 / 127)
        centre[0], centre[column_count + 1] = row[max(left - 1, 0), 0], row[min(right, width - 1), 0]
        first, second = (s2, s1) if is_odd_row else (s1, s2)  # 135° and 0°, or 90° and 45°
        noise, pixels = noise_table[y + shift, shift + 2 * left :], out[y, 2 * left :]
        for x in range(column_count):
            common_term = np.float32(0.5) * centre[x + 1] + np.float32(0.25) * adjacent_row[x]
            a = (common_term + np.float32(0.25) * centre[x]) * (np.float32(1) - first[x])
            b = (common_term + np.float32(0.25) * centre[x + 2]) * (np.float32(1) + second[x])
            pixels[2 * x] = np.int32(min(a + np.float32(noise[2 * x]), np.float32(255)))
            pixels[2 * x + 1] = np.int32(min(b + np.float32(noise[2 * x + 1]), np.float32(255)))


SENSORS: dict[Role, type[SimulatedSensor]] = {
    "visible": SimulatedColourSensor,
    "thermal": SimulatedThermalSensor,
    "polar": SimulatedPolarSensor,
}
