"""`latlrr-gan`: Yuan, Yuan, Xi et al., Optics and Precision Engineering 31(7):1085, 2023."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rtfuse.errors import InputError
from rtfuse.methods.common.lowrank import solve_latent_low_rank
from rtfuse.methods.common.pairs import PlaneNetwork, find_model
from rtfuse.methods.common.tiles import Planes, Tiling
from rtfuse.methods.common.vgg_method import VggMethod, require_torch
from rtfuse.protocols import Backend, FusionMethod

if TYPE_CHECKING:
    from rtfuse.methods.common.vgg import Vgg

TILING = Tiling(unit_px=32, receptive_radius_px=128, max_side_px=768)
NOISE_WEIGHT = 0.8


def decompose_sources(sources: Planes) -> tuple[Planes, Planes]:
    """Return the low-rank components of both sources, and their salient components."""
    low_rank, salient = zip(*(solve_latent_low_rank(source, NOISE_WEIGHT) for source in sources), strict=True)
    return np.stack(low_rank), np.stack(salient)


def compute_karhunen_loeve_weights(salient: Planes) -> Planes:
    """Return the leading eigenvector of the components' covariance, normalised to a sum of 1.

    Absolute values are used, because anticorrelated components would otherwise get unbounded weights.
    """
    covariance = np.cov(salient.reshape(2, -1), bias=True)
    if not covariance.any():
        return np.full(2, 0.5, np.float32)
    leading = np.abs(np.linalg.eigh(covariance)[1][:, -1])
    weights: Planes = (leading / leading.sum()).astype(np.float32)
    return weights


def fuse_pair(network: PlaneNetwork, sources: Planes) -> Planes:
    low_rank, salient = decompose_sources(sources)
    fused_salient = np.tensordot(compute_karhunen_loeve_weights(salient), salient, 1)
    return TILING.run_network(network, low_rank) + fused_salient


def load_vgg16(source: str | Path) -> Vgg:
    from rtfuse.methods.common.vgg import Vgg, find_vgg
    from rtfuse.methods.latlrr_gan.network import VGG_TAPS

    if source == "vgg19" or (vgg := Vgg(find_vgg(source), VGG_TAPS)).kind != "vgg16":
        raise InputError(f"latlrr-gan is built on VGG16, and {source} is VGG19; set vgg to vgg16")
    return vgg


def open_method(backend: Backend, model: Path | None, vgg: str | Path | None = None) -> FusionMethod:
    directory = find_model("latlrr-gan", model)
    require_torch("latlrr-gan")
    from rtfuse.methods.common.export import load_weights
    from rtfuse.methods.latlrr_gan.network import LowRankFusion, PyramidGenerator

    generator = PyramidGenerator()
    load_weights(generator, directory)
    return VggMethod(fuse_pair, LowRankFusion(load_vgg16(vgg or "vgg16"), generator), backend)
