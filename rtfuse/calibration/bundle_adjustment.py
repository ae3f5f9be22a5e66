"""Bundle adjustment of two lenses and their relative pose, from board views.

Unlike `cv2.stereoCalibrate`, it weights each camera by its own noise and down-weights views in which the
board moved. A Gaussian prior regularizes the lens parameters that the views leave unconstrained, so that the
result extrapolates beyond the region that the board covered.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from rtfuse.calibration.board import Board
from rtfuse.errors import RegistrationError
from rtfuse.formats.calibration import Lens, Stereo
from rtfuse.geometry import Points, Size, get_centre
from rtfuse.registration.mapping import LensProjection, Matrix, apply_homography

# Lens parameters: log(fx / longer side), log(fy / fx), centre offset in longer sides, k1, k2, p1, p2.
_LENS_PRIOR_STD = np.array([1, 0.02, 0.02, 0.02, 0.2, 0.1, 0.002, 0.002])
_RIG_PRIOR_STD = np.concatenate([_LENS_PRIOR_STD, _LENS_PRIOR_STD, np.full(6, 100)])
_REFERENCE_LENS, _CAMERA_LENS, _POSE = slice(0, 8), slice(8, 16), slice(16, 22)
_MIN_NOISE_PX = 0.03
_ERROR_CORRELATION_FACTOR = 2  # errors within a view are correlated, which lowers their weight
_DERIVATIVE_STEP = 1e-6


@dataclass(frozen=True, slots=True, eq=False)
class BundleAdjustment:
    board_m: Matrix
    reference_size: Size
    camera_size: Size
    mirrored: bool
    image_points: Matrix
    """Indexed [view, camera, point, x or y]. Camera 0 is the reference camera."""
    rig_parameters: Matrix
    """Both lenses, and the pose `camera_from_reference`."""
    poses: Matrix
    """The (view_count, 6) board poses, in the reference camera's coordinates."""

    @classmethod
    def from_observations(
        cls, board: Board, reference_size: Size, camera_size: Size, image_points: Matrix
    ) -> BundleAdjustment:
        image_points, mirrored = _match_point_order(board, image_points)
        board_m = np.pad(board.get_grid_points() * board.spacing_m, ((0, 0), (0, 1)))
        rig_parameters = np.zeros(len(_RIG_PRIOR_STD))
        spreads = np.linalg.norm(image_points - image_points.mean(axis=2, keepdims=True), axis=-1).mean(
            axis=(0, 2)
        )
        focal_px = cv2.initCameraMatrix2D(
            [board_m.astype(np.float32)] * len(image_points),
            list(image_points[:, 0].astype(np.float32)),
            reference_size,
        )[0, 0]
        rig_parameters[0] = np.log(np.clip(np.nan_to_num(focal_px / max(reference_size), nan=1), 0.4, 5))
        rig_parameters[8] = rig_parameters[0] + np.log(
            spreads[1] / spreads[0] * max(reference_size) / max(camera_size)
        )
        bundle = cls(
            board_m, reference_size, camera_size, mirrored, image_points, rig_parameters, np.empty((0, 6))
        )
        reference, camera = (LensProjection.from_lens(lens) for lens in bundle._build_lenses(rig_parameters))
        rig_parameters[_POSE][2] = np.median(
            np.unwrap([_measure_roll_rad(reference.to_rays(a), camera.to_rays(b)) for a, b in image_points])
        )
        return replace(
            bundle,
            poses=np.array([_solve_board_pose(board_m, reference, points) for points in image_points[:, 0]]),
        )

    def exclude_views(self, view_indices: Sequence[int]) -> BundleAdjustment:
        return replace(
            self,
            image_points=np.delete(self.image_points, view_indices, axis=0),
            poses=np.delete(self.poses, view_indices, axis=0),
        )

    def optimize_parameters(self, max_iterations: int) -> BundleAdjustment:
        """Run up to `max_iterations` of Levenberg-Marquardt, reweighting the residuals in each."""
        bundle, damping = self, 1e-4
        for _ in range(max_iterations):
            residuals = bundle._compute_residuals(bundle.rig_parameters, bundle.poses)
            weights = _compute_weights(residuals)
            cost = bundle._compute_cost(weights)
            hessian, gradient = bundle._build_normal_equations(residuals, weights)
            while damping < 1e6:
                step = np.linalg.solve(hessian + np.diag(damping * np.diag(hessian) + 1e-9), -gradient)
                rig_step, pose_steps = np.split(step, [len(bundle.rig_parameters)])
                candidate = replace(
                    bundle,
                    rig_parameters=bundle.rig_parameters + rig_step,
                    poses=bundle.poses + pose_steps.reshape(-1, 6),
                )
                if (cost_reduction := cost - candidate._compute_cost(weights)) > 0:
                    bundle, damping = candidate, damping / 10
                    break
                damping *= 10
            if not cost_reduction > 0.01:
                break
        return bundle

    def to_stereo(self) -> Stereo:
        reference_lens, lens = self._build_lenses(self.rig_parameters)
        pose = self.rig_parameters[_POSE].tolist()
        distance_m = float(np.median(self.poses[:, 5]))
        if not (np.isfinite(self.rig_parameters).all() and distance_m > 0):
            raise RegistrationError(
                "no pair of lenses explains these views; tilt and move the board more between them"
            )
        return Stereo(
            view_lens=reference_lens,
            lens=lens,
            rotation_rad=pose[:3],
            translation_m=pose[3:],
            distance_m=distance_m,
        )

    def transfer_points(self, reference_points: Points) -> Points:
        """Predict the camera's image points from the same board's `reference_points`."""
        reference, camera = (
            LensProjection.from_lens(lens) for lens in self._build_lenses(self.rig_parameters)
        )
        depths = _apply_poses(
            self.board_m, _solve_board_pose(self.board_m, reference, reference_points)[None]
        )[0, :, 2:]
        reference_xyz = (
            np.pad(reference.to_rays(reference_points), ((0, 0), (0, 1)), constant_values=1) * depths
        )
        camera_xyz = _apply_poses(reference_xyz, self.rig_parameters[None, _POSE])[0]
        return camera.to_pixels(camera_xyz[:, :2] / camera_xyz[:, 2:])

    def _build_lenses(self, rig_parameters: Matrix) -> tuple[Lens, Lens]:
        return _build_lens(rig_parameters[_REFERENCE_LENS], self.reference_size, False), _build_lens(
            rig_parameters[_CAMERA_LENS], self.camera_size, self.mirrored
        )

    def _compute_residuals(self, rig_parameters: Matrix, poses: Matrix) -> Matrix:
        reference_xyz = _apply_poses(self.board_m, poses)
        camera_xyz = _apply_poses(reference_xyz, rig_parameters[None, _POSE])
        projected = [
            LensProjection.from_lens(lens).to_pixels(points[..., :2] / points[..., 2:])
            for lens, points in zip(
                self._build_lenses(rig_parameters), (reference_xyz, camera_xyz), strict=True
            )
        ]
        return np.asarray(np.stack(projected, axis=1) - self.image_points)

    def _compute_cost(self, weights: Matrix) -> float:
        residuals = self._compute_residuals(self.rig_parameters, self.poses) * weights
        return float(np.square(residuals).sum() + np.square(self.rig_parameters / _RIG_PRIOR_STD).sum())

    def _build_normal_equations(self, residuals: Matrix, weights: Matrix) -> tuple[Matrix, Matrix]:
        view_count, parameter_count = len(self.poses), len(self.rig_parameters)
        perturbed = [
            self._compute_residuals(self.rig_parameters + step, self.poses)
            for step in _DERIVATIVE_STEP * np.eye(parameter_count)
        ]
        # Each view depends only on its own pose, so all poses can be perturbed at once.
        perturbed += [
            self._compute_residuals(self.rig_parameters, self.poses + step)
            for step in _DERIVATIVE_STEP * np.eye(6)
        ]
        jacobian = ((np.array(perturbed) - residuals) * weights / _DERIVATIVE_STEP).reshape(
            parameter_count + 6, view_count, -1
        )
        hessian, gradient = (
            np.zeros((parameter_count + 6 * view_count,) * 2),
            np.zeros(parameter_count + 6 * view_count),
        )
        hessian[:parameter_count, :parameter_count], gradient[:parameter_count] = (
            np.diag(_RIG_PRIOR_STD**-2),
            self.rig_parameters / _RIG_PRIOR_STD**2,
        )
        for view_index, weighted in enumerate((residuals * weights).reshape(view_count, -1)):
            indices = np.r_[
                :parameter_count, parameter_count + 6 * view_index : parameter_count + 6 * view_index + 6
            ]
            hessian[np.ix_(indices, indices)] += jacobian[:, view_index] @ jacobian[:, view_index].T
            gradient[indices] += jacobian[:, view_index] @ weighted
        return hessian, gradient


