"""Maps a camera's `kind` to its driver. A driver is imported only when a rig uses it."""

from __future__ import annotations

import pkgutil
from importlib.metadata import entry_points

from rtfuse.config.cameras import PLUGIN_GROUP, CameraConfig, PluginCamera
from rtfuse.drivers.plugin import PluginSource
from rtfuse.errors import InputError
from rtfuse.frame import Role
from rtfuse.protocols import Source

_DRIVERS = {
    "file": "rtfuse.drivers.file:FileSource",
    "simulated": "rtfuse.drivers.simulated:SimulatedSource",
    "arena": "rtfuse.drivers.gige.arena:ArenaSource",
    "aravis": "rtfuse.drivers.gige.aravis:AravisSource",
    "v4l2": "rtfuse.drivers.v4l2.source:V4l2Source",
    "stream": "rtfuse.drivers.stream:StreamSource",
    "gstreamer": "rtfuse.drivers.gstreamer:GstreamerSource",
}


def make_source(role: Role, config: CameraConfig) -> Source:
    """Create an unopened source.

    Call it once on the main thread before a rig starts: the constructor loads the vendor SDK, and raises
    `InputError` if that is missing.
    """
    name = _DRIVERS.get(config.kind) or entry_points(group=PLUGIN_GROUP)[config.kind].value
    try:
        driver = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"the driver {name} does not load: {error}; reinstall its package") from error
    if isinstance(config, PluginCamera):
        return PluginSource(driver, role, config)
    source: Source = driver(role, config)
    return source
