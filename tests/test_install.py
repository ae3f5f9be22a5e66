"""Installation outside the checkout, without torch, on the oldest to the newest supported Python."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rtfuse.formats.video import VideoReader
from tests.support.requirements import require_program, require_python, skip_or_fail

CHECKOUT = Path(__file__).resolve().parents[1]
NEWEST_PYTHON = (CHECKOUT / ".python-version").read_text().strip()

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def build_wheel(directory):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", directory, CHECKOUT], check=True
    )
    return next(directory.glob("*.whl"))


@pytest.mark.parametrize(
    "version, get_requirement",
    [("3.10", build_wheel), ("3.13", lambda _: f"git+file://{CHECKOUT}"), (NEWEST_PYTHON, build_wheel)],
)
def test_demo_streams_and_records_from_read_only_install(tmp_path, version, get_requirement):
    if subprocess.run([require_python(version), "-m", "venv", tmp_path / "env"], check=False).returncode:
        skip_or_fail(f"Python {version} with venv")
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", get_requirement(tmp_path)], check=True)
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))

    script = """
        ip link set lo up
        mount --bind -o ro env env
        env/bin/rtfuse demo --record recordings --report report.json 2>log &
        until grep -q serving log; do kill -0 $!; sleep 0.1; done
        ffmpeg -v error -rtsp_transport tcp -i rtsp://127.0.0.1:8554/fused -frames:v 10 -f mp4 played.mp4
        kill $!
        wait $!
    """
    command = [require_program("unshare"), "--map-root-user", "--mount", "--net", "sh", "-ec", script]
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home")}
    assert not subprocess.run(command, cwd=tmp_path, env=environment, check=False).returncode, (
        tmp_path / "log"
    ).read_text()

    assert len(list(VideoReader(tmp_path / "played.mp4"))) == 10
    recorded_frame_count = sum(
        len(list(VideoReader(path))) for path in (tmp_path / "recordings").glob("*.mp4")
    )
    assert recorded_frame_count == json.loads((tmp_path / "report.json").read_text())["frames_encoded"]
    # The Numba cache, so the next start compiles nothing.
    assert list((tmp_path / "home/.cache").rglob("*.nbc"))
