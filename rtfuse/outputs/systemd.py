"""systemd readiness and watchdog notifications. Without NOTIFY_SOCKET, nothing is sent."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

_INTERVAL_S = 0.5
_MAX_STATUS_LENGTH = 500  # systemd discards a datagram over 4096 bytes, including its WATCHDOG=1


class SystemdNotifier:
    """Enter once the outputs are open. Call `notify_watchdog` only on progress, so a hang is detected."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        name = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + name[1:] if name.startswith("@") else name
        self._clock = clock
        self._next_notify_s = 0.0

    def __enter__(self) -> SystemdNotifier:
        self._send_message("READY=1")
        return self

    def notify_watchdog(self, status: str) -> None:
        """Reset the watchdog timer and set the text of `systemctl status`. Calls are rate-limited."""
        if (now_s := self._clock()) >= self._next_notify_s:
            self._next_notify_s = now_s + _INTERVAL_S
            # Systemd would parse a second line as a command.
            one_line = " ".join(status.replace("\0", " ").split())
            self._send_message(f"WATCHDOG=1\nSTATUS={one_line[:_MAX_STATUS_LENGTH]}")

    def __exit__(self, *exc_info: object) -> None:
        self._send_message("STOPPING=1")

    def _send_message(self, message: str) -> None:
        if self._address:
            # A busy systemd must not block the rig. A lost message is repeated after _INTERVAL_S.
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(_INTERVAL_S)
                sender.sendto(message.encode(errors="replace"), self._address)
