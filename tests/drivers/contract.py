"""The checks of the source contract. Each takes a factory that returns an unopened source."""

import time
from contextlib import suppress
from itertools import pairwise

import numpy as np
import psutil

from rtfuse.errors import FrameDropped
from tests.drivers.peers import read_next_frame
from tests.support.waiting import wait_until


def check_frames_match_info_and_are_ordered_and_owned(make_source):
    opened_ns = time.monotonic_ns()
    with make_source() as source:
        info, frames, copies = source.info, [], []
        for _ in range(8):
            frames.append(read_next_frame(source))
            assert opened_ns <= frames[-1].captured_ns <= time.monotonic_ns()
            copies.append(frames[-1].pixels.copy())
    channels = {"bgr": (3,), "polar_angles": (4,)}.get(info.pixel_format, ())
    assert info.rate_hz > 0
    for frame, copy in zip(frames, copies, strict=True):
        assert (frame.stream.size_wh, frame.stream.pixel_format) == (info.size_wh, info.pixel_format)
        assert frame.pixels.shape == (*info.size_wh[::-1], *channels)
        assert frame.pixels.dtype == (np.uint8 if info.bit_depth == 8 else np.uint16)
        assert frame.pixels.max() < 2**info.bit_depth
        assert frame.pixels.flags.c_contiguous
        assert not frame.pixels.flags.writeable
        assert np.array_equal(frame.pixels, copy), "the frame's memory was reused"
    for previous, current in pairwise(frames):
        assert previous.sequence < current.sequence
        assert previous.captured_ns < current.captured_ns


def check_reopening_leaks_no_resources(make_source):
    def open_and_interrupt():
        with suppress(KeyboardInterrupt), make_source() as source:
            read_next_frame(source)
            with suppress(FrameDropped):
                source.read(0)
            raise KeyboardInterrupt

    def count_resources():
        return np.array([process.num_fds(), process.num_threads()])

    process = psutil.Process()
    open_and_interrupt()  # warm up: libraries start their thread pools
    initial_counts = count_resources()
    open_and_interrupt()
    open_and_interrupt()
    wait_until(lambda: all(count_resources() <= initial_counts))


CHECKS = [check_frames_match_info_and_are_ordered_and_owned, check_reopening_leaks_no_resources]
