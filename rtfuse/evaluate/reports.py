"""Formatting a comparison as a text table, CSV, JSON or an HTML contact sheet."""

from __future__ import annotations

import base64
import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from html import escape

import cv2

from rtfuse.evaluate.comparison import LOWER_IS_BETTER, Comparison, SceneResult
from rtfuse.frame import Image8

_MAX_SHEET_SCENES = 30
_SHEET_WIDTH_PX = 1280
_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 1.5em; background: #1b1b1d; color: #ddd }
th, td { padding: .15em .8em; text-align: right; font-variant-numeric: tabular-nums }
h2 { font-size: 1em; margin: 1.6em 0 .4em }
section { display: grid; gap: 8px; grid-template-columns: repeat(auto-fill, minmax(340px, 1fr)) }
figure { margin: 0 } figcaption small { display: block; color: #999 }
img { width: 100%; cursor: zoom-in }
img:focus { position: fixed; inset: 0; height: 100%; object-fit: contain; background: #000; cursor: auto }
"""


def _build_cells(comparison: Comparison) -> list[list[str]]:
    """Return table cells with one row per metric and one column per entry. A star marks the best value."""
    means = comparison.compute_means()
    rows = [["", *(f"{entry} " for entry in means)]]
    for metric in comparison.metrics:
        values = {entry: round(scores[metric], 4) for entry, scores in means.items() if metric in scores}
        best = min(values.values(), key=abs) if metric in LOWER_IS_BETTER else max(values.values())
        has_best = len(set(values.values())) > 1
        cells = {entry: f"{x:.4f}{'*' if has_best and x == best else ' '}" for entry, x in values.items()}
        rows.append([metric, *(cells.get(entry, "") for entry in means)])
    return [
        *rows,
        ["scenes", *(f"{len(entry_scores.scenes)} " for entry_scores in comparison.entries.values())],
    ]


def format_table(comparison: Comparison) -> str:
    rows = _build_cells(comparison)
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in rows
    )


def _escape_formula(name: str) -> str:
    """Prefix `name` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def format_csv(comparison: Comparison) -> str:
    """Return, for each entry, a row of means with an empty `scene`, then one row per scene."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, ["candidate", "scene", *comparison.metrics])
    writer.writeheader()
    for entry, means in comparison.compute_means().items():
        for scene, scores in {"": means, **comparison.entries[entry].scenes}.items():
            formatted_scores = {metric: f"{value:.6f}" for metric, value in scores.items()}
            writer.writerow(
                {"candidate": _escape_formula(entry), "scene": _escape_formula(scene), **formatted_scores}
            )
    return buffer.getvalue()


def format_json(comparison: Comparison) -> str:
    means = comparison.compute_means()
    entries = {
        name: {"mean": means[name], "scenes": entry_scores.scenes}
        for name, entry_scores in comparison.entries.items()
    }
    return json.dumps(entries, indent=2) + "\n"


class ContactSheet:
    """A self-contained HTML report: the score table, then evenly spaced scenes of the input sequence."""

    def __init__(self, scene_count: int | None) -> None:
        self._stride = math.ceil(scene_count / _MAX_SHEET_SCENES) if scene_count else _MAX_SHEET_SCENES
        self._scenes: dict[str, list[tuple[str, list[str], str]]] = {}

    def collect_samples(self, scene_results: Iterable[SceneResult]) -> Iterator[SceneResult]:
        """Yield `scene_results` unchanged, retaining the images of up to `_MAX_SHEET_SCENES` scenes."""
        for index, scene_result in enumerate(scene_results):
            if index % self._stride == 0 and len(self._scenes) < _MAX_SHEET_SCENES:
                sources = {"visible or S0": scene_result.inputs.base, **scene_result.secondary_sources}
                self._scenes[scene_result.scene] = [
                    *((name, [], _encode_data_url(image)) for name, image in sources.items()),
                    *(
                        (name, list(scene_result.list_entries(name)), _encode_data_url(image))
                        for name, image in scene_result.results.items()
                    ),
                ]
            yield scene_result

    def format_html(self, comparison: Comparison) -> str:
        header, *rows = _build_cells(comparison)
        parts = [
            '<!doctype html><html lang="en"><meta charset="utf-8"><title>rtfuse evaluate</title>',
            f"<style>{_STYLE}</style><table>",
            *(_format_html_row(row, "th" if row is header else "td") for row in (header, *rows)),
            "</table><p>A star marks the best mean. Click an image to enlarge it; Tab goes to the next.",
        ]
        for scene, figures in self._scenes.items():
            parts.append(f"<h2>{escape(scene)}</h2><section>")
            for name, entries, url in figures:
                caption_scores = "".join(
                    _format_caption_scores(comparison.entries[entry].scenes[scene]) for entry in entries
                )
                image = f'<img tabindex="0" alt="{escape(name)}" src="{url}">'
                parts.append(
                    f"<figure>{image}<figcaption>{escape(name)}{caption_scores}</figcaption></figure>"
                )
            parts.append("</section>")
        return "\n".join(parts) + "\n"


def _format_html_row(cells: Iterable[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}" for cell in cells)


def _format_caption_scores(scores: Mapping[str, float]) -> str:
    return f"<small>{', '.join(f'{metric}&nbsp;{value:.3f}' for metric, value in scores.items())}</small>"


def _encode_data_url(image: Image8) -> str:
    scale = min(1.0, _SHEET_WIDTH_PX / image.shape[1])
    thumbnail = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    _, jpeg = cv2.imencode(".jpg", thumbnail, [cv2.IMWRITE_JPEG_QUALITY, 90])
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.data).decode()}"
