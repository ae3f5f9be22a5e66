"""Soak test: three cameras, RTSP clients, the monitor and recording, under seeded fault injection.

It mounts a small tmpfs to fill, so run it as `unshare --map-root-user --mount python -m benchmarks.soak
[MINUTES]`. The exit status is 1 if any check fails. `--leak-mb 5` shows that the memory check finds a leak.
"""

import argparse
import asyncio
import gc
import itertools
import logging
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import cv2
import numpy as np
import psutil

import rtfuse
from benchmarks.harness import make_ffmpeg_command, print_report
from benchmarks.live_memory import MAX_GROWTH_MB, compute_growth_mb, measure_live_mb
from benchmarks.soak_faults import (
    CAMERA,
    active_faults,
    exposure_counts,
    make_faults,
    run_process,
    throttle_cameras,
)
from rtfuse.cli._console import log_handler
from rtfuse.cli._streams import queue_standard_streams
from rtfuse.config.cameras import PLUGIN_GROUP
from rtfuse.drivers.simulated import get_true_calibration
from rtfuse.formats.calibration import save_calibration
from rtfuse.formats.recording.names import list_segments
from rtfuse.frame import ROLES
from rtfuse.runtime.memory import use_single_arena
from tests.support.rigs import write_rig

FAULT_DURATION_S, SETTLE_S, ALARM_TIMEOUT_S = 4, 6, 20
DISK_MB = 256
MEMORY_SAMPLE_S, MIN_MEMORY_SAMPLES = 3, 8

removal_counts: Counter[str] = Counter()


def count_removal(record):
    """A log filter that counts retention's removals by their reason, and hides them."""
    if is_removal := record.msg.startswith("removed "):
        removal_counts[record.args[1]] += 1
    return not is_removal


def wait_for_status(rig, predicate):
    """Return whether `predicate` holds for the rig's status within ALARM_TIMEOUT_S."""
    deadline_s = time.monotonic() + ALARM_TIMEOUT_S
    while not (is_met := predicate(rig.status())) and time.monotonic() < deadline_s:
        rig.wait(0.2)
    return is_met


async def emulate_browser(url, stop_event):
    """Emulate an open monitor page: receive video, and poll the status, readings and metrics."""
    async with aiohttp.ClientSession(url) as session:
        while not stop_event.is_set():
            async with session.ws_connect("/api/video?format=mp4") as video:
                deadline_s = time.monotonic() + 1
                async for _ in video:
                    if stop_event.is_set():
                        return
                    if time.monotonic() > deadline_s:
                        deadline_s += 1
                        for path in ("/api/status", "/api/readings?x=0.5&y=0.5", "/metrics"):
                            await (await session.get(path)).read()


def measure_latency_ms(rig, duration_s):
    """Return the median capture-to-fused latency over `duration_s`, or infinity if no frame is fused."""
    deadline_s, latencies_ms = time.monotonic() + duration_s, []
    for frame in rig:
        if not frame.notice:
            latencies_ms.append((time.monotonic_ns() - frame.captured_ns) / 1e6)
        if time.monotonic() > deadline_s:
            break
    return round(float(np.median(latencies_ms)), 1) if latencies_ms else float("inf")


def prepare_rig_file(directory, stack):
    plugin = directory / "soak-0.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: soak\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(
        f"[{PLUGIN_GROUP}]\nfaulty = benchmarks.soak_faults:FaultyCamera\n"
    )
    sys.path.append(str(directory))
    (directory / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_MB}m", "soak", directory / "disk"], check=True)
    stack.callback(subprocess.run, ["umount", directory / "disk"])
    save_calibration(directory / "calibration.json", get_true_calibration(dict.fromkeys(ROLES, CAMERA)))
    return write_rig(
        directory,
        {role: {"kind": "faulty"} for role in ROLES},
        fusion={"calibration": "calibration.json"},
        rtsp={"port": 0},
        monitor={"port": 0},
        record={"dir": "disk", "segment_s": 3, "max_gb": DISK_MB / 4000, "max_age_days": 1},
    )


def run_fault(rig, fault, directory):
    """Inject `fault`. Return the latency after it, and what went wrong in its alarm or the recording."""
    errors, alarm = [], fault.expected_alarm
    with fault.inject():
        rig.wait(FAULT_DURATION_S)
        if alarm and not wait_for_status(rig, lambda status: alarm in status["alarms"]):
            errors.append(f"no alarm {alarm}")
    last_number = max((segment.number for segment in list_segments(directory)), default=0)
    if not last_number:
        errors.append("every recording was removed")
    rig.wait(SETTLE_S - 1)
    latency_ms = measure_latency_ms(rig, 1)
    if not wait_for_status(rig, lambda status: alarm not in status["alarms"]):
        errors.append(f"alarm {alarm} stays")
    if not wait_for_status(
        rig, lambda _: any(file.number > last_number for file in list_segments(directory))
    ):
        errors.append("recording has stopped")
    return latency_ms, errors


