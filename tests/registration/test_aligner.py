import json
import logging
import math
import threading
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from rtfuse.config import ThermalConfig
from rtfuse.config.registration import ManualOffset, RegistrationConfig
from rtfuse.errors import InputError, RegistrationError
from rtfuse.formats.calibration import Calibration, load_calibration
from rtfuse.frame import get_size_wh
from rtfuse.geometry import get_centre, is_inside
from rtfuse.pipeline.health import HealthTracker
from rtfuse.processing.processor import FrameProcessor
from rtfuse.processing.settings import ProcessorSettings
from rtfuse.registration.mapping import (
    CameraMapping,
    make_point_grid,
    make_resize_matrix,
    make_similarity_matrix,
)
from tests.support.alignment import (
    make_frame_set,
    make_preprocessed_frame,
    make_processor,
    make_scene_pair,
    warp_perspective,
)
from tests.support.waiting import wait_until

EXAMPLE_CALIBRATION = load_calibration(Path(__file__).parents[2] / "calib" / "example.calibration.json")
OUTPUT_SIZE, CAMERA_SIZE = (480, 360), (160, 120)
OUTPUT_CENTRE, CAMERA_CENTRE = get_centre(OUTPUT_SIZE), get_centre(CAMERA_SIZE)
OUTPUT_FROM_CAMERA = make_similarity_matrix(CAMERA_CENTRE, OUTPUT_CENTRE - CAMERA_CENTRE, 0.1, 2)
DRIFT_OFF = {"drift": "off"}
BILINEAR = ThermalConfig(upscale=False)


def make_flat_image(size, level=0):
    return np.full(size[::-1], level, np.uint8)


BLACK_OUTPUT, BLACK_CAMERA = make_flat_image(OUTPUT_SIZE), make_flat_image(CAMERA_SIZE)


def make_calibrated_processor(matrix=OUTPUT_FROM_CAMERA, role="thermal", **settings):
    calibration = Calibration.from_homographies({role: CAMERA_SIZE, "visible": OUTPUT_SIZE}, {role: matrix})
    return make_processor(calibration, (role, "visible"), config=DRIFT_OFF, **settings)


def register_images(processor, time_s=0.0, **images):
    return processor.register_frames(make_frame_set(time_s, **images))


def set_manual_offset(processor, **offset):
    config = RegistrationConfig(drift="off", nudge={"thermal": ManualOffset(**offset)})
    processor.settings = replace(processor.settings, registration=config)


def test_homography_is_applied_and_a_repeated_frame_is_warped_once():
    thermal, processor = (
        make_preprocessed_frame(make_scene_pair(size=CAMERA_SIZE)[0]),
        make_calibrated_processor(thermal=BILINEAR),
    )
    first, second = (
        register_images(processor, time_s, thermal=thermal, visible=BLACK_OUTPUT) for time_s in (0, 1)
    )
    assert second.aligned["thermal"] is first.aligned["thermal"]
    assert second.geometry is first.geometry
    expected = warp_perspective(thermal.picture, OUTPUT_FROM_CAMERA, OUTPUT_SIZE)
    assert cv2.absdiff(first.aligned["thermal"].picture, expected)[80:280, 100:380].max() <= 3
    assert first.geometry.to_output("thermal", CAMERA_CENTRE) == pytest.approx(OUTPUT_CENTRE)
    assert first.geometry.to_camera("thermal", OUTPUT_CENTRE) == pytest.approx(CAMERA_CENTRE)
    assert np.isnan(first.geometry.to_camera("thermal", (0, 0))).all()


def test_border_blends_into_the_base_without_a_seam_or_a_false_edge():
    ramp = np.tile(np.linspace(120, 255, CAMERA_SIZE[0]).astype(np.uint8), (CAMERA_SIZE[1], 1))
    frame = make_calibrated_processor().process_frames(make_frame_set(thermal=ramp, visible=BLACK_OUTPUT))
    fused, thermal = frame.fused.astype(int), frame.inputs.thermal.astype(int)
    is_near_coverage = cv2.dilate(frame.geometry.compute_coverage("thermal").view(np.uint8), np.ones((5, 5)))
    assert fused[is_near_coverage == 0].max() <= 2
    assert np.abs(fused - thermal / 2)[100:260, 130:350].max() <= 0.5
    for image, unblended_step in ((fused, 127), (thermal, 68)):
        assert max(np.abs(np.diff(image, axis=axis)).max() for axis in (0, 1)) <= unblended_step / 7


