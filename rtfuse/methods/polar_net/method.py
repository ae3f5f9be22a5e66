"""`polar-net`: Yan, Shen, Wang et al., 2023. An end-to-end network that runs at full resolution."""

from __future__ import annotations

from pathlib import Path

from rtfuse.methods.common.pairs import PairMethod, describe_stored_network, find_model
from rtfuse.methods.common.tiles import Tiling
from rtfuse.protocols import Backend, FusionMethod

TILING = Tiling(unit_px=8, receptive_radius_px=32, max_side_px=704)


def open_method(backend: Backend, model: Path | None) -> FusionMethod:
    network = describe_stored_network(
        find_model("polar-net", model), "rtfuse.methods.polar_net.network:PolarNet"
    )
    return PairMethod(TILING.run_network, network, backend)
