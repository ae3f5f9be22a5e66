"""A rig keeps running whatever happens to its standard streams."""

import json
import os
import signal
import subprocess
import sys

import pytest

from rtfuse.formats.recording.names import list_segments
from tests.support.rigs import SMALL_CAMERAS, start_rtfuse, write_rig
from tests.support.waiting import wait_until

LOGGING_SCRIPT = """
import logging, os, sys
from rtfuse.cli._console import log_handler
from rtfuse.cli._streams import protect_standard_error, queue_standard_streams

protect_standard_error()
queue_standard_streams()
logging.getLogger().addHandler(log_handler)
with open(sys.argv[1], "w") as file:
    for _ in range(30):
        logging.warning("x" * 5000)
        print("x" * 5000, flush=True)
    file.write(str(file.fileno()))
"""


@pytest.mark.parametrize("fault", ["closed_pipe", "unread_pipe", "full_disk", "closed_descriptor"])
def test_failed_streams_neither_raise_nor_block(tmp_path, fault):
    redirection = {"full_disk": ">/dev/full 2>&1", "closed_descriptor": ">&- 2>&-"}.get(fault, "")
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", LOGGING_SCRIPT]
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as reader, os.fdopen(write_descriptor, "w") as writer:
        if fault == "closed_pipe":
            reader.close()
        subprocess.run([*command, tmp_path / "result"], stdout=writer, stderr=writer, check=True, timeout=60)
    assert int((tmp_path / "result").read_text()) > 2


def test_recording_survives_an_alarm_without_a_log_reader_and_hangup_stops_cleanly(tmp_path):
    cameras, directory = {"thermal": SMALL_CAMERAS["thermal"]}, tmp_path / "video"
    rig = write_rig(tmp_path, cameras, rtsp={"port": 0}, record={"dir": "video"}, encoder={"keyframe_s": 0.2})
    arguments = ("run", rig, "--report", tmp_path / "report.json")
    options = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    with start_rtfuse(*arguments, **options) as (process, _):
        wait_until(lambda: list_segments(directory))
        process.stderr.close()
        directory.rename(tmp_path / "moved")
        wait_until(lambda: directory.exists() and list_segments(directory))
        process.send_signal(signal.SIGHUP)
        assert process.wait() == 0
    assert json.loads((tmp_path / "report.json").read_text())["dropped"]["record.no_disk"] > 0
