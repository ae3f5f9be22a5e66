"""The Python interface to a running rig."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rtfuse.control.status import StatusReader
from rtfuse.frame import FusedFrame
from rtfuse.outputs.base import Outputs
from rtfuse.outputs.controls import Json, RigSettings, Views
from rtfuse.pipeline.health import HealthTracker
from rtfuse.pipeline.loop import FusionLoop


@dataclass(frozen=True, slots=True)
class Rig:
    """Created by `open_rig`. It runs on its own threads, whether or not anyone iterates over it."""

    settings: RigSettings
    views: Views
    urls: list[str]
    """The URLs of the RTSP stream and the monitor."""
    _health: HealthTracker
    _status_reader: StatusReader
    _loop: FusionLoop
    _outputs: Outputs

    def __iter__(self) -> Iterator[FusedFrame]:
        """Yield the newest frame each time, until the sources end or `stop` is called."""
        return iter(self._loop)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait until the rig has ended, and return whether it has. Raises any worker thread's exception."""
        has_ended = self._loop.finished.wait(timeout_s)
        self._health.raise_failure()
        return has_ended

    def stop(self) -> None:
        """End iteration and `wait`. Any thread may call this."""
        self._loop.stop()

    @property
    def iteration_count(self) -> int:
        """Increases several times a second unless fusion is hung, even with every camera lost."""
        return self._loop.iteration_count

    def status(self) -> Json:
        return self._status_reader.get_status(self._outputs.get_status())
