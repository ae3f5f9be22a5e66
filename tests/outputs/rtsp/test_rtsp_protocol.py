"""RTSP parsing, RTP packetisation and Digest authentication, without sockets."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtfuse.encode import h264
from rtfuse.outputs.access import Credentials
from rtfuse.outputs.rtsp import rtp
from rtfuse.outputs.rtsp.digest import NONCE_LIFETIME_S, DigestAuthenticator
from rtfuse.outputs.rtsp.messages import RtspError, RtspRequest, TransportSpec, parse_transport
from tests.support.rtsp import make_digest_header, parse_rtsp_stream, reassemble_payloads

MESSAGE_TOKENS = [
    b"OPTIONS * RTSP/1.0",
    b"\r\n",
    b"\n",
    b"\r",
    b"CSeq: 1",
    b"Content-Length: ",
    b"3",
    b"$",
    b"\0",
    b"\xb2",
]
FRAGMENT_BYTES = rtp.MAX_PAYLOAD_BYTES - 2


def parse_messages(data):
    return parse_rtsp_stream(data)[0]


@given(st.lists(st.sampled_from(MESSAGE_TOKENS) | st.binary(max_size=4), max_size=12).map(b"".join))
def test_arbitrary_bytes_never_put_line_break_in_header(noise):
    for message in parse_messages(
        b"OPTIONS * RTSP/1.0\r\nCSeq: 1\r\nRequire: " + noise + b"\r\n\r\n" + noise
    ):
        if isinstance(message, RtspRequest):
            assert not set("".join(message.headers.values())) & set("\r\n\0")


def test_bodies_and_interleaved_packets_are_framed_correctly():
    first, packet, last = parse_messages(
        b"\r\nSET_PARAMETER * RTSP/1.0\r\ncseq:1\r\nContent-Length: 3\r\n\r\n$ab"
        b"$\1\0\2hiPLAY /x RTSP/1.0\nCSeq: 2\n\n"
    )
    assert (first.method, packet, last.uri, last.headers["cseq"]) == ("SET_PARAMETER", b"hi", "/x", "2")


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("RTP/AVP/TCP;unicast", TransportSpec(True, 0, 1)),
        ("RTP/AVP/TCP;interleaved=4-5;mode=PLAY", TransportSpec(True, 4, 5)),
        (
            'RTP/AVP;multicast, RTP/AVP/UDP; unicast; client_port=5000;mode="play"',
            TransportSpec(False, 5000, 5001),
        ),
        ("RTP/AVP;unicast;client_port=53-54", None),
        ("RTP/AVP;unicast;client_port=65535", None),
        ("RTP/AVP/TCP;interleaved=255-256", None),
        ("RTP/AVP/TCP;mode=record", None),
        ("RTP/SAVP;client_port=5000-5001", None),
        ("", None),
    ],
)
def test_parse_transport_selects_first_supported_offer(header, expected):
    if expected:
        assert parse_transport(header) == expected
    else:
        with pytest.raises(RtspError, match="461"):
            parse_transport(header)


@given(
    st.lists(
        st.sampled_from(
            [1, 2, FRAGMENT_BYTES + 1, FRAGMENT_BYTES + 2, FRAGMENT_BYTES + 3, 2 * FRAGMENT_BYTES + 1]
        )
        | st.integers(1, 9000)
    )
)
def test_payloads_fit_size_limit_and_reassemble(lengths):
    units = [b"\x65" + bytes(1 + index % 250 for index in range(length - 1)) for length in lengths]
    payloads = rtp.packetise_frame(b"".join(b"\0\0\1" + unit for unit in units))
    assert all(len(payload) <= rtp.MAX_PAYLOAD_BYTES for payload in payloads)
    assert h264.split_nal_units(reassemble_payloads(payloads)) == units
    end_fragment_count = sum(payload[0] & 0x1F == 28 and bool(payload[1] & 0x40) for payload in payloads)
    assert end_fragment_count == sum(length > rtp.MAX_PAYLOAD_BYTES for length in lengths)


def test_sequence_numbers_and_timestamps_wrap():
    stream, year_ns = rtp.RtpStream(), 365 * 86400 * 10**9
    stream.sequence = 65535
    first, second = (
        struct.unpack_from("!BBHI", packet) for packet in stream.build_packets([b"a", b"b"], year_ns)
    )
    assert (first[1:3], second[1:3]) == ((96, 65535), (128 + 96, 0))
    assert (stream.compute_timestamp(year_ns + 10**9) - first[3]) % 2**32 == 90_000


@given(st.binary(max_size=40))
def test_picture_loss_indication_is_found_in_compound_packet(trailing_bytes):
    report = b"\x80\xc9\0\1abcd"
    assert not rtp.is_keyframe_request(report)
    assert rtp.is_keyframe_request(report + b"\x81\xce\0\2abcdefgh" + trailing_bytes)
    assert rtp.is_keyframe_request(trailing_bytes) in (True, False)


def test_digest_is_bound_to_method_and_address_and_expires():
    now_s = [0]
    digest = DigestAuthenticator(Credentials("rtfuse", 'pä"ss'), lambda: now_s[0])
    challenge = digest.make_challenge("127.0.0.1")
    authorization = make_digest_header("rtfuse", 'pä"ss', challenge, "DESCRIBE", "/fused")
    assert digest.verify_authorization("DESCRIBE", authorization, "127.0.0.1")
    assert not digest.verify_authorization("SETUP", authorization, "127.0.0.1")
    assert not digest.verify_authorization("DESCRIBE", authorization, "127.0.0.2")
    assert not digest.verify_authorization(
        "DESCRIBE", make_digest_header("x", 'pä"ss', challenge, "DESCRIBE", "/"), "127.0.0.1"
    )
    now_s[0] = 2 * NONCE_LIFETIME_S
    assert not digest.verify_authorization("DESCRIBE", authorization, "127.0.0.1")


@given(st.text(st.characters(max_codepoint=255)))
def test_arbitrary_authorization_is_rejected(text):
    assert not DigestAuthenticator(Credentials("rtfuse", "secret")).verify_authorization(
        "PLAY", f"Digest {text}", "127.0.0.1"
    )
