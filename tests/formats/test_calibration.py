import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtfuse.config.registration import RegistrationConfig
from rtfuse.errors import InputError
from rtfuse.formats.calibration import Calibration, load_calibration, save_calibration
from rtfuse.formats.points import MAX_POINTS, read_points
from rtfuse.schema import validate_model

EXAMPLE = Path(__file__).parents[2] / "calib" / "example.calibration.json"
ROLES = ("thermal", "visible")
HEADER = "thermal_x,thermal_y,visible_x,visible_y\n"


@pytest.fixture(scope="module")
def scratch_path(tmp_path_factory):
    return tmp_path_factory.mktemp("calibration") / "file"


@given(st.text(), st.floats(-1e4, 1e4))
def test_calibration_round_trips_through_its_file(scratch_path, camera_id, shift):
    calibration = Calibration.from_homographies(
        {"thermal": (640, 512), "visible": (1280, 1024)}, {"thermal": [[2, 0, shift], [0, 2, 0], [0, 0, 1]]}
    )
    calibration.cameras["visible"] = calibration.cameras["visible"].model_copy(
        update={"camera_id": camera_id}
    )
    save_calibration(scratch_path, calibration)
    assert load_calibration(scratch_path) == calibration


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.update(version=2, more=1), "upgrade rtfuse"),
        (lambda file: file["cameras"].pop("visible"), "must hold visible"),
        (lambda file: file["cameras"]["thermal"].pop("stereo"), "needs either"),
        (
            lambda file: file["cameras"]["thermal"].update(stereo=None, view_from_camera=[[1, 1, 1]] * 3),
            "inverse",
        ),
        (lambda file: file["cameras"]["thermal"]["stereo"].update(distance_m=np.nan), "distance_m"),
        (lambda file: file["cameras"]["thermal"].update(sise=[1, 1]), "did you mean 'size'"),
    ],
)
def test_invalid_calibration_gives_a_one_line_error(scratch_path, change, message):
    content = json.loads(EXAMPLE.read_text())
    change(content)
    scratch_path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message) as raised:
        load_calibration(scratch_path)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("distance", [0, -1, "far", "3", True, float("nan"), float("inf")])
def test_the_distance_is_metres_or_auto(distance):
    with pytest.raises(InputError, match="number of metres"):
        validate_model(RegistrationConfig, {"distance_m": distance}, "registration")


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "1.5,2,30,40\n",
        "\ufeffPoints from the yard\r\n\r\nThermal X;Thermal Y;Visible X;Visible Y\r\n1,5;2;30;40\r\n;;;\r\n",
        "name\tx_vis (px)\ty_vis (px)\tIR x\tIR y\n# a comment\nlamp\t30\t40\t1.5 px\t2\n",
        'thermal_x, thermal_y, visible_x, visible_y,\n"1,5", 2, 3e1, +40,\n',
    ],
)
def test_points_are_read_in_common_csv_dialects(scratch_path, text):
    scratch_path.write_text(text, newline="")
    assert [point.positions for point in read_points(scratch_path, ROLES)] == [
        {"thermal": (1.5, 2), "visible": (30, 40)}
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,4\n", "no header"),
        ("thermal_x,thermal_y,visible_x\n", "no column visible_y"),
        ("thermal_x,ir_x,visible_x\n", "two columns"),
        (HEADER + "1,2,3,nan\n", "line 2: visible_y is 'nan'"),
        (HEADER + "1,2,,\n", "thermal camera only"),
        (HEADER + "1,5,2,30,40\n", "more cells"),
        (HEADER + '1,2,"1,087",4\n', "is ambiguous"),
        (HEADER + "1,2,3,4\n" * (MAX_POINTS + 1), "over 100 points"),
    ],
)
def test_ambiguous_points_are_rejected(scratch_path, text, message):
    scratch_path.write_text(text)
    with pytest.raises(InputError, match=message):
        read_points(scratch_path, ROLES)


@given(st.text(alphabet='0123456789,;.e-" \n\r\0#x'))
def test_any_csv_gives_points_or_a_one_line_error(scratch_path, body):
    scratch_path.write_text(HEADER + body)
    try:
        points = read_points(scratch_path, ROLES)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert all(set(point.positions) == set(ROLES) for point in points)
