"""Writing GenICam features with read-back: each write takes effect or raises a descriptive error."""

from __future__ import annotations

import math
from contextlib import suppress

from rtfuse.config.cameras import SettingValue
from rtfuse.config.redaction import Redactor
from rtfuse.drivers.gige.transport import FEATURE_UNAVAILABLE, FeatureRejected, GigeTransport
from rtfuse.errors import DeviceLost, InputError
from rtfuse.schema import MASK

# Cameras that predate the Standard Features Naming Convention, such as FLIR's Ax5, use these names.
_LEGACY_NAMES = {
    "AcquisitionFrameRate": "AcquisitionFrameRateAbs",
    "DeviceSerialNumber": "DeviceID",
    "ExposureTime": "ExposureTimeAbs",
    "Gain": "GainAbs",
    "PtpEnable": "GevIEEE1588",
    "PtpStatus": "GevIEEE1588Status",
}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a name in quotes"}
_ROUNDING_TOLERANCE = 0.05  # cameras round times to whole sensor lines


class FeatureWriter:
    def __init__(self, transport: GigeTransport, camera_name: str) -> None:
        self.transport = transport
        self.camera_name = camera_name
        self.written_values: dict[str, SettingValue] = {}
        """The values as read back from the camera, with free text masked."""

    def _resolve_name(self, name: str) -> str:
        return (
            _LEGACY_NAMES[name]
            if name in _LEGACY_NAMES and self.transport.read_feature(name) is None
            else name
        )

    def read_feature(self, name: str) -> SettingValue | None:
        return self.transport.read_feature(self._resolve_name(name))

    def get_bounds(self, name: str) -> tuple[float, float]:
        return self.transport.get_bounds(self._resolve_name(name))

    def try_write(self, name: str, value: SettingValue) -> bool:
        """Write a feature, and return False if the camera rejects it."""
        with suppress(FeatureRejected):
            self._write_and_verify(self._resolve_name(name), value)
            return True
        return False

    def write_or_raise(self, name: str, value: SettingValue, hint: str = "change the rig file") -> None:
        try:
            self._write_and_verify(self._resolve_name(name), value)
        except FeatureRejected as rejection:
            # Some SDKs raise the same error for a lost connection as for an invalid value.
            if self.transport.read_feature("Width") is None:
                raise DeviceLost(f"{self.camera_name} stopped answering; check its cable") from rejection
            shown_value = self._mask_free_text(self._resolve_name(name), value)
            cause = (
                str(rejection) if shown_value == value else Redactor([str(value)]).redact_text(str(rejection))
            )
            raise InputError(f"{self.camera_name} rejects {name} = {shown_value}: {cause}; {hint}") from None

    def _mask_free_text(self, name: str, value: SettingValue) -> SettingValue:
        """Return `value`, or `MASK` if it is text and `name` is not an enumeration: it may be a secret."""
        if not isinstance(value, str):
            return value
        is_enumeration = self.transport.read_feature(name) is not None and self.transport.get_choices(name)
        return value if is_enumeration else MASK

    def _write_and_verify(self, name: str, value: SettingValue) -> None:
        current = self.transport.read_feature(name)
        if current is None:
            if value is not True:
                raise FeatureRejected(FEATURE_UNAVAILABLE)
            self.transport.execute_command(name)
            return
        value = _convert_type(current, value)
        if value != current:  # a locked or read-only feature may already have the value
            self._check_range(name, value)
            self.transport.write_feature(name, value)
            current = self.transport.read_feature(name)
        if isinstance(value, float) and isinstance(current, float):
            value = (
                current if math.isclose(current, value, rel_tol=_ROUNDING_TOLERANCE, abs_tol=0.1) else value
            )
        if current != value:
            raise FeatureRejected(f"it reads back as {current and self._mask_free_text(name, current)}")
        self.written_values[name] = self._mask_free_text(name, value)

    def _check_range(self, name: str, value: SettingValue) -> None:
        if isinstance(value, str):
            if (choices := self.transport.get_choices(name)) and value not in choices:
                raise FeatureRejected(f"it takes {', '.join(choices)}")
        elif not isinstance(value, bool):
            low, high = self.transport.get_bounds(name)
            if not low <= value <= high:
                raise FeatureRejected(f"it takes {low:.8g} to {high:.8g}")


def _convert_type(current: SettingValue, value: SettingValue) -> SettingValue:
    """Convert `value` to the type of `current`: Arena rejects an int such as 5000 for a float feature."""
    if type(value) is type(current):
        return value
    if type(value) in (int, float) and (
        type(current) is float or (type(current) is int and value == int(value))
    ):
        return type(current)(value)
    raise FeatureRejected(f"it takes {_TYPE_NAMES[type(current)]}")
