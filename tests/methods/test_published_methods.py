"""The four published thermal and visible methods with their bundled weights, through the public API."""

import subprocess
import sys
import tempfile
from unittest import mock

import cv2
import numpy as np
import pytest
import torch

import rtfuse
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.errors import InputError
from rtfuse.evaluate.metrics import score
from rtfuse.formats.images import list_images, read_image
from rtfuse.formats.model_card import BUNDLED_MODEL_DIRECTORY
from rtfuse.imaging.colour import to_grey
from rtfuse.infer import backends, torch_cuda
from rtfuse.methods.common import pairs, vgg_method
from rtfuse.methods.nsst_pcnn.shearlet import split_scales
from rtfuse.methods.registry import VGG_METHODS
from tests.support.vgg import write_vgg

METHODS = ["latlrr-gan", "attention-gan", "rpca-latlrr", "nsst-pcnn"]
WITH_REAL_VGG = [
    pytest.param(method, marks=pytest.mark.slow) if method in VGG_METHODS else method for method in METHODS
]


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    return write_vgg(tmp_path_factory.mktemp("vgg"))


@pytest.fixture(scope="module", params=METHODS)
def fuser_options(request, vgg):
    return {"method": request.param, "vgg": vgg if request.param in VGG_METHODS else None}


@pytest.fixture(scope="module")
def fuser_and_network(fuser_options):
    """A fuser, and the network that it passed to its back end."""
    with mock.patch.object(pairs, "open_runner", wraps=pairs.open_runner) as spy:
        fuser = rtfuse.Fuser(backend="cpu", **fuser_options)
    with fuser:
        yield fuser, spy.call_args.args[0]


@pytest.fixture
def fuser(fuser_and_network):
    return fuser_and_network[0]


def make_pair(size_wh):
    visible = cv2.resize(SimulatedScene("visible", (160, 128)).render(3), size_wh)
    return {"thermal": 255 - visible[::-1, :, 2], "visible": visible}


@pytest.mark.parametrize("size_wh", [(1, 1), (2, 37), (41, 3), (67, 45)])
def test_any_size_fuses_to_the_visible_images_shape(fuser, size_wh):
    fused = fuser(**make_pair(size_wh))
    assert (fused.shape, fused.dtype) == ((*size_wh[::-1], 3), np.uint8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("level", [0, 120, 255])
def test_a_blank_pair_stays_blank(fuser, level):
    blank = np.full((40, 48), level, np.uint8)
    assert np.abs(fuser(thermal=blank, visible=blank).astype(int) - level).max() <= 12


def test_thermal_and_dolp_both_affect_the_result(fuser):
    visible = to_grey(make_pair((64, 48))["visible"])
    dark, spot = np.zeros((2, 48, 64), np.uint8)
    spot[16:32, 24:40] = 255
    baseline_level = fuser(thermal=dark, visible=visible, dolp=dark)[spot > 0].mean()
    assert fuser(thermal=spot, visible=visible, dolp=dark)[spot > 0].mean() > baseline_level + 20
    assert fuser(thermal=dark, visible=visible, dolp=spot)[spot > 0].mean() > baseline_level + 20


def test_onnx_matches_torch_at_an_untraced_size(fuser_and_network):
    network, sources = fuser_and_network[1], np.random.default_rng(0).random((1, 2, 32, 64), np.float32)
    with torch.no_grad():
        expected = network.module()(torch.from_numpy(sources)).numpy()
    assert np.abs(network.open_cpu_runner().run({"sources": sources})["result"] - expected).max() < 1e-3


@pytest.mark.slow  # a CPU takes minutes over these convolutions in FP16
def test_torch_backend_matches_cpu(fuser, fuser_options, monkeypatch):
    monkeypatch.setattr(backends, "_has_cuda_driver", lambda: True)
    monkeypatch.setattr(torch_cuda, "_find_device", lambda: (torch.device("cpu"), "no GPU"))
    with rtfuse.Fuser(backend="torch", **fuser_options) as torch_fuser:
        assert (
            np.abs(torch_fuser(**make_pair((30, 20))).astype(int) - fuser(**make_pair((30, 20)))).max() <= 2
        )


@pytest.mark.parametrize("method", METHODS)
def test_a_model_is_at_most_12_mb(method):
    assert 8e3 < sum(path.stat().st_size for path in (BUNDLED_MODEL_DIRECTORY / method).iterdir()) <= 12e6


@pytest.mark.parametrize("method", WITH_REAL_VGG)
def test_method_outscores_averaging_on_real_pairs(data, method):
    gains = []
    with rtfuse.Fuser(method, "cpu", vgg="vgg16" if method in VGG_METHODS else None) as fuser:
        for name in ("tno", "roadscene", "msrs"):
            paths = (list_images(data / "irvis" / name / "test" / camera)[0] for camera in ("ir", "vis"))
            thermal, visible = (to_grey(read_image(path))[64:256, 96:320].copy() for path in paths)
            fusions = fuser(thermal=thermal, visible=visible), cv2.addWeighted(thermal, 0.5, visible, 0.5, 0)
            method_scores, average_scores = (
                score(thermal, visible, fused, ("Qabf", "MS_SSIM")) for fused in fusions
            )
            gains.append([method_scores[metric] - average_scores[metric] for metric in method_scores])
    assert (np.mean(gains, 0) > [0.05, 0.01]).all()


def test_decision_network_selects_higher_contrast_regardless_of_brightness():
    runner = pairs.describe_stored_network(
        BUNDLED_MODEL_DIRECTORY / "nsst-pcnn", "rtfuse.methods.nsst_pcnn.network:SiameseNetwork"
    ).open_cpu_runner()
    rng = np.random.default_rng(0)
    high_contrast, low_contrast = (
        split_scales(rng.standard_normal((96, 96), np.float32), 4)[0] for _ in range(2)
    )
    sources = np.stack([0.2 + 2 * high_contrast, 0.8 + 0.2 * low_contrast])[None]
    assert runner.run({"sources": sources})["result"].mean() > 0.8
    assert runner.run({"sources": sources[:, ::-1].copy()})["result"].mean() < 0.2


def test_the_methods_without_vgg_run_without_torch():
    script = """
import sys, numpy, rtfuse
for method in ("attention-gan", "nsst-pcnn"):
    rtfuse.fuse(thermal=numpy.eye(9, dtype="u1"), visible=numpy.eye(9, dtype="u1"), method=method)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_vgg_methods_report_missing_torch(monkeypatch):
    monkeypatch.setattr(vgg_method, "find_spec", lambda name: None)
    for method in VGG_METHODS:
        with pytest.raises(InputError, match=r"pip install '\.\[train\]'"):
            rtfuse.Fuser(method)


def test_the_exported_vgg_is_removed_on_closing(vgg, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with rtfuse.Fuser("rpca-latlrr", "cpu", vgg=vgg):
        assert list(tmp_path.glob("*/model.onnx"))
    assert not list(tmp_path.glob("rtfuse-*"))
