import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

from rtfuse.errors import BackendError, InputError
from rtfuse.infer.backends import open_compiler, open_runner
from rtfuse.infer.gpu_runners import is_waiting_for_engine
from rtfuse.infer.network import Network
from tests.infer.support import assert_matches_reference, make_inputs, parametrize_versions
from tests.support.waiting import wait_until


def run_once(network, inputs=None):
    with closing(open_runner(network, "tensorrt")) as runner:
        assert_matches_reference(runner, network.open_cpu_runner(), inputs or make_inputs())
        return runner.backend


def count_builds(caplog):
    return caplog.text.count("building a TensorRT engine")


@pytest.fixture(autouse=True)
def _capture_info_logs(caplog):
    caplog.set_level("INFO")


@parametrize_versions
def test_fp16_engine_matches_cpu_and_returns_owned_arrays(cuda, network):
    with closing(open_runner(network, "tensorrt")) as runner:
        first = assert_matches_reference(runner, network.open_cpu_runner(), make_inputs(1))
        saved_copy = first["fused"].copy()
        assert_matches_reference(runner, network.open_cpu_runner(), make_inputs(2))
        assert runner.backend == "tensorrt fp16"
    assert np.array_equal(first["fused"], saved_copy)


@pytest.mark.parametrize("gpu", ["Fake RTX", "Orin"])
def test_run_allocates_nothing_and_integrated_gpu_copies_nothing(cuda, network, monkeypatch, gpu):
    monkeypatch.setenv("FAKE_GPU", gpu)
    with closing(open_runner(network, "tensorrt")) as runner:
        runner.run(make_inputs())
        created_counts = cuda.created_counts.copy()
        cuda.copy_counts.clear()
        assert_matches_reference(runner, network.open_cpu_runner(), make_inputs(1))
    assert cuda.created_counts == created_counts
    assert cuda.copy_counts == ({} if gpu == "Orin" else {"htod": 3, "dtoh": 2})


def test_runner_can_be_used_and_closed_from_any_thread(cuda, network):
    runner = open_runner(network, "tensorrt")
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(
                lambda seed: assert_matches_reference(runner, network.open_cpu_runner(), make_inputs(seed)),
                range(6),
            )
        )
        pool.submit(runner.close).result()
    assert "rtfuse-gpu" not in {thread.name for thread in threading.enumerate()}


@pytest.mark.parametrize("version", ["8.6.1", "11.4.0"])
def test_fp16_overflow_falls_back_to_fp32(cuda, overflowing_network, caplog):
    assert run_once(overflowing_network) == "tensorrt fp32"
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "tensorrt fp16 is rejected: it differs from the CPU by" in warning


def test_failed_fp16_build_falls_back_to_fp32(empty_cache, network, monkeypatch, caplog):
    monkeypatch.setenv("FAKE_FAULTS", "build_fp16")
    assert run_once(network) == "tensorrt fp32"
    assert "could not build an engine: injected fault in build_fp16" in caplog.text


def test_mismatch_at_every_precision_raises_backend_error(cuda, network, monkeypatch):
    monkeypatch.setenv("FAKE_FAULTS", "wrong")
    with pytest.raises(BackendError, match="tensorrt fp32 is rejected"):
        run_once(network)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("deserialize_cuda_engine", "could not load an engine: injected fault in deserialize_cuda_engine"),
        ("create_execution_context", "could not create an execution context: injected fault"),
        ("set_tensor_address", "could not bind .*: injected fault"),
        ("execute_async_v3", "could not run an engine: injected fault"),
        ("cuDevicePrimaryCtxRetain", "CUDA failed: .*out of memory"),
        ("cuMemAlloc", "CUDA failed: .*out of memory"),
        ("synchronize", "CUDA failed: .*illegal memory access"),
    ],
)
def test_failure_reports_reason_and_frees_resources(cuda, network, monkeypatch, fault, message):
    compiler = open_compiler(network, "tensorrt")
    compiler.compile(make_inputs(), "fp16").close()
    monkeypatch.setattr(compiler, "_build_engine", lambda *_: None)  # a rebuild would produce the same engine
    monkeypatch.setenv("FAKE_FAULTS", fault)
    with (
        pytest.raises(BackendError, match=message),
        closing(compiler.compile(make_inputs(), "fp16")) as runner,
    ):
        runner.run(make_inputs())
    assert (+cuda.live_counts, +cuda.push_counts) == ({}, {})


def test_parser_error_names_unsupported_operator(empty_cache, network, tmp_path):
    model = onnx.load(network.onnx)
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Hardmax"
    onnx.save(model, tmp_path / "unsupported.onnx")
    with pytest.raises(BackendError, match=r"could not read the model: No importer .* Hardmax"):
        open_compiler(Network(tmp_path / "unsupported.onnx"), "tensorrt").compile(make_inputs(), "fp16")


def test_builder_crash_raises_and_caches_no_engine(empty_cache, network, monkeypatch):
    monkeypatch.setenv("FAKE_FAULTS", "crash")
    with pytest.raises(BackendError, match="killed by signal 9"):
        open_compiler(network, "tensorrt").compile(make_inputs(), "fp16")
    assert list(empty_cache.glob("*")) == []


