"""What an observer gains from each method, and what it takes from the visible image, in colour.

Arguments select the candidates. `--detector` adds person AP, which takes seconds for each image.
"""

import sys
from functools import cache, partial

import cv2
import numpy as np

from benchmarks.fusion_quality import fuse_pyramid, fuse_thermal, fuse_with_zero_dolp
from benchmarks.harness import get_data_directory, print_report
from benchmarks.person_detection import compute_average_precision, detect_people
from rtfuse.evaluate import visibility
from rtfuse.evaluate.people import PersonLabels, read_person_boxes
from rtfuse.formats.images import list_images, read_image
from rtfuse.imaging.colour import to_grey

DATASETS = {"flir": "boxes.csv", "msrs": "label"}
CANDIDATES = {
    "visible": lambda _, visible: visible,
    "thermal": lambda thermal, _: thermal,
    "pyramid": fuse_pyramid,
    "detail": partial(fuse_thermal, variant="detail"),
    "natural": fuse_thermal,
    "three-way": fuse_with_zero_dolp,
}


@cache
def load_scenes(dataset):
    """Return each test scene's thermal image, visible image, person masks and person boxes."""
    directory, scenes = get_data_directory() / "irvis" / dataset / "test", []
    labels_path = directory / DATASETS[dataset]
    labels, boxes = (
        PersonLabels(labels_path),
        read_person_boxes(labels_path) if labels_path.is_file() else None,
    )
    for thermal_path, visible_path in zip(
        *(list_images(directory / name) for name in ("ir", "vis")), strict=True
    ):
        thermal = to_grey(read_image(thermal_path))
        masks = labels.get_masks(thermal_path.stem, thermal)
        rectangles = (cv2.boundingRect(mask.view(np.uint8)) for mask in masks)
        true_boxes = (
            boxes.get(thermal_path.stem, []) if boxes else [(x, y, x + w, y + h) for x, y, w, h in rectangles]
        )
        scenes.append((thermal, read_image(visible_path), masks, true_boxes))
    return scenes


def measure_dataset(fuse, dataset, use_detector=False):
    people, sky_changes, kept_contrasts, detections = [], [], [], []
    for thermal, visible, masks, true_boxes in load_scenes(dataset):
        fused = fuse(thermal, visible)
        people += visibility.measure_people(thermal, visible, fused, masks)
        sky_changes.append(visibility.measure_sky_change(thermal, visible, fused))
        kept_contrasts.append(visibility.measure_kept_contrast(visible, fused))
        if use_detector:
            detections.append((*detect_people(fused), true_boxes))
    scores = visibility.summarize_people(people)
    for name, values in ((visibility.SKY_CHANGE, sky_changes), (visibility.KEPT_CONTRAST, kept_contrasts)):
        scores[name] = np.mean([value for value in values if value is not None])
    if use_detector:
        scores["person_ap"] = compute_average_precision(detections)
    return {name: round(float(value), 4) for name, value in scores.items()}


def main():
    use_detector = "--detector" in sys.argv
    names = [name for name in CANDIDATES if name in sys.argv] or list(CANDIDATES)
    print_report(
        {
            name: {dataset: measure_dataset(CANDIDATES[name], dataset, use_detector) for dataset in DATASETS}
            for name in names
        }
    )


if __name__ == "__main__":
    main()
