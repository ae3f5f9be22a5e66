"""Segment file names: the UTC start time, and a serial number that keeps the order if the clock steps."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

VIDEO_SUFFIX, RAW_SUFFIX = ".mp4", ".rtraw"

_NAME_PATTERN = re.compile(r"rtfuse-[0-9]{8}T[0-9]{6}Z-([0-9]{6,12})\.(?:mp4|rtraw)")


@dataclass(frozen=True, slots=True)
class SegmentFile:
    number: int
    path: Path


def format_segment_name(utc_ns: int, number: int, suffix: str) -> str:
    return f"rtfuse-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(utc_ns // 10**9))}-{number:06d}{suffix}"


def format_utc_time(utc_ns: int) -> str:
    return f"{datetime.fromtimestamp(utc_ns / 1e9, timezone.utc):%Y-%m-%dT%H:%M:%S.%fZ}"


def list_segments(directory: Path) -> list[SegmentFile]:
    """List rtfuse's segments in `directory`, oldest first, excluding symlinks and renamed files."""
    with os.scandir(directory) as entries:
        numbered_names = sorted(
            (int(name[1]), entry.name)
            for entry in entries
            if (name := _NAME_PATTERN.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False)
        )
    return [SegmentFile(number, directory / name) for number, name in numbered_names]
