"""`pyramid` and `blend`: the methods that need no weights."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import cv2

from rtfuse.errors import InputError
from rtfuse.frame import FusionInputs, Image8, Pixels
from rtfuse.imaging.colour import replace_luma, to_grey
from rtfuse.methods.classic.pyramid import fuse_pyramids
from rtfuse.protocols import Backend, FusionMethod

_MixFunction = Callable[[Image8, Image8, float], Image8]


class _PairwiseMethod:
    """Mixes thermal and then DoLP into the base's luma, so that all sources end with equal weights."""

    backend = "cpu"

    def __init__(self, name: str, mix_pair: _MixFunction, backend: Backend, model: Path | None) -> None:
        if backend not in ("auto", "cpu"):
            raise InputError(f"method {name} runs only on the CPU, not on {backend}; choose backend auto")
        if model is not None:
            raise InputError(f"method {name} has no weights, but model is {model}; leave it out")
        self._mix_pair = mix_pair

    def fuse(self, inputs: FusionInputs) -> Image8:
        luma = to_grey(inputs.base)
        secondary_sources = [image for image in (inputs.thermal, inputs.dolp) if image is not None]
        for source_count, source in enumerate(secondary_sources, start=2):
            luma = self._mix_pair(luma, source, 1 / source_count)
        return replace_luma(inputs.base, luma)

    def reset(self) -> None:
        """There is no state."""

    def close(self) -> None:
        """There are no resources to release."""


def _blend_pair(first: Image8, second: Image8, second_weight: float) -> Pixels:
    return cv2.addWeighted(first, 1 - second_weight, second, second_weight, 0)


def open_pyramid(backend: Backend, model: Path | None) -> FusionMethod:
    return _PairwiseMethod("pyramid", fuse_pyramids, backend, model)


def open_blend(backend: Backend, model: Path | None) -> FusionMethod:
    return _PairwiseMethod("blend", _blend_pair, backend, model)
