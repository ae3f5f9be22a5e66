"""The `natural` variant's losses on individual targets: people, and polarized surfaces."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from rtfuse.frame import Image8

_INSIDE, _EDGE, _RING, _GAP, _OUTER_RING = range(5)
_ZONE_LIMITS_PX = (0, 3, 12, 24, 40)
"""Each zone's greatest distance from the target."""
_ZONE_COUNT = len(_ZONE_LIMITS_PX)
_ZONE_BY_DISTANCE = np.searchsorted(_ZONE_LIMITS_PX, np.arange(256))
_SAMPLING_STRIDES = np.array([1, 1, 2, 3, 3, 0])  # by zone; the last is beyond them all

_MIN_AREA_PX = 40
_MAX_CONTRAST = 130.0
_DARKEST_LEVEL, _BRIGHTEST_LEVEL = 12.0, 232.0


class TargetZones:
    """The pixels of each target in a batch of masks, and of four zones at increasing distances from it."""

    def __init__(self, masks: Sequence[Image8 | None], device: torch.device) -> None:
        pixels, bins, self.target_count = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0
        for index, mask in enumerate(masks):
            if mask is None or not mask.any():
                continue
            distances, nearest = cv2.distanceTransformWithLabels(
                (mask == 0).view(np.uint8), cv2.DIST_C, 3, labelType=cv2.DIST_LABEL_CCOMP
            )
            zones = _ZONE_BY_DISTANCE[np.minimum(distances, 255).astype(np.uint8)].ravel()
            selected = np.flatnonzero(zones < _ZONE_COUNT)
            selected = selected[selected % _SAMPLING_STRIDES[zones[selected]] ** 2 == 0]
            pixels.append(selected + index * mask.size)
            bins.append((nearest.ravel()[selected] - 1 + self.target_count) * _ZONE_COUNT + zones[selected])
            self.target_count += int(nearest.max())
        self._pixels, self._bins = (
            torch.from_numpy(np.concatenate(parts)).to(device) for parts in (pixels, bins)
        )
        self.counts = self._bins.bincount(minlength=self.target_count * _ZONE_COUNT).view(-1, _ZONE_COUNT)

    def gather_pixels(self, images: Tensor) -> Tensor:
        """Return the zones' pixels of `images`, which are (n, h, w)."""
        return images.reshape(-1).index_select(0, self._pixels)

    def average_zones(self, values: Tensor) -> Tensor:
        """Return the (target, zone) means of `values` from `gather_pixels`."""
        sums = values.new_zeros(self.counts.numel()).index_add(0, self._bins, values)
        return sums.view(-1, _ZONE_COUNT) / self.counts.clamp_min(1)

    def subtract_ring_means(self, values: Tensor) -> Tensor:
        return values - self.average_zones(values)[:, _RING].index_select(0, self._bins // _ZONE_COUNT)


class TargetPenalties:
    """Penalties for targets that the secondary source shows better than the fused image does.

    The images are (n, h, w). A target may stand out by being brighter or darker than its surroundings. It is
    dark where the base shows it so, and bright otherwise, as in smoke or glare, whose `opacity` is 0 to 1.
    """

    def __init__(
        self, zones: TargetZones, fused: Tensor, base: Tensor, secondary: Tensor, opacity: Tensor
    ) -> None:
        self._zones = zones
        self._fused, self._base, self._secondary = (zones.gather_pixels(x) for x in (fused, base, secondary))
        self._fused_means, self._base_means, self._secondary_means = (
            zones.average_zones(x) for x in (self._fused, self._base, self._secondary)
        )
        self._deviations = [zones.subtract_ring_means(x) for x in (self._fused, self._base, self._secondary)]
        self._fused_contrast, self._base_contrast, self._secondary_contrast = (
            zones.average_zones(x.abs())[:, _INSIDE] for x in self._deviations
        )
        area = zones.counts[:, _INSIDE]
        is_measurable = (area >= _MIN_AREA_PX) & (zones.counts[:, _RING] > 0)
        self._weights = is_measurable * (area / 300).clamp(0.3, 4).sqrt()
        self._is_occluded = zones.average_zones(zones.gather_pixels(opacity))[:, _INSIDE] > 0.15
        self._sign = self._choose_signs()

    def _choose_signs(self) -> Tensor:
        """Return −1 for each target that should be dark, else 1."""
        fused_step, base_step = (
            m[:, _INSIDE] - m[:, _RING] for m in (self._fused_means.detach(), self._base_means)
        )
        contrast, ring = self._secondary_contrast.clamp_max(_MAX_CONTRAST), self._base_means[:, _RING]
        overflow = (ring + contrast - _BRIGHTEST_LEVEL).relu() * (base_step < -8)
        underflow = (_DARKEST_LEVEL + contrast - ring).relu()
        # The network's own choice counts too: it could only average over a boundary that it cannot perceive.
        preference = base_step + 0.35 * fused_step + 0.15 * contrast + 1.5 * (underflow - overflow)
        return torch.where(self._is_occluded | (preference > 0), 1.0, -1.0)

    def _average_targets(self, values: Tensor) -> Tensor:
        return (values * self._weights).sum() / (self._weights.sum() + 1)

    def compute_contrast_penalty(self, secondary_fraction: float) -> Tensor:
        """Return the shortfall from the base's contrast or `secondary_fraction` of the secondary's."""
        secondary_contrast = (secondary_fraction + 0.15 * self._is_occluded) * self._secondary_contrast
        required = torch.maximum(secondary_contrast, self._base_contrast * ~self._is_occluded)
        required = required.clamp_max(_MAX_CONTRAST)
        inside, ring = self._fused_means[:, _INSIDE], self._fused_means[:, _RING]
        clear = 0.5 * (self._sign * (inside - ring) + self._fused_contrast)
        # A target in a bright plume stands out only if the plume is dimmed well beyond its outline.
        far_step = torch.where(
            self._zones.counts[:, _OUTER_RING] > 0, inside - self._fused_means[:, _OUTER_RING], inside - ring
        )
        occluded = inside - ring + 0.5 * (far_step - (inside - ring)).clamp_max(0)
        shortfall = (required - torch.where(self._is_occluded, occluded, clear)).relu() / (required + 15)
        return self._average_targets(shortfall * (1 + shortfall) * (1 + 0.3 * self._is_occluded))

    def compute_cancellation_penalty(self) -> Tensor:
        """Return how far the targets' pixels vanish into the ring, as when warm and dark cancel to grey."""
        fused, base, secondary = (deviations.abs() for deviations in self._deviations)
        required = torch.maximum(0.9 * base, 0.6 * secondary).clamp_max(70)
        shortfall = (required - fused).relu() / (required + 15)
        return self._average_targets(self._zones.average_zones(shortfall.square())[:, _INSIDE])

    def _correlate_with_fused(self, source: Tensor) -> Tensor:
        """Return the correlation of the deviations `source` with the fused ones, around each target."""

        def average_near(values: Tensor) -> Tensor:
            means = self._zones.average_zones(values)
            return 0.45 * means[:, _INSIDE] + 0.3 * means[:, _EDGE] + 0.25 * means[:, _RING]

        def compute_covariance(a: Tensor, b: Tensor) -> Tensor:
            return average_near(a * b) - average_near(a) * average_near(b)

        fused = self._deviations[0]
        variances = [compute_covariance(x, x).relu() + 4 for x in (fused, source)]
        return compute_covariance(fused, source) / (variances[0] * variances[1]).sqrt()

    def compute_outline_penalty(self, is_sharp: Tensor) -> Tensor:
        """Return how little each target resembles its clearer source: an even mix looks like neither."""
        _, base, secondary = self._deviations
        secondary_weight = 1 / (1 + (1.1 * self._base_contrast / (self._secondary_contrast + 1)) ** 4)
        secondary_weight = torch.where(self._is_occluded, 1, secondary_weight)
        is_target_sharp = self._zones.average_zones(self._zones.gather_pixels(is_sharp))[:, _INSIDE]
        return self._average_targets(
            secondary_weight * is_target_sharp * (1 - self._sign * self._correlate_with_fused(secondary))
            + (1 - secondary_weight) * (1 - self._correlate_with_fused(base))
        )

    def compute_surround_penalty(self) -> Tensor:
        """Return the halo: how much more the ring changed than the outer ring."""
        change = self._fused_means - self._base_means
        halo = (change[:, _RING] - change[:, _OUTER_RING]) * (self._zones.counts[:, _OUTER_RING] > 0)
        return self._average_targets(((halo / 16).square() + 0.1).sqrt() * (1 - 0.8 * self._is_occluded))

    def compute_burning_penalty(self) -> Tensor:
        """Return how far the targets' pixels are pushed into white or black."""
        excess = (self._fused - self._base.clamp_min(_BRIGHTEST_LEVEL)).relu()
        excess = excess + 0.3 * (self._base.clamp_max(_DARKEST_LEVEL) - self._fused).relu()
        return self._average_targets(self._zones.average_zones(excess)[:, _INSIDE] / 16)
