import math

import cv2
import numpy as np
import pytest

import rtfuse
from benchmarks import registration as benchmark
from rtfuse.geometry import get_centre
from rtfuse.registration.image_pair import ImagePair
from rtfuse.registration.mapping import make_similarity_matrix
from rtfuse.registration.scene import match_image_pairs
from tests.support.alignment import make_scene_pair, measure_thermal_error_px, warp_perspective

SIZE = (480, 360)


def make_synthetic_warp(size, zoom, roll_deg, mirrored=False):
    """Return `thermal_from_visible` for a thermal image of `size` with `zoom` times the focal length."""
    flip = np.array([[-1, 0, SIZE[0] - 1], [0, 1, 0], [0, 0, 1]]) if mirrored else np.eye(3)
    shift = get_centre(size) - get_centre(SIZE) + (5, -4)
    return (
        make_similarity_matrix(get_centre(SIZE), shift, math.radians(roll_deg), zoom * max(size) / SIZE[0])
        @ flip
    )


@pytest.mark.parametrize(
    ("size", "zoom", "roll_deg", "mirrored"),
    [
        ((320, 256), 1.1, -14, False),
        ((160, 120), 1.0, 3, False),
        ((320, 256), 3.0, 8, False),
        ((640, 512), 1 / 3, -6, False),
        ((256, 320), 1.3, 95, False),
        ((320, 256), 1.2, 176, False),
        ((320, 256), 1.2, 4, True),
    ],
)
def test_synthetic_warp_is_recovered(size, zoom, roll_deg, mirrored):
    thermal, visible = make_scene_pair()
    matrix = make_synthetic_warp(size, zoom, roll_deg, mirrored)
    registration = rtfuse.register(warp_perspective(thermal, matrix, size), visible)
    assert (
        measure_thermal_error_px(registration.visible_from_thermal, np.linalg.inv(matrix), size, SIZE) < 0.5
    )
    assert registration.uncertainty_px < 2


def test_registration_is_independent_of_dtype_and_channel_count():
    thermal, visible = make_scene_pair()
    counts = thermal.astype(np.uint16) // 4 + 16700
    celsius = thermal[..., None] / 1e4
    celsius[5, 5] = np.nan
    for pair in ((counts, visible.astype(np.uint16) * 257), (celsius, np.dstack([visible, thermal]))):
        assert (
            measure_thermal_error_px(rtfuse.register(*pair).visible_from_thermal, np.eye(3), SIZE, SIZE) < 0.3
        )


def test_noisy_pairs_register_only_when_pooled():
    pairs = []
    for seed in range(6):
        thermal, visible = make_scene_pair(seed)
        rng = np.random.default_rng(seed)
        noisy = cv2.GaussianBlur(thermal + rng.normal(0, 420, thermal.shape), (0, 0), 1)
        pairs.append(ImagePair.from_pixels(noisy, visible))
    with pytest.raises(rtfuse.RegistrationError):
        match_image_pairs(pairs[:1])
    assert (
        measure_thermal_error_px(
            match_image_pairs(pairs)[0].mapping.compute_homography(), np.eye(3), SIZE, SIZE
        )
        < 2
    )


@pytest.mark.parametrize("kind", ["unrelated", "flat", "noise", "stripes", "repeating", "tiny", "narrow"])
def test_ambiguous_or_featureless_images_are_rejected(kind):
    thermal, visible = make_scene_pair()
    stripes = np.tile(thermal[100], (360, 1))
    tiles = np.tile(make_scene_pair(size=(240, 180))[0][:60, :60], (6, 8))
    pair = {
        "unrelated": (make_scene_pair(1)[0], visible),
        "flat": (np.full_like(thermal, 90), visible),
        "noise": np.random.default_rng(0).integers(0, 256, (2, 200, 260), np.uint8),
        "stripes": (stripes, stripes),
        "repeating": (tiles[50:290, 70:390], tiles),
        "tiny": (thermal[:8, :8], visible),
        "narrow": (thermal[:40], visible),
    }[kind]
    with pytest.raises(rtfuse.RegistrationError):
        rtfuse.register(*pair)


@pytest.mark.parametrize("invalid_image", ["a.png", np.zeros(9), np.zeros((0, 64)), np.zeros((64, 64, 2))])
def test_non_image_argument_is_an_input_error(invalid_image):
    with pytest.raises(rtfuse.InputError, match="thermal"):
        rtfuse.register(invalid_image, np.zeros((64, 64), np.uint8))


def test_synthetic_warps_of_real_video_are_recovered(data):
    rng = np.random.default_rng(0)
    frames = benchmark.iter_clip_frames(data)
    errors_px = [
        benchmark.measure_synthetic_warp_error_px(thermal, visible, rng) for _, thermal, visible in frames
    ]
    assert np.median(errors_px) < 0.5
    assert max(filter(math.isfinite, errors_px)) < 10  # a rejected pair has infinite error
