"""Robust fit of a near-identity homography to per-block shift likelihoods.

Each block contributes its whole correlation surface, not only its peak. A block with a straight edge
therefore constrains one direction only, an unmatched block has no weight, and the result is continuous in the
images.
"""

from __future__ import annotations

import math

import numpy as np

from rtfuse.geometry import Points
from rtfuse.registration.mapping import Matrix
from rtfuse.registration.orientation import Float32Array

MIN_INLIER_SUPPORT = 0.7

_LIKELIHOOD_GAIN = 10.0  # log likelihood per unit of correlation
# Prior fraction of outlier blocks. A larger value lets the fit converge on a single depth plane.
_OUTLIER_FRACTION = 0.15
_FINAL_SIGMA_PX = 0.8
_UNIFORM_MOMENTS = np.outer([1, 0, 1], [1, 0, 1]).astype(np.float32)  # moments of a uniform likelihood


def compute_motion_basis(points: Points) -> Matrix:
    """Return the (n, 2, 8) Jacobian of `points` with respect to the motion parameters.

    The parameters are shift x and y, scale, roll, stretch, shear, and perspective x and y.
    """
    x, y = points.T
    one, zero = np.ones_like(x), np.zeros_like(x)
    dx = [one, zero, x, -y, x, y, x * x, x * y]
    dy = [zero, one, y, x, -y, x, x * y, y * y]
    return np.array([dx, dy]).transpose(2, 0, 1)


def to_matrix(parameters: Matrix) -> Matrix:
    x, y, scale, roll, stretch, shear, perspective_x, perspective_y = parameters
    rows = (
        [1 + scale + stretch, shear - roll, x],
        [shear + roll, 1 + scale - stretch, y],
        [-perspective_x, -perspective_y, 1],
    )
    return np.array(rows)


def to_parameters(matrix: Matrix) -> Matrix:
    (a, b, x), (c, d, y), (perspective_x, perspective_y, _) = matrix / matrix[2, 2]
    return np.array(
        [x, y, (a + d) / 2 - 1, (c - b) / 2, (a - d) / 2, (b + c) / 2, -perspective_x, -perspective_y]
    )


def fit_blocks(
    correlations: Float32Array,
    jacobian: Matrix,
    initial_parameters: Matrix,
    prior_std: Matrix,
    sigma_px: float,
) -> tuple[Matrix, Float32Array, Matrix]:
    """Return the maximum a posteriori parameters, each block's log likelihood ratio, and the covariance.

    `jacobian` is `compute_motion_basis` of the block centres, in pixels. The sum of `initial_parameters` and
    the result has a zero-mean Gaussian prior with standard deviations `prior_std`. The Gaussian window on
    each block's shift is annealed from `sigma_px` to `_FINAL_SIGMA_PX`.
    """
    odds = np.exp(_LIKELIHOOD_GAIN * correlations)
    excess_odds: Matrix = odds / odds.mean(axis=(1, 2), keepdims=True) - 1
    design_matrix, prior_precision, parameters = (
        jacobian.reshape(-1, len(prior_std)),
        np.diag(1 / prior_std**2),
        np.zeros(len(prior_std)),
    )
    iteration_count = 3 + math.ceil(3 * math.log2(sigma_px / _FINAL_SIGMA_PX))
    for sigma in (*np.geomspace(sigma_px, _FINAL_SIGMA_PX, iteration_count), _FINAL_SIGMA_PX):
        support, gradients, block_hessians = _evaluate_likelihood(
            excess_odds, jacobian @ parameters, float(sigma)
        )
        hessian = design_matrix.T @ (block_hessians @ jacobian).reshape(design_matrix.shape) + prior_precision
        parameters += np.linalg.solve(
            hessian, design_matrix.T @ gradients.ravel() - prior_precision @ (initial_parameters + parameters)
        )
    is_inlier = support > MIN_INLIER_SUPPORT
    inlier_hessian = design_matrix.T @ (block_hessians * is_inlier[:, None, None] @ jacobian).reshape(
        design_matrix.shape
    )
    return parameters, support, np.linalg.inv(inlier_hessian + prior_precision)


def _evaluate_likelihood(
    excess_odds: Float32Array, shifts: Points, sigma: float
) -> tuple[Float32Array, Points, Matrix]:
    """Return each block's log likelihood near its predicted shift, with the gradient and the curvature."""
    radius = excess_odds.shape[-1] // 2
    offsets = ((np.arange(-radius, radius + 1) - shifts[..., None]) / sigma).astype(np.float32)
    gaussian = np.exp(-0.5 * np.minimum(offsets * offsets, 100)) / (sigma * math.sqrt(2 * math.pi))
    moment_kernels = np.stack([gaussian, gaussian * offsets, gaussian * offsets * offsets], axis=-1)
    # Adding the uniform moments back gives unmeasured shifts, beyond `radius`, the chance likelihood.
    moments = moment_kernels[:, 1].transpose(0, 2, 1) @ excess_odds @ moment_kernels[:, 0] + _UNIFORM_MOMENTS
    mass = np.maximum(moments[:, 0, 0], 1e-3)
    inlier_probability = mass / (mass + _OUTLIER_FRACTION / (1 - _OUTLIER_FRACTION))
    x, y = moments[:, 0, 1] / mass, moments[:, 1, 0] / mass
    xx, yy = moments[:, 0, 2] / mass - x * x, moments[:, 2, 0] / mass - y * y
    xy = moments[:, 1, 1] / mass - x * y
    block_hessians = (
        _make_positive_definite(1 - xx, -xy, 1 - yy) * (inlier_probability / sigma**2)[:, None, None]
    )
    support = np.log((1 + mass) / 2)  # even prior odds, so that dark blocks do not penalize a match
    return support, np.stack([x, y], axis=-1) * (inlier_probability / sigma)[:, None], block_hessians


def _make_positive_definite(xx: Float32Array, xy: Float32Array, yy: Float32Array) -> Matrix:
    """Return symmetric 2×2 matrices whose diagonal is raised until both eigenvalues are at least 0.02."""
    diagonal_offset = np.maximum(0.02 - (xx + yy) / 2 + np.hypot((xx - yy) / 2, xy), 0)
    return np.stack([xx + diagonal_offset, xy, xy, yy + diagonal_offset], axis=-1).reshape(-1, 2, 2)
