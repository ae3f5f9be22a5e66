"""Mapping points between the reference camera and another camera. Pixel centres count from 0."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from rtfuse.formats.calibration import CalibratedCamera, Lens
from rtfuse.geometry import Intrinsics, Points, Size, get_centre

Matrix: TypeAlias = NDArray[Any]

_OUT_OF_RANGE_PX = 1e5
_UNDISTORT_ITERATIONS = 12


def apply_homography(matrix: Matrix, points: Points) -> Points:
    """Transform `points` by `matrix`. Points beyond its horizon map to far outside any image."""
    projected = np.asarray(points, np.float64) @ matrix[:, :2].T + matrix[:, 2]
    depth = projected[..., 2:]
    return np.where(depth > 1e-9, projected[..., :2] / np.maximum(depth, 1e-9), -_OUT_OF_RANGE_PX)


def make_point_grid(size: Size, count: int = 12) -> Points:
    """Return `count`² points spread evenly over an image of `size`."""
    x, y = ((np.arange(count) + 0.5) * side / count - 0.5 for side in size)
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)


def make_resize_matrix(to_size: Size, from_size: Size) -> Matrix:
    """Return the homography of resizing an image from `from_size` to `to_size`."""
    x, y = to_size[0] / from_size[0], to_size[1] / from_size[1]
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def make_similarity_matrix(
    centre: Points, shift: Points | tuple[float, float], roll_rad: float, scale: float
) -> Matrix:
    """Return the homography that rotates clockwise and scales about `centre`, then translates by `shift`."""
    cos, sin = scale * math.cos(roll_rad), scale * math.sin(roll_rad)
    matrix = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    matrix[:2, 2] = centre + shift - matrix[:2, :2] @ centre
    return matrix


@dataclass(frozen=True, slots=True, eq=False)
class LensProjection:
    """Converts between a camera's pixels and its rays (x/z, y/z). The default is the identity."""

    pixels_from_rays: Matrix = field(default_factory=lambda: np.eye(3))
    distortion: tuple[float, ...] = (0, 0, 0, 0, 0)

    @classmethod
    def from_lens(cls, lens: Lens) -> LensProjection:
        (fx, fy), (cx, cy) = lens.focal_px, lens.centre_px
        return cls(np.array([[-fx if lens.mirrored else fx, 0, cx], [0, fy, cy], [0, 0, 1]]), lens.distortion)

    def to_intrinsics(self) -> Intrinsics:
        return Intrinsics(self.pixels_from_rays.astype(np.float64), self.distortion)

    def to_pixels(self, rays: Points) -> Points:
        if any(self.distortion):
            gain, shift = self._compute_distortion(rays)
            rays = rays * gain + shift
        return apply_homography(self.pixels_from_rays, rays)

    def to_rays(self, pixels: Points) -> Points:
        rays = distorted = apply_homography(np.linalg.inv(self.pixels_from_rays), pixels)
        for _ in range(_UNDISTORT_ITERATIONS if any(self.distortion) else 0):
            gain, shift = self._compute_distortion(rays)
            rays = (distorted - shift) / gain
        return rays

    def _compute_distortion(self, rays: Points) -> tuple[Points, Points]:
        k1, k2, p1, p2, k3 = self.distortion
        x, y = rays[..., 0], rays[..., 1]
        r2 = x * x + y * y
        # Far from the optical axis the polynomial is not monotonic, and would duplicate the image.
        max_r2 = self._compute_max_r2()
        clamped_r2 = np.minimum(r2, max_r2)
        gain = 1 + clamped_r2 * (k1 + clamped_r2 * (k2 + clamped_r2 * k3))
        shift = np.stack([2 * p1 * x * y + p2 * (r2 + 2 * x * x), p1 * (r2 + 2 * y * y) + 2 * p2 * x * y], -1)
        return gain[..., None], shift * (max_r2 / np.maximum(r2, max_r2))[..., None]

    def _compute_max_r2(self) -> float:
        """Return the squared radius up to which the slope of the radial polynomial is plausible."""
        k1, k2, _, _, k3 = self.distortion
        r2 = np.linspace(0.01, 4, 400)
        slope = 1 + r2 * (3 * k1 + r2 * (5 * k2 + r2 * 7 * k3))
        is_implausible = (slope < 0.3) | (slope > 1.7)
        return float(r2[is_implausible.argmax() if is_implausible.any() else -1])

    def resize(self, to_size: Size, from_size: Size) -> LensProjection:
        return replace(self, pixels_from_rays=make_resize_matrix(to_size, from_size) @ self.pixels_from_rays)


