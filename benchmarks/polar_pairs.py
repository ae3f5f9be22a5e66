"""The ten S0 and DoLP pairs that polarization fusion is scored on. No model was trained on them."""

import numpy as np

from benchmarks.harness import get_data_directory
from rtfuse.evaluate.inputs import crop_centre
from rtfuse.formats.images import list_images, read_image
from rtfuse.frame import Image8
from rtfuse.imaging.colour import to_grey
from rtfuse.imaging.polar import render_stokes_images, stokes


def load_polar_pairs() -> dict[str, tuple[Image8, Image8]]:
    """Return linear 8-bit S0/2 and DoLP without noise correction, centre-cropped to at most 640×512."""
    root, pairs = get_data_directory() / "polar", {}
    for path in sorted(root.glob("*/test/i0/*.png")):
        angles = np.dstack(
            [read_image(path.parents[1] / f"i{angle}" / path.name) for angle in (0, 45, 90, 135)]
        )
        pairs[f"{path.parents[2].name}/{path.stem}"] = render_stokes_images(stokes(angles), denoise=False)
    for path in list_images(root / "imx250mzr/test/raw"):
        pairs[f"imx250mzr/{path.stem}"] = render_stokes_images(
            stokes(read_image(path), "half"), denoise=False
        )
    for path in list_images(root / "s0_dolp/test/s0"):
        pairs[f"s0_dolp/{path.stem}"] = (
            to_grey(read_image(path)),
            to_grey(read_image(path.parents[1] / "dolp" / path.name)),
        )
    return {name: (crop_centre(s0), crop_centre(dolp)) for name, (s0, dolp) in pairs.items()}
