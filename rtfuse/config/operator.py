"""The `[picture]`, `[monitor]` and `[window]` sections of a rig file."""

from __future__ import annotations

from typing import Literal, TypeAlias

from pydantic import Field

from rtfuse.config.outputs import ListenHost, Port
from rtfuse.schema import Section

Palette: TypeAlias = Literal["natural", "white-hot", "black-hot", "ironbow", "rainbow", "warm-tint"]


class PictureConfig(Section):
    palette: Palette = "natural"
    colour_scale: bool = False
    """Draw the palette's scale, and colour each thermal value the same throughout the image."""
    warm_threshold: float = Field(0.14, ge=0.01, le=1)
    """How much warmer than its surroundings `warm-tint` marks, as a fraction of the thermal grey range."""
    thermal_emphasis: float = Field(0.0, ge=-1, le=1)
    """From -1, the visible image alone, to 1, the thermal image alone."""
    shadow_lift: float = Field(0.0, ge=0, le=1)
    isotherm: float | None = None
    """Pixels at or above this value are highlighted. In °C with a temperature scale, else in counts."""
    polarizer_deg: float = Field(0.0, ge=0, le=180)
    """The angle of the `polarizer` view."""


class MonitorConfig(Section):
    host: ListenHost = "127.0.0.1"
    port: Port = 8080
    hostnames: tuple[str, ...] = ()
    """Names by which browsers reach the monitor, besides IP addresses and this machine's own name."""
    max_clients: int = Field(16, ge=1, le=256)


class WindowConfig(Section):
    fullscreen: bool = False
    view: str = "fused"


class OperatorSections(Section):
    picture: PictureConfig = PictureConfig()
    monitor: MonitorConfig | None = None
    window: WindowConfig | None = None
