"""Conversion between a `RigConfig` and the `RigSnapshot` that a raw recording stores."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rtfuse.config import RigConfig
from rtfuse.config.cameras import KINDS, BaseCameraConfig, PluginCamera
from rtfuse.config.outputs import OutputSections
from rtfuse.errors import InputError
from rtfuse.schema import MASK, RigSnapshot, parse_variant_name, validate_model

_STORED_SECTIONS = {*(RigConfig.public_keys or ()), "cameras"} - {"name"}
_COMMON_CAMERA_KEYS = {"kind", *BaseCameraConfig.model_fields}
_BUILT_IN_CAMERA_KEYS = {
    *("loop", "rate_hz", "bit_depth", "size", "region", "exposure_us", "gain_db", "ptp"),
    *("address", "trigger_edge", "profile", "telemetry", "transport"),
}
"""The further keys that are stored for a built-in driver. None of them accepts free text."""
_REQUIRED_KEY_MASKS = {
    **dict.fromkeys(("path", "device", "serial", "pipeline"), MASK),
    "url": "rtsp://masked",
}
"""Stored instead of the private values without which a camera's section would not be valid."""


def create_snapshot(rig: OutputSections) -> RigSnapshot:
    """Serialize the public settings of `rig`, and embed the calibration files that they name."""
    files: dict[str, bytes] = {}

    def serialize_value(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: serialize_value(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
        if isinstance(value, list):
            return [serialize_value(item, key) for item in value]
        if not isinstance(value, Path):
            return value
        if key.endswith("calibration") and value.is_file():
            name = key + re.sub(r"[^\w.]", "_", value.suffix)
            files[name] = value.read_bytes()
            return name
        return str(value if parse_variant_name(value) else value.absolute())

    settings = _select_public_settings(rig.model_dump(exclude_none=True, by_alias=True))
    return RigSnapshot(serialize_value(settings, ""), files)


def remove_private_settings(snapshot: RigSnapshot) -> RigSnapshot:
    """Return `snapshot` with only the keys that `create_snapshot` stores. rtfuse 0.1 stored more."""
    return replace(snapshot, settings=_select_public_settings(snapshot.settings))


def _select_public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    sections = settings.get("cameras", {})
    if not isinstance(sections, dict) or not all(isinstance(camera, dict) for camera in sections.values()):
        raise InputError("the recorded rig has malformed cameras; the recording is corrupt")
    cameras = {role: _select_public_keys(camera) for role, camera in sections.items()}
    return {
        key: cameras if key == "cameras" else value
        for key, value in settings.items()
        if key in _STORED_SECTIONS
    }


def _select_public_keys(camera: Mapping[str, Any]) -> dict[str, Any]:
    public_values = {key: value for key, value in camera.items() if key in _COMMON_CAMERA_KEYS}
    if camera.get("kind") in KINDS:
        public_values |= {key: value for key, value in camera.items() if key in _BUILT_IN_CAMERA_KEYS}
        public_values |= {key: mask for key, mask in _REQUIRED_KEY_MASKS.items() if camera.get(key)}
    return public_values


def restore_rig(snapshot: RigSnapshot, directory: Path) -> RigConfig:
    """Write the snapshot's calibration files into `directory` and return the config that refers to them."""
    for name, content in snapshot.files.items():
        (directory / name).write_bytes(content)
    origin, settings = directory / "the recorded rig", dict(remove_private_settings(snapshot).settings)
    if "visible" not in settings:  # recorded by rtfuse 0.1, which had neither these filters nor `natural`
        settings["visible"] = {"denoise": False}
        if isinstance(thermal := settings.get("thermal", {}), dict):
            settings["thermal"] = {"local_contrast": 0, "upscale": False, **thermal}
        fusion = settings.get("fusion", {})
        if isinstance(fusion, dict) and fusion.get("method", "generator") == "generator":
            settings["fusion"] = {"model": "detail", **fusion}
    # A validated instance skips the check that the camera's driver is installed, which replay does not need.
    settings["cameras"] = {
        role: camera if camera.get("kind") in KINDS else validate_model(PluginCamera, camera, origin)
        for role, camera in settings.get("cameras", {}).items()
    }
    return validate_model(RigConfig, settings, origin)
