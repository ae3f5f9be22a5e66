"""The spatial relation between the output image and each camera, for one frame."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rtfuse.errors import InputError

Size: TypeAlias = tuple[int, int]
"""Width and height in pixels."""
Points: TypeAlias = NDArray[Any]
"""Floats of shape (..., 2), as x and y. The centre of the top-left pixel is (0, 0)."""
Box: TypeAlias = tuple[int, int, int, int]
"""(left, top, right, bottom): the pixels of `image[top:bottom, left:right]`."""

_MIN_SIDE_POINT_COUNT = 17  # lens distortion bends a box's sides, so its corners are not enough
_MAX_SIDE_POINT_COUNT = 4096
_ROUNDING_TOLERANCE_PX = 1e-3


class Intrinsics(NamedTuple):
    """A camera's pinhole model, in OpenCV's convention."""

    camera_matrix: NDArray[np.float64]
    """3×3, for the camera's 8-bit image. fx is negative if that image is mirrored."""
    distortion: tuple[float, ...]
    """k1, k2, p1, p2, k3."""


class CameraWarp(Protocol):
    """One camera's fixed mapping to the output image."""

    @property
    def camera_size(self) -> Size: ...

    def to_camera(self, output_points: Points) -> Points: ...

    def to_output(self, camera_points: Points) -> Points: ...

    def compute_rotation(self) -> tuple[float, bool]:
        """Return the clockwise rotation in radians, and whether a horizontal flip precedes it."""

    def compute_coverage(self) -> NDArray[np.bool_]:
        """Return a mask of the output pixels that the camera sees."""

    def warp_array(self, pixels: NDArray[Any], nearest: bool = False) -> NDArray[Any]:
        """Resample an array that spans the camera's image, replicating its border."""

    def warp_image(self, image: NDArray[np.uint8], fill_level: int, /) -> NDArray[np.uint8]:
        """Resample an 8-bit image, fading to `fill_level` outside the camera's coverage."""

    def warp_aolp(self, aolp_rad: NDArray[Any]) -> NDArray[Any]:
        """Resample AoLP, rotating and mirroring the angles with the image."""


@dataclass(frozen=True, slots=True, eq=False)
class Geometry:
    """Maps points and boxes between the output image and each live camera's 8-bit image. Immutable."""

    reference: str
    """The role of the camera whose image plane the output uses."""
    size_wh: Size
    warps: Mapping[str, CameraWarp]
    """By role, for each live camera."""
    intrinsics: Mapping[str, Intrinsics] = field(default_factory=dict)
    """By role, for the cameras that have a board calibration."""
    blend_weights: NDArray[np.float32] | None = None
    """A mesh of the fused image's weight against the base image. None if it is 1 everywhere."""

    def __post_init__(self) -> None:
        for name in ("warps", "intrinsics"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))
        for array in (self.blend_weights, *(lens.camera_matrix for lens in self.intrinsics.values())):
            if array is not None:
                array.flags.writeable = False

    def __reduce__(self) -> tuple[type[Geometry], tuple[object, ...]]:
        """Support pickling, which a `MappingProxyType` does not."""
        return Geometry, (
            self.reference,
            self.size_wh,
            dict(self.warps),
            dict(self.intrinsics),
            self.blend_weights,
        )

    def to_camera(self, role: str, points: ArrayLike) -> Points:
        """Map (..., 2) output `points` into the `role` camera; NaN for points that it does not see."""
        warp = self._get_warp(role)
        return _mask_outside(warp.to_camera(_validate_points(points)), warp.camera_size)

    def to_output(self, role: str, points: ArrayLike) -> Points:
        """Map (..., 2) `points` of the `role` camera into the output; NaN for points outside it."""
        return _mask_outside(self._get_warp(role).to_output(_validate_points(points)), self.size_wh)

    def box_to_camera(self, role: str, box: ArrayLike) -> Box | None:
        """Return the `role` camera's pixels that bound an output `box`, or None if it sees none of it."""
        warp = self._get_warp(role)
        return _map_box(box, warp.to_camera, warp.to_output, warp.camera_size)

    def box_to_output(self, role: str, box: ArrayLike) -> Box | None:
        """Return the output pixels that bound a `box` of the `role` camera, or None if it lies outside."""
        warp = self._get_warp(role)
        return _map_box(box, warp.to_output, warp.to_camera, self.size_wh)

    def compute_coverage(self, role: str) -> NDArray[np.bool_]:
        """Return a (height, width) mask of the output pixels that the `role` camera sees."""
        return self._get_warp(role).compute_coverage()

    def _get_warp(self, role: str) -> CameraWarp:
        if role not in self.warps:
            raise InputError(f"this frame has no live {role!r} camera; choose from {', '.join(self.warps)}")
        return self.warps[role]


def get_centre(size: Size) -> Points:
    return np.asarray((np.array(size) - 1) / 2)


def is_inside(points: Points, size: Size) -> NDArray[np.bool_]:
    return np.asarray((np.abs(points - get_centre(size)) <= np.array(size) / 2).all(axis=-1))


def _validate_points(points: ArrayLike) -> Points:
    array = np.asarray(points, np.float64)
    if array.shape[-1:] != (2,):
        raise InputError(f"points has shape {array.shape}; give (x, y), or an array of shape (..., 2)")
    return array


def _mask_outside(points: Points, size: Size) -> Points:
    return np.where(is_inside(points, size)[..., None], points, np.nan)


def _map_box(
    box: ArrayLike,
    map_points: Callable[[Points], Points],
    unmap_points: Callable[[Points], Points],
    size: Size,
) -> Box | None:
    """Return the whole pixels that bound the intersection of the mapped `box` with an image of `size`."""
    edges = np.asarray(box, np.float64)
    if edges.shape != (4,) or not np.isfinite(edges).all() or not (edges[:2] < edges[2:]).all():
        raise InputError(
            f"box is {box!r}; give (left, top, right, bottom) with left < right and top < bottom"
        )
    box_corners, image_corners = edges.reshape(2, 2) - 0.5, np.array([(0, 0), size]) - 0.5
    # The intersection's outline consists of the parts of each outline that lie inside the other.
    points = map_points(_sample_outline(box_corners))
    if not (is_in_image := _is_between(points, image_corners)).all():
        image_outline = _sample_outline(image_corners)
        is_in_box = _is_between(unmap_points(image_outline), box_corners)
        points = np.concatenate([points[is_in_image], image_outline[is_in_box]])
    if not len(points):
        return None
    left, top = map(math.floor, points.min(axis=0) + 0.5 + 2 * _ROUNDING_TOLERANCE_PX)
    right, bottom = map(math.ceil, points.max(axis=0) + 0.5 - 2 * _ROUNDING_TOLERANCE_PX)
    return (left, top, right, bottom) if left < right and top < bottom else None


def _sample_outline(corners: Points) -> Points:
    """Return points at most a pixel apart along the rectangle between two opposite `corners`."""
    count = int(np.clip(np.ptp(corners, axis=0).max() + 2, _MIN_SIDE_POINT_COUNT, _MAX_SIDE_POINT_COUNT))
    (left, top), (right, bottom) = corners
    vertices = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    return np.linspace(vertices, np.roll(vertices, 1, axis=0), count).reshape(-1, 2)


def _is_between(points: Points, corners: Points) -> NDArray[np.bool_]:
    lower, upper = corners[0] - _ROUNDING_TOLERANCE_PX, corners[1] + _ROUNDING_TOLERANCE_PX
    return np.asarray(((lower <= points) & (points <= upper)).all(axis=-1))
