"""The positions of the tables and key/value pairs in valid TOML text."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeAlias

import tomlkit

KeyPath: TypeAlias = tuple[str, ...]

TOKEN_PATTERN = re.compile(
    r'''"""(?:\\[\s\S]|[^\\])*?"{3,5}|"(?:\\.|[^"\\])*"'''
    r"""|'''[\s\S]*?'{3,5}|'[^']*'"""
    r"""|(?P<comment>#[^\r\n]*)|(?P<newline>[\r\n])|[\[\]{}=,]|[^\s\ufeff\[\]{}=,#"']+"""
)
"""Matches a string, comment, line break, delimiter or bare word. Spaces and a byte order mark are skipped."""


@dataclass(slots=True)
class Pair:
    """A `key = value` pair at `text[start:end]`. `path` is absolute."""

    path: KeyPath
    start: int
    value_start: int
    end: int
    comma_index: int | None = None
    """The index of the comma that follows the pair in an inline table."""


@dataclass(slots=True)
class Table:
    """The root table, a `[header]` table or an inline table. `text[start:end]` is its header or its `{`."""

    path: KeyPath
    start: int
    end: int
    is_inline: bool = False
    pairs: list[Pair] = field(default_factory=list)


def scan_tables(text: str) -> list[Table]:
    """Return the tables of `text` in order, starting with the root. `text` must be valid TOML."""
    return _Scanner(text).scan_document()


@lru_cache(maxsize=256)
def _parse_key(source: str) -> KeyPath:
    """Return the parts of a bare, quoted or dotted key."""
    path, node = [], tomlkit.parse(f"{source} = 0").unwrap()
    while isinstance(node, dict):
        [(name, node)] = node.items()
        path.append(name)
    return tuple(path)


class _Scanner:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = deque(token for token in TOKEN_PATTERN.finditer(text) if token.lastgroup != "comment")
        self._tables = [Table((), 0, 0)]

    def scan_document(self) -> list[Table]:
        table = self._tables[0]
        while self._tokens:
            if self._tokens[0].lastgroup == "newline":
                self._tokens.popleft()
            elif self._tokens[0][0] == "[":
                start, end = self._tokens[0].start(), self._skip_value()
                table = Table(_parse_key(self._text[start:end].strip("[]")), start, end)
                self._tables.append(table)
            else:
                self._scan_pair(table)
        return self._tables

    def _scan_pair(self, table: Table) -> None:
        start = self._tokens[0].start()
        while (token := self._tokens.popleft())[0] != "=":
            pass
        path = table.path + _parse_key(self._text[start : token.start()])
        value_start = self._tokens[0].start()
        end = self._scan_inline_table(path) if self._tokens[0][0] == "{" else self._skip_value()
        table.pairs.append(Pair(path, start, value_start, end))

    def _scan_inline_table(self, path: KeyPath) -> int:
        """Consume an inline table, and return its end index."""
        table = Table(path, *self._tokens.popleft().span(), is_inline=True)
        self._tables.append(table)
        while self._tokens[0][0] != "}":
            if self._tokens[0][0] == ",":
                table.pairs[-1].comma_index = self._tokens.popleft().start()
            elif self._tokens[0].lastgroup == "newline":
                self._tokens.popleft()
            else:
                self._scan_pair(table)
        return self._tokens.popleft().end()

    def _skip_value(self) -> int:
        """Consume a scalar, an array or a table header, and return its end index."""
        depth = 0
        while True:
            token = self._tokens.popleft()
            depth += (token[0] == "[") - (token[0] == "]")
            # A date and its time may be two tokens.
            if depth == 0 and (not self._tokens or self._tokens[0][0] in "\r\n,}"):
                return token.end()
