import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtfuse.evaluate import fmi


def compute_reference_fmi(a, f):
    """Compute FMI cell by cell from the Fréchet bounds: the lower one for a negative correlation."""
    cells = np.arange(9)
    cdf_a, cdf_f = np.r_[0, a.cumsum()], np.r_[0, f.cumsum()]
    correlation = np.corrcoef(a, f)[0, 1] if np.ptp(a) and np.ptp(f) else 0
    bound = np.array([[min(u, v) if correlation >= 0 else max(u + v - 1, 0) for v in cdf_f] for u in cdf_a])
    std_product = np.sqrt(np.cov(cells, aweights=a, ddof=0) * np.cov(cells, aweights=f, ddof=0))
    mixture_weight = correlation * std_product / (bound - np.outer(cdf_a, cdf_f)).sum() if std_product else 0
    joint = [
        mixture_weight * (bound[i + 1, j + 1] - bound[i, j + 1] - bound[i + 1, j] + bound[i, j])
        + (1 - mixture_weight) * a[i] * f[j]
        for i, j in itertools.product(cells, cells)
    ]
    h_a, h_f, h_joint = (-sum(p * np.log2(abs(p)) for p in masses if p) for masses in (a, f, joint))
    return 2 * (h_a + h_f - h_joint) / (h_a + h_f) if h_a + h_f else 0


@given(st.lists(st.tuples(st.integers(0, 511), st.integers(0, 511)), min_size=1, max_size=8))
def test_window_pairs_match_reference_definition(pairs):
    a, f = map(fmi._to_distributions, np.array(pairs).T)
    expected = [compute_reference_fmi(*pair) for pair in zip(a.T, f.T, strict=True)]
    assert fmi._compute_mutual_information(a, f) == pytest.approx(expected, abs=1e-9)


def test_missing_edge_lowers_score_of_its_windows():
    step, blank = np.zeros((2, 50, 52), np.uint8)
    step[:, 20:] = 200
    # One thin edge lies in 3 of 50 columns of windows, and only one of the two sources has it.
    assert fmi.compute_fmi(np.stack([step, blank, blank])) == pytest.approx(1 - 3 / 50 / 2)


def test_window_patterns_are_column_major():
    step = np.zeros((20, 20), np.uint8)
    step[:, 10:] = 200
    assert set(fmi._extract_patterns(step).ravel()) == {0, 0b111, 0b111_000, 0b111_000_000}
