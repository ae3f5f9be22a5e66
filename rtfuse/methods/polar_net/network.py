"""The S0 and DoLP network of Yan, Shen, Wang et al., Optics and Precision Engineering 31(8):1256, 2023.

Widths are those of the paper's Table 1. It gives no kernel sizes: all are 3×3 here, and the semantic branch
downsamples by stride and upsamples bilinearly.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional


def _make_conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)


def _make_conv_chain(*widths: int, stride: int = 1) -> list[nn.Module]:
    pairs = itertools.pairwise(widths)
    return [
        layer
        for in_channels, out_channels in pairs
        for layer in (_make_conv(in_channels, out_channels, stride), nn.ReLU(inplace=True))
    ]


class _DetailBranch(nn.Module):
    """Densely connected: each layer takes the outputs of all previous layers."""

    def __init__(self) -> None:
        super().__init__()
        widths = (1, 16), (16, 16), (32, 16), (48, 16), (64, 64)
        self.layers = nn.ModuleList(_make_conv(*width) for width in widths)

    def forward(self, image: Tensor) -> Tensor:
        features = [self.layers[0](image).relu_()]
        for layer in self.layers[1:]:
            features.append(layer(torch.cat(features, 1)).relu_())
        output: Tensor = features[-1]
        return output


class _PairMixer(nn.Module):
    """One small network, 2→2→2→1, applied to each pair of a detail and a semantic channel.

    Each of its kernels runs over all channels as a depthwise convolution. That gives the same result as
    folding the channels into the batch, and fills the vector lanes that two channels would leave empty.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([_make_conv(2, 2), _make_conv(2, 2), _make_conv(2, 1)])

    def forward(self, detail: Tensor, semantic: Tensor) -> Tensor:
        maps = [detail, semantic]
        for layer, out_channels in zip(self.layers, (2, 2, 1), strict=True):
            weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
            maps = [
                (
                    _convolve_depthwise(maps[0], weight[n, 0], bias[n])
                    + _convolve_depthwise(maps[1], weight[n, 1])
                ).relu_()
                for n in range(out_channels)
            ]
        return maps[0]


def _convolve_depthwise(features: Tensor, kernel: Tensor, offset: Tensor | None = None) -> Tensor:
    bias = None if offset is None else offset.repeat(64)
    return functional.conv2d(features, kernel.repeat(64, 1, 1, 1), bias, padding=1, groups=64)


class PolarNet(nn.Module):
    """Maps DoLP and S0, (n, 2, h, w) from 0 to 1, to (n, 1, h, w). The sides are multiples of 8."""

    def __init__(self) -> None:
        super().__init__()
        self.detail = _DetailBranch()
        self.semantic = nn.Sequential(*_make_conv_chain(1, 32), *_make_conv_chain(32, 64, 128, 64, stride=2))
        self.mixer = _PairMixer()
        self.decoder = nn.Sequential(*_make_conv_chain(64, 64, 32, 16), _make_conv(16, 1))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.xavier_uniform_(module.weight)  # TensorFlow's default, which the paper used
                nn.init.constant_(module.get_parameter("bias"), 0.01)
        for layer in self.mixer.layers:
            layer.get_parameter("weight").data.abs_().mul_(0.2)  # or its few ReLUs may start dead

    def forward(self, sources: Tensor) -> Tensor:
        dolp, s0 = sources[:, :1], sources[:, 1:]
        detail = self.detail(dolp) + self.detail(s0)
        # Upsampling is linear and preserves the sign, so adding first equals the paper's order.
        semantic = functional.interpolate(
            self.semantic(dolp) + self.semantic(s0), scale_factor=8, mode="bilinear"
        )
        fused: Tensor = self.decoder(detail + semantic + self.mixer(detail, semantic))
        return fused
