"""The VGG methods, whose graphs are exported when the method opens, on the fake TensorRT."""

import numpy as np
import pytest

import rtfuse
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.methods.registry import VGG_METHODS


@pytest.mark.slow
@pytest.mark.parametrize("version", ["8.6.1", pytest.param("real", marks=pytest.mark.hardware)])
@pytest.mark.parametrize("method", VGG_METHODS)
def test_vgg_method_matches_cpu_within_two_levels(cuda, method):
    visible = SimulatedScene("visible", (60, 44)).render(1)
    pair = {"thermal": 255 - visible[::-1, :, 2], "visible": visible}
    with (
        rtfuse.Fuser(method, "tensorrt", vgg="vgg16") as gpu,
        rtfuse.Fuser(method, "cpu", vgg="vgg16") as cpu,
    ):
        assert np.abs(gpu(**pair).astype(int) - cpu(**pair)).max() <= 2
        assert gpu.backend.startswith("tensorrt")
