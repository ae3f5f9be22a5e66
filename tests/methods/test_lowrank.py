import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import published_reference
from rtfuse.methods.common.lowrank import solve_latent_low_rank, solve_robust_pca
from rtfuse.methods.rpca_latlrr import projection

seeds = st.integers(0, 2**16)


def make_low_rank_and_sparse(shape, rank, seed=0):
    """Return a low-rank matrix from 0 to 1, and a sparse one with gross errors in 3% of its entries."""
    rng = np.random.default_rng(seed)
    low_rank = rng.random((shape[0], rank)) @ rng.random((rank, shape[1])) / rank
    sparse = (rng.random(shape) < 0.03) * rng.choice([-0.4, 0.5], shape)
    return low_rank.astype(np.float32), sparse.astype(np.float32)


@pytest.mark.parametrize("shape", [(90, 120), (120, 90)])
def test_robust_pca_recovers_known_components(shape):
    low_rank, sparse = make_low_rank_and_sparse(shape, 4)
    assert np.abs(solve_robust_pca(low_rank + sparse, 120**-0.5) - low_rank).max() < 1e-3


@pytest.mark.parametrize("shape", [(90, 120), (120, 90)])
def test_latent_low_rank_recovers_known_components(shape):
    low_rank, sparse = make_low_rank_and_sparse(shape, 3)
    components = solve_latent_low_rank(low_rank + sparse, 0.02)
    clean = components.low_rank + components.salient
    assert np.linalg.norm(clean - low_rank) < 0.02 * np.linalg.norm(low_rank)
    assert np.array_equal(np.abs(low_rank + sparse - clean) > 0.2, sparse != 0)


@pytest.mark.parametrize("shape", [(40, 56), (56, 40), (48, 48)])
def test_latent_low_rank_matches_reference(shape):
    x = make_low_rank_and_sparse(shape, 5)[0] + np.random.default_rng(1).normal(0, 0.01, shape).astype(
        np.float32
    )
    for actual, expected in zip(
        solve_latent_low_rank(x, 0.8), published_reference.solve_latent_low_rank(x, 0.8), strict=True
    ):
        assert np.abs(actual - expected).max() < 1e-3


@given(st.integers(1, 20), st.integers(1, 20), st.sampled_from([0, 0.2, 1]), seeds)
def test_components_sum_to_input_at_high_noise_weight(rows, columns, contrast, seed):
    x = (0.5 * contrast * (1 + np.random.default_rng(seed).random((rows, columns)))).astype(np.float32)
    components = solve_latent_low_rank(x, 1e4)
    assert np.abs(components.low_rank + components.salient - x).max() < 0.02


def test_robust_pca_of_zeros_is_zero():
    assert not solve_robust_pca(np.zeros((9, 7), np.float32), 0.1).any()


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 3), seeds)
def test_the_projection_filter_equals_projecting_every_patch(rows, columns, iterations, seed):
    rng = np.random.default_rng(seed)
    image, matrix = rng.random((rows, columns), np.float32), rng.normal(0, 0.1, (64, 64)).astype(np.float32)
    expected = published_reference.extract_base(image, matrix, iterations)
    assert np.abs(projection.extract_base(image, matrix, iterations) - expected).max() < 1e-5


def test_the_learned_projection_suppresses_the_largest_directions_and_keeps_the_rest():
    scatter = projection.compute_patch_scatter(make_low_rank_and_sparse((60, 60), 6)[0])
    directions = np.linalg.svd(scatter)[0]
    gains = np.linalg.norm(projection.learn_projection(scatter, 3) @ directions, axis=0)
    assert gains == pytest.approx([0] * 3 + [1] * 61, abs=1e-5)
