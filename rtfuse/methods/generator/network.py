"""The generator: it predicts from block statistics how to mix its sources in each frequency band.

Every source is split into four bands: the *detail* within a 4×4 block, the *mid band* up to about 30 pixels,
*regions* up to about 150, and the *scene* beyond. The fused image is their sum, each weighted by its own gain
map, so it contains no texture that its sources lack. Images here are float grey levels, the base first.

This is the reference definition. `blocks.py` and `mixing.py` reimplement all but the trunk as CPU kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtfuse.formats.model_card import ONNX_FILE
from rtfuse.methods.common.export import export_onnx
from rtfuse.methods.generator import mixing
from rtfuse.methods.generator.blocks import (
    ACTIVITY_FLOOR,
    BLOCK_PX,
    MEAN_PLANES,
    MEAN_UNIT,
    MID_GREY,
    TILE_PX,
    count_planes,
    get_grid_shape,
)
from rtfuse.schema import Variant

_LUMA_BGR = (3735.0, 19235.0, 9798.0)  # OpenCV's fixed-point weights, out of 32768
_MAX_COARSE_GAIN = 3.0


@cache
def _build_upsampling_matrix(length: int, factor: int, device: torch.device) -> Tensor:
    return functional.interpolate(torch.eye(length, device=device)[None], scale_factor=factor, mode="linear")[
        0
    ]


def upsample_planes(planes: Tensor, factor: int) -> Tensor:
    if not planes.requires_grad or torch.onnx.is_in_onnx_export():
        return functional.interpolate(planes, scale_factor=factor, mode="bilinear")
    # On training crops, two matrix products are several times faster, especially in the backward pass.
    rows, columns = (_build_upsampling_matrix(length, factor, planes.device) for length in planes.shape[2:])
    return rows.T @ (planes @ columns)


def _pad_by_replication(images: Tensor, axis: int, length: int) -> Tensor:
    """Pad `images` to `length` along `axis` by replicating the last row or column."""
    indices = torch.arange(length, device=images.device)
    last = torch.arange(images.shape[axis], device=images.device)[-1:]
    return images.index_select(axis, torch.minimum(indices, last))


def compute_block_statistics(images: Tensor) -> Tensor:
    """Return each source's mean and activity, and the others' edge agreement with the base (−1 to 1)."""
    dx = torch.cat([images[..., 1:], images[..., -1:]], 3) - images
    dy = torch.cat([images[:, :, 1:], images[:, :, -1:]], 2) - images

    def sum_edges(dx: Tensor, dy: Tensor) -> Tensor:
        return functional.avg_pool2d(dx.abs() + dy.abs(), BLOCK_PX) * BLOCK_PX**2

    edge_sums, joint = sum_edges(dx, dy), sum_edges(dx[:, 1:] + dx[:, :1], dy[:, 1:] + dy[:, :1])
    weaker, stronger = (
        torch.minimum(edge_sums[:, :1], edge_sums[:, 1:]),
        torch.maximum(edge_sums[:, :1], edge_sums[:, 1:]),
    )
    agreement = (joint - stronger) / (weaker + ACTIVITY_FLOOR)
    mean = (functional.avg_pool2d(images, BLOCK_PX) - MID_GREY) / MEAN_UNIT
    activity = 4 * (edge_sums + ACTIVITY_FLOOR).sqrt().sqrt().sqrt() - 7
    secondary_planes = torch.stack([mean[:, 1:], activity[:, 1:], agreement], 2).flatten(1, 2)
    return torch.cat([mean[:, :1], activity[:, :1], secondary_planes], 1)


def _apply_box_blur(planes: Tensor, side: int) -> Tensor:
    return functional.avg_pool2d(planes, side, 1, side // 2, count_include_pad=False)


def _select_planes(statistics: Tensor, source_count: int, plane_offset: int) -> Tensor:
    """Return every source's mean (`plane_offset` 0) or activity (1)."""
    indices = [first + plane_offset for first in MEAN_PLANES[:source_count]]
    return torch.cat([statistics[:, index : index + 1] for index in indices], 1)


def extract_block_means(statistics: Tensor, source_count: int) -> Tensor:
    return _select_planes(statistics, source_count, 0) * MEAN_UNIT + MID_GREY


