"""Stored files, made from the simulator. Every later release must read them: never regenerate them."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

import rtfuse
from rtfuse.config import RigConfig, ThermalConfig, VisibleConfig
from rtfuse.config.snapshot import create_snapshot, restore_rig
from rtfuse.formats.calibration import load_calibration
from rtfuse.formats.images import read_image
from rtfuse.formats.model_card import read_card
from rtfuse.formats.polar_calibration import load_polar_calibration
from rtfuse.formats.recording.reader import find_takes
from rtfuse.schema import RigSnapshot
from rtfuse.train.recipes import resolve_recipe
from tests.support.synthetic_inputs import make_texture, to_cli_options, write_input_directories

VERSION_1_DIRECTORY = Path(__file__).with_name("version_1")


def test_the_rig_runs_on_its_calibrations(tmp_path):
    shutil.copytree(VERSION_1_DIRECTORY, tmp_path, dirs_exist_ok=True)
    with rtfuse.open_rig(tmp_path / "rig.toml") as rig:
        assert next(iter(rig)).pixels.shape == (64, 80, 3)
        cameras = rig.status()["registration"]["cameras"]
    assert [camera["source"] for camera in cameras.values()] == ["calibration"] * 2


def test_calibrations_load_with_all_their_values():
    cameras = load_calibration(VERSION_1_DIRECTORY / "rig.calibration.json").cameras
    assert (cameras["thermal"].stereo.translation_m, cameras["thermal"].quality.misfits) == (
        (0.05, 0, 0),
        ("7",),
    )
    assert cameras["polar"].view_from_camera == ((4, 0, 1.5), (0, 4, 1.5), (0, 0, 1))
    sensor = load_polar_calibration(VERSION_1_DIRECTORY / "polar.npz")
    assert (sensor.defects.tolist(), sensor.analyser.shape) == ([5 * 40 + 7], (2, 32, 40))


def test_recording_loads_bit_exact_and_replays(cli, tmp_path):
    [session] = find_takes(VERSION_1_DIRECTORY / "recording")
    assert zlib.crc32(b"".join(frame.pixels.tobytes() for _, frame in session.frames())) == 2942715582
    assert "wrote 4 image(s)" in cli("replay", VERSION_1_DIRECTORY / "recording", "-o", tmp_path).stderr


def test_recording_replays_without_the_filters_that_its_rig_lacked(tmp_path):
    [take] = find_takes(VERSION_1_DIRECTORY / "recording")
    rig = restore_rig(take.read_rig_snapshot(), tmp_path)
    assert (rig.thermal.local_contrast, rig.thermal.upscale, rig.visible.denoise) == (0, False, False)
    assert (rig.fusion.method, rig.fusion.model) == ("pyramid", None)
    generator_settings = {**take.read_rig_snapshot().settings, "fusion": {"method": "generator"}}
    assert str(restore_rig(RigSnapshot(generator_settings, {}), tmp_path).fusion.model) == "detail"
    current_rig = restore_rig(create_snapshot(RigConfig(cameras=rig.cameras)), tmp_path)
    assert (current_rig.thermal, current_rig.visible) == (ThermalConfig(), VisibleConfig())


@pytest.mark.parametrize("version", [1, 2])
def test_the_model_fuses_and_can_be_fine_tuned(cli, tmp_path, version):
    directory = VERSION_1_DIRECTORY.with_name(f"version_{version}")
    expected = read_image(directory / "fused.png")
    inputs = to_cli_options(write_input_directories(tmp_path))
    options = "--steps", 1, "--batch", 1, "--crop-px", 64, "--learning-rate", 1e-9
    cli("train", "--fine-tune", directory / "model", *inputs, *options, "-o", tmp_path / "model")
    for model in (directory / "model", tmp_path / "model"):
        with rtfuse.Fuser(backend="cpu", model=model) as fuser:
            fused = fuser(thermal=make_texture(0), visible=make_texture(1))
        assert np.abs(fused.astype(int) - expected).max() <= 2
        assert read_card(model).version == version
    assert resolve_recipe(None, None, str(directory / "model"), None, {}).steps == 500
