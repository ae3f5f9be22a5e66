"""The generator's kernel, ONNX and torch forms agree, and the bundled weights meet their quality goals."""

import shutil
import subprocess
import sys
from functools import cache

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rtfuse
from benchmarks import fusion_quality
from benchmarks.fusion_scenes import ShadowScene, SmokeScene
from rtfuse.config import load_rig
from rtfuse.config.snapshot import create_snapshot, restore_rig
from rtfuse.errors import InputError
from rtfuse.evaluate.baseline import fuse_laplacian_baseline
from rtfuse.evaluate.metrics import compute_flicker
from rtfuse.evaluate.occlusions import to_image8
from rtfuse.formats.model_card import find_bundled_model
from rtfuse.imaging.colour import to_grey
from rtfuse.infer.onnx_cpu import CpuRunner
from rtfuse.methods.generator import blocks
from rtfuse.methods.generator.method import describe_network
from rtfuse.methods.generator.network import compute_block_statistics
from rtfuse.runtime.jit import as_readonly
from rtfuse.runtime.thread_budget import override_thread_budget
from rtfuse.schema import parse_variant_name
from tests.support.synthetic_inputs import make_texture

MODALITY_SETS = [("thermal",), ("dolp",), ("thermal", "dolp")]
SHAPE = (192, 256)


@cache
def load_implementations(modalities, variant):
    network, _ = describe_network(find_bundled_model("generator", modalities, variant))
    return network.cpu(), CpuRunner(network.onnx), network.module()


def make_background(seed, shape=SHAPE):
    return make_texture(seed, shape) // 3 + 30


def add_warm_figure(x, thermal):
    thermal = thermal.copy()
    thermal[70:130, x : x + 20] = 220
    return thermal


