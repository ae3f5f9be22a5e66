import csv
import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import av
import pytest

from rtfuse.config.outputs import RecordConfig
from rtfuse.encode.mux import Mp4Muxer
from rtfuse.errors import InputError
from rtfuse.formats.recording.export import export_pairs
from rtfuse.formats.recording.names import format_segment_name, list_segments
from rtfuse.formats.recording.reader import find_takes
from rtfuse.outputs.record import directory as directory_module
from rtfuse.outputs.record.recorder import Recorder
from rtfuse.outputs.record.space import measure_disk_space
from rtfuse.pipeline.health import HealthTracker
from rtfuse.runtime.clocks import get_utc_offset_ns
from rtfuse.schema import RigSnapshot
from tests.support.outputs import (
    RATE_HZ,
    encode_numbered_packets,
    make_fused_frame,
    make_numbered_image,
    open_live_rig,
    open_recorder,
    read_image_number,
    read_video_numbers,
    wait_until_idle,
)
from tests.support.requirements import require_program, skip_or_fail
from tests.support.rtsp import RtspClient
from tests.support.waiting import wait_until

DAY_S = 86400
RECORD_AND_WAIT_SCRIPT = """
import sys, time
from pathlib import Path
from tests.support.outputs import (
    encode_numbered_packets, make_fused_frame, make_numbered_image, open_recorder, wait_until_idle
)
with open_recorder(Path(sys.argv[1]), segment_s=1, raw=True) as (recorder, _):
    for number, packet in enumerate(encode_numbered_packets(50)):
        recorder.write(packet)
        recorder.raw.write(make_fused_frame(make_numbered_image(number), packet.captured_ns).sources)
    wait_until_idle(recorder)
    print(flush=True)
    time.sleep(300)
"""


@pytest.fixture(autouse=True)
def _shorten_sync_interval(monkeypatch):
    monkeypatch.setattr(directory_module, "SYNC_INTERVAL_S", 0.05)


def record_packets(directory, packets, **options):
    with open_recorder(directory, **options) as (recorder, _):
        for packet in packets:
            recorder.write(packet)


def list_videos(directory):
    return [segment.path for segment in list_segments(directory) if segment.path.suffix == ".mp4"]


def read_recorded_numbers(directory):
    return [read_video_numbers(path) for path in list_videos(directory)]


@pytest.fixture
def disk(tmp_path):
    """Mount a 16 MB tmpfs at `tmp_path`, and give the functions that mount and unmount it."""

    def mount(options="size=16m"):
        command = [require_program("mount"), "-t", "tmpfs", "-o", options, "tmpfs", tmp_path]
        if subprocess.run(command, check=False).returncode:
            skip_or_fail("permission to mount a tmpfs: run the tests as root, or under `unshare -rnm`")

    def unmount():
        subprocess.run(["umount", "--lazy", tmp_path], check=True)

    mount()
    yield mount, unmount
    if tmp_path.is_mount():
        unmount()


def test_segments_start_at_keyframes_and_lose_no_frames(tmp_path):
    record_packets(
        tmp_path,
        [*encode_numbered_packets(50)[3:], *encode_numbered_packets(7, (320, 240), first_number=50)],
        segment_s=0.5,
    )
    assert read_recorded_numbers(tmp_path) == [list(range(10, 30)), list(range(30, 50)), list(range(50, 57))]


def test_frames_keep_capture_times_and_file_name_has_utc_start(tmp_path):
    offsets_ms, start_ns = [0, 30, 70, 400, 410, 1500, 1533, 1600], time.monotonic_ns() - DAY_S * 10**9
    record_packets(
        tmp_path,
        [
            replace(packet, captured_ns=start_ns + offset_ms * 10**6)
            for packet, offset_ms in zip(encode_numbered_packets(8), offsets_ms, strict=True)
        ],
    )
    (path,) = list_videos(tmp_path)
    with av.open(str(path)) as container:
        assert [round(frame.time * 1000) for frame in container.decode(video=0)] == offsets_ms
    utc_ns = start_ns + get_utc_offset_ns()
    assert path.name in [
        format_segment_name(utc_ns + tolerance_ns, 1, ".mp4") for tolerance_ns in (-(10**8), 10**8)
    ]


def test_backward_clock_step_overwrites_nothing_and_keeps_order(tmp_path, monkeypatch):
    for run, utc_s in enumerate((1_800_000_000, 1_800_000_000, 5)):
        packets = encode_numbered_packets(10, first_number=10 * run)
        offset_ns = utc_s * 10**9 - packets[0].captured_ns
        monkeypatch.setattr(
            "rtfuse.outputs.record.writer.get_utc_offset_ns", lambda offset_ns=offset_ns: offset_ns
        )
        record_packets(tmp_path, packets)
    assert [numbers[0] for numbers in read_recorded_numbers(tmp_path)] == [0, 10, 20]
    assert [path.name for path in list_videos(tmp_path)] == [
        "rtfuse-20270115T080000Z-000001.mp4",
        "rtfuse-20270115T080000Z-000002.mp4",
        "rtfuse-19700101T000005Z-000003.mp4",
    ]


