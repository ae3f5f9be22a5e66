"""Differentiable image filters for losses and networks. Images are (n, c, h, w), unpadded by default."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor


def compute_sobel(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients along x and y, two pixels smaller than `x`. A unit step gives 4."""
    dx, dy = x[..., 2:] - x[..., :-2], x[..., 2:, :] - x[..., :-2, :]
    return (
        dx[..., :-2, :] + 2 * dx[..., 1:-1, :] + dx[..., 2:, :],
        dy[..., :-2] + 2 * dy[..., 1:-1] + dy[..., 2:],
    )


def compute_edge_strength(x: Tensor) -> Tensor:
    """Return the Sobel gradient magnitude, with a finite derivative where the image is flat."""
    dx, dy = compute_sobel(x)
    return torch.sqrt(dx * dx + dy * dy + 1e-8)


@cache
def _build_window_matrix(
    length: int, size: int, sigma: float | None, stride: int, padding: int, device: torch.device
) -> Tensor:
    """Return a matrix of `length` rows whose columns are the normalised window at each position."""
    centres = torch.arange(size // 2 - padding, length - size // 2 + padding, stride)
    offsets = torch.arange(length)[:, None] - centres
    taps = torch.exp(-0.5 * (offsets / (sigma or torch.inf)) ** 2) * (offsets.abs() <= size // 2)
    return (taps / taps.sum(0)).to(device)


def compute_window_mean(
    x: Tensor, size: int = 11, sigma: float | None = 1.5, stride: int = 1, padding: int = 0
) -> Tensor:
    """Return the Gaussian mean of every `stride`th window of odd `size`; uniform if `sigma` is None.

    Windows extend up to `padding` pixels beyond the image, and are normalised over the pixels inside it. On
    crops, two matrix products are much faster than one-channel convolutions, especially in the backward pass.
    """
    rows, columns = (
        _build_window_matrix(length, size, sigma, stride, padding, x.device) for length in x.shape[-2:]
    )
    return rows.T @ (x @ columns)


class Moments:
    """The windowed mean and variance of an image."""

    def __init__(self, image: Tensor, size: int = 11, sigma: float | None = 1.5) -> None:
        self._image, self._window = image, (size, sigma)
        self.mean = compute_window_mean(image, size, sigma)
        self.variance = self.compute_covariance(self)

    def compute_covariance(self, other: Moments) -> Tensor:
        return compute_window_mean(self._image * other._image, *self._window) - self.mean * other.mean


def compute_ssim_map(a: Moments, b: Moments) -> Tensor:
    """Return the SSIM of every window of two images with values from 0 to 1."""
    c1, c2 = 0.01**2, 0.03**2
    luminance = (2 * a.mean * b.mean + c1) / (a.mean * a.mean + b.mean * b.mean + c1)
    return luminance * (2 * a.compute_covariance(b) + c2) / (a.variance + b.variance + c2)
