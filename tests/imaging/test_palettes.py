import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtfuse.imaging.colour_scale import format_labels
from rtfuse.imaging.palettes import COLOURS, apply_palette, render_uncovered
from rtfuse.imaging.warm_areas import estimate_surroundings

SHAPES = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(SHAPES, st.sampled_from(sorted(COLOURS)), st.integers(0, 99), st.booleans())
def test_palette_kernel_matches_numpy(shape, palette, seed, has_coverage):
    levels, base, noise = np.random.default_rng(seed).integers(0, 256, (3, *shape), np.uint8)
    coverage = noise & 1 if has_coverage else None
    difference = base - cv2.blur(base, (5, 5)).astype(float)
    offset = np.floor(np.clip(1.5 * (difference - np.clip(difference, -2, 2)), -40, 40) + 0.5)
    expected = np.clip(COLOURS[palette][levels] + offset[..., None], 0, 255)
    if has_coverage:
        expected = np.where(coverage[..., None], expected, render_uncovered(base))
    elif palette.endswith("-hot"):
        expected = expected[..., 0]
    np.testing.assert_array_equal(apply_palette(levels, palette, base, 1, coverage), expected)


@pytest.mark.parametrize("palette", sorted(COLOURS))
def test_uncovered_colours_are_in_no_palette(palette):
    uncovered = render_uncovered(np.arange(256, dtype=np.uint8)[:, None]).astype(int)
    assert np.abs(uncovered - COLOURS[palette]).max(axis=2).min() >= 10


@given(SHAPES, st.integers(0, 255))
def test_uniform_image_is_its_own_surroundings(shape, level):
    assert (estimate_surroundings(np.full(shape, level, np.uint8)) == level).all()


@pytest.mark.parametrize(
    ("values", "is_celsius", "expected"),
    [
        ((40, 20, -0.01), True, ["40.0", "20.0", "0.0"]),
        ((20.1, 20.0), True, ["20.10", "20.00"]),
        ((9000.4, 8000), False, ["9000", "8000"]),
    ],
)
def test_labels_resolve_their_steps(values, is_celsius, expected):
    assert format_labels(np.array(values), is_celsius) == expected
