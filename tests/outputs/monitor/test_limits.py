"""The monitor beyond its limits, and with clients that stall, disconnect or send malformed requests."""

import json
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rtfuse
from rtfuse.outputs.monitor import server, video
from rtfuse.outputs.monitor.api import MAX_SNAPSHOTS
from tests.support.rigs import SMALL_CAMERAS, send_request, write_rig
from tests.support.waiting import wait_until

UPGRADE_HEADERS = (
    "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)
LARGE_RECORDING_NAME = "rtfuse-20270101T000000Z-000099.mp4"


def format_request(line, headers="", body=""):
    length = f"Content-Length: {len(body)}\r\n" if body else ""
    return f"{line} HTTP/1.1\r\nHost: localhost\r\n{headers}{length}\r\n{body}".encode()


def connect_client(url, request_bytes=b""):
    """Connect with a small receive buffer, and send `request_bytes`."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(30)
    client.connect(("127.0.0.1", urlsplit(url).port))
    client.sendall(request_bytes)
    return client


def count_connections(url):
    """Return the number of connections that the server has open."""
    port = urlsplit(url).port
    return sum(
        bool(connection.laddr.port == port and connection.raddr)
        for connection in psutil.Process().net_connections()
    )


@pytest.fixture
def no_logged_tracebacks(caplog, monkeypatch):
    """Fail if a client's request logs a traceback, even once."""
    monkeypatch.setattr(server._http_log, "filters", [server._UniqueTracebackFilter()])
    yield
    records_with_traceback = [record for record in caplog.get_records("call") if record.exc_info]
    assert not [(record.getMessage(), record.exc_info[1]) for record in records_with_traceback]


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (format_request("GET /" + "a" * 9000), 400),
        (format_request("GET /", f"Cookie: {'a' * 9000}\r\n"), 400),
        (format_request("PATCH /api/settings", body=" " * 17000), 413),
        (format_request("PATCH /api/settings", "Content-Length: 99999999999\r\n") + bytes(17000), 413),
        (format_request("PATCH /api/settings", body='{"a":' * 950 + "1" + "}" * 950), 400),
        (format_request("PATCH /api/settings", "Content-Encoding: gzip\r\n", "not gzip"), 400),
        (format_request("GET /api/recordings/%00"), 404),
    ],
    ids=["url", "header", "body", "content-length", "nesting", "encoding", "name"],
)
def test_request_beyond_limit_is_rejected(url, no_logged_tracebacks, request_bytes, status):
    with connect_client(url, request_bytes) as client:
        assert int(client.recv(20).split()[1]) == status


def test_stalled_downloads_are_closed_while_video_continues(rig, url, rig_directory, no_logged_tracebacks):
    with ExitStack() as stack:
        stack.callback((path := rig_directory / "recordings" / LARGE_RECORDING_NAME).unlink)
        stack.enter_context(path.open("wb")).truncate(64 << 20)
        video_client = stack.enter_context(
            connect_client(url, format_request("GET /api/video", UPGRADE_HEADERS))
        )
        assert b" 101 " in video_client.recv(20)
        for _ in range(server.MAX_OTHER_CONNECTIONS + 20):
            stack.enter_context(
                connect_client(url, format_request(f"GET /api/recordings/{LARGE_RECORDING_NAME}"))
            ).recv(1)
        wait_until(lambda: count_connections(url) == server.MAX_OTHER_CONNECTIONS + 1)
        status = send_request(f"{url}api/status")[1]
        assert status["outputs"]["monitor"]["clients"] == 1 and video_client.recv(1)
        wait_until(lambda: rig.status()["frames_fused"] > status["frames_fused"])
    wait_until(lambda: not count_connections(url))


