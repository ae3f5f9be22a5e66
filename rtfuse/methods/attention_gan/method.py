"""`attention-gan`: "Infrared and visible image fusion based on attention and residual cascade"."""

from __future__ import annotations

from pathlib import Path

from rtfuse.methods.common.pairs import PairMethod, describe_stored_network, find_model
from rtfuse.methods.common.tiles import Tiling
from rtfuse.protocols import Backend, FusionMethod

# Attention pools over the whole input, so only an image too large for memory is tiled.
TILING = Tiling(unit_px=8, receptive_radius_px=64, max_side_px=2448)


def open_method(backend: Backend, model: Path | None) -> FusionMethod:
    directory = find_model("attention-gan", model)
    network = describe_stored_network(directory, "rtfuse.methods.attention_gan.network:AttentionGenerator")
    return PairMethod(TILING.run_network, network, backend)