@dataclass(frozen=True, slots=True, eq=False)
class CameraMapping:
    """Maps points between the reference camera and one other, for a plane at one distance."""

    reference_size: Size
    camera_size: Size
    infinite_homography: Matrix
    """From the reference camera's rays to this camera's: a rotation, or without lenses the homography."""
    reference_lens: LensProjection = field(default_factory=LensProjection)
    camera_lens: LensProjection = field(default_factory=LensProjection)
    translation_m: tuple[float, float, float] = (0, 0, 0)
    inverse_distance_per_m: float = 0.0
    """The reciprocal of the plane's distance; parallax is linear in it."""

    @classmethod
    def from_homography(
        cls, reference_from_camera: Matrix, reference_size: Size, camera_size: Size
    ) -> CameraMapping:
        sign = np.copysign(1, reference_from_camera[2] @ (*get_centre(camera_size), 1))
        return cls(reference_size, camera_size, np.linalg.inv(reference_from_camera * sign))

    @classmethod
    def from_calibration(cls, camera: CalibratedCamera, reference_size: Size) -> CameraMapping:
        if (stereo := camera.stereo) is None:
            return cls.from_homography(np.array(camera.view_from_camera), reference_size, camera.size)
        rotation = cv2.Rodrigues(np.array(stereo.rotation_rad))[0]
        lenses = LensProjection.from_lens(stereo.view_lens), LensProjection.from_lens(stereo.lens)
        return cls(
            reference_size, camera.size, rotation, *lenses, stereo.translation_m, 1 / stereo.distance_m
        )

    @property
    def has_parallax(self) -> bool:
        return any(self.translation_m)

    def resize(self, reference_size: Size, camera_size: Size) -> CameraMapping:
        """Return the mapping of the same cameras at other image sizes."""
        reference_lens = self.reference_lens.resize(reference_size, self.reference_size)
        camera_lens = self.camera_lens.resize(camera_size, self.camera_size)
        return replace(
            self,
            reference_size=reference_size,
            camera_size=camera_size,
            reference_lens=reference_lens,
            camera_lens=camera_lens,
        )

    def with_distance(self, distance_m: float) -> CameraMapping:
        return replace(self, inverse_distance_per_m=1 / distance_m)

    def with_motion(self, motion: Matrix) -> CameraMapping:
        """Return the mapping with the camera's image moved by `motion`, a homography of reference pixels."""
        return replace(
            self,
            reference_lens=replace(
                self.reference_lens, pixels_from_rays=motion @ self.reference_lens.pixels_from_rays
            ),
        )

    def to_camera(self, reference_points: Points) -> Points:
        return self.camera_lens.to_pixels(
            apply_homography(self._compute_plane_homography(), self.reference_lens.to_rays(reference_points))
        )

    def compute_mesh(self, nodes: Points) -> NDArray[np.float32]:
        """Return `to_camera(nodes)` as finite float32 values, which the fast-math kernels require."""
        return _clamp_mesh(self.to_camera(nodes))

    def compute_inverse_mesh(self, nodes: Points) -> NDArray[np.float32]:
        """Return `to_reference(nodes)` as finite float32 values."""
        return _clamp_mesh(self.to_reference(nodes))

    def to_reference(self, camera_points: Points) -> Points:
        return self.reference_lens.to_pixels(
            apply_homography(
                np.linalg.inv(self._compute_plane_homography()), self.camera_lens.to_rays(camera_points)
            )
        )

    def compute_homography(self) -> Matrix:
        """Return the homography from camera to reference pixels, ignoring lens distortion."""
        camera_from_rays = self.camera_lens.pixels_from_rays @ self._compute_plane_homography()
        matrix = self.reference_lens.pixels_from_rays @ np.linalg.inv(camera_from_rays)
        return np.asarray(matrix / matrix[2, 2])

    def _compute_plane_homography(self) -> Matrix:
        return np.asarray(
            self.infinite_homography + np.outer(self.translation_m, (0, 0, self.inverse_distance_per_m))
        )

    def compute_jacobian(self) -> Matrix:
        """Return the 2×2 derivative of `to_reference` at the camera's centre."""
        origin, x_step, y_step = self.to_reference(
            get_centre(self.camera_size) + np.array([[0, 0], [1, 0], [0, 1]])
        )
        return np.stack([x_step - origin, y_step - origin], axis=1)

    def compute_magnification(self) -> float:
        """Return the scale in reference pixels per camera pixel."""
        return math.sqrt(abs(np.linalg.det(self.compute_jacobian())))

    def compute_rotation(self) -> tuple[float, bool]:
        """Return the clockwise rotation in radians, and whether a horizontal flip precedes it."""
        jacobian = self.compute_jacobian()
        mirrored = bool(np.linalg.det(jacobian) < 0)
        (a, b), (c, d) = jacobian * (-1 if mirrored else 1, 1)
        return math.atan2(c - b, a + d), mirrored


def _clamp_mesh(points: Points) -> NDArray[np.float32]:
    return np.fmin(np.fmax(points, -_OUT_OF_RANGE_PX), _OUT_OF_RANGE_PX).astype(np.float32)


def measure_distance_px(
    first: CameraMapping, second: CameraMapping, reference_points: Points | None = None
) -> float:
    """Return the mean difference of two mappings at `reference_points`, by default a regular grid."""
    points = make_point_grid(first.reference_size, 5) if reference_points is None else reference_points
    return float(np.linalg.norm(second.to_reference(first.to_camera(points)) - points, axis=-1).mean())
