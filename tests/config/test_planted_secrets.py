"""A secret in any text field of any camera or output must reach no file, message or endpoint."""

import json
import logging
import re
import shutil
import socket
import traceback
from pathlib import Path
from typing import get_args

import pytest
from pydantic import TypeAdapter
from typer.testing import CliRunner

import rtfuse
from rtfuse.cli import app
from rtfuse.config import RigConfig
from rtfuse.config.cameras import KINDS, CameraConfig
from rtfuse.config.operator import OperatorSections
from rtfuse.config.outputs import OutputSections
from rtfuse.config.redaction import match_masked_texts
from rtfuse.config.snapshot import create_snapshot, restore_rig
from rtfuse.errors import InputError, RtfuseError
from rtfuse.formats.recording.records import RigRecord, pack_record
from rtfuse.schema import Section, validate_model
from tests.support.requirements import require_program
from tests.support.rigs import SMALL_CAMERAS, send_request, write_rig
from tests.support.waiting import wait_until

SECRET = "pl4ntedS3cret"
URL = f"rtsp://127.0.0.1:1/user=admin_password={SECRET}"
REQUIRED_KEYS = {
    "file": {"path": "a.png"},
    "arena": {"serial": "1"},
    "aravis": {"serial": "1"},
    "v4l2": {"device": "/dev/video0"},
    "stream": {"url": "rtsp://127.0.0.1:1"},
    "gstreamer": {"pipeline": "videotestsrc"},
    "encoder": {"kind": "gstreamer", "elements": "x264enc"},
    "publish": {"url": "rtsp://127.0.0.1:1"},
    "record": {"dir": "recordings"},
}
REPORTED_KEYS = {"path", "password_file", "ca_file", "view"}
"""The keys whose value an error must quote, so that the user can correct it."""
DRIVER_SOURCE = """
from dataclasses import replace

from rtfuse import DeviceLost
from rtfuse.config.cameras import SimulatedCamera
from rtfuse.drivers.simulated import SimulatedSource


class EchoSource(SimulatedSource):
    def __init__(self, role, config):
        super().__init__(role, SimulatedCamera(kind="simulated", size=(64, 48)))
        self.options = config.options

    public_options = ("lens",)

    def __enter__(self):
        if self.options.get("fault") == 1:
            raise DeviceLost(f"no stream {self.options['feed'].rpartition('/')[2]} in {self.options}")
        if self.options.get("fault") == 2:
            try:
                open(self.options["feed"])
            except OSError as error:
                raise KeyError(self.options["feed"]) from error
        super().__enter__()
        self.info = replace(self.info, camera_id=self.options["feed"], settings=self.options)
        return self

    def read(self, timeout_s):
        frame = super().read(timeout_s)
        return frame and replace(frame, stream=self.info)
"""


