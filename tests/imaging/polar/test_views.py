import math

import cv2
import numpy as np
import pytest

from benchmarks.polar_scenes import make_angle_images, sample_mosaic
from rtfuse import stokes
from rtfuse.imaging.polar.views import VIEWS, read_point, render_view


@pytest.fixture(scope="module")
def result():
    """The Stokes result of a uniform scene: mean 100, DoLP 0.6, AoLP 30°."""
    return stokes(
        np.rint(sample_mosaic(make_angle_images(np.full((400, 480), 100), 0.6, math.radians(30)))).astype(
            np.uint8
        ),
        "half",
    )


def get_hue_deg(bgr):
    return int(cv2.cvtColor(bgr[None, None], cv2.COLOR_BGR2HSV)[0, 0, 0])


@pytest.mark.parametrize(
    ("view", "angle_deg", "level"),
    [
        ("s0", 0, 100),
        ("dolp", 0, 153),
        ("i0", 0, 130),
        ("i135", 0, 48),
        ("glare-free", 0, 40),
        ("polarizer", 30, 160),
        ("polarizer", -60, 40),
    ],
)
def test_views_follow_malus_law(result, view, angle_deg, level):
    assert np.abs(render_view(result, view, polarizer_deg=angle_deg).astype(int) - level).max() <= 1


def test_angle_tiles_are_in_row_major_order(result):
    assert render_view(result, "angles")[50::100, 60::120].tolist() == [[130, 152], [70, 48]]


def test_the_legend_shows_each_angle_in_its_own_hue(result):
    image = render_view(result, "aolp")
    assert get_hue_deg(image[0, 0]) == pytest.approx(30, abs=1)
    wheel_pixel = image[round(-48.5 - 22 * math.sin(math.pi / 6)), round(-48.5 + 22 * math.cos(math.pi / 6))]
    assert get_hue_deg(wheel_pixel) == pytest.approx(30, abs=2)
    assert len(np.unique(render_view(result, "aolp", legend=False).reshape(-1, 3), axis=0)) == 1


def test_aolp_rotates_with_the_image(result):
    class QuarterRotation:
        def warp_image(self, image, level):
            return np.rot90(image)

        def warp_aolp(self, aolp_rad):
            return (np.rot90(aolp_rad) + math.pi / 2) % math.pi

    rotated = render_view(result, "aolp", warp=QuarterRotation())
    assert rotated.shape == (240, 200, 3)
    assert get_hue_deg(rotated[0, 0]) == pytest.approx(120, abs=1)
    assert read_point(result, (5, 5), rotation=(math.radians(40), False)).aolp_deg == pytest.approx(
        170, abs=0.3
    )
    assert read_point(result, (0, 0), rotation=(0, True)).aolp_deg == pytest.approx(150, abs=0.3)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("shape", "colour"), [((2, 2), False), ((9, 11), True)])
def test_every_view_renders_minimum_size_frames(view, shape, colour):
    image = render_view(stokes(np.full(shape, 90, np.uint8), colour=colour), view, legend=False)
    assert image.dtype == np.uint8
    assert image.max() == (0 if view in ("dolp", "aolp") else 90)
