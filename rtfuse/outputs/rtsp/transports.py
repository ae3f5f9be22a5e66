"""RTP transports over interleaved TCP and over UDP. Neither blocks."""

from __future__ import annotations

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from rtfuse.errors import InputError
from rtfuse.outputs.rtsp.messages import TransportSpec

_TCP_NOTSENT_LOWAT = 25  # the Linux value; some Python builds lack the constant
_MAX_UNSENT_BYTES = 64 << 10
_BURST_PACKETS = 32
_BURST_INTERVAL_S = 0.001


class RtpTransport(Protocol):
    @property
    def description(self) -> str:
        """The value of the Transport response header."""

    @property
    def has_backlog(self) -> bool:
        """Whether earlier packets are still unsent."""

    def send_rtp(self, packets: Sequence[bytes]) -> None: ...

    def send_rtcp(self, packet: bytes) -> None: ...

    def close(self) -> None: ...


class TcpTransport:
    """RTP interleaved on the RTSP connection."""

    def __init__(self, writer: asyncio.StreamWriter, spec: TransportSpec) -> None:
        self.description = f"RTP/AVP/TCP;unicast;interleaved={spec.rtp}-{spec.rtcp}"
        self._transport = writer.transport
        self._spec = spec
        # Otherwise the kernel buffers megabytes for a stalled client, which then plays stale video.
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)

    @property
    def has_backlog(self) -> bool:
        return self._transport.get_write_buffer_size() > 0

    def send_rtp(self, packets: Sequence[bytes]) -> None:
        self._write_interleaved(self._spec.rtp, packets)

    def send_rtcp(self, packet: bytes) -> None:
        self._write_interleaved(self._spec.rtcp, [packet])

    def close(self) -> None:
        """Do nothing: the connection stays open for further requests."""

    def _write_interleaved(self, channel: int, packets: Sequence[bytes]) -> None:
        if not self._transport.is_closing():
            framed = (struct.pack("!cBH", b"$", channel, len(packet)) + packet for packet in packets)
            self._transport.write(b"".join(framed))


class UdpPorts:
    """The server's UDP sockets: RTP on an even port, and RTCP on the next."""

    def __init__(self, listener: socket.socket, port: int | None) -> None:
        self._family, self._host = listener.family, listener.getsockname()[0]
        for _ in range(1 if port else 100):
            with suppress(OSError):
                self.rtp, self.rtcp = self._bind_pair(port or self._pick_even_port())
                self.port: int = self.rtp.getsockname()[1]
                return
        raise InputError(f"cannot bind the UDP ports from {port or 'any'}; change udp_port under [rtsp]")

    def close(self) -> None:
        self.rtp.close()
        self.rtcp.close()

    def _pick_even_port(self) -> int:
        with socket.socket(self._family, socket.SOCK_DGRAM) as probe:
            probe.bind((self._host, 0))
            return int(probe.getsockname()[1]) & ~1

    def _bind_pair(self, port: int) -> list[socket.socket]:
        with ExitStack() as resources:
            pair = [resources.enter_context(socket.socket(self._family, socket.SOCK_DGRAM)) for _ in range(2)]
            # Shared with each `UdpTransport`.
            pair[0].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
            for offset, udp_socket in enumerate(pair):
                udp_socket.bind((self._host, port + offset))
                udp_socket.setblocking(False)
            resources.pop_all()
        return pair


class UdpTransport:
    """Sends RTP over UDP in short bursts, because a whole keyframe would overflow the client's socket.

    Each transport has its own socket, so that packets for an unreachable client do not block the others.
    """

    def __init__(self, writer: asyncio.StreamWriter, spec: TransportSpec, ports: UdpPorts) -> None:
        local, peer = writer.get_extra_info("sockname"), writer.get_extra_info("peername")
        self._socket = socket.socket(ports.rtp.family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        self._socket.bind((local[0], ports.port, *local[2:]))
        server_ports = f"{ports.port}-{ports.port + 1}"
        self.description = f"RTP/AVP;unicast;client_port={spec.rtp}-{spec.rtcp};server_port={server_ports}"
        self.rtcp_address = (peer[0], spec.rtcp, *peer[2:])
        self._rtp_address = (peer[0], spec.rtp, *peer[2:])
        self._ports = ports
        self._pending_packets: deque[bytes] = deque()

    @property
    def has_backlog(self) -> bool:
        return bool(self._pending_packets)

    def send_rtp(self, packets: Sequence[bytes]) -> None:
        was_idle = not self._pending_packets
        self._pending_packets.extend(packets)
        if was_idle:
            self._send_burst()

    def send_rtcp(self, packet: bytes) -> None:
        with suppress(OSError):
            self._ports.rtcp.sendto(packet, self.rtcp_address)

    def close(self) -> None:
        self._pending_packets.clear()
        self._socket.close()

    def _send_burst(self) -> None:
        for _ in range(min(_BURST_PACKETS, len(self._pending_packets))):
            try:
                self._socket.sendto(self._pending_packets[0], self._rtp_address)
            except BlockingIOError:
                break
            except OSError:
                pass  # no route at present; UDP may lose packets
            self._pending_packets.popleft()
        if self._pending_packets:
            asyncio.get_running_loop().call_later(_BURST_INTERVAL_S, self._send_burst)