def test_video_client_that_reads_nothing_is_disconnected(tmp_path, monkeypatch, no_logged_tracebacks):
    monkeypatch.setattr(server, "_IDLE_TIMEOUT_S", 0.5)
    monkeypatch.setattr(video, "_HEARTBEAT_S", 3600)  # so that a missed ping cannot close the connection
    with rtfuse.open_rig(write_rig(tmp_path, {"polar": SMALL_CAMERAS["polar"]}, monitor={"port": 0})) as rig:
        [url] = rig.urls
        with connect_client(url, format_request("GET /api/video?view=aolp", UPGRADE_HEADERS)) as video_client:
            assert b" 101 " in video_client.recv(20)
            wait_until(lambda: not count_connections(url))
        wait_until(
            lambda: send_request(f"{url}api/status")[1]["outputs"]["monitor"] == {"clients": 0, "views": []}
        )


def test_snapshots_are_serialized_and_excess_requests_get_429(rig, url, monkeypatch):
    unblock, render_calls = threading.Event(), []
    monkeypatch.setattr(
        rig.views, "render", lambda _, frame: (render_calls.append(1), unblock.wait(), frame.pixels)[2]
    )
    with ThreadPoolExecutor(MAX_SNAPSHOTS + 3) as clients:
        try:
            futures = [clients.submit(send_request, f"{url}api/snapshot") for _ in range(MAX_SNAPSHOTS + 3)]
            wait_until(lambda: render_calls and sum(future.done() for future in futures) == 3)
            assert len(render_calls) == 1 and send_request(f"{url}api/status")[0] == 200
        finally:
            unblock.set()
    assert sorted(future.result()[0] for future in futures) == [200] * MAX_SNAPSHOTS + [429] * 3


def test_aborted_requests_leak_no_clients_or_encoders(rig, url, no_logged_tracebacks):
    truncated_request = format_request("PATCH /api/settings", "Content-Length: 9\r\n") + b"{"
    for request_bytes in [
        truncated_request,
        format_request("GET /api/snapshot"),
        format_request("GET /api/video?view=pip", UPGRADE_HEADERS),
    ] * 20:
        with connect_client(url, request_bytes) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    wait_until(lambda: send_request(f"{url}api/snapshot")[0] == 200)
    wait_until(
        lambda: send_request(f"{url}api/status")[1]["outputs"]["monitor"] == {"clients": 0, "views": []}
    )


def test_handler_exception_is_logged_once(rig, url, monkeypatch, caplog):
    monkeypatch.setattr(server._http_log, "filters", [server._UniqueTracebackFilter()])
    monkeypatch.setattr(rig.views, "read", lambda *_: 1 / 0)
    assert [send_request(f"{url}api/readings")[0] for _ in range(3)] == [500] * 3
    assert caplog.text.count("ZeroDivisionError") == 1


SETTINGS_KEYS = [
    "picture",
    "thermal",
    "registration",
    "nudge",
    "level",
    "span",
    "isotherm",
    "x_px",
    "distance_m",
    "\ud800",
]
json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.dictionaries(st.sampled_from(SETTINGS_KEYS), inner, max_size=2) | st.lists(inner, max_size=2)
    ),
    max_leaves=4,
)
request_lines = st.tuples(
    st.sampled_from(
        [
            "PATCH /api/settings",
            "GET /api/readings?y=1&x=",
            "GET /api/recordings/",
            "GET /page/",
            "GET /?",
            "GET //",
        ]
    ),
    st.just("") | st.text("%0fF.-e/[é", max_size=8) | st.just("a" * 300),
).map("".join)
headers = st.tuples(
    st.sampled_from(["Range", "Origin", "Cookie", "Expect", "If-Range", "Transfer-Encoding", "X"]),
    st.text(st.characters(min_codepoint=32, max_codepoint=255), max_size=9),
).map(lambda header: "{}: {}\r\n".format(*header))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(request_lines, st.just("") | headers, json_values)
def test_arbitrary_request_never_causes_status_500(rig, url, no_logged_tracebacks, line, header, value):
    with (
        connect_client(url, format_request(line, header, json.dumps(value))) as client,
        suppress(ConnectionResetError),
    ):
        assert b" 500 " not in client.recv(20)
    assert next(iter(rig))
