"""Latent low-rank representation and robust PCA, by inexact augmented Lagrange multipliers.

Both expect values from 0 to 1. The notation is that of Liu and Yan (ICCV 2011).
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Matrix: TypeAlias = NDArray[np.float32]

INITIAL_PENALTY = 1e-6
SLOW_GROWTH = 1.1
"""The penalty's growth factor while E is zero. The solution is not unique, and this selects one."""
FAST_GROWTH = 1.6
TOLERANCE = 2e-3
"""Half a grey level."""
_MAX_PENALTY = 1e6


class LatentComponents(NamedTuple):
    low_rank: Matrix
    """XZ."""
    salient: Matrix
    """LX. The noise E is X − XZ − LX."""


def apply_soft_threshold(values: Matrix, threshold: float) -> Matrix:
    shrunk: Matrix = values - values.clip(-threshold, threshold)
    return shrunk


def shrink_singular_values(matrix: Matrix, threshold: float) -> Matrix:
    """Soft-threshold the singular values, via the smaller Gram matrix: several times faster than an SVD."""
    if matrix.shape[0] > matrix.shape[1]:
        return shrink_singular_values(matrix.T, threshold).T
    eigenvalues, vectors = np.linalg.eigh(matrix @ matrix.T)
    retained = eigenvalues > threshold**2
    scaled_vectors = vectors[:, retained] * np.sqrt(1 - threshold / np.sqrt(eigenvalues[retained]))
    shrunk: Matrix = (scaled_vectors @ scaled_vectors.T) @ matrix
    return shrunk


def solve_latent_low_rank(x: Matrix, noise_weight: float) -> LatentComponents:
    """Minimise ‖Z‖* + ‖L‖* + `noise_weight` ‖E‖₁ with X = XZ + LX + E.

    With X = U diag(s) Vᵀ, every iterate of Z has the form VA and every iterate of L the form BUᵀ.
    Only A and B are stored, which turns the method's two matrix inverses into divisions by s² + 1.
    """
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    mu, diagonals = _iterate_while_noiseless(u, s.astype(np.float64), vt, noise_weight)
    z_diagonal, l_diagonal, y1_diagonal, y2_diagonal, y3_diagonal = diagonals.astype(np.float32)
    z, y2 = z_diagonal[:, None] * vt, y2_diagonal[:, None] * vt
    latent, y3, y1 = u * l_diagonal, u * y3_diagonal, (u * y1_diagonal) @ vt
    us, svt, scale = u * s, s[:, None] * vt, 1 / (s * s + 1)
    low_rank, salient, noise = us @ z, latent @ svt, np.zeros_like(x)
    while mu < _MAX_PENALTY:
        j = shrink_singular_values(z + y2 / mu, 1 / mu)
        k = shrink_singular_values(latent + y3 / mu, 1 / mu)
        target = x + y1 / mu
        z = scale[:, None] * (us.T @ (target - salient - noise) + j - y2 / mu)
        low_rank = us @ z
        latent = ((target - low_rank - noise) @ svt.T + k - y3 / mu) * scale
        salient = latent @ svt
        noise = apply_soft_threshold(target - low_rank - salient, noise_weight / mu)
        residuals = x - low_rank - salient - noise, z - j, latent - k
        if (
            np.abs(residuals[0]).max() < TOLERANCE
            and _is_converged(residuals[1])
            and _is_converged(residuals[2])
        ):
            break
        y1, y2, y3 = (y + mu * residual for y, residual in zip((y1, y2, y3), residuals, strict=True))
        mu *= FAST_GROWTH
    return LatentComponents(low_rank, salient)


def _is_converged(residual: Matrix) -> bool:
    """Test convergence by the Frobenius norm, which is equal for a factor and for the full Z or L."""
    return bool(np.linalg.norm(residual) < TOLERANCE * np.sqrt(residual.size))


def _iterate_while_noiseless(
    u: Matrix, s: NDArray[np.float64], vt: Matrix, noise_weight: float
) -> tuple[float, NDArray[np.float64]]:
    """Return the penalty and the diagonals of Z, L and the multipliers before E first becomes non-zero.

    Until then all are diagonal in the singular vectors of X, so about 150 iterations cost almost nothing.
    """
    mu, state = INITIAL_PENALTY, np.zeros((5, len(s)))
    while mu < _MAX_PENALTY:
        z, latent, y1, y2, y3 = state
        j, k = (a - a.clip(-1 / mu, 1 / mu) for a in (z + y2 / mu, latent + y3 / mu))
        z = (s * (s * (1 - latent) + y1 / mu) + j - y2 / mu) / (s * s + 1)
        latent = (s * (s * (1 - z) + y1 / mu) + k - y3 / mu) / (s * s + 1)
        y1 = y1 + mu * s * (1 - z - latent)
        # No entry of a matrix exceeds its largest singular value, so the first test avoids most products.
        if np.abs(y1).max() > noise_weight and np.abs((u * y1.astype(np.float32)) @ vt).max() > noise_weight:
            break
        state = np.array([z, latent, y1, y2 + mu * (z - j), y3 + mu * (latent - k)])
        mu *= SLOW_GROWTH
    return mu, state


def solve_robust_pca(x: Matrix, noise_weight: float) -> Matrix:
    """Return the A that minimises ‖A‖* + `noise_weight` ‖E‖₁ with X = A + E (Lin, Chen and Ma, 2010)."""
    spectral_norm = float(np.linalg.norm(x, 2))
    if spectral_norm == 0:
        return x.copy()
    y = x / max(spectral_norm, float(np.abs(x).max()) / noise_weight)
    mu, low_rank = 1.25 / spectral_norm, np.zeros_like(x)
    while mu < _MAX_PENALTY:
        target = x + y / mu
        noise = apply_soft_threshold(target - low_rank, noise_weight / mu)
        # A Gram matrix squares the range of the singular values, and an image's is too wide for float32.
        low_rank = shrink_singular_values((target - noise).astype(np.float64), 1 / mu).astype(np.float32)
        residual = x - low_rank - noise
        if np.abs(residual).max() < TOLERANCE / 10:
            break
        y += mu * residual
        mu *= FAST_GROWTH
    return low_rank
