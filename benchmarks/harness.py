"""Functions that the benchmarks share. Run each from the checkout as `python -m benchmarks.NAME`."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rtfuse.evaluate.timing import describe_machine


def get_data_directory() -> Path:
    directory = os.environ.get("RTFUSE_DATA")
    if not directory or not Path(directory).is_dir():
        sys.exit("this benchmark needs the data sets: set RTFUSE_DATA to its directory")
    return Path(directory).resolve()


def make_ffmpeg_command(url: str, transport: str = "tcp") -> list[str]:
    """Return a command that reads an RTSP stream without decoding it."""
    return ["ffmpeg", "-v", "quiet", "-rtsp_transport", transport, "-i", url, "-c", "copy", "-f", "null", "-"]


def measure_cpu_ms(function: Callable[[], object], repeat_count: int = 30) -> float:
    """Return the median CPU time of `function` over all threads, which other load affects little."""
    function()
    times_ms = []
    for _ in range(repeat_count):
        start_s = time.process_time()
        function()
        times_ms.append(1000 * (time.process_time() - start_s))
    return round(statistics.median(times_ms), 2)


def print_report(results: dict[str, object]) -> None:
    """Print the results as JSON, with the machine that they came from."""
    print(json.dumps({**results, "machine": describe_machine()}, indent=2))
