"""The `[record]` output."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from rtfuse.config.outputs import RecordConfig
from rtfuse.config.snapshot import create_snapshot
from rtfuse.outputs.base import Output, OutputContext
from rtfuse.outputs.controls import Json
from rtfuse.outputs.record.raw import RawRecorder
from rtfuse.outputs.record.recorder import Recorder
from rtfuse.runtime.channels import Channels, SerializableCalibration
from rtfuse.schema import RigSnapshot


class RecordOutput(Output[RecordConfig]):
    def __init__(self, config: RecordConfig, context: OutputContext) -> None:
        super().__init__(config, context)
        snapshot = create_snapshot(context.rig_config) if config.raw else RigSnapshot()
        self.recorder = Recorder(config, snapshot, context.reporter, context.channels.request_keyframe)

    def open(self, stack: ExitStack) -> None:
        recorder, channels = stack.enter_context(self.recorder), self._context.channels
        channels.packets.subscribe(recorder.write)
        if recorder.raw:
            _subscribe_raw_recorder(recorder.raw, channels)

    def get_status(self) -> Json:
        return {"record": self.recorder.get_status()}


def _subscribe_raw_recorder(recorder: RawRecorder, channels: Channels) -> None:
    updater = _SnapshotUpdater(recorder)
    channels.settings.subscribe(updater.apply_settings)
    channels.calibration.subscribe(updater.apply_calibration)
    channels.camera_frames.subscribe(lambda message: recorder.write_frame(message.role, message.frame))
    channels.frame_sets.subscribe(recorder.write)


class _SnapshotUpdater:
    """Keeps the rig snapshot in a raw recording equal to the live settings and calibration."""

    def __init__(self, recorder: RawRecorder) -> None:
        self._recorder = recorder
        self._initial_snapshot = recorder.rig
        self._settings = recorder.rig.settings
        self._calibration_json: str | None = None
        self._lock = threading.Lock()  # the two channels publish on different threads

    def apply_settings(self, live_settings: Mapping[str, Any]) -> None:
        initial_settings = self._initial_snapshot.settings
        # Only some keys of these two sections are live.
        fusion, polar = ({**initial_settings[name], **live_settings[name]} for name in ("fusion", "polar"))
        fusion = {key: value for key, value in fusion.items() if value is not None}
        with self._lock:
            self._settings = {**initial_settings, **live_settings, "fusion": fusion, "polar": polar}
            self._update_snapshot()

    def apply_calibration(self, calibration: SerializableCalibration) -> None:
        with self._lock:
            self._calibration_json = calibration.model_dump_json()
            self._update_snapshot()

    def _update_snapshot(self) -> None:
        snapshot = dataclasses.replace(self._initial_snapshot, settings=self._settings)
        if self._calibration_json is not None:
            snapshot = snapshot.with_calibration(self._calibration_json)
        self._recorder.rig = snapshot
