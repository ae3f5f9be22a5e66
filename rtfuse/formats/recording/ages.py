"""The age index: a hidden JSON file in a recording directory, which holds each segment's proven age."""

from __future__ import annotations

import json
from pathlib import Path

from pydantic import BaseModel, Field

from rtfuse.errors import InputError
from rtfuse.formats.files import write_atomically
from rtfuse.schema import VersionedSection, validate_model

AGE_INDEX_NAME = ".rtfuse-ages.json"


class SegmentAge(BaseModel):
    size_bytes: int
    """Distinguishes the segment from a later one with the same name."""
    min_age_s: float = Field(0, ge=0, allow_inf_nan=False)
    """A lower bound on the time since the segment was last written."""
    end_utc_s: float | None = Field(None, allow_inf_nan=False)
    """When the segment had ended at the latest. None if no trusted clock has dated it."""
    uncounted_off_periods_s: list[float] = Field(default_factory=list)
    """The longest periods, by the wall clock, that the machine was off. `min_age_s` excludes them."""


class AgeIndex(VersionedSection):
    boot_id: str
    uptime_s: float
    """With `boot_id`, the instant at which the ages held."""
    utc_s: float | None = None
    """The wall clock's reading at that instant, which may be wrong."""
    segments: dict[str, SegmentAge]


def load_age_index(directory: Path) -> AgeIndex | None:
    """Return the index of `directory`, or None if it has none. Raises `InputError` for an unusable one."""
    path = directory / AGE_INDEX_NAME
    try:
        return validate_model(AgeIndex, json.loads(path.read_bytes()), path)
    except FileNotFoundError:
        return None
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def save_age_index(directory: Path, index: AgeIndex) -> None:
    """Raises `RtfuseError` or OSError if the disk cannot be written."""
    with write_atomically(directory / AGE_INDEX_NAME) as temporary_path:
        temporary_path.write_text(index.model_dump_json())
