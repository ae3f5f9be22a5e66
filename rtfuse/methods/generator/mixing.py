"""CPU kernels from the trunk's predictions to the fused image. `network.py` defines the steps in torch.

The *maps* have one value per 4×4 block: plane 0 is the fused tone (the block's mean level), and the others
are each source's gain for the detail within the block.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from rtfuse.frame import Image8
from rtfuse.imaging.colour import apply_luma_delta
from rtfuse.methods.generator.blocks import BLOCK_PX, MEAN_PLANES, MEAN_UNIT, MID_GREY, Planes, run_block_rows
from rtfuse.runtime.jit import inline, kernel
from rtfuse.schema import Variant

TRUNK_ONNX = "trunk.onnx"
"""The file in a model directory that holds the trunk alone."""

COEFFICIENTS_PER_GAIN = 4
"""A constant, and weights of the activity margin, the local contrast and the other sources' contrast."""

ACTIVITY_MARGIN_SCALE = 4.0
CONTRAST_HALF_LEVELS = 12.0
"""A block this many grey levels above the base layer has half the maximum local contrast."""

STATE_BIAS = 2048.0
"""Added to the tone in the state, so that an all-zero state differs from any frame like a scene cut."""

# Each frame, the maps move towards their new values by the fraction RATE + (difference / LIMIT)². Noise is
# therefore averaged, while a real change is followed at once and leaves no trail.
BLOCK_RATE, TONE_LIMIT, GAIN_LIMIT = 0.12, 6.0, 0.7
BRIGHTNESS_RATE, BRIGHTNESS_LIMIT = 0.02, 20.0

MEAN_DAMPING = {"natural": 0.5, "detail": 0.0}
"""The fraction by which the change of mean brightness is reduced again after the blocks' smoothing."""

CUT_LEVELS = 28.0
"""The mean change of block tone, in grey levels, at which a scene cut stops brightness smoothing."""

_ONE = np.float32(1)


def compute_smoothed_maps(
    statistics: Planes, coefficients: Planes, base_layer: Planes, state: Planes, variant: Variant
) -> Planes:
    """Return this frame's temporally smoothed maps, which are also the next `state`."""
    maps = np.empty_like(state)
    _compose_maps(statistics, coefficients, base_layer, variant == "natural", maps)
    _smooth_temporally(maps, state, MEAN_DAMPING[variant])
    return maps


def mix_sources(base: Image8, sources: tuple[Image8, ...], statistics: Planes, maps: Planes) -> Image8:
    """Return the fusion of the grey `sources`, with the chroma of `base`, which is (h, w, 1 or 3)."""
    fused = np.empty_like(base)
    rows, columns = maps.shape[1:]
    run_block_rows(_mix_band, rows + 1, columns, base, sources, statistics, maps, fused)
    return fused


@kernel
def _upsample_rows(coarse_rows: Planes, fine_rows: Planes) -> None:
    """Interpolate each row linearly to four times its length."""
    # The rows are processed as one flat row, which vectorises much better; their ends are fixed afterwards.
    blocks, pixels = coarse_rows.reshape(-1), fine_rows.reshape(-1)
    for x in range(len(blocks) - 1):
        left, difference = blocks[x], blocks[x + 1] - blocks[x]
        for step in range(BLOCK_PX):
            pixels[BLOCK_PX * x + 2 + step] = left + np.float32((step + 0.5) / BLOCK_PX) * difference
    for row in range(len(coarse_rows)):
        fine_rows[row, 0] = fine_rows[row, 1] = coarse_rows[row, 0]
        fine_rows[row, -1] = fine_rows[row, -2] = coarse_rows[row, -1]


@inline
def _interpolate_rows(
    upper: Planes, lower: Planes, lower_weight: np.float32, plane: int, x: int
) -> np.float32:
    value: np.float32 = upper[plane, x] + lower_weight * (lower[plane, x] - upper[plane, x])
    return value


@inline
def _get_rows_above(row: int, height: int) -> range:
    """Return the upsampled rows between the centres of `row - 1` and `row`."""
    return range(max(BLOCK_PX * row - 2, 0), min(BLOCK_PX * row + 2, height))


@inline
def _get_lower_weight(y: int) -> np.float32:
    return np.float32(((y + 2) % BLOCK_PX + 0.5) / BLOCK_PX)


@inline
def _to_grey_level(mean: np.float32) -> np.float32:
    return mean * np.float32(MEAN_UNIT) + np.float32(MID_GREY)


