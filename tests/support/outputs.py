"""Images that encode their own frame number, and helpers that feed them to outputs and read them back."""

import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache
from itertools import count
from unittest import mock

import av
import numpy as np

from rtfuse.config import RigConfig
from rtfuse.config.outputs import EncoderConfig, RecordConfig
from rtfuse.encode.selection import open_codec
from rtfuse.encode.yuv import YuvConverter
from rtfuse.frame import Frame, FrameSet, FusedFrame, PreprocessedFrame, StreamInfo
from rtfuse.outputs.record.recorder import Recorder
from rtfuse.outputs.registry import open_outputs
from rtfuse.pipeline.health import HealthTracker
from rtfuse.runtime.channels import Channels
from rtfuse.schema import RigSnapshot, validate_model
from tests.support.waiting import wait_until

RATE_HZ = 30
PERIOD_NS = 10**9 // RATE_HZ
SIZE_WH = (256, 96)
X264 = EncoderConfig(kind="x264")


def make_numbered_image(number, size=SIZE_WH, noise=0):
    """Return a grey image whose top 16 rows encode `number` in binary, as 16 blocks."""
    image = np.random.default_rng(number).integers(100, 101 + noise, size[::-1], dtype=np.uint8)
    image[:16, :256] = np.repeat((number >> np.arange(16) & 1) * 255, 16)
    return image


def read_image_number(image):
    bits = image.reshape(*image.shape[:2], -1)[8, 8:256:16, 0] > 127
    return int(bits @ (1 << np.arange(16)))


def make_fused_frame(pixels, captured_ns, rate_hz=RATE_HZ):
    raw = Frame(pixels, StreamInfo.from_pixels(pixels, Fraction(rate_hz)), 0, captured_ns)
    return FusedFrame(
        pixels=pixels, sequence=0, sources=FrameSet({"visible": PreprocessedFrame(raw, pixels)}, captured_ns)
    )


@cache
def encode_numbered_packets(frame_count, size=SIZE_WH, keyframe_every=10, first_number=0, noise=0):
    """Return the encoded packets of numbered images, one frame period apart."""
    codec, converter = open_codec(X264, size, Fraction(RATE_HZ)), YuvConverter(size)
    return [
        codec.encode(
            converter.convert_image(make_numbered_image(number, size, noise)),
            10**9 + number * PERIOD_NS,
            number % keyframe_every == 0,
        )[0]
        for number in range(first_number, first_number + frame_count)
    ]


def decode_packets(packets):
    decoder = av.CodecContext.create("h264", "r")
    decoder.thread_count = 1
    return [frame for packet in packets for frame in decoder.decode(av.Packet(packet.data))]


def read_video_numbers(path):
    """Return the frame numbers in a video file, which may be truncated."""
    numbers = []
    with av.open(f"file:{path}") as container, suppress(av.InvalidDataError):
        for frame in container.decode(video=0):
            numbers.append(read_image_number(frame.to_ndarray(format="gray")))
    return numbers


class LiveRig:
    """Real outputs that receive numbered images in real time."""

    def __init__(self, outputs, channels, health, size, noise):
        self.outputs, self.channels, self.health = outputs, channels, health
        self.size, self.noise = size, noise
        self.latest_number = 0
        self.stop_event = threading.Event()

    def publish_frames(self):
        for self.latest_number in count():
            image = make_numbered_image(self.latest_number, self.size, self.noise)
            self.channels.fused_frames.publish(make_fused_frame(image, time.monotonic_ns()))
            if self.stop_event.wait(1 / RATE_HZ):
                return


def make_rig_config(**sections):
    return validate_model(RigConfig, {"cameras": {"polar": {"kind": "simulated"}}, **sections}, "rig.toml")


@contextmanager
def open_live_rig(size=SIZE_WH, noise=0, **sections):
    health, channels = HealthTracker(), Channels()
    with open_outputs(make_rig_config(**sections), channels, health, mock.Mock()) as outputs:
        rig = LiveRig(outputs, channels, health, size, noise)
        publisher_thread = threading.Thread(target=rig.publish_frames)
        publisher_thread.start()
        try:
            yield rig
        finally:
            rig.stop_event.set()
            publisher_thread.join()
    assert health.failure is None, repr(health.failure)


@contextmanager
def open_recorder(directory, **options):
    health = HealthTracker()
    with Recorder(RecordConfig(dir=directory, **options), RigSnapshot(), health, lambda: None) as recorder:
        yield recorder, health
        recorder.stop()
        wait_until_idle(recorder)
        wait_until(lambda: not recorder.directory._segments)
    assert health.failure is None


def wait_until_idle(recorder):
    """Wait until the recorder's writers have processed every queued job."""
    for writer in filter(None, (recorder.video, recorder.raw)):
        wait_until(lambda writer=writer: not writer._jobs and writer._condition._waiters)
