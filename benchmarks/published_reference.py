"""Reference implementations of the published methods' solvers, written directly from the formulas.

The tests compare the optimised solvers with these, and `benchmarks.published` times both.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rtfuse.methods.common.lowrank import FAST_GROWTH, INITIAL_PENALTY, SLOW_GROWTH, TOLERANCE
from rtfuse.methods.nsst_pcnn.pcnn import ITERATIONS


def _apply_soft_threshold(values, threshold):
    return np.sign(values) * np.maximum(np.abs(values) - threshold, 0)


def _shrink_singular_values(matrix, threshold):
    try:
        u, s, vt = np.linalg.svd(matrix)
    except np.linalg.LinAlgError:  # LAPACK sometimes fails on the many equal singular values
        u, s, vt = (part.T for part in reversed(np.linalg.svd(matrix.T)))
    return (u * _apply_soft_threshold(s, threshold)) @ vt


def solve_latent_low_rank(x, noise_weight):
    """Run Algorithm 1 of Liu and Yan, with rtfuse's penalties and tolerance."""
    x = x.astype(np.float64)
    rows, columns = x.shape
    right_inverse, left_inverse = (
        np.linalg.inv(x.T @ x + np.eye(columns)),
        np.linalg.inv(x @ x.T + np.eye(rows)),
    )
    z, y2 = np.zeros((2, columns, columns))
    latent, y3 = np.zeros((2, rows, rows))
    noise, y1 = np.zeros((2, rows, columns))
    mu, noisy = INITIAL_PENALTY, False
    while mu < 1e6:
        j = _shrink_singular_values(z + y2 / mu, 1 / mu)
        k = _shrink_singular_values(latent + y3 / mu, 1 / mu)
        z = right_inverse @ (x.T @ (x - latent @ x - noise + y1 / mu) + j - y2 / mu)
        latent = ((x - x @ z - noise + y1 / mu) @ x.T + k - y3 / mu) @ left_inverse
        residual = x - x @ z - latent @ x
        noise = _apply_soft_threshold(residual + y1 / mu, noise_weight / mu)
        noisy = noisy or noise.any()
        if (
            noisy
            and np.abs(residual - noise).max() < TOLERANCE
            and np.linalg.norm(z - j) < TOLERANCE * np.sqrt(min(x.shape) * columns)
            and np.linalg.norm(latent - k) < TOLERANCE * np.sqrt(min(x.shape) * rows)
        ):
            break
        y1, y2, y3 = y1 + mu * (residual - noise), y2 + mu * (z - j), y3 + mu * (latent - k)
        mu *= FAST_GROWTH if noisy else SLOW_GROWTH
    return x @ z, latent @ x


def extract_base(image, projection, iterations):
    """Project every 8×8 patch, average the overlapping results, and subtract them from `image`."""
    for _ in range(iterations):
        padded = np.pad(image, 7, "symmetric")
        patches = sliding_window_view(padded, (8, 8))
        rows, columns = patches.shape[:2]
        projected = projection @ patches.transpose(2, 3, 0, 1).reshape(64, -1)
        detail = np.zeros_like(padded)
        for (y, x), plane in zip(np.ndindex(8, 8), projected, strict=True):
            detail[y : y + rows, x : x + columns] += plane.reshape(rows, columns)
        image = image - detail[7:-7, 7:-7] / 64
    return image


def count_firings(stimulus, parameters, dtype=np.float64):
    stimulus, activity_decay, threshold_decay, linking = (
        np.asarray(x, dtype) for x in (stimulus, *parameters)
    )
    v_e = activity_decay + 1 + 6 * linking
    activity, threshold, counts = np.zeros((3, *stimulus.shape), dtype)
    y = np.zeros(np.add(stimulus.shape, 2), dtype)
    for _ in range(ITERATIONS):
        adjacent = y[:-2, 1:-1] + y[2:, 1:-1] + y[1:-1, :-2] + y[1:-1, 2:]
        corners = y[:-2, :-2] + y[:-2, 2:] + y[2:, :-2] + y[2:, 2:]
        activity = activity_decay * activity + stimulus * (1 + linking * (adjacent + 0.5 * corners))
        y[1:-1, 1:-1] = activity > threshold
        threshold = threshold_decay * threshold + v_e * y[1:-1, 1:-1]
        counts += y[1:-1, 1:-1]
    return counts
