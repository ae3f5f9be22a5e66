"""The faults that the soak injects. Each is a context manager, active for the length of its block."""

import dataclasses
import os
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from unittest import mock

import numpy as np

import rtfuse
from rtfuse.config.cameras import SimulatedCamera
from rtfuse.drivers.simulated import SimulatedSource
from rtfuse.frame import ROLES
from rtfuse.outputs.record.directory import Segment

CAMERA = SimulatedCamera(kind="simulated")
DAY_S = 86400
THROTTLED_PERIOD_S = 0.4

active_faults: dict[str, str] = {}
exposure_counts: Counter[str] = Counter()


@dataclasses.dataclass(frozen=True)
class Fault:
    inject: Callable[[], AbstractContextManager]
    expected_alarm: str | None = None
    """The fault is prolonged until this alarm is raised."""


class FaultyCamera(SimulatedSource):
    """The simulator as a plug-in driver, so that the pipeline treats it as hardware."""

    def __init__(self, role, config):
        super().__init__(role, CAMERA)
        self.role, self.previous_frame = role, None

    def __enter__(self):
        if active_faults.get(self.role) == "unplugged":
            raise rtfuse.DeviceLost("not found")
        return super().__enter__()

    def read(self, timeout_s):
        fault = active_faults.get(self.role)
        if fault == "unplugged":
            raise rtfuse.DeviceLost("unplugged")
        if fault == "silent":
            return time.sleep(timeout_s)
        if fault == "throttled":
            time.sleep(THROTTLED_PERIOD_S - time.monotonic() % THROTTLED_PERIOD_S)
        if (frame := super().read(timeout_s)) is None:
            return None
        exposure_counts[self.role] += (
            frame.sequence - self.previous_frame.sequence if self.previous_frame else 1
        )
        if fault == "frozen" and self.previous_frame:
            frame = dataclasses.replace(frame, pixels=self.previous_frame.pixels)
        self.previous_frame = frame
        if fault == "corrupt" and frame.sequence % 3 == 0:
            raise rtfuse.FrameDropped("incomplete")
        if fault == "corrupt" and frame.sequence % 3 == 1:
            return dataclasses.replace(frame, pixels=frame.pixels * 199)
        if fault == "lossy" and frame.sequence % 2:
            raise rtfuse.FrameDropped("incomplete")
        if fault == "black":
            return dataclasses.replace(frame, pixels=np.zeros_like(frame.pixels))
        if fault == "resized":
            pixels = frame.pixels[:400, :600].copy()
            return dataclasses.replace(
                frame, pixels=pixels, stream=dataclasses.replace(self.info, size_wh=(600, 400))
            )
        return frame


@contextmanager
def inject_camera_fault(role, fault):
    active_faults[role] = fault
    yield
    del active_faults[role]


@contextmanager
def throttle_cameras():
    """Make the cameras deliver together and slowly, so that the queues are empty between two frames."""
    active_faults.update(dict.fromkeys(ROLES, "throttled"))
    yield
    active_faults.clear()


@contextmanager
def fill_disk(directory):
    with suppress(OSError), (directory / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 20))
    yield
    (directory / "filler").unlink()


@contextmanager
def suspend_process(client):
    client.send_signal(signal.SIGSTOP)
    yield
    client.send_signal(signal.SIGCONT)


@contextmanager
def run_process(*command):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def saturate_cpu():
    with ExitStack() as busy_processes:
        for _ in range(4 * os.cpu_count()):
            busy_processes.enter_context(run_process("sh", "-c", "while :; do :; done"))
        yield


@contextmanager
def step_clock(offset_s):
    """Offset the wall clock in this process. The system clock is unchanged."""
    real_time_ns = time.time_ns
    with (
        mock.patch("time.time_ns", lambda: real_time_ns() + round(offset_s * 1e9)),
        mock.patch("time.time", lambda: real_time_ns() / 1e9 + offset_s),
    ):
        yield


@contextmanager
def stall_disk():
    resume_event, append = threading.Event(), Segment.append
    with mock.patch.object(Segment, "append", lambda *args: resume_event.wait() and append(*args)):
        try:
            yield
        finally:
            resume_event.set()


@contextmanager
def mount_read_only(directory):
    """Use a bind mount, since a file system with a file open for writing cannot be remounted."""
    subprocess.run(["mount", "--bind", "-o", "ro", directory, directory], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@contextmanager
def break_log(fault, directory):
    """Make writes to standard output and error fail, while the recorder and a camera have alarms to log."""
    time.sleep(0.1)  # for the queued progress line
    with ExitStack() as stack:
        if fault == "full":
            broken_descriptor = os.open("/dev/full", os.O_WRONLY)
        else:
            read_descriptor, broken_descriptor = os.pipe()
            os.close(read_descriptor)
        stack.callback(os.close, broken_descriptor)
        for descriptor in (1, 2):
            stack.callback(os.close, saved_descriptor := os.dup(descriptor))
            stack.callback(os.dup2, saved_descriptor, descriptor)
            os.dup2(broken_descriptor, descriptor)
        with mount_read_only(directory), inject_camera_fault("thermal", "unplugged"):
            yield


def make_faults(directory, client):
    """Return every fault by name, for a rig that records in `directory` and streams to `client`."""
    faults = {
        f"{role} {fault}": Fault(partial(inject_camera_fault, role, fault))
        for role in ROLES
        for fault in ("unplugged", "silent", "corrupt", "frozen", "resized")
    }
    return faults | {
        "black camera": Fault(partial(inject_camera_fault, "visible", "black"), "visible.blank"),
        "half the frames corrupt": Fault(partial(inject_camera_fault, "visible", "lossy"), "visible.corrupt"),
        "full disk": Fault(partial(fill_disk, directory)),
        "stalled disk": Fault(stall_disk, "record.stall"),
        "read-only disk": Fault(partial(mount_read_only, directory), "record"),
        "log closed": Fault(partial(break_log, "closed", directory), "record"),
        "log on a full disk": Fault(partial(break_log, "full", directory), "record"),
        "stalled client": Fault(partial(suspend_process, client)),
        "cpu saturated": Fault(saturate_cpu),
        "clock a year ahead": Fault(partial(step_clock, 365 * DAY_S)),
        "clock a day back": Fault(partial(step_clock, -DAY_S)),
        "clock in 1970": Fault(lambda: step_clock(DAY_S - time.time())),
    }
