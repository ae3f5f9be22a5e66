"""The subprocess that sends packets to the server.

PyAV holds the GIL while it connects and ignores timeouts while it sends, so in the rig's process an
unresponsive server would stall the cameras. Here a SIGALRM timeout kills only this process.
"""

from __future__ import annotations

import io
import json
import os
import signal
from contextlib import ExitStack, closing, suppress

import av

from rtfuse.encode import h264
from rtfuse.encode.mux import VideoTrack
from rtfuse.frame import Packet
from rtfuse.outputs.publish import ipc
from rtfuse.outputs.publish.srt import SrtSocket

_SEND_TIMEOUT_S = 6


class Uplink:
    def __init__(self, url: str, muxer: str, options: dict[str, str]) -> None:
        self._url = url
        self._muxer = muxer
        self._options = options
        self._resources = ExitStack()
        self._track: VideoTrack | None = None
        self._parameter_sets: list[bytes] = []

    def send_packet(self, packet: Packet) -> None:
        """Send `packet`, connecting first if needed.

        It must be a keyframe at the start and after a failure.
        """
        if packet.keyframe and h264.extract_parameter_sets(packet.data) != self._parameter_sets:
            self.close()  # servers read the frame size only when the stream is announced
        if self._track is None:
            self._track = self._announce_stream(packet)
        self._track.write(packet)

    def _announce_stream(self, keyframe: Packet) -> VideoTrack:
        self._parameter_sets = h264.extract_parameter_sets(keyframe.data)
        output = self._resources.enter_context(closing(SrtSocket(self._url))) if self._is_srt else self._url
        container = av.open(output, "w", format=self._muxer, container_options=self._options)
        self._resources.enter_context(container)
        # RTMP sends the parameter sets in its header, and PyAV 17 can copy them only from another stream.
        with av.open(io.BytesIO(keyframe.data), "r", format="h264") as sample:
            container.add_stream_from_template(sample.streams.video[0], opaque=True)
        return VideoTrack(container, keyframe.captured_ns)

    def close(self) -> None:
        self._track = None
        with suppress(av.FFmpegError, OSError):
            self._resources.close()

    @property
    def _is_srt(self) -> bool:
        return self._muxer == "mpegts"


def main() -> None:
    # Systemd may signal the whole group; the parent stops this process.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with os.fdopen(0, "rb") as requests, os.fdopen(1, "wb", buffering=0) as replies:
        uplink = Uplink(**json.loads(requests.readline()))
        for packet in ipc.read_packets(requests):
            signal.alarm(_SEND_TIMEOUT_S)
            try:
                uplink.send_packet(packet)
                reply = ipc.SENT
            except (av.FFmpegError, OSError) as error:
                uplink.close()
                reply = f"{error.strerror}\n".encode()  # the full message would contain the URL
            signal.alarm(0)
            replies.write(reply)
        signal.alarm(_SEND_TIMEOUT_S)
        uplink.close()


if __name__ == "__main__":
    main()
