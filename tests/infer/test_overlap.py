"""Pipelined inference. The `cuda` fixture fails any test in which streams race."""

import gc
import itertools
import weakref
from contextlib import closing

import numpy as np
import pytest
from typer.testing import CliRunner

import rtfuse
from rtfuse.cli.fuse import app
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.errors import BackendError, InputError
from rtfuse.formats.images import read_image, write_image
from rtfuse.infer import gpu_runners
from rtfuse.infer.backends import open_runner
from rtfuse.infer.overlap import iter_pipelined
from tests.infer.support import (
    assert_outputs_equal,
    make_inputs,
    parametrize_versions,
    run_sequentially,
    start_frames,
)
from tests.support.waiting import wait_until

SIZE_WH, SMALLER_WH = (44, 28), (16, 12)
SIZES = [SIZE_WH] * 6


def get_enqueued_work(cuda, kind):
    return [work for work in cuda.enqueued_work if work.kind == kind]


@pytest.fixture
def runner(cuda, network):
    with closing(open_runner(network, "tensorrt")) as runner:
        yield runner


@pytest.fixture
def auto_runner(cuda, network, monkeypatch):
    monkeypatch.setattr(gpu_runners, "_measure_run_ms", lambda runner, _: 2 if runner.backend == "cpu" else 1)
    with closing(open_runner(network, "auto")) as runner:
        yield runner


def wait_until_on_gpu(auto_runner):
    wait_until(lambda: auto_runner.run(make_inputs()) and auto_runner.backend != "cpu", timeout_s=120)


@parametrize_versions
def test_pipelined_outputs_equal_sequential_outputs(runner):
    assert_outputs_equal(list(iter_pipelined(start_frames(runner, SIZES))), run_sequentially(runner, SIZES))


def test_compute_overlaps_next_upload_and_previous_download(cuda, runner):
    runner.run(make_inputs())
    created_counts = cuda.created_counts.copy()
    cuda.enqueued_work.clear()
    list(iter_pipelined(start_frames(runner, SIZES)))
    engines, uploads, downloads = (get_enqueued_work(cuda, kind) for kind in ("engine", "htod", "dtoh"))
    assert len(uploads) == 1 + 2 * len(SIZES)  # the state is uploaded only once
    for index in range(1, len(SIZES) - 1):
        next_uploads, previous_downloads = (
            uploads[2 * index + 3 : 2 * index + 5],
            downloads[2 * index - 2 : 2 * index],
        )
        assert [engines[index].may_overlap(copy) for copy in next_uploads + previous_downloads] == [True] * 4
        assert engines[index].is_after(engines[index - 1])
    assert cuda.created_counts == created_counts


def test_synchronous_run_uses_one_stream(cuda, runner):
    runner.run(make_inputs())
    assert len({work.handle for work in cuda.enqueued_work}) == 1


def test_fake_driver_detects_missing_stream_wait(cuda, runner, monkeypatch):
    monkeypatch.setattr(cuda.Stream, "wait_for_event", lambda *_: None)
    list(iter_pipelined(start_frames(runner, SIZES)))
    assert {"engine races with htod", "dtoh races with engine"} <= set(cuda.violations)
    cuda.violations.clear()


def test_integrated_gpu_pipelines_without_copies(cuda, network, monkeypatch):
    monkeypatch.setenv("FAKE_GPU", "Orin")
    with closing(open_runner(network, "tensorrt")) as runner:
        assert_outputs_equal(
            list(iter_pipelined(start_frames(runner, SIZES))), run_sequentially(runner, SIZES)
        )
    assert not cuda.copy_counts


def test_size_change_drops_no_frame(runner):
    sizes = [SIZE_WH, SIZE_WH, SMALLER_WH, SMALLER_WH, SIZE_WH]
    assert_outputs_equal(list(iter_pipelined(start_frames(runner, sizes))), run_sequentially(runner, sizes))


def test_pending_results_survive_other_runs_and_close(runner):
    expected = list(run_sequentially(runner, SIZES))
    wait_functions = []
    for index, wait_for_result in enumerate(start_frames(runner, SIZES)):
        wait_functions.append(wait_for_result)
        if index == 3:
            runner.run(make_inputs(99))
    runner.close()
    assert_outputs_equal([wait_for_result() for wait_for_result in reversed(wait_functions)], expected[::-1])


def test_start_error_is_raised_after_earlier_results(runner, monkeypatch):
    expected = list(run_sequentially(runner, SIZES))
    results = iter_pipelined(start_frames(runner, SIZES))
    outputs = [next(results)]
    monkeypatch.setenv("FAKE_FAULTS", "execute_async_v3")
    with pytest.raises(BackendError, match="could not run an engine"):
        outputs.extend(results)
    assert_outputs_equal(outputs, expected[:2])


