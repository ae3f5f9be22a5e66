"""Atomic file output, and checks of output paths."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rtfuse.errors import InputError, RtfuseError


def check_overwrite(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists; choose another name or pass --overwrite")


def check_writable(path: Path) -> None:
    """Create the parent directory of `path` and test write access, to fail before the work is done."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path next to `path`, and rename it to `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.stem}.{os.getpid()}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from error
    try:
        yield temporary_path
        if path.exists():  # without fsync, a power failure could lose both versions
            with temporary_path.open("rb") as file:
                os.fsync(file)
        temporary_path.replace(path)
    except OSError as error:
        raise RtfuseError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)
