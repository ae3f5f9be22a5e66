"""RTP and RTCP packets, and the SDP that describes them.

FFmpeg's packetiser numbers a single stream. Here a frame is packetised once and numbered per client, so that
a client that has skipped frames sees no gap in the sequence numbers.
"""

from __future__ import annotations

import base64
import secrets
import struct
import time
from collections.abc import Sequence

from rtfuse.encode import h264
from rtfuse.encode.mux import CLOCK_HZ, to_ticks

MAX_PAYLOAD_BYTES = 1360  # with all headers, this fits the 1420 bytes of a WireGuard tunnel even over IPv6
TRACK = "video"

_PAYLOAD_TYPE = 96
_FU_A_TYPE = 28
_SENDER_REPORT, _SOURCE_DESCRIPTION, _BYE, _FEEDBACK = 200, 202, 203, 206
_NTP_AT_1970_S = 2_208_988_800
_CANONICAL_NAME = b"\1\6rtfuse\0\0\0\0"
_HEADER = struct.Struct("!BBHII")


def packetise_frame(data: bytes) -> list[bytes]:
    """Split one access unit into RTP payloads of at most MAX_PAYLOAD_BYTES bytes."""
    payloads = []
    fragment_bytes = MAX_PAYLOAD_BYTES - 2
    for unit in h264.split_nal_units(data):
        if len(unit) <= MAX_PAYLOAD_BYTES:
            payloads.append(unit)
            continue
        for start in range(1, len(unit), fragment_bytes):
            start_end_bits = (start == 1) << 7 | (start + fragment_bytes >= len(unit)) << 6
            header = bytes((unit[0] & 0xE0 | _FU_A_TYPE, start_end_bits | h264.get_nal_type(unit)))
            payloads.append(header + unit[start : start + fragment_bytes])
    return payloads


def build_sdp(parameter_sets: Sequence[bytes]) -> str:
    """Return the SDP. Before the first keyframe `parameter_sets` is empty, and clients read them in-band."""
    format_parameters = "packetization-mode=1"
    if parameter_sets:
        encoded = b",".join(map(base64.b64encode, parameter_sets)).decode()
        format_parameters += (
            f";profile-level-id={h264.format_profile_level(parameter_sets[0])};sprop-parameter-sets={encoded}"
        )
    lines = (
        "v=0",
        "o=- 0 0 IN IP4 127.0.0.1",
        "s=rtfuse",
        "c=IN IP4 0.0.0.0",
        "t=0 0",
        "a=control:*",
        "a=range:npt=now-",
        f"m=video 0 RTP/AVP {_PAYLOAD_TYPE}",
        f"a=rtpmap:{_PAYLOAD_TYPE} H264/{CLOCK_HZ}",
        f"a=fmtp:{_PAYLOAD_TYPE} {format_parameters}",
        f"a=control:{TRACK}",
    )
    return "".join(f"{line}\r\n" for line in lines)


def is_keyframe_request(rtcp: bytes) -> bool:
    """Return whether a compound RTCP packet has a picture loss indication or a full intra request."""
    start = 0
    while start + 4 <= len(rtcp):
        first_byte, packet_type, word_count = struct.unpack_from("!BBH", rtcp, start)
        if packet_type == _FEEDBACK and first_byte & 0x1F in (1, 4):
            return True
        start += 4 + 4 * word_count
    return False


class RtpStream:
    """One client's SSRC, sequence numbers and timestamp offset."""

    def __init__(self) -> None:
        self.ssrc = secrets.randbits(32)
        self.sequence = secrets.randbits(15)
        self._timestamp_offset = secrets.randbits(31)
        self._packet_count = self._octet_count = 0

    def compute_timestamp(self, time_ns: int) -> int:
        return (to_ticks(time_ns) + self._timestamp_offset) % 2**32

    def build_packets(self, payloads: Sequence[bytes], captured_ns: int) -> list[bytes]:
        timestamp, packets = self.compute_timestamp(captured_ns), []
        for packet_number, payload in enumerate(payloads, 1):
            packet_type = (packet_number == len(payloads)) << 7 | _PAYLOAD_TYPE
            packets.append(_HEADER.pack(0x80, packet_type, self.sequence, timestamp, self.ssrc) + payload)
            self.sequence = (self.sequence + 1) % 2**16
        self._packet_count += len(payloads)
        self._octet_count += sum(map(len, payloads))
        return packets

    def build_sender_report(self) -> bytes:
        """Return an RTCP sender report, which maps RTP timestamps (capture times) to UTC."""
        ntp = ((time.time_ns() + _NTP_AT_1970_S * 10**9) << 32) // 10**9 % 2**64
        counts = (
            self.compute_timestamp(time.monotonic_ns()),
            self._packet_count % 2**32,
            self._octet_count % 2**32,
        )
        report = self._build_rtcp_packet(0, _SENDER_REPORT, struct.pack("!QIII", ntp, *counts))
        return report + self._build_rtcp_packet(1, _SOURCE_DESCRIPTION, _CANONICAL_NAME)

    def build_bye(self) -> bytes:
        return self.build_sender_report() + self._build_rtcp_packet(1, _BYE, b"")

    def _build_rtcp_packet(self, count: int, packet_type: int, body: bytes) -> bytes:
        return struct.pack("!BBHI", 0x80 | count, packet_type, len(body) // 4 + 1, self.ssrc) + body
