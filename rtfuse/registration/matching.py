"""Block matching: refines a coarse alignment and measures its statistical significance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from rtfuse.geometry import Points, Size, get_centre, is_inside
from rtfuse.imaging.warp import expand_mesh, make_mesh_nodes
from rtfuse.registration.fitting import (
    MIN_INLIER_SUPPORT,
    compute_motion_basis,
    fit_blocks,
    to_matrix,
    to_parameters,
)
from rtfuse.registration.image_pair import ImagePair
from rtfuse.registration.mapping import CameraMapping, Matrix, make_point_grid
from rtfuse.registration.orientation import BLOCK_SIZE_PX, Float32Array, compute_edge_field, correlate_blocks

SEARCH_RADIUS_PX = 5

_PROBE_COUNT = 40
_MAX_UPSCALE = 1.5
_BORDER_FADE_PX = 3
_PEAK_RADIUS_PX = 4.5
_PROMINENCE_RADIUS_PX = 7


@dataclass(frozen=True, slots=True, eq=False)
class Overlap:
    """The region of the reference image that both cameras cover."""

    points: Points
    """An (n, 2) uniform sample of the region, in reference pixels."""
    centre: Points
    extent: Points
    coarsest_px: float
    """The pixel pitch of the lower-resolution camera, in reference pixels."""

    @classmethod
    def from_mapping(cls, mapping: CameraMapping) -> Overlap | None:
        probes = make_point_grid(mapping.reference_size, _PROBE_COUNT)
        points = probes[is_inside(mapping.to_camera(probes), mapping.camera_size)]
        if len(points) < _PROBE_COUNT:
            return None
        low, high = points.min(axis=0), points.max(axis=0)
        extent = high - low + np.array(mapping.reference_size) / _PROBE_COUNT
        return cls(points, (low + high) / 2, extent, max(mapping.compute_magnification(), 1))

    @property
    def max_block_count(self) -> float:
        """The block count above which the lower-resolution camera provides no more detail."""
        return float(np.prod(self.extent * _MAX_UPSCALE / self.coarsest_px / BLOCK_SIZE_PX))

    @property
    def tolerance_unit_px(self) -> float:
        """The unit of tolerances: one pixel of a 640×480 overlap, and at least half of `coarsest_px`."""
        return max(self.radius / 400, self.coarsest_px / 2)

    @property
    def radius(self) -> float:
        return float(np.hypot(*self.extent) / 2)

    def to_unit(self, points: Points) -> Points:
        """Convert reference pixels to the fit's coordinates: origin at `centre`, in units of `radius`."""
        return np.asarray((points - self.centre) / self.radius)

    @property
    def reference_from_unit(self) -> Matrix:
        return np.array([[self.radius, 0, self.centre[0]], [0, self.radius, self.centre[1]], [0, 0, 1]])


class BlockGrid:
    """An overlap resampled into about `block_count` blocks, with the reference camera's edge fields."""

    def __init__(self, overlap: Overlap, pairs: Sequence[ImagePair], block_count: float) -> None:
        self.overlap, self._pairs = overlap, pairs
        self.step = (
            math.sqrt(np.prod(overlap.extent) / min(block_count, overlap.max_block_count)) / BLOCK_SIZE_PX
        )
        """Reference pixels per grid pixel."""
        columns, rows = np.maximum(np.round(overlap.extent / self.step / BLOCK_SIZE_PX), 1).astype(int)
        self._size = int(columns * BLOCK_SIZE_PX), int(rows * BLOCK_SIZE_PX)
        self._nodes = overlap.centre + (make_mesh_nodes(self._size) - get_centre(self._size)) * self.step
        self.centres = (self._nodes[:-1, :-1] + (BLOCK_SIZE_PX - 1) / 2 * self.step).reshape(-1, 2)
        """The (n, 2) block centres, in reference pixels."""
        coverage_mask = self._compute_coverage_mask(self._nodes, pairs[0].reference.size, self.step)
        self._reference_fields = [
            compute_edge_field(pair.reference.sample(self._nodes, self._size, self.step)) * coverage_mask
            for pair in pairs
        ]

    def compute_correlations(self, mapping: CameraMapping, radius_px: int = SEARCH_RADIUS_PX) -> Float32Array:
        """Return zero-mean block correlations, indexed [pair, block, radius_px + dy, radius_px + dx]."""
        mesh = mapping.compute_mesh(self._nodes)
        downscale = self.step / mapping.compute_magnification()
        coverage_mask = self._compute_coverage_mask(mesh, mapping.camera_size, downscale)
        correlations = np.stack(
            [
                correlate_blocks(
                    reference_field,
                    compute_edge_field(pair.camera.sample(mesh, self._size, downscale)) * coverage_mask,
                    radius_px,
                )
                for reference_field, pair in zip(self._reference_fields, self._pairs, strict=True)
            ]
        )
        correlations -= correlations.mean(axis=(2, 3), keepdims=True)
        return correlations

    def compute_prominence(self, mapping: CameraMapping) -> float:
        """Return the correlation peak's height above shifts of a few pixels, in noise standard deviations.

        Unrelated images can correlate well along a horizon or a pole, but equally well when shifted along it.
        """
        correlations = pool_correlations(self.compute_correlations(mapping, _PROMINENCE_RADIUS_PX))
        surface = cv2.GaussianBlur(correlations.sum(axis=0), (3, 3), 0.6)
        distance = np.hypot(*np.indices(surface.shape) - _PROMINENCE_RADIUS_PX)
        peak_height = surface[distance == 0].max() - surface[distance >= _PEAK_RADIUS_PX].max()
        return float(peak_height / estimate_noise_level(correlations))

    def _compute_coverage_mask(self, mesh: Points, size: Size, downscale: float) -> Float32Array:
        """Return a mask that is 1 where `mesh` is inside the image, and falls to 0 at the image border."""
        margin = np.array(size) / 2 - np.abs(mesh - get_centre(size))
        border_distance = np.minimum(margin[..., 0], margin[..., 1]) / (downscale * _BORDER_FADE_PX)
        return np.clip(expand_mesh(border_distance.astype(np.float32), self._size), 0, 1)


