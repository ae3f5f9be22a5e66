from dataclasses import replace

import cv2
import numpy as np
import pytest

import rtfuse
from rtfuse.config.operator import PictureConfig
from rtfuse.formats.calibration import Calibration
from rtfuse.frame import FrameSet
from rtfuse.imaging import colour_scale
from rtfuse.imaging.colour import to_bgr
from rtfuse.imaging.palettes import COLOURS, apply_palette, render_uncovered
from rtfuse.processing.rendering import render_image

SHAPE = (240, 320)
WHITE_WALL = np.full(SHAPE, 250, np.uint8)
NARROW_VIEW = Calibration.from_homographies(
    {"visible": (320, 240), "thermal": (100, 80)},
    {"thermal": np.array([[1, 0, 110], [0, 1, 80], [0, 0, 1.0]])},
)


def fuse_pair(thermal, visible=WHITE_WALL, **options):
    return rtfuse.fuse(thermal=thermal, visible=visible, method="blend", **options)


def find_tinted_pixels(thermal, **options):
    image = fuse_pair(thermal, palette="warm-tint", **options).astype(int)
    return image[..., 2] - image[..., 0] > 80


@pytest.mark.parametrize("palette", sorted(COLOURS))
def test_colour_depends_on_the_thermal_value_alone(palette):
    thermal, visible = np.full(SHAPE, 30, np.uint8), WHITE_WALL.copy()
    thermal[100:200, 100:140], visible[100:200, 100:140], visible[:, 250:] = 220, 10, 60
    image = to_bgr(fuse_pair(thermal, visible, palette=palette))
    np.testing.assert_array_equal(image[150, [50, 120, 300]], COLOURS[palette][[30, 220, 30]])
    assert (image[150, 249] != image[150, 250]).any()  # an edge that only the visible camera sees
    without_edges = to_bgr(fuse_pair(thermal, visible, palette=palette, thermal_emphasis=1))
    np.testing.assert_array_equal(without_edges, COLOURS[palette][thermal])


def test_negative_emphasis_fades_a_palette_to_the_visible_image():
    image = fuse_pair(np.zeros(SHAPE, np.uint8), palette="ironbow", thermal_emphasis=-1)
    np.testing.assert_array_equal(image, to_bgr(WHITE_WALL))


@pytest.mark.parametrize(("palette", "isotherm"), [("white-hot", None), ("ironbow", 100)])
def test_uncovered_pixels_show_no_temperature(palette, isotherm):
    image = fuse_pair(
        np.full((80, 100), 200, np.uint8), palette=palette, isotherm=isotherm, calibration=NARROW_VIEW
    )
    is_uncovered = np.ones(SHAPE, bool)
    is_uncovered[80:160, 110:210] = False
    np.testing.assert_array_equal((image == render_uncovered(WHITE_WALL)).all(axis=2), is_uncovered)


def test_only_a_rig_without_a_thermal_camera_colours_its_fused_image():
    with rtfuse.Fuser("blend") as fuser:
        frame = fuser.process_frame(s0=WHITE_WALL, dolp=WHITE_WALL // 3)
    config = PictureConfig(palette="ironbow", colour_scale=True)
    np.testing.assert_array_equal(render_image(frame, config), apply_palette(frame.fused, "ironbow"))
    without_signal = replace(frame, sources=FrameSet(frame.sources.frames, 0, frozenset({"thermal"})))
    np.testing.assert_array_equal(render_image(without_signal, config), render_uncovered(frame.fused))


@pytest.mark.parametrize("window", [{}, {"level": 25, "span": 30}])
def test_colour_scale_labels_match_the_image(window, monkeypatch):
    kelvin = np.tile(np.linspace(288, 298, 320), (240, 1)) + np.random.default_rng(0).normal(0, 0.05, SHAPE)
    kelvin[:20], kelvin[-20:] = np.linspace(270, 290, 320), np.linspace(330, 295, 320)
    counts, texts, put_text = np.rint(kelvin * 100).astype(np.uint16), [], cv2.putText

    def record_text(image, text, *arguments):
        texts.append(text)
        put_text(image, text, *arguments)

    monkeypatch.setattr(cv2, "putText", record_text)
    image = fuse_pair(counts, palette="white-hot", colour_scale=True, kelvin_per_count=0.01, **window)
    *labels, unit = texts
    is_scene = np.ones(SHAPE, bool)
    is_scene[30:210, 240:] = False
    levels, celsius = image[is_scene], counts[is_scene] / 100 - 273.15
    assert unit == "C"
    assert np.diff(levels[np.argsort(celsius)].astype(int)).min() >= 0
    for label, level in zip(labels[1:-1], colour_scale.TICK_LEVELS[1:-1], strict=True):
        assert celsius[levels == round(level)].mean() == pytest.approx(float(label), abs=0.2)
    assert any(
        (np.diff(column.astype(int)) <= 0).all() and np.ptp(column) > 190 for column in image[75:175, 240:].T
    )
    texts.clear()
    fuse_pair(counts, palette="white-hot", colour_scale=True)
    assert texts[-1] == "counts"


def test_colour_scale_is_omitted_from_a_tiny_image():
    thermal = np.full((9, 7), 99, np.uint8)
    np.testing.assert_array_equal(
        fuse_pair(thermal, thermal, palette="white-hot", colour_scale=True), thermal
    )


def test_warm_tint_marks_small_and_large_people_but_not_a_warmer_road():
    thermal, is_person = np.full(SHAPE, 60, np.uint8), np.zeros(SHAPE, bool)
    thermal[170:] = 230
    is_person[60:66, 30:33] = is_person[10:150, 120:220] = True
    thermal[is_person] = 130
    np.testing.assert_array_equal(find_tinted_pixels(thermal), is_person)
    assert not find_tinted_pixels(thermal, warm_threshold=0.4).any()


@pytest.mark.parametrize("is_sideways", [False, True])
def test_warm_tint_ignores_a_road_in_a_narrow_or_sideways_view(is_sideways):
    thermal, calibration = np.full((80, 100), 60, np.uint8), NARROW_VIEW
    thermal[45:62], thermal[10:20, 40:44] = 230, 130
    if is_sideways:
        thermal, sizes = thermal.T, {"visible": (320, 240), "thermal": (80, 100)}
        calibration = Calibration.from_homographies(
            sizes, {"thermal": np.array([[0, 1, 110], [1, 0, 80], [0, 0, 1.0]])}
        )
    assert find_tinted_pixels(thermal, calibration=calibration).sum() == 40
