"""Render the manual's illustrations from the simulator: `python docs/make_illustrations.py`."""

from pathlib import Path

import cv2
import numpy as np

import rtfuse
from rtfuse.config.cameras import SimulatedCamera
from rtfuse.drivers.simulated import get_true_calibration
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.frame import ROLES
from rtfuse.imaging.colour import to_bgr
from rtfuse.imaging.polar.views import render_view

TIME_S = 3.0
PANEL_SIZE = (480, 384)
CAPTION_HEIGHT_PX, GAP_PX = 30, 4
EDGE_BGR = (0, 255, 255)


def write_panels(name, images_by_caption):
    panels = []
    for caption, image in images_by_caption.items():
        interpolation = cv2.INTER_AREA if image.shape[1] >= PANEL_SIZE[0] else cv2.INTER_NEAREST
        panel = to_bgr(cv2.resize(image, PANEL_SIZE, interpolation=interpolation))
        panel = cv2.copyMakeBorder(
            panel, CAPTION_HEIGHT_PX, 0, 0, GAP_PX, cv2.BORDER_CONSTANT, value=(32,) * 3
        )
        cv2.putText(panel, caption, (8, 21), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255,) * 3, 1, cv2.LINE_AA)
        panels.append(panel)
    path = Path(__file__).with_name(name)
    cv2.imwrite(path, np.hstack(panels)[:, :-GAP_PX], [cv2.IMWRITE_JPEG_QUALITY, 90])


def draw_thermal_edges(frame):
    """Return the visible image at panel size, with the aligned thermal image's edges drawn on it."""
    visible, thermal = (
        cv2.resize(image, PANEL_SIZE, interpolation=cv2.INTER_AREA)
        for image in (frame.inputs.base, frame.inputs.thermal)
    )
    visible[cv2.Canny(cv2.GaussianBlur(thermal, (0, 0), 1), 40, 90) > 0] = EDGE_BGR
    return visible


def main():
    thermal, visible, mosaic = (
        SimulatedScene(role).render(TIME_S) for role in ("thermal", "visible", "polar")
    )
    calibration = get_true_calibration({role: SimulatedCamera(kind="simulated") for role in ROLES})
    polar = rtfuse.stokes(mosaic, "adaptive-half")

    frame = rtfuse.Fuser(calibration=calibration).process_frame(thermal=thermal, visible=visible, polar=polar)
    inputs = frame.inputs
    write_panels(
        "fusion.jpg",
        {"visible": inputs.base, "thermal": inputs.thermal, "DoLP": inputs.dolp, "fused": frame.pixels},
    )

    resized = rtfuse.Fuser(registered=True).process_frame(thermal=thermal, visible=visible)
    write_panels(
        "registration.jpg",
        {
            "thermal edges, resized only": draw_thermal_edges(resized),
            "thermal edges, registered": draw_thermal_edges(frame),
        },
    )

    dolp = render_view(polar, "dolp")
    x, y = (2 * index for index in cv2.minMaxLoc(cv2.blur(dolp, (41, 41)))[3])  # the most polarized region
    write_panels(
        "polarization.jpg",
        {
            "raw mosaic, 30x24 pixels of it": mosaic[y : y + 24, x : x + 30],
            "S0": render_view(polar, "s0"),
            "DoLP": dolp,
            "AoLP": render_view(polar, "aolp"),
        },
    )


if __name__ == "__main__":
    main()
