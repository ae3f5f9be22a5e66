"""The buffers, streams and GPU thread on the real pycuda and a real GPU. TensorRT is not required.

PyTorch replaces the engine: like TensorRT it shares the primary context, and receives only device addresses
and a stream handle.
"""

import ast
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rtfuse.errors import BackendError
from rtfuse.infer.overlap import iter_pipelined
from tests.infer.support import (
    FAKES,
    MixerNetwork,
    assert_matches_reference,
    assert_outputs_equal,
    make_inputs,
    run_sequentially,
    start_frames,
)
from tests.support.gpu import requires_gpu

pytestmark = requires_gpu

SIZE_WH = (1224, 1024)


class TorchProgram:
    backend = "torch"

    def __init__(self, delay_cycles=0):
        self.before_execute = lambda: torch.cuda._sleep(delay_cycles)
        self.mixer = MixerNetwork().cuda()
        self.arrays = make_inputs(size_wh=SIZE_WH)
        self.arrays |= {"fused": self.arrays["base"], "next_state": self.arrays["state"]}

    def open(self):
        from rtfuse.infer.trt.buffers import DoubleBuffer, TensorSpec

        inputs = {name: TensorSpec(array.shape, array.dtype) for name, array in self.arrays.items()}
        outputs = {name: inputs.pop(name) for name in ("fused", "next_state")}
        return DoubleBuffer(inputs, outputs, self.execute)

    def execute(self, addresses, stream_handle):
        def view_tensor(name):
            assert addresses[name] % 256 == 0
            interface = self.arrays[name].__array_interface__ | {"data": (addresses[name], False)}
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

        with torch.cuda.stream(torch.cuda.ExternalStream(stream_handle)), torch.no_grad():
            self.before_execute()
            fused, state = self.mixer(view_tensor("base"), view_tensor("thermal"), view_tensor("state"))
            view_tensor("fused").copy_(fused)
            view_tensor("next_state").copy_(state)

    def close(self):
        pass


@pytest.fixture(params=["copied", "mapped, as on a Jetson"])
def driver(request, monkeypatch):
    driver = pytest.importorskip("pycuda.driver")
    driver.init()
    if request.param != "copied":
        attributes = driver.device_attribute
        monkeypatch.setattr(
            driver, "device_attribute", SimpleNamespace(INTEGRATED=attributes.CAN_MAP_HOST_MEMORY)
        )
    return driver


def open_gpu_thread(program):
    from rtfuse.infer.trt.gpu_thread import GpuThread

    return closing(GpuThread(program))


def test_concurrent_runs_match_cpu(driver, network):
    def check_seed(seed):
        assert_matches_reference(runner, network.open_cpu_runner(), make_inputs(seed, SIZE_WH))

    with open_gpu_thread(TorchProgram()) as runner, ThreadPoolExecutor(3) as pool:
        list(pool.map(check_seed, range(9)))


@pytest.mark.parametrize("delay_cycles", [0, 20_000_000], ids=["the host is slower", "the GPU is slower"])
def test_pipelined_outputs_equal_sequential_outputs(driver, delay_cycles):
    sizes = [SIZE_WH] * 40
    with open_gpu_thread(TorchProgram(delay_cycles)) as runner:
        assert_outputs_equal(
            list(iter_pipelined(start_frames(runner, sizes))), run_sequentially(runner, sizes)
        )


def test_cuda_failure_raises_backend_error_and_next_run_succeeds(driver, network):
    program = TorchProgram()
    with open_gpu_thread(program) as runner:
        program.before_execute = lambda: driver.mem_alloc(1 << 42)
        with pytest.raises(BackendError, match=r"CUDA failed: .*out of memory"):
            runner.run(make_inputs(0, SIZE_WH))
        program.before_execute = lambda: None
        assert_matches_reference(runner, network.open_cpu_runner(), make_inputs(1, SIZE_WH))


@pytest.mark.filterwarnings("error")  # pycuda reports a failed free only as a warning
def test_close_with_pending_frames_frees_gpu_memory(driver):
    program, free_bytes = TorchProgram(), []
    for _ in range(20):
        with open_gpu_thread(program) as runner:
            wait_functions = list(start_frames(runner, [SIZE_WH] * 3))
        assert np.any(wait_functions[-1]()["fused"])
        torch.cuda.empty_cache()
        free_bytes.append(torch.cuda.mem_get_info()[0])
    assert free_bytes[-1] >= free_bytes[1]


def test_unclosed_runner_exits_cleanly(driver):
    script = (
        "import pycuda.driver as cuda, tests.infer.test_pycuda as t; cuda.init();"
        "runner = t.open_gpu_thread(t.TorchProgram()).thing; runner.start(t.make_inputs(0, t.SIZE_WH))"
    )
    root = Path(__file__).parents[2]
    process = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, check=False)
    assert (process.returncode, process.stderr) == (0, b"")


def test_fake_driver_api_is_subset_of_pycuda():
    driver = pytest.importorskip("pycuda.driver")
    fake = ast.parse((FAKES / "pycuda" / "driver.py").read_text())
    classes = [node for node in fake.body if isinstance(node, ast.ClassDef) and node.name[0] != "_"]
    missing_names = {
        f"{class_node.name}.{member.name}"
        for class_node in classes
        for member in class_node.body
        if isinstance(member, ast.FunctionDef) and member.name[0] != "_"
        if not hasattr(getattr(driver, class_node.name, None), member.name)
    }
    assert missing_names == {"Work.is_after", "Work.may_overlap"}  # the fake's own bookkeeping
