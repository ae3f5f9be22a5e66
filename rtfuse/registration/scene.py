"""Registration from scene content, without a calibration target or an initial estimate."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from rtfuse.errors import InputError, RegistrationError
from rtfuse.frame import Pixels, check_size, format_size, get_size_wh
from rtfuse.registration.image_pair import ImagePair
from rtfuse.registration.mapping import CameraMapping, Matrix, apply_homography, measure_distance_px
from rtfuse.registration.matching import BlockGrid, BlockMatch, Overlap
from rtfuse.registration.search import ROTATED_MOUNTINGS, UPRIGHT_MOUNTINGS, Mounting, generate_candidates

_MIN_SIDE = 32
_MAX_ASPECT = 8
MIN_INLIER_BLOCKS = 8

# Prior standard deviations of the `fitting.compute_motion_basis` parameters. Adjacent cameras differ by
# little more than a similarity.
_PRIOR_STD = np.array([10, 10, 1, 1, 0.02, 0.01, 0.015, 0.015])
_FINAL_PRIOR_STD = np.array([10, 10, 1, 1, 0.001, 0.001, 0.004, 0.004])
_SIGNIFICANT_PARAMETER = 0.015
_COARSE_BLOCK_COUNT, MEDIUM_BLOCK_COUNT, _FINE_BLOCK_COUNT = 100, 240, 560

_MAX_SEARCHED_PAIRS = 3
_INITIAL_CANDIDATE_COUNT, _COARSE_CANDIDATE_COUNT, _FINAL_CANDIDATE_COUNT = 16, 6, 2
_DUPLICATE_DISTANCE = 0.06  # in radii of the overlap
_MAX_UNCERTAINTY_UNITS = 2.5
_MIN_CONFIDENCE = 5.5  # unrelated pairs reach about 3, and seldom 4
_EARLY_EXIT_CONFIDENCE = 12.0  # an upright match above this skips the other mountings
_AMBIGUITY_RATIO = 0.75

_Item = TypeVar("_Item")


@dataclass(frozen=True, slots=True, eq=False)
class Registration:
    visible_from_thermal: Matrix
    """Maps (x, y, 1) in the thermal image to the visible image. Pixel centres count from 0."""
    confidence: float
    """The correlation peak's height above noise, in standard deviations: always at least 5.5."""
    uncertainty_px: float
    """The fit's standard error over the overlap, in thermal pixels. It does not include parallax."""


def register(thermal: Pixels, visible: Pixels) -> Registration:
    """Register two images of one scene, each grey or BGR of any bit depth, or raise `RegistrationError`."""
    match, confidence = match_image_pairs(
        [ImagePair.from_pixels(_validate_image(thermal, "thermal"), _validate_image(visible, "visible"))]
    )
    uncertainty_px = match.compute_uncertainty_px() / match.mapping.compute_magnification()
    return Registration(match.mapping.compute_homography(), confidence, uncertainty_px)


def _validate_image(pixels: Pixels, name: str) -> Pixels:
    if not isinstance(pixels, np.ndarray) or pixels.dtype.kind not in "uif":
        raise InputError(
            f"{name} must be a NumPy array of numbers, not {getattr(pixels, 'dtype', type(pixels).__name__)}"
        )
    if pixels.size == 0 or pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(f"{name} has shape {pixels.shape}; give a grey (h, w) or BGR (h, w, 3) image")
    check_size(get_size_wh(pixels), name)
    return pixels


def match_image_pairs(
    pairs: Sequence[ImagePair], stop: threading.Event | None = None
) -> tuple[BlockMatch, float]:
    """Return the alignment that fits all `pairs`, and its confidence. Setting `stop` cancels the search."""
    for size in (pairs[0].camera.size, pairs[0].reference.size):
        if min(size) < _MIN_SIDE or max(size) > _MAX_ASPECT * min(size):
            raise RegistrationError(
                f"a {format_size(size)} image is too small or narrow to register; it needs {_MIN_SIDE} "
                f"pixels a side, and sides within {_MAX_ASPECT} to 1"
            )

    def check_cancelled() -> None:
        if stop is not None and stop.is_set():
            raise RegistrationError("registration was stopped")

    scored_matches = _find_best_matches(pairs, UPRIGHT_MOUNTINGS, check_cancelled)
    if not scored_matches or scored_matches[0][0] < _EARLY_EXIT_CONFIDENCE:
        scored_matches = sorted(
            scored_matches + _find_best_matches(pairs, ROTATED_MOUNTINGS, check_cancelled),
            key=lambda candidate: -candidate[0],
        )
    return _select_best_match(scored_matches)


