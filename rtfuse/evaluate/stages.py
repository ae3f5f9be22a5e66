"""Timing each stage of the live pipeline on simulated frames."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import cv2

from rtfuse.config import ThermalConfig
from rtfuse.config.outputs import EncoderConfig
from rtfuse.config.polar import PolarConfig
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.encode.selection import open_codec, select_encoder
from rtfuse.encode.yuv import YuvConverter, get_even_size
from rtfuse.evaluate.baseline import fuse_laplacian_baseline
from rtfuse.evaluate.timing import time_interleaved
from rtfuse.formats.video import DEFAULT_RATE_HZ
from rtfuse.frame import Frame, Pixels, StreamInfo, format_size
from rtfuse.imaging.colour import to_grey
from rtfuse.imaging.gain import ThermalGain
from rtfuse.imaging.polar import PolarPreprocessor, stokes
from rtfuse.processing.fuser import Fuser

_Calls = dict[str, Callable[[], object]]


def time_fusion(
    method: str, size_wh: tuple[int, int], seconds: float, model: Path | None = None, vgg: str | None = None
) -> dict[str, Any]:
    """Time `Fuser` on the CPU and the Laplacian baseline, on one grey pair of `size_wh`."""
    base: Pixels = cv2.resize(to_grey(SimulatedScene("visible").render(0)), size_wh)
    secondary: Pixels = cv2.resize(ThermalGain().apply(SimulatedScene("thermal").render(0)), size_wh)
    pair: dict[str, Any] = {"visible": base, "dolp" if method == "polar-net" else "thermal": secondary}
    with Fuser(method, "cpu", model, vgg) as fuser:
        calls: _Calls = {
            method: partial(fuser, **pair),
            "baseline": partial(fuse_laplacian_baseline, base, secondary),
        }
        times = time_interleaved(calls, seconds)
    ratio = times["baseline"]["p50_ms"] / times[method]["p50_ms"]
    return {"size": format_size(size_wh), **times, "times_baseline": round(ratio, 2)}


def time_stages(seconds: float) -> dict[str, dict[str, float]]:
    """Time thermal gain, polarization preprocessing and encoding, at typical camera resolutions."""
    mosaic, counts = SimulatedScene("polar").render(0), SimulatedScene("thermal").render(0)
    frame = Frame(mosaic, StreamInfo.from_pixels(mosaic, DEFAULT_RATE_HZ), 0, 0)
    calls: _Calls = {
        "thermal gain, 640x512": partial(
            ThermalGain(local_contrast=ThermalConfig().local_contrast).apply, counts
        ),
        "polar preprocessing, 2448x2048": partial(PolarPreprocessor(PolarConfig()), frame),
    }
    for demosaic in ("half", "bilinear", "adaptive"):
        calls[f"stokes {demosaic}, 2448x2048"] = partial(
            stokes, mosaic, demosaic, out=stokes(mosaic, demosaic)
        )

    scene = SimulatedScene("visible")
    images = cycle([scene.render(step / 30) for step in (*range(10), *range(8, 0, -1))])
    converter, (config, _) = YuvConverter(get_even_size(next(images))), select_encoder(EncoderConfig())
    with closing(open_codec(config, converter.size_wh, Fraction(DEFAULT_RATE_HZ))) as codec:
        calls[f"encode {config.kind}, 1280x1024"] = lambda: codec.encode(
            converter.convert_image(next(images)), 0, False
        )
        return time_interleaved(calls, seconds)
