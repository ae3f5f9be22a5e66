"""Training of `polar-net`: it learns the higher-variance source's structure and the stronger gradient."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rtfuse.config.recipe import Recipe
from rtfuse.evaluate.inputs import crop_centre
from rtfuse.formats.model_card import ONNX_FILE
from rtfuse.frame import Image8
from rtfuse.methods.common.filters import Moments, compute_edge_strength, compute_ssim_map
from rtfuse.methods.common.pairs import fuse_images
from rtfuse.methods.common.planes import export_plane_network
from rtfuse.methods.polar_net.method import TILING
from rtfuse.methods.polar_net.network import PolarNet
from rtfuse.schema import Section, validate_model
from rtfuse.train.published.common import check_crop, compute_annealed_rate, move_to_device, wrap_torch_module
from rtfuse.train.samples import TrainingDataset, TrainingSample, to_batch
from rtfuse.train.task import Stateful, StepContext, Task, step_optimiser
from rtfuse.train.validation import score_fusion

GRADIENT_WEIGHT = 0.1

_VALIDATION_SIZE = (320, 256)  # validating a full image would take as long as ten steps


class PolarNetSettings(Section):
    anneal: bool = False
    """Warm the learning rate up, then decay it to zero, for short schedules. The paper's rate is constant."""


def compute_structure_loss(fused: Tensor, s0: Tensor, dolp: Tensor) -> Tensor:
    """Return the paper's L_s, with a window around every pixel.

    The window is uniform. With Gaussian weights the selected source alternates so often that dark blots
    appear.
    """
    fused_moments, s0_moments, dolp_moments = (
        Moments(functional.pad(x, [5] * 4, "reflect"), sigma=None) for x in (fused, s0, dolp)
    )
    selected_ssim = torch.where(
        s0_moments.variance >= dolp_moments.variance,
        compute_ssim_map(s0_moments, fused_moments),
        compute_ssim_map(dolp_moments, fused_moments),
    )
    return 1 - selected_ssim.mean()


def compute_gradient_loss(fused: Tensor, s0: Tensor, dolp: Tensor) -> Tensor:
    """Return the paper's L_g."""
    return functional.mse_loss(
        compute_edge_strength(fused), torch.maximum(compute_edge_strength(s0), compute_edge_strength(dolp))
    )


def _draw_rotated_patch(sample: TrainingSample, rng: np.random.Generator, side_px: int) -> TrainingSample:
    """Return a random patch, randomly flipped and rotated by 0°, 45°, 90° or 135°."""
    margin_px = math.ceil(side_px * (math.sqrt(2) - 1) / 2) + 1
    centre_px = margin_px + (side_px - 1) / 2
    rotation = cv2.getRotationMatrix2D((centre_px, centre_px), 45 * int(rng.integers(4)), 1)
    rotation[:, 2] -= margin_px
    row_step, column_step = rng.choice((-1, 1), 2)

    def rotate_and_flip(image: Image8) -> Image8:
        rotated = cv2.warpAffine(image, rotation, (side_px, side_px), flags=cv2.INTER_CUBIC)
        return np.asarray(rotated[::row_step, ::column_step], np.uint8)

    return sample.crop_randomly(rng, side_px + 2 * margin_px).map_images(rotate_and_flip)


class PolarNetTask:
    def __init__(self, recipe: Recipe, dataset: TrainingDataset, device: torch.device) -> None:
        check_crop(recipe, TILING.unit_px, 2 * TILING.unit_px)
        self._recipe, self._dataset, self._device = recipe, dataset, device
        self._settings = validate_model(PolarNetSettings, recipe.settings, "the recipe's settings")
        self.network = PolarNet()
        move_to_device(device, self.network)
        self._optimiser = torch.optim.Adam(self.network.parameters())
        self.components: Mapping[str, Stateful] = {"optimiser": self._optimiser}

    def train_step(self, step: StepContext) -> Mapping[str, Tensor]:
        recipe = self._recipe
        learning_rate = compute_annealed_rate(recipe, step) if self._settings.anneal else recipe.learning_rate
        samples = [self._dataset.draw_sample(step.rng, "dolp") for _ in range(recipe.batch)]
        patches = [_draw_rotated_patch(sample, step.rng, recipe.crop_px).images for sample in samples]
        dolp, s0 = (to_batch([patch[name] for patch in patches], self._device) for name in ("dolp", "base"))
        fused = self.network(torch.cat([dolp, s0], 1))
        structure, gradient = compute_structure_loss(fused, s0, dolp), compute_gradient_loss(fused, s0, dolp)
        loss = (
            structure + GRADIENT_WEIGHT * gradient + step.adversarial_loss(fused, {"base": s0, "dolp": dolp})
        )
        step_optimiser(self._optimiser, loss, learning_rate, max_norm=1)
        return {"loss": loss, "structure": structure, "gradient": gradient}

    def validate(self, samples: Sequence[TrainingSample]) -> Mapping[str, float]:
        network = wrap_torch_module(self.network, self._device)

        def fuse_sample(sample: TrainingSample) -> Image8:
            return fuse_images(partial(TILING.run_network, network), sample.images["dolp"], sample.base)

        return score_fusion(
            fuse_sample,
            [sample.map_images(partial(crop_centre, size=_VALIDATION_SIZE)) for sample in samples],
            "dolp",
        )

    def export(self, directory: Path) -> None:
        export_plane_network(self.network, directory / ONNX_FILE)


def open_task(recipe: Recipe, dataset: TrainingDataset, device: torch.device) -> Task:
    return PolarNetTask(recipe, dataset, device)
