"""Every interface gives the same pixels for the same input."""

import pickle

import numpy as np
import pytest
from typer.testing import CliRunner

import rtfuse
from rtfuse.cli import app
from rtfuse.cli.replay import _override_fusion
from rtfuse.config import FusionConfig
from rtfuse.config.recipe import Recipe
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.evaluate import comparison
from rtfuse.formats.calibration import Calibration, save_calibration
from rtfuse.formats.images import list_images, read_image, write_image
from rtfuse.imaging.colour import to_grey
from rtfuse.runtime.channels import Channel
from rtfuse.train.data import load_dataset
from tests.support.rigs import write_rig

SIZES = {"visible": (320, 256), "thermal": (120, 90)}
VISIBLE_FROM_THERMAL = np.array([[2, 0.05, 40], [-0.05, 2, 35], [0, 0, 1]])  # leaves a border on each side
FRAME_COUNT, RATE_HZ, KELVIN_PER_COUNT = 4, 30, 0.04
PICTURE = {
    "palette": "warm-tint",
    "thermal_emphasis": -0.3,
    "shadow_lift": 0.4,
    "isotherm": 28,
    "warm_threshold": 0.05,
}
SCALE_SECTIONS = {"picture": {"palette": "rainbow", "colour_scale": True}, "thermal": {"local_contrast": 0.2}}
THERMAL = {"level": 20, "span": 35}


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def format_options(**values):
    options = {f"--{name.replace('_', '-')}": value for name, value in values.items()}
    return [option if value is True else f"{option}={value}" for option, value in options.items()]


def assert_images_equal(actual_images, expected_images):
    assert len(actual_images) == len(expected_images) > 0
    for actual, expected in zip(actual_images, expected_images, strict=True):
        np.testing.assert_array_equal(actual, expected)


def read_directory(directory):
    return [read_image(path) for path in list_images(directory)]


@pytest.fixture
def samples(tmp_path, monkeypatch):
    """Raw frames of a moving scene, also written to `thermal/` and `visible/`, with a calibration."""
    monkeypatch.chdir(tmp_path)
    scenes = {role: SimulatedScene(role, size) for role, size in SIZES.items()}
    samples = [{role: scene.render(index) for role, scene in scenes.items()} for index in range(FRAME_COUNT)]
    for index, sample in enumerate(samples):
        sample["thermal"] = sample["thermal"] + np.uint16(20 * index)  # makes the gain's state matter
        for role, image in sample.items():
            write_image(tmp_path / role / f"{index}.png", image)
    calibration = Calibration.from_homographies(SIZES, {"thermal": VISIBLE_FROM_THERMAL})
    save_calibration(tmp_path / "rig.calibration.json", calibration)
    return samples


def run_live_rig(directory, monkeypatch, **sections):
    """Return every frame that a rig of file cameras publishes. It also makes a raw recording."""
    frames, publish = [], Channel.publish

    def record_and_publish(channel, message):
        if isinstance(message, rtfuse.FusedFrame):
            frames.append(message)
        publish(channel, message)

    monkeypatch.setattr(Channel, "publish", record_and_publish)
    cameras = {role: {"kind": "file", "path": role, "rate_hz": 2} for role in SIZES}
    cameras["thermal"]["kelvin_per_count"] = KELVIN_PER_COUNT
    rig_file = write_rig(
        directory,
        cameras,
        fusion={"calibration": "rig.calibration.json", "backend": "cpu"},
        registration={"drift": "off"},
        record={"dir": "recordings", "raw": True},
        **sections,
    )
    with rtfuse.open_rig(rig_file) as rig:
        assert rig.wait(120)
    return frames


@pytest.mark.parametrize(
    "sections",
    [{}, {"picture": PICTURE, "thermal": THERMAL}, SCALE_SECTIONS],
    ids=["default", "styled", "scale"],
)
def test_live_replay_fuse_and_fuser_agree(tmp_path, monkeypatch, samples, sections):
    live_frames = run_live_rig(tmp_path, monkeypatch, **sections)
    assert [frame.notice for frame in live_frames] == [""] * FRAME_COUNT
    expected = [frame.pixels for frame in live_frames]
    options = {
        "calibration": "rig.calibration.json",
        "kelvin_per_count": KELVIN_PER_COUNT,
        **sections.get("picture", {}),
        **sections.get("thermal", {}),
    }

    run_command("replay", "recordings", "-o", "replayed", "--backend", "cpu")
    assert_images_equal(read_directory(tmp_path / "replayed"), expected)

    with rtfuse.Fuser(backend="cpu", rate_hz=2, **options) as fuser:
        assert_images_equal([fuser(**sample) for sample in samples], expected)
    with rtfuse.Fuser(backend="cpu", rate_hz=2, **options) as fuser:
        assert_images_equal(list(fuser.stream(samples)), expected)
    with rtfuse.Fuser(backend="cpu", **options) as fuser:
        frames = [fuser.process_frame(**sample, time_s=index / 2) for index, sample in enumerate(samples)]
    assert_images_equal([frame.pixels for frame in frames], expected)
    assert_images_equal([frame.celsius for frame in frames], [frame.celsius for frame in live_frames])

    run_command(
        "fuse",
        "--thermal=thermal",
        "--visible=visible",
        "-o",
        "stills",
        "--backend=cpu",
        *format_options(**options),
    )
    stills = [rtfuse.fuse(**sample, **options) for sample in samples]
    assert_images_equal(read_directory(tmp_path / "stills"), stills)
    np.testing.assert_array_equal(stills[0], expected[0])


