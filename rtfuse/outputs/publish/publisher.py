"""The sink that publishes to one server. It retries until the rig stops, and resumes at live video."""

from __future__ import annotations

import json
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import av

from rtfuse.config.outputs import PUBLISH_FORMATS, PublishConfig
from rtfuse.config.secrets import get_url_origin, insert_url_password
from rtfuse.errors import InputError
from rtfuse.frame import Packet
from rtfuse.outputs.publish import ipc
from rtfuse.protocols import Reporter
from rtfuse.runtime.worker import KeyframeGate, QueueWorker

_QUEUE_BYTES = 16 << 20
_MAX_DELAY_S = 1.0
_RETRY_INTERVAL_S = 1.0
_STABLE_CONNECTION_S = 1.0  # a server may accept the first packets and then disconnect

_MUXER_OPTIONS = {
    "rtsp": {"rtsp_transport": "tcp", "pkt_size": "1400"},
    "flv": {"flvflags": "no_duration_filesize", "tcp_nodelay": "1"},
    "mpegts": {},
}


def can_verify_rtmps() -> bool:
    """Return whether PyAV verifies rtmps certificates. Before 18.1.1 it ignores `tls_verify`."""
    return [int(number) for number in re.findall(r"\d+", av.__version__)] >= [18, 1, 1]


def build_uplink_arguments(config: PublishConfig) -> dict[str, object]:
    """Return the arguments of the sender's `Uplink`. They contain the password: never put them in argv."""
    scheme = config.url.partition(":")[0]
    muxer = PUBLISH_FORMATS[scheme]
    options = {**_MUXER_OPTIONS[muxer], "flush_packets": "1"}
    if scheme in ("rtsps", "rtmps"):
        options["tls_verify"] = "1"
    if scheme == "rtmps" and not can_verify_rtmps():
        raise InputError(
            f"PyAV {av.__version__} cannot check an rtmps server; upgrade it, or publish by rtsps"
        )
    if config.ca_file:
        if not config.ca_file.is_file():
            raise InputError(f"{config.ca_file} is not a file; check ca_file under [[publish]]")
        options["ca_file"] = str(config.ca_file.absolute())
    return {"url": insert_url_password(config.url, config), "muxer": muxer, "options": options}


class _SenderProcess:
    def __init__(self, uplink_arguments: dict[str, object]) -> None:
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "rtfuse.outputs.publish.sender"],
                stdin=child_socket.fileno(),
                stdout=child_socket.fileno(),
                stderr=subprocess.DEVNULL,  # a traceback could show the password
                start_new_session=True,
                cwd="/",  # so that nothing is imported from the user's working directory
            )
        self._replies = self._socket.makefile("rb")
        self._socket.sendall(json.dumps(uplink_arguments).encode() + b"\n")

    def send_packet(self, packet: Packet) -> bytes:
        """Send `packet` and return the sender's reply line, which is empty if the process has exited."""
        with suppress(OSError):
            self._socket.sendall(ipc.pack_packet(packet))
            return self._replies.readline()
        return b""

    def close(self) -> int:
        self._replies.close()
        self._socket.close()
        return self.process.wait()


class Publisher(QueueWorker[tuple[Packet, float]]):
    """A `Sink[Packet]`. `name` is the name of its alarm and the prefix of its drop reason."""

    def __init__(
        self, config: PublishConfig, reporter: Reporter, request_keyframe: Callable[[], None], name: str
    ) -> None:
        super().__init__(name, reporter, _QUEUE_BYTES)
        self._server = get_url_origin(config.url)
        self._uplink_arguments = build_uplink_arguments(config)
        self._request_keyframe = request_keyframe
        self._enqueue_gate = KeyframeGate(reporter, f"{name}.unsent")
        self._send_gate = KeyframeGate(reporter, f"{name}.unsent")
        self._sender: _SenderProcess | None = None
        self._connected_at_s: float | None = None
        self._reported_errors: set[str] = set()
        self._retry_at_s = 0.0

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__()
        if sender := self._sender:
            sender.process.kill()

    def write(self, packet: Packet, /) -> None:
        if self._enqueue_gate.admit_packet(packet, self._has_capacity(len(packet.data))):
            self._enqueue_job((packet, time.monotonic()), len(packet.data))

    def get_status(self) -> dict[str, object]:
        return {
            "server": self._server,
            "connected": self._connected_at_s is not None and not self._reported_errors,
        }

    def _process_job(self, job: tuple[Packet, float], /) -> None:
        packet, queued_s = job
        is_recent = queued_s >= max(self._retry_at_s, time.monotonic() - _MAX_DELAY_S)
        if self._is_closing and self._connected_at_s is None:
            return
        if not self._send_gate.admit_packet(packet, has_capacity=is_recent):
            return
        if error_message := self._send_packet(packet):
            self._send_gate.admit_packet(packet, has_capacity=False)
            self._connected_at_s, self._retry_at_s = None, time.monotonic() + _RETRY_INTERVAL_S
            self._report_error(error_message)
        elif self._connected_at_s is None:
            self._connected_at_s = time.monotonic()
            self._request_keyframe()  # packets queued while connecting may be too old to send
        elif self._reported_errors and time.monotonic() - self._connected_at_s > _STABLE_CONNECTION_S:
            self._reported_errors.clear()
            self._reporter.clear_alarm(self._name)

    def _report_error(self, error_message: str) -> None:
        """Raise the alarm once per distinct error in an outage, so that retries do not fill the log."""
        if error_message not in self._reported_errors and not self._is_closing:
            self._reported_errors.add(error_message)
            self._reporter.raise_alarm(
                self._name, f"cannot publish to {self._server}: {error_message}; still trying"
            )

    def _send_packet(self, packet: Packet) -> str | None:
        """Send `packet` through the sender process, and return an error message or None."""
        try:
            self._sender = self._sender or _SenderProcess(self._uplink_arguments)
        except OSError as error:
            return f"no process could be started ({error.strerror})"
        if reply := self._sender.send_packet(packet):
            return None if reply == ipc.SENT else reply.decode(errors="replace").strip()
        exit_code, self._sender = self._sender.close(), None
        return (
            "it does not respond"
            if exit_code == -signal.SIGALRM
            else f"the sender exited with status {exit_code}"
        )

    def _finalize(self) -> None:
        if self._sender:
            self._sender.close()
