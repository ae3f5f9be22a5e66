import importlib
import itertools
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from rtfuse.drivers.gige import arena
from tests.drivers.peers import PASSWORD
from tests.support.netns import enter_private_network
from tests.support.qemu import REPOSITORY_ROOT
from tests.support.requirements import require_program
from tests.support.waiting import find_free_port

FAKE_SDK = Path(__file__).with_name("fake_sdk")


@pytest.fixture
def network():
    with enter_private_network():
        yield


@pytest.fixture
def fake_arena_sdk(monkeypatch):
    """A freshly imported fake Arena SDK. Tests add cameras to its `cameras`."""
    monkeypatch.syspath_prepend(FAKE_SDK)
    monkeypatch.setattr(arena, "_open_macs", set())
    arena.load_system.cache_clear()
    yield importlib.import_module("arena_api.bench")
    arena.load_system.cache_clear()
    for name in [name for name in sys.modules if name.startswith("arena_api")]:
        del sys.modules[name]


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Installs the example driver of docs/custom-drivers.md, starts its sensor, and yields its keys."""
    page = (REPOSITORY_ROOT / "docs/custom-drivers.md").read_text()
    (tmp_path / "acme_driver.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    entry_points = "[rtfuse.drivers]\nacme = acme_driver:AcmeSource\nbroken = acme_driver:Absent\n"
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    port, stop = find_free_port(), threading.Event()

    def send_frames(sensor):
        for counter in itertools.takewhile(lambda _: not stop.wait(0.01), itertools.count()):
            header = struct.pack("<HQ", counter, time.monotonic_ns())
            sensor.sendto(header + bytes([counter % 256]) * 1536, ("127.0.0.1", port))

    with socket.socket(type=socket.SOCK_DGRAM) as sensor:
        sender = threading.Thread(target=send_frames, args=(sensor,))
        sender.start()
        yield {"kind": "acme", "port": port}
        stop.set()
        sender.join()


@pytest.fixture
def password(monkeypatch):
    """The config keys that name the password of `RtspCamera`."""
    monkeypatch.setenv("CAMERA_PASSWORD", PASSWORD)
    return {"password_env": "CAMERA_PASSWORD"}


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Two-second orange clips at 320×240 and 25 Hz, by codec."""
    directory = tmp_path_factory.mktemp("clips")
    encoders = {"h264": ["libx264", "-bf", "0", "-g", "10"], "mjpeg": ["mjpeg"]}
    for codec, options in encoders.items():
        command = [
            require_program("ffmpeg"),
            "-v",
            "error",
            "-f",
            "lavfi",
            "-i",
            "color=0xF08020:320x240:25:2",
        ]
        subprocess.run([*command, "-c:v", *options, directory / f"{codec}.mov"], check=True)
    return {codec: directory / f"{codec}.mov" for codec in encoders}
