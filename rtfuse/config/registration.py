"""The `[registration]` section of a rig file."""

from __future__ import annotations

from typing import Literal, TypeAlias

from pydantic import Field, field_validator

from rtfuse.frame import Role
from rtfuse.schema import Section

MIN_DISTANCE_M = 0.2

Distance: TypeAlias = float | Literal["auto"]


class ManualOffset(Section):
    """Moves a camera's image in the output: right, down, clockwise and larger, about the centre."""

    x_px: float = Field(0.0, ge=-2000, le=2000)
    y_px: float = Field(0.0, ge=-2000, le=2000)
    roll_deg: float = Field(0.0, ge=-45, le=45)
    scale: float = Field(1.0, ge=0.5, le=2)


class RegistrationConfig(Section):
    """How a calibration is applied and monitored."""

    distance_m: Distance = "auto"
    """The scene distance at which a board calibration aligns the images."""
    nudge: dict[Role, ManualOffset] = Field(default_factory=dict)
    drift: Literal["correct", "warn", "off"] | None = None
    """Defaults to `correct`, or to `off` for cameras that count as already registered."""

    @field_validator("distance_m", mode="before")
    @classmethod
    def _check_distance(cls, value: object) -> object:
        if value == "auto" or (type(value) in (int, float) and MIN_DISTANCE_M <= value <= 1e6):  # type: ignore[operator]
            return value
        raise ValueError(f'give a number of metres from {MIN_DISTANCE_M} up, or "auto"')
