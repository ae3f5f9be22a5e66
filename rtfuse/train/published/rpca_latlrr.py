"""Training of `rpca-latlrr`'s projection. Each step accumulates denoised pairs and solves in closed form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from rtfuse.config.recipe import Recipe
from rtfuse.errors import InputError
from rtfuse.methods.common.lowrank import solve_robust_pca
from rtfuse.methods.common.pairs import to_planes
from rtfuse.methods.common.tiles import Planes
from rtfuse.methods.rpca_latlrr.network import PatchProjection
from rtfuse.methods.rpca_latlrr.projection import (
    PATCH_PX,
    compute_patch_scatter,
    extract_base,
    learn_projection,
)
from rtfuse.schema import Section, validate_model
from rtfuse.train.samples import TrainingDataset, TrainingSample
from rtfuse.train.task import Stateful, StepContext, Task


class ProjectionSettings(Section):
    noise_weight: float = Field(2, gt=0)
    """λ of robust PCA, in units of 1/√(longer side). The usual value of 1 classifies texture as noise."""
    suppressed: int = Field(1, gt=0, lt=PATCH_PX**2)
    """The number of leading singular directions that remain in the base."""


class ProjectionTask:
    """Runs in NumPy and takes seconds, so it stays on the CPU and every rank computes all of it."""

    def __init__(self, recipe: Recipe, dataset: TrainingDataset) -> None:
        self._recipe = recipe
        self._settings = validate_model(ProjectionSettings, recipe.settings, "the recipe's settings")
        self._samples = [
            sample
            for sample_set in dataset.sets
            if sample_set.has_modality("thermal")
            for sample in sample_set.training
        ]
        if min((min(sample.base.shape) for sample in self._samples), default=0) < PATCH_PX:
            raise InputError(f"{recipe.method} needs thermal and visible pairs of {PATCH_PX} pixels or more")
        self.network = PatchProjection()
        self._sums = nn.ParameterDict({"scatter": torch.zeros_like(self.network.matrix).double()})
        self.components: Mapping[str, Stateful] = {"sums": self._sums.requires_grad_(False)}

    def _extract_planes(self, sample: TrainingSample) -> Planes:
        side = self._recipe.crop_px
        return to_planes(sample.images["thermal"], sample.base)[:, :side, :side]

    def train_step(self, step: StepContext) -> Mapping[str, Tensor]:
        scatter, batch = self._sums["scatter"].numpy(), self._recipe.batch
        for index in range(step.index * batch, (step.index + 1) * batch):
            for plane in self._extract_planes(self._samples[index % len(self._samples)]):
                scatter += compute_patch_scatter(
                    solve_robust_pca(plane, self._settings.noise_weight / max(plane.shape) ** 0.5)
                )
        projection = learn_projection(scatter, self._settings.suppressed)
        self.network.matrix.copy_(torch.from_numpy(projection))
        # The reported loss is the fraction of the patches' energy that the projection assigns to the detail.
        return {"loss": torch.tensor(np.trace(projection @ scatter) / (np.trace(scatter) or 1))}

    def validate(self, samples: Sequence[TrainingSample]) -> Mapping[str, float]:
        """Return the first detail layer's standard deviation and mean (ideally zero), in grey levels."""
        planes = [
            plane
            for sample in samples
            if sample.thermal is not None
            for plane in self._extract_planes(sample)
        ]
        details = [255 * (plane - extract_base(plane, self.network.matrix.numpy(), 1)) for plane in planes]
        return {
            "detail_spread": float(np.mean([detail.std() for detail in details])),
            "detail_mean": float(np.mean([detail.mean() for detail in details])),
        }

    def export(self, directory: Path) -> None:
        """Write nothing: the only network is VGG, which is exported when the method is opened."""


def open_task(recipe: Recipe, dataset: TrainingDataset, device: torch.device) -> Task:
    return ProjectionTask(recipe, dataset)
