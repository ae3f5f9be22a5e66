"""Passwords, which come from the environment or a file and never appear in a rig file."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

from pydantic import model_validator

from rtfuse.errors import InputError
from rtfuse.schema import FilePath, Section, read_text

PASSWORD_PLACEHOLDER = "{password}"

_INLINE_PASSWORD = re.compile(
    r"(?i)(://[^/:@]*:(?=.*@)|\b(pass(word|phrase)?|pwd?|token)=)(?!\"?\{password\})"
)


class PasswordSource(Section):
    """The environment variable or file that holds a password."""

    password_env: str | None = None
    password_file: FilePath | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_single_source(cls, data: Any) -> Any:
        if isinstance(data, dict) and "password" in data:
            raise ValueError("a password does not belong in the rig file; give password_env or password_file")
        if isinstance(data, dict) and data.get("password_env") and data.get("password_file"):
            raise ValueError("both password_env and password_file are given; keep one")
        return data


def check_password_placeholder(key: str, text: str, source: PasswordSource) -> None:
    """Check that `text` has no inline password, and has the placeholder exactly if `source` is set."""
    if _INLINE_PASSWORD.search(text):
        raise ValueError(
            f"{key} holds a password; write {PASSWORD_PLACEHOLDER} there "
            "and give password_env or password_file"
        )
    if (PASSWORD_PLACEHOLDER in text) != bool(source.password_env or source.password_file):
        raise ValueError(
            f"{PASSWORD_PLACEHOLDER} in {key} goes with password_env or password_file; give both or neither"
        )


def read_password(source: PasswordSource) -> str | None:
    """Return the password, or None if `source` names none. An empty source raises `InputError`."""
    if source.password_file:
        lines = read_text(source.password_file).strip().splitlines()
        if len(lines) != 1:
            raise InputError(f"{source.password_file} has {len(lines)} lines; put the password alone in it")
        return lines[0]
    if source.password_env:
        if not os.environ.get(source.password_env):
            # Text that does not look like a variable's name may be the password itself.
            is_name = re.fullmatch(r"[A-Z_][A-Z0-9_]*", source.password_env)
            name = source.password_env if is_name else "that password_env names"
            raise InputError(f"the environment variable {name} is empty or not set; put the password in it")
        return os.environ[source.password_env]
    return None


def insert_url_password(url: str, source: PasswordSource) -> str:
    return url.replace(PASSWORD_PLACEHOLDER, quote(read_password(source) or "", safe=""))


def split_url(url: str) -> SplitResult | None:
    """Return the parts of `url`, or None if its host or port is invalid. urllib's errors would quote it."""
    try:
        parts = urlsplit(url)
        _ = parts.port  # raises ValueError if it is not a port number
    except ValueError:
        return None
    return parts if re.fullmatch(r"[\w.:%-]+", parts.hostname or "") else None


def get_url_origin(url: str) -> str:
    """Return the scheme, host and port, which are safe to log. Paths and queries may hold stream keys."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
