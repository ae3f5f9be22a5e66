"""The generator and the discriminator of `attention-gan`. Module attribute names are stored weight keys."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from rtfuse.methods.common.filters import compute_edge_strength

_THERMAL_WEIGHT = 0.4  # in the paper's regulating image R
_SHALLOW_WIDTH = 16
_CASCADE_WIDTHS = (16, 32, 32)  # at 1/2, 1/4 and 1/8 scale


def _make_conv(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)


class BackProjection(nn.Module):
    """The extract branch: upsample, then correct by the error that downsampling the result reveals."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.up_error = (nn.ConvTranspose2d(width, width, 2, stride=2) for _ in range(2))
        self.down, self.down_sum = (nn.Conv2d(width, width, 4, stride=2, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        upsampled = self.up(x)
        extracted: Tensor = self.down_sum(upsampled + self.up_error(self.down(upsampled) - x))
        return extracted


class HierarchicalBlock(nn.Module):
    """The paper's HFEB. The mask weights the extracted channels, which are added to the block's input."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.entry = nn.Sequential(_make_conv(in_channels, width), nn.ReLU())
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            *(_make_conv(width, width // 4, 1), nn.ReLU()),
            *(_make_conv(width // 4, width, 1), nn.Sigmoid()),
        )
        self.extract = BackProjection(width)
        self.mask = nn.Sequential(
            *(_make_conv(width, width), nn.PReLU(), nn.AdaptiveAvgPool2d(1)),
            *(_make_conv(width, width // 2, 1), nn.PReLU()),
            *(_make_conv(width // 2, width, 1), nn.PReLU(), nn.Softmax(1)),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        excited = x * self.excite(x)
        features: Tensor = x + self.extract(excited) * (self.width * self.mask(excited))
        return features


class DecoderBlock(nn.Module):
    """The paper's DCB, on the features of one scale and those of the next coarser."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _make_conv(in_channels, width), nn.ReLU(), _make_conv(width, width, 1), nn.ReLU()
        )

    def forward(self, coarser: Tensor, *features: Tensor) -> Tensor:
        upsampled = functional.interpolate(coarser, scale_factor=2.0, mode="bilinear")
        decoded: Tensor = self.layers(torch.cat([upsampled, *features], 1))
        return decoded


class AttentionGenerator(nn.Module):
    """Maps (n, 2, h, w) thermal and visible, from 0 to 1, to (n, 1, h, w). Sides are multiples of 8."""

    def __init__(self) -> None:
        super().__init__()
        half, quarter, eighth = _CASCADE_WIDTHS
        self.shallow = nn.Sequential(
            _make_conv(6, _SHALLOW_WIDTH), nn.ReLU(), _make_conv(_SHALLOW_WIDTH, _SHALLOW_WIDTH), nn.ReLU()
        )
        self.cascade = nn.ModuleList(
            HierarchicalBlock(_SHALLOW_WIDTH + sum(_CASCADE_WIDTHS[:index]), width)
            for index, width in enumerate(_CASCADE_WIDTHS)
        )
        self.decode_quarter = DecoderBlock(eighth + quarter, quarter)
        self.decode_half = DecoderBlock(quarter + half, half)
        self.decode_nested = DecoderBlock(quarter + 2 * half, half)
        self.decode_full = DecoderBlock(half + _SHALLOW_WIDTH, _SHALLOW_WIDTH)
        self.output = _make_conv(_SHALLOW_WIDTH, 1, 1)

    def forward(self, sources: Tensor) -> Tensor:
        regulating = _THERMAL_WEIGHT * sources[:, :1] + (1 - _THERMAL_WEIGHT) * sources[:, 1:]
        images = torch.cat([sources, regulating], 1)
        gradients = compute_edge_strength(functional.pad(images, (1, 1, 1, 1), mode="replicate"))
        shallow = accumulated = self.shallow(2 * torch.cat([2 * images - 1, gradients], 1))
        levels = []
        for block in self.cascade:
            accumulated = functional.avg_pool2d(accumulated, 2)
            levels.append(block(accumulated))
            accumulated = torch.cat([accumulated, levels[-1]], 1)
        half, quarter, eighth = levels
        nested = self.decode_nested(
            self.decode_quarter(eighth, quarter), half, self.decode_half(quarter, half)
        )
        fused: Tensor = regulating + self.output(self.decode_full(nested, shallow)) / 4
        return fused


def build_patch_discriminator() -> nn.Sequential:
    """Return eight spectrally normalised convolutions, which give one score per 8×8 pixels."""
    layers, in_channels = nn.Sequential(), 1
    for out_channels, stride in ((16, 2), (16, 1), (32, 2), (32, 1), (64, 2), (64, 1), (64, 1), (1, 1)):
        layers.extend(
            [spectral_norm(nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)), nn.LeakyReLU(0.2)]
        )
        in_channels = out_channels
    del layers[-1]  # the hinge loss needs scores of either sign
    return layers
