"""Live video for browsers: the rig's encoded output, or an on-demand encode of another view."""

from __future__ import annotations

import asyncio
import socket
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import WSCloseCode, web

from rtfuse.encode.encoder import Encoder
from rtfuse.encode.h264 import extract_parameter_sets, format_profile_level
from rtfuse.encode.mux import Mp4Muxer
from rtfuse.frame import FusedFrame, Packet
from rtfuse.outputs.controls import Views
from rtfuse.protocols import Reporter
from rtfuse.runtime.channels import Channel
from rtfuse.runtime.worker import KeyframeGate

_MAX_BACKLOG_NS = 500_000_000
_SEND_BUFFER_BYTES = 128 << 10  # a larger buffer would only add latency for a stalled client
_HEARTBEAT_S = 20.0


class _VideoClient:
    """Passes packets from the encoder's thread to one browser's asyncio task."""

    def __init__(self, encoder: Encoder, reporter: Reporter) -> None:
        self._encoder = encoder
        self._loop = asyncio.get_running_loop()
        self._gate = KeyframeGate(reporter, "monitor.slow_client")
        self._packets: deque[Packet] = deque()
        self._packet_event = asyncio.Event()

    def __enter__(self) -> _VideoClient:
        self._encoder.packets.subscribe(self.write)
        self._encoder.request_keyframe()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._encoder.packets.unsubscribe(self.write)

    def write(self, packet: Packet, /) -> None:
        with suppress(RuntimeError):  # the server has just closed
            self._loop.call_soon_threadsafe(self._enqueue_packet, packet)

    def _enqueue_packet(self, packet: Packet) -> None:
        packets = self._packets
        has_capacity = not packets or packet.captured_ns - packets[0].captured_ns < _MAX_BACKLOG_NS
        if self._gate.admit_packet(packet, has_capacity and (self._gate.is_open or not packets)):
            packets.append(packet)
            self._packet_event.set()
        elif not packets:
            self._encoder.request_keyframe()

    async def read_packet(self) -> Packet:
        while not self._packets:
            self._packet_event.clear()
            await self._packet_event.wait()
        return self._packets.popleft()


class VideoFeeds:
    def __init__(self, output_encoder: Encoder, views: Views, reporter: Reporter, max_clients: int) -> None:
        self.connections: set[web.RequestHandler] = set()
        self._output_encoder, self._views, self._reporter, self._max_clients = (
            output_encoder,
            views,
            reporter,
            max_clients,
        )
        self._view_encoders: dict[str, Encoder] = {}

    @property
    def encoded_views(self) -> list[str]:
        return list(self._view_encoders)

    def write(self, frame: FusedFrame) -> None:
        for encoder in tuple(self._view_encoders.values()):
            encoder.write(frame)

    async def serve_client(self, request: web.Request, view: str, as_mp4: bool) -> web.WebSocketResponse:
        websocket = web.WebSocketResponse(
            heartbeat=_HEARTBEAT_S, compress=False, max_msg_size=1024, timeout=1
        )
        await websocket.prepare(request)
        if len(self.connections) >= self._max_clients:
            close_reason = f"Too many clients: the limit is {self._max_clients}"
            await websocket.close(code=WSCloseCode.TRY_AGAIN_LATER, message=close_reason.encode())
            return websocket
        if connection := websocket.get_extra_info("socket"):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self.connections.add(request.protocol)
        try:
            async with self._subscribe_client(view) as client:
                sender = asyncio.create_task(self._send_packets(client, websocket, as_mp4))
                try:
                    async for _ in websocket:  # only reading detects a disconnect
                        pass
                finally:
                    sender.cancel()
        finally:
            self.connections.discard(request.protocol)
        return websocket

    @asynccontextmanager
    async def _subscribe_client(self, view: str) -> AsyncIterator[_VideoClient]:
        if view != "fused" and view not in self._view_encoders:
            render = partial(self._views.render, view)
            view_encoder = Encoder(self._output_encoder.config, self._reporter, Channel(), "monitor", render)
            self._view_encoders[view] = view_encoder.__enter__()
        encoder = self._view_encoders.get(view, self._output_encoder)
        try:
            with _VideoClient(encoder, self._reporter) as client:
                yield client
        finally:
            if view in self._view_encoders and not encoder.packets.has_subscribers:
                await asyncio.to_thread(self._view_encoders.pop(view).__exit__)

    @staticmethod
    async def _send_packets(client: _VideoClient, websocket: web.WebSocketResponse, as_mp4: bool) -> None:
        current_parameter_sets: list[bytes] = []
        muxer: Mp4Muxer | None = None
        with suppress(ConnectionError):
            while True:
                packet = await client.read_packet()
                if (
                    packet.keyframe
                    and (parameter_sets := extract_parameter_sets(packet.data)) != current_parameter_sets
                ):
                    current_parameter_sets = parameter_sets
                    muxer = Mp4Muxer(packet, fragment_ms=0) if as_mp4 else None
                    await websocket.send_json(
                        {"codec": f"avc1.{format_profile_level(current_parameter_sets[0])}"}
                    )
                if data := muxer.mux_packet(packet) if muxer else bytes([packet.keyframe]) + packet.data:
                    await websocket.send_bytes(data)
