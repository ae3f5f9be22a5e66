"""Thermal display: local contrast against CLAHE, `warm-tint` on labelled people, and rendering time."""

import csv
import time
from collections import defaultdict
from functools import partial

import cv2
import numpy as np

import rtfuse
from benchmarks.harness import get_data_directory, print_report
from rtfuse.config import ThermalConfig
from rtfuse.config.operator import PictureConfig
from rtfuse.imaging.colour import to_grey
from rtfuse.imaging.gain import ThermalGain
from rtfuse.imaging.palettes import COLOURS
from rtfuse.imaging.warm_areas import compute_warm_opacity, estimate_surroundings
from rtfuse.processing.rendering import render_image
from rtfuse.runtime.thread_budget import override_thread_budget

BIRD_WING = np.s_[270:330, 285:345]
HALF_OPACITY = 96
LARGE_PERSON_PX = 80


def make_clahe(has_gain):
    """CLAHE with clip limit 3 and 8×8 tiles, after the global gain or after a min-max stretch."""
    clahe, gain = cv2.createCLAHE(3, (8, 8)), ThermalGain()
    if has_gain:
        return lambda counts: clahe.apply(gain.apply(counts))
    return lambda counts: clahe.apply(cv2.normalize(counts, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U))


CONVERTER_FACTORIES = {
    "global gain": lambda: ThermalGain().apply,
    "local contrast": lambda: ThermalGain(local_contrast=ThermalConfig().local_contrast).apply,
    "global gain, CLAHE": partial(make_clahe, True),
    "min-max, CLAHE": partial(make_clahe, False),
}


def measure_cpu_ms(calls):
    """Return the median CPU time of each of `calls`, interleaved."""
    times_s = defaultdict(list)
    for _ in range(60):
        for name, call in calls.items():
            start_s = time.process_time()
            call()
            times_s[name].append(time.process_time() - start_s)
    return {name: round(1000 * float(np.median(values)), 2) for name, values in times_s.items()}


def measure_detail(image):
    """Return the mean magnitude of the band between Gaussians of 1 and 6 pixels, above most noise."""
    fine, coarse = (cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma) for sigma in (1, 6))
    return float(np.abs(fine - coarse).mean())


def measure_halo(make_converter, step_counts):
    """Return the largest change of the ground's level beside an object that is `step_counts` warmer."""
    scene = np.random.default_rng(0).normal(8000, 10, (512, 640))
    scene[:150] = np.linspace(5000, 9500, 640)
    scene[300:420, 290:350] += step_counts
    profile = make_converter()(scene.astype(np.uint16))[330:390].mean(axis=0)
    profile = np.convolve(profile, np.ones(5) / 5, "same")
    return float(np.abs(profile[100:286] - profile[20:60].mean()).max())


def measure_converter(make_converter, drive, bird):
    convert = make_converter()
    images = np.array([convert(counts) for counts in drive])
    flat_scene = np.random.default_rng(0).normal(8000, 5, (512, 640)).astype(np.uint16)
    # A pan over one real frame: each scene point should keep its level.
    convert = make_converter()
    pan = np.array([convert(drive[0][:, x : x + 520].copy())[:, 120 - x : 520 - x] for x in range(0, 120, 4)])
    results = {
        "drive_detail": np.mean([measure_detail(image) for image in images[::5]]),
        "bird_wing_range": np.ptp(np.percentile(make_converter()(bird)[BIRD_WING], (5, 95))),
        "flat_noise": make_converter()(flat_scene).std(),
        "drive_flicker": np.abs(np.diff(images.mean(axis=(1, 2)))).mean(),
        "pan_flicker": np.abs(np.diff(pan.astype(np.float32), axis=0)).mean(),
        "halo_strong": measure_halo(make_converter, 1500),
        "halo_worst": max(
            measure_halo(make_converter, step) for step in (100, 200, 300, 450, 600, 900, 1500)
        ),
    }
    return {name: round(float(value), 2) for name, value in results.items()}


def iter_msrs(directory):
    """Yield each image's group, thermal image, person masks and background mask."""
    for path in sorted((directory / "label").iterdir()):
        labels = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        count, components, stats, _ = cv2.connectedComponentsWithStats((labels == 2).astype(np.uint8))
        people = [components == index for index in range(1, count) if stats[index, cv2.CC_STAT_AREA] > 30]
        yield "msrs", cv2.imread(str(directory / "ir" / f"{path.stem}.jpg"), 0), people, labels == 0


