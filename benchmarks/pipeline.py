"""End to end: unthrottled polarization against a plain script, and live rigs at their cameras' rates."""

import json
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import polanalyser
import psutil

from benchmarks.harness import get_data_directory, make_ffmpeg_command, print_report
from rtfuse.config.outputs import EncoderConfig
from rtfuse.encode.selection import open_codec
from rtfuse.encode.yuv import YuvConverter
from rtfuse.evaluate.baseline import fuse_laplacian_baseline
from rtfuse.evaluate.timing import keep_allocator_warm
from rtfuse.formats.images import list_images, read_image
from rtfuse.methods.registry import open_method
from rtfuse.processing.processor import FrameProcessor
from rtfuse.processing.rendering import render_frame
from rtfuse.processing.settings import ProcessorSettings
from rtfuse.runtime.prefetch import open_write_queue
from tests.support.rigs import start_rtfuse, write_rig

OUTPUT_WH = (1224, 1024)
RIGS = {
    "polar at 24 fps": {"polar": 24},
    "thermal and visible at 60 fps": {"thermal": 60, "visible": 60},
    "polar at 24, thermal at 60 and visible at 30 fps": {"polar": 24, "thermal": 60, "visible": 30},
}


def make_encoder():
    codec, converter = (
        open_codec(EncoderConfig(kind="x264"), OUTPUT_WH, Fraction(24)),
        YuvConverter(OUTPUT_WH),
    )
    return lambda image: codec.encode(converter.convert_image(image), 0, False)


def run_plain_script(mosaics):
    encode = make_encoder()
    for mosaic in mosaics:
        angles = polanalyser.demosaicing(mosaic, polanalyser.COLOR_PolarMono)
        stokes = polanalyser.calcLinearStokes(angles, np.deg2rad([0, 45, 90, 135]))
        with np.errstate(all="ignore"):
            planes = stokes[..., 0] / 2, 255 * polanalyser.cvtStokesToDoLP(stokes)
        encode(
            fuse_laplacian_baseline(*(cv2.convertScaleAbs(cv2.resize(plane, OUTPUT_WH)) for plane in planes))
        )


def run_processor(mosaics, processor):
    encode = make_encoder()
    with open_write_queue(1) as submit_write:
        for index, mosaic in enumerate(mosaics):
            frames = processor.preprocessor.preprocess_arrays({"polar": mosaic}, index / 24, Fraction(24))
            frame = render_frame(processor.process_frames(frames), processor.settings.picture)
            submit_write(partial(encode, frame.pixels))


def time_polarization_job():
    """Time a real mosaic, panned back and forth by whole cells, through to encoded video."""
    keep_allocator_warm()
    mosaic = read_image(list_images(get_data_directory() / "polar/imx250mzr/test/raw")[0])
    clip = [np.roll(mosaic, 4 * step, axis=1) for step in (*range(5), 3, 2, 1)]
    processor = FrameProcessor(["polar"], ProcessorSettings(), open_method("generator"))
    run_rtfuse = partial(run_processor, processor=processor)
    fps = {}
    for name, job, frame_count in (("plain script", run_plain_script, 24), ("rtfuse", run_rtfuse, 240)):
        job(clip[:2])
        start_s = time.perf_counter()
        job(islice(cycle(clip), frame_count))
        fps[name] = round(frame_count / (time.perf_counter() - start_s), 1)
    return {"fps": fps, "times_plain_script": round(fps["rtfuse"] / fps["plain script"], 1)}


def run_live(rates_hz, seconds):
    """Measure `rtfuse run` on simulated cameras, recording, with ffmpeg reading (not decoding) the stream."""
    with tempfile.TemporaryDirectory() as directory:
        cameras = {role: {"kind": "simulated", "rate_hz": rate} for role, rate in rates_hz.items()}
        rig = write_rig(Path(directory), cameras, rtsp={"port": 0}, record={"dir": "."})
        report_path = Path(directory, "report.json")
        with start_rtfuse("run", rig, "--seconds", seconds, "--report", report_path) as (process, [url]):
            monitored_process, resident_mb = psutil.Process(process.pid), 0.0
            with subprocess.Popen(make_ffmpeg_command(url), stdin=subprocess.DEVNULL):
                monitored_process.cpu_percent()
                for _ in range(seconds - 1):
                    time.sleep(1)
                    resident_mb = max(resident_mb, monitored_process.memory_info().rss / 1e6)
                cores = monitored_process.cpu_percent() / 100
                process.wait()
        status = json.loads(report_path.read_text())
    return {
        **{key: status[key] for key in ("fps", "latency_ms", "fusion_ms", "dropped")},
        "two_periods_ms": round(2000 / max(rates_hz.values()), 1),
        "resident_mb": round(resident_mb),
        "cores": round(cores, 2),
    }


if __name__ == "__main__":
    seconds = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    live = {name: run_live(rates_hz, seconds) for name, rates_hz in RIGS.items()}
    print_report({"live": live, "polarization job": time_polarization_job()})
