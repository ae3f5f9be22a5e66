"""The sink contract: `write` never blocks or raises, queues are bounded, and closing frees resources."""

import socket
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from rtfuse.config.outputs import PublishConfig, RecordConfig, RtspConfig
from rtfuse.encode.encoder import Encoder
from rtfuse.errors import RtfuseError
from rtfuse.frame import Packet
from rtfuse.outputs.publish.publisher import Publisher
from rtfuse.outputs.record.directory import RecordingDirectory
from rtfuse.outputs.record.raw import RawRecorder
from rtfuse.outputs.record.video import VideoRecorder
from rtfuse.outputs.rtsp.server import RtspServer
from rtfuse.pipeline.health import HealthTracker
from rtfuse.runtime.channels import Channel
from rtfuse.schema import RigSnapshot
from tests.support.outputs import (
    PERIOD_NS,
    X264,
    encode_numbered_packets,
    make_fused_frame,
    make_numbered_image,
)
from tests.support.waiting import wait_until

LARGE_IMAGE = make_numbered_image(0, (1024, 1024))


def iter_frames(item_count):
    return (make_fused_frame(LARGE_IMAGE, index * PERIOD_NS) for index in range(item_count))


def iter_packets(item_count):
    keyframe = encode_numbered_packets(1, (640, 512), noise=150)[0]
    return (Packet(keyframe.data, index * PERIOD_NS, True, keyframe.size_wh) for index in range(item_count))


def ignore_keyframe_request():
    pass


@pytest.fixture(params=["encoder", "rtsp", "video", "raw", "publisher"])
def case(request, tmp_path):
    health, record_config = HealthTracker(), RecordConfig(dir=tmp_path)
    with RecordingDirectory(record_config, health) as directory, socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        target = PublishConfig(url=f"rtsp://127.0.0.1:{closed_port.getsockname()[1]}/box")
        encoder = Encoder(X264, health, Channel())
        encoder.packets.subscribe(lambda _: None)
        sink, iter_items, job_method_name = {
            "encoder": (encoder, iter_frames, "_process_job"),
            "rtsp": (
                RtspServer(RtspConfig(port=0), None, health, ignore_keyframe_request),
                iter_packets,
                "_broadcast_packet",
            ),
            "video": (
                VideoRecorder(record_config, directory, health, ignore_keyframe_request),
                iter_packets,
                "_process_job",
            ),
            "raw": (
                RawRecorder(record_config, directory, health, RigSnapshot()),
                lambda item_count: (frame.sources for frame in iter_frames(item_count)),
                "_process_job",
            ),
            "publisher": (
                Publisher(target, health, ignore_keyframe_request, "publish.1"),
                iter_packets,
                "_process_job",
            ),
        }[request.param]
        yield SimpleNamespace(
            sink=sink, iter_items=iter_items, job_method_name=job_method_name, health=health
        )


def list_open_descriptors():
    return {path.name for path in Path("/proc/self/fd").iterdir() if path.exists()}


def test_close_stops_threads_closes_files_and_ignores_later_writes(case):
    threads, descriptors = set(threading.enumerate()), list_open_descriptors()
    with case.sink as sink:
        for item in case.iter_items(3):
            sink.write(item)
    for item in case.iter_items(3):
        sink.write(item)
    wait_until(lambda: set(threading.enumerate()) <= threads and list_open_descriptors() <= descriptors)
    assert case.health.failure is None


def test_blocked_sink_counts_drops_and_can_be_closed(case, monkeypatch):
    unblock = threading.Event()
    monkeypatch.setattr(case.sink, case.job_method_name, lambda _: unblock.wait())
    with ExitStack() as stack:
        stack.callback(unblock.set)
        with case.sink as sink:
            for item in case.iter_items(1000):
                sink.write(item)
    assert 700 < sum(case.health.dropped.values()) < 1000


def test_exception_on_sink_thread_reaches_reporter(case, monkeypatch):
    monkeypatch.setattr(case.sink, case.job_method_name, lambda _: 1 / 0)
    with case.sink as sink:
        for item in case.iter_items(3):
            sink.write(item)
        assert isinstance(wait_until(lambda: case.health.failure), ZeroDivisionError)


def test_system_exit_on_sink_thread_is_a_failure_and_an_alarm(case, monkeypatch):
    monkeypatch.setattr(case.sink, case.job_method_name, lambda _: sys.exit(0))
    with case.sink as sink:
        for item in case.iter_items(3):
            sink.write(item)
        assert isinstance(wait_until(lambda: case.health.failure), RtfuseError)
    assert "SystemExit" in case.health.alarms["failure"]
