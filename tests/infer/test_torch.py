import dataclasses
from contextlib import closing, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rtfuse.errors import BackendError, InputError
from rtfuse.infer import backends, torch_cuda
from rtfuse.infer.backends import open_runner
from tests.infer.support import assert_matches_reference, make_inputs
from tests.support.gpu import requires_gpu


@pytest.fixture(params=["cpu tensors", pytest.param("cuda", marks=requires_gpu)])
def device(request, monkeypatch):
    if request.param != "cuda":
        monkeypatch.setattr(backends, "_has_cuda_driver", lambda: True)
        monkeypatch.setattr(torch_cuda, "_find_device", lambda: (torch.device("cpu"), "no GPU"))


def test_fp16_matches_cpu_at_each_size_and_returns_owned_arrays(device, network):
    with closing(open_runner(network, "torch")) as runner:
        first = assert_matches_reference(runner, network.open_cpu_runner(), make_inputs(1))
        saved_copy = first["fused"].copy()
        assert_matches_reference(runner, network.open_cpu_runner(), make_inputs(2))
        assert_matches_reference(runner, network.open_cpu_runner(), make_inputs(3, size_wh=(16, 12)))
        assert runner.backend == "torch fp16"
    assert np.array_equal(first["fused"], saved_copy)


def test_fp16_overflow_falls_back_to_fp32(device, overflowing_network, caplog):
    with closing(open_runner(overflowing_network, "torch")) as runner:
        assert_matches_reference(
            runner, overflowing_network.open_cpu_runner(), make_inputs(), tolerance_levels=1
        )
        assert runner.backend == "torch fp32"
    assert "torch fp16 is rejected" in caplog.text


def test_transfer_runner_returns_first_image(device):
    images = {"base": make_inputs()["base"], "thermal": make_inputs()["thermal"]}
    runner, _ = backends.open_transfer_runner("torch", {name: 0 * image for name, image in images.items()})
    assert np.array_equal(runner.run(images)["image"], images["base"])


def test_device_error_is_reported_in_one_line(device, network):
    module = network.module()
    module.forward = mock.Mock(side_effect=RuntimeError("CUDA out of memory.\nAdvice follows"))
    with pytest.raises(BackendError, match=r"^PyTorch: CUDA out of memory\.$"):
        open_runner(dataclasses.replace(network, module=lambda: module), "torch").run(make_inputs())


def test_network_without_module_raises_input_error(device, network):
    with pytest.raises(InputError, match="no torch module"):
        open_runner(dataclasses.replace(network, module=None), "torch")


def test_torch_without_cuda_raises_input_error(network, monkeypatch):
    monkeypatch.setattr(backends, "_has_cuda_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="finds no GPU"):
        open_runner(network, "torch")


class FakeCudaGraph(TorchDispatchMode):
    """Emulates a CUDA graph on CPU tensors: records operators, and replays them on the same memory.

    As on a GPU, a capture computes nothing: floating-point results hold NaN until the first replay.
    """

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self._calls.append((operator, args, kwargs or {}, result))
            if result.is_floating_point():
                result.fill_(torch.nan)
        return result

    def replay(self):
        with torch.no_grad():
            for operator, args, kwargs, result in self._calls:
                result.copy_(operator(*args, **kwargs))


@pytest.fixture
def cuda_calls(monkeypatch):
    """Replace torch's stream and graph API with fakes that check signatures. Gives the calls in order."""
    calls = []

    @contextmanager
    def use_stream(stream):
        calls.append("enter side stream")
        yield
        calls.append("exit side stream")

    @contextmanager
    def capture(cuda_graph, capture_error_mode="global"):
        calls.append(f"enter capture ({capture_error_mode})")
        with cuda_graph:
            yield
        calls.append("exit capture")

    fakes = {"stream": use_stream, "graph": capture, "CUDAGraph": FakeCudaGraph}
    for name in ("Stream", "current_stream", *fakes):
        checked_fake = mock.create_autospec(getattr(torch.cuda, name))
        checked_fake.side_effect = fakes.get(name)
        monkeypatch.setattr(torch.cuda, name, checked_fake)
    torch.cuda.Stream.return_value.wait_stream.side_effect = lambda _: calls.append("wait for current stream")
    return calls


def test_graph_is_captured_once_after_warm_up_on_side_stream(cuda_calls):
    replay_graph = torch_cuda._capture_graph(lambda: cuda_calls.append("step"))
    replay_graph()
    assert cuda_calls == [
        "wait for current stream",
        "enter side stream",
        *["step"] * 3,
        "exit side stream",
        "enter capture (thread_local)",
        "step",
        "exit capture",
    ]


def test_graph_replay_computes_each_new_frame_without_calling_the_module(cuda_calls, network, monkeypatch):
    bind_arguments = torch_cuda._bind_arguments
    monkeypatch.setattr(
        torch_cuda,
        "_bind_arguments",
        lambda *arguments: torch_cuda._capture_graph(bind_arguments(*arguments)),
    )
    forward = mock.Mock(wraps=network.module().forward)
    inputs = {name: make_inputs()[name] for name in ("base", "thermal", "state")}
    runner = torch_cuda.TorchRunner(forward, inputs, ["fused", "next_state"], "fp32", torch.device("cpu"))
    forward.reset_mock()
    for seed in (1, 2, 3):
        assert_matches_reference(runner, network.open_cpu_runner(), make_inputs(seed), tolerance_levels=1)
    assert forward.call_count == 0
