"""Retention under wrong clocks, restarts and full disks."""

import itertools
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from rtfuse.config.outputs import RecordConfig
from rtfuse.formats.recording.ages import AGE_INDEX_NAME
from rtfuse.formats.recording.names import format_segment_name, list_segments
from rtfuse.outputs.record import retention as retention_module
from rtfuse.outputs.record.retention import RetentionPolicy
from rtfuse.outputs.record.space import DiskSpace
from rtfuse.runtime.clocks import ClockReading

DAY_S = 86400
TODAY_S = 1_800_000_000
WRONG_DATES_S = [100, 946_684_800, TODAY_S - 365 * DAY_S, TODAY_S + 60 * DAY_S, TODAY_S + 365 * DAY_S]
FORMATS_DIRECTORY = Path(__file__).parents[2] / "formats"


class Machine:
    """A recording directory, with simulated clocks."""

    def __init__(self, directory, **limits):
        self.directory, self.config = directory, RecordConfig(dir=directory, **limits)
        self.reading, self.policy = ClockReading(TODAY_S, 0, False, "boot", 0), None
        self.last_number = 0

    def add_file(self, modified_s=None, size_bytes=10):
        modified_s = self.reading.utc_s if modified_s is None else modified_s
        self.last_number += 1
        path = self.directory / format_segment_name(int(modified_s) * 10**9, self.last_number, ".mp4")
        path.write_bytes(bytes(size_bytes))
        os.utime(path, (modified_s, modified_s))
        return path

    def add_aged_files(self, *ages_days):
        for age_days in ages_days:
            self.add_file(TODAY_S - age_days * DAY_S)

    def boot(self, utc_s, is_synchronized=False):
        self.stop_rig()
        self.reading = ClockReading(utc_s, 0, is_synchronized, f"{self.reading.boot_id}+", 0)
        return self.apply_retention()

    def stop_rig(self):
        if self.policy:
            self.policy.save_ages()
        self.policy = None

    def set_clock(self, utc_s, is_synchronized=False):
        self.reading = replace(self.reading, utc_s=utc_s, is_synchronized=is_synchronized)
        return self.apply_retention()

    def advance_days(self, days):
        fields = ("utc_s", "monotonic_s", "uptime_s")
        times_s = {field: getattr(self.reading, field) + days * DAY_S for field in fields}
        self.reading = replace(self.reading, **times_s)
        return self.apply_retention()

    def apply_retention(self, open_paths=()):
        """Return the numbers of the files that remain."""
        self.policy = self.policy or RetentionPolicy(self.config, lambda: self.reading)
        self.policy.remove_expired([segment.path for segment in list_segments(self.directory)], open_paths)
        return [segment.number for segment in list_segments(self.directory)]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path, max_age_days=30)


@pytest.mark.parametrize("wrong_utc_s", WRONG_DATES_S)
@pytest.mark.parametrize("is_synchronized", [False, True])
def test_wrong_clock_at_start_or_mid_run_removes_nothing(machine, wrong_utc_s, is_synchronized):
    machine.add_aged_files(3, 2)
    for _ in range(2):
        machine.boot(wrong_utc_s)
        machine.add_file()
        machine.apply_retention()
    machine.boot(TODAY_S, is_synchronized)
    machine.add_file()
    machine.set_clock(wrong_utc_s)
    machine.add_file()
    machine.apply_retention()
    assert machine.boot(TODAY_S, is_synchronized) == [1, 2, 3, 4, 5, 6]
    assert machine.advance_days(26) == [1, 2, 3, 4, 5, 6]
    assert machine.advance_days(4.1) == []


def test_unindexed_files_with_implausible_dates_are_kept(machine):
    for modified_s in (100, 946_684_800, TODAY_S - DAY_S, TODAY_S - 365 * DAY_S, TODAY_S + 365 * DAY_S):
        machine.add_file(modified_s)
    assert machine.boot(TODAY_S, is_synchronized=True) == [1, 2, 3, 4, 5]
    assert machine.set_clock(TODAY_S + 366 * DAY_S) == [1, 2, 3, 4, 5]


def test_old_files_are_removed_and_logged_once_an_unset_clock_is_set(machine, caplog):
    machine.add_aged_files(91, 90)
    assert machine.boot(100) == [1, 2]
    machine.add_file()
    with caplog.at_level(logging.INFO):
        assert machine.set_clock(TODAY_S) == [3]
    assert caplog.text.count("older than max_age_days = 30") == 2 and "-000002.mp4" in caplog.text


def test_unset_clock_that_is_set_a_year_ahead_removes_nothing(machine):
    machine.add_aged_files(2, 1)
    machine.boot(100)
    assert machine.set_clock(TODAY_S + 365 * DAY_S) == [1, 2]


def test_time_switched_off_counts_once_the_clock_is_synchronized(machine, caplog):
    machine.boot(TODAY_S, is_synchronized=True)
    machine.add_file()
    machine.apply_retention()
    assert machine.boot(TODAY_S + 400 * DAY_S) == [1]
    assert "keeping 1 recording" in caplog.text
    assert machine.set_clock(TODAY_S + 400 * DAY_S, is_synchronized=True) == []


def test_newer_file_proves_the_age_of_older_ones(machine):
    machine.add_aged_files(90, 40, 20, 1)
    assert machine.boot(TODAY_S) == [3, 4]


