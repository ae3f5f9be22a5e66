from fractions import Fraction

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from rtfuse.frame import Frame, StreamInfo
from rtfuse.imaging.gain import ThermalGain

RAMP = np.tile(np.linspace(7000, 7600, 320), (256, 1))
SCENE = (RAMP + np.random.default_rng(0).normal(0, 5, RAMP.shape)).astype(np.uint16)


def run_to_steady_state(gain, pixels, frame_count=150):
    return [gain.apply(pixels) for _ in range(frame_count)][-1].astype(int)


def test_a_narrow_range_on_a_large_offset_fills_the_grey_scale():
    image = ThermalGain().apply(SCENE + 40000)
    assert image.min() < 20 and image.max() > 200


@pytest.mark.parametrize("rows", [3, 25, 75])
def test_hot_object_does_not_change_other_pixels(rows):
    gain, with_hot_region = ThermalGain(), SCENE.copy()
    before = run_to_steady_state(gain, SCENE)
    with_hot_region[:rows] = np.linspace(12000, 16000, 320)
    after = run_to_steady_state(gain, with_hot_region)
    assert np.percentile(np.abs(after - before)[rows:], 99) <= 2
    assert after[:rows].min() > after[rows:].max()
    assert np.ptp(after[:rows]) > 5  # the hot region retains some detail


def test_hot_object_does_not_change_other_pixels_in_real_frames(data):
    frames = [
        cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in sorted((data / "thermal16/drive").iterdir())
    ]
    reference_gain, disturbed_gain = ThermalGain(), ThermalGain()
    for index, frame in enumerate(frames):
        with_hot_region = frame.copy()
        with_hot_region[200:360, : 10 * index] = 15000
        difference = (
            disturbed_gain.apply(with_hot_region)[360:].astype(int) - reference_gain.apply(frame)[360:]
        )
        assert abs(difference.mean()) < 3


def test_shutter_offset_jump_is_tracked_immediately():
    gain = ThermalGain()
    assert np.abs(run_to_steady_state(gain, SCENE) - gain.apply(SCENE + 500)).max() <= 1


def test_noise_of_uniform_scene_is_not_amplified():
    uniform_scene = np.random.default_rng(0).normal(8000, 3, (120, 160)).astype(np.uint16)
    assert ThermalGain().apply(uniform_scene).std() < 6


def test_level_and_span_are_celsius_only_with_a_temperature_scale():
    counts = np.array([[28315, 29315, 30315]], np.uint16)
    for scale, level, span in ((0.01, 20, 20), (None, 29315, 2000)):
        frame = Frame(counts, StreamInfo((3, 1), "mono", 16, Fraction(9), kelvin_per_count=scale), 0, 0)
        assert np.allclose(ThermalGain(level, span)(frame).picture, [[0, 127.5, 255]], atol=0.5)


def test_8_bit_input_is_unchanged():
    image = np.arange(256, dtype=np.uint8).reshape(16, 16)
    assert np.array_equal(ThermalGain().apply(image), image)


@given(
    arrays(
        st.sampled_from([np.uint16, np.int32, np.float32, np.float64]), array_shapes(min_dims=2, max_dims=2)
    )
)
def test_tone_curve_is_monotonic_for_any_input(pixels):
    image = ThermalGain().apply(pixels).ravel().astype(int)
    usable = np.flatnonzero(np.abs(pixels.ravel().astype(float)) < 1e30)
    assert all(np.diff(image[usable[np.argsort(pixels.ravel()[usable], kind="stable")]]) >= 0)
