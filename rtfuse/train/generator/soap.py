"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each layer's gradient covariances.

Each tensor is treated as a matrix, the update is clipped in the eigenbasis, and the state is flat tensors, as
safetensors requires. `pytorch_optimizer.SOAP` does none of these and is slower on a network this small.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

_BETA1, _BETA2, _COVARIANCE_BETA = 0.95, 0.99, 0.99
_BASIS_UPDATE_INTERVAL = 40
_EPSILON = 1e-8


class Soap(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad.reshape(len(parameter), -1)
                state = self.state[parameter] or _create_state(gradient)
                self.state[parameter] = state
                parameter.sub_(_compute_direction(gradient, state).view(parameter.shape), alpha=group["lr"])


def _create_state(gradient: Tensor) -> dict[str, Tensor]:
    """Return a parameter's initial state. Its keys are stored in checkpoints."""
    state = {
        "step": torch.zeros(()),
        "mean": torch.zeros_like(gradient),
        "square": torch.zeros_like(gradient),
    }
    for side, size in zip(("left", "right"), gradient.shape, strict=True):
        state[side] = gradient.new_zeros(size, size)
        state[f"{side}_basis"] = torch.eye(size, device=gradient.device)
    return state


def _compute_direction(gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
    """Update `state` with the 2-D `gradient`, and return the descent direction."""
    step = int(state["step"].add_(1))
    left, right = state["left_basis"], state["right_basis"]
    state["mean"].lerp_(gradient, 1 - _BETA1)
    state["square"].lerp_((left.T @ gradient @ right).square_(), 1 - _BETA2)
    bias_correction = (1 - _BETA2**step) ** 0.5 / (1 - _BETA1**step)
    scaled = (left.T @ state["mean"] @ right).div_(state["square"].sqrt().add_(_EPSILON)).clamp_(-3, 3)
    direction = (left @ scaled @ right.T).mul_(bias_correction)

    for side, rows in (("left", gradient), ("right", gradient.T)):
        state[side].addmm_(rows, rows.T, beta=_COVARIANCE_BETA, alpha=1 - _COVARIANCE_BETA)
    if step % _BASIS_UPDATE_INTERVAL == 5:
        _update_bases(state)
    return direction


def _update_bases(state: dict[str, Tensor]) -> None:
    """Recompute the covariances' eigenvectors, and project the second moments into the new bases."""
    overlaps = []
    for side in ("left", "right"):
        basis = torch.linalg.eigh(state[side].double()).eigenvectors.float().contiguous()
        overlaps.append((basis.T @ state[f"{side}_basis"]).square())
        state[f"{side}_basis"] = basis
    state["square"] = overlaps[0] @ state["square"] @ overlaps[1].T
