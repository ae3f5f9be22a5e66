"""Fuzzing of the real RTSP server, while another client plays and must not be affected."""

import socket
from contextlib import suppress
from itertools import accumulate

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.netns import enter_private_network
from tests.support.outputs import open_live_rig
from tests.support.rtsp import RtspClient, parse_rtsp_stream
from tests.support.waiting import wait_until

METHODS = ["SETUP", "PLAY", "PAUSE", "TEARDOWN", "DESCRIBE", "OPTIONS", "GET_PARAMETER", "RECORD"]
URLS = ["rtsp://box/fused", "/fused/video", "rtsps://[::1]:9/fused/?a=%", "*"]
TRANSPORTS = [
    "RTP/AVP/TCP",
    "RTP/AVP/TCP;interleaved=255-0",
    "RTP/AVP;client_port=5000-5001",
    "RTP/AVP;client_port=99999,RTP/AVP/TCP;interleaved=7-7",
]
HEADER_NAMES = ["Session", "Transport", "Require", "Authorization", "Range", "X"]
TEXT = st.text(st.characters(min_codepoint=32, max_codepoint=126), max_size=20)

requests = st.tuples(
    st.sampled_from(METHODS),
    st.sampled_from(URLS),
    st.fixed_dictionaries({"Transport": st.sampled_from(TRANSPORTS)})
    | st.dictionaries(st.sampled_from(HEADER_NAMES), TEXT, max_size=2),
    st.booleans(),
)
packets = st.tuples(st.integers(0, 255), st.binary(max_size=24) | st.just(b"\x81\xce\0\2abcdefgh")).map(
    lambda channel_and_payload: (
        b"$%c\0%c%s" % (channel_and_payload[0], len(channel_and_payload[1]), channel_and_payload[1])
    )
)
non_requests = packets | st.sampled_from([b"\r\n", b"\n" * 5, b"$\0\xff\xff" + bytes(65535)])


@pytest.fixture(scope="module")
def rig():
    """Runs in a private network namespace, because a corrupted request may ask for video at any port."""
    with (
        enter_private_network(),
        open_live_rig(rtsp={"port": 0}) as live_rig,
        RtspClient(live_rig.outputs.urls[0]) as playing_client,
    ):
        playing_client.play()
        yield live_rig
        assert len(playing_client.read_numbers(5)) == 5


def assert_no_leaked_connection(rig):
    wait_until(lambda: len(rig.outputs["rtsp"].server._state.connections) == 1 or rig.health.failure)
    assert rig.health.failure is None
    assert len(rig.outputs["rtsp"].server.list_clients()) == 1


@given(st.lists(requests | non_requests, max_size=12))
def test_each_request_is_answered_and_only_playing_session_is_listed(rig, messages):
    session, is_playing = None, False
    with RtspClient(rig.outputs.urls[0]) as client:
        for message in messages:
            if isinstance(message, bytes):
                client.socket.sendall(message)
                continue
            method, url, headers, include_session = message
            status, reply = client.send_request(
                method, url, **headers | ({"Session": session} if session and include_session else {})
            )
            assert reply["CSeq"] == "7"
            if status == 200:
                assert session or method not in ("PLAY", "PAUSE")
                session = reply.get("Session")
                is_playing = method == "PLAY" or (is_playing and method not in ("SETUP", "PAUSE", "TEARDOWN"))
            assert len(rig.outputs["rtsp"].server.list_clients()) == 1 + is_playing
    assert_no_leaked_connection(rig)


def serialize_message(message):
    if isinstance(message, bytes):
        return message
    method, url, headers, has_body = message
    lines = [f"{method} {url} RTSP/1.0", "CSeq: 1", *map(": ".join, headers.items())]
    return "\r\n".join([*lines, f"Content-Length: {2 * has_body}", "", "ab" * has_body]).encode()


def read_response_heads(client):
    """Read until the server disconnects, and return each response's status code and CSeq (None if absent)."""
    heads = []
    with suppress(ConnectionResetError):
        while response := client.read_response():
            status, headers = response
            heads.append((status, headers.get("CSeq")))
    return heads


@given(
    st.lists(requests | packets, min_size=1, max_size=6),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4)), max_size=4),
)
@example([("OPTIONS", "*", {}, False)] * 2, [])
@example([("OPTIONS", "*", {}, False)] * 2, [(0.5, 1, b"?")])
def test_corrupted_stream_gets_one_response_per_request_and_then_an_error(rig, messages, edits):
    chunks = [serialize_message(message) for message in messages]
    data = b"".join(chunks)
    intact_length = len(data)
    for fraction, length, replacement in edits:
        offset = int(fraction * len(data))
        data, intact_length = (
            data[:offset] + replacement + data[offset + length :],
            min(intact_length, offset),
        )
    with RtspClient(rig.outputs.urls[0]) as client:
        client.socket.sendall(data)
        client.socket.shutdown(socket.SHUT_WR)
        heads = read_response_heads(client)

    parsed_messages, error_status = parse_rtsp_stream(data)
    expected_cseqs = [
        message.headers["cseq"] for message in parsed_messages if not isinstance(message, bytes)
    ]
    assert [cseq for _, cseq in heads[: len(expected_cseqs)]] == expected_cseqs
    assert heads[len(expected_cseqs) :] == ([(error_status, None)] if error_status else [])
    # A lower bound that does not depend on the server's own parser.
    end_offsets = accumulate(map(len, chunks))
    intact_messages = [
        message for message, end in zip(messages, end_offsets, strict=True) if end <= intact_length
    ]
    assert len(expected_cseqs) >= sum(not isinstance(message, bytes) for message in intact_messages)
    assert_no_leaked_connection(rig)
