"""RTSP request parsing and response formatting."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass

MAX_REQUEST_BYTES = 8192

_REASONS = {
    200: "OK",
    400: "Bad Request",
    401: "Unauthorized",
    404: "Not Found",
    413: "Request Entity Too Large",
    451: "Parameter Not Understood",
    453: "Not Enough Bandwidth",
    454: "Session Not Found",
    455: "Method Not Valid in This State",
    461: "Unsupported Transport",
    501: "Not Implemented",
    505: "RTSP Version Not Supported",
    551: "Option Not Supported",
}


class RtspError(Exception):
    """Rejects a request with the RTSP error code `status`. `detail` is one line of ASCII for the user."""

    def __init__(self, status: int, headers: Mapping[str, str] | None = None, detail: str = "") -> None:
        super().__init__(status)
        self.status = status
        self.headers = headers or {}
        self.detail = detail


@dataclass(frozen=True, slots=True)
class RtspRequest:
    method: str
    uri: str
    version: str
    headers: Mapping[str, str]
    """Keyed by lower-case name. Values contain no control characters, so a response may echo them."""
    body_bytes: int


@dataclass(frozen=True, slots=True)
class TransportSpec:
    """A client's requested transport: `rtp` and `rtcp` are interleaved channels if `tcp`, else UDP ports."""

    tcp: bool
    rtp: int
    rtcp: int


def parse_request(head: str) -> RtspRequest:
    request_line, *lines = re.split(r"\r?\n", head.strip("\r\n"))
    request_match = re.fullmatch(r"([A-Z_]+) ([!-~]+) RTSP/(\d\.\d)", request_line)
    fields = [re.fullmatch(r"([!-9;-~]+):([\t -~\x80-\xff]*)", line) for line in lines]
    if not request_match or not all(fields):
        raise RtspError(400)
    headers = {field[1].lower(): field[2].strip() for field in fields if field}
    length = headers.get("content-length", "0")
    if not all(re.fullmatch(r"[0-9]{1,10}", number) for number in (length, headers.get("cseq", ""))):
        raise RtspError(400)
    if int(length) > MAX_REQUEST_BYTES:
        raise RtspError(413)
    return RtspRequest(request_match[1], request_match[2], request_match[3], headers, int(length))


async def read_message(reader: asyncio.StreamReader) -> RtspRequest | bytes:
    """Read the next request or interleaved packet. After an `RtspError` the stream is out of sync."""
    while (head := await reader.readexactly(1)) in b"\r\n":
        pass
    if head == b"$":
        return await reader.readexactly(int.from_bytes((await reader.readexactly(3))[1:], "big"))
    while not head.endswith((b"\n\r\n", b"\n\n")):
        try:
            head += await reader.readuntil(b"\n")
        except asyncio.LimitOverrunError:
            raise RtspError(413) from None
        if len(head) > MAX_REQUEST_BYTES:
            raise RtspError(413)
    request = parse_request(head.decode("latin-1"))
    await reader.readexactly(request.body_bytes)
    return request


def parse_transport(header: str) -> TransportSpec:
    """Return the first supported offer. `destination` is ignored: video goes only to the requester."""
    for offer in header.lower().split(","):
        profile, *options = (part.strip() for part in offer.split(";"))
        values = dict(option.partition("=")[::2] for option in options)
        if "multicast" in values or values.get("mode", "play").strip('"') != "play":
            continue
        tcp = profile == "rtp/avp/tcp"
        pair = values.get("interleaved", "0-1") if tcp else values.get("client_port", "")
        numbers = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", pair)
        if numbers and (tcp or profile in ("rtp/avp", "rtp/avp/udp")):
            rtp, rtcp = int(numbers[1]), int(numbers[2] or int(numbers[1]) + 1)
            if all(number in (range(256) if tcp else range(1024, 65536)) for number in (rtp, rtcp)):
                return TransportSpec(tcp, rtp, rtcp)
    raise RtspError(461)


def format_response(
    status: int, cseq: str | None, headers: Mapping[str, str], body: str = "", reason: str = ""
) -> bytes:
    fields = {"CSeq": cseq, "Server": "rtfuse", **headers, "Content-Length": len(body) or None}
    lines = (f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
    return f"RTSP/1.0 {status} {reason or _REASONS[status]}\r\n{''.join(lines)}\r\n{body}".encode("latin-1")


def format_error(error: RtspError, cseq: str | None) -> bytes:
    """Format `error`. Its detail is both the body and the reason phrase, which some players show."""
    headers = {**error.headers, "Content-Type": "text/plain"} if error.detail else error.headers
    return format_response(error.status, cseq, headers, body=error.detail, reason=error.detail)