def iter_flir(directory):
    """As `iter_msrs`. A person's mask is the middle half of the box's width."""
    boxes_by_name = defaultdict(list)
    with (directory / "boxes.csv").open() as file:
        for row in csv.DictReader(file):
            boxes_by_name[row["name"]].append(row)
    for name, boxes in boxes_by_name.items():
        thermal = cv2.imread(str(directory / "ir" / f"{name}.jpg"), cv2.IMREAD_GRAYSCALE)
        people, is_background = [], np.ones(thermal.shape, bool)
        for box in boxes:
            left, top, right, bottom = (int(box[key]) for key in ("x0", "y0", "x1", "y1"))
            is_background[top:bottom, left:right] = False
            if box["class"] == "person":
                people.append(np.zeros(thermal.shape, bool))
                people[-1][top:bottom, left + (right - left) // 4 : right - (right - left) // 4] = True
        yield "flir", thermal, people, is_background


def find_warm_pixels(thermal):
    surroundings = cv2.resize(estimate_surroundings(thermal), thermal.shape[::-1])
    return compute_warm_opacity(thermal, surroundings, PictureConfig().warm_threshold) >= HALF_OPACITY


def find_bright_pixels(thermal):
    """The global threshold of rtfuse 0.1, at half its opacity."""
    mean = thermal[::8, ::8].mean()
    return thermal >= mean + 0.65 * max(255 - mean, 32)


def measure_warm_tint(samples):
    """A person is found if a quarter is tinted. The road is the background in the lowest quarter."""
    scores = defaultdict(lambda: defaultdict(list))
    for group, thermal, people, is_background in samples:
        road = np.s_[-len(thermal) // 4 :]
        for name, find_pixels in (("surroundings", find_warm_pixels), ("global", find_bright_pixels)):
            is_tinted, score = find_pixels(thermal), scores[f"{group}, {name}"]
            score["background"].append(is_tinted[is_background].mean())
            score["road"].append(is_tinted[road][is_background[road]].mean())
            for mask in people:
                size = "large" if mask.any(axis=1).sum() >= LARGE_PERSON_PX else "small"
                score[f"{size}_people"].append(is_tinted[mask].mean() >= 0.25)
    return {
        name: {key: f"{100 * np.mean(values):.1f}% of {len(values)}" for key, values in score.items()}
        for name, score in scores.items()
    }


def time_rendering(counts, visible):
    with rtfuse.Fuser("blend", kelvin_per_count=0.1) as fuser:
        frame = fuser.process_frame(thermal=counts, visible=visible)
    configs = {name: PictureConfig(palette=name) for name in ("white-hot", "ironbow", "warm-tint")}
    configs["ironbow with scale"] = PictureConfig(palette="ironbow", colour_scale=True)
    calls = {name: partial(render_image, frame, config) for name, config in configs.items()}
    calls["cv2.applyColorMap"] = lambda: cv2.applyColorMap(to_grey(frame.fused), COLOURS["ironbow"][:, None])
    return measure_cpu_ms(calls)


def main():
    data = get_data_directory()
    cv2.setNumThreads(1)
    drive = [
        cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in sorted((data / "thermal16/drive").iterdir())
    ]
    bird = cv2.imread(str(data / "thermal16/stills/IR_2412.png"), cv2.IMREAD_UNCHANGED)
    visible = cv2.imread(str(min((data / "irvis/flir/train/vis").iterdir())))
    factories = CONVERTER_FACTORIES.items()
    with override_thread_budget(1):
        print_report(
            {
                "contrast": {name: measure_converter(factory, drive, bird) for name, factory in factories},
                "contrast_cpu_ms": measure_cpu_ms(
                    {name: partial(factory(), drive[0]) for name, factory in factories}
                ),
                "warm_tint": measure_warm_tint(iter_msrs(data / "irvis/msrs/train"))
                | measure_warm_tint(iter_flir(data / "irvis/flir/train")),
                "rendering_cpu_ms": time_rendering(drive[0], visible),
            }
        )


if __name__ == "__main__":
    main()
