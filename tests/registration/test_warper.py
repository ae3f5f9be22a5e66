import gc
import weakref
from fractions import Fraction

import cv2
import numpy as np
import pytest

from rtfuse.frame import Frame, PreprocessedFrame, StreamInfo
from rtfuse.geometry import get_centre
from rtfuse.registration.mapping import CameraMapping, make_resize_matrix, make_similarity_matrix
from rtfuse.registration.warper import Warper
from tests.support.alignment import make_preprocessed_frame, make_scene_pair, warp_perspective


def test_replaced_warper_is_freed_without_gc_and_its_frame_still_gives_s0():
    image = np.full((40, 40), 90, np.uint8)
    frame = PreprocessedFrame(Frame(image, StreamInfo.from_pixels(image, Fraction(24)), 0, 0), image, image)
    gc.disable()
    try:
        warper = Warper(CameraMapping.from_homography(np.diag([2.0, 2.0, 1.0]), (80, 80), (40, 40)))
        warped, warper_reference = warper.warp_frame(frame), weakref.ref(warper)
        del warper
        assert warper_reference() is None
    finally:
        gc.enable()
    assert warped.picture.shape == (80, 80) and warped.picture[40, 40] == 90


@pytest.mark.parametrize(
    "camera_size, roll_rad, zoom",
    [((80, 60), 0, 1), ((160, 120), 0, 1), ((80, 60), 0.1, 0.9), ((160, 120), -0.2, 1.2), ((80, 60), 3, 1.6)],
)
def test_upscaling_through_a_mapping_gains_from_the_filter_and_from_the_guide(camera_size, roll_rad, zoom):
    size = (320, 240)
    scene, motion = (
        make_scene_pair(size=size)[0],
        make_similarity_matrix(get_centre(size), (0, 0), roll_rad, zoom),
    )
    expected, thermal = (
        warp_perspective(scene, motion),
        cv2.resize(scene, camera_size, interpolation=cv2.INTER_AREA),
    )
    warper = Warper(
        CameraMapping.from_homography(motion @ make_resize_matrix(size, camera_size), size, camera_size)
    )
    bilinear_db, unguided_db, guided_db = (
        cv2.PSNR(
            warper.warp_frame(make_preprocessed_frame(thermal), *arguments).picture[40:-40, 40:-40],
            expected[40:-40, 40:-40],
        )
        for arguments in ((), (True,), (True, 255 - expected))
    )
    assert unguided_db > bilinear_db + 1 and guided_db > unguided_db + 0.5


def test_repeated_frame_keeps_its_first_guide_and_follows_the_setting():
    guide = make_scene_pair(size=(160, 120))[0]
    frame = make_preprocessed_frame(cv2.resize(guide, (40, 30), interpolation=cv2.INTER_AREA))
    warper = Warper(
        CameraMapping.from_homography(make_resize_matrix((160, 120), (40, 30)), (160, 120), (40, 30))
    )
    assert warper.warp_frame(frame, True, guide) is warper.warp_frame(frame, True, guide[::-1])
    np.testing.assert_array_equal(
        warper.warp_frame(frame, False, guide).picture, warper.warp_array(frame.picture)
    )


@pytest.mark.parametrize("shift_px", [-1000, 1000])
def test_upscaling_a_camera_that_misses_the_output_gives_its_mean_level(shift_px):
    matrix = make_similarity_matrix(np.zeros(2), (shift_px, shift_px), 0, 4)
    warper = Warper(CameraMapping.from_homography(matrix, (64, 48), (16, 12)))
    frame = make_preprocessed_frame(np.full((12, 16), 90, np.uint8))
    assert (warper.warp_frame(frame, True, np.zeros((48, 64, 3), np.uint8)).picture == 90).all()
