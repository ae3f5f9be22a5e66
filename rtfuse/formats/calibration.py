"""The calibration file: the mapping from each camera of a rig to the reference camera.

Pixel centres count from 0. For a polarization camera, sizes and positions refer to its S0 image. The stored
keys call the reference camera `view`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, field_validator, model_validator

from rtfuse.errors import InputError
from rtfuse.formats.files import write_atomically
from rtfuse.frame import MAX_SIDE, Role, select_reference_role
from rtfuse.schema import Section, VersionedSection, read_text, validate_model

_Side: TypeAlias = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_Positive: TypeAlias = Annotated[float, Field(gt=0)]
_Triple: TypeAlias = tuple[float, float, float]


class Lens(Section):
    """OpenCV's pinhole model."""

    focal_px: tuple[_Positive, _Positive]
    centre_px: tuple[float, float]
    distortion: tuple[float, float, float, float, float] = (0, 0, 0, 0, 0)
    """k1, k2, p1, p2, k3."""
    mirrored: bool = False
    """The image is mirrored horizontally about `centre_px`."""


class Stereo(Section):
    """Both lenses, and the pose `camera_from_reference`."""

    view_lens: Lens
    lens: Lens
    rotation_rad: _Triple
    """A rotation vector."""
    translation_m: _Triple
    distance_m: _Positive
    """The median distance of the board from the reference camera."""


class Quality(Section):
    """Fit statistics. Errors are in this camera's pixels, on held-out data."""

    method: Literal["scene", "board", "points"]
    samples: int
    """The number of views or points."""
    median_error_px: float | None = None
    worst_error_px: float | None = None
    coverage: float
    """The fraction of the overlap that the measurements span."""
    misfits: tuple[str, ...] = ()


class CalibratedCamera(Section):
    size: tuple[_Side, _Side]
    camera_id: str = ""
    """Model and serial number. Checked where both the file and the camera give one."""
    view_from_camera: tuple[_Triple, _Triple, _Triple] | None = None
    stereo: Stereo | None = None
    quality: Quality | None = None

    @field_validator("view_from_camera")
    @classmethod
    def _check_invertible(cls, matrix: tuple[_Triple, ...] | None) -> tuple[_Triple, ...] | None:
        if matrix is not None and np.linalg.matrix_rank(np.array(matrix)) < 3:
            raise ValueError("this matrix has no inverse; calibrate again")
        return matrix


class Calibration(VersionedSection):
    view: Literal["visible", "polar"]
    cameras: dict[Role, CalibratedCamera]

    @model_validator(mode="after")
    def _check_mappings(self) -> Calibration:
        if self.view not in self.cameras or len(self.cameras) < 2:
            raise ValueError(f"cameras must hold {self.view} and at least one other; calibrate again")
        for role, camera in self.cameras.items():
            mapping_count = (camera.view_from_camera is not None) + (camera.stereo is not None)
            if role == self.view and mapping_count:
                raise ValueError(
                    f"cameras.{role} is the reference camera; remove its view_from_camera or stereo"
                )
            if role != self.view and mapping_count != 1:
                raise ValueError(f"cameras.{role} needs either view_from_camera or stereo; give one")
        return self

    @classmethod
    def from_homographies(
        cls, sizes_wh: Mapping[Role, tuple[int, int]], reference_from_camera: Mapping[Role, ArrayLike]
    ) -> Calibration:
        """Build a calibration from a 3×3 matrix for each camera in `sizes_wh` except the reference camera."""
        cameras = {
            role: {"size": size, "view_from_camera": np.asarray(reference_from_camera.get(role)).tolist()}
            for role, size in sizes_wh.items()
        }
        reference_role = select_reference_role(sizes_wh)
        return validate_model(cls, {"view": reference_role, "cameras": cameras}, "calibration")


def load_calibration(path: Path) -> Calibration:
    try:
        data = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON: {error}; name a file made by rtfuse calibrate"
        ) from error
    return validate_model(Calibration, data, path)


def save_calibration(path: Path, calibration: Calibration) -> None:
    text = json.dumps(calibration.model_dump(mode="json", exclude_none=True), indent=2, ensure_ascii=False)
    compact_text = re.sub(r"\[\n([-+.\de,\s]+)\]", lambda row: f"[{' '.join(row[1].split())}]", text)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(compact_text + "\n", encoding="utf-8")