def test_recording_starts_and_stops_on_request(tmp_path):
    with open_recorder(tmp_path, autostart=False) as (recorder, health):
        for number, packet in enumerate(encode_numbered_packets(50)):
            {5: recorder.start, 17: recorder.stop, 38: recorder.start}.get(number, lambda: None)()
            recorder.write(packet)
        assert recorder.get_status()["recording"] and recorder.get_status()["free_bytes"] > 0
    assert read_recorded_numbers(tmp_path) == [list(range(10, 17)), list(range(40, 50))]
    assert not health.dropped


def test_files_play_after_sigkill_and_lose_only_last_fragment(tmp_path):
    command = [sys.executable, "-c", RECORD_AND_WAIT_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3]) as process:
        try:
            assert process.stdout.readline()
            with pytest.raises(InputError, match="another rig"), open_recorder(tmp_path):
                pass
        finally:
            process.send_signal(signal.SIGKILL)
    record_packets(tmp_path, [])  # the lock has ended with the process
    numbers = [number for segment in read_recorded_numbers(tmp_path) for number in segment]
    assert numbers == list(range(len(numbers))) and 0 < 50 - len(numbers) <= RATE_HZ / 4
    for path in list_videos(tmp_path):
        result = subprocess.run(
            [require_program("ffmpeg"), "-v", "warning", "-i", path, "-f", "null", "-"],
            capture_output=True,
            check=True,
        )
        assert not result.stderr
    (session,) = find_takes(tmp_path)
    assert [read_image_number(frame_set.frames["visible"].pixels) for frame_set in session.sets()] == list(
        range(50)
    )


def test_truncated_file_plays_up_to_truncation(tmp_path):
    record_packets(tmp_path, encode_numbered_packets(50, noise=20))
    (path,) = list_videos(tmp_path)
    content = path.read_bytes()
    for fraction in (0.3, 0.55, 0.9):
        path.write_bytes(content[: int(len(content) * fraction)])
        numbers = read_video_numbers(path)[:-1]
        assert numbers == list(range(len(numbers))) and len(numbers) > 50 * fraction - 8


def test_open_segments_are_synced(tmp_path, monkeypatch):
    synced_inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_inodes.append(os.fstat(descriptor).st_ino))
    with open_recorder(tmp_path) as (recorder, _):
        for packet in encode_numbered_packets(50):
            recorder.write(packet)
        (path,) = wait_until(lambda: list_videos(tmp_path))
        wait_until(lambda: {path.stat().st_ino, tmp_path.stat().st_ino} <= set(synced_inodes))


def test_full_disk_raises_alarm_keeps_streaming_and_recovers(tmp_path, disk):
    with (
        open_live_rig(
            noise=30, record={"dir": tmp_path}, rtsp={"port": 0}, encoder={"keyframe_s": 0.2}
        ) as rig,
        RtspClient(rig.outputs.urls[0]) as client,
    ):
        wait_until(lambda: list_videos(tmp_path))
        with pytest.raises(OSError, match="No space"):
            (tmp_path / "filler").write_bytes(bytes(17 << 20))
        assert "No space left" in wait_until(lambda: rig.health.alarms.get("record"))
        client.play()
        assert len(client.read_numbers(15)) == 15
        assert len(list_videos(tmp_path)) == 1 and "record.space" in rig.health.alarms
        (tmp_path / "filler").unlink()
        wait_until(lambda: not rig.health.alarms)
    wait_until(lambda: not rig.outputs["record"].recorder.video._thread.is_alive())
    before, after = read_recorded_numbers(tmp_path)
    assert before[0] == 0
    gap = after[0] - before[-1] - 1
    assert 0 <= gap - rig.health.dropped["record.no_disk"] <= rig.health.dropped.get("encoder.behind", 0)


def test_unmounted_disk_pauses_recording_and_mount_point_stays_empty(tmp_path, disk):
    mount, unmount = disk
    with open_live_rig(record={"dir": tmp_path / "video"}, encoder={"keyframe_s": 0.2}) as rig:
        wait_until(lambda: list_videos(tmp_path / "video"))
        unmount()
        wait_until(lambda: "no longer mounted" in rig.health.alarms.get("record", ""))
        wait_until(lambda: rig.health.dropped["record.no_disk"] > 15)
        assert not list(tmp_path.iterdir()) and rig.outputs.get_status()["record"]["free_bytes"] is None
        mount()
        wait_until(lambda: not rig.health.alarms)
        assert read_recorded_numbers(tmp_path / "video")[0]


