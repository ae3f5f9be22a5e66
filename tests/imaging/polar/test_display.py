"""The base image, gamma, white balance, the DoLP range and the AoLP overlay."""

import math
from fractions import Fraction

import cv2
import numpy as np
import pytest

import rtfuse
from benchmarks.polar_scenes import make_angle_images, make_hazy_scene, sample_mosaic
from rtfuse import InputError, render_view, stokes
from rtfuse.config import load_rig
from rtfuse.config.polar import PolarConfig
from rtfuse.formats.images import read_image, write_image
from rtfuse.frame import Frame, StreamInfo
from rtfuse.imaging.polar import PolarPreprocessor, render_stokes_images
from rtfuse.imaging.polar.tone import encode_intensity
from tests.support.rigs import write_rig

TEXTURE = np.kron(np.random.default_rng(0).uniform(40, 110, (8, 8)), np.ones((16, 16)))
HAZY_MOSAIC = np.rint(255 * sample_mosaic(make_hazy_scene()[0])).astype(np.uint8)


def make_mosaic(mean=TEXTURE, dolp=0.0, aolp_deg=30, red=1.0, blue=1.0):
    filters = np.tile(np.kron([[red, 1], [1, blue]], np.ones((2, 2))), (len(mean) // 4, mean.shape[1] // 4))
    angles = make_angle_images(mean * filters, dolp, math.radians(aolp_deg))
    return np.rint(sample_mosaic(angles)).clip(max=255).astype(np.uint8)


@pytest.mark.parametrize("gamma", [0.5, 1, 2.2])
def test_gamma_matches_the_power_law(gamma):
    counts = np.random.default_rng(1).uniform(0, 1.2, (70, 33, 3)).astype(np.float32) ** 2 * 4095
    expected = 255 * np.minimum(counts / 4095, 1) ** (1 / gamma)
    assert np.abs(encode_intensity(counts, 1 / 4095, gamma) - expected)[counts > 4].max() < 0.7


def test_gamma_keeps_the_shadow_levels_of_12_bits():
    raw = np.repeat(np.arange(32, dtype=np.uint16), 2)[None].repeat(8, axis=0)
    assert len(np.unique(render_stokes_images(stokes(raw, "half", bit_depth=12, gamma=2.2))[0])) > 20


@pytest.mark.parametrize("base", ["s0", "glare-free", "dehaze"])
@pytest.mark.parametrize("colour", [False, True])
def test_the_base_image_matches_its_view(base, colour):
    result = stokes(HAZY_MOSAIC[:-1, :-1], "bilinear", colour=colour, base=base, gamma=1.5, dolp_max=0.3)
    image, dolp = render_stokes_images(result)
    assert np.abs(image.astype(int) - render_view(result, base)).mean() < 0.5
    assert np.array_equal(
        dolp, render_stokes_images(stokes(HAZY_MOSAIC[:-1, :-1], "bilinear", colour=colour))[1]
    )


def test_the_glare_free_base_removes_polarized_light():
    angles = make_angle_images(TEXTURE, 0) + make_angle_images(TEXTURE.T / 2, 1, 0.4)
    image, _ = render_stokes_images(stokes(np.rint(angles).astype(np.uint8), base="glare-free"))
    assert np.abs(image - TEXTURE).max() < 2


def test_display_settings_do_not_change_measurements():
    raw = make_mosaic(dolp=0.3, red=0.6, blue=0.5)
    settings = {"base": "dehaze", "gamma": 2, "dolp_min": 0.1, "dolp_max": 0.2, "dolp_colour_map": "turbo"}
    plain, styled = (
        stokes(raw, "half", colour=True),
        stokes(raw, "half", colour=True, white_balance="auto", **settings),
    )
    for name in ("s0", "s1", "s2", "dolp", "aolp", "valid"):
        assert np.array_equal(getattr(plain, name), getattr(styled, name))


def test_white_balance_ignores_a_coloured_object_and_keeps_highlights_white():
    raw = make_mosaic(red=1.3, blue=0.5)
    raw[:48] = make_mosaic(0.5 * TEXTURE, red=3, blue=0.2)[:48]
    raw[-16:] = 255
    image = render_view(stokes(raw, "half", colour=True, white_balance="auto"), "s0")
    assert np.ptp(image[28:52].mean(axis=(0, 1))) < 2
    assert image[-4:].min() == 255


def test_white_balance_adapts_gradually_and_holds_through_darkness():
    preprocessor = PolarPreprocessor(PolarConfig(white_balance="auto"))
    stream = StreamInfo((128, 128), "polar_colour", 8, Fraction(30))

    def measure_red_ratio(raw, time_s):
        _, green, red = preprocessor(Frame(raw, stream, 0, round(time_s * 1e9))).picture.mean(axis=(0, 1))
        return red / max(green, 1)

    assert measure_red_ratio(make_mosaic(red=0.5), 0) == pytest.approx(1, abs=0.02)
    assert measure_red_ratio(make_mosaic(0 * TEXTURE), 0.03) == 0
    assert measure_red_ratio(make_mosaic(red=0.75), 0.06) == pytest.approx(1.47, abs=0.03)
    assert measure_red_ratio(make_mosaic(red=0.75), 6) == pytest.approx(1, abs=0.02)


def test_the_dolp_range_is_applied_before_quantisation():
    dolp = np.linspace(0, 0.1, 512) * np.ones((4, 1))
    result = stokes(make_angle_images(np.full((4, 512), 0.4), dolp), dolp_min=0.02, dolp_max=0.06)
    assert np.abs(render_view(result, "dolp") - 255 * np.clip((dolp - 0.02) / 0.04, 0, 1)).max() < 1


def test_the_dolp_colour_map_has_a_scale():
    result = stokes(
        make_mosaic(np.full((200, 200), 100), 0.6), "bilinear", dolp_max=0.5, dolp_colour_map="viridis"
    )
    lowest, highest = cv2.applyColorMap(np.uint8([[0, 255]]), cv2.COLORMAP_VIRIDIS)[0]
    assert (render_view(result, "dolp", legend=False) == highest).all()
    assert (render_view(result, "dolp") == lowest).all(axis=2).any()


@pytest.mark.parametrize("aolp_deg", [0, 30, 100, 179])
def test_the_overlay_has_the_luma_of_s0_and_the_hue_of_aolp(aolp_deg):
    dolp = np.where(np.arange(128) < 64, 0, 0.25)
    result = stokes(make_angle_images(TEXTURE + 30, dolp, math.radians(aolp_deg)), bit_depth=8)
    image = render_view(result, "aolp-overlay")
    assert np.abs(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) - (TEXTURE + 30)).max() < 1.5
    hue, saturation, _ = cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2HSV))
    assert not saturation[:, :64].any()
    assert np.abs((hue[:, 64:].astype(int) - aolp_deg + 90) % 180 - 90).max() <= 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dolp_min": 0.5, "dolp_max": 0.4}, "set dolp_max at least"),
        ({"white_balance": "daylight"}, 'white_balance.*give "auto", or the gains'),
        ({"white_balance": (0, 1)}, "from 0.1 to 10"),
        ({"gamma": 0}, "gamma = 0"),
        ({"base": "dolp"}, "'s0', 'glare-free' or 'dehaze'"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        stokes(HAZY_MOSAIC, **settings)


def test_the_commands_match_the_python_interface(tmp_path, cli):
    write_image(path := tmp_path / "a.png", HAZY_MOSAIC)
    options = [
        *("--demosaic", "half", "--colour", "--auto-white-balance"),
        *("--gamma", 2, "--dehaze-strength", 0.7),
    ]
    settings = {"colour": True, "white_balance": "auto", "gamma": 2, "dehaze_strength": 0.7, "base": "dehaze"}
    result = stokes(HAZY_MOSAIC, "half", dolp_min=0.1, dolp_max=0.3, dolp_colour_map="turbo", **settings)
    dolp_options = "--dolp-min", 0.1, "--dolp-max", 0.3, "--dolp-colour-map", "turbo"
    cli("stokes", path, "-o", tmp_path / "out", "--view", "dehaze,dolp,aolp-overlay", *options, *dolp_options)
    for view in ("dehaze", "dolp", "aolp-overlay"):
        assert np.array_equal(read_image(tmp_path / f"out/{view}/a.png"), render_view(result, view))
    cli("fuse", "--polar", path, "-o", tmp_path / "b.png", "--method", "blend", "--base", "dehaze", *options)
    assert np.array_equal(read_image(tmp_path / "b.png"), rtfuse.fuse(polar=result, method="blend"))


def test_live_changes_reach_the_image_the_rig_file_and_replay(tmp_path, cli):
    write_image(tmp_path / "polar/0.png", HAZY_MOSAIC)
    cameras = {"polar": {"kind": "file", "path": "polar", "rate_hz": 30, "loop": True}}
    sections = {
        "fusion": {"method": "blend"},
        "polar": {"demosaic": "bilinear"},
        "record": {"dir": "rec", "raw": True},
    }
    changes = {"base": "dehaze", "gamma": 2.0, "dolp_colour_map": "turbo"}
    expected = stokes(HAZY_MOSAIC, "bilinear", **changes)
    expected_base = render_stokes_images(expected)[0]
    with rtfuse.open_rig(rig_file := write_rig(tmp_path, cameras, **sections)) as rig:
        rig.settings.change({"polar": changes})
        frame = next(
            frame for frame in rig if frame.inputs and np.array_equal(frame.inputs.base, expected_base)
        )
        for view in ("s0", "dolp", "dehaze", "aolp-overlay"):
            assert np.array_equal(rig.views.render(view, frame), render_view(expected, view))
        rig.settings.save()
    assert load_rig(rig_file).polar == PolarConfig(demosaic="bilinear", **changes)
    cli("replay", tmp_path / "rec", "-o", tmp_path / "replayed")
    assert np.array_equal(read_image(max((tmp_path / "replayed").glob("*.png"))), frame.pixels)
