"""The adaptive demosaic as a torch module, for fitting. `imaging/polar/adaptive.py` describes and runs it."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtfuse.imaging.polar.adaptive import FEATURE_COUNT, HIDDEN_UNITS

_CUBIC, _BINOMIAL, _BOX = (0.0, -1.0, 3.0), (0.0, 1.0, 3.0), (0.0, 0.0, 1.0)
_ODD, _EVEN = -1, 1


def _make_quarter(vertical: tuple[float, ...], horizontal: tuple[float, ...]) -> Tensor:
    """Return the top left 3×3 quarter of a normalised separable filter."""
    outer = torch.outer(torch.tensor(vertical), torch.tensor(horizontal))
    return outer / (4 * outer.abs().sum())


def _remove_uniform_response(quarters: Tensor, y_parity: int, x_parity: int) -> Tensor:
    """Remove the filters' response to a uniform scene of any polarization."""
    carrier = torch.outer(torch.tensor([1.0, y_parity, 1.0]), torch.tensor([1.0, x_parity, 1.0]))
    return quarters - carrier * (quarters * carrier).mean((-2, -1), keepdim=True)


def _unfold_quarters(quarters: Tensor, y_parity: int, x_parity: int) -> Tensor:
    """Expand top left quarters to 6×6 filters, with even (1) or odd (−1) symmetry along each axis."""
    left = torch.cat([quarters, y_parity * quarters.flip(-2)], -2)
    return torch.cat([left, x_parity * left.flip(-1)], -1)[:, None]


def _filter_cells(roots: Tensor, filters: Tensor) -> Tensor:
    return functional.conv2d(roots, filters, stride=2, padding=2)


def _repeat_to_pixels(cells: Tensor) -> Tensor:
    return torch.as_tensor(functional.interpolate(cells, scale_factor=2.0))


def _make_alternating_signs(size: int) -> Tensor:
    return 1 - 2 * (torch.arange(size) % 2).float()


class AdaptiveDemosaic(nn.Module):
    """Maps (n, 1, h, w) mosaics to their mean and two carriers. A border of 6 pixels is invalid."""

    def __init__(self) -> None:
        super().__init__()
        self.carrier = nn.Parameter(torch.zeros(1, 3, 3))
        self.dxy = nn.Parameter(torch.zeros(1, 3, 3))
        self.odd = nn.Parameter(0.3 * torch.randn(FEATURE_COUNT - 2, 3, 3))
        self.even = nn.Parameter(0.3 * torch.randn(2, 3, 3))
        self.log_scales = nn.Parameter(torch.tensor([0.0, 0.0, -1.0]))
        self.log_pool = nn.Parameter(torch.tensor([0.0, 0.3]))
        self.hidden = nn.Parameter(0.3 * torch.randn(HIDDEN_UNITS, FEATURE_COUNT + 3) + 0.05)
        self.gates = nn.Parameter(0.05 * torch.randn(FEATURE_COUNT, HIDDEN_UNITS))
        self.gate_biases = nn.Parameter(torch.full((FEATURE_COUNT,), 0.5))
        self.upsampling = nn.Parameter(torch.tensor([[0.25, 0.0], [0.22, -0.02]]))

    def compute_kernel_weights(self) -> dict[str, Tensor]:
        """Return the weights under their stored keys. The constant factors equalise the learning rates."""
        side = (3 * self.log_pool).exp()
        before, after = self.upsampling.unbind(1)
        carrier = _make_quarter(_BINOMIAL, _CUBIC) + 0.1 * _remove_uniform_response(self.carrier, _EVEN, _ODD)
        return {
            "odd": torch.cat([_remove_uniform_response(self.odd, _EVEN, _ODD), carrier]),
            "even": torch.cat(
                [_remove_uniform_response(self.even, _EVEN, _EVEN), _make_quarter(_BOX, _BOX)[None]]
            ),
            "twist": _make_quarter(_CUBIC, _CUBIC) + 0.1 * _remove_uniform_response(self.dxy, _ODD, _ODD),
            "pool": torch.stack([side, torch.ones(2)], 1) / (1 + 2 * side[:, None]),
            "scales": (3 * self.log_scales).exp(),
            "hidden": 9 * self.hidden,
            "gates": 0.05 * self.gates,
            "gate_biases": 0.05 * self.gate_biases,
            "spread": torch.stack([before, 1 - before - after, after], 1),
        }

    def forward(self, mosaic: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights, roots = self.compute_kernel_weights(), mosaic.clamp(min=0).sqrt()
        bank = torch.cat(
            [_unfold_quarters(weights["odd"], _EVEN, _ODD), _unfold_quarters(weights["even"], _EVEN, _EVEN)]
        )
        responses, transposed_responses = _filter_cells(roots, bank), _filter_cells(roots.mT, bank)
        x, x_gain = self._refine_carrier(
            weights, responses, transposed_responses[:, FEATURE_COUNT - 2, None].mT
        )
        y, transposed_y_gain = self._refine_carrier(
            weights, transposed_responses, responses[:, FEATURE_COUNT - 2, None].mT
        )
        gain = 1 + x_gain + transposed_y_gain.mT
        x, y, z = (
            x * gain,
            y.mT * gain,
            _repeat_to_pixels(_filter_cells(roots, _unfold_quarters(weights["twist"], _ODD, _ODD))),
        )
        x_signs, y_signs = (
            _make_alternating_signs(mosaic.shape[-1]),
            _make_alternating_signs(mosaic.shape[-2])[:, None],
        )
        mean = roots - x_signs * x - y_signs * y - x_signs * y_signs * z
        return mean**2 + x**2 + y**2 + z**2, 2 * (mean * x + y * z), 2 * (mean * y + x * z)

    @staticmethod
    def _refine_carrier(
        weights: dict[str, Tensor], responses: Tensor, other_carrier: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the horizontal carrier at every pixel, and its contribution to the gain of both carriers."""
        odd, carrier, even, mean = torch.split(responses, [FEATURE_COUNT - 2, 1, 2, 1], 1)
        features = torch.cat([odd, even], 1)
        vertical_taps, horizontal_taps = weights["pool"][:, [0, 1, 0]]
        pool = torch.outer(vertical_taps, horizontal_taps).expand(FEATURE_COUNT, 1, 3, 3)
        context = torch.cat([carrier, other_carrier, mean], 1).abs() * weights["scales"][:, None, None]
        magnitudes = torch.cat(
            [functional.conv2d(features.abs(), pool, padding=1, groups=FEATURE_COUNT), context], 1
        )
        scale = 1 / (magnitudes.sum(1, keepdim=True) + 1e-9)
        hidden = functional.conv2d(magnitudes * scale, weights["hidden"][..., None, None]).relu()
        gated = features * functional.conv2d(
            hidden, weights["gates"][..., None, None], weights["gate_biases"]
        )
        corrections, gain_slope, slope, gain_offset = torch.split(gated, [FEATURE_COUNT - 3, 1, 1, 1], 1)
        vertical_taps, horizontal_taps = weights["spread"][:, [2, 0, 1, 1, 0, 2]]
        cells = carrier + corrections.sum(1, keepdim=True)
        upsampled = functional.conv_transpose2d(
            cells, torch.outer(vertical_taps, horizontal_taps)[None, None], stride=2, padding=2
        )
        signs = _make_alternating_signs(upsampled.shape[-1])
        carrier = upsampled + _repeat_to_pixels(slope) * signs
        gain = _repeat_to_pixels(9 * gain_offset * scale) + _repeat_to_pixels(9 * gain_slope * scale) * signs
        return carrier, gain
