"""The temporal stability of the generator and of the Laplacian baseline on real video clips."""

from collections import defaultdict

import cv2
import numpy as np

import rtfuse
from benchmarks.fusion_quality import fuse_thermal
from benchmarks.harness import get_data_directory, print_report
from rtfuse.evaluate.baseline import fuse_laplacian_baseline
from rtfuse.evaluate.metrics import compute_flicker
from rtfuse.formats.video import VideoReader
from rtfuse.frame import Image8
from rtfuse.imaging.colour import to_grey

CLIPS = ("plaza", "smoke", "stairs")
STILL_LEVELS = 2
FRAMES_AFTER_CUT = 5

Clip = list[tuple[Image8, Image8]]


def read_clip(name: str) -> Clip:
    readers = (VideoReader(get_data_directory() / "video" / name / f"{kind}.mp4") for kind in ("ir", "vis"))
    return [(to_grey(thermal), to_grey(visible)) for (_, thermal), (_, visible) in zip(*readers, strict=True)]


def find_still_masks(current: tuple[Image8, Image8], previous: tuple[Image8, Image8]) -> dict[str, Image8]:
    """Return masks of where no source changes by more than `STILL_LEVELS`: per pixel, and over 15×15."""
    change = cv2.max(*(cv2.absdiff(a, b) for a, b in zip(current, previous, strict=True)))
    return {
        "still_pixels": (change <= STILL_LEVELS).view(np.uint8),
        "still_regions": (cv2.blur(change, (15, 15)) <= STILL_LEVELS).view(np.uint8),
    }


def measure_stability(clip: Clip, fused: list[Image8]) -> dict[str, float]:
    changes = defaultdict(list)
    for index in range(1, len(clip)):
        change = cv2.absdiff(fused[index], fused[index - 1])
        for name, mask in find_still_masks(clip[index], clip[index - 1]).items():
            changes[f"change_in_{name}"].append(cv2.mean(change, mask)[0])
    statistics = {"flicker": compute_flicker([cv2.mean(image)[0] for image in fused])}
    statistics |= {name: np.mean(values) for name, values in changes.items()}
    return {name: round(float(value), 3) for name, value in statistics.items()}


def measure_shift_and_trail(frame: tuple[Image8, Image8], fused: Image8, variant: str) -> tuple[float, float]:
    """Return how earlier frames changed `fused`, compared with the same pair fused as a still.

    The values are the shift of the mean brightness, and the 99.9th percentile of the remaining difference.
    """
    difference = fused.astype(np.int16) - fuse_thermal(*frame, variant)
    shift = float(difference.mean())
    return round(abs(shift), 1), round(float(np.percentile(np.abs(difference - shift), 99.9)), 1)


def measure_generator(clip: Clip, variant: str) -> dict[str, object]:
    fuser = rtfuse.Fuser(backend="cpu", model=variant)
    fused = [fuser(thermal=thermal, visible=visible) for thermal, visible in clip]
    cut = [(cv2.flip(thermal, -1), cv2.flip(visible, -1)) for thermal, visible in clip[:FRAMES_AFTER_CUT]]
    trails = [
        measure_shift_and_trail(clip[index], fused[index], variant) for index in range(9, len(clip), 10)
    ]
    return {
        **measure_stability(clip, fused),
        "worst_shift_and_trail": np.max(trails, 0).tolist(),
        "shift_and_trail_after_a_cut": [
            measure_shift_and_trail(frame, fuser(thermal=frame[0], visible=frame[1]), variant)
            for frame in cut
        ],
    }


def main() -> None:
    results = {}
    for name in CLIPS:
        clip = read_clip(name)
        results[name] = {
            **{variant: measure_generator(clip, variant) for variant in ("natural", "detail")},
            "laplacian": measure_stability(clip, [fuse_laplacian_baseline(*frame) for frame in clip]),
        }
    print_report(results)


if __name__ == "__main__":
    main()
