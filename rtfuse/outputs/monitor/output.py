"""The `[monitor]` output."""

from __future__ import annotations

from contextlib import ExitStack

from rtfuse.config.operator import MonitorConfig
from rtfuse.outputs.access import Credentials, check_exposure
from rtfuse.outputs.base import Output
from rtfuse.outputs.encoder import EncoderOutput
from rtfuse.outputs.monitor.api import MonitorApi
from rtfuse.outputs.monitor.server import MonitorServer
from rtfuse.outputs.monitor.video import VideoFeeds
from rtfuse.outputs.record.output import RecordOutput


class MonitorOutput(Output[MonitorConfig]):
    @classmethod
    def check(cls, config: MonitorConfig, credentials: Credentials | None) -> None:
        check_exposure("monitor", config.host, credentials)

    def open(self, stack: ExitStack) -> None:
        config, context = self._config, self._context
        controls, outputs = context.controls, context.preceding_outputs
        encoder_output, record_output = outputs.find_output(EncoderOutput), outputs.find_output(RecordOutput)
        assert encoder_output is not None  # `[encoder]` has a default, so it is always enabled
        feeds = VideoFeeds(encoder_output.encoder, controls.views, context.reporter, config.max_clients)
        api = MonitorApi(
            lambda: controls.get_status(outputs.get_status()),
            controls.settings,
            controls.views,
            feeds,
            record_output.recorder if record_output else None,
        )
        server = MonitorServer(config, context.credentials, api, feeds, context.reporter)
        self.url = stack.enter_context(server).url
        context.channels.fused_frames.subscribe(api.write)
        context.channels.fused_frames.subscribe(feeds.write)
