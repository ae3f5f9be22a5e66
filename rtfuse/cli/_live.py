"""Running a rig in the foreground: the status line, signals, the watchdog and the report."""

from __future__ import annotations

import gc
import json
import logging
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rtfuse.cli._console import console, defer_log_messages
from rtfuse.cli._signals import SignalListener
from rtfuse.cli._streams import exit_immediately, queue_standard_streams
from rtfuse.errors import InputError, RtfuseError
from rtfuse.runtime.memory import use_single_arena

if TYPE_CHECKING:
    from rich.status import Status

    from rtfuse.config import RigConfig
    from rtfuse.control.rig import Rig

SecondsOption = Annotated[float | None, typer.Option(min=0, metavar="S", help="Stop after S seconds.")]
ReportOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="On stopping, write the status here as JSON.")
]

_REFRESH_PERIOD_S = 0.5

log = logging.getLogger(__name__)


def run_rig(rig: Path | RigConfig, seconds: float | None, report: Path | None) -> None:
    use_single_arena()
    queue_standard_streams()
    spinner = console.status("starting (the first run compiles kernels, which takes longer)")
    signals = SignalListener(partial(_abort_startup, spinner))

    default_thresholds = gc.get_threshold()
    gc.set_threshold(100_000)  # start-up allocates many objects and little garbage

    import cv2

    from rtfuse.app import open_rig

    _check_report(report)
    cv2.setNumThreads(1)  # each stage has a thread of its own already
    sys.setswitchinterval(0.001)  # so that no thread waits 5 ms for the GIL
    with ExitStack() as stack:
        with defer_log_messages(), spinner:
            running_rig = stack.enter_context(open_rig(rig))
            signals.set_callback(running_rig.stop)
        gc.freeze()  # a full collection would traverse Numba's objects, for several frame periods
        gc.set_threshold(*default_thresholds)
        for url in running_rig.urls:
            log.info("serving %s", url)
        _show_status_until_stopped(running_rig, float("inf") if seconds is None else seconds)
    status = running_rig.status()
    console.print(format_status_line(status, status["fps"]))
    if report:
        try:
            report.write_text(json.dumps(status, indent=2) + "\n")
        except OSError as error:
            raise RtfuseError(f"cannot write the report {report}: {error.strerror}") from error
    running_rig.wait(0)  # raises a failure that occurred while the outputs closed


def _abort_startup(spinner: Status) -> None:
    """Exit immediately: no frame has been captured yet, and the compiler cannot be interrupted."""
    try:
        spinner.stop()
        console.print("stopped while starting")
    finally:
        exit_immediately(0)


def _check_report(report: Path | None) -> None:
    """Check that `report` can be written. It may replace an earlier report, but no other file."""
    from rtfuse.formats.files import check_writable

    if report is None:
        return
    if report.is_dir() or (report.is_file() and report.stat().st_size and not _is_report(report)):
        raise InputError(f"{report} exists and is not a report; name a new file")
    if not report.exists():
        check_writable(report)


def _is_report(path: Path) -> bool:
    from rtfuse.schema import read_text

    with suppress(ValueError):
        return '"frames_fused"' in read_text(path)
    return False


def _show_status_until_stopped(rig: Rig, seconds: float) -> None:
    from rich.live import Live
    from rich.text import Text

    from rtfuse.infer.gpu_runners import is_waiting_for_engine
    from rtfuse.outputs.systemd import SystemdNotifier

    deadline_s, iteration_count = time.monotonic() + seconds, -1
    with SystemdNotifier() as notifier, Live(console=console, transient=True, auto_refresh=False) as live:
        while (remaining_s := deadline_s - time.monotonic()) > 0 and not rig.wait(
            min(remaining_s, _REFRESH_PERIOD_S)
        ):
            status = rig.status()
            line = format_status_line(status, status["recent_fps"])
            if rig.iteration_count != iteration_count or is_waiting_for_engine():
                iteration_count = rig.iteration_count
                notifier.notify_watchdog(line)
            live.update(Text(line, "green" if status["healthy"] else "yellow"), refresh=console.is_terminal)


def format_status_line(status: dict[str, Any], fps: float) -> str:
    latency = status["latency_ms"]
    dropped = ", ".join(f"{count} {reason}" for reason, count in status["dropped"].items())
    parts = [f"{status['frames_fused']} frames", f"{fps:.1f} fps"]
    if latency["p50"] is not None:
        parts.append(f"latency {latency['p50']:.0f} ms (p99 {latency['p99']:.0f})")
    parts += [f"dropped {dropped or 0}", status["backend"]]
    unhealthy_states = ("lost", "stale", "frozen", "opening")
    parts += [
        f"{role} {camera['state']}"
        for role, camera in status["cameras"].items()
        if camera["state"] in unhealthy_states
    ]
    return " | ".join(parts)
