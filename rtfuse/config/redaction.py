"""Removal of a rig file's private values from text that a library or a third-party driver produced."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from rtfuse.config.secrets import PASSWORD_PLACEHOLDER
from rtfuse.schema import MASK

_MIN_COMPONENT_LENGTH = 4
_MIN_SUBSTRING_LENGTH = 8  # a shorter value is masked only as a whole word

_URL_ORIGIN = re.compile(r"^\w+://[\w.-]+(:\d+)?(?=/|$)")
_COMPONENT_DELIMITER = re.compile(r"""[\s/?&=:@;,!#"'\\]+""")
_PIPELINE_WORD = re.compile(r'(?:"(?:\\.|[^"\\])*"|\S)+')
_ELEMENT_OR_CAPS = re.compile(r"""[a-z0-9_!.-]+|["']?(video|image|audio|application)/[^!]*""")
_PUBLIC_PIPELINE_WORD = re.compile(r"(?i)!|[\w:-]+=(\d{1,3}|true|false)|device=/dev/[\w/.:-]*")


class Redactor:
    """Masks each of `private_values`, its escaped forms and its components, such as a URL's path segments."""

    def __init__(self, private_values: Iterable[str]) -> None:
        forms = {form for value in private_values for form in _iter_forms(value) if form.strip()}
        patterns = [
            re.escape(form)
            if len(form) >= _MIN_SUBSTRING_LENGTH
            else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
            for form in sorted(forms, key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(patterns) or "(?!)")

    def redact_text(self, text: str) -> str:
        return self._pattern.sub(MASK, text)

    def redact_value(self, value: Any) -> Any:
        """Redact every string in the JSON-like `value`, except mapping keys."""
        if isinstance(value, Mapping):
            return {key: self.redact_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact_value(item) for item in value]
        return self.redact_text(value) if isinstance(value, str) else value


def _iter_forms(value: str) -> Iterator[str]:
    for form in (value, unquote(value), repr(value)[1:-1], json.dumps(value)[1:-1]):
        yield form
        components = _COMPONENT_DELIMITER.split(_URL_ORIGIN.sub("", form))
        yield from (component for component in components if len(component) >= _MIN_COMPONENT_LENGTH)


def match_masked_texts(first: str, second: str) -> bool:
    """Return whether two texts are equal, if each `MASK` in either may stand for any text."""
    return any(
        re.fullmatch(".*".join(map(re.escape, masked.split(MASK))), text)
        for masked, text in ((first, second), (second, first))
    )


def iter_strings(value: object) -> Iterator[str]:
    """Yield every string in the JSON-like `value`, except mapping keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iter_strings(item)


def iter_private_pipeline_values(pipeline: str) -> Iterator[str]:
    """Yield the parts of a GStreamer description that may be secret.

    Public are element and property names, caps, booleans, numbers below 1000 and `device=/dev/...`.
    """
    is_element_position = True
    for word in _PIPELINE_WORD.findall(re.sub(r"\s*=\s*", "=", pipeline)):
        is_element = is_element_position and _ELEMENT_OR_CAPS.fullmatch(word)
        if not is_element and not _PUBLIC_PIPELINE_WORD.fullmatch(word.replace(PASSWORD_PLACEHOLDER, "")):
            yield from re.sub(r"^[\w:-]+=", "", word).strip("\"'").split(PASSWORD_PLACEHOLDER)
        is_element_position = word == "!"
