"""The observer's measurements, on images with known answers and against the reference on real ones."""

import json
import runpy

import cv2
import numpy as np
import pytest

from benchmarks import fusion_visibility
from benchmarks.metrics import get_reference_path
from benchmarks.person_detection import compute_average_precision
from rtfuse.errors import InputError
from rtfuse.evaluate import visibility
from rtfuse.evaluate.people import read_person_boxes
from rtfuse.imaging.colour import to_bgr
from tests.support.requirements import skip_or_fail
from tests.support.synthetic_inputs import make_texture

SHAPE = (160, 200)
PERSON = np.s_[60:110, 90:110]


def draw_person(background_level, person_level):
    image = np.full(SHAPE, background_level, np.uint8)
    image[PERSON] = person_level
    return image


def measure_person(fused):
    mask = draw_person(0, 1) > 0
    [scores] = visibility.measure_people(draw_person(40, 200), draw_person(40, 60), fused, [mask])
    return scores


def test_person_scores_have_their_known_values():
    assert measure_person(draw_person(40, 200)) == pytest.approx((1, 0, 0), abs=1e-4)
    assert measure_person(draw_person(200, 40)).contrast == pytest.approx(1, abs=1e-3)
    assert measure_person(draw_person(40, 40)).contrast == pytest.approx(0, abs=1e-3)
    assert measure_person(draw_person(40, 255)).clipped == 1
    with_halo = draw_person(40, 200)
    with_halo[45:125, 75:125][with_halo[45:125, 75:125] == 40] = 0
    assert measure_person(with_halo).halo == pytest.approx(-16, abs=0.5)  # the L* of level 40


def test_sky_change_needs_a_bright_cold_flat_area():
    thermal, visible = np.full(SHAPE, 150, np.uint8), np.full(SHAPE, 255, np.uint8)
    thermal[:45] = 10
    assert visibility.measure_sky_change(thermal, visible, visible) == 0
    assert visibility.measure_sky_change(thermal, visible, visible * 0) == pytest.approx(100, abs=0.01)
    assert visibility.measure_sky_change(thermal, visible * 0, visible) is None


def test_kept_contrast_is_the_gain_of_the_base_up_to_one():
    base = make_texture(0, SHAPE) // 2
    assert visibility.measure_kept_contrast(base, base // 2) == pytest.approx(0.5, abs=0.01)
    assert visibility.measure_kept_contrast(base, base * 2) == pytest.approx(1)
    assert visibility.measure_kept_contrast(base * 0, base) is None


def test_average_precision_ranks_detections_and_ignores_short_people():
    tall, other, short = (0, 0, 20, 50), (100, 0, 120, 50), (50, 0, 60, 20)
    boxes = np.array([tall, (200, 0, 220, 50), short, other], float)
    scenes = [(np.array([0.9, 0.8, 0.7, 0.6]), boxes, [tall, other, short])]
    assert compute_average_precision(scenes) == pytest.approx((1 + 2 / 3) / 2)


@pytest.mark.parametrize(
    "text",
    [
        "name,x0,y0,x1,y1\na,1,2,30,40\n",
        "name;camera;x0;y0;x1;y1\na;ir;1;2;30;40\na;vis;5;5;9;9\n",
        "\ufeffName, Class, X0, Y0, X1, Y1\r\na.png, Person, 1.0,2,30,40\r\n\r\na,car,5,5,9,9\r\n,,,,,\r\n",
    ],
)
def test_boxes_are_read_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "boxes.csv").write_bytes(text.encode())
    assert read_person_boxes(tmp_path / "boxes.csv") == {"a": [(1, 2, 30, 40)]}


@pytest.mark.parametrize("row", ["a,1,2,30", "a,1,2,x,40", "a,50,60,10,20", "a,1,2,nan,40", "a,1,2,inf,40"])
def test_invalid_box_is_rejected_with_its_line(tmp_path, row):
    (tmp_path / "boxes.csv").write_text(f"name,x0,y0,x1,y1\n{row}\n")
    with pytest.raises(InputError, match="line 2"):
        read_person_boxes(tmp_path / "boxes.csv")


@pytest.mark.parametrize("labels_name", ["labels", "boxes.csv"])
def test_evaluate_scores_people_in_the_scenes_that_have_them(cli, tmp_path, labels_name):
    images = {"ir": draw_person(40, 200), "vis": draw_person(40, 60), "labels": draw_person(0, 2)}
    for name, image in images.items():
        (tmp_path / name).mkdir()
        for stem in ("a",) if name == "labels" else ("a", "b"):
            cv2.imwrite(str(tmp_path / name / f"{stem}.png"), image)
    (tmp_path / "boxes.csv").write_text("name,x0,y0,x1,y1\na,85,55,115,115\n")
    cli(
        *("evaluate", "--thermal", tmp_path / "ir", "--visible", tmp_path / "vis"),
        *("--results", tmp_path / "ir", "--model", "detail", "--labels", tmp_path / labels_name),
        *("--json", tmp_path / "scores.json", "--csv", tmp_path / "scores.csv"),
    )
    report = json.loads((tmp_path / "scores.json").read_text())
    assert report["ir"]["mean"]["person_contrast"] == pytest.approx(1)
    assert report["detail"]["scenes"]["a"]["person_contrast"] > 0.5
    assert "person_contrast" not in report["detail"]["scenes"]["b"]
    assert "sky_change" not in report["detail"]["mean"]


def test_scores_match_the_reference_on_real_images(data):
    path = get_reference_path(data).with_name("visibility.py")
    reference = runpy.run_path(str(path)) if path.is_file() else skip_or_fail(f"the reference, {path}")
    for dataset in fusion_visibility.DATASETS:
        for thermal, visible, masks, _ in fusion_visibility.load_scenes(dataset)[::15]:
            images = thermal, visible, cv2.add(visible, to_bgr(thermal))
            expected = np.reshape(list(reference["measure_people"](*images, masks)), (-1, 3))
            actual = np.reshape(visibility.measure_people(*images, masks), (-1, 3))
            np.testing.assert_allclose(actual, expected, atol=0.01)
            assert visibility.measure_sky_change(*images) == pytest.approx(
                reference["measure_sky"](*images), abs=0.01
            )
