import numpy as np
import pytest

from benchmarks.polar_scenes import make_angle_images, make_hazy_scene, sample_mosaic
from rtfuse import render_view, stokes
from rtfuse.imaging.polar.views import compute_view_values

GROUND = np.s_[48:]  # the rows below the horizon


def capture_frame(light, electrons=10_000, seed=0):
    """Return 8-bit counts with shot noise, where `electrons` is the full scale."""
    counts = np.random.default_rng(seed).poisson(light * electrons) * (255 / electrons)
    return np.rint(counts.clip(max=255)).astype(np.uint8)


def measure_error(image, expected):
    """Return the mean absolute error below the horizon, in grey levels."""
    scale = len(expected) // len(image)
    return np.abs(image - 255 * expected[::scale, ::scale])[len(image) // 4 :].mean()


@pytest.mark.parametrize(("dolp", "aolp_rad"), [(0.08, 0), (0.2, 0.6), (0.4, 2.5)])
def test_dehaze_recovers_the_radiance(dolp, aolp_rad):
    angles, radiance = make_hazy_scene(dolp, aolp_rad)
    result = stokes(capture_frame(angles), dehaze_strength=1)
    assert measure_error(render_view(result, "s0"), radiance) > 30
    assert measure_error(render_view(result, "dehaze"), radiance) < 6


@pytest.mark.parametrize("demosaic", ["adaptive", "bilinear", "adaptive-half", "half"])
def test_dehaze_works_with_every_demosaic(demosaic):
    angles, radiance = make_hazy_scene()
    result = stokes(capture_frame(sample_mosaic(angles)), demosaic, dehaze_strength=1)
    assert measure_error(render_view(result, "dehaze"), radiance) < 10


def test_dehaze_removes_the_colour_of_the_airlight():
    angles, radiance = make_hazy_scene()
    haze = angles - make_angle_images(radiance * np.repeat([0, 0.3, 0.5, 0.8], 48)[:, None], 0)
    tint = np.tile(np.kron([[-0.25, 0], [0, 0.25]], np.ones((2, 2))), (48, 64))
    raw = capture_frame(sample_mosaic(angles + haze * tint[..., None]))
    result = stokes(raw, "half", colour=True, dehaze_strength=1)
    hazy, clear = (render_view(result, view)[28:].mean(axis=(0, 1)) for view in ("s0", "dehaze"))
    assert np.ptp(hazy) > 25
    assert np.ptp(clear) < 4


@pytest.mark.parametrize("scene", ["unpolarized", "glossy object", "varied angles", "black", "saturated"])
def test_a_scene_without_haze_is_unchanged(scene):
    _, radiance = make_hazy_scene()
    dolp, aolp_rad = np.zeros_like(radiance), np.zeros_like(radiance)
    if scene == "glossy object":
        dolp[20:90, 40:140] = 0.4
    elif scene == "varied angles":
        dolp, aolp_rad = dolp + 0.3, aolp_rad + np.linspace(0, np.pi, 256)
    light = {"black": 0, "saturated": 20}.get(scene, 1) * make_angle_images(radiance, dolp, aolp_rad)
    result = stokes(capture_frame(light))
    assert np.abs(render_view(result, "dehaze").astype(int) - render_view(result, "s0")).max() <= 1


@pytest.mark.parametrize(("electrons", "max_gain"), [(10_000, 5.5), (300, 1.5)])
def test_noise_gain_is_bounded(electrons, max_gain):
    result = stokes(capture_frame(make_hazy_scene()[0], electrons), dehaze_strength=1)
    before, after = (compute_view_values(result, view)[:36].std() for view in ("s0", "dehaze"))
    assert after < max_gain * before


def test_strength_zero_returns_s0():
    result = stokes(capture_frame(make_hazy_scene()[0]), dehaze_strength=0)
    np.testing.assert_allclose(compute_view_values(result, "dehaze"), result.s0, atol=1e-3)


def test_a_glint_in_one_frame_does_not_change_the_rest_of_the_image():
    angles, _ = make_hazy_scene()
    result = stokes(capture_frame(angles))
    expected = render_view(result, "dehaze")[GROUND].mean()
    angles[:30, :60] = make_angle_images(np.float64(0.55), 0.5, 0.6)
    raw = capture_frame(angles, seed=1)
    assert abs(render_view(stokes(raw), "dehaze")[GROUND].mean() - expected) > 10
    assert abs(render_view(stokes(raw, out=result), "dehaze")[GROUND].mean() - expected) < 2


def test_the_airlight_follows_an_exposure_step_after_a_black_frame():
    angles, radiance = make_hazy_scene()
    result = None
    for exposure in (1, 0, 0.6):
        result = stokes(capture_frame(exposure * angles), dehaze_strength=1, out=result)
        assert measure_error(render_view(result, "dehaze"), exposure * radiance) < 6


@pytest.mark.parametrize("seed", range(12))
def test_random_frames_give_finite_values(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(8, (40, 700) if seed % 2 else (700, 40))
    raw = rng.integers(0, rng.integers(1, 256), shape, np.uint8)
    result = stokes(raw, "half", colour=seed % 3 == 0, white_balance="auto")
    values = compute_view_values(result, "dehaze")
    assert values.shape[:2] == result.s0.shape
    assert np.isfinite(values).all()
    assert values.min() >= 0
