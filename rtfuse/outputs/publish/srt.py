"""An SRT caller on the system's libsrt, which PyAV's wheels do not include."""

from __future__ import annotations

import ctypes
import errno
import socket
import struct
from contextlib import suppress
from urllib.parse import unquote, urlsplit

_LIBRARY_NAMES = ("libsrt-gnutls.so.1.5", "libsrt.so.1.5", "libsrt-gnutls.so.1.4", "libsrt.so.1.4")
_TEXT_OPTIONS = {"passphrase": 26, "streamid": 46}  # libsrt's SRT_SOCKOPT
_LATENCY_OPTION = 23
_MESSAGE_BYTES = 7 * 188


def _load_libsrt() -> ctypes.CDLL:
    for name in _LIBRARY_NAMES:
        with suppress(OSError):
            return ctypes.CDLL(name)
    raise OSError(errno.ENOENT, "libsrt is missing; install libsrt1.5-gnutls, or 1.4 on Ubuntu 22.04")


class SrtSocket:
    """A file-like SRT socket for an MPEG-TS muxer. Parses the URL's query as FFmpeg does. Raises OSError."""

    def __init__(self, url: str) -> None:
        self._srt = _load_libsrt()
        self._srt.srt_getlasterror_str.restype = ctypes.c_char_p
        self._srt.srt_startup()
        self._socket = self._check_result(self._srt.srt_create_socket())
        try:
            self._connect(url)
        except BaseException:
            self.close()
            raise

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _MESSAGE_BYTES):
            message = data[start : start + _MESSAGE_BYTES]
            self._check_result(self._srt.srt_send(self._socket, message, len(message)))

    def close(self) -> None:
        self._srt.srt_close(self._socket)

    def _connect(self, url: str) -> None:
        parts = urlsplit(url, allow_fragments=False)  # a stream id may start with "#!::"
        for name, _, value in (pair.partition("=") for pair in parts.query.split("&")):
            if name in _TEXT_OPTIONS:
                self._set_option(_TEXT_OPTIONS[name], unquote(value).encode())
            elif name == "latency":
                self._set_option(_LATENCY_OPTION, struct.pack("i", int(value) // 1000))
        family, *_, (host, port, *_) = socket.getaddrinfo(parts.hostname, parts.port)[0]
        header = struct.pack("H", family) + struct.pack("!H", port)
        packed_host = socket.inet_pton(family, str(host))
        address = header + (
            packed_host + bytes(8) if family == socket.AF_INET else bytes(4) + packed_host + bytes(4)
        )
        self._check_result(self._srt.srt_connect(self._socket, address, len(address)))

    def _set_option(self, option: int, value: bytes) -> None:
        self._check_result(self._srt.srt_setsockflag(self._socket, option, value, len(value)))

    def _check_result(self, result: int) -> int:
        if result < 0:
            raise OSError(errno.EIO, self._srt.srt_getlasterror_str().decode())
        return result
