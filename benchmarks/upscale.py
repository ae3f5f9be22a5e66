"""Quality and cost of enlarging a small thermal core. The argument is `test` (the default) or `train`."""

import sys

import cv2
import numpy as np

from benchmarks.harness import measure_cpu_ms, print_report
from benchmarks.upscale_pairs import DATASETS, ReducedPair, enlarge_bicubic, iter_reduced_pairs, reduce_image
from rtfuse.frame import Image8, Pixels, get_size_wh
from rtfuse.geometry import get_centre
from rtfuse.imaging.upscale import upscale_thermal
from rtfuse.registration.mapping import CameraMapping, make_resize_matrix, make_similarity_matrix
from rtfuse.registration.warper import Warper
from rtfuse.runtime.thread_budget import set_thread_budget
from tests.support.alignment import make_preprocessed_frame

WINDOW = (13, 13)
THERMAL_SIGMA, VISIBLE_SIGMA = 2, 4


def compute_local_deviation(image: Image8) -> Pixels:
    values = image.astype(np.float32)
    return np.sqrt(np.maximum(cv2.blur(values**2, WINDOW) - cv2.blur(values, WINDOW) ** 2, 0))


def measure_pair(pair: ReducedPair, rng: np.random.Generator) -> dict[str, float]:
    """Return gains in dB over bicubic, the texture that the guide adds, and flicker relative to bicubic's."""
    bicubic, guided = enlarge_bicubic(pair), upscale_thermal(pair.thermal, pair.guide)
    unguided = upscale_thermal(pair.thermal, np.zeros_like(pair.guide))
    bilinear = cv2.resize(pair.thermal, get_size_wh(pair.guide))
    baseline_db = cv2.PSNR(bicubic, pair.expected)
    scores = {
        f"{name}_db": cv2.PSNR(image, pair.expected) - baseline_db
        for name, image in (("guided", guided), ("unguided", unguided), ("bilinear", bilinear))
    }
    is_at_risk = (compute_local_deviation(pair.expected) < 3) & (compute_local_deviation(pair.guide) > 10)
    if is_at_risk.any():
        copied = cv2.absdiff(guided, unguided)[is_at_risk].astype(np.float32)
        scores |= {
            "copied_rms": np.sqrt(np.mean(copied**2)),
            "copied_over_2_percent": 100 * np.mean(copied > 2),
        }
    thermal, guide = (
        np.clip(image + rng.normal(0.5, sigma, image.shape), 0, 255).astype(np.uint8)
        for image, sigma in ((pair.thermal, THERMAL_SIGMA), (pair.guide, VISIBLE_SIGMA))
    )
    noisy_bicubic = enlarge_bicubic(pair._replace(thermal=thermal))
    scores["flicker"] = cv2.norm(upscale_thermal(thermal, guide), guided) / cv2.norm(noisy_bicubic, bicubic)
    return scores


def measure_dataset(dataset: str, split: str, scale: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    step = 1 if split == "test" or dataset == "tno" else 15
    rows = [measure_pair(pair, rng) for pair in iter_reduced_pairs(dataset, split, scale, step)]
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: round(float(np.mean([row[key] for row in rows if key in row])), 2) for key in keys}


def measure_cost(scale: int) -> dict[str, float]:
    """Return the CPU time in ms to bring one thermal frame into a 640x512 output."""
    guide = np.random.default_rng(0).integers(0, 256, (512, 640), np.uint8)
    thermal, size = reduce_image(guide, scale), get_size_wh(guide)
    matrix = make_resize_matrix(size, get_size_wh(thermal))
    resized, rotated = (
        Warper(CameraMapping.from_homography(homography, size, get_size_wh(thermal)))
        for homography in (matrix, make_similarity_matrix(get_centre(size), (3, 2), 0.03, 1) @ matrix)
    )
    return {
        "registered": measure_cpu_ms(
            lambda: resized.warp_frame(make_preprocessed_frame(thermal), True, guide)
        ),
        "calibrated": measure_cpu_ms(
            lambda: rotated.warp_frame(make_preprocessed_frame(thermal), True, guide)
        ),
        "bilinear warp": measure_cpu_ms(lambda: rotated.warp_frame(make_preprocessed_frame(thermal))),
        "cv2.resize bicubic": measure_cpu_ms(
            lambda: cv2.resize(thermal, size, interpolation=cv2.INTER_CUBIC)
        ),
    }


def main() -> None:
    split = sys.argv[1] if len(sys.argv) > 1 else "test"
    cv2.setNumThreads(1)
    set_thread_budget(1)
    print_report(
        {
            f"{scale}x": {
                **{dataset: measure_dataset(dataset, split, scale) for dataset in DATASETS},
                "cpu_ms": measure_cost(scale),
            }
            for scale in (4, 2)
        }
    )


if __name__ == "__main__":
    main()
