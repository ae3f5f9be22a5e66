"""Homography calibration from images of an arbitrary scene."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rtfuse.calibration.result import CalibrationResult
from rtfuse.frame import PreprocessedFrame
from rtfuse.registration.image_pair import ImagePair
from rtfuse.registration.mapping import measure_distance_px
from rtfuse.registration.matching import BlockGrid, BlockMatch, pool_correlations
from rtfuse.registration.orientation import BLOCK_SIZE_PX, Float32Array
from rtfuse.registration.scene import MEDIUM_BLOCK_COUNT, MIN_INLIER_BLOCKS, match_image_pairs


def calibrate_from_scene(
    pairs: Mapping[str, tuple[PreprocessedFrame, PreprocessedFrame]],
) -> CalibrationResult:
    """Fit one homography to `pairs`, which maps names to (camera frame, reference frame)."""
    image_pairs = [
        ImagePair.from_pixels(camera.picture, reference.picture) for camera, reference in pairs.values()
    ]
    match, _ = match_image_pairs(image_pairs)
    grid = BlockGrid(match.overlap, image_pairs, MEDIUM_BLOCK_COUNT)
    correlations = grid.compute_correlations(match.mapping)
    names = list(pairs)
    if len(image_pairs) == 1:
        names, correlations = (
            [f"{names[0]}, {half} half" for half in ("one", "other")],
            _split_checkerboard(correlations[0], grid),
        )
    errors_px = {}
    for index, name in enumerate(names):
        training_match = match.refine_motion(
            grid, 2, pool_correlations(np.delete(correlations, index, axis=0))
        )
        held_out_match = match.refine_motion(grid, 2, correlations[index])
        if len(held_out_match.inlier_centres) >= MIN_INLIER_BLOCKS:
            errors_px[name] = _measure_error_px(training_match, held_out_match)
    best_index = int(correlations.max(axis=(2, 3)).sum(axis=1).argmax()) % len(pairs)
    return CalibrationResult(
        "scene", match.mapping, errors_px, match.inlier_centres, list(pairs.values())[best_index]
    )


def _split_checkerboard(correlations: Float32Array, grid: BlockGrid) -> Float32Array:
    """Split one pair's block correlations into two sets in a chessboard pattern, for cross-validation."""
    is_black = (grid.centres // (3 * BLOCK_SIZE_PX * grid.step)).sum(axis=1) % 2 == 0
    return np.stack([correlations * mask[:, None, None] for mask in (is_black, ~is_black)])


def _measure_error_px(predicted: BlockMatch, observed: BlockMatch) -> float:
    return (
        measure_distance_px(predicted.mapping, observed.mapping, observed.inlier_centres)
        / observed.mapping.compute_magnification()
    )
