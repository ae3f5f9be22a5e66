"""The output registry, tested by adding an output that counts the messages of every channel."""

import dataclasses
import subprocess
import sys
import types
from collections import Counter

import pytest

import rtfuse
from rtfuse.config import RigConfig
from rtfuse.errors import InputError
from rtfuse.outputs import registry
from rtfuse.outputs.base import Output
from rtfuse.schema import Section, validate_model
from tests.support.rigs import SMALL_CAMERAS
from tests.support.waiting import wait_until


class CounterConfig(Section):
    label: str


class ExtendedRigConfig(RigConfig):
    counter: CounterConfig | None = None


class CounterOutput(Output[CounterConfig]):
    @classmethod
    def check(cls, config, credentials):
        if not config.label:
            raise InputError("[counter] label is empty")

    def open(self, stack):
        self.url, self._counts, self._is_open = f"counter://{self._config.label}", Counter(), True
        stack.callback(setattr, self, "_is_open", False)
        channels = self._context.channels
        for name in (field.name for field in dataclasses.fields(channels)):
            getattr(channels, name).subscribe(lambda _, name=name: self._counts.update([name]))

    def get_status(self):
        return {"counter": {"is_open": self._is_open, "counts": dict(self._counts)}}


@pytest.fixture(autouse=True)
def _register_counter_output(monkeypatch):
    monkeypatch.setitem(sys.modules, "counter_output", types.SimpleNamespace(CounterOutput=CounterOutput))
    rows = {"counter": "counter_output:CounterOutput", **registry.OUTPUT_CLASSES}
    monkeypatch.setattr(registry, "OUTPUT_CLASSES", rows)


def make_config(**sections):
    cameras = {role: SMALL_CAMERAS[role] for role in ("visible", "thermal")}
    return validate_model(
        ExtendedRigConfig, {"cameras": cameras, "fusion": {"method": "blend"}, **sections}, "rig.toml"
    )


def test_new_output_needs_only_a_config_model_and_a_registry_row():
    with rtfuse.open_rig(make_config(counter={"label": "gate"})) as rig:
        rig.settings.change({"picture": {"palette": "ironbow"}})
        wait_until(lambda: rig.status()["outputs"]["counter"]["counts"].get("packets", 0) >= 3)
        assert rig.urls == ["counter://gate"]
    status = rig.status()["outputs"]["counter"]
    counts = status["counts"]
    assert not status["is_open"]
    assert counts["camera_frames"] > counts["frame_sets"] >= 3 and counts["fused_frames"] >= 3
    assert (counts["settings"], counts["calibration"]) == (1, 1)


def test_check_outputs_runs_check_of_new_output():
    with pytest.raises(InputError, match="label is empty"):
        registry.check_outputs(make_config(counter={"label": ""}))


def test_status_of_rig_without_outputs_has_name_version_and_documented_keys():
    with rtfuse.open_rig(make_config(name="gate-1", encoder={"kind": "x264"})) as rig:
        next(iter(rig))
        status = rig.status()
    assert (status["name"], status["version"]) == ("gate-1", rtfuse.__version__)
    assert status["outputs"] == {"encoder": "x264", "rtsp": None, "record": None, "publish": []}
    assert (status["frames_encoded"], rig.urls) == (0, [])


def test_disabled_outputs_are_not_imported():
    script = """if True:
        import sys
        from rtfuse import app
        sections = {"cameras": {"polar": {"kind": "simulated"}}, "rtsp": {}}
        app.check_outputs(app.RigConfig.model_validate(sections))
        packages = ("rtsp", "publish", "record", "monitor", "window")
        print([name for name in packages if f"rtfuse.outputs.{name}" in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['rtsp']\n"