def _compute_weights(residuals: Matrix) -> Matrix:
    """Return the inverse of each camera's noise, reduced for views and points with large residuals."""
    point_rms = np.sqrt(np.square(residuals).mean(axis=3, keepdims=True))
    view_rms = np.median(point_rms, axis=2, keepdims=True)
    noise_px = np.maximum(np.median(view_rms, axis=0), _MIN_NOISE_PX)
    return np.asarray(1 / np.maximum(np.hypot(noise_px, view_rms), point_rms / 2) / _ERROR_CORRELATION_FACTOR)


def _build_lens(parameters: Matrix, size: Size, mirrored: bool) -> Lens:
    focal_px = max(size) * np.exp(np.clip([parameters[0], parameters[0] + parameters[1]], -10, 10))
    centre_px = get_centre(size) + parameters[2:4] * max(size)
    return Lens(
        focal_px=focal_px.tolist(),
        centre_px=centre_px.tolist(),
        distortion=(*parameters[4:].tolist(), 0),
        mirrored=mirrored,
    )


def _apply_poses(points: Matrix, poses: Matrix) -> Matrix:
    rotations = np.array([cv2.Rodrigues(pose[:3])[0].T for pose in poses])
    return np.asarray(points @ rotations + poses[:, None, 3:])


def _solve_board_pose(board_m: Matrix, projection: LensProjection, image_points: Points) -> Matrix:
    _, rotation, translation = cv2.solvePnP(board_m, projection.to_rays(image_points), np.eye(3), np.zeros(4))
    return np.concatenate([rotation, translation]).ravel()


