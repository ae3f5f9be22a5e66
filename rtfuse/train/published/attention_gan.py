"""Training of `attention-gan`: it learns to reproduce the pre-fused image P, adversarially against P."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rtfuse.config.recipe import Recipe
from rtfuse.errors import InputError
from rtfuse.formats.model_card import ONNX_FILE
from rtfuse.frame import FusionInputs
from rtfuse.methods.attention_gan import method as attention_gan
from rtfuse.methods.attention_gan.network import AttentionGenerator, build_patch_discriminator
from rtfuse.methods.common.filters import Moments, compute_sobel, compute_ssim_map
from rtfuse.methods.common.planes import export_plane_network
from rtfuse.methods.common.vgg import Vgg, find_vgg
from rtfuse.methods.registry import open_method
from rtfuse.schema import Section, validate_model
from rtfuse.train.published.common import (
    check_crop,
    compute_annealed_rate,
    move_to_device,
    score_pairs,
    wrap_torch_module,
)
from rtfuse.train.samples import TrainingDataset, TrainingSample, to_batch
from rtfuse.train.task import Stateful, StepContext, Task, step_optimiser

LOSS_WEIGHTS = {"adversarial": 0.005, "content": 100.0, "structure": 5.0, "gradient": 5.0}

# The first three of MS-SSIM's five scales; crops are too small for more.
_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001)
_MIN_CROP_PX = 48
_CLAHE_CLIP = 1.5


class AttentionGanSettings(Section):
    prefusion: str = "pyramid"
    """The fusion method that produces P."""
    vgg: str = "vgg16"
    vgg_layer: str = "relu1_2"
    anneal: bool = False
    """Warm the learning rate up, then decay it to zero, for short schedules. The paper's rate is constant."""


def compute_ms_ssim(a: Tensor, b: Tensor) -> Tensor:
    """Return MS-SSIM: contrast and structure at each scale, and luminance at the coarsest only."""
    terms = []
    for _ in _SCALE_WEIGHTS[1:]:
        first, second = Moments(a), Moments(b)
        c2 = 0.03**2
        terms.append((2 * first.compute_covariance(second) + c2) / (first.variance + second.variance + c2))
        a, b = functional.avg_pool2d(a, 2), functional.avg_pool2d(b, 2)
    terms.append(compute_ssim_map(Moments(a), Moments(b)))
    means = torch.stack([term.mean() for term in terms]).clamp_min(1e-4)
    return (means ** (means.new_tensor(_SCALE_WEIGHTS) / sum(_SCALE_WEIGHTS))).prod()


class AttentionGanTask:
    def __init__(self, recipe: Recipe, dataset: TrainingDataset, device: torch.device) -> None:
        check_crop(recipe, attention_gan.TILING.unit_px, _MIN_CROP_PX)
        self._recipe, self._dataset, self._device = recipe, dataset, device
        self._settings = settings = validate_model(
            AttentionGanSettings, recipe.settings, "the recipe's settings"
        )
        if settings.prefusion == recipe.method:
            raise InputError(f"{recipe.method} cannot learn from itself; set prefusion to pyramid")
        self.network = AttentionGenerator()
        self._discriminator = build_patch_discriminator()
        self._vgg = Vgg(find_vgg(settings.vgg), [settings.vgg_layer])
        move_to_device(device, self.network, self._discriminator, self._vgg)
        self._optimiser = torch.optim.Adam(self.network.parameters(), betas=(0.9, 0.99), fused=True)
        self._discriminator_optimiser = torch.optim.Adam(self._discriminator.parameters(), fused=True)
        self.components: Mapping[str, Stateful] = {
            "optimiser": self._optimiser,
            "discriminator": self._discriminator,
            "discriminator_optimiser": self._discriminator_optimiser,
        }
        self._get_prefused = cache(self._prefuse_sample)

    def _prefuse_sample(self, sample: TrainingSample) -> TrainingSample:
        """Return `sample` with its visible image equalised by CLAHE, and with P in `labels`."""
        visible = np.asarray(cv2.createCLAHE(_CLAHE_CLIP).apply(sample.base), np.uint8)
        with closing(open_method(self._settings.prefusion, "cpu")) as method:
            prefused = method.fuse(FusionInputs(visible, sample.thermal))
        return TrainingSample(sample.name, visible, sample.thermal, labels=prefused)

    def train_step(self, step: StepContext) -> Mapping[str, Tensor]:
        recipe = self._recipe
        learning_rate = compute_annealed_rate(recipe, step) if self._settings.anneal else recipe.learning_rate
        samples = [
            self._get_prefused(self._dataset.draw_sample(step.rng, "thermal")) for _ in range(recipe.batch)
        ]
        crops = [sample.crop_randomly(step.rng, recipe.crop_px).images for sample in samples]
        thermal, visible, prefused = (
            to_batch([crop[name] for crop in crops], self._device) for name in ("thermal", "base", "labels")
        )
        fused = self.network(torch.cat([thermal, visible], 1))

        real, fake = self._discriminator(torch.cat([prefused, fused.detach()])).chunk(2)
        hinge_loss = (1 - real).relu().mean() + (1 + fake).relu().mean()
        step_optimiser(self._discriminator_optimiser, hinge_loss, learning_rate)

        losses = {
            "adversarial": -self._discriminator(fused).mean(),
            "content": functional.mse_loss(self._vgg(fused)[0], self._vgg(prefused)[0]),
            "structure": 1 - compute_ms_ssim(fused, prefused),
            "gradient": (torch.cat(compute_sobel(fused - thermal), 1) / 8).square().sum(1).mean(),
        }
        loss = torch.stack([LOSS_WEIGHTS[name] * value for name, value in losses.items()]).sum()
        step_optimiser(self._optimiser, loss, learning_rate, max_norm=10)
        return {"loss": loss, **losses, "discriminator": hinge_loss}

    def validate(self, samples: Sequence[TrainingSample]) -> Mapping[str, float]:
        return score_pairs(
            attention_gan.TILING.run_network, wrap_torch_module(self.network, self._device), samples
        )

    def export(self, directory: Path) -> None:
        export_plane_network(self.network, directory / ONNX_FILE)


def open_task(recipe: Recipe, dataset: TrainingDataset, device: torch.device) -> Task:
    return AttentionGanTask(recipe, dataset, device)
