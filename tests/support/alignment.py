"""Synthetic scenes and frames for registration tests."""

from fractions import Fraction

import cv2
import numpy as np

from rtfuse.config.registration import RegistrationConfig
from rtfuse.frame import Frame, FrameSet, PreprocessedFrame, StreamInfo, get_size_wh
from rtfuse.geometry import is_inside
from rtfuse.methods.registry import open_method
from rtfuse.processing.processor import FrameProcessor
from rtfuse.processing.settings import ProcessorSettings
from rtfuse.registration.mapping import apply_homography, make_point_grid


def make_scene_pair(seed=0, size=(480, 360)):
    """Return a scene of triangles as (thermal, visible): the same edges, with unrelated brightness."""
    rng = np.random.default_rng(seed)
    labels = np.zeros((2 * size[1], 2 * size[0]), np.uint8)
    for label in range(1, 200):
        corners = 2 * (rng.uniform(0, size) + rng.normal(0, size[0] / 14, (3, 2)))
        cv2.fillConvexPoly(labels, corners.astype(np.int32), label)
    bands = rng.integers(20, 236, 256, np.uint8)[labels], rng.integers(20, 236, (256, 3), np.uint8)[labels]
    return tuple(cv2.resize(band, size, interpolation=cv2.INTER_AREA) for band in bands)


def warp_perspective(image, matrix, size=None):
    return cv2.warpPerspective(image, matrix, size or get_size_wh(image), borderMode=cv2.BORDER_REPLICATE)


def measure_thermal_error_px(visible_from_thermal, expected, thermal_size, visible_size):
    points = make_point_grid(thermal_size, 24)
    points = points[is_inside(apply_homography(expected, points), visible_size)]
    round_trip_points = apply_homography(
        np.linalg.inv(visible_from_thermal)
        @ expected
        / (np.linalg.inv(visible_from_thermal) @ expected)[2, 2],
        points,
    )
    return np.linalg.norm(round_trip_points - points, axis=-1).mean()


def make_preprocessed_frame(image, time_s=0.0, camera_id="", dolp=None):
    stream = StreamInfo(
        get_size_wh(image), "mono" if image.ndim == 2 else "bgr", 8, Fraction(30), camera_id=camera_id
    )
    return PreprocessedFrame(Frame(image, stream, 0, round(time_s * 1e9)), image, dolp)


def make_frame_set(time_s=0.0, stale=(), **images):
    frames = {
        role: image if isinstance(image, PreprocessedFrame) else make_preprocessed_frame(image, time_s)
        for role, image in images.items()
    }
    return FrameSet(frames, round(time_s * 1e9), frozenset(stale))


def make_processor(
    calibration=None, roles=("thermal", "visible"), *, reporter=None, config=None, mode="offline", **settings
):
    """Return a processor for cameras that fuses with `blend`. `config` is the `[registration]` section."""
    settings = ProcessorSettings(
        calibration,
        registration=RegistrationConfig.model_validate(config or {}),
        **{"is_file_input": False, **settings},
    )
    return FrameProcessor(roles, settings, open_method("blend"), mode=mode, reporter=reporter)
