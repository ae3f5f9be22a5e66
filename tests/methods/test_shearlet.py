import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtfuse.methods.nsst_pcnn.method import DIRECTIONS
from rtfuse.methods.nsst_pcnn.shearlet import merge_scales, split_directions, split_scales


def compute_bands(plane):
    low, details = split_scales(plane, len(DIRECTIONS))
    pairs = zip(details, DIRECTIONS, strict=True)
    return low, [np.concatenate(list(split_directions(detail[None], count))) for detail, count in pairs]


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 2**16))
def test_any_image_is_reconstructed(rows, columns, seed):
    plane = np.random.default_rng(seed).random((rows, columns), np.float32)
    low, levels = compute_bands(plane)
    assert [level.shape for level in levels] == [(count, rows, columns) for count in (16, 16, 8, 8)]
    assert np.abs(merge_scales(low, [level.sum(0) for level in levels]) - plane).max() < 1e-5


def test_shifting_the_image_shifts_every_band():
    plane = np.zeros((160, 160), np.float32)
    plane[70:86, 70:86] = np.random.default_rng(0).random((16, 16))
    (low, levels), (shifted_low, shifted_levels) = (
        compute_bands(plane),
        compute_bands(np.roll(plane, (1, 3), (0, 1))),
    )
    for bands, shifted in zip([low[None], *levels], [shifted_low[None], *shifted_levels], strict=True):
        assert np.abs(shifted[:, 1:, 3:] - bands[:, :-1, :-3]).max() < 1e-5


@pytest.mark.parametrize(("level", "frequency"), [(0, 0.4), (1, 0.18), (2, 0.09), (3, 0.045)])
def test_sinusoid_energy_is_in_the_band_of_its_scale_and_direction(level, frequency):
    y, x = np.mgrid[:128, :128]
    count = DIRECTIONS[level]
    for direction in range(count):
        slope = 4 * direction / count - 1
        fx, fy = (1, slope) if slope <= 1 else (2 - slope, 1)
        wave = np.cos(2 * np.pi * frequency * (fx * x + fy * y)).astype(np.float32)
        details = split_scales(wave, len(DIRECTIONS))[1]
        assert np.argmax([detail.var() for detail in details]) == level
        energies = [band[0, 32:96, 32:96].var() for band in split_directions(details[level][None], count)]
        assert energies[direction] > 0.98 * sum(energies)
