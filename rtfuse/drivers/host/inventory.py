"""Enumeration of the attached cameras, each with the rig file keys that open it."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rtfuse.drivers.gige.arena import load_system
from rtfuse.drivers.gige.discovery import DiscoveryReply, discover_cameras
from rtfuse.drivers.gige.formats import is_polarization_model
from rtfuse.drivers.v4l2.device import V4l2Device, read_usb_identity
from rtfuse.drivers.v4l2.formats import LAYOUTS
from rtfuse.drivers.v4l2.profiles import PROFILES, get_profile_name
from rtfuse.drivers.v4l2.source import translate_os_errors
from rtfuse.errors import InputError, RtfuseError
from rtfuse.frame import Role

JETSON_CSI_PIPELINE = (
    "nvarguscamerasrc sensor-id={} ! video/x-raw(memory:NVMM),width=1280,height=720,framerate=30/1"
    " ! nvvidconv ! video/x-raw,format=BGRx"
)


@dataclass(frozen=True, slots=True)
class AttachedCamera:
    role: Role
    """Inferred from the model name."""
    model: str
    serial: str
    place: str
    """The address or device node. The field names are the keys of `rtfuse cameras --json`."""
    keys: dict[str, str]
    """The keys of its `[cameras.ROLE]` section."""
    note: str = ""


def find_attached_cameras() -> list[AttachedCamera]:
    gige_cameras = sorted(discover_cameras(), key=lambda camera: camera.address)
    return [*map(_describe_gige, gige_cameras), *_find_v4l2_cameras()]


def _describe_gige(camera: DiscoveryReply) -> AttachedCamera:
    role: Role = "polar" if is_polarization_model(camera.model) else "visible"
    if "FLIR" in camera.vendor.upper() and re.search(r"\bA(X5|\d{2,3})", camera.model.upper()):
        role = "thermal"
    kind, note = "aravis", ""
    if "LUCID" in camera.vendor.upper():
        try:
            load_system()
            kind = "arena"
        except InputError:
            note = "Lucid's Arena SDK is not installed; it is the more reliable driver for this camera"
    if not camera.is_on_host_subnet:
        note = f"it is not on the subnet of {camera.interface}; `rtfuse doctor` gives the command"
    identity = {"serial": camera.serial} if camera.serial else {"address": str(camera.address)}
    location = f"{camera.address} on {camera.interface}"
    return AttachedCamera(
        role, f"{camera.vendor} {camera.model}", camera.serial, location, {"kind": kind, **identity}, note
    )


def _find_v4l2_cameras() -> list[AttachedCamera]:
    nodes = sorted(Path("/dev").glob("video[0-9]*"), key=lambda node: (len(node.name), node.name))
    cameras = {node: camera for node in nodes if (camera := _describe_v4l2(node))}
    identity_counts = Counter((camera.model, camera.serial) for camera in cameras.values())
    for node, camera in cameras.items():
        if "device" in camera.keys:
            camera.keys["device"] = str(
                find_persistent_path(node, has_duplicate=identity_counts[camera.model, camera.serial] > 1)
            )
    return list(cameras.values())


def find_persistent_path(node: Path, has_duplicate: bool = False) -> Path:
    """Return a symlink to `node` that survives replugging, or `node` itself.

    With `has_duplicate`, another camera has the same model and serial number, so only the port identifies it.
    """
    for directory in ("by-path",) if has_duplicate else ("by-id", "by-path"):
        for link in sorted(Path("/dev/v4l", directory).glob("*")):
            if link.resolve() == node:
                return link
    return node


def _describe_v4l2(node: Path) -> AttachedCamera | None:
    usb = read_usb_identity(node)
    profile, keys = get_profile_name(usb.product_id), {"kind": "v4l2", "device": str(node)}
    try:
        with translate_os_errors(node), closing(V4l2Device(node)) as device:
            model, is_capture_device = device.query_capabilities()
            if not is_capture_device:
                return None
            modes = device.list_modes()
    except RtfuseError as error:
        role: Role = "visible" if profile == "webcam" else "thermal"
        return AttachedCamera(role, "unknown", usb.serial, str(node), keys, str(error))
    if any(mode.size_wh in PROFILES[profile].heights for mode in modes):  # InfiRay's USB id is Realtek's
        return AttachedCamera("thermal", model, usb.serial, str(node), {**keys, "profile": profile})
    if model.startswith("vi-output") and not any(mode.fourcc in LAYOUTS for mode in modes):
        keys = {"kind": "gstreamer", "pipeline": JETSON_CSI_PIPELINE.format(node.name.removeprefix("video"))}
    return AttachedCamera("visible", model, usb.serial, str(node), keys)