@kernel
def _compute_terms(
    statistics: Planes, y: int, upper: Planes, lower: Planes, mid_bands: Planes, terms: Planes
) -> None:
    """Compute one row of each source's mid band and gain terms (see `COEFFICIENTS_PER_GAIN`)."""
    source_count, width = mid_bands.shape
    lower_weight = _get_lower_weight(y)
    for source in range(source_count):
        current, after = MEAN_PLANES[source], MEAN_PLANES[(source + 1) % source_count]
        before = MEAN_PLANES[(source - 1) % source_count]
        for x in range(width):
            max_other_activity = max(statistics[after + 1, y, x], statistics[before + 1, y, x])
            activity_margin = statistics[current + 1, y, x] - max_other_activity
            terms[source, 0, x] = np.float32(ACTIVITY_MARGIN_SCALE) * activity_margin
        for x in range(width):
            block_level = _to_grey_level(statistics[current, y, x])
            mid_band = block_level - _interpolate_rows(upper, lower, lower_weight, source + 1, x)
            mid_bands[source, x] = mid_band
            terms[source, 1, x] = (mid_band + mid_band) / (abs(mid_band) + np.float32(CONTRAST_HALF_LEVELS))
    for source in range(source_count):
        after, before = (source + 1) % source_count, (source - 1) % source_count
        has_third_source = np.float32(after != before)
        for x in range(width):
            terms[source, 2, x] = terms[after, 1, x] + has_third_source * terms[before, 1, x]


@kernel
def _apply_coefficients(
    y: int,
    upper: Planes,
    lower: Planes,
    mid_bands: Planes,
    terms: Planes,
    has_signed_gains: bool,
    maps: Planes,
) -> None:
    source_count, width = mid_bands.shape
    lower_weight = _get_lower_weight(y)
    for x in range(width):
        maps[0, y, x] = _interpolate_rows(upper, lower, lower_weight, 0, x)
    for gain_index in range(2 * source_count):
        source, first = gain_index // 2, 1 + source_count + COEFFICIENTS_PER_GAIN * gain_index
        is_signed = has_signed_gains and source > 0
        for x in range(width):
            level = upper[first, x] + lower_weight * (lower[first, x] - upper[first, x])
            for term in range(1, COEFFICIENTS_PER_GAIN):
                weight = upper[first + term, x] + lower_weight * (
                    lower[first + term, x] - upper[first + term, x]
                )
                level += weight * terms[source, term - 1, x]
            squashed = level / np.sqrt(_ONE + level * level)
            # The signed curve is flat at zero, so that an unused source leaves no trace.
            gain = (squashed + squashed) * abs(squashed) if is_signed else _ONE + squashed
            if gain_index % 2:
                maps[0, y, x] += gain * mid_bands[source, x]
            else:
                maps[1 + source, y, x] = gain


@kernel
def _compose_maps(
    statistics: Planes, coefficients: Planes, base_layer: Planes, has_signed_gains: bool, maps: Planes
) -> None:
    planes, height, width = maps.shape
    source_count, rows, cells = planes - 1, base_layer.shape[1], base_layer.shape[2]
    # One row of each plane of the base layer, then of the coefficients.
    coarse_rows = np.empty((planes + len(coefficients), cells), np.float32)
    upper, lower = (
        np.empty((len(coarse_rows), width), np.float32),
        np.empty((len(coarse_rows), width), np.float32),
    )
    mid_bands, terms = (
        np.empty((source_count, width), np.float32),
        np.empty((source_count, COEFFICIENTS_PER_GAIN - 1, width), np.float32),
    )
    for row in range(-1, rows + 1):
        nearest = min(max(row, 0), rows - 1)
        for plane in range(planes):
            for x in range(cells):
                coarse_rows[plane, x] = base_layer[plane, nearest, x]
        for plane in range(len(coefficients)):
            for x in range(cells):
                coarse_rows[planes + plane, x] = coefficients[plane, nearest, x]
        upper, lower = lower, upper
        _upsample_rows(coarse_rows, lower)
        for y in _get_rows_above(row, height):
            _compute_terms(statistics, y, upper, lower, mid_bands, terms)
            _apply_coefficients(y, upper, lower, mid_bands, terms, has_signed_gains, maps)


@kernel
def _compare_brightness(maps: Planes, state: Planes) -> tuple[np.float64, np.float64]:
    """Return the mean tone of `state` minus that of `maps`, and the weight that the former gets."""
    _, height, width = maps.shape
    mean_difference = change = np.float64(0)
    for y in range(height):
        row_difference = row_change = np.float32(0)
        for x in range(width):
            difference = state[0, y, x] - np.float32(STATE_BIAS) - maps[0, y, x]
            row_difference += difference
            row_change += abs(difference)
        mean_difference += row_difference / (height * width)
        change += row_change / (height * width)
    state_weight = (
        1 - BRIGHTNESS_RATE - (mean_difference / BRIGHTNESS_LIMIT) ** 2 - (change / CUT_LEVELS) ** 4
    )
    return mean_difference, max(state_weight, np.float64(0))


