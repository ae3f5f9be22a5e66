import gc
import weakref

import cv2
import numpy as np
import pytest

import rtfuse
from rtfuse.config.cameras import SimulatedCamera
from rtfuse.drivers.simulated import SimulatedSource, get_true_geometry
from rtfuse.drivers.simulated.people import PEDESTRIANS, SCENE_PERIOD_S
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.drivers.simulated.yard import GLASS, WATER, WORLD_WH
from rtfuse.imaging.colour import to_grey

IN_SMOKE_S, IN_SHADOW_S = 8.4, 8.0  # for the nearest and the middle pedestrian


def warp_to_world(role, image):
    _, camera_from_world = get_true_geometry(role, SimulatedCamera(kind="simulated"))
    return cv2.warpPerspective(image.astype(np.float32), np.linalg.inv(camera_from_world), WORLD_WH)


def render_measurements(time_s):
    polar = rtfuse.stokes(SimulatedScene("polar").render(time_s), demosaic="half")
    return {
        "visible": to_grey(SimulatedScene("visible").render(time_s)),
        "celsius": warp_to_world("thermal", SimulatedScene("thermal").render(time_s)) * 0.04 - 273.15,
        "dolp": warp_to_world("polar", polar.dolp),
        "aolp_deg": warp_to_world("polar", np.degrees(polar.aolp)),
    }


def sample_median(image, x, y):
    return float(np.median(image[round(y) - 3 : round(y) + 4, round(x) - 3 : round(x) + 4]))


@pytest.mark.parametrize("pedestrian, time_s", [(PEDESTRIANS[2], IN_SMOKE_S), (PEDESTRIANS[1], IN_SHADOW_S)])
def test_only_the_thermal_camera_sees_people_in_smoke_and_shadow(pedestrian, time_s):
    measurements = render_measurements(time_s)
    left, top, right, _ = pedestrian.get_bounding_box(time_s)
    x, y = (left + right) / 2, top + 0.4 * pedestrian.height
    assert (
        abs(sample_median(measurements["visible"], x, y) - sample_median(measurements["visible"], x + 35, y))
        < 20
    )
    assert (
        sample_median(measurements["celsius"], x, y) - sample_median(measurements["celsius"], x + 35, y) > 10
    )


def test_only_polarization_shows_the_glass_and_the_water():
    measurements = render_measurements(3)
    for x, y, outside_x in (
        (GLASS[0] + 20, GLASS[1] + 30, GLASS[0] - 20),
        (WATER[0] + 90, 920, WATER[0] - 30),
    ):
        assert (
            sample_median(measurements["dolp"], x, y)
            > 0.45
            > 0.1
            > sample_median(measurements["dolp"], outside_x, y)
        )
        assert (
            abs(
                sample_median(measurements["visible"], x, y)
                - sample_median(measurements["visible"], outside_x, y)
            )
            < 10
        )
        assert (
            abs(
                sample_median(measurements["celsius"], x, y)
                - sample_median(measurements["celsius"], outside_x, y)
            )
            < 0.5
        )
    assert sample_median(measurements["aolp_deg"], GLASS[0] + 20, GLASS[1] + 30) == pytest.approx(90, abs=1)


@pytest.mark.parametrize("role", ["visible", "thermal", "polar"])
@pytest.mark.parametrize("size", [(32, 32), (333, 777), (640, 100)])
def test_animated_regions_are_restored_at_any_size(role, size):
    scene = SimulatedScene(role, size)
    frames = [scene.render(time_s).astype(int) for time_s in np.linspace(0, SCENE_PERIOD_S, 25)]
    assert np.abs(frames[-1] - frames[0]).max() <= 12  # noise alone


def test_a_closed_source_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        with SimulatedSource("thermal", SimulatedCamera(kind="simulated", size=(64, 64))) as source:
            source.read(0)
        source_ref = weakref.ref(source)
        del source
        assert source_ref() is None
    finally:
        gc.enable()
