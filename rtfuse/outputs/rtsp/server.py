"""The RTSP server: one thread and one event loop serve all clients."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from rtfuse.config.outputs import RtspConfig
from rtfuse.encode import h264
from rtfuse.frame import Packet
from rtfuse.outputs.access import Credentials, format_server_url, open_listener
from rtfuse.outputs.rtsp.connection import PATH, RtspConnection, RtspServerState
from rtfuse.outputs.rtsp.digest import DigestAuthenticator
from rtfuse.outputs.rtsp.messages import MAX_REQUEST_BYTES
from rtfuse.outputs.rtsp.rtp import packetise_frame
from rtfuse.outputs.rtsp.transports import UdpPorts, UdpTransport
from rtfuse.protocols import Reporter
from rtfuse.runtime.threads import ServerThread
from rtfuse.runtime.worker import KeyframeGate

MAX_IDLE_CONNECTIONS = 64

_MAX_QUEUED_PACKETS = 120
_TIMEOUT_CHECK_INTERVAL_S = 0.5


class RtspServer(ServerThread):
    """A `Sink[Packet]`. `url` is set on entering, and contains no credentials."""

    close_timeout_s = 0.15

    def __init__(
        self,
        config: RtspConfig,
        credentials: Credentials | None,
        reporter: Reporter,
        request_keyframe: Callable[[], None],
    ) -> None:
        super().__init__("rtsp", reporter)
        self._config = config
        self._credentials = credentials
        self._request_keyframe = request_keyframe
        self._gate = KeyframeGate(reporter, "rtsp.behind")
        self._queued_count = self._sent_count = 0

    def __enter__(self) -> RtspServer:
        config, credentials = self._config, self._credentials
        with ExitStack() as resources:
            self._listener = resources.enter_context(
                open_listener("rtsp", config.host, config.port, credentials)
            )
            ports = resources.enter_context(closing(UdpPorts(self._listener, config.udp_port)))
            self._resources = resources.pop_all()
        self.url = format_server_url("rtsp", self._listener, PATH)
        digest = DigestAuthenticator(credentials) if credentials else None
        self._state = RtspServerState(config, digest, ports, self._reporter, self._request_keyframe)
        return super().__enter__()

    def write(self, packet: Packet, /) -> None:
        if self._gate.admit_packet(
            packet, has_capacity=self._queued_count - self._sent_count < _MAX_QUEUED_PACKETS
        ):
            self._queued_count += 1
            self._call_in_loop(self._broadcast_packet, packet)

    def list_clients(self) -> list[dict[str, str]]:
        return [
            {
                "address": connection.peer[0],
                "transport": "udp" if isinstance(session.transport, UdpTransport) else "tcp",
            }
            for connection in self._state.connections.copy()
            if (session := connection.session) and session.is_playing
        ]

    def _run(self) -> None:
        with self._resources:
            super()._run()

    def _handle_callback_error(self, error: Exception) -> None:
        self._reporter.report_failure(error)

    async def _serve(self) -> None:
        server = await asyncio.start_server(
            self._accept_connection, sock=self._listener, limit=MAX_REQUEST_BYTES
        )
        self._loop.add_reader(self._state.ports.rtcp, self._read_rtcp)
        while await self._sleep_unless_stopped(_TIMEOUT_CHECK_INTERVAL_S):
            for connection in self._state.connections:
                connection.close_if_timed_out()
        server.close()
        for connection in self._state.connections:
            if connection.session:
                connection.session.send_bye()
            connection.close()

    async def _accept_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections, connection = self._state.connections, RtspConnection(self._state, writer)
        # Close the oldest idle connections, so that they cannot lock out new clients.
        idle_connections = [other for other in connections if other.session is None]
        for other in idle_connections[: 1 - MAX_IDLE_CONNECTIONS]:
            other.close()
        if connection.peer is None:  # reset before it was accepted
            connection.close()
            return
        connections.append(connection)
        try:
            await connection.serve_requests(reader)
        except Exception as error:
            self._reporter.report_failure(error)
        finally:
            connections.remove(connection)

    def _read_rtcp(self) -> None:
        with suppress(OSError):
            packet, sender = self._state.ports.rtcp.recvfrom(2048)
            for connection in self._state.connections:
                transport = connection.session and connection.session.transport
                if isinstance(transport, UdpTransport) and transport.rtcp_address[:2] == sender[:2]:
                    connection.handle_rtcp(packet)

    def _broadcast_packet(self, packet: Packet) -> None:
        self._sent_count += 1
        state = self._state
        state.latest_ns = packet.captured_ns
        if sessions := [connection.session for connection in state.connections if connection.session]:
            payloads = packetise_frame(packet.data)
            for session in sessions:
                session.send_frame(packet, payloads)
        if packet.keyframe:
            state.parameter_sets = h264.extract_parameter_sets(packet.data)
            state.parameter_sets_ready.set()
