import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rtfuse
from rtfuse.config.recipe import DatasetConfig, Recipe
from rtfuse.encode.video_file import write_video
from rtfuse.errors import InputError
from rtfuse.formats.calibration import Calibration, save_calibration
from rtfuse.formats.images import write_image
from rtfuse.train import data as train_data
from rtfuse.train.recipes import resolve_recipe
from rtfuse.train.samples import SampleSet, TrainingDataset, TrainingSample
from tests.support.synthetic_inputs import make_texture, write_input_directories


def load_sample_set(root, **inputs):
    recipe_fields = {"steps": 1, "batch": 1, "crop_px": 32, "learning_rate": 1, "validation_share": 0.2}
    recipe = Recipe(
        method="any", layers=["thermal"], data=[DatasetConfig(name="set", **inputs)], **recipe_fields
    )
    return train_data.load_dataset(recipe, root).sets[0]


def list_indices(samples):
    return [int(sample.name.rpartition("/")[2]) for sample in samples]


def test_directory_validation_is_evenly_spaced_and_labels_are_optional(tmp_path, caplog):
    write_input_directories(tmp_path, names=range(10))
    for name in ("3", "stray"):
        write_image(tmp_path / f"labels/{name}.png", np.full((64, 80), 2, np.uint8))
    samples = load_sample_set(tmp_path, thermal="thermal", visible="visible", labels="labels")
    assert (list_indices(samples.training), list_indices(samples.validation)) == (
        [0, 1, 3, 4, 5, 6, 8, 9],
        [2, 7],
    )
    assert list_indices(sample for sample in samples.training if sample.labels is not None) == [3]
    np.testing.assert_array_equal(samples.training[1].thermal, make_texture([0, 1]))
    assert "stray.png" in caplog.text


def test_boxes_become_labels_and_excluded_samples_are_left_out(tmp_path, caplog):
    write_input_directories(tmp_path, names=range(7))
    (tmp_path / "boxes.csv").write_text("name,x0,y0,x1,y1\n0,10,20,30,50\nstray,1,1,9,9\n")
    inputs = {"thermal": "thermal", "visible": "visible", "boxes": "boxes.csv", "exclude": ["[56]"]}
    samples = load_sample_set(tmp_path, **inputs)
    assert list_indices(samples.training) == [0, 1, 3, 4]
    labels = samples.training[0].labels
    assert np.count_nonzero(labels) == np.count_nonzero(labels[20:50, 10:30] == 2) > 0
    assert "such as stray" in caplog.text


def test_labels_of_wrong_size_are_rejected(tmp_path):
    write_input_directories(tmp_path, ["labels"], shape=(50, 50))
    with pytest.raises(InputError, match="8-bit grey, 80x64"):
        load_sample_set(tmp_path, labels="labels", **write_input_directories(tmp_path))


def test_video_validates_on_its_end_and_is_subsampled_to_fit_memory(tmp_path, monkeypatch):
    for name in ("thermal", "visible"):
        with write_video(tmp_path / f"{name}.mp4", 30) as video:
            for index in range(37):
                video.write(make_texture(index))
    monkeypatch.setattr(train_data, "MAX_SET_BYTES", 12 * 2 * 64 * 80)
    samples = load_sample_set(tmp_path, thermal="thermal.mp4", visible="visible.mp4")
    assert (list_indices(samples.training), list_indices(samples.validation)) == (
        list(range(0, 32, 4)),
        [32, 36],
    )


def test_raw_thermal_is_preprocessed_and_registered(tmp_path):
    for name in "ab":
        small = cv2.resize(make_texture(0), (40, 32), interpolation=cv2.INTER_AREA)
        write_image(tmp_path / f"thermal/{name}.png", 7000 + 3 * small.astype(np.uint16))
        write_image(tmp_path / f"visible/{name}.png", np.roll(make_texture(0), 6, axis=1))
    visible_from_thermal = np.array([[2, 0, 6.5], [0, 2, 0.5], [0, 0, 1]])
    sizes = {"thermal": (40, 32), "visible": (80, 64)}
    save_calibration(
        tmp_path / "rig.json", Calibration.from_homographies(sizes, {"thermal": visible_from_thermal})
    )
    sample = load_sample_set(tmp_path, thermal="thermal", visible="visible", calibration="rig.json").training[
        0
    ]
    assert np.corrcoef(sample.thermal[8:-8, 16:-8].ravel(), sample.base[8:-8, 16:-8].ravel())[0, 1] > 0.97
    assert np.ptp(sample.thermal) > 100  # without automatic gain it would be 3


