"""The duration of one `Fuser` call on the CPU: the generator, `pyramid` and the plain Laplacian baseline."""

from functools import partial

import cv2

import rtfuse
from benchmarks.harness import get_data_directory, print_report
from rtfuse.evaluate.baseline import fuse_laplacian_baseline
from rtfuse.evaluate.timing import keep_allocator_warm, measure_medians_ms
from rtfuse.formats.images import list_images, read_image
from rtfuse.frame import format_size
from rtfuse.imaging.colour import to_grey
from rtfuse.runtime.thread_budget import count_usable_cores, set_thread_budget

SIZES_WH = ((160, 120), (640, 512), (1280, 1024), (1920, 1080))


def time_methods(size_wh: tuple[int, int]) -> dict[str, object]:
    """Time every method on one MSRS pair resized to `size_wh`. The inputs are grey unless named otherwise."""
    directory = get_data_directory() / "irvis/msrs/test"
    thermal, colour = (
        cv2.resize(read_image(list_images(directory / camera)[0]), size_wh) for camera in ("ir", "vis")
    )
    grey, dolp = to_grey(colour), cv2.flip(thermal, 0)

    def bind_fuser(method: str, **inputs: object) -> partial:
        return partial(rtfuse.Fuser(method, "cpu"), thermal=thermal, **inputs)

    calls = {
        "laplacian": partial(fuse_laplacian_baseline, thermal, grey),
        "pyramid": bind_fuser("pyramid", visible=grey),
        "generator": bind_fuser("generator", visible=grey),
        "generator, detail": partial(
            rtfuse.Fuser(backend="cpu", model="detail"), thermal=thermal, visible=grey
        ),
        "generator, colour": bind_fuser("generator", visible=colour),
        "generator, three-way": bind_fuser("generator", visible=grey, dolp=dolp),
    }
    medians_ms = measure_medians_ms(calls, seconds=0.5)
    return {
        "p50_ms": medians_ms,
        "speed_up_over_laplacian": {
            method: round(medians_ms["laplacian"] / medians_ms[method], 2)
            for method in ("pyramid", "generator")
        },
    }


def main() -> None:
    keep_allocator_warm()
    results = {}
    for thread_count in sorted({1, count_usable_cores()}):
        set_thread_budget(thread_count)
        cv2.setNumThreads(thread_count)
        results[f"{thread_count} thread(s)"] = {format_size(size): time_methods(size) for size in SIZES_WH}
    print_report(results)


if __name__ == "__main__":
    main()