def run_soak(rig, faults, directory, options):
    """Inject every fault once per round, in a seeded order. Round one is the warm-up for memory."""
    process, rng = psutil.Process(), random.Random(1)
    time.sleep(SETTLE_S)
    baseline_ms, deadline_s = measure_latency_ms(rig, 3), time.monotonic() + 60 * options.minutes
    recovery_latencies_ms, resident_mb, handle_counts, errors = [], [], [], []
    sample_times_s, live_mb, leaked_blocks = [], [], []
    order = itertools.chain.from_iterable(rng.sample(list(faults), len(faults)) for _ in itertools.count())
    while time.monotonic() < deadline_s:
        latency_ms, fault_errors = run_fault(rig, faults[name := next(order)], directory)
        recovery_latencies_ms.append((latency_ms, name))
        errors += [f"{name}: {error}" for error in fault_errors]
        sample_times_s.append(time.monotonic())
        if len(sample_times_s) > len(faults):
            start_s = sample_times_s[len(faults) - 1]
            leaked_fraction = (sample_times_s[-1] - start_s) / (deadline_s - start_s)
            leaked_bytes = int(options.leak_mb * 1e6 * min(leaked_fraction, 1))
            leaked_blocks.append(b"x" * (leaked_bytes - sum(map(len, leaked_blocks))))
        with throttle_cameras():
            live_mb.append(measure_live_mb(MEMORY_SAMPLE_S))
        resident_mb.append(process.memory_info().rss / 1e6)
        print(
            f"after {name}: {latency_ms} ms, {resident_mb[-1]:.0f} MB resident, {live_mb[-1]:.2f} live",
            file=sys.stderr,
        )
        handle_counts.append((process.num_threads(), process.num_fds()))
    steady = slice(len(faults) - 1, None)
    has_trend = len(live_mb[steady]) >= MIN_MEMORY_SAMPLES
    return {
        "faults": len(recovery_latencies_ms),
        "errors": errors,
        "normal_latency_ms": baseline_ms,
        "worst_latency_after_a_fault_ms": max(recovery_latencies_ms),
        "resident_mb": {"median": round(float(np.median(resident_mb))), "max": round(max(resident_mb))},
        "live_growth_mb": compute_growth_mb(sample_times_s[steady], live_mb[steady]) if has_trend else None,
        "threads_and_descriptors": {"first": handle_counts[0], "last": handle_counts[-1]},
    }


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", nargs="?", type=float, default=30)
    parser.add_argument("--faults", default="", metavar="REGEX", help="inject only the faults that match")
    parser.add_argument("--leak-mb", type=float, default=0, help="leak this much, evenly, after the warm-up")
    return parser.parse_args()


def main(options):
    use_single_arena()  # this and the next lines are as in `rtfuse run`, like gc.freeze below
    cv2.setNumThreads(1)
    sys.setswitchinterval(0.001)
    queue_standard_streams()
    logging.getLogger("rtfuse").addHandler(log_handler)
    logging.getLogger("rtfuse").setLevel(logging.INFO)
    logging.getLogger("rtfuse.outputs.record.retention").addFilter(count_removal)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rig = stack.enter_context(rtfuse.open_rig(prepare_rig_file(directory, stack)))
        gc.freeze()
        rtsp_url, monitor_url = rig.urls
        clients = [
            stack.enter_context(run_process(*make_ffmpeg_command(rtsp_url, transport)))
            for transport in ("tcp", "udp")
        ]
        stop_event = threading.Event()
        browser = threading.Thread(target=asyncio.run, args=[emulate_browser(monitor_url, stop_event)])
        browser.start()
        stack.callback(browser.join)
        stack.callback(stop_event.set)
        faults = make_faults(directory / "disk", clients[0])
        selected_faults = {name: fault for name, fault in faults.items() if re.search(options.faults, name)}
        if not selected_faults:
            sys.exit(f"--faults matches none of: {', '.join(faults)}")
        results = run_soak(rig, selected_faults, directory / "disk", options)
        healthy = wait_for_status(rig, lambda status: status["healthy"])
        clients_alive = all(client.poll() is None for client in clients)
        # Unplug every camera, so that no frame is in flight during the count.
        active_faults.update(dict.fromkeys(ROLES, "unplugged"))
        rig.wait(2)
        status = rig.status()
    dropped = status["dropped"]
    unaccounted = {
        role: exposure_counts[role]
        - camera["used"]
        - sum(dropped[reason] for reason in dropped if reason.startswith(role))
        for role, camera in status["cameras"].items()
    }
    checks = {
        "healthy at the end": healthy and clients_alive,
        "every frame used or counted": not any(unaccounted.values()),
        "alarms follow faults, and recording resumes": not results["errors"],
        "no recording removed for its age": not any("max_age_days" in reason for reason in removal_counts),
        "latency returns": results["worst_latency_after_a_fault_ms"][0] < 2 * results["normal_latency_ms"],
    }
    if results["live_growth_mb"] is None:
        print("memory is not checked: the run ended too soon after the warm-up", file=sys.stderr)
    else:
        checks["memory"] = results["live_growth_mb"] < MAX_GROWTH_MB
    statistics = {
        "removals": removal_counts,
        "exposures": exposure_counts,
        "unaccounted": unaccounted,
        "dropped": dropped,
        "alarms": status["alarms"],
    }
    print_report({"minutes": options.minutes, **results, **statistics, "checks": checks})
    return not all(checks.values())


if __name__ == "__main__":
    sys.exit(main(parse_options()))
