"""`rpca-latlrr`: Ding, Gao, Lu and Sun, Infrared Technology 44(1):1, 2022."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path

import numpy as np

from rtfuse.methods.common.lowrank import Matrix
from rtfuse.methods.common.pairs import PlaneNetwork, find_model
from rtfuse.methods.common.tiles import Planes, Tiling
from rtfuse.methods.common.vgg_method import VggMethod, require_torch
from rtfuse.methods.rpca_latlrr.projection import extract_base
from rtfuse.protocols import Backend, FusionMethod

TILING = Tiling(unit_px=16, receptive_radius_px=96, max_side_px=1024)
DECOMPOSITIONS = 12

_DEVIATION_OFFSET = 0.1  # added to both deviations, so that bases near their means get equal weights

log = logging.getLogger(__name__)


def fuse_bases(bases: Planes) -> Planes:
    """Average the (2, h, w) `bases`, each weighted by its absolute deviation from its own mean."""
    weights = np.abs(bases - bases.mean((1, 2), keepdims=True)) + _DEVIATION_OFFSET
    return np.asarray((weights * bases).sum(0) / weights.sum(0), np.float32)


def fuse_pair(projection: Matrix, network: PlaneNetwork, sources: Planes) -> Planes:
    bases = np.stack([extract_base(source, projection, DECOMPOSITIONS) for source in sources])
    return fuse_bases(bases) + TILING.run_network(network, sources - bases)


def open_method(backend: Backend, model: Path | None, vgg: str | Path | None = None) -> FusionMethod:
    directory = find_model("rpca-latlrr", model)
    require_torch("rpca-latlrr")
    from rtfuse.methods.common.export import load_weights
    from rtfuse.methods.common.vgg import find_vgg
    from rtfuse.methods.rpca_latlrr.network import PatchProjection, VggWeighting

    projection = PatchProjection()
    load_weights(projection, directory)
    weighting = VggWeighting(find_vgg(vgg or "vgg19"))
    if weighting.vgg.kind != "vgg19":
        log.info("rpca-latlrr is using VGG16, where its paper has VGG19")
    return VggMethod(partial(fuse_pair, projection.matrix.numpy()), weighting, backend)
