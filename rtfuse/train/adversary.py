"""The optional adversarial stage: one least-squares discriminator per source."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rtfuse.config.recipe import Recipe
from rtfuse.train.discriminator import PatchDiscriminator
from rtfuse.train.task import Stateful, step_optimiser


class Adversary:
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self._config = recipe.adversarial
        self._discriminators = nn.ModuleDict(
            {name: PatchDiscriminator() for name in ("base", *recipe.layers)}
        )
        self._discriminators.to(device)
        self._optimiser = torch.optim.Adam(self._discriminators.parameters(), betas=(0.5, 0.999))
        # The component names are checkpoint keys.
        self.components: dict[str, Stateful] = {
            "critics": self._discriminators,
            "critics_optimiser": self._optimiser,
        }

    def compute_loss(self, fused: Tensor, sources: Mapping[str, Tensor]) -> Tensor:
        """Update each discriminator on its source and `fused`, then return the generator's loss."""
        discriminator_losses = [
            _compute_squared_error(self._discriminators[name](source), 1)
            + _compute_squared_error(self._discriminators[name](fused.detach()), 0)
            for name, source in sources.items()
        ]
        step_optimiser(self._optimiser, torch.stack(discriminator_losses).sum(), self._config.learning_rate)
        return (
            self._config.weight
            * torch.stack(
                [_compute_squared_error(self._discriminators[name](fused), 1) for name in sources]
            ).mean()
        )


def get_zero_loss(fused: Tensor, sources: Mapping[str, Tensor]) -> Tensor:
    """Return zero, the adversarial loss outside the adversarial stage."""
    return fused.new_zeros(())


def _compute_squared_error(scores: Tensor, target: float) -> Tensor:
    return (scores - target).square().mean()
