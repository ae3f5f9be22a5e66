"""Helpers shared by the published methods' training tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from rtfuse.config.recipe import Recipe
from rtfuse.errors import InputError
from rtfuse.frame import Image8
from rtfuse.methods.common.pairs import FusePair, PlaneNetwork, fuse_images
from rtfuse.methods.common.tiles import Planes
from rtfuse.train.samples import TrainingSample
from rtfuse.train.task import StepContext
from rtfuse.train.validation import score_fusion

_WARM_UP_FRACTION = 0.03


def compute_annealed_rate(recipe: Recipe, step: StepContext) -> float:
    """Return the learning rate of a short linear warm-up followed by a linear decay to zero."""
    return recipe.learning_rate * min(
        (step.index + 1) / (_WARM_UP_FRACTION * recipe.steps), 1 - step.progress
    )


def check_crop(recipe: Recipe, unit_px: int, min_px: int) -> None:
    if recipe.crop_px % unit_px or recipe.crop_px < min_px:
        raise InputError(
            f"{recipe.method} cannot learn from crops of {recipe.crop_px} pixels; "
            f"use a multiple of {unit_px}, {min_px} or more"
        )


def move_to_device(device: torch.device, *modules: nn.Module) -> None:
    """Move `modules` to `device` in channels-last format, in which CPUs and GPUs convolve faster."""
    for module in modules:
        module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def wrap_torch_module(network: nn.Module, device: torch.device) -> PlaneNetwork:
    """Return a function that runs `network` on `device`, from NumPy planes to NumPy planes."""

    def run_network(planes: Planes) -> Planes:
        result: Planes = network(torch.from_numpy(planes)[None].to(device))[0].cpu().numpy()
        return result

    return run_network


def score_pairs(
    fuse_pair: Callable[..., Planes], network: PlaneNetwork, samples: Sequence[TrainingSample]
) -> dict[str, float]:
    """Return the validation scores of `fuse_pair` with `network`, on the samples with a thermal image."""
    fuse: FusePair = partial(fuse_pair, network)

    def fuse_sample(sample: TrainingSample) -> Image8:
        return fuse_images(fuse, sample.images["thermal"], sample.base)

    return score_fusion(fuse_sample, [sample for sample in samples if sample.thermal is not None])
