"""Real programs that emulate cameras. Use them inside `enter_private_network`: their ports are fixed."""

import base64
import hashlib
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path

from pydantic import TypeAdapter

from rtfuse.config.cameras import CameraConfig
from rtfuse.drivers.gige.discovery import discover_cameras
from rtfuse.drivers.registry import make_source
from rtfuse.errors import FrameDropped
from tests.support.requirements import require_program
from tests.support.waiting import call_on_timeout, wait_until

PASSWORD = "p@ss w/rd%#1"
RTSP_URL = "rtsp://viewer:{password}@127.0.0.1:8554/camera"

_MEDIAMTX_CONFIG = """\
logLevel: info
rtspAddress: 127.0.0.1:8554
rtpAddress: 127.0.0.1:8000
rtcpAddress: 127.0.0.1:8001
rtspTransports: [udp, tcp]
rtmpAddress: 127.0.0.1:1935
hls: no
webrtc: no
srt: no
authInternalUsers:
  - {{user: any, permissions: [{{action: publish}}]}}
  - {{user: viewer, pass: "sha256:{digest}", permissions: [{{action: read}}]}}
paths:
  all_others:
"""


def create_source(role, **keys):
    return make_source(role, TypeAdapter(CameraConfig).validate_python(keys))


def read_next_frame(source, timeout_s=30):
    """Return the next frame, skipping dropped ones, since a loaded machine loses packets."""
    deadline_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s:
        with suppress(FrameDropped):
            if frame := source.read(0.2):
                return frame
    raise AssertionError(f"no frame within {timeout_s} s")


class PeerProcess:
    """A child process that can be killed and started again."""

    def __init__(self, *command):
        self.command = [str(part) for part in command]
        self.process = None

    def start(self):
        self.process = subprocess.Popen(
            self.command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )
        self.wait_until_ready()

    def wait_until_ready(self):
        raise NotImplementedError

    def wait_for_line(self, text):
        with call_on_timeout(self.process.kill):
            assert any(text in line for line in self.process.stdout), (
                f"{self.command[0]} did not print {text!r}"
            )

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exc_info):
        self.kill()


class StockCamera(PeerProcess):
    """Aravis's unmodified fake GigE Vision camera: serial GV01, 512×512 at 25 Hz."""

    def __init__(self, *options):
        super().__init__(require_program("arv-fake-gv-camera-0.8"), "-i", "127.0.0.1", *options)

    def wait_until_ready(self):
        wait_until(lambda: any(discover_cameras(IPv4Address("127.0.0.1"), timeout_s=0.02)))


class EmulatedCamera(PeerProcess):
    def __init__(self, directory, content=b"", model="PHX050S-P", serial="221", address="127.0.0.1"):
        require_program("arv-fake-gv-camera-0.8")
        content_path = directory / f"camera-{serial}.bin"
        content_path.write_bytes(content)
        vendor = "Lucid Vision Labs" if model.startswith("PHX") else "FLIR Systems"
        script = Path(__file__).with_name("gige_camera.py")
        super().__init__(sys.executable, script, address, serial, vendor, model, content_path)

    def wait_until_ready(self):
        self.wait_for_line("ready")


class Ffmpeg(PeerProcess):
    """Streams a clip in a loop in real time, without re-encoding."""

    def __init__(self, clip, *output):
        options = ("-v", "fatal", "-re", "-stream_loop", "-1", "-i", clip, "-c", "copy")
        super().__init__(require_program("ffmpeg"), *options, *output)

    def wait_until_ready(self):
        if "-listen" in self.command:
            wait_until(lambda: "0100007F:" in Path("/proc/thread-self/net/tcp").read_text())


class RtspCamera(PeerProcess):
    """A password-protected MediaMTX that serves a clip at /camera over RTSP and RTMP."""

    def __init__(self, directory, clip):
        digest = base64.b64encode(hashlib.sha256(PASSWORD.encode()).digest()).decode()
        (directory / "mediamtx.yml").write_text(_MEDIAMTX_CONFIG.format(digest=digest))
        super().__init__(require_program("mediamtx"), directory / "mediamtx.yml")
        self.publisher = Ffmpeg(clip, "-f", "rtsp", "-rtsp_transport", "tcp", "rtsp://127.0.0.1:8554/camera")

    def wait_until_ready(self):
        self.wait_for_line("[RTMP] listener opened")
        self.publisher.start()
        self.wait_for_line("is publishing")

    def kill(self):
        if self.publisher.process:
            self.publisher.kill()
        super().kill()


class VethCamera(PeerProcess):
    """Aravis's fake camera in its own network namespace, connected to the veth interface `cable`."""

    ADDRESS = "169.254.7.2"

    def __init__(self):
        script = f"""
            echo unshared
            until ip address add {self.ADDRESS}/16 brd + dev far 2>/dev/null; do sleep 0.01; done
            ip link set far up
            echo plugged
            exec {require_program("arv-fake-gv-camera-0.8")} -i {self.ADDRESS}"""
        super().__init__("unshare", "--net", "sh", "-c", script)

    def wait_until_ready(self):
        self.wait_for_line("unshared")
        run_ip(f"link add cable type veth peer name far netns {self.process.pid}")
        run_ip("address add 169.254.7.1/16 dev cable")
        run_ip("link set cable up")
        self.wait_for_line("plugged")
        wait_until(lambda: any(discover_cameras(IPv4Address(self.ADDRESS), timeout_s=0.05)))


def run_ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)
