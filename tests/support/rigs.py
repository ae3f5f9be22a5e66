"""Rig files, and `rtfuse` as a running process."""

import json
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

import tomlkit

SMALL_CAMERAS = {
    "visible": {"kind": "simulated", "size": [400, 320], "rate_hz": 15},
    "thermal": {"kind": "simulated", "size": [200, 160], "rate_hz": 9},
    "polar": {"kind": "simulated", "size": [640, 512], "rate_hz": 9},
}


def write_rig(directory, cameras=SMALL_CAMERAS, **sections):
    path = directory / "rig.toml"
    path.write_text("# The gate\n" + tomlkit.dumps({"cameras": cameras, **sections}))
    return path


@contextmanager
def start_rtfuse(*arguments, server_count=1, **options):
    """Start `rtfuse ARGUMENTS`, and yield the process and the URLs that it announces."""
    command = [sys.executable, "-m", "rtfuse", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            urls, stderr = [], ""
            while len(urls) < server_count:
                stderr += (line := process.stderr.readline())
                assert line, stderr
                urls += line.split()[1:] if line.startswith("serving ") else []
            yield process, urls
        finally:
            process.kill()


def send_request(url, method="GET", body=None, headers=()):
    """Return the HTTP status and the response body, decoded if it is JSON."""
    content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(url, content, dict(headers), method=method), timeout=60
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        response_body = response.read()
        return response.status, json.loads(
            response_body
        ) if response.headers.get_content_subtype() == "json" else response_body