def _to_unit_complex(points: Points) -> Matrix:
    """Return the centred points as a complex vector of unit norm."""
    centred = (points - points.mean(axis=-2, keepdims=True)) @ (1, 1j)
    return np.asarray(centred / np.linalg.norm(centred, axis=-1, keepdims=True))


def _measure_roll_rad(before: Points, after: Points) -> float:
    return float(np.angle(np.vdot(_to_unit_complex(before), _to_unit_complex(after))))


def _match_point_order(board: Board, image_points: Matrix) -> tuple[Matrix, bool]:
    """Reorder the camera's points to match the reference camera's, and return whether it is mirrored.

    A single view is ambiguous under the board's symmetries, but only one mounting also explains the board's
    motion between views.
    """
    orderings = image_points[:, 1][:, board.list_symmetric_orderings()]
    reference_vectors, candidates = _to_unit_complex(image_points[:, 0]), []
    for mirrored in (False, True):
        rotations = (
            _to_unit_complex(orderings)
            * (reference_vectors if mirrored else reference_vectors.conj())[:, None]
        ).sum(axis=-1)
        for rotation in rotations[0][np.abs(rotations[0]) > 0.9 * np.abs(rotations[0]).max()]:
            ordered = orderings[np.arange(len(image_points)), (rotations / rotation).real.argmax(axis=1)]
            matrix = cv2.findHomography(image_points[:, 0].reshape(-1, 2), ordered.reshape(-1, 2))[0]
            if matrix is not None:
                error_px = np.median(
                    np.linalg.norm(apply_homography(matrix, image_points[:, 0]) - ordered, axis=-1)
                )
                is_unusual_mounting = mirrored or abs(np.angle(rotation)) > np.pi / 4
                candidates.append((error_px * (1.2 if is_unusual_mounting else 1), ordered, mirrored))
    if not candidates:
        raise RegistrationError(
            "the views do not show one board; check that the images of each pair are simultaneous"
        )
    _, ordered, mirrored = min(candidates, key=lambda candidate: candidate[0])
    return np.stack([image_points[:, 0], ordered], axis=1), mirrored
