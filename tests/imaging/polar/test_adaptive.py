import json

import numpy as np
import torch

from benchmarks.polar_scenes import make_angle_images
from rtfuse.formats.images import write_image
from rtfuse.formats.model_card import BUNDLED_MODEL_DIRECTORY
from rtfuse.frame import SONY_LAYOUT
from rtfuse.imaging.polar import adaptive
from rtfuse.imaging.polar.rows import OutputPlanes
from rtfuse.imaging.polar.sensor import compute_analyser_weights
from rtfuse.runtime.jit import as_readonly
from rtfuse.schema import ANGLES
from rtfuse.train.demosaic import main
from rtfuse.train.demosaic_network import AdaptiveDemosaic


def test_kernel_matches_torch_module():
    torch.manual_seed(0)
    network = AdaptiveDemosaic().requires_grad_(False)
    for parameter in network.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    raw = np.random.default_rng(0).integers(0, 256, (20, 2540), np.uint8)  # wider than one strip
    padded = torch.tensor(np.pad(raw, 6, mode="reflect"), dtype=torch.float32)[None, None]
    mean, x, y = (plane[0, 0, 6:-6, 6:-6].numpy() for plane in network(padded))

    weights = adaptive.DemosaicWeights(
        **{name: tensor.numpy().flatten() for name, tensor in network.compute_kernel_weights().items()}
    )
    planes, stokes_weights = (
        np.empty((3, *raw.shape), np.float32),
        compute_analyser_weights(SONY_LAYOUT[0] + SONY_LAYOUT[1]),
    )
    output = OutputPlanes(*planes, False, np.float32(0))
    adaptive.demosaic_with_weights(
        0, 10, as_readonly(raw), stokes_weights, output, *adaptive.derive_axis_weights(weights)
    )
    np.testing.assert_allclose(planes, [2 * mean, -2 * (x + y), 2 * (y - x)], atol=0.01, rtol=1e-4)


def test_fitting_writes_weights_in_bundled_format(tmp_path):
    angles = make_angle_images(np.random.default_rng(0).uniform(50, 150, (64, 64)), 0.2).astype(np.uint8)
    for index, angle in enumerate(ANGLES):
        write_image(tmp_path / f"i{angle}" / "scene.png", angles[..., index])
    main([tmp_path], tmp_path / "weights.json", steps=2)
    fitted, bundled = (
        json.loads(path.read_text())
        for path in (tmp_path / "weights.json", BUNDLED_MODEL_DIRECTORY / "adaptive-demosaic.json")
    )
    for name in adaptive.DemosaicWeights._fields:
        assert np.shape(fitted[name]) == np.shape(bundled[name])
        assert np.isfinite(fitted[name]).all()
