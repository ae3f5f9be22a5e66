"""The result of calibrating one camera, and its text and image report."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from rtfuse.formats.calibration import CalibratedCamera, Lens, Quality, Stereo
from rtfuse.frame import Image8, PreprocessedFrame, Role, get_size_wh
from rtfuse.geometry import Points, is_inside
from rtfuse.imaging.colour import to_bgr, to_grey
from rtfuse.imaging.overlay import draw_banner
from rtfuse.registration.mapping import CameraMapping, make_point_grid, make_resize_matrix
from rtfuse.registration.warper import Warper

_OUTLIER_FACTOR, _MIN_OUTLIER_PX = 2.0, 1.0
_LOW_COVERAGE = 0.4
_PANEL_WIDTH_PX = 960
_EDGE_BGR = (0, 255, 255)


@dataclass(frozen=True, slots=True, eq=False)
class CalibrationResult:
    method: Literal["scene", "board", "points"]
    mapping: CameraMapping | Stereo
    errors_px: Mapping[str, float]
    """The held-out error of each view or point, in the camera's pixels."""
    measured_points: Points
    """The positions of the measurements, in reference pixels."""
    example: tuple[PreprocessedFrame, PreprocessedFrame]
    """Simultaneous frames of the camera and the reference camera."""
    example_distance_m: float | None = None

    def to_calibrated_camera(self) -> CalibratedCamera:
        """Return the camera's entry for the calibration file."""
        errors = self.errors_px.values()
        quality = Quality(
            method=self.method,
            samples=len(errors),
            median_error_px=round(statistics.median(errors), 3) if errors else None,
            worst_error_px=round(max(errors), 3) if errors else None,
            coverage=round(self._compute_coverage(), 2),
            misfits=tuple(find_outliers(self.errors_px)),
        )
        return self._build_camera_entry().model_copy(update={"quality": quality})

    def _build_camera_entry(self) -> CalibratedCamera:
        camera = identify_camera(self.example[0])
        if isinstance(self.mapping, Stereo):
            return camera.model_copy(update={"stereo": self.mapping})
        return CalibratedCamera(
            **{**dict(camera), "view_from_camera": self.mapping.compute_homography().tolist()}
        )

    def _build_mapping(self) -> CameraMapping:
        mapping = CameraMapping.from_calibration(
            self._build_camera_entry(), get_size_wh(self.example[1].picture)
        )
        return mapping.with_distance(self.example_distance_m) if self.example_distance_m else mapping

    def _compute_coverage(self) -> float:
        mapping = self._build_mapping()
        probes = make_point_grid(mapping.reference_size, 64)
        overlap_fraction = np.count_nonzero(is_inside(mapping.to_camera(probes), mapping.camera_size)) / len(
            probes
        )
        hull_area = cv2.contourArea(cv2.convexHull(self.measured_points.astype(np.float32)))
        return min(1.0, hull_area / max(overlap_fraction * float(np.prod(mapping.reference_size)), 1))

    def format_report(self, role: Role, reference_role: Role) -> list[str]:
        mapping, quality = self._build_mapping(), self.to_calibrated_camera().quality
        assert quality is not None
        rotation_rad, mirrored = mapping.compute_rotation()
        lines = [
            f"{role} to {reference_role}: scaled by {mapping.compute_magnification():.3f}, "
            f"{'mirrored and ' if mirrored else ''}rotated {np.degrees(rotation_rad):.1f}° clockwise"
        ]
        if isinstance(self.mapping, Stereo):
            lines += [
                f"  {reference_role} lens: {_format_lens(self.mapping.view_lens)}",
                f"  {role} lens: {_format_lens(self.mapping.lens)}",
                f"  the cameras are {np.linalg.norm(self.mapping.translation_m) * 1e3:.0f} mm apart, and the "
                f"board was {self.mapping.distance_m:.2f} m away",
            ]
        sample_noun = "points" if self.method == "points" else "views"
        if self.errors_px:
            lines.append(
                f"  error on {quality.samples} {sample_noun}, each left out of the fit: median "
                f"{quality.median_error_px:.2f}, worst {quality.worst_error_px:.2f} {role} px"
            )
        else:
            lines.append("  error on unseen views: too little detail to measure it; give more frames")
        coverage_warning = (
            "; that is little, so expect larger errors elsewhere" if quality.coverage < _LOW_COVERAGE else ""
        )
        lines.append(f"  coverage: {quality.coverage:.0%} of the overlap{coverage_warning}")
        if quality.misfits:
            outlier_list = ", ".join(f"{name} ({self.errors_px[name]:.1f} px)" for name in quality.misfits)
            lines.append(f"  {sample_noun} that do not fit: {outlier_list}")
        return lines

    def render_overlays(self, role: Role) -> Image8:
        """Draw the camera's edges on the reference image twice: scaled only, and as calibrated."""
        after = self._build_mapping()
        scaled = make_resize_matrix(after.reference_size, after.camera_size)
        before = CameraMapping.from_homography(scaled, after.reference_size, after.camera_size)
        panels = [self._render_overlay(mapping) for mapping in (before, after)]
        for panel, label in zip(panels, ("before", "after"), strict=True):
            draw_banner(panel, f"{role} edges {label}")
        return np.hstack(panels)

    def _render_overlay(self, mapping: CameraMapping) -> Image8:
        camera, reference = (frame.picture for frame in self.example)
        size = _PANEL_WIDTH_PX, max(1, round(_PANEL_WIDTH_PX * reference.shape[0] / reference.shape[1]))
        warper = Warper(mapping.resize(size, mapping.camera_size))
        blur_px = max(1.5, warper.mapping.compute_magnification() / 2)
        warped = cv2.GaussianBlur(warper.warp_array(to_grey(camera)).astype(np.float32), (0, 0), blur_px)
        is_covered = warper.warp_image(np.full(camera.shape[:2], 255, np.uint8), 0) == 255
        gx, gy = (
            np.round(8 * cv2.Sobel(warped, cv2.CV_32F, *derivative_order) * is_covered).astype(np.int16)
            for derivative_order in ((1, 0), (0, 1))
        )
        edge_threshold = max(
            float(np.percentile(np.hypot(gx, gy)[is_covered], 92)) if is_covered.any() else 0, 8
        )
        panel = to_bgr(cv2.resize(reference, size, interpolation=cv2.INTER_AREA))
        panel[cv2.Canny(gx, gy, edge_threshold / 2, edge_threshold, L2gradient=True) > 0] = _EDGE_BGR
        return panel


def identify_camera(frame: PreprocessedFrame) -> CalibratedCamera:
    return CalibratedCamera(size=get_size_wh(frame.picture), camera_id=frame.raw.stream.camera_id)


def find_outliers(errors_px: Mapping[str, float]) -> list[str]:
    """Return the names whose error exceeds twice the median and 1 px, worst first."""
    limit = max(_OUTLIER_FACTOR * statistics.median(errors_px.values() or [0]), _MIN_OUTLIER_PX)
    return sorted(
        (name for name, error in errors_px.items() if error > limit), key=lambda name: -errors_px[name]
    )


def _format_lens(lens: Lens) -> str:
    return (
        f"focal length {lens.focal_px[0]:.0f} px, k1 {lens.distortion[0]:+.3f}, k2 {lens.distortion[1]:+.3f}"
    )