def test_synchronization_failure_raises_backend_error(runner, monkeypatch):
    results = iter_pipelined(start_frames(runner, SIZES))
    next(results)
    monkeypatch.setenv("FAKE_FAULTS", "synchronize")
    with pytest.raises(BackendError, match="illegal memory access"):
        next(results)


def test_auto_transfers_state_to_gpu_mid_stream(auto_runner, network):
    sizes = SIZES * 3
    results = iter_pipelined(start_frames(auto_runner, sizes))
    outputs = list(itertools.islice(results, gpu_runners.STABLE_FRAME_COUNT - 1))
    assert auto_runner.backend == "cpu"
    wait_until(lambda: auto_runner._probe.selected_runner, timeout_s=120)
    assert_outputs_equal(
        [*outputs, *results], run_sequentially(network.open_cpu_runner(), sizes), tolerance_levels=2
    )
    assert auto_runner.backend == "tensorrt fp16"


@pytest.mark.parametrize("fault", ["execute_async_v3", "synchronize"])
def test_auto_recomputes_failed_frames_on_cpu(cuda, auto_runner, network, monkeypatch, caplog, fault):
    wait_until_on_gpu(auto_runner)
    results = iter_pipelined(start_frames(auto_runner, SIZES))
    outputs = [next(results)]
    monkeypatch.setenv("FAKE_FAULTS", fault)
    assert_outputs_equal(
        [*outputs, *results], run_sequentially(network.open_cpu_runner(), SIZES), tolerance_levels=2
    )
    assert (auto_runner.backend, +cuda.live_counts, caplog.text.count("tensorrt fp16 failed")) == (
        "cpu",
        {},
        1,
    )


def test_pipelining_releases_earlier_outputs(auto_runner):
    wait_until_on_gpu(auto_runner)
    results = iter_pipelined(start_frames(auto_runner, SIZES))
    first = weakref.ref(next(results)["fused"])
    list(itertools.islice(results, 3))
    gc.collect()
    assert first() is None


def make_video_frames(frame_count=5):
    scene = SimulatedScene("visible", (150, 122))
    images = [scene.render(index / 10) for index in range(frame_count)]
    return [{"visible": image, "thermal": 255 - image[..., 2]} for image in images]


@pytest.mark.parametrize(
    ("method", "backend"), [("generator", "tensorrt"), ("generator", "cpu"), ("blend", "cpu")]
)
def test_stream_matches_individual_calls_and_shares_their_state(cuda, method, backend):
    frames = make_video_frames()
    with rtfuse.Fuser(method, backend) as fuser:
        expected = [fuser(**sources) for sources in frames]
        fuser.reset()
        np.testing.assert_array_equal(list(fuser.stream(frames)), expected)
        fuser.reset()
        remaining_frames = iter(frames)
        np.testing.assert_array_equal(list(itertools.islice(fuser.stream(remaining_frames), 2)), expected[:2])
        np.testing.assert_array_equal([fuser(**sources) for sources in remaining_frames], expected[3:])


@pytest.mark.parametrize(
    ("invalid_frame", "message"),
    [((1, 2), "is a tuple; give dicts"), ({"ir": 0}, r"has the keys \['ir'\]"), ({}, "nothing to fuse")],
)
def test_invalid_frame_raises_after_earlier_results(invalid_frame, message):
    outputs = []
    with pytest.raises(InputError, match=message):
        outputs.extend(rtfuse.Fuser("blend").stream([*make_video_frames(2), invalid_frame]))
    assert len(outputs) == 2


def test_fuse_command_pipelines_frames(cuda, tmp_path):
    frames = make_video_frames(3)
    for index, images in enumerate(frames):
        for name, image in images.items():
            write_image(tmp_path / name / f"{index}.png", image)
    path_options = [
        "--thermal",
        tmp_path / "thermal",
        "--visible",
        tmp_path / "visible",
        "-o",
        tmp_path / "out",
    ]
    CliRunner().invoke(app, [*map(str, path_options), "--backend", "tensorrt"], catch_exceptions=False)
    assert get_enqueued_work(cuda, "engine")[-2].may_overlap(get_enqueued_work(cuda, "htod")[-1])
    with rtfuse.Fuser(backend="tensorrt") as fuser:
        np.testing.assert_array_equal(read_image(tmp_path / "out" / "2.png"), fuser(**frames[2]))
