import dataclasses
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest

from rtfuse.errors import BackendError, InputError
from rtfuse.infer import backends, gpu_runners
from rtfuse.infer.backends import open_runner
from rtfuse.infer.gpu_runners import STABLE_FRAME_COUNT, is_waiting_for_engine
from rtfuse.infer.validation import compile_and_validate, compute_max_error_levels, fill_test_pattern
from tests.infer.support import assert_matches_reference, make_inputs
from tests.support.waiting import wait_until


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setattr(backends, "_has_cuda_driver", lambda: False)


@pytest.fixture(autouse=True)
def _capture_info_logs(caplog):
    backends._log_once.cache_clear()
    caplog.set_level("INFO")


def patch_timings(monkeypatch, gpu_ms, cpu_ms):
    monkeypatch.setattr(
        gpu_runners, "_measure_run_ms", lambda runner, _: cpu_ms if runner.backend == "cpu" else gpu_ms
    )


def run_frames(runner, network, frame_count=STABLE_FRAME_COUNT, **options):
    reference = network.open_cpu_runner()
    for seed in range(frame_count):
        assert_matches_reference(runner, reference, make_inputs(seed, **options))
    return runner.backend


def is_probe_finished():
    return "rtfuse-gpu-probe" not in {thread.name for thread in threading.enumerate()}


def test_auto_without_gpu_returns_cpu_runner_and_logs_reason(no_driver, network, caplog):
    cpu_runner = object()
    assert open_runner(dataclasses.replace(network, cpu=lambda: cpu_runner), "auto") is cpu_runner
    assert caplog.messages == ["back end: cpu (there is no NVIDIA driver)"]


def test_auto_without_gpu_imports_no_gpu_library(network):
    script = """if True:
        import sys
        from rtfuse.infer import backends
        backends._has_cuda_driver = lambda: False
        backends.open_runner(backends.Network(sys.argv[1]), "auto")
        print({"torch", "onnx", "tensorrt", "pycuda"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", script, network.onnx], text=True) == "set()\n"


@pytest.mark.parametrize("backend", ["tensorrt", "torch"])
def test_missing_explicit_backend_raises_input_error(no_driver, network, backend):
    with pytest.raises(InputError, match=f"cannot use the {backend} back end: there is no NVIDIA driver"):
        open_runner(network, backend)


def test_unavailable_reason_names_missing_package(cuda, monkeypatch):
    monkeypatch.setattr(backends, "find_spec", lambda name: None if name == "pycuda" else object())
    assert backends.get_unavailable_reason("tensorrt").startswith("Python lacks pycuda: install")


def test_auto_switches_to_faster_engine_and_falls_back_on_failure(cuda, network, monkeypatch, caplog):
    patch_timings(monkeypatch, gpu_ms=1, cpu_ms=2)
    with closing(open_runner(network, "auto")) as runner:
        assert run_frames(runner, network, STABLE_FRAME_COUNT - 1) == "cpu"
        wait_until(lambda: run_frames(runner, network, 1) == "tensorrt fp16", timeout_s=120)
        assert "back end: tensorrt fp16 (1.00 ms a frame on the GPU, 2.00 on the CPU)" in caplog.messages
        monkeypatch.setenv("FAKE_FAULTS", "execute_async_v3")
        assert run_frames(runner, network, 2 * STABLE_FRAME_COUNT) == "cpu"
        assert +cuda.live_counts == {}
    assert caplog.text.count("back end: cpu, because tensorrt fp16 failed") == 1


def test_auto_releases_engine_when_input_size_changes(cuda, network, monkeypatch):
    patch_timings(monkeypatch, gpu_ms=1, cpu_ms=2)
    with closing(open_runner(network, "auto")) as runner:
        wait_until(lambda: run_frames(runner, network, 1) == "tensorrt fp16", timeout_s=120)
        assert run_frames(runner, network, 1, size_wh=(16, 12)) == "cpu"
        assert +cuda.live_counts == {}


@pytest.mark.parametrize(
    ("fault", "gpu_ms", "message"),
    [
        ("", 3, "back end: cpu (3.00 ms a frame on the GPU, 2.00 on the CPU)"),
        ("wrong", 1, "back end: cpu, because tensorrt fp32 is rejected"),
        ("cuInit", 1, "back end: cpu, because CUDA finds no usable GPU"),
    ],
)
def test_auto_stays_on_cpu_and_logs_reason(cuda, network, monkeypatch, caplog, fault, gpu_ms, message):
    patch_timings(monkeypatch, gpu_ms, cpu_ms=2)
    monkeypatch.setenv("FAKE_FAULTS", fault)
    with closing(open_runner(network, "auto")) as runner:
        run_frames(runner, network)
        wait_until(is_probe_finished, timeout_s=120)
        assert run_frames(runner, network) == "cpu"
        assert +cuda.live_counts == {}
    assert message in caplog.text


def test_auto_runs_on_cpu_during_build_and_close_cancels_build(
    empty_cache, network, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("FAKE_FAULTS", "hang")
    with closing(open_runner(network, "auto")) as runner:
        run_frames(runner, network)
        wait_until(lambda: any(tmp_path.glob("builder.*")), timeout_s=120)
        assert run_frames(runner, network) == "cpu"
        assert not is_waiting_for_engine()
    assert is_probe_finished()
    assert "WARNING" not in caplog.text


def test_changing_input_sizes_trigger_no_build(cuda, network):
    with closing(open_runner(network, "auto")) as runner:
        for step in range(1, 2 * STABLE_FRAME_COUNT):
            run_frames(runner, network, 2, size_wh=(4 * step, 8))
    assert "tensorrt" not in sys.modules


class OffsetCompiler:
    """A fake compiler and runner that adds `error(image)` to its input."""

    backend = "offset"

    def __init__(self, error):
        self._error = error

    def compile(self, inputs, precision):
        return self

    def run(self, inputs):
        image = inputs["image"].astype(int)
        return {"image": np.clip(image + self._error(image), 0, 255).astype(np.uint8)}

    def close(self):
        pass


@pytest.mark.parametrize("error", [lambda _: 3, lambda _: -3, lambda image: -9 * (image > 250)])
def test_validation_rejects_three_level_error_hidden_by_black_frame(error):
    black_frame = {"image": np.zeros((240, 320), np.uint8)}
    assert compile_and_validate(OffsetCompiler(lambda _: 2), OffsetCompiler(lambda _: 0), black_frame)
    with pytest.raises(BackendError, match=r"by [39] grey levels, and the limit is 2"):
        compile_and_validate(OffsetCompiler(error), OffsetCompiler(lambda _: 0), black_frame)


def test_float_error_is_measured_in_grey_levels_and_nan_is_infinite():
    expected = {"out": np.float32([0, 0.5])}
    assert compute_max_error_levels({"out": np.float32([3 / 255, 0.5])}, expected) == pytest.approx(3)
    assert compute_max_error_levels({"out": np.float32([np.nan, 0.5])}, expected) == np.inf


def test_pattern_preserves_state_and_fills_float_only_inputs():
    inputs = make_inputs()
    assert fill_test_pattern(inputs)["state"] is inputs["state"]
    planes = fill_test_pattern({"pair": np.zeros((1, 2, 240, 320), np.float32)})["pair"]
    assert (planes.dtype, planes.min(), planes.max()) == (np.float32, 0, 1)
    assert np.abs(planes[0, 0] - planes[0, 1]).mean() > 0.2