@settings(max_examples=25)
@given(
    st.sampled_from(MODALITY_SETS),
    st.sampled_from(["natural", "detail"]),
    st.integers(1, 75),
    st.integers(1, 75),
    st.sampled_from([1, 3]),
    st.integers(0, 99),
)
def test_kernels_and_onnx_match_torch_over_a_sequence(modalities, variant, height, width, channels, seed):
    kernels, onnx, module = load_implementations(modalities, variant)
    rng = np.random.default_rng(seed)
    still = rng.uniform(-40, 300, (3, 1, width)) + rng.uniform(-60, 60, (3, height, 1))
    state = np.zeros((1, 2 + len(modalities), *blocks.get_grid_shape((height, width))), np.float32)
    for _ in range(3):
        base, *secondary_images = to_image8(still + rng.normal(0, 4, still.shape))
        base = np.dstack([base, base[::-1], base // 2][:channels])
        inputs = {"state": state, "base": base, **dict(zip(modalities, secondary_images, strict=False))}
        with torch.no_grad():
            fused, state = (out.numpy() for out in module(*map(torch.tensor, inputs.values())))
        for runner in (kernels, onnx):
            outputs = runner.run(inputs)
            assert np.abs(outputs["fused"].astype(int) - fused).max() <= 1
            np.testing.assert_allclose(outputs["next_state"], state, atol=0.02)


@given(st.integers(2, 3), st.integers(1, 70), st.integers(1, 70), st.sampled_from([2, 256]))
def test_block_statistics_match_torch_even_at_full_contrast(source_count, height, width, levels):
    steps = np.random.default_rng(height).integers(levels, size=(source_count, height, width))
    images = (steps * (255 // (levels - 1))).astype(np.uint8)
    measured = blocks.BlockStatistics(source_count, (height, width))
    measured.measure_sources([as_readonly(image) for image in images])
    padded = np.pad(images, [(0, 0), (0, -height % blocks.TILE_PX), (0, -width % blocks.TILE_PX)], "edge")
    np.testing.assert_allclose(
        measured.fine, compute_block_statistics(torch.tensor(padded)[None].float())[0], atol=1e-4
    )


def test_result_is_independent_of_thread_count(monkeypatch):
    monkeypatch.setattr(blocks, "_MIN_BAND_PX", 1000)
    inputs = {
        "thermal": make_texture(0, (131, 97)),
        "visible": cv2.merge([make_texture(n, (131, 97)) for n in (1, 2, 3)]),
    }
    results = []
    for thread_count in (1, 5):
        with override_thread_budget(thread_count):
            results.append(rtfuse.fuse(**inputs))
    np.testing.assert_array_equal(*results)


def test_colour_keeps_the_chroma_of_the_visible_image():
    visible, thermal = cv2.merge([make_background(seed) + 40 for seed in (1, 2, 3)]), make_background(4)
    change = rtfuse.fuse(thermal=thermal, visible=visible, denoise=False).astype(int) - visible
    grey_change = rtfuse.fuse(thermal=thermal, visible=to_grey(visible)).astype(int) - to_grey(visible)
    np.testing.assert_array_equal(change, np.dstack([grey_change] * 3))


@pytest.mark.parametrize("modalities", MODALITY_SETS)
def test_uniform_sources_give_a_uniform_result_that_tracks_their_level(modalities):
    means = []
    for level in (0, 90, 255):
        blank = np.full(SHAPE, level, np.uint8)
        fused = rtfuse.fuse(visible=blank, **dict.fromkeys(modalities, blank)).astype(int)
        assert max(np.abs(np.diff(fused, axis=axis)).max() for axis in (0, 1)) <= 1
        means.append(fused.mean())
    assert means == pytest.approx([0, 90, 255], abs=12)


@pytest.mark.parametrize("smoke", [0, 60, 128, 200, 255])
def test_warm_figure_has_contrast_in_smoke_of_any_brightness(smoke):
    visible = make_background(1)
    visible[30:170, 50:210] = smoke
    fused = rtfuse.fuse(thermal=add_warm_figure(120, make_background(2)), visible=cv2.blur(visible, (15, 15)))
    assert fused[75:125, 124:136].mean() - fused[75:125, np.r_[95:112, 148:165]].mean() >= 90


def test_dark_figure_on_snow_stays_dark():
    visible = make_background(1) // 3 + 200
    visible[70:130, 120:140] = 60
    fused = rtfuse.fuse(thermal=add_warm_figure(120, make_background(2)), visible=visible)
    assert fused[75:125, 124:136].mean() < 80
    assert fused[75:125, np.r_[95:112, 148:165]].mean() > 200


@pytest.mark.parametrize(("model", "is_kept"), [(None, True), ("natural", True), ("detail", False)])
def test_cold_white_sky_is_kept_unless_the_detail_variant_is_selected(model, is_kept):
    thermal, visible = make_background(1) + 80, make_background(2)
    thermal[:100], visible[:100] = 10, 235
    fused = rtfuse.Fuser(model=model)(thermal=thermal, visible=visible)
    assert (abs(fused[:80].mean() - 235) < 8) == is_kept


def test_variant_name_in_a_rig_file_survives_recording_and_yields_to_a_directory(tmp_path):
    (tmp_path / "rig.toml").write_text('fusion.model = "detail"\ncameras.thermal.kind = "simulated"\n')
    recorded_rig = restore_rig(create_snapshot(load_rig(tmp_path / "rig.toml")), tmp_path)
    assert parse_variant_name(recorded_rig.fusion.model) == "detail"
    shutil.copytree(find_bundled_model("generator", ["thermal"]), tmp_path / "detail")
    assert load_rig(tmp_path / "rig.toml").fusion.model == tmp_path / "detail"
    with pytest.raises(InputError, match="for generator, not polar-net"):
        rtfuse.Fuser("polar-net", model="detail")


def test_static_noisy_scene_flickers_less_than_baseline():
    rng, fuser = np.random.default_rng(0), rtfuse.Fuser(backend="cpu")
    scene = [cv2.blur(make_background(seed), (5, 5)) for seed in (1, 2)]
    noise = [cv2.blur(rng.normal(0, 4, SHAPE), (3, 3)) + rng.normal(0, 0.5) for _ in range(40)]
    frames = [(to_image8(scene[0] + noise[n]), to_image8(scene[1] + noise[n + 20])) for n in range(20)]
    generator_frames = np.array([fuser(thermal=thermal, visible=visible) for thermal, visible in frames], int)
    baseline_frames = np.array([fuse_laplacian_baseline(*frame) for frame in frames], int)
    assert compute_flicker(generator_frames.mean((1, 2))) < compute_flicker(baseline_frames.mean((1, 2)))
    assert np.abs(np.diff(generator_frames, axis=0)).mean() < np.abs(np.diff(baseline_frames, axis=0)).mean()


def test_moving_figure_causes_no_ghosting():
    fuser, thermal, visible = rtfuse.Fuser(backend="cpu"), make_background(1), make_background(2)
    for x in range(40, 200, 8):
        fused = fuser(thermal=add_warm_figure(x, thermal), visible=visible)
    still = rtfuse.fuse(thermal=add_warm_figure(x, thermal), visible=visible)
    assert np.abs(fused.astype(int) - still)[70:130, 40:x].max() <= 8


def test_scene_cut_and_reset_clear_temporal_state():
    fuser, next_scene = (
        rtfuse.Fuser(backend="cpu"),
        {"thermal": make_texture(3, SHAPE), "visible": make_texture(4, SHAPE)},
    )
    fuser(thermal=make_background(1), visible=make_background(2))
    assert np.abs(fuser(**next_scene).astype(int) - rtfuse.fuse(**next_scene)).mean() < 1
    fuser(thermal=next_scene["thermal"], visible=next_scene["visible"] + 2)
    fuser.reset()
    np.testing.assert_array_equal(fuser(**next_scene), rtfuse.fuse(**next_scene))


def test_change_of_modalities_or_size_resets_state():
    fuser = rtfuse.Fuser(backend="cpu")
    for shape, names in [
        ((64, 80), ["thermal"]),
        ((64, 80), ["dolp"]),
        ((61, 77), ["dolp"]),
        ((9, 9), MODALITY_SETS[2]),
    ]:
        inputs = {"visible": make_background(0, shape), **{name: make_background(1, shape) for name in names}}
        np.testing.assert_array_equal(fuser(**inputs), rtfuse.fuse(**inputs))


def test_custom_model_zero_fills_absent_modality_and_rejects_unsupported_one():
    visible, secondary = make_texture(0), make_texture(1)
    three_way = rtfuse.Fuser(model=find_bundled_model("generator", MODALITY_SETS[2]))
    expected = rtfuse.fuse(thermal=secondary, visible=visible, dolp=np.zeros_like(secondary))
    np.testing.assert_array_equal(three_way(thermal=secondary, visible=visible), expected)
    with pytest.raises(InputError, match="trained without dolp"):
        rtfuse.Fuser(model=find_bundled_model("generator", ["thermal"]))(s0=visible, dolp=secondary)


def test_the_cpu_path_does_not_import_torch():
    script = "import sys, numpy, rtfuse; p = numpy.ones((8, 8), 'u1'); rtfuse.fuse(thermal=p, visible=p)"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"], check=True)


def test_three_way_fusion_reveals_simulated_person_and_glass():
    smoke_scene = SmokeScene()
    visible, thermal, dolp = smoke_scene.inputs.base, smoke_scene.inputs.thermal, smoke_scene.inputs.dolp
    assert max(map(abs, smoke_scene.measure_contrasts(visible).values())) < 10
    assert (
        min(smoke_scene.measure_contrasts(rtfuse.fuse(thermal=thermal, visible=visible, dolp=dolp)).values())
        > 50
    )


def test_dolp_texture_is_fused_into_shadow_without_its_noise():
    shadow_scene = ShadowScene()
    gains = shadow_scene.measure_gains(rtfuse.fuse(s0=shadow_scene.s0, dolp=shadow_scene.dolp))
    assert gains["texture_gain"] > 0.6
    assert gains["noise_gain"] < 0.35


def test_soldier_has_contrast_in_real_smoke(data):
    assert fusion_quality.measure_soldier_contrast(fusion_quality.fuse_thermal) >= 100
    assert fusion_quality.measure_soldier_contrast(fusion_quality.fuse_with_zero_dolp) >= 100


def test_fish_under_water_glare_keep_their_contrast(data):
    in_s0 = fusion_quality.measure_fish_contrast(lambda _, s0: s0)
    assert fusion_quality.measure_fish_contrast(fusion_quality.fuse_polar) >= 0.9 * in_s0
