"""The protocol on the socket between a publisher and its sender process.

The publisher sends one line of JSON and then packets. The sender replies to each packet with one line:
`SENT`, or an error message.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator

from rtfuse.frame import Packet

SENT = b"+\n"

_HEADER = struct.Struct("<Iq?HH")


def pack_packet(packet: Packet) -> bytes:
    return _HEADER.pack(len(packet.data), packet.captured_ns, packet.keyframe, *packet.size_wh) + packet.data


def read_packets(stream: io.BufferedIOBase) -> Iterator[Packet]:
    while len(header := stream.read(_HEADER.size)) == _HEADER.size:
        length, captured_ns, keyframe, width, height = _HEADER.unpack(header)
        if len(data := stream.read(length)) == length:
            yield Packet(data, captured_ns, keyframe, (width, height))