@pytest.mark.parametrize("distance_m", [0.7, 30])
def test_lenses_and_pose_agree_with_opencv(distance_m):
    stereo = EXAMPLE_CALIBRATION.cameras["thermal"].stereo
    processor = make_processor(EXAMPLE_CALIBRATION, config={**DRIFT_OFF, "distance_m": distance_m})
    images = {"thermal": make_flat_image((640, 512)), "visible": make_flat_image((1280, 1024))}
    geometry = register_images(processor, **images).geometry
    world_points = np.pad(make_point_grid((1, 1), 4) * 0.8, ((0, 0), (0, 1)), constant_values=1) * distance_m

    def project_points(role, lens, rotation_rad=(0, 0, 0), translation_m=(0, 0, 0)):
        (fx, fy), (cx, cy) = lens.focal_px, lens.centre_px
        camera_matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        np.testing.assert_allclose(geometry.intrinsics[role].camera_matrix, camera_matrix)
        assert geometry.intrinsics[role].distortion == lens.distortion
        pose = np.array([rotation_rad, translation_m], float)
        return cv2.projectPoints(world_points, *pose, camera_matrix, np.array(lens.distortion))[0][:, 0]

    output_points = project_points("visible", stereo.view_lens)
    camera_points = project_points("thermal", stereo.lens, stereo.rotation_rad, stereo.translation_m)
    assert np.abs(geometry.warps["thermal"].to_camera(output_points) - camera_points).max() < 0.01
    assert np.abs(geometry.warps["thermal"].to_output(camera_points) - output_points).max() < 0.01
    status = json.loads(json.dumps(processor.get_registration_status()))
    assert status["cameras"]["thermal"]["distance_m"] == distance_m


def test_barrel_distortion_does_not_duplicate_the_image_in_a_wider_output():
    camera = EXAMPLE_CALIBRATION.cameras["thermal"]
    wide_lens = camera.stereo.view_lens.model_copy(update={"focal_px": (250, 250), "distortion": (0,) * 5})
    barrel_lens = camera.stereo.lens.model_copy(update={"distortion": (-0.4, 0, 0, 0, 0)})
    stereo = camera.stereo.model_copy(update={"view_lens": wide_lens, "lens": barrel_lens})
    mapping = CameraMapping.from_calibration(camera.model_copy(update={"stereo": stereo}), (1280, 1024))
    points = make_point_grid((1280, 1024), 60)
    assert np.abs(points[is_inside(mapping.to_camera(points), (640, 512))] - (640, 512)).max() < 200


def test_manual_offset_moves_later_frames_and_leaves_earlier_ones_unchanged():
    processor, thermal = make_calibrated_processor(), make_flat_image(CAMERA_SIZE, 200)
    earlier = register_images(processor, thermal=thermal, visible=BLACK_OUTPUT)
    expected_image = processor.start_fusion(earlier)().fused
    wait_for_earlier = processor.start_fusion(earlier)
    set_manual_offset(processor, x_px=37, y_px=-3)
    later = register_images(processor, thermal=thermal, visible=BLACK_OUTPUT)
    assert later.geometry.to_output("thermal", CAMERA_CENTRE) == pytest.approx(
        np.add(OUTPUT_CENTRE, (37, -3))
    )
    assert earlier.geometry.to_output("thermal", CAMERA_CENTRE) == pytest.approx(OUTPUT_CENTRE)
    np.testing.assert_array_equal(wait_for_earlier().fused, expected_image)


@pytest.mark.parametrize(("roll_deg", "is_mirrored"), [(12, False), (90, False), (0, True), (110, True)])
def test_aolp_rotates_with_the_image(roll_deg, is_mirrored):
    flip = np.array([[-1, 0, CAMERA_SIZE[0] - 1], [0, 1, 0], [0, 0, 1]]) if is_mirrored else np.eye(3)
    matrix = make_similarity_matrix(CAMERA_CENTRE, (160, 120), math.radians(roll_deg), 2) @ flip
    processor = make_calibrated_processor(matrix, "polar")
    geometry = register_images(processor, polar=BLACK_CAMERA, visible=BLACK_OUTPUT).geometry
    angle_rad = 0.4  # anticlockwise on the screen, where y points down
    start, end = geometry.to_output(
        "polar", [(80, 60), (80 + 9 * math.cos(angle_rad), 60 - 9 * math.sin(angle_rad))]
    )
    dx, dy = end - start
    warped = geometry.warps["polar"].warp_aolp(np.full((240, 320), angle_rad, np.float32))
    assert warped[180, 240] == pytest.approx(math.atan2(-dy, dx) % math.pi, abs=1e-4)


