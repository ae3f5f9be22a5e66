"""The static simulated scene: a yard at dusk. World units are pixels of a 1280×1024 image."""

from __future__ import annotations

import numpy as np

from rtfuse.drivers.simulated.canvas import Box, Material, SceneCanvas

WORLD_WH = (1280, 1024)
EXTENT: Box = (-400, -500, 1680, 1580)
GROUND_Y = 640

TUNNEL: Box = (1010, 400, 1250, GROUND_Y)
SHADOW_X = 960
"""The yard is in deep shadow to the right of this x."""
GLASS: Box = (640, 470, 860, 634)
WATER: Box = (470, 860, 930, 980)

_WALL = Material((128, 146, 164), 13.0)
_BRICK = Material((70, 88, 140), 14.5)
_STEEL = Material((74, 70, 66), 9.5, 0.12, 90)
_ASPHALT = Material((98, 96, 98), 11.0, 0.05)
_PAINT = Material((200, 206, 210), 10.0)
_LAMP = Material((190, 240, 255), 33.0)


def draw_yard(canvas: SceneCanvas) -> None:
    rng = np.random.default_rng(7)
    _draw_sky(canvas, rng)
    _draw_ground(canvas)
    _draw_trees(canvas, rng)
    _draw_warehouse(canvas, rng)
    _draw_underpass(canvas)
    _draw_car(canvas)
    canvas.draw_polyline([(560, 668), (560, 330), (590, 312), (622, 312)], 7, _STEEL)
    canvas.draw_ellipse((628, 320), (20, 8), _LAMP)
    canvas.draw_polygon(
        [(318, 690), (372, 690), (368, 762), (322, 762)], Material((44, 62, 110), 30.0)
    )  # fire barrel
    for hoop_y in (708, 742):
        canvas.draw_polyline([(320, hoop_y), (370, hoop_y)], 4, Material((30, 36, 58), 24.0))


def get_illumination(x: float) -> float:
    return float(np.interp(x, (SHADOW_X - 40, SHADOW_X + 70), (1.0, 0.07)))


def _draw_sky(canvas: SceneCanvas, rng: np.random.Generator) -> None:
    for top in range(int(EXTENT[1]), GROUND_Y, 6):
        horizon_weight = min(max(top / 420, 0.0), 1.0)
        sky_material = Material(
            (196 - 40 * horizon_weight, 136 + 54 * horizon_weight, 92 + 146 * horizon_weight),
            -2 + 7 * horizon_weight,
            0.1 - 0.08 * horizon_weight,
            60,
        )
        canvas.draw_box((EXTENT[0], top, EXTENT[2], top + 8), sky_material)
    for left in range(int(EXTENT[0]), int(EXTENT[2]), 74):
        roof_y, haze = rng.uniform(190, 350), rng.uniform(0, 22)
        canvas.draw_box(
            (left, roof_y, left + 68, GROUND_Y), Material((140 + haze, 118 + haze, 116 + haze), 7 + haze / 12)
        )
        for x, y in rng.uniform((left + 6, roof_y + 10), (left + 56, 440), (7, 2)):
            canvas.draw_box((x, y, x + 6, y + 8), Material((160, 214, 240), 12.0))


def _draw_ground(canvas: SceneCanvas) -> None:
    canvas.draw_box((EXTENT[0], GROUND_Y, EXTENT[2], EXTENT[3]), _ASPHALT)
    canvas.draw_box((EXTENT[0], GROUND_Y, EXTENT[2], 700), Material((128, 132, 138), 12.0))
    canvas.draw_polyline([(EXTENT[0], 702), (EXTENT[2], 702)], 5, Material((170, 174, 178), 12.8))
    for x in range(-400, 1700, 60):
        canvas.draw_polyline([(x, GROUND_Y), (x + (x - 640) * 0.16, 699)], 1.5, Material((92, 96, 100), 11.2))
    for x in range(-380, 1700, 190):
        canvas.draw_polygon([(x, 826), (x + 100, 826), (x + 102, 836), (x - 2, 836)], _PAINT)