def _find_best_matches(
    pairs: Sequence[ImagePair], mountings: Sequence[Mounting], check_cancelled: Callable[[], None]
) -> list[tuple[float, BlockMatch]]:
    """Return the best matches with their confidence, best first.

    Each pass uses more blocks on fewer matches.
    """
    searched_pairs = sample_evenly(pairs, _MAX_SEARCHED_PAIRS)
    matches = _select_initial_matches(searched_pairs, mountings, check_cancelled)
    for pass_pairs, block_count, max_count in (
        (searched_pairs, _COARSE_BLOCK_COUNT, _COARSE_CANDIDATE_COUNT),
        (pairs, MEDIUM_BLOCK_COUNT, _FINAL_CANDIDATE_COUNT),
    ):
        refined = []
        for match in matches:
            check_cancelled()
            refined.append(match.refine_motion(BlockGrid(match.overlap, pass_pairs, block_count), sigma_px=2))
        matches = []
        for match in sorted(refined, key=lambda candidate: -candidate.log_likelihood):
            if (
                len(matches) < max_count
                and _is_plausible(match)
                and all(_are_distinct(other, match) for other in matches)
            ):
                matches.append(match)
    return sorted(
        (_refine_and_score(match, pairs, check_cancelled) for match in matches),
        key=lambda candidate: -candidate[0],
    )


def _select_initial_matches(
    pairs: Sequence[ImagePair], mountings: Sequence[Mounting], check_cancelled: Callable[[], None]
) -> list[BlockMatch]:
    scored_candidates = []
    for candidate in generate_candidates(pairs, mountings):
        check_cancelled()
        scored_candidates.append(candidate)
    reference_size, camera_size = pairs[0].reference.size, pairs[0].camera.size
    matches: list[BlockMatch] = []
    for score, reference_from_camera in sorted(scored_candidates, key=lambda candidate: -candidate[0]):
        if len(matches) == _INITIAL_CANDIDATE_COUNT or score <= 0:
            break
        mapping = CameraMapping.from_homography(reference_from_camera, reference_size, camera_size)
        if overlap := Overlap.from_mapping(mapping):
            match = BlockMatch(mapping, overlap, _PRIOR_STD)
            if all(_are_distinct(other, match) for other in matches):
                matches.append(match)
    return matches


def _refine_and_score(
    match: BlockMatch, pairs: Sequence[ImagePair], check_cancelled: Callable[[], None]
) -> tuple[float, BlockMatch]:
    """Refine `match` and return it with its confidence: the mean prominence at two scales.

    A chance match at one scale seldom persists at the other.
    """
    fine_block_count = min(_FINE_BLOCK_COUNT, match.overlap.max_block_count)
    prominences = []
    for block_count in (fine_block_count * MEDIUM_BLOCK_COUNT / _FINE_BLOCK_COUNT, fine_block_count):
        grid = BlockGrid(match.overlap, pairs, block_count)
        for sigma_px in (1.5, 1.0):
            check_cancelled()
            match = match.refine_motion(grid, sigma_px)
        prominences.append(grid.compute_prominence(match.mapping))
        if prominences[0] < _MIN_CONFIDENCE / 3:
            return sum(prominences) / 2, match
    # A small stretch or perspective term is more likely this scene's parallax than a property of the rig, so
    # its prior is tightened.
    prior_std = _FINAL_PRIOR_STD * (1 + (match.get_parameters() / _SIGNIFICANT_PARAMETER) ** 4)
    final_match = replace(match, prior_std=np.minimum(prior_std, _PRIOR_STD)).refine_motion(grid, 1.5)
    return sum(prominences) / 2, replace(final_match, covariance=match.covariance)


def _select_best_match(scored_matches: Sequence[tuple[float, BlockMatch]]) -> tuple[BlockMatch, float]:
    if (
        not scored_matches
        or scored_matches[0][0] < _MIN_CONFIDENCE
        or not _is_plausible(scored_matches[0][1])
    ):
        raise RegistrationError(
            "the images share too few edges to be registered; point both cameras at one well-lit scene with "
            "warm and cold objects, or use `rtfuse calibrate board` or `points`"
        )
    (confidence, best), *alternatives = scored_matches
    if any(
        other_confidence > _AMBIGUITY_RATIO * confidence and _are_distinct(best, match)
        for other_confidence, match in alternatives
    ):
        raise RegistrationError(
            "the images align in more than one way; avoid repeating or symmetric scenes, and things "
            "much nearer than the rest"
        )
    if (
        best.compute_uncertainty_px() > _MAX_UNCERTAINTY_UNITS * best.overlap.tolerance_unit_px
        or len(best.inlier_centres) < MIN_INLIER_BLOCKS
    ):
        raise RegistrationError(
            "the images match in one small part only; show edges all over, or give more frames"
        )
    return best, confidence


def _are_distinct(first: BlockMatch, second: BlockMatch) -> bool:
    return (
        measure_distance_px(first.mapping, second.mapping, first.overlap.points[::7])
        > _DUPLICATE_DISTANCE * first.overlap.radius
    )


def _is_plausible(match: BlockMatch) -> bool:
    """Return False for a diverged fit: one that moves a point by half of the overlap's radius or more."""
    displacements = np.linalg.norm(
        apply_homography(match.motion, match.overlap.points) - match.overlap.points, axis=-1
    )
    return bool(displacements.max() < 0.5 * match.overlap.radius)


def sample_evenly(items: Sequence[_Item], count: int) -> list[_Item]:
    """Return at most `count` evenly spaced items."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]
