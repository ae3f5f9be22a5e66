"""Reads a CSV file of point correspondences: one row each, with columns such as `thermal_x`."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rtfuse.errors import InputError
from rtfuse.frame import Role
from rtfuse.schema import read_text

MAX_POINTS = 100

_ROLE_WORDS: dict[str, Role] = {
    **dict.fromkeys(("thermal", "ir", "lwir", "infrared"), "thermal"),
    **dict.fromkeys(("visible", "vis", "rgb"), "visible"),
    **dict.fromkeys(("polar", "s0"), "polar"),
}
_ROLE_PATTERN = "|".join(_ROLE_WORDS)
_HEADING_PATTERN = re.compile(rf"(?:({_ROLE_PATTERN})([xy])|([xy])({_ROLE_PATTERN}))(?:px|pixels?)?")
_NUMBER_PATTERN = re.compile(
    r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(?:px)?", re.ASCII | re.IGNORECASE
)

_Columns = Mapping[tuple[Role, str], int]


@dataclass(frozen=True, slots=True)
class PointCorrespondence:
    line_number: int
    positions: Mapping[Role, tuple[float, float]]
    """Omits the cameras whose cells are empty."""


def read_points(path: Path, roles: Sequence[Role]) -> list[PointCorrespondence]:
    """Read the points of `roles`, ignoring rows above the header, empty rows, comments and other columns."""
    text = read_text(path)
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            header = next((row for row in rows if len(_parse_header(row, path)) >= 2), None)
            if header is not None:
                return _read_rows([(rows.line_num, row) for row in rows], header, roles, path)
        except csv.Error as error:
            raise InputError(f"{path}, line {rows.line_num}: {error}; save it as a plain CSV file") from error
    raise InputError(f"{path} has no header row; start it with {_format_expected_header(roles)}")


def _format_expected_header(roles: Sequence[Role]) -> str:
    return ",".join(f"{role}_{axis}" for role in roles for axis in "xy")


def _parse_header(row: Sequence[str], path: Path) -> _Columns:
    columns: dict[tuple[Role, str], int] = {}
    for index, cell in enumerate(row):
        if match := _HEADING_PATTERN.fullmatch(re.sub(r"[\W_]", "", cell.casefold())):
            key = _ROLE_WORDS[match[1] or match[4]], match[2] or match[3]
            if columns.setdefault(key, index) != index:
                raise InputError(f"{path} has two columns for {key[0]}_{key[1]}; remove one")
    return columns


def _read_rows(
    rows: Sequence[tuple[int, list[str]]], header: list[str], roles: Sequence[Role], path: Path
) -> list[PointCorrespondence]:
    columns, points = _parse_header(header, path), []
    if missing := [f"{role}_{axis}" for role in roles for axis in "xy" if (role, axis) not in columns]:
        raise InputError(f"{path} has no column {missing[0]}; it needs {_format_expected_header(roles)}")
    for line_number, row in rows:
        nonempty_cells = [cell for cell in row if cell.strip()]
        if (
            not nonempty_cells
            or nonempty_cells[0].lstrip().startswith("#")
            or _parse_header(row, path) == columns
        ):
            continue
        location = f"{path}, line {line_number}"
        if any(cell.strip() for cell in row[len(header) :]):
            raise InputError(
                f"{location} has more cells than the header; write decimals with a point, as in 12.5"
            )
        cells = {key: row[index].strip() if index < len(row) else "" for key, index in columns.items()}
        positions = {
            role: (
                _parse_coordinate(cells[role, "x"], f"{location}: {role}_x"),
                _parse_coordinate(cells[role, "y"], f"{location}: {role}_y"),
            )
            for role in roles
            if cells[role, "x"] or cells[role, "y"]
        }
        if len(positions) == 1:
            raise InputError(
                f"{location} has a point for the {next(iter(positions))} camera only; "
                "add the other, or remove it"
            )
        points += [PointCorrespondence(line_number, positions)] if positions else []
        if len(points) > MAX_POINTS:
            raise InputError(f"{path} has over {MAX_POINTS} points; keep a few dozen, spread over the image")
    return points


def _parse_coordinate(cell: str, location: str) -> float:
    if not (match := _NUMBER_PATTERN.fullmatch(" ".join(cell.replace("−", "-").split()))):
        raise InputError(f"{location} is {cell[:40]!r}; give a number of pixels")
    # Only 1,000 to 16,999 can be a coordinate with a thousands separator, given `MAX_SIDE`.
    if re.fullmatch(r"([1-9]|1[0-6]),\d{3}", match[1]):
        raise InputError(f"{location} is {cell!r}, which is ambiguous; leave out the comma, or use a point")
    return float(match[1].replace(",", "."))
