"""The interface between rtfuse and a GigE Vision SDK."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from rtfuse.config.cameras import GigeCamera, SettingValue
from rtfuse.drivers.gige.formats import WireFormat
from rtfuse.errors import DeviceLost
from rtfuse.frame import Pixels

FEATURE_UNAVAILABLE = "it has no such feature, or not with its other settings"


class FeatureRejected(Exception):
    """The camera is reachable, but rejects a value or a command."""


class ReceivedFrame(NamedTuple):
    pixels: Pixels
    frame_id: int
    device_ns: int
    arrived_ns: int


class GigeTransport(Protocol):
    """An open connection to a camera. Any method may raise `DeviceLost`."""

    def claim_control(self) -> None:
        """Verify the camera's identity and exclusive control, and configure the stream transport."""

    def read_feature(self, name: str) -> SettingValue | None:
        """Return a GenICam feature's value, or None if it is missing or unreadable."""

    def write_feature(self, name: str, value: SettingValue) -> None:
        """Write `value`, which has the feature's own type, or raise `FeatureRejected`."""

    def execute_command(self, name: str) -> None:
        """Execute a command feature, or raise `FeatureRejected`."""

    def get_bounds(self, name: str) -> tuple[float, float]: ...

    def get_choices(self, name: str) -> list[str]:
        """Return the entries of an enumeration, or an empty list for any other feature."""

    def start(self) -> None: ...

    def read_frame(self, timeout_s: float, wire_format: WireFormat) -> ReceivedFrame | None:
        """Return the newest frame in memory that the caller owns, or None on timeout.

        Raises `FrameDropped`.
        """

    def close(self) -> None: ...


def make_in_use_error(config: GigeCamera) -> DeviceLost:
    return DeviceLost(
        f"{config.name} is controlled by another program; close that one (after a crash, wait a few seconds)"
    )
