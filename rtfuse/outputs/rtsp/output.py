"""The `[rtsp]` output."""

from __future__ import annotations

from contextlib import ExitStack

from rtfuse.config.outputs import RtspConfig
from rtfuse.outputs.access import Credentials, check_exposure
from rtfuse.outputs.base import Output
from rtfuse.outputs.controls import Json
from rtfuse.outputs.rtsp.server import RtspServer


class RtspOutput(Output[RtspConfig]):
    @classmethod
    def check(cls, config: RtspConfig, credentials: Credentials | None) -> None:
        check_exposure("rtsp", config.host, credentials)

    def open(self, stack: ExitStack) -> None:
        context, channels = self._context, self._context.channels
        self.server = RtspServer(
            self._config, context.credentials, context.reporter, channels.request_keyframe
        )
        self.url = stack.enter_context(self.server).url
        channels.packets.subscribe(self.server.write)

    def get_status(self) -> Json:
        return {"rtsp": {"url": self.url, "clients": self.server.list_clients()}}
