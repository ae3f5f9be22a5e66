from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtfuse.drivers.timeline import ClockMap, Timeline
from rtfuse.frame import StreamInfo

MS = 1_000_000
START_NS = 10**12


def make_timeline(rate_hz=25, **options):
    return Timeline(StreamInfo((2, 2), "mono", 8, Fraction(rate_hz)), **options)


def add_frame(timeline, *args, **kwargs):
    return timeline.frame(np.zeros((2, 2), np.uint8), *args, **kwargs)


def simulate_mapping_errors_ms(device_clock, frame_count=15_000):
    """Simulate ten minutes at 25 Hz, with a mean delay of 3 ms and occasional delays of 300 ms."""
    rng, clock = np.random.default_rng(0), ClockMap()
    exposed_ns = START_NS + 40 * MS * np.arange(frame_count)
    delays_ns = rng.exponential(3 * MS, frame_count) + 300 * MS * (rng.random(frame_count) < 0.002)
    arrived_ns = np.maximum.accumulate(exposed_ns + delays_ns.astype(int))
    mapped_ns = [
        clock.to_host(int(a), int(b)) for a, b in zip(device_clock(exposed_ns), arrived_ns, strict=True)
    ]
    return np.abs(mapped_ns - exposed_ns) / MS


@pytest.mark.parametrize("drift_ppm", [-100, 0, 100])
def test_mapping_error_is_under_1_ms_with_drift_and_jitter(drift_ppm):
    errors_ms = simulate_mapping_errors_ms(lambda now: (now - START_NS) * (1 + drift_ppm / 1e6) + 5 * 10**9)
    assert errors_ms[50:].max() < 1


@pytest.mark.parametrize(
    "device_clock",
    [
        lambda now: now % (2**32 * 8),  # 32 bits at 125 MHz
        lambda now: now + 17 * 10**17 * (now > START_NS + 10**11),  # PTP sets the date
        lambda now: now - 10**11 * (now > START_NS + 10**11),
    ],
)
def test_wrapped_or_stepped_clock_is_tracked_within_a_few_frames(device_clock):
    errors_ms = simulate_mapping_errors_ms(device_clock)
    assert np.percentile(errors_ms, 99) < 1
    assert (errors_ms > 20).sum() <= 8


def test_stopped_clock_maps_to_the_arrival_time():
    clock = ClockMap()
    assert [clock.to_host(0, now) for now in (100, 250, 300)] == [100, 250, 300]


@given(st.lists(st.tuples(st.integers(0, 2**64), st.integers(0, 2**63), st.integers(1, 10**10))))
def test_time_and_sequence_are_monotonic_and_causal_for_any_device_values(events):
    timeline, now_ns, previous = make_timeline(), START_NS, (-1, 0)
    for counter, device_ns, wait_ns in events:
        now_ns += wait_ns
        frame = add_frame(timeline, counter, device_ns, now_ns)
        assert previous[0] < frame.sequence <= previous[0] + 1000
        assert max(previous[1], now_ns - 2001 * MS) < frame.captured_ns <= now_ns
        previous = frame.sequence, frame.captured_ns


@pytest.mark.parametrize(
    ("counters", "steps"),
    [
        ([65534, 65535, 1, 2], [1, 1, 1]),
        ([65534, 2], [3]),
        ([65535, 65536, 65538], [1, 2]),  # extended ids do not wrap
        ([30000, 1, 2], [1, 1]),
    ],
)
def test_gige_frame_ids_are_unwrapped(counters, steps):
    timeline = make_timeline(counter_period=65535)
    assert np.diff([add_frame(timeline, counter).sequence for counter in counters]).tolist() == steps


@pytest.mark.parametrize(
    ("reported_hz", "gaps_ms", "step", "rate_hz"),
    [
        (60, [117] * 20, 1, 8.55),
        (9, [111] * 7 + [1100] + [111] * 12, 1, 9),  # a shutter
        (25, [80] * 20, 2, 25),  # every other frame is lost
        (10, [100] * 14 + [1500] + [2] * 16, 1, 10),  # a network stall, then its backlog
        (10, [397, 1, 1, 1] * 8, 1, 10),  # delivered in batches
        (10, [20] * 35, 1, 50),
    ],
)
def test_rate_is_measured_from_the_frames(reported_hz, gaps_ms, step, rate_hz):
    timeline = make_timeline(reported_hz)
    for index, now_ms in enumerate(np.cumsum(gaps_ms).tolist()):
        add_frame(timeline, index * step, arrived_ns=now_ms * MS)
    assert float(timeline.info.rate_hz) == pytest.approx(rate_hz, abs=0.01)
