"""What `config` and `formats` share: strict models, common value types and one-line validation errors."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar, get_args

import tomlkit
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails
from tomlkit.exceptions import TOMLKitError

from rtfuse.errors import InputError
from rtfuse.frame import Layout

MAX_TEXT_BYTES = 4 << 20
MASK = "***"
"""Replaces a private value in messages and reports."""
ANGLES = (0, 45, 90, 135)
"""Analyser angles in degrees, in the channel order of an (h, w, 4) angle image."""

Modality: TypeAlias = Literal["thermal", "dolp"]
"""An input that a model fuses into the base image."""

_SECRET_KEY_PATTERN = "pass(?:word|phrase|wd)?|pwd|token|key|secret"

_Model = TypeVar("_Model", bound=BaseModel)


class Section(BaseModel):
    """A frozen model that rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, populate_by_name=True, hide_input_in_errors=True
    )
    public_keys: ClassVar[frozenset[str] | None] = None
    """The top-level keys whose text may be quoted in errors and stored. None stands for all."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and cls.model_config.get("extra") == "forbid":
            known_keys = [info.alias or name for name, info in cls.model_fields.items()]
            for key in data:
                if key not in known_keys and key not in cls.model_fields:
                    suggestions = difflib.get_close_matches(str(key).lower(), known_keys, n=1)
                    hint = (
                        f"did you mean {suggestions[0]!r}?" if suggestions else f"use {', '.join(known_keys)}"
                    )
                    raise ValueError(f"unknown key {key!r}; {hint}")
        return data


class VersionedSection(Section):
    """The root model of a stored file. A subclass's default `version` is the newest that rtfuse reads."""

    version: int = Field(1, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: Any) -> Any:
        """Reject a newer format version first, since the other checks would only report its unknown keys."""
        newest = cls.model_fields["version"].default
        match data:
            case {"version": int(version)} if version > newest:
                raise ValueError(f"it has version {version}, and this rtfuse reads {newest}; upgrade rtfuse")
        return data


def _resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    directory: Path = (info.context or {}).get("directory", Path())
    if re.search(r"[\x00-\x1f]", str(path)):
        raise ValueError("a \\ between double quotes is an escape; write the path with /")
    return directory / os.path.expanduser(str(path).replace("\\", "/"))  # noqa: PTH111 (~nobody stays a name)


FilePath = Annotated[Path, AfterValidator(_resolve_relative_path)]
"""A path relative to the directory of the file that names it. Backslashes are converted to /."""

Variant = Literal["natural", "detail"]
"""A generator's architecture and objective: keep the base image, or maximise the fusion metrics."""


def parse_variant_name(model: Path, directory: Path = Path()) -> Variant | None:
    """Return the variant that `model` names, unless `directory` has a model or a checkpoint of that name."""
    variants: tuple[Variant, ...] = get_args(Variant)
    if any((directory / model / name).exists() for name in ("card.json", "checkpoint.safetensors")):
        return None
    return next((variant for variant in variants if variant == str(model)), None)


def _resolve_model_path(path: Path, info: ValidationInfo) -> Path:
    resolved = _resolve_relative_path(path, info)
    return path if parse_variant_name(path, resolved.parent) else resolved


ModelPath = Annotated[Path, AfterValidator(_resolve_model_path)]
"""A `FilePath`, or a `Variant`'s name unless a model directory has that name."""


def _parse_layout(layout: object) -> Layout:
    """Parse a mosaic layout from nested or flat numbers, or from text such as `90,45,135,0`."""
    angles = [float(number) % 180 for number in re.findall(r"(?<![\w.])-?\d+(?:\.\d*)?", str(layout))]
    if tuple(sorted(angles)) != ANGLES:
        raise ValueError("give 0, 45, 90 and 135 in a cell's reading order, such as 90,45,135,0")
    a, b, c, d = map(int, angles)
    return (a, b), (c, d)


CellLayout = Annotated[Layout, BeforeValidator(_parse_layout)]


@dataclass(frozen=True, slots=True)
class RigSnapshot:
    """A rig's settings and calibration files, as a raw recording stores them."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """The rig file without its output sections. A calibration's path is replaced by its key in `files`."""
    files: Mapping[str, bytes] = field(default_factory=dict)

    def with_calibration(self, text: str) -> RigSnapshot:
        """Return a copy with the JSON `text` as `fusion.calibration`, for a run-time registration."""
        name = "fusion.calibration.json"
        fusion = {**self.settings.get("fusion", {}), "calibration": name}
        return RigSnapshot({**self.settings, "fusion": fusion}, {**self.files, name: text.encode()})


def mask_secrets(text: str) -> str:
    """Mask the passwords in `text`, for logs and reports. The placeholder `{password}` is kept."""
    text = re.sub(r"(://[^/\s:@]*:)(?!\{password\}@)\S*@", r"\1***@", text)
    return re.sub(rf'(?i)\b({_SECRET_KEY_PATTERN})=(?!"?\{{password\}})[^&\s]+', r"\1=***", text)


def read_text(path: Path, *, verbatim: bool = False) -> str:
    """Read UTF-8 text. With `verbatim`, a byte order mark and CRLF line breaks are kept."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over {MAX_TEXT_BYTES >> 20} MB; is it the right file?")
        return path.read_bytes().decode() if verbatim else path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_toml(path: Path) -> tomlkit.TOMLDocument:
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: Path) -> tomlkit.TOMLDocument:
    """Parse `text`, the content of `path`, which may have been read verbatim."""
    try:
        return tomlkit.parse(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
    except TOMLKitError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}; text needs straight quotes, and paths need / rather than \\"
        ) from error


def validate_model(model: type[_Model], data: object, origin: Path | str) -> _Model:
    """Validate `data`, or raise a one-line `InputError` that names `origin`, a file or a description."""
    context = {"directory": origin.parent} if isinstance(origin, Path) else None
    try:
        return model.model_validate(data, context=context)
    except ValidationError as error:
        first_error = error.errors()[0]
        key_path = ".".join(_iter_error_keys(first_error["loc"], data))
        if _can_quote_input(model, first_error):
            key_path += f" = {first_error['input']!r}"
        cause = first_error["msg"].removeprefix("Value error, ")
        if first_error["type"] == "missing":
            cause = "missing; add it"
        raise InputError(mask_secrets(": ".join(filter(None, (str(origin), key_path, cause))))) from None


def _can_quote_input(model: type[BaseModel], error: ErrorDetails) -> bool:
    """Return whether the input of `error` is a scalar that cannot be a secret."""
    public_keys = getattr(model, "public_keys", None)
    if public_keys is None or public_keys.intersection(error["loc"][:1]):
        return isinstance(error["input"], str | int | float)
    return isinstance(error["input"], int | float) and error["type"] not in ("string_type", "path_type")


def _iter_error_keys(location: tuple[int | str, ...], data: object) -> Iterator[str]:
    """Yield the keys of a pydantic error location, without the `kind` tags that pydantic inserts."""
    for part in location:
        table = data if isinstance(data, dict) else {}
        if part != "[key]" and (part in table or part != table.get("kind")):
            yield str(part)
            data = table.get(part)
