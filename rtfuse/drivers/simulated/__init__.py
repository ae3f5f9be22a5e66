"""A simulated rig: one animated scene, rendered for a colour, a thermal and a polarization camera."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from fractions import Fraction

import numpy as np

from rtfuse.config.cameras import SimulatedCamera
from rtfuse.drivers.pacing import Pacer
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.drivers.simulated.sensors import SENSORS
from rtfuse.formats.calibration import Calibration
from rtfuse.frame import Frame, Pixels, Role, StreamInfo, get_size_wh, select_reference_role

_EPOCH_NS = time.monotonic_ns()  # the origin of scene time for all simulated cameras
_MAX_BACKLOG_NS = 100_000_000  # older unread frames are dropped, as by a camera


def get_true_geometry(role: Role, config: SimulatedCamera) -> tuple[tuple[int, int], Pixels]:
    """Return the size of the camera's preprocessed image, and the homography from the world to it."""
    sensor = SENSORS[role]
    width, height = config.size or sensor.default_size
    size = (width // sensor.cell_size, height // sensor.cell_size)
    return size, sensor.compute_canvas_from_world(size)


def get_true_calibration(cameras: Mapping[Role, SimulatedCamera]) -> Calibration:
    """Return the ground-truth calibration of `cameras`."""
    geometry = {role: get_true_geometry(role, camera) for role, camera in cameras.items()}
    reference_role = select_reference_role(cameras)
    return Calibration.from_homographies(
        {role: size for role, (size, _) in geometry.items()},
        {
            role: geometry[reference_role][1] @ np.linalg.inv(geometry[role][1])
            for role in cameras
            if role != reference_role
        },
    )


class SimulatedSource:
    info: StreamInfo

    def __init__(self, role: Role, config: SimulatedCamera) -> None:
        self._role, self._config = role, config

    def __enter__(self) -> SimulatedSource:
        self._scene = SimulatedScene(self._role, self._config.size)
        self._pacer = Pacer(self._generate_frames)
        sensor = self._scene.sensor
        self.info = StreamInfo(
            get_size_wh(self._scene.render(0)),
            sensor.pixel_format,
            sensor.bit_depth,
            Fraction(self._config.rate_hz or sensor.default_rate_hz).limit_denominator(1001),
            kelvin_per_count=sensor.kelvin_per_count,
        )
        return self

    def __exit__(self, *exc_info: object) -> None:
        # Break the reference cycle through the pacer, or its frame would live until a full collection.
        del self._scene, self._pacer

    def read(self, timeout_s: float) -> Frame | None:
        return self._pacer.read(timeout_s)

    def _generate_frames(self, start_ns: int) -> Iterator[Frame]:
        period_ns = round(10**9 / self.info.rate_hz)
        first_tick = tick = (start_ns - _EPOCH_NS) // period_ns + 1
        while True:
            scene_ns = tick * period_ns
            yield Frame(
                self._scene.render(scene_ns / 1e9), self.info, tick - first_tick, _EPOCH_NS + scene_ns
            )
            tick = max(tick + 1, (time.monotonic_ns() - _MAX_BACKLOG_NS - _EPOCH_NS) // period_ns)
