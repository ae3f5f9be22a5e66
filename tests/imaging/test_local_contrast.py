from fractions import Fraction

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from rtfuse.config import ThermalConfig
from rtfuse.frame import Frame, StreamInfo
from rtfuse.imaging.gain import ThermalGain
from rtfuse.imaging.local_contrast import apply_local_contrast, build_contrast_grid, estimate_noise
from rtfuse.imaging.tone_curve import apply_tone_curve, invert_tone_curve

STRENGTH = ThermalConfig().local_contrast
SHAPES = st.tuples(st.integers(1, 70), st.integers(1, 70))


def preprocess_counts(counts, **options):
    return ThermalGain(**options)(Frame(counts, StreamInfo.from_pixels(counts, Fraction(30), 16), 0, 0))


def make_scene(noise_counts=3):
    """A cold sky over warm ground, which sets a wide window."""
    scene = np.random.default_rng(0).normal(8000, noise_counts, (192, 240))
    scene[:80] -= 3000
    return scene


def interpolate_trilinear(volume, positions):
    corners = positions.astype(int) + np.indices((2, 2, 2)).reshape(3, 8).T[..., None, None]
    return sum(volume[tuple(corner)] * (1 - np.abs(positions - corner)).prod(axis=0) for corner in corners)


@given(SHAPES, st.integers(0, 99), st.floats(0, 1))
def test_pixel_step_interpolates_increasing_tables(shape, seed, strength):
    counts = np.random.default_rng(seed).normal(8000, 60, shape).astype(np.uint16)
    curve = preprocess_counts(counts, level=8000, span=510).tone_curve
    grid = build_contrast_grid(counts, curve, 2, strength)
    assert np.diff(grid.tables, axis=2).min() > 0
    levels = np.clip((counts - 8000.0) / 2 + 127.5, 0, 255)
    expected = interpolate_trilinear(grid.tables, np.array([*np.indices(shape) / grid.cell_px, levels / 2]))
    assert np.abs(apply_local_contrast(counts, curve, grid) - np.clip(expected, 0, 255)).max() < 0.51


@given(
    arrays(
        st.sampled_from([np.uint16, np.int32, np.float32, np.float64]), array_shapes(min_dims=2, max_dims=2)
    )
)
def test_any_input_stays_near_its_global_level(pixels):
    frame = preprocess_counts(pixels, local_contrast=1)
    is_usable = np.abs(pixels.astype(float)) < 1e30
    counts = np.where(is_usable, pixels, 0).astype(np.float32)
    difference = frame.picture.astype(int) - apply_tone_curve(counts, frame.tone_curve)
    assert np.abs(difference[is_usable]).max(initial=0) <= 25


@pytest.mark.parametrize("options", [{}, {"local_contrast": 1}, {"level": 8100}, {"span": 300}])
def test_inverse_tone_curve_recovers_the_levels(options):
    counts = np.random.default_rng(0).normal(8000, 50, (64, 64)).astype(np.float32)
    counts[:4], counts[-4:] = 5000, 15000
    curve, levels = preprocess_counts(counts, **options).tone_curve, np.arange(256)
    np.testing.assert_array_equal(
        apply_tone_curve(invert_tone_curve(levels, curve).astype(np.float32), curve), levels
    )


def test_noise_estimate_ignores_edges():
    assert estimate_noise(make_scene(7).astype(np.uint16)) == pytest.approx(7, rel=0.1)


def test_texture_is_amplified():
    counts = (make_scene() + 60 * np.sin(np.arange(240) / 3)).astype(np.uint16)
    plain, enhanced = (ThermalGain(local_contrast=strength).apply(counts)[120:] for strength in (0, STRENGTH))
    assert enhanced.std() > 1.5 * plain.std()


@pytest.mark.parametrize("noise_counts", [3, 10, 30])
def test_noise_is_not_amplified(noise_counts):
    scene = make_scene(noise_counts).astype(np.uint16)
    for counts in (scene, scene[80:]):
        plain, enhanced = (ThermalGain(local_contrast=strength).apply(counts)[-60:] for strength in (0, 1))
        assert enhanced.std() < 1.2 * plain.std()


def test_hot_object_has_no_halo():
    scene = make_scene()
    scene[120:160, 100:130] += 3000
    ground = cv2.blur(ThermalGain(local_contrast=1).apply(scene.astype(np.uint16)).astype(np.float32), (5, 5))
    assert np.ptp(ground[140, :96]) < 1.5


def test_fire_leaves_distant_pixels_unchanged():
    scene = make_scene()[80:] + np.linspace(0, 200, 240)
    with_fire = scene.copy()
    with_fire[:20] = 15000
    before, after = (
        ThermalGain(local_contrast=STRENGTH).apply(x.astype(np.uint16)) for x in (scene, with_fire)
    )
    assert np.percentile(np.abs(after.astype(int) - before)[60:], 99) <= 2


def test_8_bit_input_and_fixed_windows_are_unchanged():
    counts = (make_scene() + 60 * np.sin(np.arange(240) / 3)).astype(np.uint16)
    image = ThermalGain().apply(counts)
    np.testing.assert_array_equal(ThermalGain(local_contrast=1).apply(image), image)
    for window in ({"level": 8000}, {"span": 500}):
        expected = ThermalGain(**window).apply(counts)
        np.testing.assert_array_equal(ThermalGain(**window, local_contrast=1).apply(counts), expected)


def test_cold_bird_is_not_a_silhouette(data):
    counts = cv2.imread(str(data / "thermal16/stills/IR_2412.png"), cv2.IMREAD_UNCHANGED)
    wing = ThermalGain(local_contrast=STRENGTH).apply(counts)[270:330, 285:345]
    assert np.ptp(np.percentile(wing, (5, 95))) > 30
