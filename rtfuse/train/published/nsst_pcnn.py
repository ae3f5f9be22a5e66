"""Training of `nsst-pcnn`'s decision network: it learns to distinguish a patch from its blurred copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from rtfuse.config.recipe import Recipe
from rtfuse.errors import InputError
from rtfuse.formats.model_card import ONNX_FILE
from rtfuse.frame import Pixels
from rtfuse.methods.common.planes import export_plane_network
from rtfuse.methods.nsst_pcnn.network import PATCH_PX, SiameseNetwork
from rtfuse.schema import Section, validate_model
from rtfuse.train.published.common import compute_annealed_rate, move_to_device
from rtfuse.train.samples import TrainingDataset, TrainingSample
from rtfuse.train.task import Stateful, StepContext, Task, step_optimiser

_MARGIN_PX = 24  # context around a patch, for the blur kernels
_BLUR_PX = 2  # the sigma of one blur pass; up to five are applied
_VALIDATION_PATCHES = 512


class SiameseSettings(Section):
    softening_px: float = Field(0, ge=0, le=_MARGIN_PX / 3)
    """The maximum sigma by which the "sharp" patch is also blurred, to resemble a low-pass band."""


class SiameseTask:
    def __init__(self, recipe: Recipe, dataset: TrainingDataset, device: torch.device) -> None:
        if recipe.crop_px != PATCH_PX:
            raise InputError(f"{recipe.method} needs crops of {PATCH_PX} pixels; use crop_px = {PATCH_PX}")
        self._recipe, self._dataset, self._device = recipe, dataset, device
        self._settings = validate_model(SiameseSettings, recipe.settings, "the recipe's settings")
        self.network = SiameseNetwork()
        move_to_device(device, self.network)
        self._optimiser = torch.optim.Adam(self.network.parameters(), fused=True)
        self.components: Mapping[str, Stateful] = {"optimiser": self._optimiser}

    def _make_patch_pair(self, sample: TrainingSample, rng: np.random.Generator) -> Pixels:
        crop = sample.crop_randomly(rng, PATCH_PX + 2 * _MARGIN_PX)
        sharp: Pixels = crop.images[str(rng.choice(["base", "thermal"]))].astype(np.float32) / 255
        softening_px = rng.uniform(0, self._settings.softening_px)
        if softening_px:
            sharp = cv2.GaussianBlur(sharp, (0, 0), softening_px)
        blurred = cv2.GaussianBlur(sharp, (0, 0), max(_BLUR_PX, softening_px) * rng.integers(1, 6) ** 0.5)
        return np.stack([sharp, blurred])[:, _MARGIN_PX:-_MARGIN_PX, _MARGIN_PX:-_MARGIN_PX]

    def _classify_pairs(
        self, samples: Sequence[TrainingSample], rng: np.random.Generator
    ) -> dict[str, Tensor]:
        """Classify one pair per sample in both orders. Return the loss, and the accuracy as `right`."""
        pairs = np.concatenate([self._make_patch_pair(sample, rng) for sample in samples])
        features = self.network.extract_features(torch.from_numpy(pairs).to(self._device)[:, None])
        sharp, blurred = features[::2], features[1::2]
        logits = self.network.compare_features(
            torch.cat([sharp, blurred]), torch.cat([blurred, sharp])
        ).flatten(1)
        labels = torch.arange(2, device=self._device).repeat_interleave(len(samples))
        is_correct = logits.argmax(1) == labels
        return {"loss": functional.cross_entropy(logits, labels), "right": is_correct.float().mean()}

    def train_step(self, step: StepContext) -> Mapping[str, Tensor]:
        samples = [self._dataset.draw_sample(step.rng, "thermal") for _ in range(self._recipe.batch)]
        results = self._classify_pairs(samples, step.rng)
        step_optimiser(
            self._optimiser, results["loss"], compute_annealed_rate(self._recipe, step), max_norm=1
        )
        return results

    def validate(self, samples: Sequence[TrainingSample]) -> Mapping[str, float]:
        paired = [sample for sample in samples if sample.thermal is not None]
        repeated = [paired[index % len(paired)] for index in range(_VALIDATION_PATCHES)]
        return {"accuracy": self._classify_pairs(repeated, np.random.default_rng(0))["right"].item()}

    def export(self, directory: Path) -> None:
        export_plane_network(self.network, directory / ONNX_FILE)


def open_task(recipe: Recipe, dataset: TrainingDataset, device: torch.device) -> Task:
    return SiameseTask(recipe, dataset, device)