def pool_correlations(correlations: Float32Array) -> Float32Array:
    """Sum correlations over image pairs, normalized so that a repeated scene adds no significance."""
    if len(correlations) == 1:
        return np.asarray(correlations[0])
    total = correlations.sum(axis=0)
    return np.asarray(total * (correlations.std() / (total.std() + 1e-9)), np.float32)


def estimate_noise_level(correlations: Float32Array) -> float:
    """Return the standard deviation of the summed correlation, assuming independent blocks."""
    return math.sqrt(float(np.square(correlations).mean(axis=(1, 2)).sum()) + 1e-3)


@dataclass(frozen=True, slots=True, eq=False)
class BlockMatch:
    """An initial mapping, and the `motion` in the reference image that refines it."""

    initial_mapping: CameraMapping
    overlap: Overlap
    prior_std: Matrix
    """The prior standard deviation of each parameter of `motion`."""
    motion: Matrix = field(default_factory=lambda: np.eye(3))
    log_likelihood: float = 0.0
    """The log likelihood ratio against a chance match."""
    inlier_centres: Points = field(default_factory=lambda: np.empty((0, 2)))
    """The centres of the inlier blocks, in reference pixels."""
    covariance: Matrix = field(default_factory=lambda: np.eye(8))

    @property
    def mapping(self) -> CameraMapping:
        return self.initial_mapping.with_motion(self.motion)

    def get_parameters(self) -> Matrix:
        """Return `motion` as the parameters of `fitting.compute_motion_basis`."""
        reference_from_unit = self.overlap.reference_from_unit
        return to_parameters(np.linalg.inv(self.motion @ reference_from_unit) @ reference_from_unit)

    def refine_motion(
        self, grid: BlockGrid, sigma_px: float, correlations: Float32Array | None = None
    ) -> BlockMatch:
        """Return the match after one `fit_blocks`. `correlations` defaults to those of `grid`, pooled."""
        if correlations is None:
            correlations = pool_correlations(grid.compute_correlations(self.mapping))
        overlap, reference_from_unit = self.overlap, self.overlap.reference_from_unit
        jacobian = compute_motion_basis(overlap.to_unit(grid.centres)) * (overlap.radius / grid.step)
        delta, support, covariance = fit_blocks(
            correlations, jacobian, self.get_parameters(), self.prior_std, sigma_px
        )
        motion = reference_from_unit @ np.linalg.inv(reference_from_unit @ to_matrix(delta)) @ self.motion
        inlier_centres = grid.centres[support > MIN_INLIER_SUPPORT]
        return BlockMatch(
            self.initial_mapping,
            overlap,
            self.prior_std,
            motion / motion[2, 2],
            float(support.sum()),
            inlier_centres,
            covariance,
        )

    def compute_uncertainty_px(self) -> float:
        """Return the mean standard error over the overlap, which grows in regions without inlier blocks."""
        jacobian = compute_motion_basis(self.overlap.to_unit(self.overlap.points))
        variance = (jacobian @ self.covariance * jacobian).sum(axis=(1, 2))
        return float(np.sqrt(variance).mean()) * self.overlap.radius