def test_three_cameras_are_aligned_whichever_are_stale():
    sizes = {"thermal": CAMERA_SIZE, "polar": (240, 180), "visible": OUTPUT_SIZE}
    matrices = {"thermal": OUTPUT_FROM_CAMERA, "polar": make_resize_matrix(OUTPUT_SIZE, (300, 180))}
    processor = make_processor(Calibration.from_homographies(sizes, matrices), list(sizes), config=DRIFT_OFF)
    images = {role: make_flat_image(size, 50) for role, size in sizes.items()}
    # Demosaiced at twice the calibrated size.
    images["polar"] = make_preprocessed_frame(BLACK_OUTPUT, dolp=make_flat_image(OUTPUT_SIZE, 200))
    for stale in ((), ("visible",), ("thermal", "polar")):
        frame = register_images(processor, stale=stale, **images)
        aligned_sizes = {role: get_size_wh(source.picture) for role, source in frame.aligned.items()}
        assert aligned_sizes == dict.fromkeys(set(sizes) - set(stale), OUTPUT_SIZE)
        assert (set(frame.geometry.warps), frame.geometry.size_wh) == (set(aligned_sizes), OUTPUT_SIZE)
    polar = register_images(processor, polar=images["polar"]).aligned["polar"]
    assert (polar.dolp[180, 370], polar.dolp[180, 420]) == (200, 0)
    assert polar.picture is polar.picture


def test_calibration_for_other_cameras_is_rejected_with_a_hint():
    with pytest.raises(InputError, match=r"160x120 thermal image, but this one is 320x240; go back"):
        register_images(
            make_calibrated_processor(), thermal=make_flat_image((320, 240)), visible=BLACK_OUTPUT
        )
    disjoint = make_calibrated_processor(make_similarity_matrix(np.zeros(2), (900, 0), 0, 1))
    with pytest.raises(InputError, match="outside the visible one"):
        register_images(disjoint, thermal=BLACK_CAMERA)
    with pytest.raises(InputError, match="has no polar camera"):
        make_processor(EXAMPLE_CALIBRATION, ("thermal", "visible", "polar"))
    cameras = {
        role: camera.model_copy(update={"camera_id": "Boson 1"})
        for role, camera in EXAMPLE_CALIBRATION.cameras.items()
    }
    processor = make_processor(EXAMPLE_CALIBRATION.model_copy(update={"cameras": cameras}))
    thermal = make_preprocessed_frame(make_flat_image((640, 512)), camera_id="Boson 2")
    with pytest.raises(InputError, match="'Boson 1', but this one is 'Boson 2'"):
        register_images(processor, thermal=thermal)


def test_files_of_equal_size_count_as_registered_and_that_is_logged(caplog):
    processor = make_processor(is_file_input=True)
    with caplog.at_level(logging.INFO, "rtfuse"):
        frame = register_images(processor, thermal=BLACK_OUTPUT, visible=BLACK_OUTPUT)
    assert frame.aligned["thermal"] is frame.sources.frames["thermal"]
    assert "count as registered" in caplog.text
    with pytest.raises(RegistrationError, match="160x120 and 480x360"):
        register_images(processor, thermal=BLACK_CAMERA, visible=BLACK_OUTPUT)


def test_registered_cameras_are_only_resized():
    thermal = make_scene_pair(size=CAMERA_SIZE)[0]
    processor = make_processor(registered=True, thermal=BILINEAR)
    frame = register_images(processor, thermal=thermal, visible=BLACK_OUTPUT)
    assert cv2.absdiff(frame.inputs.thermal, cv2.resize(thermal, OUTPUT_SIZE)).max() <= 2
    assert frame.geometry.blend_weights is None
    assert frame.geometry.compute_coverage("thermal").all()


def test_live_cameras_are_not_fused_until_they_are_registered_from_the_scene():
    health, calibrations, (thermal, visible) = HealthTracker(), [], make_scene_pair()
    processor = FrameProcessor(
        ("thermal", "visible"),
        ProcessorSettings(is_file_input=False),
        mode="live",
        reporter=health,
        on_calibration=calibrations.append,
    )
    times_s = iter(range(10**6))

    def compute_geometry(image):
        return register_images(processor, next(times_s), thermal=image, visible=visible).geometry

    try:
        assert compute_geometry(BLACK_OUTPUT) is None
        wait_until(lambda: "thermal.registration" in health.alarms, 120)
        assert calibrations == []
        shifted = warp_perspective(thermal, make_similarity_matrix(OUTPUT_CENTRE, (20, 10), 0, 1))
        wait_until(lambda: compute_geometry(shifted), 120)
        assert compute_geometry(shifted).to_camera("thermal", (200, 200)) == pytest.approx(
            (220, 210), abs=0.3
        )
        [calibration] = calibrations
        assert calibration.cameras["thermal"].view_from_camera[0][2] == pytest.approx(-20, abs=0.5)
        wait_until(lambda: not health.alarms)
    finally:
        processor.close()
    assert health.failure is None


def test_close_cancels_scene_registration():
    health = HealthTracker()
    processor = make_processor(reporter=health, mode="live")
    register_images(processor, thermal=make_scene_pair(1)[0], visible=make_scene_pair(2)[1])
    processor.close()
    assert not health.alarms
    assert not any(thread.name.startswith("rtfuse-register") for thread in threading.enumerate())
