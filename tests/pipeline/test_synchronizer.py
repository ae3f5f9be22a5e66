from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtfuse.frame import Frame, PreprocessedFrame, StreamInfo
from rtfuse.pipeline.health import HealthTracker
from rtfuse.pipeline.synchronizer import FrameSynchronizer

MS = 1_000_000
PIXELS = np.zeros((2, 2), np.uint8)


def simulate_camera(
    role, rate_hz, seconds=2.0, phase_ms=0.0, delay_ms=1, silent_ms=(0, 0), stale_after_s=0.5
):
    """Yield (arrival_ns, role, frame) for each frame of a constant-rate camera."""
    info = StreamInfo((2, 2), "mono", 8, Fraction(rate_hz), stale_after_s=stale_after_s)
    for index in range(int(seconds * rate_hz)):
        captured_ns = round(index * 1e9 / rate_hz + phase_ms * MS)
        if not silent_ms[0] * MS <= captured_ns < silent_ms[1] * MS:
            yield (
                captured_ns + delay_ms * MS,
                role,
                PreprocessedFrame(Frame(PIXELS, info, index, captured_ns), PIXELS),
            )


def run_synchronizer(*cameras, roles=("visible", "thermal"), fuse_ms=0, until_ms=2100):
    """Step a simulated clock by 1 ms, with a consumer that is busy for `fuse_ms` after each set."""
    arrivals = sorted(
        (arrival for camera_arrivals in cameras for arrival in camera_arrivals),
        key=lambda arrival: -arrival[0],
    )
    health = HealthTracker()
    synchronizer = FrameSynchronizer(roles, health, 0)
    timed_sets, consumer_idle_ns = [], 0
    for now_ns in range(0, until_ms * MS, MS):
        while arrivals and arrivals[-1][0] <= now_ns:
            synchronizer.add_frame(*arrivals.pop()[1:], now_ns)
        while now_ns >= consumer_idle_ns and (frames := synchronizer.pop_frame_set(now_ns)):
            timed_sets.append((now_ns, frames))
            consumer_idle_ns = now_ns + fuse_ms * MS
    return timed_sets, health.dropped, synchronizer


def list_sequences(timed_sets, role):
    return [frames.frames[role].raw.sequence for _, frames in timed_sets if role in frames.live]


@pytest.mark.parametrize("visible_hz, thermal_hz", [(60, 9), (30, 9), (30, 60), (60, 30), (30, 30), (9, 60)])
def test_output_runs_at_the_fastest_rate_and_drops_nothing(visible_hz, thermal_hz):
    timed_sets, dropped, _ = run_synchronizer(
        simulate_camera("visible", visible_hz), simulate_camera("thermal", thermal_hz, phase_ms=3)
    )
    fastest_hz = max(visible_hz, thermal_hz)
    assert len(timed_sets) == 2 * fastest_hz
    assert dropped == {}
    assert max(now_ns - frames.captured_ns for now_ns, frames in timed_sets) < 1e9 / fastest_hz


@pytest.mark.parametrize("late", ["visible", "thermal"])
def test_frames_are_paired_by_capture_time_not_by_arrival(late):
    timed_sets, _, _ = run_synchronizer(
        *(simulate_camera(role, 30, delay_ms=200 if role == late else 1) for role in ("visible", "thermal"))
    )
    assert len(timed_sets) > 50
    assert list_sequences(timed_sets, "visible") == list_sequences(timed_sets, "thermal")


def test_closer_frame_is_awaited():
    timed_sets, _, _ = run_synchronizer(
        simulate_camera("visible", 30), simulate_camera("thermal", 30, phase_ms=12)
    )
    assert {round(frames.skew_ns / MS) for _, frames in timed_sets} == {12}


@pytest.mark.parametrize(("at_ms", "count"), [(1000, 6), (0, 18)])
def test_short_backlog_is_delivered_in_order(at_ms, count):
    health = HealthTracker()
    synchronizer = FrameSynchronizer(["polar"], health, 0)
    for arrival_ns, role, frame in simulate_camera("polar", 60, seconds=count / 60, phase_ms=at_ms):
        synchronizer.add_frame(role, frame, arrival_ns)
    delivered_sequences = [
        synchronizer.pop_frame_set(arrival_ns).frames["polar"].raw.sequence for _ in range(count)
    ]
    assert delivered_sequences == list(range(count))


