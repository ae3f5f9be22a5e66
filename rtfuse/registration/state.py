"""One camera's current mapping: its calibration, the adjustments estimated since, and the manual offset."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from rtfuse.config.registration import Distance, ManualOffset
from rtfuse.geometry import Size, get_centre
from rtfuse.registration.mapping import CameraMapping, Matrix, make_similarity_matrix
from rtfuse.registration.warper import Warper

TRANSITION_NS = 1_000_000_000


@dataclass(frozen=True, slots=True, eq=False)
class Adjustment:
    """The corrections to a calibration that were estimated from the scene."""

    inverse_distance_per_m: float
    correction: Matrix = field(default_factory=lambda: np.eye(3))
    """A homography of output pixels that compensates for movement of the camera on its mount."""

    def interpolate(self, target: Adjustment, fraction: float) -> Adjustment:
        return Adjustment(
            self.inverse_distance_per_m
            + (target.inverse_distance_per_m - self.inverse_distance_per_m) * fraction,
            self.correction + (target.correction - self.correction) * fraction,
        )

    def apply(self, calibrated: CameraMapping) -> CameraMapping:
        mapping = replace(calibrated, inverse_distance_per_m=self.inverse_distance_per_m)
        return mapping.with_motion(self.correction)


def make_offset_matrix(offset: ManualOffset, output_size: Size) -> Matrix:
    return make_similarity_matrix(
        get_centre(output_size), (offset.x_px, offset.y_px), math.radians(offset.roll_deg), offset.scale
    )


class RegistrationState:
    """Any thread may set `target`; `update_warper` eases to it over `TRANSITION_NS`."""

    def __init__(self, calibrated: CameraMapping) -> None:
        self.calibrated = calibrated
        self.target = Adjustment(calibrated.inverse_distance_per_m)
        self.warper = Warper(calibrated)
        self._current = self._transition_start = self._transition_end = self.target
        self._transition_start_ns = 0
        self._warper_key: tuple[Adjustment, ManualOffset, Distance] = self.target, ManualOffset(), "auto"

    def update_warper(self, now_ns: int, offset: ManualOffset, distance_m: Distance) -> Warper:
        """Return the warper for time `now_ns`. `offset` and `distance_m` apply without a transition."""
        if (target := self.target) is not self._transition_end:
            self._transition_start, self._transition_end = self._current, target
            self._transition_start_ns = now_ns
        if self._current is not target:
            progress = abs(now_ns - self._transition_start_ns) / TRANSITION_NS
            smoothstep = progress * progress * (3 - 2 * progress)
            self._current = (
                target if progress >= 1 else self._transition_start.interpolate(target, smoothstep)
            )
        if (key := (self._current, offset, distance_m)) != self._warper_key:
            adjustment = self._current
            if distance_m != "auto":
                adjustment = replace(adjustment, inverse_distance_per_m=1 / distance_m)
            offset_matrix = make_offset_matrix(offset, self.calibrated.reference_size)
            self.warper = Warper(adjustment.apply(self.calibrated).with_motion(offset_matrix))
        self._warper_key = key  # also if equal, so that the next comparison succeeds by identity
        return self.warper
