"""The status of a running rig, as `Rig.status`, the monitor and `--report` give it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from rtfuse.config.operator import Palette
from rtfuse.methods.registry import METHODS
from rtfuse.outputs.controls import Json, RigSettings, Views
from rtfuse.pipeline.cameras import CameraGroup
from rtfuse.pipeline.health import HealthTracker
from rtfuse.pipeline.loop import FusionLoop
from rtfuse.processing.processor import FrameProcessor
from rtfuse.runtime.channels import Channels


@dataclass(frozen=True, slots=True)
class StatusReader:
    name: str
    version: str
    settings: RigSettings
    views: Views
    channels: Channels
    health: HealthTracker
    cameras: CameraGroup
    processor: FrameProcessor
    loop: FusionLoop

    def get_status(self, output_status: Json) -> Json:
        """Return the status as JSON, with `output_status` under `outputs`. Any thread may call this."""
        health, loop, cameras = self.health, self.loop, self.cameras.get_status()
        alarms = health.alarms
        latency = health.latency if self.channels.packets.has_subscribers else loop.latency
        return {
            "name": self.name,
            "version": self.version,
            "healthy": not alarms and all(camera["state"] == "live" for camera in cameras.values()),
            "frames_fused": loop.rate_meter.count,
            "frames_encoded": health.encoded.count,
            "fps": loop.rate_meter.get_mean_rate_hz(),
            "recent_fps": loop.rate_meter.get_recent_rate_hz(),
            "latency_ms": latency.get_percentiles_ms(),
            "fusion_ms": loop.duration.get_percentiles_ms(),
            "skew_ms": self.cameras.skew.get_percentiles_ms(),
            "dropped": health.dropped,
            "alarms": alarms,
            "method": self.settings.current()["fusion"]["method"],
            "backend": self.processor.method.backend,
            "cameras": cameras,
            "registration": self.processor.get_registration_status(),
            "outputs": output_status,
            "choices": {
                "views": list(self.views.names),
                "methods": list(METHODS),
                "palettes": get_args(Palette),
            },
        }
