"""The decision network of `nsst-pcnn`, which classifies which of two 16×16 patches has more detail."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

PATCH_PX = 16
STRIDE_PX = 8
"""The stride between patches of a whole image. The low band has no finer detail."""

_INPUT_GAIN = 32  # a low band changes by only a few grey levels across a patch


class SiameseNetwork(nn.Module):
    """A Siamese classifier whose dense layers are convolutions, so overlapping patches share computation."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (
            nn.Conv2d(1, 64, 3),
            nn.Conv2d(64, 128, 3),
            nn.Conv2d(128, 256, 3),
        )
        self.connected = nn.Conv2d(512, 256, 4, stride=STRIDE_PX // 2)
        self.classes = nn.Conv2d(256, 2, 1)

    def extract_features(self, images: Tensor) -> Tensor:
        # Zero-sum kernels make it invariant to brightness, which differs between thermal and visible but not
        # within a training pair.
        kernels = self.conv1.weight - self.conv1.weight.mean((2, 3), keepdim=True)
        x = functional.conv2d(images, _INPUT_GAIN * kernels, self.conv1.bias).relu()
        features: Tensor = self.conv3(functional.max_pool2d(self.conv2(x), 2).relu()).relu()
        return features

    def compare_features(self, first: Tensor, second: Tensor) -> Tensor:
        """Return each patch's two logits, for `first` and for `second`, from their features."""
        logits: Tensor = self.classes(self.connected(torch.cat([first, second], 1)).relu())
        return logits

    def forward(self, sources: Tensor) -> Tensor:
        """Map (n, 2, h, w) to the first source's score per pixel: the mean over the patches covering it."""
        first, second = self.extract_features(sources[:, :1]), self.extract_features(sources[:, 1:])
        scores = self.compare_features(first, second).float().softmax(1)
        overlap = PATCH_PX // STRIDE_PX
        blocks = functional.avg_pool2d(scores[:, :1], overlap, 1, overlap - 1, count_include_pad=False)
        return functional.interpolate(blocks, scale_factor=float(STRIDE_PX), mode="bilinear")
