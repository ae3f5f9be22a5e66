"""The parameter-adaptive pulse-coupled neural network (Chen et al., 2011; Yin et al., 2019).

U[n] = exp(−αf) U[n−1] + S (1 + λ K*Y[n−1]),  Y[n] = U[n] > E[n−1],  E[n] = exp(−αe) E[n−1] + V_E Y[n]
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from rtfuse.runtime.jit import kernel

Plane: TypeAlias = NDArray[np.float32]
Counts: TypeAlias = NDArray[np.uint8]

ITERATIONS = 110

_CHUNK_SIZE = 1024  # neurons per chunk
_CACHE_LINE_FLOATS = 16
_STEPS_PER_SWEEP = 11  # the chunks that these steps span stay in the L2 cache
_PLANE_PADDING = 13 * _CACHE_LINE_FLOATS  # padding between planes, to avoid cache-set conflicts
_UNREACHABLE_THRESHOLD = 1e20  # the threshold of a neuron with no stimulus


class PcnnParameters(NamedTuple):
    """Each decay is either a scalar or one value per neuron."""

    activity_decay: Plane
    """exp(−αf), which is σ."""
    threshold_decay: Plane
    """exp(−αe)."""
    linking: float
    """λ. V_E is exp(−αf) + 1 + 6λ."""


def estimate_parameters(stimulus: Plane, sigma: Plane | float) -> PcnnParameters:
    """Return the parameters for a `stimulus` from 0 to 1. `sigma`, below 1, is scalar or per neuron."""
    peak = float(stimulus.max())
    level, _ = cv2.threshold(cv2.convertScaleAbs(stimulus, alpha=255 / (peak or 1)), 0, 1, cv2.THRESH_OTSU)
    otsu_fraction = (level + 0.5) / 256
    linking = (1 / otsu_fraction - 1) / 6
    decay = np.asarray(sigma, np.float32)
    third_activity = 1 + decay * (1 + 6 * linking + decay)
    threshold_decay = np.minimum(otsu_fraction * peak * third_activity / (decay + (1 + 6 * linking)), 1)
    return PcnnParameters(decay, threshold_decay, linking)


def count_firings(stimulus: Plane, parameters: PcnnParameters) -> Counts:
    """Return the number of times that each neuron fires in `ITERATIONS` steps.

    The rows are concatenated, each followed by a neuron with no stimulus, and split into chunks whose length
    suits SIMD.
    """
    height, width = stimulus.shape
    stride = width + 1
    length = _CHUNK_SIZE * (stride // _CHUNK_SIZE + 1)
    counts = np.zeros((-(-height * stride // length), length), np.uint8)
    neurons = _allocate_aligned_zeros((5, counts.size + _PLANE_PADDING))
    grid = neurons[:, : height * stride].reshape(-1, height, stride)[..., :width]
    grid[0], grid[1], grid[2] = stimulus, parameters.activity_decay, parameters.threshold_decay
    _rescale_neurons(neurons, parameters.linking)
    _simulate_neurons(neurons, stride, np.float32(2 / parameters.linking), counts)
    return counts.ravel()[: height * stride].reshape(height, stride)[:, :width]


def _allocate_aligned_zeros(shape: tuple[int, ...]) -> Plane:
    buffer = np.zeros(math.prod(shape) + _CACHE_LINE_FLOATS, np.float32)
    start = -(buffer.ctypes.data // buffer.itemsize) % _CACHE_LINE_FLOATS
    return buffer[start : start + math.prod(shape)].reshape(shape)


@kernel
def _rescale_neurons(neurons: Plane, linking: float) -> None:
    """Express U and E in units of λS/2, so that S appears only in V_E, which replaces it in `neurons`."""
    v_e, u_decay, e_decay, e = neurons[0], neurons[1], neurons[2], neurons[4]
    for x in range(len(v_e)):
        is_unstimulated = v_e[x] < np.float32(1 / _UNREACHABLE_THRESHOLD)
        unit = max(v_e[x], np.float32(1 / _UNREACHABLE_THRESHOLD)) * np.float32(linking / 2)
        v_e[x] = (u_decay[x] + np.float32(1 + 6 * linking)) / unit
        e[x] = np.float32(_UNREACHABLE_THRESHOLD) if is_unstimulated else np.float32(0)
        e_decay[x] = np.float32(1) if is_unstimulated else e_decay[x]


@kernel
def _simulate_neurons(neurons: Plane, stride: int, feeding_input: np.float32, counts: Counts) -> None:
    """Run the network. Each sweep does several steps, each one chunk behind the last, for cache reuse."""
    chunk_count, length = counts.shape
    pulses, linking_input = np.zeros((2, (chunk_count + 2) * length), np.uint8), np.empty(length, np.uint8)
    for first in range(0, ITERATIONS, _STEPS_PER_SWEEP):
        steps = min(_STEPS_PER_SWEEP, ITERATIONS - first)
        for front in range(chunk_count + steps - 1):
            for lag in range(max(0, front - chunk_count + 1), min(steps, front + 1)):
                offset, previous, total = (front - lag) * length, (first + lag) % 2, counts[front - lag]
                left, fired = offset + length - 1, pulses[1 - previous, offset + length :]
                above, row, below = (
                    pulses[previous, left - stride :],
                    pulses[previous, left:],
                    pulses[previous, left + stride :],
                )
                for x in range(length):  # 2 K*Y, which is an integer
                    adjacent = np.uint8(above[x + 1] + below[x + 1] + row[x] + row[x + 2])
                    linking_input[x] = np.uint8(
                        adjacent + adjacent + above[x] + above[x + 2] + below[x] + below[x + 2]
                    )
                v_e, u_decay, e_decay = neurons[0, offset:], neurons[1, offset:], neurons[2, offset:]
                u, e = neurons[3, offset:], neurons[4, offset:]
                for x in range(length):
                    activity, increment = (
                        u_decay[x] * u[x] + (feeding_input + np.float32(linking_input[x])),
                        v_e[x],
                    )
                    fires = activity > e[x]
                    u[x], e[x], fired[x] = (
                        activity,
                        e_decay[x] * e[x] + (increment if fires else np.float32(0)),
                        fires,
                    )
                for x in range(length):
                    total[x] += fired[x]
