"""Training samples and the in-memory dataset."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rtfuse.config.recipe import DatasetConfig
from rtfuse.errors import InputError
from rtfuse.frame import Image8
from rtfuse.schema import Modality


@dataclass(frozen=True, slots=True, eq=False)
class TrainingSample:
    """Registered 8-bit grey images of one size, preprocessed as for fusion."""

    name: str
    base: Image8
    """The visible image's luma, or S0."""
    thermal: Image8 | None = None
    dolp: Image8 | None = None
    labels: Image8 | None = None

    @property
    def images(self) -> dict[str, Image8]:
        by_name = {"base": self.base, "thermal": self.thermal, "dolp": self.dolp, "labels": self.labels}
        return {name: image for name, image in by_name.items() if image is not None}

    @property
    def nbytes(self) -> int:
        return sum(image.nbytes for image in self.images.values())

    def map_images(self, transform: Callable[[Image8], Image8]) -> TrainingSample:
        """Return a sample with `transform` applied to every image."""
        return TrainingSample(self.name, **{name: transform(image) for name, image in self.images.items()})

    def crop_randomly(self, rng: np.random.Generator, side_px: int) -> TrainingSample:
        """Return views of a random square. A sample smaller than `side_px` is first padded by reflection."""
        padding = [(0, max(0, side_px - length)) for length in self.base.shape]
        sample = (
            self.map_images(lambda image: np.pad(image, padding, "symmetric")) if np.any(padding) else self
        )
        top, left = (rng.integers(length - side_px + 1) for length in sample.base.shape)
        return sample.map_images(lambda image: image[top : top + side_px, left : left + side_px])


@dataclass(frozen=True, slots=True, eq=False)
class SampleSet:
    """The samples of one `[[data]]` entry of a recipe, split for training and validation."""

    config: DatasetConfig
    training: Sequence[TrainingSample]
    validation: Sequence[TrainingSample]

    def has_modality(self, modality: Modality) -> bool:
        return modality in self.training[0].images


@dataclass(frozen=True, slots=True, eq=False)
class TrainingDataset:
    """All the data of a recipe, in memory."""

    sets: Sequence[SampleSet]

    @property
    def validation(self) -> list[TrainingSample]:
        return [sample for sample_set in self.sets for sample in sample_set.validation]

    def has_modality(self, modality: Modality) -> bool:
        return any(sample_set.has_modality(modality) for sample_set in self.sets)

    def compute_checksum(self) -> int:
        checksum = 0
        for sample_set in self.sets:
            for sample in sample_set.training:
                for image in sample.images.values():
                    checksum = zlib.crc32(image.tobytes(), checksum)
        return checksum

    def draw_sample(self, rng: np.random.Generator, modality: Modality) -> TrainingSample:
        """Return a random training sample with `modality`: a set chosen by weight, then a uniform choice."""
        sets = [sample_set for sample_set in self.sets if sample_set.has_modality(modality)]
        if not sets:
            raise InputError(
                f"this recipe learns to fuse {modality}, but its data has none; add {modality} inputs"
            )
        cumulative_weights = np.cumsum([sample_set.config.weight for sample_set in sets])
        samples = sets[
            int(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1]))
        ].training
        return samples[int(rng.integers(len(samples)))]


def to_batch(images: Sequence[Image8], device: torch.device) -> Tensor:
    """Stack uint8 `images` as an (n, 1, h, w) float tensor from 0 to 1."""
    return torch.from_numpy(np.stack(images)).to(device)[:, None] / 255
