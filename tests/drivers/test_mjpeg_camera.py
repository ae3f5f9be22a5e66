"""A rig with an MJPEG camera, which declares neither a frame rate nor timestamps."""

import cv2
import numpy as np
import pytest

import rtfuse
from tests.support.mjpeg import serve_mjpeg
from tests.support.rigs import write_rig
from tests.support.waiting import wait_until

JPEG = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8))[1].tobytes()


def open_mjpeg_rig(directory, camera, **sections):
    cameras = {"thermal": {"kind": "stream", "url": camera.url}}
    return rtfuse.open_rig(write_rig(directory, cameras, fusion={"method": "blend"}, **sections))


@pytest.mark.parametrize("status", [401, 403])
def test_rig_starts_while_the_camera_refuses_and_the_camera_joins_later(tmp_path, status):
    with serve_mjpeg(lambda _: JPEG, 50, status) as camera, open_mjpeg_rig(tmp_path, camera) as rig:
        assert "rejects the user or password" in wait_until(lambda: rig.status()["alarms"].get("thermal"))
        camera.status = 200
        wait_until(lambda: rig.status()["healthy"])


def test_slow_camera_is_recorded_into_one_file(tmp_path):
    with (
        serve_mjpeg(lambda _: JPEG, 10) as camera,
        open_mjpeg_rig(tmp_path, camera, record={"dir": "out"}) as rig,
    ):
        wait_until(lambda: rig.status()["frames_encoded"] > 20)
    assert len(list(tmp_path.glob("out/*.mp4"))) == 1
