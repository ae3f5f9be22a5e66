"""Synthetic scenes with a known correct result, and measurements of a fused image against it."""

from fractions import Fraction

import cv2
import numpy as np

from rtfuse.config.cameras import SimulatedCamera
from rtfuse.drivers.simulated import get_true_calibration
from rtfuse.drivers.simulated.people import PEDESTRIANS, SCENE_PERIOD_S
from rtfuse.drivers.simulated.scene import SMOKE, SimulatedScene
from rtfuse.drivers.simulated.yard import GLASS
from rtfuse.evaluate.occlusions import generate_fractal_noise, to_image8
from rtfuse.frame import ROLES, FusionInputs, Image8
from rtfuse.imaging.colour import to_grey
from rtfuse.processing.processor import FrameProcessor
from rtfuse.processing.settings import ProcessorSettings

_TEXTURED, _UNPOLARIZED = np.s_[150:330, 90:230], np.s_[150:330, 410:550]


def _to_slices(box: tuple[float, ...]) -> tuple[slice, slice]:
    left, top, right, bottom = map(round, box)
    return np.s_[top:bottom, left:right]


class SmokeScene:
    """The simulator's three cameras at the time when a pedestrian is closest to the centre of the smoke."""

    def __init__(self) -> None:
        smoke_centre = np.reshape(SMOKE, (2, 2)).mean(0)
        candidates = [
            (pedestrian, time_s) for pedestrian in PEDESTRIANS for time_s in np.arange(0, SCENE_PERIOD_S, 0.1)
        ]
        pedestrian, time_s = min(
            candidates,
            key=lambda candidate: np.hypot(
                *(np.reshape(candidate[0].get_bounding_box(candidate[1]), (2, 2)).mean(0) - smoke_centre)
            ),
        )
        calibration = get_true_calibration({role: SimulatedCamera(kind="simulated") for role in ROLES})
        processor = FrameProcessor(ROLES, ProcessorSettings(calibration))
        raw = {role: SimulatedScene(role).render(time_s) for role in ROLES}
        self._pedestrian_region = _to_slices(pedestrian.get_bounding_box(time_s))
        frames = processor.preprocessor.preprocess_arrays(raw, time_s, Fraction(30))
        self.inputs: FusionInputs = processor.register_frames(frames).inputs

    def measure_contrasts(self, image: Image8) -> dict[str, float]:
        """Return the contrast in grey levels of the pedestrian in the smoke, and of the glass pane."""
        grey, thermal = to_grey(image), self.inputs.thermal[self._pedestrian_region]
        warm = thermal > (int(thermal.min()) + int(thermal.max())) / 2
        left, top, right, bottom = GLASS
        rows = slice(top + 10, bottom - 10)
        inside = grey[rows, np.r_[left + 4 : left + 12, right - 12 : right - 4]]
        outside = grey[rows, np.r_[left - 12 : left - 4, right + 4 : right + 12]]
        return {
            "person_in_smoke": round(
                float(
                    grey[self._pedestrian_region][warm].mean() - grey[self._pedestrian_region][~warm].mean()
                ),
                1,
            ),
            "glass": round(float(inside.mean() - outside.mean()), 1),
        }


class ShadowScene:
    """Two shadows in S0. DoLP has a texture in the left one, and only noise in the right one."""

    def __init__(self) -> None:
        rng, shape = np.random.default_rng(0), (480, 640)
        illumination = np.ones(shape, np.float32)
        illumination[120:360, 60:260] = illumination[120:360, 380:580] = 0.04
        s0 = cv2.GaussianBlur(illumination, (0, 0), 2) * (150 + 20 * generate_fractal_noise(rng, shape, 32))
        dolp = np.full(shape, 4.0)
        self._texture = 25 * generate_fractal_noise(rng, shape, 16)
        dolp[120:360, 60:260] = 90 + self._texture[120:360, 60:260]
        parallel_noise, orthogonal_noise = 255 * 0.4 / s0 * rng.standard_normal((2, *shape))
        self.s0, self.dolp = to_image8(s0), to_image8(np.hypot(dolp + parallel_noise, orthogonal_noise))

    def measure_gains(self, fused: Image8) -> dict[str, float]:
        """Return the gain with which `fused` reproduces DoLP's texture, and the gain of its noise."""
        texture = np.polyfit(self._texture[_TEXTURED].ravel(), fused[_TEXTURED].ravel(), 1)[0]
        noise = fused[_UNPOLARIZED].std() / self.dolp[_UNPOLARIZED].std()
        return {"texture_gain": round(float(texture), 2), "noise_gain": round(float(noise), 2)}
