"""The metrics against their NumPy and OpenCV reference on one core: speed, and the largest difference."""

import runpy
from functools import partial
from pathlib import Path

import cv2

from benchmarks.harness import get_data_directory, print_report
from rtfuse.evaluate.baseline import fuse_laplacian_baseline
from rtfuse.evaluate.metrics import score
from rtfuse.evaluate.timing import keep_allocator_warm, measure_medians_ms
from rtfuse.formats.images import read_image
from rtfuse.frame import format_size
from rtfuse.imaging.colour import to_grey

SIZES = (320, 256), (640, 480), (1920, 1080)


def get_reference_path(data_directory: Path) -> Path:
    """Return the path of the reference script, which comes with the test data. It lacks only FMI."""
    return data_directory.parent / "tools" / "score.py"


def main() -> None:
    keep_allocator_warm()
    cv2.setNumThreads(1)
    reference = runpy.run_path(str(get_reference_path(get_data_directory())))["score"]
    pair = [
        to_grey(read_image(get_data_directory() / f"irvis/msrs/test/{kind}/00332D.png"))
        for kind in ("ir", "vis")
    ]
    results = {}
    for size in SIZES:
        a, b = (cv2.resize(image, size, interpolation=cv2.INTER_CUBIC) for image in pair)
        images = a, b, fuse_laplacian_baseline(a, b)
        expected, actual = reference(*images), score(*images)
        calls = {
            "reference": partial(reference, *images),
            "rtfuse": partial(score, *images, list(expected)),
            "rtfuse with FMI": partial(score, *images),
        }
        medians_ms = measure_medians_ms(calls, seconds=0.5)
        results[format_size(size)] = {
            "p50_ms": medians_ms,
            "speed_up": round(medians_ms["reference"] / medians_ms["rtfuse"], 1),
            "largest_difference": max(abs(actual[metric] - expected[metric]) for metric in expected),
        }
    print_report(results)


if __name__ == "__main__":
    main()