def test_deleted_directory_is_recreated(tmp_path):
    directory = tmp_path / "video"
    with open_live_rig(record={"dir": directory}, encoder={"keyframe_s": 0.2}):
        wait_until(lambda: list_videos(directory))
        shutil.rmtree(directory)
        assert wait_until(lambda: directory.exists() and list_videos(directory))[0].name.endswith(
            "000002.mp4"
        )


def test_uncreatable_directory_raises_input_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot record in"), open_recorder(tmp_path / "file" / "video"):
        pass


def test_size_retention_removes_only_oldest_recordings(tmp_path):
    name = format_segment_name(0, 1, ".mp4")
    unrelated_paths = [tmp_path / other for other in ("holiday.mp4", f"keep {name}", f"{name}.bak")]
    for path in unrelated_paths:
        path.write_bytes(bytes(10**6))
    (tmp_path / name).symlink_to(unrelated_paths[0])
    packets = encode_numbered_packets(50, noise=20)
    max_bytes = sum(len(packet.data) for packet in packets) / 2
    record_packets(tmp_path, packets, segment_s=0.3, max_gb=max_bytes / 1e9)
    wait_until(lambda: len(list_videos(tmp_path)) == 2)
    assert read_recorded_numbers(tmp_path) == [list(range(30, 40)), list(range(40, 50))]
    assert all(path.exists() for path in (*unrelated_paths, tmp_path / name))


def test_second_rig_is_refused_under_any_path_until_the_first_has_closed(tmp_path):
    (tmp_path / "link").symlink_to("video")
    with open_recorder(tmp_path / "video", autostart=False):
        for name in ("video", "link", "link/../video"):
            with pytest.raises(InputError, match="another rig"), open_recorder(tmp_path / name):
                pass
    record_packets(tmp_path / "link", encode_numbered_packets(10))
    assert read_recorded_numbers(tmp_path / "video") == [list(range(10))]


def test_recreated_directory_is_locked_again(tmp_path):
    directory = tmp_path / "video"
    with open_recorder(directory) as (recorder, _):
        directory.rename(tmp_path / "moved")
        for packet in encode_numbered_packets(10):
            recorder.write(packet)
        wait_until_idle(recorder)
        with pytest.raises(InputError, match="another rig"), open_recorder(directory):
            pass


@pytest.fixture
def disk_responds(monkeypatch):
    """An event. Writes to segments block while it is clear."""
    event, append = threading.Event(), directory_module.Segment.append
    monkeypatch.setattr(directory_module.Segment, "append", lambda *args: event.wait() and append(*args))
    yield event
    event.set()


def test_closing_waits_for_a_stalled_disk(tmp_path, disk_responds):
    health = HealthTracker()
    with Recorder(RecordConfig(dir=tmp_path), RigSnapshot(), health, lambda: None) as recorder:
        for packet in encode_numbered_packets(50):
            recorder.write(packet)
        threading.Timer(0.8, disk_responds.set).start()
    assert read_recorded_numbers(tmp_path) == [list(range(50))]
    assert not health.dropped and not health.failure


def test_stall_raises_an_alarm_and_frames_lost_at_shutdown_are_reported(tmp_path, disk_responds, monkeypatch):
    monkeypatch.setattr("rtfuse.outputs.record.recorder.SHUTDOWN_TIMEOUT_S", 0.1)
    monkeypatch.setattr("rtfuse.outputs.record.writer.STALL_TIMEOUT_S", 0)
    health, packets = HealthTracker(), encode_numbered_packets(50)
    with Recorder(RecordConfig(dir=tmp_path, raw=True), RigSnapshot(), health, lambda: None) as recorder:
        for packet in packets[:-1]:
            recorder.write(packet)
            recorder.raw.write(make_fused_frame(make_numbered_image(0), packet.captured_ns).sources)
        wait_until(lambda: len(list_segments(tmp_path)) == 2)
        recorder.write(packets[-1])
        assert "does not respond" in health.alarms["record.stall"]
    assert health.dropped == {"record.shutdown": 50, "record.raw.shutdown": 49}
    assert "99 frames were not written" in str(health.failure)


@pytest.mark.parametrize("mount_options", ["size=1m", "size=16m,nr_inodes=12"])
def test_max_gb_beyond_the_disk_removes_the_oldest_files(tmp_path, disk, mount_options):
    disk[0](f"remount,{mount_options}")
    packets = encode_numbered_packets(200, keyframe_every=2, noise=20)
    with open_recorder(tmp_path, max_gb=200, segment_s=0.1) as (recorder, health):
        for packet in packets:
            recorder.write(packet)
            if packet.keyframe:
                wait_until_idle(recorder)
                wait_until(lambda: measure_disk_space(tmp_path).has_reserves(3))
    numbers = [number for segment in read_recorded_numbers(tmp_path) for number in segment]
    assert numbers[0] > 0 and numbers == list(range(numbers[0], 200)) and len(numbers) > 20
    assert not health.dropped and not health.alarms


