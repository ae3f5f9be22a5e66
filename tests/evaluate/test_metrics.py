import runpy

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.metrics import get_reference_path
from rtfuse.errors import InputError
from rtfuse.evaluate import windows
from rtfuse.evaluate.baseline import fuse_laplacian_baseline
from rtfuse.evaluate.metrics import METRICS, compute_flicker, score
from rtfuse.formats.images import list_images, read_image
from rtfuse.imaging.colour import to_grey
from tests.support.requirements import skip_or_fail


@pytest.fixture(scope="module")
def reference(data):
    path = get_reference_path(data)
    return (
        runpy.run_path(str(path))["score"]
        if path.is_file()
        else skip_or_fail(f"the reference metrics, {path}")
    )


@st.composite
def draw_triplet(draw):
    """Draw two textured sources, each with a black, white or flat patch, and a fusion of them."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    shape = draw(st.integers(44, 90)), draw(st.integers(44, 300))
    sources = []
    for patch_rows in (slice(0, 20), slice(24, 44)):
        texture = cv2.GaussianBlur(rng.normal(size=shape), None, draw(st.sampled_from([0.3, 1, 4])))
        image = draw(st.integers(20, 230)) + draw(st.sampled_from([0.6, 5, 60])) * texture / texture.std()
        image[patch_rows, :30] = draw(st.sampled_from([0, 77, 255]))
        sources.append(image.clip(0, 255).astype(np.uint8))
    fuse = draw(
        st.sampled_from([np.maximum, fuse_laplacian_baseline, lambda a, b: a // 2 + b // 2, lambda a, b: ~a])
    )
    return *sources, fuse(*sources)


def assert_matches_reference(reference, *images):
    expected = reference(*images)
    assert score(*images, list(expected)) == pytest.approx(expected, abs=1e-3)


@given(draw_triplet())
def test_scores_match_reference_on_synthetic_images(reference, triplet):
    assert_matches_reference(reference, *triplet)


@pytest.mark.parametrize("name", ["tno", "roadscene", "msrs"])
def test_scores_match_reference_on_real_images(reference, data, name):
    thermal = list_images(data / "irvis" / name / "test/ir")[-2]
    a, b = (to_grey(read_image(path)) for path in (thermal, thermal.parents[1] / "vis" / thermal.name))
    for fused in (fuse_laplacian_baseline(a, b), np.maximum(a, b)):
        assert_matches_reference(reference, a, b, fused)


@given(draw_triplet())
def test_scores_are_symmetric_in_the_sources(triplet):
    a, b, fused = triplet
    assert score(a, b, fused) == pytest.approx(score(b, a, fused), abs=1e-5)


def test_exact_copy_has_ideal_scores():
    image = np.random.default_rng(0).permutation(np.arange(64 * 64) % 256).astype(np.uint8).reshape(64, 64)
    ideal = {"EN": 8, "MI": 16, "SCD": 0, "Nabf": 0, "VIF": 2, "SSIM": 1, "MS_SSIM": 1, "FMI": 1}
    ideal |= {"SD": image.std(), "Qabf": 0.9994 * 0.9879 / (1 + np.exp(-7.5)) / (1 + np.exp(-4.4))}
    assert score(image, image, image, ideal) == pytest.approx(ideal, abs=1e-4)


def test_sf_and_ag_of_a_ramp_follow_its_slope():
    ramp = np.tile(np.arange(0, 180, 3, dtype=np.uint8), (50, 1))
    assert score(ramp, ramp, ramp, ["SF", "AG"]) == pytest.approx({"SF": 3, "AG": 3 / np.sqrt(2)})


@pytest.mark.parametrize("level", [0, 255])
def test_blank_images_have_finite_scores(level):
    blank = np.full((50, 60), level, np.uint8)
    scores = score(blank, blank, blank)
    assert list(scores) == list(METRICS)
    assert np.isfinite(list(scores.values())).all()
    assert (scores["EN"], scores["VIF"], scores["MS_SSIM"]) == pytest.approx((0, 0, 1), abs=1e-6)


@given(draw_triplet(), st.sampled_from([3, 11, 17]))
def test_tiles_cover_every_window_once(triplet, size):
    taps, (a, _, fused) = windows.make_gaussian_taps(size, size / 5), np.array(triplet, np.float64)

    def compute_window_mean(image):
        return cv2.sepFilter2D(image, -1, taps, taps)[size // 2 : -(size // 2), size // 2 : -(size // 2)]

    actual = [
        moments[windows.COV_AF, :count][moments[windows.VALID, :count] > 0]
        for moments, count in windows.iter_tile_moments(np.float32(triplet), taps)
    ]
    expected = compute_window_mean(a * fused) - compute_window_mean(a) * compute_window_mean(fused)
    np.testing.assert_allclose(np.sort(np.concatenate(actual)), np.sort(expected, None), atol=1e-8)


def test_flicker_is_mean_absolute_brightness_change():
    assert compute_flicker([10, 12, 11, 11]) == 1


@pytest.mark.parametrize(
    ("fused", "message"),
    [(np.zeros((50, 51), np.uint8), "50x50.*51x50"), (np.zeros((50, 50), np.uint16), "8-bit")],
)
def test_wrong_size_or_dtype_is_rejected(fused, message):
    source = np.zeros((50, 50), np.uint8)
    with pytest.raises(InputError, match=message):
        score(source, source, fused)


def test_images_below_minimum_size_are_rejected():
    with pytest.raises(InputError, match="at least 44"):
        score(*np.zeros((3, 43, 100), np.uint8))
