"""Methods whose graph contains VGG, which is too large to bundle, so they export it when opened."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from rtfuse.errors import InputError
from rtfuse.formats.model_card import ONNX_FILE
from rtfuse.infer.network import Network
from rtfuse.methods.common.pairs import PairMethod, PlaneNetwork
from rtfuse.methods.common.tiles import Planes
from rtfuse.protocols import Backend

if TYPE_CHECKING:
    from torch import nn


def require_torch(method: str) -> None:
    if not all(find_spec(name) for name in ("torch", "onnx", "safetensors", "huggingface_hub")):
        raise InputError(f"{method} needs PyTorch to load VGG; run pip install '.[train]' in the checkout")


class VggMethod(PairMethod):
    def __init__(
        self, fuse_pair: Callable[[PlaneNetwork, Planes], Planes], module: nn.Module, backend: Backend
    ) -> None:
        from rtfuse.methods.common.planes import export_plane_network

        self._temporary_directory = TemporaryDirectory(prefix="rtfuse-")
        onnx_path = Path(self._temporary_directory.name) / ONNX_FILE
        export_plane_network(module, onnx_path)
        super().__init__(fuse_pair, Network(onnx_path, module=lambda: module), backend)

    def close(self) -> None:
        super().close()
        self._temporary_directory.cleanup()