@pytest.mark.parametrize("limits", [{"max_gb": 200}, {"max_age_days": 1}])
def test_exceeded_quota_removes_the_oldest_files_only_with_max_gb(tmp_path, monkeypatch, limits):
    old_paths = [tmp_path / format_segment_name(0, number, ".mp4") for number in range(1, 21)]
    for path in old_paths:
        path.write_bytes(bytes(10**5))
    append = directory_module.Segment.append

    def append_within_quota(segment, parts):
        if old_paths[1].exists():
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        append(segment, parts)

    monkeypatch.setattr(directory_module.Segment, "append", append_within_quota)
    packets = encode_numbered_packets(30)
    with open_recorder(tmp_path, **limits) as (recorder, health):
        for packet in packets[:10]:
            recorder.write(packet)
        wait_until_idle(recorder)
        assert "quota" in health.alarms["record"]
        if "max_gb" in limits:
            wait_until(lambda: not old_paths[1].exists())
        for packet in packets[10:]:
            recorder.write(packet)
    if "max_gb" in limits:
        assert list_videos(tmp_path)[:-1] == old_paths[2:] and not health.alarms
        assert read_video_numbers(list_videos(tmp_path)[-1]) == list(range(10, 30))
    else:
        assert list_videos(tmp_path) == old_paths


@pytest.mark.parametrize("subdirectory", [".", "video"])
def test_read_only_disk_raises_an_alarm_and_is_used_once_writable(tmp_path, disk, subdirectory):
    disk[0]("remount,ro")
    record = {"dir": tmp_path / subdirectory, "max_age_days": 1}
    with open_live_rig(record=record, encoder={"keyframe_s": 0.2}) as rig:
        assert "Read-only" in rig.health.alarms["record"]
        disk[0]("remount,rw")
        wait_until(lambda: not rig.health.alarms)
    assert read_recorded_numbers(tmp_path / subdirectory)[0]


def test_link_to_a_missing_disk_raises_an_alarm_and_is_used_once_it_exists(tmp_path):
    (tmp_path / "link").symlink_to("disk")
    with open_live_rig(record={"dir": tmp_path / "link/video"}, encoder={"keyframe_s": 0.2}) as rig:
        assert "record" in rig.health.alarms
        (tmp_path / "disk").mkdir()
        wait_until(lambda: not rig.health.alarms)
    assert read_recorded_numbers(tmp_path / "disk/video")[0]


def test_clock_step_dates_later_files_and_exported_pairs(tmp_path, monkeypatch):
    with open_recorder(tmp_path / "rec", raw=True) as (recorder, _):
        for first_number, offset_ns in ((0, 0), (10, 1_800_000_000 * 10**9)):
            monkeypatch.setattr(time, "time_ns", lambda offset_ns=offset_ns: time.monotonic_ns() + offset_ns)
            for packet in encode_numbered_packets(20)[first_number : first_number + 10]:
                recorder.write(packet)
                recorder.raw.write(make_fused_frame(make_numbered_image(0), packet.captured_ns).sources)
            wait_until_idle(recorder)
    (take,) = find_takes(tmp_path / "rec")
    export_pairs(take, enumerate(take.iter_pairs()), tmp_path / "out", RigSnapshot())
    rows = csv.DictReader((tmp_path / "out/pairs.csv").read_text().splitlines())
    assert [row["utc"][:4] for row in rows] == ["1970"] * 10 + ["2027"] * 10
    assert [path.name[7:11] for path in list_videos(tmp_path / "rec")] == ["1970", "2027"]


@pytest.mark.parametrize("gap_hours", [7, 24 * 90])
@pytest.mark.parametrize("gap_index", [5, 10])
def test_long_gap_between_frames_loses_none(tmp_path, gap_hours, gap_index):
    packets = [
        replace(packet, captured_ns=packet.captured_ns + (index >= gap_index) * gap_hours * 3600 * 10**9)
        for index, packet in enumerate(encode_numbered_packets(20))
    ]
    record_packets(tmp_path, packets, segment_s=DAY_S)
    assert read_recorded_numbers(tmp_path) == [list(range(10)), list(range(10, 20))]
    muxer = Mp4Muxer(packets[0], fragment_ms=0)
    (tmp_path / "live.mp4").write_bytes(b"".join(map(muxer.mux_packet, packets)) + muxer.close())
    assert read_video_numbers(tmp_path / "live.mp4") == list(range(20))
