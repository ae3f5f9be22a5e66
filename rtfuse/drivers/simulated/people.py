"""The pedestrians of the simulated yard, who walk into the smoke and the shadow."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rtfuse.drivers.simulated.canvas import Box, Material, Point, SceneCanvas
from rtfuse.drivers.simulated.yard import get_illumination

SCENE_PERIOD_S = 24.0
"""The period of all motion in the scene."""


@dataclass(frozen=True, slots=True)
class Pedestrian:
    """A figure that walks back and forth over `span_x`."""

    span_x: tuple[float, float]
    feet_y: float
    height: float
    phase: float
    coat_bgr: tuple[float, float, float]

    def _get_position(self, time_s: float) -> tuple[float, float]:
        """Return the x position at `time_s`, and the direction of travel as ±1."""
        cycle_phase = (time_s / SCENE_PERIOD_S + self.phase) % 1
        start, end = self.span_x
        return start + (end - start) * (1 - abs(2 * cycle_phase - 1)), 1.0 if cycle_phase < 0.5 else -1.0

    def get_bounding_box(self, time_s: float) -> Box:
        x, _ = self._get_position(time_s)
        return (
            x - 0.3 * self.height,
            self.feet_y - 1.03 * self.height,
            x + 0.3 * self.height,
            self.feet_y + 10,
        )

    def draw(self, canvas: SceneCanvas, time_s: float) -> None:
        x, direction = self._get_position(time_s)
        illumination, unit = get_illumination(x), self.height
        skin, hair = (
            Material((128, 158, 208), 34.0).scale_brightness(illumination),
            Material((30, 36, 48), 30.0).scale_brightness(illumination),
        )
        coat_bgr, trousers = (
            Material(self.coat_bgr, 26.5).scale_brightness(illumination),
            Material((84, 58, 44), 28.0).scale_brightness(illumination),
        )

        def to_world(forward: float, up: float) -> Point:
            return x + direction * forward * unit, self.feet_y - up * unit

        gait_phase = direction * x / unit * 8
        for leg_phase in (0, math.pi):
            swing, lift = math.sin(gait_phase + leg_phase), max(math.cos(gait_phase + leg_phase), 0)
            ankle = (0.17 * swing, 0.02 + 0.05 * lift)
            leg = [
                to_world(0, 0.5),
                to_world(0.1 * swing + 0.05 * lift, 0.27),
                to_world(*ankle),
                to_world(ankle[0] + 0.04, ankle[1]),
            ]
            canvas.draw_polyline(leg, 0.075 * unit, trousers)
        canvas.draw_polyline([to_world(0, 0.54), to_world(0.01, 0.76)], 0.17 * unit, coat_bgr)
        swing = math.sin(gait_phase)
        hand = to_world(0.04 - 0.14 * swing, 0.5)
        sleeve = Material(self.coat_bgr, 28.5).scale_brightness(0.75 * illumination)
        canvas.draw_polyline(
            [to_world(0.01, 0.78), to_world(-0.08 * swing, 0.63), hand], 0.055 * unit, sleeve
        )
        canvas.draw_ellipse(hand, (0.028 * unit, 0.032 * unit), skin)
        canvas.draw_ellipse(to_world(0.01, 0.93), (0.058 * unit, 0.062 * unit), hair)
        canvas.draw_ellipse(to_world(0.03, 0.905), (0.048 * unit, 0.058 * unit), skin)


PEDESTRIANS = (
    Pedestrian((120, 1180), 676, 150, 0.30, (60, 150, 70)),
    Pedestrian((700, 1200), 730, 178, 0.15, (170, 96, 48)),
    Pedestrian((150, 800), 786, 206, 0.80, (30, 140, 236)),
)
"""In drawing order, from far to near."""
