"""Writing the training curve as CSV and SVG.

The SVG is written directly: Matplotlib would add 100 MB to the `train` extra and half a second per
validation.
"""

from __future__ import annotations

import csv
import html
from collections.abc import Mapping, Sequence
from pathlib import Path

from rtfuse.formats.files import write_atomically

_PANEL_COLUMNS, _PANEL_WIDTH, _PANEL_HEIGHT = 3, 300, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 285, 30, 140  # the plot area within a panel


def write_curve(directory: Path, points: Sequence[Mapping[str, float]]) -> None:
    """Write `curve.csv` and `curve.svg`. Each point has its `step`, and any losses and scores."""
    names = list(dict.fromkeys(name for point in points for name in point if name != "step"))
    with (
        write_atomically(directory / "curve.csv") as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.DictWriter(file, ["step", *names], lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: f"{value:.7g}" for name, value in point.items()} for point in points)
    panels = "\n".join(_render_panel(index, name, points) for index, name in enumerate(names))
    size = (
        f'width="{_PANEL_COLUMNS * _PANEL_WIDTH}" height="{-(-len(names) // _PANEL_COLUMNS) * _PANEL_HEIGHT}"'
    )
    with write_atomically(directory / "curve.svg") as temporary_path:
        temporary_path.write_text(
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">\n'
            f'<rect {size} fill="white"/>\n{panels}\n</svg>\n',
            encoding="utf-8",
        )


def _render_panel(index: int, name: str, points: Sequence[Mapping[str, float]]) -> str:
    """Return the SVG group that plots the series `name` in panel number `index`."""
    values = {point["step"]: point[name] for point in points if name in point}
    low, high, last_step = min(values.values()), max(values.values()), points[-1]["step"]
    polyline = " ".join(
        f"{_LEFT + (_RIGHT - _LEFT) * step / (last_step or 1):.1f},"
        f"{_BOTTOM + (_TOP - _BOTTOM) * (value - low) / (high - low or 1):.1f}"
        for step, value in values.items()
    )
    row, column = divmod(index, _PANEL_COLUMNS)
    return (
        f'<g transform="translate({column * _PANEL_WIDTH} {row * _PANEL_HEIGHT})" text-anchor="end">'
        f'<text x="{_LEFT}" y="{_TOP - 10}" text-anchor="start" font-weight="bold">{html.escape(name)}</text>'
        f'<text x="{_LEFT - 6}" y="{_TOP + 4}">{high:.4g}</text>'
        f'<text x="{_LEFT - 6}" y="{_BOTTOM + 4}">{low:.4g}</text>'
        f'<text x="{_RIGHT}" y="{_BOTTOM + 16}">step {last_step:.0f}</text>'
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#999"/>'
        f'<polyline points="{polyline}" fill="none" stroke="#06c" stroke-width="2"/></g>'
    )
