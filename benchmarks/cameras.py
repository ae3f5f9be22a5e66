"""The cost of reading a 2448×2048 frame against one memcpy, and of 12-bit unpacking against NumPy.

Reading is measured as the CPU time of the camera's thread, with recent frames retained as in the pipeline.
Arena is the tests' fake SDK, whose small overhead is included. Aravis is the real library and protocol; its
receiving thread is not counted. That part needs root or `unshare -rn`.
"""

import ctypes
import itertools
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import print_report
from rtfuse.evaluate.timing import keep_allocator_warm, time_interleaved
from rtfuse.imaging.packed import unpack12
from rtfuse.runtime.thread_budget import set_thread_budget
from tests.drivers import peers
from tests.drivers.packing import pack12
from tests.support.netns import enter_private_network

SIZE_WH = (2448, 2048)
FRAME_COUNT = 60
RETAINED_FRAME_COUNT = 3


def measure_cpu_ms(call):
    started_ns = time.thread_time_ns()
    call()
    return (time.thread_time_ns() - started_ns) / 1e6


def time_reading(**keys):
    """Alternate reads and copies. The copy cycles through as many prefaulted buffers as the reader."""
    set_thread_budget(1)
    with peers.create_source("polar", serial="221", **keys) as camera:
        retained = deque([peers.read_next_frame(camera)], maxlen=RETAINED_FRAME_COUNT)
        frame_bytes = retained[0].pixels.nbytes
        buffers = itertools.cycle(
            [
                (np.ones(frame_bytes, np.uint8), np.ones(frame_bytes, np.uint8))
                for _ in range(RETAINED_FRAME_COUNT + 1)
            ]
        )
        times = [
            (
                measure_cpu_ms(lambda: retained.append(peers.read_next_frame(camera))),
                measure_cpu_ms(
                    partial(ctypes.memmove, destination.ctypes.data, source.ctypes.data, frame_bytes)
                ),
            )
            for destination, source in itertools.islice(buffers, FRAME_COUNT)
        ]
    read_ms, memcpy_ms = np.mean(times[10:], axis=0)
    return {
        "read_ms": round(read_ms, 3),
        "memcpy_ms": round(memcpy_ms, 3),
        "ratio": round(read_ms / memcpy_ms, 2),
    }


def time_reading_on_thread(**keys):
    """Run `time_reading` on a worker thread, which uses another malloc arena than the main thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(time_reading, **keys).result()


def unpack_with_numpy(data, packing):
    triples = data.reshape(-1, 3).astype(np.uint16)
    pairs = np.empty((len(triples), 2), np.uint16)
    low, middle, high = triples.T
    pairs[:, 0] = low | (middle & 15) << 8 if packing == "12p" else low << 4 | middle & 15
    pairs[:, 1] = high << 4 | middle >> 4
    return pairs.reshape(SIZE_WH[::-1])


def time_unpacking(packing):
    set_thread_budget(1)
    counts = np.random.default_rng(0).integers(4096, size=SIZE_WH[::-1], dtype=np.uint16)
    data = pack12(counts, packing).ravel()
    candidates = {
        "rtfuse": partial(unpack12, data, SIZE_WH, packing),
        "numpy": partial(unpack_with_numpy, data, packing),
    }
    assert all(np.array_equal(candidate(), counts) for candidate in candidates.values())
    times = time_interleaved(candidates, seconds=0.5)
    return times | {"speedup": round(times["numpy"]["p50_ms"] / times["rtfuse"]["p50_ms"], 1)}


def main():
    keep_allocator_warm()
    sys.path.append(str(Path(peers.__file__).with_name("fake_sdk")))
    from arena_api import bench

    bench.cameras.append(bench.Camera("221", paced=False))
    results = {}
    for depth in ("8", "12p", "16"):
        results[f"arena {depth}"] = time_reading_on_thread(kind="arena", pixel_format=f"PolarizeMono{depth}")
    with (
        enter_private_network(),
        tempfile.TemporaryDirectory() as directory,
        peers.EmulatedCamera(Path(directory)),
    ):
        for depth in ("8", "12p", "16"):
            results[f"aravis {depth}"] = time_reading_on_thread(
                kind="aravis", pixel_format=f"PolarizeMono{depth}", rate_hz=24
            )
    for packing in ("12p", "12Packed"):
        results[f"unpack {packing}"] = time_unpacking(packing)
    print_report(results)


if __name__ == "__main__":
    main()
