"""The ONNX interface shared by the published methods' networks."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch
from torch import nn

from rtfuse.methods.common.export import export_onnx


def export_plane_network(network: nn.Module, path: Path) -> None:
    """Export with input `sources`, float32 (1, 2, h, w), thermal first, and output `result`."""
    dynamic_axes = {"sources": {2: "height", 3: "width"}, "result": {2: "rows", 3: "columns"}}
    with warnings.catch_warnings():
        # Torch warns that it cannot fold padding sizes; the runtime computes them instead.
        warnings.filterwarnings("ignore", "Constant folding")
        export_onnx(network.eval(), path, {"sources": torch.zeros(1, 2, 32, 32)}, ["result"], dynamic_axes)
