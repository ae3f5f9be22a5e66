"""The local window, on a virtual X server."""

import os
import subprocess

import cv2
import numpy as np
import pytest

from tests.support.requirements import require_program
from tests.support.rigs import SMALL_CAMERAS, start_rtfuse, write_rig
from tests.support.waiting import wait_until


@pytest.fixture
def display():
    command = [require_program("Xvfb"), "-displayfd", "1", "-screen", "0", "1000x800x24", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield {**os.environ, "DISPLAY": f":{server.stdout.readline().strip()}"}
        server.terminate()


def measure_colourfulness(display):
    capture_options = [
        "-v",
        "error",
        "-f",
        "x11grab",
        "-i",
        display["DISPLAY"],
        "-frames:v",
        "1",
        "-f",
        "image2",
        "-c",
        "bmp",
        "-",
    ]
    content = subprocess.run(
        [require_program("ffmpeg"), *capture_options], capture_output=True, check=True
    ).stdout
    screen = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    return np.ptp(screen, axis=2).mean() if screen.std() > 20 else np.nan


@pytest.mark.parametrize("fullscreen", [False, True])
def test_window_shows_video_and_handles_keys(tmp_path, display, fullscreen):
    def press_key(key):
        subprocess.run(
            [require_program("xdotool"), "mousemove", "500", "400", "key", key], env=display, check=True
        )

    cameras = {role: SMALL_CAMERAS[role] for role in ("visible", "thermal")}
    rig = write_rig(tmp_path, cameras, window={"fullscreen": fullscreen, "view": "visible"}, rtsp={"port": 0})
    with start_rtfuse("run", rig, env=display) as (process, _):
        wait_until(lambda: measure_colourfulness(display) > 15)
        press_key("v")
        wait_until(lambda: measure_colourfulness(display) < 1)
        press_key("q")
        assert process.wait(30) == 0


def test_missing_display_is_reported(tmp_path, cli):
    environment = {name: value for name, value in os.environ.items() if name != "DISPLAY"} | {
        "SDL_VIDEODRIVER": "x11"
    }
    assert (
        "cannot open a window" in cli("run", write_rig(tmp_path, window={}), status=2, env=environment).stderr
    )