def test_cache_reuses_valid_engines_and_rebuilds_invalid_ones(empty_cache, network, caplog):
    from rtfuse.infer.trt import cache

    run_once(network)
    run_once(network)
    assert count_builds(caplog) == 1
    (engine,), (timing_cache,) = empty_cache.glob("*.engine"), empty_cache.glob("*.timings")

    engine.write_bytes(engine.read_bytes()[:-1])
    run_once(network)
    assert (count_builds(caplog), "is corrupt; building it again" in caplog.text) == (2, True)
    assert cache.load_entry(timing_cache).endswith(b"++")

    cache.store_entry(engine, cache.load_entry(engine).replace(b"Fake RTX", b"Other GPU"))
    cache.store_entry(timing_cache, b"Other GPU")
    run_once(network)
    assert (count_builds(caplog), "not compatible; building it again" in caplog.text) == (3, True)
    assert cache.load_entry(timing_cache) == b"10.3.0 Fake RTX+"
    assert set(empty_cache.iterdir()) == {engine, timing_cache}


def test_cache_key_covers_model_version_gpu_precision_and_size(
    empty_cache, network, overflowing_network, monkeypatch
):
    paths = set()

    def count_cache_keys(network=network, inputs=None, precision="fp16"):
        compiler = open_compiler(network, "tensorrt")
        monkeypatch.setattr(compiler, "_build_engine", lambda path, *_: paths.add(path))
        with pytest.raises(BackendError):
            compiler.compile(inputs or make_inputs(), precision)
        return len(paths)

    assert [
        count_cache_keys(),
        count_cache_keys(inputs=make_inputs(seed=1)),
        count_cache_keys(overflowing_network),
        count_cache_keys(precision="fp32"),
    ] == [
        1,
        1,
        2,
        3,
    ]
    assert count_cache_keys(inputs=make_inputs(size_wh=(28, 44))) == 4
    monkeypatch.setenv("FAKE_GPU", "Orin")
    assert count_cache_keys() == 5
    monkeypatch.setattr("tensorrt.__version__", "10.3.1")
    assert count_cache_keys() == 6


def test_new_input_size_replaces_engine(cuda, network):
    with closing(open_runner(network, "tensorrt")) as runner:
        for size_wh in (44, 28), (16, 12), (44, 28):
            assert_matches_reference(runner, network.open_cpu_runner(), make_inputs(size_wh=size_wh))
            assert cuda.live_counts["ICudaEngine"] == 1


def wait_for_builder(cache_home):
    marker = wait_until(lambda: next(cache_home.glob("builder.*"), None), timeout_s=120)
    return Path("/proc", marker.suffix[1:], "cmdline")


def has_exited(cmdline):
    try:
        return not cmdline.read_bytes()
    except OSError:
        return True


def test_close_cancels_build_and_unblocks_run(empty_cache, network, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("FAKE_FAULTS", "hang")
    with ThreadPoolExecutor() as pool, closing(open_runner(network, "tensorrt")) as runner:
        pending_run = pool.submit(runner.run, make_inputs())
        builder = wait_for_builder(tmp_path)
        assert is_waiting_for_engine()
        assert builder.with_name("oom_score_adj").read_text() == "1000\n"
    with pytest.raises(BackendError, match="closed"):
        pending_run.result()
    assert has_exited(builder)
    assert not is_waiting_for_engine()
    assert "trying FP32" not in caplog.text


SCRIPT = """
import atexit, sys, numpy as np, pathlib, pycuda.driver as cuda
atexit.register(lambda: print(cuda.violations, dict(+cuda.live_counts), dict(+cuda.push_counts)))
from rtfuse.infer.backends import open_runner, Network
runner = open_runner(Network(pathlib.Path(sys.argv[1])), "tensorrt")
image = np.zeros((28, 44), np.uint8)
runner.run({"base": image, "thermal": image, "state": np.zeros((1, 1, 7, 11), np.float32)})
"""


def test_builder_exits_when_parent_is_killed(fake_cuda_driver, empty_cache, network, tmp_path):
    environment = os.environ | {"FAKE_FAULTS": "hang"}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, network.onnx], env=environment) as parent:
        try:
            builder = wait_for_builder(tmp_path)
        finally:
            parent.kill()
    wait_until(lambda: has_exited(builder))


def test_unclosed_runner_pops_context_at_exit(fake_cuda_driver, network):
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, network.onnx], text=True) == "[] {} {}\n"


def test_garbage_collected_runner_frees_gpu_resources(cuda, network):
    open_runner(network, "tensorrt").run(make_inputs())
    gc.collect()
    assert +cuda.live_counts == {}


def test_driver_without_gpu_raises_input_error(cuda, network, monkeypatch):
    monkeypatch.setenv("FAKE_FAULTS", "cuInit")
    with pytest.raises(InputError, match=r"no CUDA-capable device.*video and render"):
        open_runner(network, "tensorrt")


@pytest.mark.parametrize("version", ["8.5.2"])
def test_tensorrt_before_8_6_is_rejected(cuda, network):
    with pytest.raises(InputError, match=r"8\.5\.2 is too old"):
        open_runner(network, "tensorrt")


def test_package_for_another_cuda_version_raises_input_error(cuda, network, monkeypatch, tmp_path):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"does not load \(libnvinfer"):
        open_runner(network, "tensorrt")
