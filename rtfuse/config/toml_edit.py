"""Edits of TOML text that leave every other character, and every comment, where it is.

tomlkit's own editing drops the comment of a removed key, appends after the next section's comment, and
writes invalid TOML for some mixtures of dotted keys and inline tables.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import tomlkit

from rtfuse.config.toml_layout import TOKEN_PATTERN, KeyPath, Pair, Table, scan_tables

_LINE_BREAK = re.compile(r"\r\n?|\n")


def patch_toml(text: str, patch: Mapping[str, Any], parent: KeyPath = ()) -> str:
    """Apply the JSON Merge Patch (RFC 7396) `patch` to the table `parent` of the valid TOML `text`."""
    for key, value in patch.items():
        path = (*parent, key)
        if value is None:
            text = _remove_key(text, path)
        elif isinstance(value, Mapping) and value:
            text = patch_toml(text, value, path)
        else:
            text = _set_value(text, path, "{}" if value == {} else tomlkit.item(value).as_string())
    return text


def _has_prefix(path: KeyPath, prefix: KeyPath) -> bool:
    return path[: len(prefix)] == prefix


def _format_key(path: KeyPath) -> str:
    return ".".join(tomlkit.key(name).as_string() for name in path)


def _set_value(text: str, path: KeyPath, value: str) -> str:
    """Set `path` to the TOML source `value`. The value `{}` leaves an existing table unchanged."""
    tables = scan_tables(text)
    pairs = [pair for table in tables for pair in table.pairs]
    if value == "{}" and any(_has_prefix(item.path, path) for items in (tables, pairs) for item in items):
        return text
    for pair in pairs:
        if pair.path == path:
            return text[: pair.value_start] + value + text[pair.end :]

    table = max((table for table in tables if _has_prefix(path, table.path)), key=lambda item: len(item.path))
    relative_path = path[len(table.path) :]
    line = f"{_format_key(relative_path)} = {value}"
    if table.is_inline:
        index, insertion = (table.pairs[-1].end, f", {line}") if table.pairs else (table.end, f" {line} ")
        return text[:index] + insertion + text[index:]
    # A table that dotted keys define can be extended only by dotted keys.
    siblings = [pair for pair in table.pairs if _has_prefix(pair.path, path[: len(table.path) + 1])]
    if siblings or (table.path and len(relative_path) == 1):
        previous: Pair | Table = (siblings or table.pairs)[-1] if table.pairs else table
        indentation = text[_find_line_start(text, previous.start) : previous.start]
        return _insert_lines(text, previous.end, [indentation + line])
    lines = ["", f"[{_format_key(path[:-1])}]", f"{_format_key(path[-1:])} = {value}"]
    return _insert_lines(text, len(text.rstrip("\r\n")), lines)


def _find_line_start(text: str, index: int) -> int:
    return max(text.rfind(character, 0, index) for character in "\r\n\ufeff") + 1


def _get_line_break(text: str) -> str:
    return line_break[0] if (line_break := _LINE_BREAK.search(text)) else "\n"


def _insert_lines(text: str, index: int, lines: list[str]) -> str:
    """Insert `lines` after the line that contains `index`."""
    line_end = line_break.start() if (line_break := _LINE_BREAK.search(text, index)) else len(text)
    return _get_line_break(text).join([text[:line_end], *lines]) + text[line_end:]


def _remove_key(text: str, path: KeyPath) -> str:
    """Remove every pair and header at or below `path`."""
    for table in scan_tables(text):
        if not table.is_inline and _has_prefix(table.path, path) and not table.pairs:
            return _remove_key(_delete_span(text, table.start, table.end), path)
        for pair in table.pairs:
            if _has_prefix(pair.path, path):
                return _remove_key(_delete_pair(text, table, pair), path)
    return text


def _delete_pair(text: str, table: Table, pair: Pair) -> str:
    if pair.comma_index is not None:
        return _delete_span(text, pair.start, pair.comma_index + 1)
    text = _delete_span(text, pair.start, pair.end)
    if len(table.pairs) > 1 and (comma_index := table.pairs[-2].comma_index) is not None:
        return _delete_span(text, comma_index, comma_index + 1)
    return text


def _delete_span(text: str, start: int, end: int) -> str:
    """Delete `text[start:end]` except its comments, and its line if nothing else is on it."""
    comments = [token[0] for token in TOKEN_PATTERN.finditer(text, start, end) if token["comment"]]
    head = text[:start] + "".join(comment + _get_line_break(text) for comment in comments)
    tail, line_start = text[end:].lstrip(" \t"), _find_line_start(head, len(head))
    line_break = _LINE_BREAK.match(tail)
    if not head[line_start:].strip() and (line_break or not tail):
        return head[:line_start] + tail[line_break.end() if line_break else 0 :]
    return head + tail
