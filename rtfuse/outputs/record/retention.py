"""Removal of the oldest recordings, by `max_age_days`, `max_gb` and the free space of the disk."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from rtfuse.config.outputs import RecordConfig
from rtfuse.outputs.record.ages import DAY_S, AgeTracker
from rtfuse.outputs.record.space import LOW_SPACE_RESERVE_COUNT, DiskSpace, measure_disk_space
from rtfuse.runtime.clocks import ClockReading, read_clocks

_MIN_USEFUL_RESERVE_COUNT = 2  # recording stops at one reserve
_PROTECTED_FRACTION = 0.5

log = logging.getLogger(__name__)


class RetentionPolicy:
    """Removes segments from `config.dir`. Construct it after locking that and before creating any segment."""

    def __init__(self, config: RecordConfig, clock: Callable[[], ClockReading] = read_clocks) -> None:
        self._config = config
        self._ages = AgeTracker(config.dir, clock) if config.max_age_days else None
        self._has_logged_unconfirmed = False
        self._stats: dict[Path, os.stat_result] = {}
        self._total_bytes = 0
        self._recent_peak_bytes = 0
        """The peak of `_total_bytes`, less what has been recorded since."""

    def remove_expired(
        self, recorded_paths: Sequence[Path], open_paths: Collection[Path], is_over_quota: bool = False
    ) -> bool:
        """Remove the files beyond a limit, and return whether that has restored a nearly full disk's margin.

        `recorded_paths` is ordered oldest first. Files in `open_paths` count towards the size, but are never
        removed. `is_over_quota` means that a write has failed with EDQUOT since the last call.
        """
        self._measure_files(recorded_paths)
        quota_bytes = self._total_bytes
        if self._ages and self._config.max_age_days:
            self._remove_by_age(self._ages, self._config.max_age_days, open_paths)
        if not (max_gb := self._config.max_gb):
            return False
        for path in list(self._stats):
            if self._total_bytes > max_gb * 1e9 and path not in open_paths:
                self._remove_file(path, f"the recordings exceed max_gb = {max_gb:g}")
        self._recent_peak_bytes = min(self._recent_peak_bytes, int(max_gb * 1e9))
        if is_over_quota:  # statvfs does not show a user's quota
            quota = DiskSpace(quota_bytes, quota_bytes - self._total_bytes, None)
            self._free_space(quota, open_paths, "the disk quota is exceeded")
        return self._free_space(measure_disk_space(self._config.dir), open_paths, "the disk is nearly full")

    def save_ages(self) -> None:
        if self._ages:
            self._ages.save_index()

    def _measure_files(self, paths: Sequence[Path]) -> None:
        self._stats = {}
        for path in paths:
            with suppress(FileNotFoundError):
                self._stats[path] = path.stat()
        total_bytes = sum(stat.st_size for stat in self._stats.values())
        # Negative if the user has removed files, which also lowers the peak.
        recorded_bytes, self._total_bytes = total_bytes - self._total_bytes, total_bytes
        self._recent_peak_bytes = max(total_bytes, self._recent_peak_bytes - abs(recorded_bytes))

    def _remove_by_age(self, ages: AgeTracker, max_age_days: float, open_paths: Collection[Path]) -> None:
        sizes_bytes = {path: stat.st_size for path, stat in self._stats.items()}
        for path, age_s in ages.update_ages(sizes_bytes, open_paths).items():
            if age_s > max_age_days * DAY_S:
                self._remove_file(path, f"it is older than max_age_days = {max_age_days:g}")
        if not self._has_logged_unconfirmed and (file_count := ages.count_unconfirmed(max_age_days * DAY_S)):
            self._has_logged_unconfirmed = True
            log.warning(
                "keeping %d recording(s) that exceed max_age_days only by an unsynchronized clock; "
                "check the date, or enable NTP",
                file_count,
            )

    def _free_space(self, space: DiskSpace, open_paths: Collection[Path], reason: str) -> bool:
        for reserve_count in (LOW_SPACE_RESERVE_COUNT, _MIN_USEFUL_RESERVE_COUNT):
            if (paths := self._select_files_to_free(space, reserve_count, open_paths)) is not None:
                for path in paths:
                    self._remove_file(path, reason)
                return reserve_count == LOW_SPACE_RESERVE_COUNT
        return False

    def _select_files_to_free(
        self, space: DiskSpace, reserve_count: int, open_paths: Collection[Path]
    ) -> list[Path] | None:
        """Return the oldest files whose removal frees `reserve_count` reserves, or None if none would.

        `_PROTECTED_FRACTION` of the recent peak is kept, since another program may take all that is freed.
        """
        selected_paths, remaining_bytes = [], self._total_bytes
        for path, stat in self._stats.items():
            if space.has_reserves(reserve_count):
                break
            if remaining_bytes <= _PROTECTED_FRACTION * self._recent_peak_bytes:
                return None
            if path not in open_paths and stat.st_nlink == 1:  # removing one of several links frees nothing
                selected_paths.append(path)
                remaining_bytes -= stat.st_size
                space = space.add_freed_file(stat.st_size)
        return selected_paths if space.has_reserves(reserve_count) else None

    def _remove_file(self, path: Path, reason: str) -> None:
        path.unlink(missing_ok=True)
        self._total_bytes -= self._stats.pop(path).st_size
        log.info("removed %s: %s", path, reason)
