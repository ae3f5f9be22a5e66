import math
from pathlib import Path

import cv2
import numpy as np
import pytest

from benchmarks import registration as benchmark
from rtfuse.formats.calibration import Calibration, load_calibration
from rtfuse.geometry import get_centre
from rtfuse.pipeline.health import HealthTracker
from rtfuse.registration.mapping import (
    CameraMapping,
    apply_homography,
    make_point_grid,
    make_similarity_matrix,
)
from tests.support.alignment import make_frame_set, make_processor, make_scene_pair, warp_perspective

SIZE = (480, 360)
THERMAL, VISIBLE = make_scene_pair()
IDENTITY_CALIBRATION = Calibration.from_homographies(
    {"thermal": SIZE, "visible": SIZE}, {"thermal": np.eye(3)}
)
MISALIGNMENT = make_similarity_matrix(get_centre(SIZE), (18, -11), math.radians(1.5), 1)


def run_processor(processor, start_s, stop_s, thermal, visible=VISIBLE):
    """Run the processor at 10 Hz, and return the thermal positions of a reference grid for each frame."""
    grid_positions = []
    for time_s in np.arange(start_s, stop_s, 0.1):
        frame = processor.register_frames(make_frame_set(time_s, thermal=thermal, visible=visible))
        grid_positions.append(frame.geometry.warps["thermal"].to_camera(make_point_grid(SIZE)))
    return np.array(grid_positions)


def measure_errors_px(grid_positions, expected_homography):
    return np.linalg.norm(
        grid_positions - apply_homography(expected_homography, make_point_grid(SIZE)), axis=-1
    ).mean(axis=-1)


@pytest.mark.parametrize("running_s", [0, 1])
def test_misalignment_is_corrected_smoothly_reported_and_reverted(running_s):
    health = HealthTracker()
    processor = make_processor(IDENTITY_CALIBRATION, reporter=health)
    run_processor(processor, 0, running_s, THERMAL)
    errors_px = measure_errors_px(
        run_processor(processor, 1, 5, warp_perspective(THERMAL, MISALIGNMENT)), MISALIGNMENT
    )
    assert errors_px[-1] < 0.3
    assert np.abs(np.diff(errors_px)).max() < errors_px[0] / 5
    assert "moved by 21 px and is corrected" in health.alarms["thermal.drift"]
    assert processor.get_registration_status()["cameras"]["thermal"]["corrections"] == 1
    assert measure_errors_px(run_processor(processor, 5, 9, THERMAL), np.eye(3))[-1] == 0
    assert not health.alarms


def test_warn_mode_does_not_change_the_mapping():
    health = HealthTracker()
    processor = make_processor(IDENTITY_CALIBRATION, reporter=health, config={"drift": "warn"})
    assert (
        measure_errors_px(
            run_processor(processor, 0, 3, warp_perspective(THERMAL, MISALIGNMENT)), np.eye(3)
        ).max()
        == 0
    )
    assert "misaligned" in health.alarms["thermal.drift"]


@pytest.mark.parametrize("kind", ["dark", "smoke", "another scene"])
def test_mapping_is_unchanged_without_common_edges(kind):
    noise = np.random.default_rng(0).normal(0, 1, SIZE[::-1])
    visible = {
        "dark": np.abs(noise * 3).astype(np.uint8),
        "smoke": (170 + cv2.GaussianBlur(noise, (0, 0), 12) * 600 + noise).astype(np.uint8),
        "another scene": make_scene_pair(3)[1],
    }[kind]
    processor = make_processor(IDENTITY_CALIBRATION)
    run_processor(processor, 0, 1, THERMAL)
    assert (
        measure_errors_px(
            run_processor(processor, 1, 4, warp_perspective(THERMAL, MISALIGNMENT), visible), np.eye(3)
        ).max()
        == 0
    )


@pytest.mark.parametrize("offset_px", [0, 15])
def test_manual_offset_is_kept_whether_or_not_it_aligns_the_images(offset_px):
    processor = make_processor(IDENTITY_CALIBRATION, config={"nudge": {"thermal": {"x_px": 15}}})
    thermal = warp_perspective(THERMAL, make_similarity_matrix(get_centre(SIZE), (-offset_px, 0), 0, 1))
    assert np.ptp(run_processor(processor, 0, 4, thermal), axis=0).max() == 0


def test_lag_between_panning_cameras_is_not_corrected():
    thermal, visible = make_scene_pair(size=(1200, 360))
    processor = make_processor(IDENTITY_CALIBRATION)
    for step in range(8):
        left = 90 * step
        processor.register_frames(
            make_frame_set(
                0.7 * step, thermal=thermal[:, left + 10 : left + 490], visible=visible[:, left : left + 480]
            )
        )
    assert processor.get_registration_status()["cameras"]["thermal"]["corrections"] == 0


@pytest.mark.parametrize("setting", ["auto", 1.5])
def test_the_working_distance_follows_the_scene_unless_it_is_set(setting):
    calibration = load_calibration(Path(__file__).parents[2] / "calib" / "example.calibration.json")
    mapping, health = (
        CameraMapping.from_calibration(calibration.cameras["thermal"], (1280, 1024)),
        HealthTracker(),
    )
    scene, visible = make_scene_pair(size=(1280, 1024))
    processor = make_processor(calibration, reporter=health, config={"distance_m": setting})
    for start_s, distance_m in ((0, 6.0), (4, 0.8)):
        reference_positions = (
            mapping.with_distance(distance_m).to_reference(np.indices((640, 512)).T).astype(np.float32)
        )
        run_processor(
            processor,
            start_s,
            start_s + 4,
            cv2.remap(scene, reference_positions, None, cv2.INTER_LINEAR),
            visible,
        )
        expected = distance_m if setting == "auto" else setting
        assert processor.get_registration_status()["cameras"]["thermal"]["distance_m"] == pytest.approx(
            expected, rel=0.06
        )
    assert not health.alarms


@pytest.mark.parametrize("clip", benchmark.CLIPS)
def test_real_clips_are_corrected_only_after_a_misalignment(data, clip):
    pairs = [
        pair
        for index, pair in enumerate(benchmark.iter_image_pairs(data / "video" / clip, ".mp4"))
        if index % 7 == 0
    ]
    assert benchmark.simulate_misalignment(pairs, 0, 0, 0)[1].max() < 0.3
    times_s, errors_px, _ = benchmark.simulate_misalignment(pairs, -15, 12, 1)
    assert errors_px.max() > 15
    assert errors_px[times_s > benchmark.MISALIGNMENT_START_S + 3].max() < 1
