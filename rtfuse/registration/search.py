"""Exhaustive coarse search over scale, roll and mounting, which gives the initial candidates.

The image with the narrower field of view becomes a template of about 60×50 pixels, and is correlated with the
other image at every shift by FFT. Either camera may be the narrower one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import cv2
import numpy as np

from rtfuse.geometry import Size, get_centre
from rtfuse.imaging.warp import make_mesh_nodes
from rtfuse.registration.image_pair import ImagePair, ImagePyramid
from rtfuse.registration.mapping import Matrix, apply_homography, make_similarity_matrix
from rtfuse.registration.orientation import Float32Array, compute_edge_field

Mounting = tuple[int, bool]
"""The number of 90° rotations, and whether the image is mirrored."""

UPRIGHT_MOUNTINGS: tuple[Mounting, ...] = ((0, False),)
ROTATED_MOUNTINGS: tuple[Mounting, ...] = (
    (1, False),
    (2, False),
    (3, False),
    *((quarter_turns, True) for quarter_turns in range(4)),
)

_TEMPLATE_PIXEL_COUNT = 3000
_ROLLS_DEG = (-15, -10, -5, 0, 5, 10, 15)
_FIELD_OF_VIEW_RATIOS = 1.08 ** (np.arange(16) + 0.5)  # up to 3.3
_RATIOS_PER_TRANSFORM = 4


def generate_candidates(
    pairs: Sequence[ImagePair], mountings: Sequence[Mounting]
) -> Iterator[tuple[float, Matrix]]:
    """Yield (score, `reference_from_camera`) with the best shift for each scale, roll and mounting."""
    cameras, references = [pair.camera for pair in pairs], [pair.reference for pair in pairs]
    yield from _match_templates(cameras, references, mountings)
    for score, camera_from_reference in _match_templates(references, cameras, mountings):
        yield score, np.linalg.inv(camera_from_reference)


def _match_templates(
    narrow: Sequence[ImagePyramid], wide: Sequence[ImagePyramid], mountings: Sequence[Mounting]
) -> Iterator[tuple[float, Matrix]]:
    field, field_from_narrow = _compute_edge_fields(narrow, _TEMPLATE_PIXEL_COUNT)
    field_size = field.shape[2], field.shape[1]
    side = math.ceil(1.15 * max(field_size))
    rotations = [
        _make_template_rotation(field_size, side, mounting, roll)
        for mounting in mountings
        for roll in _ROLLS_DEG
    ]
    templates = np.stack([_rotate_field(field, rotation, side) for rotation in rotations])
    templates /= np.sqrt(np.square(templates).sum(axis=(1, 2, 3), keepdims=True)) + 1e-6
    for ratios in _FIELD_OF_VIEW_RATIOS.reshape(-1, _RATIOS_PER_TRANSFORM):
        wide_fields = [_compute_edge_fields(wide, _TEMPLATE_PIXEL_COUNT * ratio**2) for ratio in ratios]
        shape = [
            cv2.getOptimalDFTSize(max(length + side // 2, side)) for length in wide_fields[-1][0].shape[1:]
        ]
        targets = [_CorrelationTarget(wide_field, shape, side) for wide_field, _ in wide_fields]
        for template, rotation in zip(templates, rotations, strict=True):
            spectra = _compute_spectra(template, shape, 0)
            for target, (_, field_from_wide) in zip(targets, wide_fields, strict=True):
                score, field_from_template = target.find_peak(spectra)
                yield (
                    score,
                    np.linalg.inv(field_from_wide) @ field_from_template @ rotation @ field_from_narrow,
                )


class _CorrelationTarget:
    """The spectra and normalization of the wider image's edge field at one scale."""

    def __init__(self, field: Float32Array, shape: Sequence[int], template_side: int) -> None:
        self._margin = template_side // 2
        self._spectra = _compute_spectra(field, shape, self._margin)
        window = (round(math.sqrt(_TEMPLATE_PIXEL_COUNT)),) * 2
        energy = cv2.blur(np.square(field).sum(axis=0), window)
        self._normalization = 1 / np.sqrt(energy + 0.25 * energy.mean() + 1e-6) / math.prod(shape)

    def find_peak(self, template_spectra: Sequence[Float32Array]) -> tuple[float, Matrix]:
        pairs = zip(self._spectra, template_spectra, strict=True)
        total = reduce(
            cv2.add,
            (
                cv2.mulSpectrums(target_spectrum, template_spectrum, 0, conjB=True)
                for target_spectrum, template_spectrum in pairs
            ),
        )
        height, width = self._normalization.shape
        surface = cv2.idft(total, flags=cv2.DFT_REAL_OUTPUT, nonzeroRows=height)[:height, :width]
        _, score, _, (x, y) = cv2.minMaxLoc(surface * self._normalization)
        return score, np.array([[1, 0, x - self._margin], [0, 1, y - self._margin], [0, 0, 1.0]])


def _compute_spectra(field: Float32Array, shape: Sequence[int], margin: int) -> list[Float32Array]:
    padded = np.zeros((len(field), *shape), np.float32)
    padded[:, margin : margin + field.shape[1], margin : margin + field.shape[2]] = field
    return [np.asarray(cv2.dft(plane, nonzeroRows=margin + field.shape[1])) for plane in padded]


def _compute_edge_fields(pyramids: Sequence[ImagePyramid], pixel_count: float) -> tuple[Float32Array, Matrix]:
    """Return the stacked edge fields at about `pixel_count` pixels, and the matrix `field_from_image`."""
    width, height = pyramids[0].size
    downscale = math.sqrt(width * height / pixel_count)
    doubled_size = 2 * math.floor(width / downscale), 2 * math.floor(height / downscale)
    mesh = (make_mesh_nodes(doubled_size) + 0.5) * downscale / 2 - 0.5
    fields = [
        compute_edge_field(pyramid.sample(mesh, doubled_size, downscale / 2), downscale=2)
        for pyramid in pyramids
    ]
    return np.concatenate(fields), make_similarity_matrix(np.array([-0.5, -0.5]), (0, 0), 0, 1 / downscale)


def _make_template_rotation(size: Size, side: int, mounting: Mounting, roll_deg: float) -> Matrix:
    """Return the matrix that rotates an image of `size` into the centre of a `side`×`side` template."""
    quarter_turns, mirrored = mounting
    flip = np.array([[-1, 0, size[0] - 1], [0, 1, 0], [0, 0, 1]]) if mirrored else np.eye(3)
    shift = get_centre((side, side)) - get_centre(size)
    return (
        make_similarity_matrix(get_centre(size), shift, math.radians(90 * quarter_turns + roll_deg), 1) @ flip
    )


def _rotate_field(field: Float32Array, rotation: Matrix, side: int) -> Float32Array:
    """Warp an edge field by `rotation`, and rotate the doubled angles that it stores."""
    planes = np.stack([cv2.warpAffine(plane, rotation[:2], (side, side)) for plane in field])
    x_axis = apply_homography(rotation, np.array([1.0, 0])) - rotation[:2, 2]
    angles = planes[0::2] + 1j * planes[1::2] * np.sign(np.linalg.det(rotation))
    angles *= complex(*x_axis) ** 2
    planes[0::2], planes[1::2] = angles.real, angles.imag
    return np.asarray(planes, np.float32)