def test_night_filter_and_upscaler_follow_their_settings_in_every_interface(tmp_path, monkeypatch, samples):
    rng = np.random.default_rng(0)
    for index, sample in enumerate(samples):
        sample["visible"] = sample["visible"] // 5 + rng.integers(0, 16, sample["visible"].shape, np.uint8)
        write_image(tmp_path / "visible" / f"{index}.png", sample["visible"])
    options = {"calibration": "rig.calibration.json", "kelvin_per_count": KELVIN_PER_COUNT}

    def process_samples(**switches):
        with rtfuse.Fuser(backend="cpu", rate_hz=2, **options, **switches) as fuser:
            return [fuser.process_frame(**sample) for sample in samples]

    enabled, disabled = process_samples(), process_samples(upscale=False, denoise=False)
    for role in SIZES:
        assert (enabled[-1].aligned[role].picture != disabled[-1].aligned[role].picture).mean() > 0.05
        np.testing.assert_array_equal(enabled[-1].aligned[role].raw.pixels, samples[-1][role])
    np.testing.assert_array_equal(disabled[-1].inputs.base, samples[-1]["visible"])
    np.testing.assert_array_equal(enabled[-1].celsius, disabled[-1].celsius)

    expected = [frame.pixels for frame in disabled]
    live_frames = run_live_rig(tmp_path, monkeypatch, thermal={"upscale": False}, visible={"denoise": False})
    assert_images_equal([frame.pixels for frame in live_frames], expected)
    run_command("replay", "recordings", "-o", "replayed", "--backend", "cpu")
    assert_images_equal(read_directory(tmp_path / "replayed"), expected)
    inputs = [
        "--thermal=thermal/0.png",
        "--visible=visible/0.png",
        "--backend=cpu",
        *format_options(**options),
    ]
    run_command("fuse", *inputs, "-o", "fused.png", "--no-upscale", "--no-denoise-visible")
    np.testing.assert_array_equal(read_image(tmp_path / "fused.png"), expected[0])


@pytest.mark.parametrize("is_video", [False, True])
def test_evaluate_scores_the_pixels_that_fuser_gives(monkeypatch, samples, is_video):
    scored_images, score_results = [], comparison.score_results

    def record_and_score(scene_results, *arguments):
        scene_results = list(scene_results)
        scored_images.extend(scene.results["generator"] for scene in scene_results)
        return score_results(scene_results, *arguments)

    monkeypatch.setattr(comparison, "score_results", record_and_score)
    options = format_options(
        thermal="thermal",
        visible="visible",
        calibration="rig.calibration.json",
        method="generator",
        backend="cpu",
        metrics="SD",
    )
    run_command("evaluate", *options, *["--sequence"] * is_video)
    expected = []
    with rtfuse.Fuser(backend="cpu", calibration="rig.calibration.json") as fuser:
        for sample in samples:
            if not is_video:
                fuser.reset()
            expected.append(fuser(**sample))
    assert_images_equal(scored_images, expected)


@pytest.mark.parametrize("source", ["files", "recording"])
def test_training_reads_the_inputs_that_a_method_receives(tmp_path, monkeypatch, samples, source):
    if source == "recording":
        frames = run_live_rig(tmp_path, monkeypatch)
        data = {"recording": "recordings"}
    else:
        fusers = [rtfuse.Fuser("blend", calibration="rig.calibration.json") for _ in samples]
        frames = [fuser.process_frame(**sample) for fuser, sample in zip(fusers, samples, strict=True)]
        data = {"thermal": "thermal", "visible": "visible", "calibration": "rig.calibration.json"}
    schedule = {"steps": 1, "batch": 1, "crop_px": 64, "learning_rate": 1e-3}
    recipe = Recipe(method="generator", layers=["thermal"], data=[{"name": source, **data}], **schedule)
    [sample_set] = load_dataset(recipe, tmp_path).sets
    loaded = sorted([*sample_set.training, *sample_set.validation], key=lambda sample: sample.name)
    assert_images_equal([sample.thermal for sample in loaded], [frame.inputs.thermal for frame in frames])
    assert_images_equal([sample.base for sample in loaded], [to_grey(frame.inputs.base) for frame in frames])


def test_polarization_agrees_between_live_fuse_and_fuser(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mosaic = SimulatedScene("polar", (320, 256)).render(1)
    write_image(tmp_path / "mosaic.png", mosaic)
    rig_file = write_rig(
        tmp_path, {"polar": {"kind": "file", "path": "mosaic.png"}}, fusion={"backend": "cpu"}
    )
    with rtfuse.open_rig(rig_file) as rig:
        expected = next(iter(rig)).pixels
    run_command("fuse", "--polar=mosaic.png", "--backend=cpu", "-o", "fused.png")
    from_arrays = rtfuse.fuse(polar=rtfuse.stokes(mosaic, "adaptive-half"))
    assert_images_equal([read_image(tmp_path / "fused.png"), from_arrays], [expected] * 2)


@pytest.mark.parametrize("method, expected_vgg", [(None, "vgg16"), ("latlrr-gan", None)])
def test_replay_keeps_the_recorded_weights_only_for_the_recorded_method(method, expected_vgg):
    recorded = FusionConfig(method="rpca-latlrr", model="weights", vgg="vgg16")
    fusion = _override_fusion(recorded, method, {"backend": "auto"})
    assert (fusion.vgg, fusion.model is None) == (expected_vgg, bool(method))


def test_frame_of_three_cameras_can_be_pickled(tmp_path):
    with rtfuse.open_rig(write_rig(tmp_path)) as rig:
        frame = next(frame for frame in rig if not frame.notice)
    restored = pickle.loads(pickle.dumps(frame))
    np.testing.assert_array_equal(restored.aligned["polar"].picture, frame.aligned["polar"].picture)
    np.testing.assert_array_equal(restored.celsius, frame.celsius)
