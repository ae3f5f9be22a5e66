"""The quality of the bundled generators, `pyramid` and the Laplacian baseline on the test sets.

With `--cards`, the generators' scores are also written to their model cards.
"""

import sys
from functools import cache, partial

import cv2
import numpy as np

import rtfuse
from benchmarks.fusion_scenes import ShadowScene, SmokeScene
from benchmarks.harness import get_data_directory, print_report
from benchmarks.irvis_pairs import (
    DATASETS,
    FuseFunction,
    average_scores,
    load_images,
    load_pairs,
    score_pairs,
)
from benchmarks.model_scores import add_scores
from benchmarks.occluded_people import average_lowest_decile, measure_occluded_contrasts
from benchmarks.polar_pairs import load_polar_pairs
from rtfuse.evaluate.baseline import fuse_laplacian_baseline
from rtfuse.evaluate.people import PERSON_CLASS
from rtfuse.evaluate.visibility import measure_kept_contrast
from rtfuse.formats.images import read_image
from rtfuse.formats.model_card import find_bundled_model
from rtfuse.frame import Image8
from rtfuse.imaging.polar import render_stokes_images, stokes


@cache
def open_generator(variant: str) -> rtfuse.Fuser:
    return rtfuse.Fuser(backend="cpu", model=variant)


def fuse_still(variant: str, **sources: Image8) -> Image8:
    open_generator(variant).reset()
    return open_generator(variant)(**sources)


def fuse_thermal(thermal: Image8, visible: Image8, variant: str = "natural") -> Image8:
    return fuse_still(variant, thermal=thermal, visible=visible)


def fuse_with_zero_dolp(thermal: Image8, visible: Image8, variant: str = "natural") -> Image8:
    return fuse_still(variant, thermal=thermal, visible=visible, dolp=np.zeros_like(thermal))


def fuse_polar(dolp: Image8, s0: Image8, variant: str = "natural") -> Image8:
    return fuse_still(variant, s0=s0, dolp=dolp)


def fuse_pyramid(thermal: Image8, visible: Image8) -> Image8:
    return rtfuse.fuse(thermal=thermal, visible=visible, method="pyramid")


def measure_soldier_contrast(fuse: FuseFunction) -> float:
    """Return, for TNO pair 20, the fused mean where thermal is above 170 minus that where it is below 120."""
    thermal, window = load_images("tno", "ir")["20"], np.s_[334:437, 322:614]
    fused = fuse(thermal, load_images("tno", "vis")["20"])[window]
    return round(float(fused[thermal[window] > 170].mean() - fused[thermal[window] < 120].mean()), 1)


def measure_occluded_people(fuse: FuseFunction) -> dict[str, dict[str, float]]:
    masks = [(labels == PERSON_CLASS).view(np.uint8) for labels in load_images("msrs", "label").values()]
    scenes = [(*pair, mask) for pair, mask in zip(load_pairs("msrs"), masks, strict=True)]
    return {
        occlusion: {
            "cases": len(contrasts),
            "mean": round(np.mean(contrasts), 1),
            "lowest_decile": round(average_lowest_decile(contrasts), 1),
        }
        for occlusion, contrasts in measure_occluded_contrasts(fuse, scenes, rounds=4).items()
    }


def measure_percent_white(fuse: FuseFunction) -> dict[str, float]:
    return {
        dataset: round(100 * float(np.mean([(fuse(*pair) >= 254).mean() for pair in load_pairs(dataset)])), 2)
        for dataset in DATASETS
    }


def evaluate_thermal(fuse: FuseFunction) -> dict[str, object]:
    by_dataset = {f"{dataset}/test": score_pairs(fuse, load_pairs(dataset)) for dataset in DATASETS}
    return {
        "scores": {**by_dataset, "mean of the three": average_scores(by_dataset.values())},
        "soldier_contrast": measure_soldier_contrast(fuse),
        "occluded_people": measure_occluded_people(fuse),
        "percent_white": measure_percent_white(fuse),
    }


def measure_fish_contrast(fuse: FuseFunction) -> float:
    """Return the fused mean of the fish in `carps`, found in the glare-free image, minus the water's."""
    mosaic = read_image(get_data_directory() / "polar/imx250mzr/test/raw/carps.png")
    s0, dolp = render_stokes_images(stokes(mosaic, "half"))
    glare_free, _ = render_stokes_images(stokes(mosaic, "half", base="glare-free"))
    fused, is_fish = fuse(dolp, s0), glare_free > cv2.threshold(glare_free, 0, 255, cv2.THRESH_OTSU)[0]
    return round(float(fused[is_fish].mean() - fused[~is_fish].mean()), 1)


def evaluate_polar(fuse: FuseFunction) -> dict[str, object]:
    scene, pairs = ShadowScene(), load_polar_pairs().values()
    kept_contrasts = [measure_kept_contrast(s0, fuse(dolp, s0)) for s0, dolp in pairs]
    return {
        "scores": {"ten test pairs": score_pairs(fuse, [pair[::-1] for pair in pairs])},
        "kept_contrast": {"mean": round(np.mean(kept_contrasts), 3), "lowest": round(min(kept_contrasts), 3)},
        "fish_contrast": measure_fish_contrast(fuse),
        "shadows": scene.measure_gains(fuse(scene.dolp, scene.s0)),
    }


def evaluate_simulator() -> dict[str, dict[str, float]]:
    scene = SmokeScene()
    visible, thermal, dolp = scene.inputs.base, scene.inputs.thermal, scene.inputs.dolp
    images = {
        "visible alone": visible,
        "with thermal": rtfuse.fuse(thermal=thermal, visible=visible),
        "with thermal and dolp": rtfuse.fuse(thermal=thermal, visible=visible, dolp=dolp),
    }
    return {name: scene.measure_contrasts(image) for name, image in images.items()}


def main() -> None:
    results = {
        "thermal": {
            "pyramid": evaluate_thermal(fuse_pyramid),
            "laplacian": evaluate_thermal(fuse_laplacian_baseline),
        },
        "dolp": {"laplacian": evaluate_polar(fuse_laplacian_baseline)},
        "thermal dolp": {},
    }
    for variant in ("natural", "detail"):
        results["thermal"][variant] = evaluate_thermal(partial(fuse_thermal, variant=variant))
        results["dolp"][variant] = evaluate_polar(partial(fuse_polar, variant=variant))
        results["thermal dolp"][variant] = evaluate_thermal(partial(fuse_with_zero_dolp, variant=variant))
        if "--cards" in sys.argv:
            for modalities, by_method in results.items():
                for dataset, scores in by_method[variant]["scores"].items():
                    add_scores(find_bundled_model("generator", modalities.split(), variant), dataset, scores)
    results["dolp"]["three-way, with uniform thermal"] = evaluate_polar(
        lambda dolp, s0: fuse_still("natural", s0=s0, dolp=dolp, thermal=np.full_like(s0, 100))
    )
    print_report(
        {
            **results,
            "percent_white_in_visible": measure_percent_white(lambda _, visible: visible),
            "fish_contrast_in_s0": measure_fish_contrast(lambda _, s0: s0),
            "simulator": evaluate_simulator(),
        }
    )


if __name__ == "__main__":
    main()
