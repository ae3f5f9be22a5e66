"""Training of `latlrr-gan`: it learns to fuse low-rank components, with one discriminator per source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from rtfuse.config.recipe import Recipe
from rtfuse.methods.common.filters import compute_sobel
from rtfuse.methods.common.pairs import to_planes
from rtfuse.methods.latlrr_gan import method as latlrr_gan
from rtfuse.methods.latlrr_gan.network import (
    LowRankFusion,
    PyramidGenerator,
    build_discriminator,
    extract_pair_features,
)
from rtfuse.schema import Section, validate_model
from rtfuse.train.published.common import (
    check_crop,
    compute_annealed_rate,
    move_to_device,
    score_pairs,
    wrap_torch_module,
)
from rtfuse.train.samples import TrainingDataset, TrainingSample
from rtfuse.train.task import Stateful, StepContext, Task, step_optimiser

CONTENT_WEIGHT = 100
GRADIENT_WEIGHT = 8
DISCRIMINATOR_STEPS = 2
FUSED_LABELS, REAL_LABELS = (0.0, 0.3), (0.7, 1.2)

_PATCH_PX = 224
_CACHED_PATCHES = 96  # 2.4 GB of features
_COARSEST_PX = 16  # the stride of the last feature level, to which crops are aligned
_FINAL_DECAY = 0.98**10  # the paper's rate falls by 0.98 in each of ten epochs
_DISCRIMINATOR_RATE = 1e-4


class LatLrrGanSettings(Section):
    patches: int = Field(_CACHED_PATCHES, gt=0)
    """The number of fixed 224² patches that are cropped from. Up to 96 are cached with their VGG features."""
    vgg: str = "vgg16"
    anneal: bool = False
    """Warm the learning rate up, then decay it to zero, for short schedules."""


def compute_content_loss(fused: Tensor, components: Tensor) -> Tensor:
    """Return the squared distance to the thermal component's intensity and the visible one's gradient."""
    dx, dy = compute_sobel(fused - components[:, 1:])
    return (fused - components[:, :1]).square().mean() + GRADIENT_WEIGHT * (dx * dx + dy * dy).mean()


def _compute_squared_error(scores: Tensor, label_range: tuple[float, float]) -> Tensor:
    return (scores - torch.empty_like(scores).uniform_(*label_range)).square().mean()


class LatLrrGanTask:
    def __init__(self, recipe: Recipe, dataset: TrainingDataset, device: torch.device) -> None:
        check_crop(recipe, latlrr_gan.TILING.unit_px, 64)
        self._recipe, self._dataset, self._device = recipe, dataset, device
        self._settings = validate_model(LatLrrGanSettings, recipe.settings, "the recipe's settings")
        self._patch_px = max(_PATCH_PX, recipe.crop_px)
        self.network = PyramidGenerator()
        self._vgg = latlrr_gan.load_vgg16(self._settings.vgg)
        self._discriminators = nn.ModuleList(build_discriminator(recipe.crop_px) for _ in range(2))
        move_to_device(device, self.network, self._vgg, self._discriminators)
        self._optimiser = torch.optim.RMSprop(self.network.parameters())
        self._discriminator_optimiser = torch.optim.RMSprop(self._discriminators.parameters())
        self.components: Mapping[str, Stateful] = {
            "optimiser": self._optimiser,
            "discriminators": self._discriminators,
            "discriminator_optimiser": self._discriminator_optimiser,
        }
        self._get_patch = lru_cache(_CACHED_PATCHES)(self._make_patch)

    def _make_patch(self, index: int) -> list[Tensor]:
        """Return both low-rank components of patch `index`, followed by their VGG features at each level."""
        rng = np.random.default_rng([self._recipe.seed, index])
        patch = self._dataset.draw_sample(rng, "thermal").crop_randomly(rng, self._patch_px)
        low_rank, _ = latlrr_gan.decompose_sources(to_planes(patch.images["thermal"], patch.base))
        components = torch.from_numpy(low_rank)[None].to(self._device)
        return [components, *(level.half() for level in extract_pair_features(self._vgg, components))]

    def _draw_crop(self, rng: np.random.Generator) -> list[Tensor]:
        side = self._recipe.crop_px
        top, left = _COARSEST_PX * rng.integers((self._patch_px - side) // _COARSEST_PX + 1, size=2)
        crops = []
        for planes in self._get_patch(int(rng.integers(self._settings.patches))):
            scale = self._patch_px // planes.shape[-1]
            crops.append(
                planes.narrow(2, top // scale, side // scale).narrow(3, left // scale, side // scale)
            )
        return crops

    def _compute_discriminator_loss(self, fused: Tensor, components: Tensor) -> Tensor:
        thermal, visible = (
            _compute_squared_error(discriminator(real), REAL_LABELS)
            + _compute_squared_error(discriminator(fused), FUSED_LABELS)
            for discriminator, real in zip(self._discriminators, components.chunk(2, 1), strict=True)
        )
        return thermal + visible

    def train_step(self, step: StepContext) -> Mapping[str, Tensor]:
        recipe, decay = self._recipe, _FINAL_DECAY**step.progress
        crops = [self._draw_crop(step.rng) for _ in range(recipe.batch)]
        components, *features = (torch.cat(level).float() for level in zip(*crops, strict=True))
        fused = self.network(components, features)

        for _ in range(DISCRIMINATOR_STEPS):
            discriminator_loss = self._compute_discriminator_loss(fused.detach(), components)
            step_optimiser(self._discriminator_optimiser, discriminator_loss, _DISCRIMINATOR_RATE * decay)

        thermal, visible = (
            _compute_squared_error(discriminator(fused), REAL_LABELS)
            for discriminator in self._discriminators
        )
        content = compute_content_loss(fused, components)
        loss = thermal + visible + CONTENT_WEIGHT * content
        learning_rate = (
            compute_annealed_rate(recipe, step) if self._settings.anneal else recipe.learning_rate * decay
        )
        step_optimiser(self._optimiser, loss, learning_rate)
        return {
            "loss": loss,
            "content": content,
            "adversarial": thermal + visible,
            "discriminators": discriminator_loss,
        }

    def validate(self, samples: Sequence[TrainingSample]) -> Mapping[str, float]:
        network = wrap_torch_module(LowRankFusion(self._vgg, self.network), self._device)
        return score_pairs(latlrr_gan.fuse_pair, network, samples)

    def export(self, directory: Path) -> None:
        """Write nothing: the graph contains VGG, so it is exported when the method is opened."""


def open_task(recipe: Recipe, dataset: TrainingDataset, device: torch.device) -> Task:
    return LatLrrGanTask(recipe, dataset, device)
