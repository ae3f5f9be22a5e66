"""One training step's examples with the network's predictions, and the terms that an objective returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from rtfuse.frame import Pixels
from rtfuse.methods.generator.blocks import BLOCK_PX
from rtfuse.schema import Modality
from rtfuse.train.generator.augment import Example

_WINDOW_PX = 144
"""The side of the window on which the costly per-pixel losses are computed. The trunk gets the whole crop."""


def to_tensor(images: Sequence[object], device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(images)).to(device).float()


def average_blocks(image: Pixels) -> Pixels:
    return cv2.resize(image, None, fx=1 / BLOCK_PX, fy=1 / BLOCK_PX, interpolation=cv2.INTER_AREA)


@dataclass(frozen=True, slots=True)
class Batch:
    examples: Sequence[Example]
    modalities: Sequence[Modality]
    means: Tensor
    """The block means of the network's inputs."""
    maps: Tensor

    def to_tensor(self, images: Sequence[object]) -> Tensor:
        return to_tensor(images, self.maps.device)

    def draw_window(self, rng: np.random.Generator) -> tuple[slice, slice]:
        """Return the rows and columns of blocks in a random window."""
        block_count = self.maps.shape[2]
        side = min(_WINDOW_PX // BLOCK_PX, block_count)
        # The corner is drawn beyond the crop and clipped, so that borders are sampled as often as the centre.
        top, left = rng.integers(-side // 2, block_count - side // 2, 2).clip(0, block_count - side)
        return slice(top, top + side), slice(left, left + side)

    def compute_added_noise(self, source: int) -> Tensor:
        """Return the block means of the magnitude of the noise that augmentation added to `source`."""
        differences = (cv2.absdiff(example.noisy[source], example.clean[source]) for example in self.examples)
        return self.to_tensor([average_blocks(difference) for difference in differences])


def to_pixel_window(window: tuple[slice, slice]) -> tuple[slice, slice]:
    rows, columns = (slice(BLOCK_PX * blocks.start, BLOCK_PX * blocks.stop) for blocks in window)
    return rows, columns


@dataclass(frozen=True, slots=True)
class LossTerms:
    """Unweighted terms, by their keys under `[settings.loss]`."""

    rewards: dict[str, Tensor]
    penalties: dict[str, Tensor]
    fused: Tensor
    """A window of the clipped fused images, for the adversarial loss."""
    sources: Tensor
    """The same window of the clean sources."""
