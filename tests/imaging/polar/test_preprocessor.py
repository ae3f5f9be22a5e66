from fractions import Fraction

import numpy as np
import pytest

from benchmarks.polar_scenes import make_angle_images, make_slanted_edge, sample_mosaic
from rtfuse import stokes
from rtfuse.config.polar import PolarConfig
from rtfuse.errors import InputError
from rtfuse.formats.polar_calibration import PolarCalibration, PolarCalibrationHeader, save_polar_calibration
from rtfuse.frame import SONY_LAYOUT, Frame, StreamInfo, get_size_wh
from rtfuse.imaging.polar import PolarPreprocessor, render_stokes_images
from rtfuse.imaging.polar.noise import estimate_noise_model
from rtfuse.imaging.polar.views import read_point

SHAPE = (192, 256)


def simulate_mosaic(electrons, dolp=0.0, seed=0, layout=SONY_LAYOUT):
    ideal = sample_mosaic(make_angle_images(np.broadcast_to(electrons, SHAPE), dolp, 0.4), layout)
    return np.random.default_rng(seed).poisson(ideal).astype(np.uint16)


def make_frame(raw, pixel_format="polar_mono", layout=SONY_LAYOUT):
    return Frame(
        raw,
        StreamInfo(get_size_wh(raw), pixel_format, 8 if raw.itemsize == 1 else 12, Fraction(24), layout),
        0,
        0,
    )


def render_dolp(raw, **settings):
    return PolarPreprocessor(PolarConfig(**settings))(make_frame(raw)).dolp / 255


@pytest.mark.parametrize("electrons_per_count", [None, 1])
@pytest.mark.parametrize("demosaic", ["adaptive", "bilinear", "adaptive-half", "half"])
def test_denoising_removes_low_light_bias_and_preserves_true_dolp(demosaic, electrons_per_count):
    settings = {"demosaic": demosaic, "electrons_per_count": electrons_per_count}
    assert (
        render_dolp(simulate_mosaic(10), **settings).mean()
        < stokes(simulate_mosaic(10), "half").dolp.mean() / 3
    )
    assert render_dolp(simulate_mosaic(50, 0.3), **settings).mean() == pytest.approx(0.3, abs=0.02)


def test_denoising_does_not_blur_a_well_lit_step():
    raw = simulate_mosaic(2000, np.where(np.arange(SHAPE[1]) < 128, 0.1, 0.5))
    with_model, without_model = (render_dolp(raw, denoise=denoise).mean(axis=0) for denoise in (True, False))
    np.testing.assert_allclose(with_model, without_model, atol=0.003)
    assert np.diff(with_model).max() >= np.diff(without_model).max()


@pytest.mark.parametrize("counts_per_electron", [0.4, 6])
def test_sensor_gain_is_estimated_from_a_textured_frame(counts_per_electron):
    scene = np.kron(np.random.default_rng(1).uniform(200, 500, (8, 4)), np.ones((24, 64)))
    raw = np.rint(simulate_mosaic(scene, 0.2) * counts_per_electron).astype(np.uint16)
    noise = estimate_noise_model(stokes(raw, "half").raw_frame)
    assert noise.slope / noise.unit == pytest.approx(counts_per_electron, rel=0.2)


@pytest.mark.parametrize("demosaic", ["adaptive", "bilinear", "adaptive-half", "half"])
def test_noise_gain_matches_each_demosaic(demosaic):
    result = stokes(simulate_mosaic(1000), demosaic)
    assert result.s1.var() / 2000 == pytest.approx(result.raw_frame.method.noise_gain, rel=0.1)


def test_the_live_image_has_no_false_dolp_at_an_edge():
    edge = np.rint(make_slanted_edge(8, 0.5, 30, 220)).astype(np.uint8)
    assert render_dolp(edge).mean() < stokes(edge, "half").dolp.mean() / 4


def test_temporal_filter_reduces_noise_without_motion_blur():
    preprocessor = PolarPreprocessor(PolarConfig(temporal_frames=8))
    for step in range(20):
        columns = np.arange(SHAPE[1])
        bar = (columns >= 6 * step) & (columns < 6 * step + 20)  # S0 is uniform, so only DoLP moves
        raw = simulate_mosaic(1000, np.where(bar, 0.6, 0.2), seed=step)
        filtered = preprocessor(make_frame(raw)).dolp / 255
    unfiltered = render_dolp(raw)
    assert filtered[:, 90:].std() < unfiltered[:, 90:].std() / 2
    np.testing.assert_allclose(filtered.mean(axis=0), unfiltered.mean(axis=0), atol=0.02)


