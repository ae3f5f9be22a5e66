"""The free space of the recording disk, measured against a reserve."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

LOW_SPACE_RESERVE_COUNT = 4
"""A disk with fewer reserves free than this is nearly full."""

_RESERVE_BYTES = 256 << 20  # reserved for the system's logs; 2% on a small disk


@dataclass(frozen=True, slots=True)
class DiskSpace:
    total_bytes: int
    free_bytes: int
    free_inodes: int | None
    """None on a file system that has no limit."""

    @property
    def reserve_bytes(self) -> int:
        return min(_RESERVE_BYTES, self.total_bytes // 50)

    def has_reserves(self, count: int) -> bool:
        """Return whether `count` times `reserve_bytes`, and `count` inodes, are free."""
        has_inodes = self.free_inodes is None or self.free_inodes >= count
        return has_inodes and self.free_bytes >= count * self.reserve_bytes

    def add_freed_file(self, size_bytes: int) -> DiskSpace:
        """Return the space that removing a file of `size_bytes` would leave."""
        free_inodes = None if self.free_inodes is None else self.free_inodes + 1
        return replace(self, free_bytes=self.free_bytes + size_bytes, free_inodes=free_inodes)


def measure_disk_space(directory: Path) -> DiskSpace:
    stat = os.statvfs(directory)
    return DiskSpace(
        stat.f_blocks * stat.f_frsize, stat.f_bavail * stat.f_frsize, stat.f_favail if stat.f_files else None
    )
