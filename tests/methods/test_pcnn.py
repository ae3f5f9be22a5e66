import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import published_reference
from rtfuse.methods.nsst_pcnn.pcnn import count_firings, estimate_parameters


@given(st.integers(1, 50), st.integers(1, 70), st.booleans(), st.integers(0, 2**16))
def test_firing_counts_match_reference(rows, columns, per_neuron, seed):
    rng = np.random.default_rng(seed)
    stimulus = rng.random((rows, columns), np.float32) ** 3
    parameters = estimate_parameters(
        stimulus, 0.9 * rng.random((rows, columns), np.float32) if per_neuron else 0.2
    )
    # A fused multiply-add rounds differently, which can flip a neuron that is exactly at its threshold.
    assert (
        np.mean(
            count_firings(stimulus, parameters) == published_reference.count_firings(stimulus, parameters)
        )
        > 0.99
    )


def test_parameters_match_published_formulas():
    stimulus = np.random.default_rng(0).random((200, 200), np.float32) * 0.8
    activity_decay, threshold_decay, linking = estimate_parameters(stimulus, 0.25)
    otsu, alpha_f = 0.4, math.log(1 / 0.25)
    assert linking == pytest.approx((0.8 / otsu - 1) / 6, rel=0.03)
    v_e = math.exp(-alpha_f) + 1 + 6 * linking
    third_activity = (1 - math.exp(-3 * alpha_f)) / (1 - math.exp(-alpha_f)) + 6 * linking * math.exp(
        -alpha_f
    )
    assert -np.log(threshold_decay) == pytest.approx(math.log(v_e / otsu / third_activity), rel=0.03)
    assert -np.log(activity_decay) == pytest.approx(alpha_f)


def test_firing_count_rises_with_stimulus_from_zero():
    stimulus = np.repeat(np.float32([0, 0.01, 0.1, 1]), 20)[None].repeat(20, 0)
    counts = count_firings(stimulus, estimate_parameters(stimulus, float(stimulus.std())))[10, 10::20]
    assert 0 == counts[0] < counts[1] < counts[2] < counts[3]
    blank = np.zeros((4, 4), np.float32)
    assert not count_firings(blank, estimate_parameters(blank, 0.0)).any()