def test_mosaics_and_four_angle_directories_give_expected_polarization(tmp_path):
    angles = {0: 160, 45: 100, 90: 40, 135: 100}  # S0/2 = 100, DoLP = 0.6
    cell = np.uint8([[angles[90], angles[45]], [angles[135], angles[0]]])
    for name in "ab":
        write_image(tmp_path / f"raw/{name}.png", np.tile(cell, (48, 64)))
        for angle, level in angles.items():
            write_image(tmp_path / f"angles/i{angle}/{name}.png", np.full((48, 64), level, np.uint8))
    for directory in ("raw", "angles"):
        sample = load_sample_set(tmp_path, polar=directory).training[0]
        np.testing.assert_allclose(sample.base, np.full((48, 64), 100), atol=1)
        np.testing.assert_allclose(sample.dolp, np.full((48, 64), 153), atol=1)


def test_raw_recording_samples_match_live_fusion_inputs(tmp_path):
    write_input_directories(tmp_path, ["visible"], names=range(10))
    for index in range(10):
        write_image(
            tmp_path / f"thermal/{index}.png", 7000 + 3 * make_texture(index, (32, 40)).astype(np.uint16)
        )
    cameras = "".join(
        f'[cameras.{role}]\nkind = "file"\npath = "{role}"\nloop = true\n' for role in ("thermal", "visible")
    )
    sections = '[fusion]\nmethod = "blend"\nregistered = true\n[thermal]\nlevel = 7400\nspan = 1600\n'
    (tmp_path / "rig.toml").write_text(f'{cameras}{sections}[record]\ndir = "takes"\nraw = true\n')
    live_images = set()
    with rtfuse.open_rig(tmp_path / "rig.toml") as rig:
        for frame in rig:
            if len(frame.aligned) == 2:
                live_images.add(frame.aligned["thermal"].picture.tobytes())
            if len(live_images) == 10:
                break
    samples = load_sample_set(tmp_path, recording="takes")
    assert samples.validation
    assert len(samples.training) >= 5
    assert {sample.thermal.tobytes() for sample in samples.training} <= live_images
    recipe = resolve_recipe(
        None, None, "generator", DatasetConfig(name="own", recording=tmp_path / "takes"), {}
    )
    assert (recipe.layers, recipe.start_from.name) == (("thermal",), "natural-thermal")


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 60))
def test_crops_are_square_and_aligned_for_any_size(height, width, side):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 255, (height, width), np.uint8)
    crop = TrainingSample("", image, dolp=image + 1).crop_randomly(rng, side)
    assert crop.base.shape == (side, side)
    assert crop.thermal is None
    np.testing.assert_array_equal(crop.dolp, crop.base + 1)


def test_sets_with_the_modality_are_drawn_by_weight():
    def make_sample_set(name, weight, count, modality):
        samples = [TrainingSample(name, make_texture(0), **{modality: make_texture(1)})] * count
        return SampleSet(DatasetConfig(name=name, polar="any", weight=weight), samples, [])

    dataset = TrainingDataset(
        [
            make_sample_set("few", 3, 1, "dolp"),
            make_sample_set("thermal_only", 9, 1, "thermal"),
            make_sample_set("many", 1, 50, "dolp"),
        ]
    )
    rng = np.random.default_rng(0)
    names = [dataset.draw_sample(rng, "dolp").name for _ in range(1000)]
    assert (names.count("few"), names.count("thermal_only")) == (pytest.approx(750, abs=40), 0)
