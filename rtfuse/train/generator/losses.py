"""Differentiable surrogates of the fusion metrics, and penalties for artifacts that those metrics miss.

`fused` is (n, 1, h, w) and `sources` (n, k, h, w), in grey levels. Each function returns a batch mean.
Windowed moments are taken at a stride, because adjacent windows are nearly redundant.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from rtfuse.methods.common.filters import compute_sobel, compute_window_mean

_IMAGE_AXES = (1, 2, 3)
_MEF_WEIGHTS = (0.071, 0.453, 0.476)
_MEF_STRIDES = (5, 3, 2)
_C2 = (0.03 * 255) ** 2
_VISUAL_NOISE_VARIANCE = 2.0
_BIN_WIDTH = 4


def _extract_variances(covariances: Tensor) -> Tensor:
    return covariances.diagonal(dim1=1, dim2=2).movedim(-1, 1).clamp_min(0)


class _ScaleMoments:
    """Windowed second moments of the fused image and its sources, at one scale."""

    def __init__(self, fused: Tensor, sources: Tensor) -> None:
        # The means are removed so that the variances keep their precision in FP32.
        fused = fused - fused.detach().mean((2, 3), keepdim=True)
        self._sources = sources = sources - sources.mean((2, 3), keepdim=True)
        self._products = sources[:, None] * sources[:, :, None]
        self._fused_terms = fused, fused * fused, fused * sources

    def _compute_source_moments(self, size: int, sigma: float, stride: int) -> tuple[Tensor, Tensor]:
        """Return the sources' means (n, k, …) and covariance matrices (n, k, k, …)."""
        means = compute_window_mean(self._sources, size, sigma, stride)
        product_means = compute_window_mean(self._products, size, sigma, stride)
        return means, product_means - means[:, None] * means[:, :, None]

    def _compute_moments(self, size: int, sigma: float, stride: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sources' covariance matrix, the fused variance, and the fused-source covariances."""
        means, source_covariances = self._compute_source_moments(size, sigma, stride)
        mean, square, cross = (compute_window_mean(term, size, sigma, stride) for term in self._fused_terms)
        return source_covariances, square - mean * mean, cross - mean * means

    def compute_mef_ssim(self, stride: int) -> Tensor:
        """Return the similarity to the desired patch: the sources' mixed structure at maximum contrast."""
        _, source_covariances = self._compute_source_moments(11, torch.inf, stride)
        std = _extract_variances(source_covariances).sqrt() + 0.01
        consistency = source_covariances.sum((1, 2)).clamp_min(0).sqrt()[:, None] / std.sum(1, keepdim=True)
        exponent = torch.tan(torch.pi / 2 * consistency.clamp_max(0.99)).clamp_max(10)
        weights = (exponent * std.log()).softmax(1) / std

        def compute_mixed_variance(covariances: Tensor) -> Tensor:
            return (weights[:, None] * weights[:, :, None] * covariances).sum((1, 2)).clamp_min(1e-3)

        weights = weights * (std.amax(1) / compute_mixed_variance(source_covariances).sqrt())[:, None]
        source_covariances, variance, cross = self._compute_moments(11, 1.5, stride)
        return (
            (2 * (weights * cross).sum(1) + _C2)
            / (compute_mixed_variance(source_covariances) + variance[:, 0] + _C2)
        ).mean()

    def compute_vif(self) -> Tensor:
        source_covariances, variance, cross = self._compute_moments(17, 3.4, 7)
        source_variances = _extract_variances(source_covariances)
        explained = cross.relu().square() / (source_variances + 0.05)
        distortion = (variance - explained).relu()
        fused_information = torch.log1p(explained / (distortion + _VISUAL_NOISE_VARIANCE)).mean((2, 3))
        source_information = torch.log1p(source_variances / _VISUAL_NOISE_VARIANCE).mean((2, 3))
        # The constant stops a nearly blank source, which carries no information, from dominating the sum.
        return (fused_information / (source_information + 0.3)).sum(1).mean()


def compute_vif(fused: Tensor, sources: Tensor) -> Tensor:
    """Return VIF at its finest scale."""
    return _ScaleMoments(fused, sources).compute_vif()


def compute_mef_ssim(fused: Tensor, sources: Tensor) -> Tensor:
    """Return three-scale MEF-SSIM."""
    scales = [_ScaleMoments(fused, sources)]
    for _ in _MEF_WEIGHTS[1:]:
        fused, sources = functional.avg_pool2d(fused, 2), functional.avg_pool2d(sources, 2)
        scales.append(_ScaleMoments(fused, sources))
    terms = zip(_MEF_WEIGHTS, _MEF_STRIDES, scales, strict=True)
    return torch.stack([weight * scale.compute_mef_ssim(stride) for weight, stride, scale in terms]).sum()


def compute_edge_scores(fused: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
    """Return Qabf and Nabf, using the sine of the angle between two edges in place of the angle."""
    (fused_x, fused_y), (source_x, source_y) = (
        _compute_strided_gradients(fused),
        _compute_strided_gradients(sources),
    )
    fused_log = 0.5 * (fused_x * fused_x + fused_y * fused_y + 1).log()
    strength = (source_x * source_x + source_y * source_y + 1).sqrt()
    excess = fused_log - strength.log()
    ratio = (-excess.abs()).exp()
    sine = (fused_x * (source_y / strength) - fused_y * (source_x / strength)).abs() * (-fused_log).exp()
    preserved = (15 * ratio - 7.5).sigmoid() * (4.4 - 14.2 * sine).sigmoid()
    weight = strength - 1
    qabf = (preserved * weight).sum(_IMAGE_AXES) / (weight.sum(_IMAGE_AXES) + 1)

    with torch.no_grad():
        weight = weight * weight.sqrt()
        edge_loss = 1 - ((19 * ratio - 9.5).sigmoid() * (11 - 15.5 * sine).sigmoid()).sqrt()
        weighted_loss = (edge_loss * weight).sum(1, keepdim=True) / (
            weight.sum(_IMAGE_AXES, keepdim=True) + 1
        )
        strongest = strength.amax(1, keepdim=True).log()
    nabf = ((30 * (fused_log - strongest)).sigmoid() * weighted_loss).sum(_IMAGE_AXES)
    return qabf.mean(), nabf.mean()


def _compute_strided_gradients(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Sobel gradients of every third row. A stride of 3 still samples every row of a 4×4 block."""
    row_count = images.shape[2] // 3 * 3
    dx, dy = compute_sobel(torch.unflatten(images[:, :, :row_count], 2, (-1, 3)))
    return dx[:, :, :, 0], dy[:, :, :, 0]


def compute_scd(fused: Tensor, sources: Tensor) -> Tensor:
    """Return the sum over sources of each one's correlation with `fused` minus the other sources."""
    fused, sources = (x - x.mean((2, 3), keepdim=True) for x in (fused, sources))
    residual = fused - sources.sum(1, keepdim=True) + sources
    std_product = ((residual.square().mean((2, 3)) + 4) * (sources.square().mean((2, 3)) + 4)).sqrt()
    return ((residual * sources).mean((2, 3)) / std_product).sum(1).mean()


def compute_entropy(fused: Tensor) -> Tensor:
    """Return the entropy in bits of a histogram that splits each value between its two nearest bins."""
    position = fused.flatten(1) / _BIN_WIDTH
    bins = position.detach().long()
    upper_weight = position - bins
    counts = position.new_zeros(len(position), 256 // _BIN_WIDTH + 1)
    counts = counts.scatter_add(1, bins, 1 - upper_weight).scatter_add(1, bins + 1, upper_weight)
    probabilities = counts / position.shape[1]
    return -(probabilities * ((probabilities + 1e-3) / _BIN_WIDTH).log2()).sum(1).mean()


def compute_contrast(fused: Tensor) -> Tensor:
    """Return the log of the standard deviation, capped at 64 grey levels, above which it would clip."""
    return (fused.var(_IMAGE_AXES) + 25).sqrt().clamp_max(64).log().mean()


def compute_soft_distance(fused: Tensor, reference: Tensor) -> Tensor:
    """Return a smooth L1 distance that is quadratic within about 16 grey levels."""
    return ((fused - reference) / 32).square().add(0.25).sqrt().mean()


def compute_noise_penalty(gains: Tensor, max_gain: float) -> Tensor:
    """Return how much the detail `gains` would amplify sensor noise, which is visible as shimmer in video."""
    return (gains.square().sum(1).sqrt() - max_gain).relu().mean()


def compute_halo_penalty(fused: Tensor, sources: Tensor, is_signed: bool = False) -> Tensor:
    """Return, at two scales, the gradients of `fused` that no weighted sum of the sources' can produce.

    With `is_signed`, the secondary sources' weights may be negative.
    """
    if is_signed:
        sources = torch.cat([sources, -sources[:, 1:]], 1)
    total = fused.new_zeros(())
    for _ in range(2):
        for axis in (2, 3):
            gradient, source_gradients = fused.diff(dim=axis), sources.diff(dim=axis)
            upper_bound, lower_bound = (
                2 * part.sum(1, keepdim=True)
                for part in (source_gradients.relu(), -(-source_gradients).relu())
            )
            total = total + ((gradient - upper_bound).relu() + (lower_bound - gradient).relu()).mean()
        fused, sources = functional.avg_pool2d(fused, 3), functional.avg_pool2d(sources, 3)
    return total


def compute_target_penalty(fused: Tensor, base: Tensor, secondary: Tensor, targets: Tensor) -> Tensor:
    """Return a penalty for targets whose contrast in `fused` is below that in the sources.

    The required contrast is that in `secondary`, plus part of that in `base` where it is positive. All four
    tensors are at block scale. `targets` is the fraction of each block that a target covers.
    """
    total = fused.new_zeros(())
    images, background = torch.cat([fused, base, secondary], 1), (targets == 0).to(targets.dtype)
    for size in (11, 35):
        window = size, torch.inf, size // 4, size // 2
        target_fraction, background_fraction = (
            compute_window_mean(targets, *window),
            compute_window_mean(background, *window),
        )
        contrast = compute_window_mean(images * targets, *window) / (target_fraction + 1e-4)
        contrast = contrast - compute_window_mean(images * background, *window) / (background_fraction + 1e-4)
        fused_contrast, base_contrast, secondary_contrast = (
            contrast[:, :1],
            contrast[:, 1:2].detach(),
            contrast[:, 2:].detach(),
        )
        required_contrast = (1.1 * secondary_contrast + 0.7 * base_contrast.relu()).clamp_max(140)
        weight = (target_fraction * background_fraction).sqrt() * (secondary_contrast > 5)
        shortfall = (required_contrast - fused_contrast).relu() / (required_contrast.relu() + 20)
        penalty = (shortfall * (1 + 2 * shortfall) * weight).sum(_IMAGE_AXES) / (weight.sum(_IMAGE_AXES) + 1)
        total = total + penalty.mean()
    return total
