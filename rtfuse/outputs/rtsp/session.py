"""One client's session. A slow client skips frames, and resumes with live video at a keyframe."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Sequence

from rtfuse.frame import Packet
from rtfuse.outputs.rtsp.rtp import RtpStream
from rtfuse.outputs.rtsp.transports import RtpTransport
from rtfuse.protocols import Reporter
from rtfuse.runtime.worker import KeyframeGate

_MAX_BACKLOG_S = 0.5
_REPORT_INTERVAL_S = 2.5
_KEYFRAME_REQUEST_INTERVAL_S = 5.0  # rate limit per client, since a keyframe costs every client bandwidth


class RtspSession:
    def __init__(
        self, transport: RtpTransport, reporter: Reporter, request_keyframe: Callable[[], None]
    ) -> None:
        self.id = secrets.token_hex(8)
        self.transport = transport
        self.rtp = RtpStream()
        self._reporter = reporter
        self._request_keyframe = request_keyframe
        self._gate: KeyframeGate | None = None
        self._backlog_empty_at_s = self._next_report_s = self._next_request_s = 0.0

    @property
    def is_playing(self) -> bool:
        return self._gate is not None

    def play(self) -> None:
        if not self.is_playing:
            self._gate = KeyframeGate(self._reporter, "rtsp.slow_client")
            self._backlog_empty_at_s = time.monotonic()
            self._request_keyframe()

    def pause(self) -> None:
        self._gate = None

    def request_keyframe_throttled(self) -> None:
        if time.monotonic() >= self._next_request_s:
            self._next_request_s = time.monotonic() + _KEYFRAME_REQUEST_INTERVAL_S
            self._request_keyframe()

    def send_frame(self, packet: Packet, payloads: Sequence[bytes]) -> None:
        if self._gate is None:
            return
        now_s = time.monotonic()
        if not self.transport.has_backlog:
            if now_s - self._backlog_empty_at_s > _MAX_BACKLOG_S and not self._gate.is_open:
                self.request_keyframe_throttled()
            self._backlog_empty_at_s = now_s
        if self._gate.admit_packet(packet, has_capacity=now_s - self._backlog_empty_at_s <= _MAX_BACKLOG_S):
            self.transport.send_rtp(self.rtp.build_packets(payloads, packet.captured_ns))
            if now_s >= self._next_report_s:
                self._next_report_s = now_s + _REPORT_INTERVAL_S
                self.transport.send_rtcp(self.rtp.build_sender_report())

    def send_bye(self) -> None:
        if self.is_playing:
            self.transport.send_rtcp(self.rtp.build_bye())