def test_ages_accumulate_over_boots_and_restarts_without_a_clock(machine):
    machine.boot(100)
    machine.add_file()
    machine.apply_retention()
    for _ in range(2):
        assert machine.advance_days(12) == [1]
        machine.boot(100)
    machine.stop_rig()
    assert machine.advance_days(5) == [1]
    machine.stop_rig()
    assert machine.advance_days(2) == []


def test_time_switched_off_counts_for_a_correct_clock_without_ntp(machine):
    machine.boot(TODAY_S)
    machine.add_file()
    for day in range(1, 34):  # on for an hour a day
        machine.advance_days(1 / 24)
        numbers = machine.boot(TODAY_S + day * DAY_S)
        assert day > 30 or numbers == [1]
    assert numbers == []


@pytest.mark.parametrize("is_synchronized", [False, True])
def test_two_starts_with_wrong_dates_remove_no_file_before_its_time(tmp_path, is_synchronized):
    for errors_days in itertools.product((-9, 0, 4, 9, 365), repeat=2):
        machine = Machine(tmp_path / str(errors_days), max_age_days=4.1)
        machine.directory.mkdir()
        machine.boot(TODAY_S, is_synchronized)
        machine.add_file()
        machine.apply_retention()
        for day, error_days in ((1, 0), (3, 0), (3.5, errors_days[0]), (3.9, errors_days[1]), (4, 0)):
            utc_s = TODAY_S + (day + error_days) * DAY_S
            assert machine.boot(utc_s, is_synchronized and not error_days) == [1], errors_days


def test_unindexed_file_from_a_start_a_year_ahead_dates_nothing(machine):
    machine.add_aged_files(3, 2, -365)
    assert machine.boot(TODAY_S + 366 * DAY_S) == [1, 2, 3]


def test_file_restored_under_a_wrong_date_dates_nothing(machine):
    restored_path = machine.add_file()
    restored_path.unlink()
    machine.add_aged_files(2)
    machine.boot(TODAY_S)
    restored_path.touch()
    os.utime(restored_path, (TODAY_S + 60 * DAY_S,) * 2)
    assert machine.boot(TODAY_S + 61 * DAY_S) == [1, 2]


def test_files_of_a_crashed_run_date_nothing(machine):
    machine.boot(TODAY_S)
    machine.add_file()
    machine.add_file(TODAY_S + 365 * DAY_S)
    machine.policy = None
    assert machine.boot(TODAY_S + 366 * DAY_S) == [1, 2]


def test_open_file_does_not_age(machine):
    path = machine.add_file()
    machine.boot(TODAY_S)
    machine.reading = replace(machine.reading, monotonic_s=40 * DAY_S)
    assert machine.apply_retention({path}) == [1]


@pytest.mark.parametrize("content", ["", "[", '{"version": 2}', '{"segments": 1}'])
def test_unusable_index_restarts_the_ages(machine, content, caplog):
    machine.add_aged_files(90, 1)
    (machine.directory / AGE_INDEX_NAME).write_text(content)
    assert machine.boot(TODAY_S) == [1, 2] and AGE_INDEX_NAME in caplog.text
    assert machine.advance_days(31) == []


@pytest.mark.parametrize(("has_index", "remaining_days"), [(False, 30), (True, 10)])
def test_stored_recording_stays_under_retention(machine, has_index, remaining_days):
    """The sample index gives the recording an age of 20 days. Never regenerate it."""
    (path,) = (FORMATS_DIRECTORY / "version_1/recording").iterdir()
    os.utime(shutil.copy(path, machine.directory), (TODAY_S, TODAY_S))
    if has_index:
        shutil.copy(FORMATS_DIRECTORY / "age_index_version_1.json", machine.directory / AGE_INDEX_NAME)
    machine.boot(TODAY_S)
    assert machine.advance_days(remaining_days - 0.1) == [1]
    assert machine.advance_days(0.2) == []


class SmallDisk(Machine):
    """A disk of 10,000 bytes, so that one reserve is 200, of which other programs use `other_bytes`."""

    other_bytes = 0

    def measure_space(self, _directory):
        used_bytes = self.other_bytes + sum(path.stat().st_size for path in self.directory.iterdir())
        return DiskSpace(10_000, max(10_000 - used_bytes, 0), None)

    def fill_disk(self):
        self.other_bytes += self.measure_space(self.directory).free_bytes


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    disk = SmallDisk(tmp_path, max_gb=200)
    monkeypatch.setattr(retention_module, "measure_disk_space", disk.measure_space)
    return disk


def test_oldest_files_make_room_while_other_files_grow_slowly(small_disk):
    for _ in range(80):
        small_disk.add_file(size_bytes=400)
        small_disk.other_bytes += 100
        numbers = small_disk.apply_retention()
        assert small_disk.measure_space(None).free_bytes >= 800
    assert numbers == [78, 79, 80]


def test_nothing_is_removed_if_recording_could_not_resume(small_disk):
    for _ in range(3):
        small_disk.add_file(size_bytes=100)
    small_disk.fill_disk()
    assert small_disk.apply_retention() == [1, 2, 3]


def test_program_that_takes_all_freed_space_leaves_half_of_the_recordings(small_disk):
    for _ in range(20):
        small_disk.add_file(size_bytes=400)
    for _ in range(30):
        small_disk.fill_disk()
        numbers = small_disk.apply_retention()
    assert numbers == list(range(11, 21))