class Generator(nn.Module):
    """The trunk: a U-Net at 1/16 and 1/32 scale, with a global summary of the frame at its bottleneck.

    An additional source only appends channels, so a three-way model can start from a two-way one. Both
    variants have the same layers, and differ in how the heads' outputs form the base layer and the gains.
    """

    def __init__(self, source_count: int, variant: Variant) -> None:
        super().__init__()
        self.source_count, self.variant = source_count, variant
        planes = count_planes(source_count)
        # The layers' attribute names are the keys of stored weights.
        self.gather = nn.Conv2d(planes, 24, BLOCK_PX, stride=BLOCK_PX)
        self.narrow = nn.Conv2d(24, 16, 1)
        self.look_16 = nn.Conv2d(planes, 16, 1)
        self.look_regions = nn.Conv2d(source_count, 16, 1)
        self.down_32 = nn.Conv2d(16, 24, 3, stride=2, padding=1)
        self.summary = nn.Conv2d(24, 32, 1)
        self.look_spread = nn.Conv2d(source_count, 32, 1)
        self.frame = nn.Conv2d(32, 24, 1)
        self.think_32 = nn.Conv2d(24, 24, 3, padding=1)
        self.up_16 = nn.Conv2d(24, 16, 1)
        self.think_16 = nn.Conv2d(16, 16, 3, padding=1)
        self.rule_head = nn.Conv2d(16, 2 * mixing.COEFFICIENTS_PER_GAIN * source_count, 1)
        self.region_head = nn.Conv2d(16, source_count, 1)
        self.scene_head = nn.Conv2d(24, 1 + source_count, 1)

    def forward(self, fine: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gain coefficients and the base layer, at 1/16, from statistics at 1/4 and 1/16.

        Each source has coefficients for its detail and for its mid band, from which `compose_maps` computes
        each block's gains. The base layer is the fused region and scene bands, then those of each source.
        """
        smooth = _apply_box_blur(_select_planes(coarse, self.source_count, 0), 3)
        low_pass = _apply_box_blur(_apply_box_blur(smooth, 5), 5)
        average = smooth.mean((2, 3), keepdim=True)
        regions = smooth - low_pass
        deviation = ((smooth - average).square().mean((2, 3), keepdim=True) + 1e-4).sqrt()

        gathered = self.narrow(self.gather(fine).relu())
        features_16 = (gathered + self.look_16(coarse) + self.look_regions(4 * regions)).relu()
        features_32 = self.down_32(features_16).relu()
        global_features = (
            self.summary(features_32.mean((2, 3), keepdim=True)) + self.look_spread(2 * deviation)
        ).relu()
        features_32 = (self.think_32(features_32) + self.frame(global_features)).relu()
        features_16 = self.think_16(features_16 + upsample_planes(self.up_16(features_32), 2)).relu()

        scene_outputs = upsample_planes(self.scene_head(features_32), 2).float()
        offset, scene_gains = _apply_box_blur(scene_outputs[:, :1], 3), scene_outputs[:, 1:]
        region_gains = self.region_head(features_16).float().sigmoid()
        if self.variant == "natural":
            # The mid bands extend into the regions, so that a whole person can lie above the base layer.
            backgrounds = smooth - region_gains * regions
            # With all outputs at zero, the tone is the base's own.
            tone = backgrounds[:, :1] + offset + (scene_gains * (backgrounds - average)).sum(1, keepdim=True)
        else:
            bands = (region_gains * regions + scene_gains.sigmoid() * (low_pass - average)).sum(
                1, keepdim=True
            )
            backgrounds, tone = smooth, average.amax(1, keepdim=True) + _MAX_COARSE_GAIN * bands + offset
        return self.rule_head(features_16), torch.cat([tone, backgrounds], 1) * MEAN_UNIT + MID_GREY


def compose_maps(
    statistics: Tensor, coefficients: Tensor, base_layer: Tensor, generator: Generator
) -> Tensor:
    """Return the maps: the fused tone of every block, then each source's gain for the block's detail.

    Each gain is a function of four weighted terms: a constant, the source's activity margin over the most
    active other source, its local contrast (the block's level above the base layer), and the others'
    contrast. It lies between 0 and 2, or between −2 and 2 for the natural variant's secondary sources.
    """
    source_count = generator.source_count
    activity, base_layer = _select_planes(statistics, source_count, 1), upsample_planes(base_layer, BLOCK_PX)
    activities = torch.split(activity, 1, 1)
    max_others = [
        torch.maximum(activities[source - 1], activities[(source + 1) % source_count])
        for source in range(source_count)
    ]
    activity_margin = mixing.ACTIVITY_MARGIN_SCALE * (activity - torch.cat(max_others, 1))
    mid_bands = extract_block_means(statistics, source_count) - base_layer[:, 1:]
    contrast = 2 * mid_bands / (mid_bands.abs() + mixing.CONTRAST_HALF_LEVELS)
    terms = activity_margin, contrast, contrast.sum(1, keepdim=True) - contrast

    coefficients = upsample_planes(coefficients.float(), BLOCK_PX)
    coefficients = coefficients.reshape(
        -1, source_count, 2, mixing.COEFFICIENTS_PER_GAIN, coefficients.shape[2], coefficients.shape[3]
    )
    level, *weights = coefficients.unbind(3)
    for weight, term in zip(weights, terms, strict=True):
        level = level + weight * term[:, :, None]
    squashed = level / (1 + level * level).sqrt()
    gains = 1 + squashed
    if generator.variant == "natural":
        gains = torch.cat([gains[:, :1], 2 * squashed[:, 1:] * squashed[:, 1:].abs()], 1)
    detail_gains, mid_gains = gains.unbind(2)
    return torch.cat([base_layer[:, :1] + (mid_gains * mid_bands).sum(1, keepdim=True), detail_gains], 1)


def smooth_temporally(maps: Tensor, state: Tensor, variant: Variant) -> Tensor:
    """Return the next state: `maps`, smoothed towards `state` wherever the two differ only slightly."""
    tone, gains = maps[:, :1] + mixing.STATE_BIAS, maps[:, 1:]
    differences = state[:, :1] - tone
    mean_difference = differences.mean()
    cut = (differences.abs().mean() / mixing.CUT_LEVELS).square().square()
    state_weight = 1 - mixing.BRIGHTNESS_RATE - (mean_difference / mixing.BRIGHTNESS_LIMIT).square() - cut
    tone = tone + mean_difference * state_weight.relu()
    change = ((state[:, :1] - tone) / mixing.TONE_LIMIT).square()
    change = change + ((state[:, 1:] - gains) / mixing.GAIN_LIMIT).square().sum(1, keepdim=True)
    maps = torch.cat([tone, gains], 1)
    maps = maps + (1 - mixing.BLOCK_RATE - change).relu() * (state - maps)
    shift = mixing.MEAN_DAMPING[variant] * state_weight.relu() * (state[:, :1] - maps[:, :1]).mean()
    return torch.cat([maps[:, :1] + shift, maps[:, 1:]], 1)


def mix_sources(images: Tensor, means: Tensor, tone: Tensor, gains: Tensor) -> Tensor:
    """Return the fused luma, neither rounded nor clipped."""
    offset = tone - (gains * means).sum(1, keepdim=True)
    pixel_offsets, pixel_gains = upsample_planes(offset, BLOCK_PX), upsample_planes(gains, BLOCK_PX)
    return pixel_offsets + (pixel_gains * images).sum(1, keepdim=True)


class FrameGenerator(nn.Module):
    """The complete graph for one video frame, uint8 in and out, which the GPU back ends run."""

    luma_weights: Tensor

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.trunk = generator
        self.register_buffer("luma_weights", torch.tensor(_LUMA_BGR) / 32768, persistent=False)

    def forward(self, state: Tensor, base: Tensor, *secondary_images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the fused image and the next state. `base` is (h, w, 1 or 3), the others (h, w)."""
        colour, (height, width) = base.float(), base.shape[:2]
        luma = ((colour * self.luma_weights).sum(2) + 0.5).floor()
        images = torch.stack([luma, *(image.float() for image in secondary_images)])[None]
        # The state covers whole tiles, and so gives the padded size.
        images = _pad_by_replication(
            _pad_by_replication(images, 2, state.shape[2] * BLOCK_PX), 3, state.shape[3] * BLOCK_PX
        )

        means = functional.avg_pool2d(images, BLOCK_PX)
        fine, coarse = compute_block_statistics(images), compute_block_statistics((means + 0.5).floor())
        coefficients, base_layer = self.trunk(fine, coarse)
        maps = compose_maps(fine, coefficients, base_layer, self.trunk)
        state = smooth_temporally(maps, state, self.trunk.variant)
        padded = mix_sources(images, means, state[:, :1] - mixing.STATE_BIAS, state[:, 1:])
        fused = padded[0, 0, :height, :width]
        change = fused.round().clamp(0, 255) - luma
        return (colour + change[..., None]).clamp(0, 255).to(torch.uint8), state


def export_generator(generator: Generator, modalities: Sequence[str], directory: Path) -> None:
    """Write the whole graph for the GPU back ends, and the trunk alone for the CPU."""
    side = 3 * TILE_PX
    planes, (rows, columns) = count_planes(generator.source_count), get_grid_shape((side, side))
    pixel_axes = {0: "height", 1: "width"}
    block_axes, cell_axes = ({2: f"height_by_{scale}", 3: f"width_by_{scale}"} for scale in (4, 16))
    export_onnx(
        generator,
        directory / mixing.TRUNK_ONNX,
        {
            "fine": torch.zeros(1, planes, rows, columns),
            "coarse": torch.zeros(1, planes, rows // BLOCK_PX, columns // BLOCK_PX),
        },
        ["rules", "backdrop"],  # the stored names of the coefficients and the base layer
        {"fine": block_axes, "coarse": cell_axes, "rules": cell_axes, "backdrop": cell_axes},
    )
    colour_axes = {**pixel_axes, 2: "channels"}
    export_onnx(
        FrameGenerator(generator).eval(),
        directory / ONNX_FILE,
        {
            "state": torch.zeros(1, 1 + generator.source_count, rows, columns),
            "base": torch.zeros(side - 1, side - 1, 3, dtype=torch.uint8),
            **{modality: torch.zeros(side - 1, side - 1, dtype=torch.uint8) for modality in modalities},
        },
        ["fused", "next_state"],
        {"state": block_axes, "next_state": block_axes, "base": colour_axes, "fused": colour_axes}
        | dict.fromkeys(modalities, pixel_axes),
    )
