"""A rig's status in Prometheus's text format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from rtfuse.outputs.controls import Json


def render_metrics(status: Json) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    return generate_latest(registry)


class _StatusCollector(Collector):
    def __init__(self, status: Json) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        cameras, outputs = status["cameras"], status["outputs"]
        yield InfoMetricFamily(
            "rtfuse", "Rig name and rtfuse version", {key: status[key] for key in ("name", "version")}
        )
        yield GaugeMetricFamily(
            "rtfuse_healthy", "Every camera is live and no alarm is active", status["healthy"]
        )
        yield CounterMetricFamily("rtfuse_frames_fused", "Frames fused", status["frames_fused"])
        yield GaugeMetricFamily("rtfuse_fps", "Fused frames per second", status["recent_fps"])
        yield _make_labelled_metric(
            CounterMetricFamily, "dropped", "Frames dropped", "reason", status["dropped"]
        )
        yield _make_labelled_metric(
            GaugeMetricFamily, "alarm", "Active alarms", "name", dict.fromkeys(status["alarms"], 1)
        )
        for name, description in (
            ("latency", "Latency from capture to output"),
            ("skew", "Capture time skew within a frame set"),
        ):
            quantiles = {
                f"0.{percentile[1:]}": value_ms / 1e3
                for percentile, value_ms in status[f"{name}_ms"].items()
                if value_ms is not None
            }
            yield _make_labelled_metric(
                GaugeMetricFamily, f"{name}_seconds", description, "quantile", quantiles
            )
        is_live_by_role = {role: camera["state"] == "live" for role, camera in cameras.items()}
        yield _make_labelled_metric(
            GaugeMetricFamily, "camera_up", "The camera is delivering frames", "camera", is_live_by_role
        )
        for key, name, description in (
            ("captured", "frames", "Frames read"),
            ("opened", "opens", "Times opened"),
        ):
            counts = {role: camera[key] for role, camera in cameras.items()}
            yield _make_labelled_metric(CounterMetricFamily, f"camera_{name}", description, "camera", counts)
        if rtsp := outputs.get("rtsp"):
            yield GaugeMetricFamily(
                "rtfuse_rtsp_clients", "RTSP clients that are playing", len(rtsp["clients"])
            )
        if record := outputs.get("record"):
            yield GaugeMetricFamily("rtfuse_recording", "Recording is switched on", record["recording"])
            yield GaugeMetricFamily(
                "rtfuse_disk_free_bytes", "Free space for recordings", record["free_bytes"] or 0
            )


def _make_labelled_metric(
    metric_class: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    description: str,
    label: str,
    values: Mapping[str, Any],
) -> Metric:
    family = metric_class(f"rtfuse_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family
