"""The interface between the training loop and a method."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rtfuse.config.recipe import Recipe
from rtfuse.train.distributed import average_gradients
from rtfuse.train.samples import TrainingDataset, TrainingSample

Stateful: TypeAlias = nn.Module | Optimizer


@dataclass(frozen=True, slots=True)
class StepContext:
    """The training loop's inputs to one step of a task."""

    index: int
    progress: float
    """`index` / steps, in [0, 1). Learning-rate schedules are functions of it, so they need no state."""
    rng: np.random.Generator
    """Seeded from the recipe's seed, the step and the rank, as torch is. Tasks keep no other random state."""
    adversarial_loss: Callable[[Tensor, Mapping[str, Tensor]], Tensor]
    """Returns the term to add to the loss, which is zero outside the recipe's adversarial stage.

    Its arguments are the fused batch and the sources by name (`base`, `thermal`, `dolp`), all (n, 1, h, w)
    from 0 to 1.
    """


def step_optimiser(
    optimiser: Optimizer, loss: Tensor, learning_rate: float, max_norm: float | None = None
) -> None:
    """Apply one update from the gradient of `loss`, averaged over ranks and clipped to `max_norm`."""
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    optimiser.zero_grad()
    torch.autograd.backward(loss, inputs=parameters)
    average_gradients(parameters)
    if max_norm is not None:
        nn.utils.clip_grad_norm_(parameters, max_norm)
    for group in optimiser.param_groups:
        group["lr"] = learning_rate
    optimiser.step()


class Task(Protocol):
    """One method's training procedure. It owns its networks, optimisers, batches and losses."""

    @property
    def network(self) -> nn.Module:
        """The module that is saved as the model's weights and loaded for fine-tuning."""

    @property
    def components(self) -> Mapping[str, Stateful]:
        """The other state to checkpoint, such as optimisers and discriminators, by checkpoint key."""

    def train_step(self, step: StepContext) -> Mapping[str, Tensor]:
        """Train on one batch, and return scalars for the curve, including `loss`."""

    def validate(self, samples: Sequence[TrainingSample]) -> Mapping[str, float]:
        """Return scores on the held-out `samples`. It is called in evaluation mode, without gradients."""

    def export(self, directory: Path) -> None:
        """Write the ONNX files to `directory`. `network` is already on the CPU, in evaluation mode."""


OpenTask: TypeAlias = Callable[[Recipe, TrainingDataset, torch.device], Task]
"""A method's `open_task`. Torch is already seeded; the task moves its networks to the device."""
