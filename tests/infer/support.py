"""A small test network, its inputs, and helpers that run and compare runners."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from rtfuse.infer.overlap import DeviceTensorRef
from tests.infer.bindings import WHEELS

FAKES = Path(__file__).with_name("fakes")
parametrize_versions = pytest.mark.parametrize(
    "version", [*WHEELS, pytest.param("real", marks=pytest.mark.hardware)]
)


class MixerNetwork(nn.Module):
    """Structured like the generator: statistics that need FP32, a trunk, a mix and a recurrent state."""

    def __init__(self, feature_scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.feature_scale = feature_scale
        """Multiplies the features. Above about 1e5 they overflow FP16."""
        self.first, self.middle = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.last = nn.Conv2d(8, 1, 1)

    def forward(self, base, thermal, state):
        images = torch.stack([base.float(), thermal.float()])[None]
        mean = nn.functional.avg_pool2d(images, 4)
        variance = nn.functional.avg_pool2d(images * images, 4) - mean * mean
        features = self.first(
            torch.cat([mean / 64, (variance.relu() + 1).log()], 1) * self.feature_scale
        ).relu()
        gain = (self.last(features + self.middle(features).relu()).float() / self.feature_scale).sigmoid()
        state = (gain + state) / 2
        gain = nn.functional.interpolate(state, scale_factor=4, mode="bilinear")[0, 0]
        fused = gain * images[0, 0] + (1 - gain) * images[0, 1]
        return fused.round().clamp(0, 255).to(torch.uint8), state


def make_inputs(seed=0, size_wh=(44, 28)):
    rng, (width, height) = np.random.default_rng(seed), size_wh
    return {
        "thermal": rng.integers(0, 256, (height, width), np.uint8),
        "state": rng.random((1, 1, height // 4, width // 4), np.float32),
        "base": rng.integers(200, 204, (height, width), np.uint8),
    }


def assert_matches_reference(runner, reference, inputs, tolerance_levels=2):
    outputs, expected = runner.run(inputs), reference.run(inputs)
    assert {name: array.dtype for name, array in outputs.items()} == {
        "fused": np.uint8,
        "next_state": np.float32,
    }
    np.testing.assert_allclose(outputs["fused"].astype(int), expected["fused"], atol=tolerance_levels)
    np.testing.assert_allclose(
        outputs["next_state"], expected["next_state"], atol=tolerance_levels / 255 + 1e-6
    )
    return outputs


def run_sequentially(runner, sizes):
    state = None
    for seed, size_wh in enumerate(sizes):
        inputs = make_inputs(seed, size_wh)
        outputs = runner.run(inputs | ({"state": state} if seed and size_wh == sizes[seed - 1] else {}))
        state = outputs["next_state"]
        yield outputs


def start_frames(runner, sizes):
    """Start one frame per size and yield its wait function. Zeroes the inputs once `start` returns."""
    state = None
    for seed, size_wh in enumerate(sizes):
        inputs = make_inputs(seed, size_wh)
        pending_run = runner.start(inputs | ({"state": state} if seed and size_wh == sizes[seed - 1] else {}))
        for array in inputs.values():
            array.fill(0)
        state = DeviceTensorRef(pending_run, "next_state", inputs["state"].shape)
        yield pending_run.result


def assert_outputs_equal(actual, expected, tolerance_levels=0):
    for outputs, expected_outputs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            outputs["fused"].astype(int), expected_outputs["fused"], rtol=0, atol=tolerance_levels
        )
        np.testing.assert_allclose(
            outputs["next_state"], expected_outputs["next_state"], rtol=0, atol=tolerance_levels / 255
        )
