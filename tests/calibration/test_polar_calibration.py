from functools import partial

import numpy as np
import pytest

from rtfuse import stokes
from rtfuse.calibration.polar import calibrate_sensor
from rtfuse.calibration.polar_frames import find_polarizer_captures
from rtfuse.errors import InputError
from rtfuse.formats.images import write_image
from rtfuse.formats.polar_calibration import load_polar_calibration, save_polar_calibration
from rtfuse.frame import SONY_LAYOUT
from tests.support.polar_sensor import FaultySensor

POLARIZER_ANGLES_DEG = range(0, 180, 30)


def run_calibration(sensor, angles_deg=POLARIZER_ANGLES_DEG, flat=(2400, 0, 0), colour=False):
    def capture_mean(*light):
        return sensor.capture_frame(*light, frames=16).astype(np.float32)

    captures = [(angle, partial(capture_mean, 1500, 1, angle)) for angle in angles_deg]
    return calibrate_sensor(
        capture_mean(0), capture_mean(*flat), captures, layout=SONY_LAYOUT, bit_depth=12, colour=colour
    )


def write_calibration(tmp_path, sensor, **options):
    save_polar_calibration(tmp_path / "sensor.npz", run_calibration(sensor, **options)[0])
    return tmp_path / "sensor.npz"


def measure_dolp_error(sensor, demosaic, dolps=(0, 0.3, 0.8), **settings):
    lights = [(dolp, aolp) for dolp in dolps for aolp in (10, 70, 130)]
    results = [
        (dolp, stokes(sensor.capture_frame(1800, dolp, aolp, 16), demosaic, **settings))
        for dolp, aolp in lights
    ]
    return np.mean([np.abs(result.dolp - dolp) for dolp, result in results])


@pytest.mark.parametrize("demosaic", ["adaptive", "bilinear", "adaptive-half", "half"])
def test_calibration_reduces_dolp_error_fivefold(tmp_path, demosaic):
    sensor = FaultySensor()
    calibrated_error = measure_dolp_error(sensor, demosaic, calibration=write_calibration(tmp_path, sensor))
    assert calibrated_error < measure_dolp_error(sensor, demosaic, black_level=60) / 5


def test_dark_and_flat_frames_alone_correct_unpolarized_light(tmp_path):
    sensor = FaultySensor()
    calibrated_error = measure_dolp_error(
        sensor, "half", [0], calibration=write_calibration(tmp_path, sensor, angles_deg=())
    )
    assert calibrated_error < measure_dolp_error(sensor, "half", [0], black_level=60) / 5


def test_calibration_preserves_colour_ratios(tmp_path):
    sensor = FaultySensor(tints=((0.7, 1), (1, 0.5)))
    path = write_calibration(tmp_path, sensor, colour=True)
    assert (
        measure_dolp_error(sensor, "half", calibration=path)
        < measure_dolp_error(sensor, "half", colour=True, black_level=60) / 5
    )
    blue, green, red = stokes(sensor.capture_frame(1000), calibration=path).s0_bgr.mean(axis=(0, 1))
    assert (red / green, blue / green) == pytest.approx((0.7, 0.5), abs=0.01)


def test_defects_are_detected_and_interpolated(tmp_path):
    sensor = FaultySensor()
    path = write_calibration(tmp_path, sensor)
    assert load_polar_calibration(path).defects.tolist() == sorted(sensor.defects)
    result = stokes(sensor.capture_frame(1800, 0.3, 20, frames=16), "half", calibration=path)
    assert np.abs(result.dolp - 0.3).max() < 0.05
    assert result.valid.all()


def test_calibration_applies_at_other_bit_depths(tmp_path):
    sensor = FaultySensor()
    path, raw = write_calibration(tmp_path, sensor), sensor.capture_frame(1800, 0.3, 20, frames=16)
    for rescaled, bit_depth in ((np.minimum(np.rint(raw / 16), 255).astype(np.uint8), None), (raw << 4, 16)):
        assert stokes(rescaled, calibration=path, bit_depth=bit_depth).dolp.mean() == pytest.approx(
            0.3, abs=0.002
        )


