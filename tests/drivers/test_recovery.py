"""Recovery of the real pipeline when a GigE camera or an RTSP camera is killed and restarted."""

import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest

import rtfuse
from tests.drivers.peers import RTSP_URL, RtspCamera, StockCamera, VethCamera, run_ip
from tests.support.waiting import call_on_timeout, wait_until

RIG = f"""
[cameras.visible]
kind = "aravis"
serial = "GV01"
region = [0, 0, 320, 240]
exposure_us = 4000
rate_hz = 30

[cameras.thermal]
kind = "stream"
url = "{RTSP_URL}"
password_env = "CAMERA_PASSWORD"

[fusion]
method = "blend"
registered = true
"""


@pytest.fixture
def rtsp(network, tmp_path, clips, password):
    (tmp_path / "rig.toml").write_text(RIG)
    return RtspCamera(tmp_path, clips["h264"])


def wait_for_frame(rig, lost_role=None, timeout_s=30):
    """Wait for a frame in which only `lost_role` is stale, and return the elapsed seconds and the frame."""
    started_ns = time.monotonic_ns()
    with call_on_timeout(rig.stop, timeout_s):  # ends the iteration even if no frame arrives
        for frame in rig:
            live = frame.sources.live
            is_new = all(source.raw.captured_ns > started_ns for source in live.values())
            if live.keys() == {"visible", "thermal"} - {lost_role} and is_new:
                assert (lost_role or "") in frame.notice.lower()
                assert bool(lost_role) == bool(frame.notice)
                return (time.monotonic_ns() - started_ns) / 1e9, frame
    raise AssertionError(f"no frame with {lost_role=} within {timeout_s} s: {rig.status()}")


def run_fault_cycle(rig, role, inject_fault, clear_fault):
    """Return the seconds from the fault to its notice, and from clearing it to the camera's next frame."""
    inject_fault()
    detection_s, _ = wait_for_frame(rig, lost_role=role)
    clear_fault()
    recovery_s, frame = wait_for_frame(rig)
    visible = frame.sources.frames["visible"].raw
    assert visible.pixels.shape == (240, 320)  # the camera restarts at 512×512
    assert visible.stream.settings["ExposureTime"] == 4000
    return detection_s, recovery_s


def is_release_pending():
    return any(thread.name == "rtfuse-release" for thread in threading.enumerate())


def measure_resources():
    """Return the thread count, the descriptor count and the resident memory in MiB."""
    wait_until(lambda: not is_release_pending())
    process = psutil.Process()
    return process.num_threads(), process.num_fds(), process.memory_info().rss / 2**20


def restart_after(peer, delay_s):
    time.sleep(delay_s)
    peer.start()


def test_cameras_that_are_absent_at_start_or_killed_recover(rtsp, tmp_path):
    with rtfuse.open_rig(tmp_path / "rig.toml") as rig, StockCamera() as gige:
        wait_for_frame(rig, lost_role="thermal")
        with rtsp:
            wait_for_frame(rig)
            for _ in range(2):
                run_fault_cycle(rig, "visible", gige.kill, gige.start)
                run_fault_cycle(rig, "thermal", rtsp.kill, rtsp.start)
            assert rig.status()["cameras"]["visible"]["opened"] >= 3


@pytest.mark.slow
def test_link_loss_and_a_frozen_sender_block_neither_the_other_camera_nor_shutdown(rtsp, tmp_path):
    def restore_link():
        time.sleep(4)  # exceeds the heartbeat timeout, after which the camera releases control
        run_ip("link set cable up")

    with rtsp, VethCamera() as gige:
        with rtfuse.open_rig(tmp_path / "rig.toml") as rig:
            wait_for_frame(rig)
            run_fault_cycle(rig, "visible", lambda: run_ip("link set cable down"), restore_link)
            rtsp.freeze()
            wait_for_frame(rig, lost_role="thermal")
            wait_until(lambda: not is_release_pending())
            gige.freeze()
        assert is_release_pending(), "shutdown waited until Aravis gave up on the frozen camera"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_fifty_restarts_of_each_camera_leak_no_resources(rtsp, tmp_path):
    """With `-s`, this prints the recovery times for docs/results.md."""
    times_s = {"visible": [], "thermal": []}
    delays_s = np.random.default_rng(0).uniform(0, 2, 50)  # samples every phase of the retry period
    with rtsp, StockCamera() as gige, rtfuse.open_rig(tmp_path / "rig.toml") as rig:
        wait_for_frame(rig)
        for index, delay_s in enumerate(delays_s):
            for role, peer in (("visible", gige), ("thermal", rtsp)):
                restart = partial(restart_after, peer, delay_s)
                times_s[role].append(run_fault_cycle(rig, role, peer.kill, restart))
            if index == 4:
                before = measure_resources()
        after = measure_resources()
    print(f"\nthreads, descriptors, MB: {before} after 5 cycles, {after} after 50")
    for role, cycle_times_s in times_s.items():
        median_s, max_s = np.median(cycle_times_s, 0).round(2), np.max(cycle_times_s, 0).round(2)
        print(f"{role} (detection, recovery) s: median {median_s}, max {max_s}")
    assert after[0] <= before[0]
    assert after[1] <= before[1]
    assert after[2] < before[2] + 10
