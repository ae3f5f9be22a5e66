"""A polarization sensor's calibration: fixed-point maps in an NPZ file, without pickles."""

from __future__ import annotations

import json
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from rtfuse.errors import InputError
from rtfuse.formats.arrays import write_npz
from rtfuse.frame import MAX_PIXELS
from rtfuse.schema import CellLayout, VersionedSection, validate_model

FIXED_POINT_ONE = 1 << 13
"""The fixed-point representation of 1 in the gain and analyser maps."""
DARK_BITS = 16
"""The bit depth of the dark map, independent of the camera's."""


class PolarCalibrationHeader(VersionedSection):
    bit_depth: int = Field(ge=8, le=16)
    """The bit depth of the calibration frames."""
    colour: bool
    layout: CellLayout | None
    """The layout measured with a rotated polarizer, including the angle sign. None without captures."""


@dataclass(frozen=True, eq=False)
class PolarCalibration:
    """A pixel becomes `(raw − dark) × gain`, plus `analyser` times its cell's S1 and S2."""

    header: PolarCalibrationHeader
    dark: NDArray[np.uint16]
    gain: NDArray[np.uint16]
    """Zero marks a defect."""
    analyser: NDArray[np.int16]
    """(2, h, w), or (0, h, w) without polarizer captures."""

    @cached_property
    def defects(self) -> NDArray[np.intp]:
        """The flat indices of the defective pixels, in ascending order."""
        return np.flatnonzero(self.gain == 0)

    def slice_rows(self, top: int, bottom: int) -> PolarCalibration:
        analyser = np.ascontiguousarray(self.analyser[:, top:bottom])
        return PolarCalibration(self.header, self.dark[top:bottom], self.gain[top:bottom], analyser)


def save_polar_calibration(path: Path, calibration: PolarCalibration) -> None:
    maps = {"dark": calibration.dark, "gain": calibration.gain, "analyser": calibration.analyser}
    write_npz(path, {"header": np.array(calibration.header.model_dump_json()), **maps})


def load_polar_calibration(path: Path) -> PolarCalibration:
    """Load a calibration. The last file is cached until it changes, so a call per frame is cheap."""
    try:
        file_stat = path.stat()
        return _load_cached(path.absolute(), file_stat.st_mtime_ns, file_stat.st_size)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error


@lru_cache(maxsize=1)
def _load_cached(path: Path, _modified_ns: int, _size: int) -> PolarCalibration:
    invalid_file_error = InputError(
        f"{path} is corrupt or not a polarization calibration; run `rtfuse calibrate polar`"
    )
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > 9 * MAX_PIXELS:
                raise invalid_file_error
        with np.load(path, allow_pickle=False) as arrays:
            header = validate_model(PolarCalibrationHeader, json.loads(str(arrays["header"])), path)
            dark, gain, analyser = (np.ascontiguousarray(arrays[key]) for key in ("dark", "gain", "analyser"))
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, EOFError, MemoryError) as error:
        raise invalid_file_error from error
    if (
        (dark.dtype.str, gain.dtype.str, analyser.dtype.str) != ("<u2", "<u2", "<i2")
        or dark.ndim != 2
        or gain.shape != dark.shape
        or analyser.shape != (2 if header.layout else 0, *dark.shape)
    ):
        raise invalid_file_error
    return PolarCalibration(header, dark, gain, analyser)
