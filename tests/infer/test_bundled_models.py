"""The bundled models, run through `Fuser`. The fake parser accepts only what TensorRT 8.6 accepts."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rtfuse
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.evaluate.backends import time_backends
from rtfuse.formats.images import read_image
from rtfuse.formats.model_card import BUNDLED_MODEL_DIRECTORY, ONNX_FILE, read_card
from rtfuse.imaging.colour import to_grey
from rtfuse.infer import torch_cuda
from tests.infer.support import parametrize_versions
from tests.support.gpu import requires_gpu

MODELS = sorted(path.parent.name for path in BUNDLED_MODEL_DIRECTORY.glob(f"*/{ONNX_FILE}"))
SIZE_WH = (150, 122)


def iter_video_frames(modalities, colour, method="generator"):
    """Yield frames for `Fuser`. The published networks are slow, so they get one small frame."""
    size_wh, frame_count = (SIZE_WH, 4) if method == "generator" else ((40, 32), 1)
    scene = SimulatedScene("visible", size_wh)
    for time_s in np.arange(frame_count) / 10:
        visible = scene.render(time_s)
        extras = {"thermal": 255 - visible[..., 2], "dolp": visible[::-1, :, 0] // 2}
        yield {
            "visible": visible if colour else to_grey(visible),
            **{name: extras[name] for name in modalities},
        }


def measure_max_error(method, backend, frames):
    with rtfuse.Fuser(method, backend) as gpu, rtfuse.Fuser(method, "cpu") as cpu:
        max_error = max(np.abs(gpu(**frame).astype(int) - cpu(**frame)).max() for frame in frames)
        # Validation may reject nsst-pcnn's classifier in FP16, and must then fall back to FP32.
        assert gpu.backend == f"{backend} fp16" or (method, gpu.backend) == ("nsst-pcnn", f"{backend} fp32")
    return max_error


@pytest.fixture
def torch_on_cpu(cuda, monkeypatch):
    monkeypatch.setattr(torch_cuda, "_find_device", lambda: (torch.device("cpu"), "no GPU"))


@pytest.mark.parametrize("version", ["11.4.0", pytest.param("real", marks=pytest.mark.hardware)])
@pytest.mark.parametrize("model", MODELS)
def test_bundled_model_runs_in_fp16_within_two_levels(cuda, model):
    card = read_card(BUNDLED_MODEL_DIRECTORY / model)
    assert measure_max_error(card.method, "tensorrt", iter_video_frames(card.layers, False, card.method)) <= 2


@parametrize_versions
def test_generator_fuses_colour_video_on_each_tensorrt_version(cuda):
    assert measure_max_error("generator", "tensorrt", iter_video_frames(["thermal"], colour=True)) <= 2


@pytest.mark.parametrize("backend", ["tensorrt", pytest.param("torch", marks=requires_gpu)])
def test_fp16_generator_is_within_two_levels_on_real_images(cuda, data, backend):
    directory = data / "irvis" / "msrs" / "test"
    names = sorted(path.name for path in (directory / "ir").iterdir())[::8]
    pairs = [
        {"thermal": read_image(directory / "ir" / name), "visible": read_image(directory / "vis" / name)}
        for name in names
    ]
    assert measure_max_error("generator", backend, pairs) <= 2


@pytest.mark.parametrize("model", [pytest.param(name, marks=requires_gpu) for name in MODELS])
def test_each_module_is_captured_on_cuda_and_within_two_levels(model):
    card = read_card(BUNDLED_MODEL_DIRECTORY / model)
    assert measure_max_error(card.method, "torch", iter_video_frames(card.layers, True, card.method)) <= 2


class CaptureChecker(TorchDispatchMode):
    """Fails on operators that a CUDA graph cannot capture: host reads, and host tensors (list indices)."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.name() not in {"aten::lift_fresh", "aten::_local_scalar_dense", "aten::nonzero"}
        return operator(*args, **kwargs or {})


# On a CPU, a published network's FP16 convolutions take most of a minute in torch.
@pytest.mark.parametrize(
    "model",
    [
        name if name.startswith(("generator", "natural")) else pytest.param(name, marks=pytest.mark.slow)
        for name in MODELS
    ],
)
def test_each_module_runs_under_autocast_and_can_be_captured(torch_on_cpu, monkeypatch, model):
    bind = torch_cuda._bind_arguments

    def run_checked_step(step):
        with CaptureChecker():
            return step()

    monkeypatch.setattr(
        torch_cuda, "_bind_arguments", lambda *arguments: partial(run_checked_step, bind(*arguments))
    )
    card = read_card(BUNDLED_MODEL_DIRECTORY / model)
    assert measure_max_error(card.method, "torch", iter_video_frames(card.layers, True, card.method)) <= 2


def test_engine_build_populates_cache_used_at_run_time(fake_cuda_driver, empty_cache, cli, caplog):
    result = cli("engine", "build", "--size", "150 × 122", "--layers", "thermal", "--colour")
    assert result.stdout == f"generator at 150x122 is ready on tensorrt fp16, in {empty_cache}\n"
    caplog.set_level("INFO")
    assert measure_max_error("generator", "tensorrt", iter_video_frames(["thermal"], colour=True)) <= 2
    assert "building" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "1224"], "write it as WIDTHxHEIGHT"),
        (["--size", "99999x99999"], "over the limit"),
        (["--method", "blend"], "runs only on the CPU"),
    ],
)
def test_engine_build_rejects_invalid_options(cli, options, message):
    assert message in cli("engine", "build", *options, status=2).stderr


def test_backend_timings_include_transfer_baseline(torch_on_cpu):
    timings = json.loads(json.dumps(time_backends(size_wh=SIZE_WH, seconds=0.01)))["backends"]
    assert [entry["backend"] for entry in timings.values()] == ["cpu", "tensorrt fp16", "torch fp16"]
    assert (
        timings["tensorrt"].keys()
        == timings["torch"].keys()
        > {"device", "p50_ms", "transfers", "times_transfers"}
    )


def test_backend_timings_report_reason_for_missing_backend(monkeypatch):
    monkeypatch.setattr("rtfuse.infer.backends._has_cuda_driver", lambda: False)
    timings = time_backends(size_wh=SIZE_WH, seconds=0.01)["backends"]
    assert "p50_ms" in timings["cpu"]
    assert "no NVIDIA driver" in timings["tensorrt"]["missing"]
