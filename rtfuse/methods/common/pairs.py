"""The common form of the published methods: each fuses two grey planes using one network."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from rtfuse.formats.model_card import BUNDLED_MODEL_DIRECTORY, ONNX_FILE, read_card
from rtfuse.frame import FusionInputs, Image8
from rtfuse.imaging.colour import replace_luma, to_grey
from rtfuse.infer.backends import open_runner
from rtfuse.infer.network import Network
from rtfuse.methods.common.tiles import Planes
from rtfuse.protocols import Backend

if TYPE_CHECKING:
    from torch import nn

PlaneNetwork: TypeAlias = Callable[[Planes], Planes]

FusePair: TypeAlias = Callable[[Planes], Planes]
"""Maps thermal and visible, (2, h, w) from 0 to 1, to the fused (h, w)."""


def to_planes(thermal: Image8, visible: Image8) -> Planes:
    return np.stack([thermal, visible]).astype(np.float32) / np.float32(255)


def fuse_images(fuse_pair: FusePair, thermal: Image8, visible: Image8) -> Image8:
    fused = fuse_pair(to_planes(thermal, visible))
    image: Image8 = np.rint(255 * fused.clip(0, 1)).astype(np.uint8)
    return image


class PairMethod:
    """A `FusionMethod` for two sources. DoLP may replace thermal; with both, thermal is fused first."""

    def __init__(
        self, fuse_pair: Callable[[PlaneNetwork, Planes], Planes], network: Network, backend: Backend
    ) -> None:
        self._runner = open_runner(network, backend)
        self._fuse_pair = partial(fuse_pair, self._run_network)

    @property
    def backend(self) -> str:
        return self._runner.backend

    def _run_network(self, planes: Planes) -> Planes:
        result: Planes = self._runner.run({"sources": planes[None]})["result"][0]
        return result

    def fuse(self, inputs: FusionInputs) -> Image8:
        luma = to_grey(inputs.base)
        for source in (inputs.thermal, inputs.dolp):
            if source is not None:
                luma = fuse_images(self._fuse_pair, source, luma)
        return replace_luma(inputs.base, luma)

    def reset(self) -> None:
        """There is no state."""

    def close(self) -> None:
        self._runner.close()


def find_model(method: str, model: Path | None) -> Path:
    """Return `model`, or else the bundled directory, after checking that its card is for `method`."""
    directory = model or BUNDLED_MODEL_DIRECTORY / method
    read_card(directory, method)
    return directory


def describe_stored_network(directory: Path, module_class: str) -> Network:
    """Describe the network in `directory`. `module_class` (`module:name`) is imported only on demand."""

    def load_module() -> nn.Module:
        from rtfuse.methods.common.export import load_weights

        module: nn.Module = pkgutil.resolve_name(module_class)()
        load_weights(module, directory)
        return module.eval()

    return Network(directory / ONNX_FILE, module=load_module)