def find_section_classes(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [model for argument in get_args(annotation) for model in find_section_classes(argument)]


def list_text_keys(model):
    """Return the keys of `model` whose JSON schema has a string or a table anywhere in it."""
    return [
        key
        for key, field in model.model_fields.items()
        if re.search('"string"|"object"', json.dumps(TypeAdapter(field.annotation).json_schema()))
    ]


def iter_planted_documents():
    """Yield a rig file for each text key of each camera kind and output, with each form of secret."""
    sections = [
        (("cameras", "polar"), kind, model)
        for model in dict.fromkeys(find_section_classes(CameraConfig))
        for kind in get_args(model.model_fields["kind"].annotation)
    ]
    assert {kind for _, kind, _ in sections} == set(KINDS)
    for name, field in (OutputSections.model_fields | OperatorSections.model_fields).items():
        sections += [((name,), name, model) for model in find_section_classes(field.annotation)]
    values = [SECRET, URL, f"rtsp://admin:{SECRET}/a", f"rtsp://[{SECRET}]", f"rtsp://host&key={SECRET}"]
    for path, name, model in sections:
        section = {**({"kind": name} if name in KINDS else {}), **REQUIRED_KEYS.get(name, {})}
        keys = [key for key in list_text_keys(model) if name != "picture"]
        tables = [
            {**section, key: value} for key in keys for value in values if (key, value) != ("kind", SECRET)
        ]
        tables += [{**section, key: value} for key in keys for value in ([URL], {"Name": URL}, {SECRET: 1})]
        tables += [{**section, "kind": "gstreamer", "elements": URL}] if name == "encoder" else []
        for table in [*tables, *([URL] if name != "picture" else [])]:
            document = {"cameras": {"polar": {"kind": "simulated"}}}
            (document["cameras"] if len(path) == 2 else document)[path[-1]] = table
            yield document


@pytest.fixture
def echo_camera(tmp_path, monkeypatch):
    """Installs a driver that repeats its options in its errors and its `StreamInfo`."""
    directory = tmp_path / "site"
    (directory / "echo-1.dist-info").mkdir(parents=True)
    (directory / "echo_driver.py").write_text(DRIVER_SOURCE)
    (directory / "echo-1.dist-info/METADATA").write_text("Name: echo\nVersion: 1\n")
    (directory / "echo-1.dist-info/entry_points.txt").write_text(
        "[rtfuse.drivers]\necho = echo_driver:EchoSource"
    )
    monkeypatch.syspath_prepend(directory)
    return {
        "kind": "echo",
        "feed": f"ws://camera/{SECRET}",
        "lens": "wide",
        "login": {"words": [f"{SECRET}\\é"]},
    }


@pytest.fixture
def closed_port():
    """A loopback port that this test holds, and that rejects connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def run_command(*arguments):
    """Run `rtfuse ARGUMENTS` in this process, and return its output with any exception's traceback."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    return result.output + "".join(traceback.format_exception(result.exception) if result.exception else ())


def find_secret_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    assert paths
    return [path for path in paths if SECRET.encode() in path.read_bytes()]


def test_no_text_field_reaches_snapshot_or_validation_error(tmp_path):
    accepted_count = rejected_count = 0
    for document in iter_planted_documents():
        try:
            rig = validate_model(RigConfig, document, "rig.toml")
        except InputError as error:
            rejected_count += 1
            assert SECRET not in str(error)
        else:
            accepted_count += 1
            snapshot = create_snapshot(rig)
            assert SECRET not in repr(snapshot)
            assert restore_rig(snapshot, tmp_path).cameras["polar"].kind == rig.cameras["polar"].kind
    assert accepted_count > 50 and rejected_count > 50


@pytest.mark.slow
def test_check_repeats_only_keys_that_name_a_file_or_a_choice(tmp_path, caplog):
    for document in iter_planted_documents():
        sections = [*document.pop("cameras").items(), *document.items()]
        section = sections[-1][1]
        if isinstance(section, dict) and (keys := [key for key, value in section.items() if value == URL]):
            rig_file = write_rig(tmp_path, dict(sections[:1]), fusion={"method": "blend"}, **document)
            output = run_command("check", rig_file) + caplog.text
            assert SECRET not in output or keys[0] in REPORTED_KEYS, output


def test_running_rig_and_its_recording_contain_no_secret(tmp_path, echo_camera, closed_port, caplog, capfd):
    require_program("gst-launch-1.0")
    caplog.set_level(logging.DEBUG, "rtfuse")
    pipeline = f"videotestsrc is-live=true name={SECRET} ! video/x-raw,width=64,height=48"
    rig_file = write_rig(
        tmp_path,
        {"visible": {"kind": "gstreamer", "pipeline": pipeline}, "thermal": echo_camera},
        fusion={"method": "blend", "registered": True},
        monitor={"port": 0, "hostnames": [SECRET]},
        record={"dir": "out/recordings", "raw": True},
        publish={"url": f"rtmp://127.0.0.1:{closed_port}/live/{SECRET}"},
    )
    with rtfuse.open_rig(rig_file) as rig:
        wait_until(lambda: "publish.1" in rig.status()["alarms"] and rig.status()["frames_fused"] > 5)
        rig.settings.change({"picture": {"palette": "ironbow"}})
        paths = ("", "healthz", "metrics", "api/status", "api/settings", "api/recordings")
        responses = [send_request(rig.urls[0] + path) for path in paths]
        assert rig.status()["cameras"]["thermal"]["settings"]["lens"] == "wide"
    shutil.rmtree(tmp_path / "site")  # replay needs no driver
    output = run_command(
        "replay", tmp_path / "out/recordings", "-o", tmp_path / "out/fused", "--export", tmp_path / "out/raw"
    )
    assert (tmp_path / "out/raw/take.json").exists() and any((tmp_path / "out/fused").iterdir()), output
    assert SECRET not in f"{responses} {output} {caplog.text} {capfd.readouterr()}"
    assert not find_secret_files(tmp_path / "out")


@pytest.mark.parametrize(
    "camera",
    [
        {"kind": "stream", "url": f"http://127.0.0.1:PORT/{SECRET}?a={SECRET}"},
        {"kind": "gstreamer", "pipeline": f'filesrc location="/absent/a {SECRET}" ! decodebin'},
        {"kind": "gstreamer", "pipeline": f"videotestsrc pattern = '{SECRET}'"},
        {"kind": "gstreamer", "pipeline": f"absent://127.0.0.1/{SECRET} ! decodebin"},
        {"kind": "gstreamer", "pipeline": f"filesrc location=/absent {SECRET} ! decodebin"},
        {"kind": "echo", "fault": 1},
        {"kind": "echo", "fault": 2},
    ],
    ids=lambda camera: camera["kind"],
)
def test_camera_fault_is_reported_without_secret(tmp_path, echo_camera, closed_port, caplog, capfd, camera):
    if camera["kind"] == "gstreamer":
        require_program("gst-launch-1.0")
    elif camera["kind"] == "stream":
        camera = {**camera, "url": camera["url"].replace("PORT", str(closed_port))}
    else:
        camera = {**echo_camera, **camera}
    rig_file = write_rig(tmp_path, {"thermal": camera}, fusion={"method": "blend"})
    try:
        with rtfuse.open_rig(rig_file) as rig:
            wait_until(lambda: rig.wait(0) or rig.status()["alarms"])
            report = str(rig.status())
    except (RtfuseError, RuntimeError):
        report = traceback.format_exc()
    diagnosis = run_command("doctor", rig_file)
    assert "problem" in diagnosis or "KeyError" in diagnosis
    assert (
        SECRET
        not in f"{report} {diagnosis} {run_command('check', rig_file)} {caplog.text} {capfd.readouterr()}"
    )


def test_encoder_error_contains_no_secret(tmp_path):
    require_program("gst-launch-1.0")
    encoder = {"kind": "gstreamer", "elements": f"queue leaky={SECRET}"}
    with (
        pytest.raises(InputError, match="leaky") as caught,
        rtfuse.open_rig(
            write_rig(tmp_path, {"thermal": SMALL_CAMERAS["thermal"]}, encoder=encoder, rtsp={"port": 0})
        ),
    ):
        pass
    assert SECRET not in str(caught.value)


def test_password_given_as_variable_name_is_not_repeated(tmp_path):
    output = run_command("check", write_rig(tmp_path, access={"password_env": SECRET}, rtsp={"port": 0}))
    assert "password_env" in output and SECRET not in output


def test_masked_camera_id_matches_the_one_in_an_earlier_calibration():
    assert match_masked_texts("Acme (2) AB12", "Acme (2) ***") and match_masked_texts("Acme ***", "Acme AB12")
    assert not match_masked_texts("Other AB12", "Acme ***") and not match_masked_texts("Acme 1", "Acme 12")


def test_export_of_old_recording_omits_its_secret(tmp_path):
    [source] = (Path(__file__).parents[1] / "formats/version_1/recording").glob("*.rtraw")
    cameras = {role: {"kind": "gstreamer", "pipeline": f"rtspsrc location={URL}"} for role in SMALL_CAMERAS}
    record = RigRecord(settings={"cameras": cameras}, file_bytes={})
    (tmp_path / source.name).write_bytes(source.read_bytes() + b"".join(pack_record(record)))
    output = run_command("replay", tmp_path, "--export", tmp_path / "export")
    assert "gstreamer" in (tmp_path / "export/take.json").read_text(), output
    assert not find_secret_files(tmp_path / "export")
