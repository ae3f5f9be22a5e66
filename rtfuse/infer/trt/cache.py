"""The on-disk engine cache. Each file starts with a SHA-256 digest, so a corrupt one is never loaded."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from rtfuse.formats.files import write_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "rtfuse" / "engines"


def get_entry_path(suffix: str, *key: object) -> Path:
    """Return the cache path for `key`, whose items must be JSON-serializable."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return get_cache_directory() / f"{digest[:32]}{suffix}"


def store_entry(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(_compute_digest(path, content) + content)


def load_entry(path: Path) -> bytes | None:
    """Return the entry's content, or None if the file is missing, corrupt or stored under another key."""
    try:
        stored_bytes = path.read_bytes()
    except OSError:
        return None
    content = stored_bytes[_DIGEST_BYTES:]
    return content if stored_bytes[:_DIGEST_BYTES] == _compute_digest(path, content) else None


def _compute_digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