@kernel
def _smooth_temporally(maps: Planes, state: Planes, mean_damping: float) -> None:
    """Smooth `maps` in place towards `state`: the mean brightness, each block, and the mean again."""
    planes, height, width = maps.shape
    mean_difference, brightness_weight = _compare_brightness(maps, state)
    shift = np.float32(STATE_BIAS) + np.float32(mean_difference * brightness_weight)
    state_weight, remaining_difference = np.empty(width, np.float32), 0.0
    for y in range(height):
        for x in range(width):
            maps[0, y, x] += shift
            state_weight[x] = 1 - BLOCK_RATE
        for plane in range(planes):
            scale = np.float32(1 / TONE_LIMIT if plane == 0 else 1 / GAIN_LIMIT)
            for x in range(width):
                change = (state[plane, y, x] - maps[plane, y, x]) * scale
                state_weight[x] -= change * change
        for plane in range(planes):
            for x in range(width):
                maps[plane, y, x] += max(state_weight[x], np.float32(0)) * (
                    state[plane, y, x] - maps[plane, y, x]
                )
        row_difference = np.float32(0)
        for x in range(width):
            row_difference += state[0, y, x] - maps[0, y, x]
        remaining_difference += float(row_difference) / (height * width)
    shift = np.float32(mean_damping * brightness_weight * remaining_difference)
    for y in range(height):
        for x in range(width):
            maps[0, y, x] += shift


@kernel
def _load_map_row(statistics: Planes, maps: Planes, row: int, coarse_rows: Planes) -> None:
    """Copy one row of `maps`, converting the tone to an offset from the weighted sum of the sources."""
    planes, columns = coarse_rows.shape
    for x in range(columns):
        coarse_rows[0, x] = maps[0, row, x] - np.float32(STATE_BIAS - 0.5)  # adding 0.5 rounds the result
    for plane in range(1, planes):
        mean = MEAN_PLANES[plane - 1]
        for x in range(columns):
            coarse_rows[plane, x] = gain = maps[plane, row, x]
            coarse_rows[0, x] -= gain * _to_grey_level(statistics[mean, row, x])


@inline
def _interpolate_four_rows(upper: np.float32, lower: np.float32) -> tuple[np.float32, ...]:
    step = (lower - upper) * np.float32(0.25)
    first = upper + np.float32(0.5) * step
    return first, first + step, first + np.float32(2) * step, first + np.float32(3) * step


@kernel
def _mix_strip(
    sources: tuple[Image8, ...], row: int, upper: Planes, lower: Planes, levels: NDArray[np.int32]
) -> None:
    """Mix the four pixel rows above the centre of block row `row` in one pass over the maps."""
    top, last = BLOCK_PX * row - 2, len(sources[0]) - 1
    y0, y1 = np.uint64(min(max(top, 0), last)), np.uint64(min(max(top + 1, 0), last))
    y2, y3 = np.uint64(min(top + 2, last)), np.uint64(min(top + 3, last))
    for x in range(levels.shape[1]):
        sum0, sum1, sum2, sum3 = _interpolate_four_rows(upper[0, x], lower[0, x])
        for source in range(len(sources)):
            gain0, gain1, gain2, gain3 = _interpolate_four_rows(upper[source + 1, x], lower[source + 1, x])
            sum0 += gain0 * np.float32(sources[source][y0, x])
            sum1 += gain1 * np.float32(sources[source][y1, x])
            sum2 += gain2 * np.float32(sources[source][y2, x])
            sum3 += gain3 * np.float32(sources[source][y3, x])
        levels[0, x], levels[1, x] = np.int32(sum0), np.int32(sum1)
        levels[2, x], levels[3, x] = np.int32(sum2), np.int32(sum3)


@kernel
def _store_clipped_row(levels: NDArray[np.int32], line: int, luma: Image8, y: int) -> None:
    for x in range(levels.shape[1]):
        luma[y, x] = min(max(levels[line, x], np.int32(0)), np.int32(255))


@kernel
def _mix_band(
    start: int,
    stop: int,
    base: Image8,
    sources: tuple[Image8, ...],
    statistics: Planes,
    maps: Planes,
    fused: Image8,
) -> None:
    """Mix strips `start` to `stop`. Strips lie between block rows' centres, so there are rows + 1."""
    height, width, channels = base.shape
    planes, rows, columns = maps.shape
    base_rows, fused_rows = base.reshape(height, -1), fused.reshape(height, -1)
    coarse_rows = np.empty((planes, columns), np.float32)  # one row of the maps
    upper = np.empty((planes, columns * BLOCK_PX), np.float32)
    lower = np.empty_like(upper)
    levels, luma = np.empty((BLOCK_PX, width), np.int32), np.empty((1, width), np.uint8)
    for row in range(start - 1, stop):
        _load_map_row(statistics, maps, min(max(row, 0), rows - 1), coarse_rows)
        upper, lower = lower, upper
        _upsample_rows(coarse_rows, lower)
        if row < start:
            continue
        _mix_strip(sources, row, upper, lower, levels)
        for y in _get_rows_above(row, height):
            if channels == 1:
                _store_clipped_row(levels, (y + 2) % BLOCK_PX, fused_rows, y)
            else:
                _store_clipped_row(levels, (y + 2) % BLOCK_PX, luma, 0)
                apply_luma_delta(base_rows[y], sources[0][y], luma[0], fused_rows[y])
