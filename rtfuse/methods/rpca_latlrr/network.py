"""The learned parts of `rpca-latlrr`."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtfuse.methods.common.vgg import Vgg
from rtfuse.methods.rpca_latlrr.projection import PATCH_PX

_TAPS = ("relu1_1", "relu2_1", "relu3_1", "relu4_1", "relu5_1")
_NEUTRAL_GREY = 0.45  # the detail has zero mean, and VGG's training images this mean
_DETAIL_GAIN = 8  # without it, VGG's biases would make every weight about 0.5


class PatchProjection(nn.Module):
    """Holds the matrix D, which is solved in closed form and applied by `projection.py`."""

    def __init__(self) -> None:
        super().__init__()
        self.matrix = nn.Parameter(torch.zeros(PATCH_PX**2, PATCH_PX**2), requires_grad=False)


class VggWeighting(nn.Module):
    """Fuses details by their activity in VGG (Li, Wu and Kittler, ICPR 2018).

    It maps (n, 2, h, w), with sides that are multiples of 16, to (n, 1, h, w).
    """

    def __init__(self, weights: Path) -> None:
        super().__init__()
        self.vgg = Vgg(weights, _TAPS)

    def _compute_activities(self, detail: Tensor) -> list[Tensor]:
        """Return the 3×3 mean of each tapped layer's L1 norm. ReLU outputs need no absolute value."""
        layers = self.vgg(_NEUTRAL_GREY + _DETAIL_GAIN * detail)
        return [functional.avg_pool2d(x.float().sum(1, keepdim=True), 3, 1, 1) + 1e-6 for x in layers]

    def forward(self, sources: Tensor) -> Tensor:
        first, second = sources[:, :1], sources[:, 1:]
        candidates = []
        for level, (a, b) in enumerate(
            zip(self._compute_activities(first), self._compute_activities(second), strict=True)
        ):
            first_weight = functional.interpolate(a / (a + b), scale_factor=2.0**level)
            candidates.append(second + first_weight * (first - second))
        return torch.cat(candidates, 1).amax(1, keepdim=True)
