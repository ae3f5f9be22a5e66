"""A minimal RTSP client for requests that real players do not send, and a MediaMTX launcher."""

import asyncio
import hashlib
import json
import re
import socket
import struct
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from rtfuse.frame import Packet
from rtfuse.outputs.rtsp.messages import RtspError, read_message
from tests.support.outputs import decode_packets, read_image_number
from tests.support.requirements import require_program
from tests.support.waiting import wait_until


def make_digest_header(user, password, challenge, method, uri):
    def hash_md5(*parts):
        return hashlib.md5(":".join(parts).encode()).hexdigest()

    realm, nonce = (re.search(f'{name}="(.*?)"', challenge)[1] for name in ("realm", "nonce"))
    response = hash_md5(hash_md5(user, realm, password), nonce, hash_md5(method, uri))
    return f'Digest username="{user}", realm="{realm}", nonce="{nonce}", uri="{uri}", response="{response}"'


def reassemble_payloads(payloads):
    """Return the Annex B byte stream that the RTP payloads carry."""
    data = b""
    for payload in payloads:
        if payload[0] & 0x1F != 28:
            data += b"\0\0\0\1" + payload
        elif payload[1] & 0x80:
            data += b"\0\0\0\1" + bytes([payload[0] & 0xE0 | payload[1] & 0x1F]) + payload[2:]
        else:
            data += payload[2:]
    return data


def parse_rtsp_stream(data):
    """Return the messages that the server's parser reads from `data`, and its error status or None."""

    async def read_messages():
        reader, messages = asyncio.StreamReader(), []
        reader.feed_data(data)
        reader.feed_eof()
        try:
            while True:
                messages.append(await read_message(reader))
        except asyncio.IncompleteReadError:
            return messages, None
        except RtspError as error:
            return messages, error.status

    return asyncio.run(read_messages())


class RtspClient:
    def __init__(self, url, receive_bytes=None):
        self.url = url
        self.socket = socket.socket()
        if receive_bytes:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
        self.socket.settimeout(30)
        self.socket.connect((urlsplit(url).hostname, urlsplit(url).port))
        self.file = self.socket.makefile("rb")
        self.rtcp, self.sequences = [], []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.file.close()
        self.socket.close()

    def send_request(self, method, url=None, **headers):
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return self.send_raw(f"{method} {url or self.url} RTSP/1.0\r\nCSeq: 7\r\n{lines}\r\n".encode())

    def send_raw(self, raw):
        """Send `raw` and return the response's status code and headers. The key `body` holds the body."""
        self.socket.sendall(raw)
        return self.read_response()

    def read_response(self):
        """Skip interleaved packets and read one response. Returns None if the server has disconnected."""
        while (first_byte := self.file.peek(1)[:1]) == b"$":
            self._read_interleaved()
        if not first_byte:
            return None
        status, headers = int(self.file.readline().split()[1]), {}
        while line := self.file.readline().decode().strip():
            name, _, headers[name] = line.partition(": ")
        return status, {**headers, "body": self.file.read(int(headers.get("Content-Length", 0))).decode()}

    def play(self, transport="RTP/AVP/TCP;unicast;interleaved=0-1"):
        status, reply = self.send_request("SETUP", f"{self.url}/video", Transport=transport)
        assert status == 200
        assert self.send_request("PLAY", Session=reply["Session"])[0] == 200
        return reply

    def read_packet(self):
        """Read the next access unit."""
        payloads = []
        while True:
            channel, packet = self._read_interleaved()
            if channel == 0:
                self.sequences.append(int.from_bytes(packet[2:4], "big"))
                payloads.append(packet[12:])
                if packet[1] & 0x80:
                    return Packet(reassemble_payloads(payloads), 0, payloads[0][0] & 0x1F == 7, (0, 0))

    def read_numbers(self, frame_count):
        frames = decode_packets([self.read_packet() for _ in range(frame_count)])
        return [read_image_number(frame.to_ndarray(format="gray")) for frame in frames]

    def read_to_end(self):
        with suppress(ConnectionResetError, struct.error):
            while True:
                self._read_interleaved()

    def _read_interleaved(self):
        _, channel, length = struct.unpack("!cBH", self.file.read(4))
        packet = self.file.read(length)
        if channel == 1:
            self.rtcp.append(packet)
        return channel, packet


def get_mediamtx_path(name):
    """Return MediaMTX's description of the path `name` if it has video, otherwise None."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(f"http://127.0.0.1:9997/v3/paths/get/{name}", timeout=5) as reply:
        path = json.load(reply)
        return path if path["ready"] and path["bytesReceived"] else None


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_mediamtx(directory, **settings):
    """Run MediaMTX. It listens on its default ports, so start it inside `private_network`."""
    settings = {"api": True, "hls": False, "webrtc": False, "paths": {"all_others": {}}, **settings}
    (directory / "mediamtx.yml").write_text(json.dumps(settings))
    with subprocess.Popen([require_program("mediamtx"), "mediamtx.yml"], cwd=directory) as process:
        try:
            wait_until(lambda: _is_listening(9997))
            yield process
        finally:
            process.kill()
