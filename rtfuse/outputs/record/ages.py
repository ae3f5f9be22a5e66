"""Lower bounds on the ages of segments, which hold whatever the wall clock reads."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from rtfuse.errors import InputError, RtfuseError
from rtfuse.formats.recording.ages import AgeIndex, SegmentAge, load_age_index, save_age_index
from rtfuse.formats.recording.names import list_segments
from rtfuse.runtime.clocks import ClockReading, is_clock_step, read_clocks

DAY_S = 86400

_MIN_PLAUSIBLE_UTC_S = 1_735_689_600  # 2025. An unset clock reads 1970, 2000 or the system's build date
_MAX_UNVERIFIED_GAP_S = 180 * DAY_S  # less than the error of a mistyped year
_MAX_OFF_PERIOD_S = 10 * DAY_S
_UNCOUNTED_OFF_PERIOD_COUNT = 2  # each start with a wrong date lengthens at most one period
_SAVE_INTERVAL_S = 300.0

log = logging.getLogger(__name__)


class AgeTracker:
    """Tracks the minimum age of each segment in `directory`. Construct it before creating any segment.

    Ages advance with the monotonic clock, and between runs with the uptime. Only the wall clock can tell how
    long the machine was off, so that time counts only through `_add_off_period`, or as far as
    `_get_confirmed_utc_s` confirms it.
    """

    def __init__(self, directory: Path, clock: Callable[[], ClockReading] = read_clocks) -> None:
        self._directory, self._clock = directory, clock
        self._reading = self._saved_reading = clock()
        self._was_unset_at_start = self._reading.utc_s < _MIN_PLAUSIBLE_UTC_S
        self._first_set_offset_s: float | None = None
        self._is_saved = False
        self._segments: dict[str, SegmentAge] = {}
        self._load_segments()

    def update_ages(self, sizes_bytes: Mapping[Path, int], open_paths: Collection[Path]) -> dict[Path, float]:
        """Return the minimum age in seconds of each path in `sizes_bytes`, which is ordered oldest first."""
        previous_reading, self._reading = self._reading, self._clock()
        previous_segments, self._segments = self._segments, {}
        for path, size_bytes in sizes_bytes.items():
            segment = previous_segments.get(path.name)
            if segment and segment.size_bytes == size_bytes and path not in open_paths:
                segment.min_age_s += self._reading.monotonic_s - previous_reading.monotonic_s
            else:
                segment = SegmentAge(size_bytes=size_bytes)
            if segment.end_utc_s is None and self._reading.is_synchronized:
                segment.end_utc_s = self._reading.utc_s - segment.min_age_s
            self._segments[path.name] = segment
        self._apply_dates(self._get_confirmed_utc_s())
        if (
            not self._is_saved
            or self._reading.monotonic_s - self._saved_reading.monotonic_s > _SAVE_INTERVAL_S
        ):
            self.save_index()
        return {path: self._segments[path.name].min_age_s for path in sizes_bytes}

    def count_unconfirmed(self, max_age_s: float) -> int:
        """Return the number of segments that only the unconfirmed wall clock makes older than `max_age_s`."""
        return sum(
            segment.min_age_s <= max_age_s < self._reading.utc_s - segment.end_utc_s
            for segment in self._segments.values()
            if segment.end_utc_s is not None
        )

    def save_index(self) -> None:
        """Store the ages. After a failure the stored ones remain lower bounds, and `update_ages` retries."""
        reading = self._reading
        index = AgeIndex(
            boot_id=reading.boot_id, uptime_s=reading.uptime_s, utc_s=reading.utc_s, segments=self._segments
        )
        try:
            save_age_index(self._directory, index)
        except (RtfuseError, OSError):
            self._is_saved = False
        else:
            self._is_saved, self._saved_reading = True, reading

    def _load_segments(self) -> None:
        try:
            index = load_age_index(self._directory)
        except InputError as error:
            log.warning("%s; the ages of the recordings start again from 0", error)
            return
        if not index:
            self._date_by_modification_times([segment.path for segment in list_segments(self._directory)])
            return
        self._segments, reading = index.segments, self._reading
        is_same_boot = bool(index.boot_id) and index.boot_id == reading.boot_id
        elapsed_s = max(reading.uptime_s - (index.uptime_s if is_same_boot else 0), 0) if index.boot_id else 0
        for segment in self._segments.values():
            segment.min_age_s += elapsed_s
        if not is_same_boot and index.utc_s is not None:
            self._add_off_period(reading.utc_s - index.utc_s - elapsed_s)

    def _add_off_period(self, duration_s: float) -> None:
        """Count the time between two boots, except for each segment's longest, which may be wrong dates."""
        if not 0 < duration_s <= _MAX_OFF_PERIOD_S:
            return
        for segment in self._segments.values():
            periods_s = sorted([*segment.uncounted_off_periods_s, duration_s], reverse=True)
            segment.uncounted_off_periods_s = periods_s[:_UNCOUNTED_OFF_PERIOD_COUNT]
            segment.min_age_s += sum(periods_s[_UNCOUNTED_OFF_PERIOD_COUNT:])

    def _date_by_modification_times(self, paths: Sequence[Path]) -> None:
        """Date `paths`, oldest first, where their modification times are plausible."""
        max_utc_s, latest_utc_s = math.inf if self._was_unset_at_start else self._reading.utc_s, 0.0
        for path in paths:
            stat = path.stat()
            segment = self._segments[path.name] = SegmentAge(size_bytes=stat.st_size)
            follows_long_gap = 0 < latest_utc_s < stat.st_mtime - _MAX_UNVERIFIED_GAP_S
            if _MIN_PLAUSIBLE_UTC_S <= stat.st_mtime <= max_utc_s and not follows_long_gap:
                # No segment is older than the one before it.
                segment.end_utc_s = latest_utc_s = max(latest_utc_s, stat.st_mtime)

    def _get_confirmed_utc_s(self) -> float:
        """Return the latest UTC time that is known to have passed, or 0 if there is none.

        That is the clock's reading if it is synchronized, or if it was unset at the start and has been set
        once since. Otherwise it is the latest date of a segment that is not ahead of the clock.
        """
        reading = self._reading
        dates_s = (segment.end_utc_s or 0 for segment in self._segments.values())
        latest_utc_s = max((utc_s for utc_s in dates_s if utc_s <= reading.utc_s), default=0)
        is_newly_set = False
        if self._was_unset_at_start and reading.utc_s >= _MIN_PLAUSIBLE_UTC_S:
            offset_s = reading.utc_s - reading.monotonic_s
            self._first_set_offset_s = self._first_set_offset_s or offset_s
            is_newly_set = not is_clock_step((offset_s - self._first_set_offset_s) * 1e9)
        if reading.is_synchronized or (is_newly_set and reading.utc_s - latest_utc_s < _MAX_UNVERIFIED_GAP_S):
            return reading.utc_s
        return latest_utc_s

    def _apply_dates(self, confirmed_utc_s: float) -> None:
        for segment in self._segments.values():
            if segment.end_utc_s is not None and confirmed_utc_s - segment.end_utc_s > segment.min_age_s:
                segment.min_age_s = confirmed_utc_s - segment.end_utc_s
                segment.uncounted_off_periods_s = []  # the new age may include them
