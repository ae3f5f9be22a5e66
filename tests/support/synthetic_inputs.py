"""Small synthetic input images for training and evaluation tests."""

import cv2
import numpy as np

from rtfuse.formats.images import write_image


def make_texture(seed, shape=(64, 80)):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), None, 2)
    return cv2.normalize(noise, None, 10, 245, cv2.NORM_MINMAX, cv2.CV_8U)


def write_input_directories(root, kinds=("thermal", "visible"), names=("a", "b", "c"), shape=(64, 80)):
    """Write a directory of textures for each of `kinds`, and return the directories by kind."""
    for kind_index, kind in enumerate(kinds):
        for index, name in enumerate(names):
            write_image(root / kind / f"{name}.png", make_texture([kind_index, index], shape))
    return {kind: root / kind for kind in kinds}


def to_cli_options(paths):
    return [part for name, path in paths.items() for part in (f"--{name}", str(path))]
