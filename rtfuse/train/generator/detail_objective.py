"""The objective of the `detail` variant: surrogates of the fusion metrics, and bright warm targets."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from rtfuse.methods.generator.network import mix_sources
from rtfuse.train.generator import losses
from rtfuse.train.generator.batch import Batch, LossTerms, average_blocks, to_pixel_window

_CLIPPING_LEVEL = 250  # higher grey levels are penalised as clipping


def compute_terms(batch: Batch, rng: np.random.Generator) -> LossTerms:
    rewards, penalties = _compute_block_terms(batch)
    fused, sources = _mix_window(batch, batch.draw_window(rng))
    clipped = fused.clamp(0, 255)
    rewards["qabf"], penalties["nabf"] = losses.compute_edge_scores(clipped, sources)
    rewards["ms_ssim"] = losses.compute_mef_ssim(clipped, sources)
    rewards["vif"] = losses.compute_vif(clipped, sources)
    penalties["clipping"] = (fused - fused.detach().clamp(0, _CLIPPING_LEVEL)).abs().mean()
    return LossTerms(rewards, penalties, clipped, sources)


def _compute_block_terms(batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the rewards and penalties that are computed on the whole crop's block means."""
    blocks = batch.to_tensor(
        [
            [average_blocks(image) for image in (example.targets, example.unoccluded, *example.clean)]
            for example in batch.examples
        ]
    )
    targets, sources, tone = blocks[:, :1] / 255, blocks[:, 2:], batch.maps[:, :1].clamp(0, 255)
    brightest = torch.maximum(blocks[:, 1:2], sources[:, 1:].amax(1, keepdim=True))
    rewards = {
        "scd": losses.compute_scd(tone, sources),
        "entropy": losses.compute_entropy(tone),
        "contrast": losses.compute_contrast(tone),
    }
    penalties = {
        "targets": losses.compute_target_penalty(tone, sources[:, :1], sources[:, 1:2], targets),
        "halo": losses.compute_halo_penalty(tone, sources),
        "brightness": losses.compute_soft_distance(tone, brightest),
        "noise": losses.compute_noise_penalty(batch.maps[:, 1:], max_gain=0.9),
    }
    if "dolp" in batch.modalities:
        penalties["dolp_noise"] = (batch.maps[:, -1] * batch.compute_added_noise(-1)).mean()
    return rewards, penalties


def _mix_window(batch: Batch, window: tuple[slice, slice]) -> tuple[Tensor, Tensor]:
    """Return the fused pixels and the clean sources in the `window` of blocks."""
    (rows, columns), pixels = window, to_pixel_window(window)
    noisy = batch.to_tensor([[image[pixels] for image in example.noisy] for example in batch.examples])
    clean = batch.to_tensor([[image[pixels] for image in example.clean] for example in batch.examples])
    maps = batch.maps[..., rows, columns]
    fused = mix_sources(noisy, batch.means[..., rows, columns], maps[:, :1], maps[:, 1:])
    return fused[..., 2:-2, 2:-2], clean[..., 2:-2, 2:-2]  # the border lacks the adjacent blocks' maps
