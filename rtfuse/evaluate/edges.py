"""Gradient metrics: Qabf, Nabf, SF and AG. `images` is (3, h, w): source A, source B and the result F."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from rtfuse.evaluate.vector_math import HALF_PI, LOG2_E, approximate_arctan_ratio, approximate_exp2
from rtfuse.frame import Image8
from rtfuse.runtime.jit import inline, kernel


@kernel
def _compute_sobel_row(padded: Any, y: int, energy: Any, angle: Any) -> None:
    """Compute row `y` of each image's Sobel gradient: its exact squared magnitude, and its angle in ±π/2."""
    for plane in range(3):
        above, row, below = padded[plane, y], padded[plane, y + 1], padded[plane, y + 2]
        energies, angles = energy[plane], angle[plane]
        for x in range(len(energies)):
            main_diagonal, anti_diagonal = (
                f32(below[x + 2]) - f32(above[x]),
                f32(above[x + 2]) - f32(below[x]),
            )
            dx = main_diagonal + anti_diagonal + f32(2) * (f32(row[x + 2]) - f32(row[x]))
            dy = anti_diagonal - main_diagonal + f32(2) * (f32(above[x + 1]) - f32(below[x + 1]))
            energies[x] = dx * dx + dy * dy
            angles[x] = approximate_arctan_ratio(dy, dx)


@inline
def _compute_inverse_sigmoid(x: Any, slope: float, centre: float) -> Any:
    """Return 1 / sigmoid(`slope` × (`x` − `centre`))."""
    return f32(1) + approximate_exp2(f32(slope) * LOG2_E * (f32(centre) - x))


@kernel
def _sum_preserved_edges(energy: Any, angle: Any, source: int) -> tuple[float, float]:
    """Return one row's weighted edge preservation for `source`, and the sum of the weights."""
    preserved = total = f32(0)
    for x in range(energy.shape[1]):
        source_energy, fused_energy = energy[source, x], energy[2, x]
        ratio = np.sqrt(min(source_energy, fused_energy) / max(source_energy, fused_energy, f32(1)))
        alignment = f32(1) - abs(angle[source, x] - angle[2, x]) / HALF_PI
        strength = np.sqrt(source_energy)
        preserved += strength / (
            _compute_inverse_sigmoid(ratio, 15, 0.5) * _compute_inverse_sigmoid(alignment, 22, 0.8)
        )
        total += strength
    return float(f32(0.9994 * 0.9879) * preserved), float(total)


@kernel
def _sum_artifact_edges(energy: Any, angle: Any, source: int) -> tuple[float, float]:
    """Return one row's weighted loss where F's edge exceeds both sources', and the sum of the weights."""
    artifacts = total = f32(0)
    for x in range(energy.shape[1]):
        source_energy, fused_energy = energy[source, x], energy[2, x]
        strength = np.sqrt(source_energy) / f32(8)
        weight = strength * np.sqrt(strength) if source_energy >= f32(16 * 16) else f32(0.001)
        ratio = np.sqrt(min(source_energy, fused_energy) / max(fused_energy, f32(1)))
        alignment = abs(abs(angle[source, x] - angle[2, x]) / HALF_PI - f32(1))
        inverse_preservation = _compute_inverse_sigmoid(ratio, 19, 0.5)
        inverse_preservation *= _compute_inverse_sigmoid(alignment, 22, 0.5)
        loss = f32(1) - np.sqrt(f32(0.9999 * 0.9995) / inverse_preservation)
        artifacts += weight * loss if fused_energy > max(energy[0, x], energy[1, x]) else f32(0)
        total += weight
    return float(artifacts), float(total)


@kernel
def _compute_edge_score(padded: Any, count_artifacts: bool) -> float:
    width = padded.shape[2] - 2
    energy, angle = np.empty((3, width), f32), np.empty((3, width), f32)
    numerator = denominator = 0.0
    for y in range(padded.shape[1] - 2):
        _compute_sobel_row(padded, y, energy, angle)
        for source in range(2):
            sums = (
                _sum_artifact_edges(energy, angle, source)
                if count_artifacts
                else _sum_preserved_edges(energy, angle, source)
            )
            numerator, denominator = numerator + sums[0], denominator + sums[1]
    return numerator / denominator if denominator else 0.0


def compute_qabf(images: NDArray[np.uint8]) -> float:
    """Return the fraction of the sources' edges that the result preserves (Xydeas and Petrović, 2000)."""
    return _compute_edge_score(np.pad(images, [(0, 0), (1, 1), (1, 1)]), count_artifacts=False)


def compute_nabf(images: NDArray[np.uint8]) -> float:
    """Return the edge loss where the result has a stronger edge than both sources (Kumar, 2013)."""
    return _compute_edge_score(np.pad(images, [(0, 0), (1, 1), (1, 1)], "reflect"), count_artifacts=True)


@kernel
def _sum_gradients(padded: Any) -> tuple[float, float, float]:
    dx_squares = dy_squares = magnitudes = 0.0
    for y in range(padded.shape[0] - 2):
        above, row, below = padded[y], padded[y + 1], padded[y + 2]
        row_dx_squares = row_dy_squares = row_magnitudes = f32(0)
        for x in range(padded.shape[1] - 2):
            dx, dy = f32(row[x + 2]) - f32(row[x]), f32(below[x + 1]) - f32(above[x + 1])
            row_magnitudes += np.sqrt(dx * dx + dy * dy)
            row_dy_squares += (f32(row[x + 1]) - f32(above[x + 1])) ** 2
        for x in range(padded.shape[1] - 3):
            row_dx_squares += (f32(row[x + 2]) - f32(row[x + 1])) ** 2
        dx_squares, magnitudes = dx_squares + float(row_dx_squares), magnitudes + float(row_magnitudes)
        dy_squares += float(row_dy_squares) if y else 0.0
    return dx_squares, dy_squares, magnitudes


def compute_sf_and_ag(fused: Image8) -> tuple[float, float]:
    """Return the spatial frequency and the average gradient of the grey image `fused`."""
    height, width = fused.shape
    # Odd reflection extrapolates linearly, which makes the central differences one-sided at the border.
    dx_squares, dy_squares, magnitudes = _sum_gradients(
        np.pad(fused.astype(np.int16), 1, "reflect", reflect_type="odd")
    )
    frequency = np.sqrt(dx_squares / (height * (width - 1)) + dy_squares / ((height - 1) * width))
    return frequency, magnitudes / np.sqrt(8) / fused.size