def _draw_trees(canvas: SceneCanvas, rng: np.random.Generator) -> None:
    canvas.draw_box((EXTENT[0], 560, 420, GROUND_Y), Material((52, 84, 60), 9.0))
    for x, crown_y in ((-170, 400), (70, 380), (250, 430)):
        canvas.draw_polyline([(x, 650), (x + 6, crown_y)], 18, Material((40, 52, 70), 12.5))
        for dx, dy, shade in rng.normal((0, 0, 1), (44, 52, 0.2), (170, 3)):
            leaves = Material((48 * shade, 98 * shade, 62 * shade), 6 + 3 * shade)
            canvas.draw_ellipse((x + dx, crown_y + dy), (15, 11), leaves)


def _draw_warehouse(canvas: SceneCanvas, rng: np.random.Generator) -> None:
    canvas.draw_box((400, 250, SHADOW_X, 450), _BRICK)
    for row, top in enumerate(range(252, 444, 11)):
        for left in range(402 + 13 * (row % 2), SHADOW_X - 24, 26):
            canvas.draw_box((left, top, left + 22, top + 8), _BRICK.scale_brightness(rng.uniform(0.85, 1.25)))
    canvas.draw_box((400, 450, SHADOW_X, GROUND_Y), _WALL)
    canvas.draw_polygon([(384, 252), (420, 206), (SHADOW_X - 10, 206), (SHADOW_X + 14, 252)], _STEEL)
    for index, left in enumerate(range(430, 900, 104)):
        pane = Material((130, 206, 244), 18.0) if index in (0, 3) else Material((112, 88, 70), 15.5, 0.3, 80)
        canvas.draw_box((left - 4, 340, left + 72, 424), _PAINT)
        for x in (left, left + 36):
            canvas.draw_box((x, 344, x + 32, 420), pane)
    canvas.draw_box((432, 500, 524, GROUND_Y), Material((110, 84, 40), 16.5))
    canvas.draw_polyline([(510, 572), (510, 590)], 4, _PAINT)
    # A heating pipe behind the plaster, which only the thermal camera sees.
    canvas.draw_polyline([(910, 636), (910, 462), (590, 462)], 7, Material(_WALL.bgr, 21.0))


def _draw_underpass(canvas: SceneCanvas) -> None:
    canvas.draw_box((SHADOW_X, 300, EXTENT[2], GROUND_Y), Material((52, 52, 56), 12.0))
    for y in range(322, GROUND_Y, 40):
        canvas.draw_polyline([(SHADOW_X, y), (EXTENT[2], y)], 2, Material((36, 36, 40), 11.0))
    left, top, right, bottom = TUNNEL
    tunnel_material = Material((7, 7, 8), 14.0)
    canvas.draw_ellipse(((left + right) / 2, top + 60), ((right - left) / 2, 80), tunnel_material)
    canvas.draw_box((left, top + 60, right, bottom), tunnel_material)
    for x in range(SHADOW_X - 40, SHADOW_X + 71, 3):
        shadow = [(x, GROUND_Y), (EXTENT[2], GROUND_Y), (EXTENT[2], 800), (x + 30, 800)]
        canvas.draw_polygon(shadow, Material(_ASPHALT.bgr, 10.4).scale_brightness(get_illumination(x)))
    canvas.draw_polyline([(SHADOW_X, 272), (EXTENT[2], 272)], 5, _STEEL)
    for x in range(SHADOW_X + 10, int(EXTENT[2]), 28):
        canvas.draw_polyline([(x, 272), (x, 300)], 3, _STEEL)


def _draw_car(canvas: SceneCanvas) -> None:
    body_bgr = (48, 44, 168)
    canvas.draw_ellipse((190, 968), (200, 16), _ASPHALT.scale_brightness(0.45))
    body = [(6, 944), (10, 886), (62, 874), (104, 822), (240, 822), (290, 874), (368, 890), (376, 944)]
    canvas.draw_polygon(body, Material(body_bgr, 13.0, 0.16, 10))
    canvas.draw_polygon(
        [(290, 876), (366, 892), (372, 930), (280, 930)], Material(body_bgr, 25.0, 0.16, 10)
    )  # engine
    glass = Material((120, 98, 78), 9.0, 0.45, 165)
    canvas.draw_polygon([(82, 874), (112, 832), (168, 832), (168, 874)], glass)
    canvas.draw_polygon([(178, 874), (178, 832), (234, 832), (274, 874)], glass)
    canvas.draw_ellipse((364, 902), (9, 7), _LAMP)
    for x in (84, 296):
        canvas.draw_ellipse((x, 942), (33, 33), Material((24, 24, 26), 22.0))
        canvas.draw_ellipse((x, 942), (16, 16), Material((168, 168, 170), 27.0))
