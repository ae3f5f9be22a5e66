import gc
import importlib
import os
import sys

import pytest
import torch

from rtfuse.infer import backends
from rtfuse.infer.network import Network
from rtfuse.methods.common.export import export_onnx
from tests.infer.support import FAKES, MixerNetwork, make_inputs


def export_network(path, feature_scale=1.0):
    inputs = {name: torch.from_numpy(make_inputs()[name]) for name in ("base", "thermal", "state")}
    image_axes, state_axes = {0: "height", 1: "width"}, {2: "rows", 3: "columns"}
    axes = {
        "base": image_axes,
        "thermal": image_axes,
        "fused": image_axes,
        "state": state_axes,
        "next_state": state_axes,
    }
    export_onnx(MixerNetwork(feature_scale), path, inputs, ["fused", "next_state"], axes)
    return Network(path, module=lambda: MixerNetwork(feature_scale))


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    return export_network(tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture(scope="session")
def overflowing_network(tmp_path_factory):
    """A network whose features overflow FP16."""
    return export_network(tmp_path_factory.mktemp("model") / "model.onnx", feature_scale=1e6)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """An engine cache shared by the tests that do not test building, since each build starts a process."""
    return tmp_path_factory.mktemp("cache")


def unload_gpu_modules():
    for name in [*sys.modules]:
        if f"{name}.".startswith(("tensorrt.", "pycuda.", "rtfuse.infer.trt.")):
            del sys.modules[name]
    vars(sys.modules["rtfuse.infer"]).pop("trt", None)


@pytest.fixture
def version():
    return "10.3.0"


@pytest.fixture
def cuda(version, monkeypatch, shared_cache):
    """Install the fake pycuda and tensorrt, in child processes too. Fails on any API violation or leak."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(shared_cache))
    if version == "real":
        if reason := backends.get_unavailable_reason("tensorrt"):
            pytest.skip(reason)
        yield None
        return
    monkeypatch.syspath_prepend(FAKES)
    monkeypatch.setenv("PYTHONPATH", str(FAKES), prepend=os.pathsep)
    monkeypatch.setenv("FAKE_TENSORRT", version)
    monkeypatch.setenv("FAKE_GPU", "Fake RTX")
    monkeypatch.setattr(backends, "_has_cuda_driver", lambda: True)
    real_modules = dict(sys.modules)
    unload_gpu_modules()
    driver = importlib.import_module("pycuda.driver")
    yield driver
    unload_gpu_modules()
    sys.modules.update(real_modules)
    if +driver.live_counts:
        gc.collect()
    assert (driver.violations, +driver.live_counts, +driver.push_counts) == ([], {}, {})


@pytest.fixture
def empty_cache(cuda, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "rtfuse" / "engines"


@pytest.fixture
def fake_cuda_driver(cuda, monkeypatch, tmp_path):
    """Make child processes detect a CUDA driver: any shared library named libcuda.so.1 is enough."""
    (tmp_path / "libcuda.so.1").symlink_to(importlib.import_module("_ctypes").__file__)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
