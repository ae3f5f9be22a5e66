"""`nsst-pcnn`: Dong, Du, Su, Zhao and Yu. Shearlets, a Siamese network and pulse-coupled neurons."""

from __future__ import annotations

from functools import reduce
from pathlib import Path

import cv2
import numpy as np

from rtfuse.frame import Pixels, get_size_wh
from rtfuse.methods.common.pairs import PairMethod, PlaneNetwork, describe_stored_network, find_model
from rtfuse.methods.common.tiles import Planes, Tiling
from rtfuse.methods.nsst_pcnn.pcnn import count_firings, estimate_parameters
from rtfuse.methods.nsst_pcnn.shearlet import merge_scales, split_directions, split_scales
from rtfuse.protocols import Backend, FusionMethod

TILING = Tiling(unit_px=16, receptive_radius_px=16, max_side_px=672)
DIRECTIONS = (16, 16, 8, 8)
"""The number of directional bands at each level, from the finest to the coarsest."""

_SIMILARITY_THRESHOLD = 0.6
_WINDOW = (3, 3)
_DECISION_BLUR_PX = 4
_VISIBILITY_POWER = 0.6
_MAX_SIGMA = 0.9  # at 1 a neuron's activity would never decay


def fuse_low_bands(first: Pixels, second: Pixels, decision: Pixels) -> Pixels:
    """Fuse Laplacian pyramids: by `decision` where the sources are similar, else by the higher energy."""
    coarser: Pixels | float = 0.0
    if min(first.shape) > 1:
        size = get_size_wh(first)
        small_first, small_second, small_decision = map(cv2.pyrDown, (first, second, decision))
        coarser = cv2.pyrUp(fuse_low_bands(small_first, small_second, small_decision), dstsize=size)
        first, second = (
            first - cv2.pyrUp(small_first, dstsize=size),
            second - cv2.pyrUp(small_second, dstsize=size),
        )
    energy_first, energy_second, cross_energy = (
        cv2.blur(product, _WINDOW) for product in (first * first, second * second, first * second)
    )
    is_similar = 2 * cross_energy > _SIMILARITY_THRESHOLD * (energy_first + energy_second)
    first_weight = np.where(is_similar, decision, energy_first >= energy_second)
    fused: Pixels = coarser + second + first_weight * (first - second)
    return fused


def _compute_sigmas(stimulus: Pixels) -> list[Pixels | float]:
    """Return the paper's three choices of σ: standard deviation, local energy and local visibility."""
    mean = cv2.blur(stimulus, _WINDOW)
    deviation = cv2.blur(cv2.absdiff(stimulus, mean), _WINDOW)
    visibility = deviation / np.maximum(mean, 1e-6) ** _VISIBILITY_POWER
    local_sigmas = (cv2.blur(stimulus * stimulus, _WINDOW), visibility)
    return [float(stimulus.std()), *(sigma.clip(0, _MAX_SIGMA) for sigma in local_sigmas)]


def fuse_high_bands(bands: Planes) -> Pixels:
    """Select each coefficient from the source whose neuron fired more in three runs; ties by magnitude."""
    stimuli = np.abs(bands)
    stimuli /= stimuli.max() or 1
    firings = stimuli / 2  # a tie-breaker, smaller than one firing
    for source, stimulus in enumerate(stimuli):
        for sigma in _compute_sigmas(stimulus):
            firings[source] += count_firings(stimulus, estimate_parameters(stimulus, sigma))
    fused: Pixels = np.where(firings[0] >= firings[1], bands[0], bands[1])
    return fused


def fuse_pair(network: PlaneNetwork, sources: Planes) -> Planes:
    lows, details = zip(*(split_scales(source, len(DIRECTIONS)) for source in sources), strict=True)
    prefers_first = TILING.run_network(network, np.stack(lows)) > 0.5
    decision = cv2.GaussianBlur(prefers_first.astype(np.float32), (0, 0), _DECISION_BLUR_PX)
    fused_details = [
        reduce(np.add, map(fuse_high_bands, split_directions(np.stack(pair), count)))
        for count, *pair in zip(DIRECTIONS, *details, strict=True)
    ]
    return merge_scales(fuse_low_bands(lows[0], lows[1], decision), fused_details)


def open_method(backend: Backend, model: Path | None) -> FusionMethod:
    directory = find_model("nsst-pcnn", model)
    return PairMethod(
        fuse_pair,
        describe_stored_network(directory, "rtfuse.methods.nsst_pcnn.network:SiameseNetwork"),
        backend,
    )