@pytest.mark.parametrize(
    ("layout", "message"),
    [(((90, 135), (45, 0)), "angle sign is wrong"), (((0, 45), (90, 135)), "layout is wrong")],
)
def test_wrong_layout_or_sign_is_reported_and_corrected(tmp_path, layout, message):
    sensor = FaultySensor(layout=layout)
    assert [message in warning for warning in run_calibration(sensor)[1].warnings] == [True]
    path, raw = write_calibration(tmp_path, sensor), sensor.capture_frame(1800, 0.5, 25)
    assert np.degrees(stokes(raw, calibration=path).aolp.mean()) == pytest.approx(25, abs=0.2)
    with pytest.raises(InputError, match="measured the layout"):
        stokes(raw, calibration=path, layout=SONY_LAYOUT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flat": (4500, 0, 0)}, "saturated"),
        ({"flat": (20, 0, 0)}, "expose to about half"),
        ({"flat": (1500, 0.6, 0)}, "unpolarized light"),
        ({"angles_deg": (0, 90, 180)}, "three or more angles"),
    ],
)
def test_invalid_calibration_frames_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        run_calibration(FaultySensor(), **options)


def test_invalid_calibration_file_raises_input_error(tmp_path):
    path, raw = write_calibration(tmp_path, FaultySensor()), np.ones((8, 8), np.uint16)
    with pytest.raises(InputError, match="made for 160x128 but the mosaic is 8x8"):
        stokes(raw, calibration=path)
    np.savez(tmp_path / "other.npz", s0=raw)
    np.savez(tmp_path / "future.npz", header='{"version": 2}')
    path.write_bytes(path.read_bytes()[:5000])
    for name, message in [
        ("sensor", "corrupt"),
        ("other", "not a polar"),
        ("future", "upgrade"),
        ("no", "cannot read"),
    ]:
        with pytest.raises(InputError, match=message):
            load_polar_calibration(tmp_path / f"{name}.npz")


def test_polarizer_angle_is_parsed_from_file_name(tmp_path):
    for name in ("pol-030.png", "22.5.raw", "-45.png", "take2_60deg.png", "notes.txt"):
        (tmp_path / name).touch()
    assert sorted(angle for angle, _ in find_polarizer_captures([str(tmp_path), "90=x.png"])) == [
        -45,
        22.5,
        30,
        60,
        90,
    ]
    (tmp_path / "3_10.png").touch()
    with pytest.raises(InputError, match="does not tell the polarizer's angle"):
        find_polarizer_captures([str(tmp_path)])


def test_calibrate_command_output_corrects_stokes_command(cli, tmp_path):
    sensor = FaultySensor()
    for index in range(3):
        write_image(tmp_path / f"dark/{index}.png", sensor.capture_frame(0))
        write_image(tmp_path / f"flat/{index}.png", sensor.capture_frame(2400, frames=8))
    for angle in POLARIZER_ANGLES_DEG:
        write_image(tmp_path / f"turned/{angle}.png", sensor.capture_frame(1500, 1, angle, frames=16))
    write_image(tmp_path / "scene.png", sensor.capture_frame(700, 0.4, 50, frames=16))
    command = "calibrate polar --dark dark --flat flat --turned turned -o sensor.npz"
    result = cli(*command.split(), "--angle-sign", "-1", cwd=tmp_path)
    assert "12 hot, 12 dead" in result.stdout
    assert "angle sign is wrong" in result.stderr
    assert "--overwrite" in cli(*command.split(), status=2, cwd=tmp_path).stderr
    cli("stokes", "scene.png", "--calibration", "sensor.npz", "-o", "scene.npz", cwd=tmp_path)
    with np.load(tmp_path / "scene.npz") as arrays:
        assert np.abs(arrays["dolp"] - 0.4).mean() < 0.005