@pytest.mark.parametrize("fuse_ms", [25, 60, 200])
def test_slow_consumer_lowers_the_rate_without_adding_latency(fuse_ms):
    timed_sets, dropped, _ = run_synchronizer(
        simulate_camera("visible", 60), simulate_camera("thermal", 60), fuse_ms=fuse_ms, until_ms=2000
    )
    assert max(now_ns - frames.captured_ns for now_ns, frames in timed_sets if now_ns > 500 * MS) < 20 * MS
    assert dropped["visible.overtaken"] > 30


def test_lost_camera_is_marked_stale_and_the_other_continues():
    timed_sets, _, _ = run_synchronizer(
        simulate_camera("visible", 30), simulate_camera("thermal", 60, silent_ms=(500, 1500))
    )
    stale_times_ms = [now_ns / MS for now_ns, frames in timed_sets if frames.stale == {"thermal"}]
    assert 900 < stale_times_ms[0] < 980
    assert stale_times_ms[-1] < 1505
    assert max(np.diff([now_ns for now_ns, _ in timed_sets])) < 120 * MS


def test_shutter_pause_is_not_marked_stale():
    timed_sets, _, _ = run_synchronizer(
        simulate_camera("visible", 30), simulate_camera("thermal", 9, silent_ms=(500, 1500), stale_after_s=2)
    )
    assert len(timed_sets) == 60
    assert not any(frames.stale for _, frames in timed_sets)


def test_absent_camera_delays_the_first_set_by_half_a_second():
    timed_sets, _, _ = run_synchronizer(simulate_camera("visible", 30))
    assert timed_sets[0][0] == 500 * MS
    assert all(frames.stale == {"thermal"} and list(frames.frames) == ["visible"] for _, frames in timed_sets)


def test_stale_sets_continue_when_every_camera_is_silent():
    timed_sets, _, _ = run_synchronizer(
        simulate_camera("visible", 30, seconds=0.5), simulate_camera("thermal", 30, seconds=0.5)
    )
    assert [frames.live for now_ns, frames in timed_sets if now_ns > 1000 * MS] == [{}] * 6


def test_a_camera_that_has_ended_is_not_waited_for():
    *_, synchronizer = run_synchronizer(
        simulate_camera("visible", 5, 0.6), simulate_camera("thermal", 5, 0.4), until_ms=450
    )
    assert synchronizer.pop_frame_set(450 * MS) is None
    synchronizer.mark_ended("thermal")
    assert synchronizer.pop_frame_set(450 * MS).frames["visible"].raw.sequence == 2


@given(
    rates=st.tuples(*[st.sampled_from([9, 24, 30, 60])] * 3),
    phases=st.tuples(*[st.floats(0, 30)] * 3),
    delays=st.tuples(*[st.integers(0, 150)] * 3),
    fuse_ms=st.sampled_from([0, 10, 40, 300]),
)
def test_timestamps_increase_and_every_frame_is_used_or_counted(rates, phases, delays, fuse_ms):
    roles = ("visible", "polar", "thermal")
    cameras = [
        list(simulate_camera(role, rate, 1, phase, delay))
        for role, rate, phase, delay in zip(roles, rates, phases, delays, strict=True)
    ]
    timed_sets, dropped, synchronizer = run_synchronizer(
        *cameras, roles=roles, fuse_ms=fuse_ms, until_ms=2500
    )
    assert all(np.diff([frames.captured_ns for _, frames in timed_sets]) > 0)
    for role, frames in zip(roles, cameras, strict=True):
        dropped_count = sum(count for reason, count in dropped.items() if reason.startswith(role))
        assert len(set(list_sequences(timed_sets, role))) == synchronizer.get_used_count(role)
        assert synchronizer.get_used_count(role) + dropped_count == len(frames)
