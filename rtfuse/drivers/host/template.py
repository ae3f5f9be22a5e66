"""A commented rig file for the cameras that are attached."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import tomlkit

from rtfuse.config import FORMAT_VERSION
from rtfuse.drivers.host.inventory import AttachedCamera
from rtfuse.frame import Role

_HEADER = f"""\
# Check this machine against this file with `rtfuse doctor FILE`, then start it with `rtfuse run FILE`.
version = {FORMAT_VERSION}
"""
_GIGE_HINTS = """\
# exposure_us = 10000          # or "auto"
# gain_db = 0                  # or "auto"
# rate_hz = 10                 # as fast as the camera and its link allow, unless given
# region = [0, 0, 1280, 1024]  # x, y, width, height
"""
_HINTS = {
    "polar": _GIGE_HINTS + '# pixel_format = "PolarizeMono12p"  # 12 bits, but slower; BayerRG12p on a -Q\n',
    "arena": _GIGE_HINTS,
    "aravis": _GIGE_HINTS,
    "v4l2": "# size = [1280, 720]\n# rate_hz = 30\n",
    "thermal": "# latency_ms = 0  # how long before its timestamp a frame was exposed\n",
    "boson": "# kelvin_per_count = 0.01  # only for a radiometric core with TLinear on; 0.02 in low gain\n",
    "lepton": "# kelvin_per_count = 0.01  # only for a Lepton 2.5 or 3.5\n",
}
_SIMULATED_SECTION = """\
# No {role} camera was found, so it is simulated.
[cameras.{role}]
kind = "simulated"
"""
_FOOTER = """\
[fusion]
method = "generator"
# Without a calibration, the cameras are registered from the scene. `rtfuse calibrate` makes one.
# calibration = "rig.calibration.json"

# An output whose section is absent is off. Servers listen on this machine only, unless given a host.
[rtsp]
port = 8554  # rtsp://127.0.0.1:8554/fused

[monitor]
port = 8080  # http://127.0.0.1:8080

# [record]
# dir = "recordings"
"""


def get_simulated_roles(cameras: Sequence[AttachedCamera]) -> list[Role]:
    """Return the roles to simulate. A thermal or polarization camera can run alone, and needs none."""
    attached_roles = {camera.role for camera in cameras}
    default_roles: tuple[Role, ...] = ("thermal", "visible")
    if attached_roles & {"thermal", "polar"}:
        return []
    return [role for role in default_roles if role not in attached_roles]


def format_rig_file(cameras: Sequence[AttachedCamera]) -> str:
    """Return the rig file's text. Any camera after the first of each role is commented out."""
    sections, used_roles = [_HEADER], set()
    for camera in cameras:
        section = f"[cameras.{camera.role}]\n{tomlkit.dumps(camera.keys)}"
        section = (
            textwrap.indent(section, "# ") if camera.role in used_roles else section + _get_hints(camera)
        )
        sections.append(f"# {camera.model}, at {camera.place}\n{section}")
        used_roles.add(camera.role)
    sections += [_SIMULATED_SECTION.format(role=role) for role in get_simulated_roles(cameras)]
    return "\n".join([*sections, _FOOTER])


def _get_hints(camera: AttachedCamera) -> str:
    topics = (camera.keys.get("profile"), camera.role, camera.keys["kind"])
    return next((_HINTS[topic] for topic in topics if topic in _HINTS), "")
