"""The generator and discriminators of `latlrr-gan`. Their inputs are low-rank components, thermal first."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtfuse.methods.common.vgg import WIDTHS, Vgg

VGG_TAPS = ("relu1_2", "relu2_2", "relu3_3", "relu4_3", "relu5_3")

_PYRAMID_WIDTH = 16


def _upsample_by_two(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0, mode="bilinear")


def _average_pool(x: Tensor, side: int, stride: int) -> Tensor:
    return functional.avg_pool2d(x, side, stride, (side - 1) // 2, count_include_pad=False)


class FeatureFusion(nn.Module):
    """The paper's FFM, with its numbering. The input is both sources' `channels`, concatenated."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels // 2, 1)
        self.conv2 = nn.Conv2d(channels, channels // 2, 1)
        self.conv3 = nn.Conv2d(channels, 2 * channels, 1)
        self.conv4 = nn.Conv2d(2 * channels, channels, 1)
        self.conv5 = nn.Conv2d(2 * channels, channels, 1)

    def forward(self, concatenated: Tensor) -> Tensor:
        thermal, visible = concatenated.chunk(2, 1)
        halves = torch.cat([self.conv1(thermal), self.conv2(visible)], 1).relu()
        fused: Tensor = self.conv4(self.conv3(halves).relu()) + self.conv5(concatenated)
        return fused


class PyramidGenerator(nn.Module):
    """Merges the fused feature levels from coarse to fine, and decodes each to a gain from 0 to 2.

    F_L is the thermal component plus the visible component's five Laplacian bands, each times its level's
    gain. An unconstrained decoder would do worse: the paper's loss is minimal where thermal edges are erased.
    """

    def __init__(self) -> None:
        super().__init__()
        width = _PYRAMID_WIDTH
        self.fusions = nn.ModuleList(FeatureFusion(channels) for channels in WIDTHS)
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in WIDTHS)
        self.decoders = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(width, 1, 1))
            for _ in WIDTHS
        )

    def forward(self, components: Tensor, features: Sequence[Tensor]) -> Tensor:
        """Return F_L for (n, 2, h, w) `components`, whose sides are multiples of 32.

        `features` is their `extract_pair_features`.
        """
        visible = [components[:, 1:]]
        for _ in WIDTHS:
            visible.append(_average_pool(visible[-1], 4, 2))
        merged = detail = None
        for level in reversed(range(len(WIDTHS))):
            lateral = self.laterals[level](self.fusions[level](features[level]))
            merged = lateral if merged is None else lateral + _upsample_by_two(merged)
            gain = 2 * _average_pool(self.decoders[level](merged).float().sigmoid(), 5, 1)
            band = gain * (visible[level] - _upsample_by_two(visible[level + 1]))
            detail = band if detail is None else band + _upsample_by_two(detail)
        assert detail is not None
        return components[:, :1] + detail


def extract_pair_features(vgg: Vgg, components: Tensor) -> list[Tensor]:
    """Return, at each of `VGG_TAPS`, the thermal features concatenated with the visible ones."""
    return [torch.cat(pair, 1) for pair in zip(vgg(components[:, :1]), vgg(components[:, 1:]), strict=True)]


class LowRankFusion(nn.Module):
    """Maps both low-rank components to F_L."""

    def __init__(self, vgg: Vgg, generator: PyramidGenerator) -> None:
        super().__init__()
        self.vgg, self.generator = vgg, generator

    def forward(self, sources: Tensor) -> Tensor:
        fused: Tensor = self.generator(sources, extract_pair_features(self.vgg, sources))
        return fused


def build_discriminator(side_px: int) -> nn.Sequential:
    """Return a network that scores a square of `side_px`, a multiple of 8, from −1 to 1."""
    layers = nn.Sequential()
    for in_channels, out_channels in ((1, 16), (16, 32), (32, 64)):
        layers.extend([nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1), nn.ReLU()])
    return layers.extend([nn.Flatten(), nn.Linear(64 * (side_px // 8) ** 2, 1), nn.Tanh()])