def test_preprocessor_matches_python_api():
    raw = simulate_mosaic(np.linspace(5, 3000, SHAPE[1]), 0.2)[:-1, :-1]
    preprocessed = PolarPreprocessor(PolarConfig())(make_frame(raw))
    assert np.array_equal(
        [preprocessed.picture, preprocessed.dolp], render_stokes_images(stokes(raw, "adaptive-half"))
    )


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(16), np.uint16(257), np.float32(1 / 255)])
def test_undeclared_bit_depth_is_inferred(scale):
    raw = np.full((8, 8), 200, np.uint8) * scale
    from_file = PolarPreprocessor(PolarConfig())(Frame(raw, StreamInfo.from_pixels(raw, Fraction(30)), 0, 0))
    assert abs(int(from_file.picture[0, 0]) - 200) <= 1
    assert abs(int(render_stokes_images(stokes(raw))[0][0, 0]) - 200) <= 1


def test_configured_layout_overrides_camera_layout():
    shifted = (45, 90), (0, 135)
    raw = simulate_mosaic(2000, 0.5, layout=shifted)
    from_camera = PolarPreprocessor(PolarConfig()).measure_stokes(make_frame(raw, layout=shifted))
    from_config = PolarPreprocessor(PolarConfig(layout=[[45, 90], [0, 135]])).measure_stokes(make_frame(raw))
    assert from_camera.aolp.mean() == from_config.aolp.mean() == pytest.approx(0.4, abs=0.01)


def test_four_angle_format_matches_its_mosaic():
    raw = simulate_mosaic(np.linspace(5, 3000, SHAPE[1]), 0.2)
    angles = np.dstack([raw[1::2, 1::2], raw[::2, 1::2], raw[::2, ::2], raw[1::2, ::2]])
    preprocessor = PolarPreprocessor(PolarConfig())
    assert np.array_equal(
        preprocessor(make_frame(angles, "polar_angles")).dolp, preprocessor(make_frame(raw)).dolp
    )


def test_colour_mosaic_file_is_detected():
    raw = simulate_mosaic(np.tile(np.kron([[900, 1500], [1500, 500]], np.ones((2, 2))), (48, 64)))
    assert PolarPreprocessor(PolarConfig())(make_frame(raw, "mono")).picture.shape == (96, 128, 3)
    assert PolarPreprocessor(PolarConfig(colour=False))(make_frame(raw, "mono")).picture.shape == (96, 128)


def test_counts_above_declared_bit_depth_are_rejected():
    with pytest.raises(InputError, match="more than 12 bits hold"):
        render_dolp(simulate_mosaic(30_000))


@pytest.mark.parametrize("demosaic", ["adaptive", "adaptive-half"])
@pytest.mark.parametrize("kind", ["polar_mono", "polar_colour", "polar_angles", "angles"])
@pytest.mark.parametrize("calibrated", [False, True])
def test_band_reading_matches_full_frame_reading(tmp_path, demosaic, kind, calibrated):
    rng, shape = np.random.default_rng(0), (204, 40)
    raw = rng.integers(60, 200, (102, 20, 4) if "angles" in kind else shape, np.uint8)
    maps = rng.integers(0, 900, shape, "u2"), rng.integers(0, 30, shape, "u2") * 300
    header = PolarCalibrationHeader(bit_depth=8, colour=False, layout=SONY_LAYOUT)
    sensor = PolarCalibration(header, *maps, rng.integers(-99, 99, (2, *shape), "i2"))
    save_polar_calibration(path := tmp_path / "sensor.npz", sensor)
    preprocessor = PolarPreprocessor(PolarConfig(demosaic=demosaic, calibration=path if calibrated else None))
    full_result = preprocessor.measure_stokes(raw_frame := make_frame(raw, kind))
    for y in range(len(full_result.s0)):
        band, row = preprocessor.measure_row(raw_frame, y)
        actual, expected = read_point(band, (9, row)), read_point(full_result, (9, y))
        assert (actual.s0, actual.dolp) == pytest.approx((expected.s0, expected.dolp), rel=1e-4)
    assert len(band.s0) < len(full_result.s0)
