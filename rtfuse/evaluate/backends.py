"""Timing one fusion method on every available back end, including host-to-device transfers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rtfuse.errors import RtfuseError
from rtfuse.evaluate.timing import time_interleaved
from rtfuse.frame import format_size
from rtfuse.infer.backends import GPU_BACKENDS, open_transfer_runner
from rtfuse.infer.validation import fill_test_pattern
from rtfuse.processing.fuser import Fuser
from rtfuse.protocols import Backend


def make_sample_images(
    size_wh: tuple[int, int], modalities: Iterable[str], colour: bool = False
) -> dict[str, Any]:
    """Return test-pattern keyword arguments for a `Fuser`: `visible` and each of `modalities`."""
    plane = np.empty(size_wh[::-1], np.uint8)
    visible = np.empty((*plane.shape, 3), np.uint8) if colour else plane
    return dict(fill_test_pattern({"visible": visible, **dict.fromkeys(modalities, plane)}))


def time_backends(
    method: str = "generator",
    size_wh: tuple[int, int] = (1224, 1024),
    seconds: float = 1.0,
    model: Path | None = None,
    vgg: str | Path | None = None,
) -> dict[str, Any]:
    """Return JSON-ready timings of a grey pair on each back end, or why it is unavailable.

    A GPU entry also has `transfers`: the time to upload the pair and download one image with no compute.
    """
    images = make_sample_images(size_wh, ["dolp" if method == "polar-net" else "thermal"])
    entries: dict[str, dict[str, Any]] = {}
    calls: dict[str, Callable[[], object]] = {}
    backends: tuple[Backend, ...] = ("cpu", *GPU_BACKENDS)
    with ExitStack() as stack:
        for backend in backends:
            try:
                fuser = stack.enter_context(Fuser(method, backend, model, vgg))
                fuser(**images)  # the first call builds and verifies an engine
                entries[backend] = {"backend": fuser.backend}
                if backend != "cpu":
                    transfer_runner, entries[backend]["device"] = open_transfer_runner(backend, images)
                    calls[f"{backend} transfers"] = partial(
                        stack.enter_context(closing(transfer_runner)).run, images
                    )
                calls[backend] = partial(fuser, **images)
            except RtfuseError as error:
                if backend == "cpu":
                    raise
                entries[backend] = {"missing": str(error)}
        times = time_interleaved(calls, seconds)
    for name, entry in entries.items():
        entry.update(times.get(name, {}))
        if transfer_times := times.get(f"{name} transfers"):
            entry.update(
                transfers=transfer_times, times_transfers=round(entry["p50_ms"] / transfer_times["p50_ms"], 2)
            )
    return {"method": method, "size": format_size(size_wh), "backends": entries}
