"""The edge-guided thermal upscaler, against a NumPy oracle and planted scenes."""

import cv2
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from rtfuse.imaging.upscale import (
    GATE_EPSILON,
    compute_guide_gains,
    load_weights,
    select_scale,
    upscale_thermal,
)
from rtfuse.runtime.thread_budget import override_thread_budget
from tests.support.alignment import make_scene_pair


def reduce_image(image, scale):
    return cv2.resize(image, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA)


def get_windows(image, side, mode):
    return sliding_window_view(np.pad(image.astype(float), side // 2, mode), (side, side))


def compute_expected_gains(thermal, guide):
    padded = (np.pad(image.astype(float), 3, "symmetric") for image in (thermal, guide))
    t, g = (image[1:-1, 1:-1] - sliding_window_view(image, (3, 3)).mean(axis=(2, 3)) for image in padded)
    tg, tt, gg = (sliding_window_view(product, (5, 5)).mean(axis=(2, 3)) for product in (t * g, t * t, g * g))
    return tg / (gg + 4) * (tg**2 / (gg + 4) / (tt + 1)) ** 2


def compute_expected_image(thermal, guide, scale):
    reduced_guide, weights = reduce_image(guide, scale), load_weights(scale)
    gains = compute_expected_gains(thermal, reduced_guide)
    windows = get_windows(thermal, 5, "edge") - gains[..., None, None] * get_windows(reduced_guide, 5, "edge")
    values = windows.reshape(*thermal.shape, 25)
    hidden = features = np.delete(values, 12, axis=2) - values[..., 12:13]
    for layer in (weights.first, *weights.deeper):
        value, gate = hidden @ layer[::2].T, np.abs(hidden @ layer[1::2].T)
        hidden = value * gate / (np.abs(value) + gate + GATE_EPSILON)
    blocks = np.concatenate([features, hidden], axis=2) @ weights.output.T + values[..., 12:13]
    image = blocks.reshape(*thermal.shape, scale, scale).swapaxes(1, 2).reshape(guide.shape)
    return np.clip(image + np.kron(gains, np.ones((scale, scale))) * guide, 0, 255)


@pytest.mark.parametrize("scale", [2, 4])
@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (9, 1), (5, 161), (131, 13)])
def test_kernels_match_the_oracle(shape, scale):
    rng = np.random.default_rng(0)
    guide = rng.integers(0, 256, (shape[0] * scale, shape[1] * scale), np.uint8)
    thermal = cv2.add(reduce_image(guide, scale), rng.integers(0, 30, shape, np.uint8))
    with override_thread_budget(2):
        upscaled = upscale_thermal(thermal, guide)
    assert np.abs(upscaled - compute_expected_image(thermal, guide, scale)).max() < 0.51


@pytest.mark.parametrize("scale", [2, 4])
def test_filter_beats_bicubic_and_a_matching_guide_of_either_polarity_adds_more(scale):
    expected = make_scene_pair(size=(160, 120))[0]
    thermal = reduce_image(expected, scale)
    bicubic_db = cv2.PSNR(cv2.resize(thermal, (160, 120), interpolation=cv2.INTER_CUBIC), expected)
    unguided_db = cv2.PSNR(upscale_thermal(thermal, np.zeros_like(expected)), expected)
    assert unguided_db > bicubic_db + 0.5
    for guide in (expected // 2, 255 - expected):
        assert cv2.PSNR(upscale_thermal(thermal, guide), expected) > unguided_db + 6


def test_guide_texture_stays_out_of_flat_and_sloping_areas():
    rng = np.random.default_rng(0)
    texture = cv2.add(make_scene_pair(size=(160, 120))[0], rng.integers(0, 40, (120, 160), np.uint8))
    for level in (0, 77, 255):
        assert (upscale_thermal(np.full((30, 40), level, np.uint8), texture) == level).all()
    ramp = (np.arange(40) * 3 + rng.normal(60, 1.5, (30, 40))).astype(np.uint8)
    copied = cv2.absdiff(upscale_thermal(ramp, texture), upscale_thermal(ramp, np.zeros_like(texture)))
    assert copied.max() <= 2 and copied.mean() < 0.05


def test_unrelated_guide_has_almost_no_gain():
    thermal, guide = (make_scene_pair(seed, (80, 60))[0] for seed in (0, 1))
    assert np.abs(compute_guide_gains(thermal, guide)).mean() < 0.02


def test_only_small_cores_that_are_enlarged_enough_are_filtered():
    assert [select_scale((160, 120), magnification) for magnification in (1.5, 2, 4)] == [None, 2, 4]
    assert (select_scale((384, 288), 2), select_scale((640, 512), 2)) == (2, None)
