"""The `[encoder]` output, which encodes the `fused_frames` channel into the `packets` channel."""

from __future__ import annotations

import logging
from contextlib import ExitStack

from rtfuse.config.outputs import EncoderConfig
from rtfuse.encode.encoder import Encoder
from rtfuse.encode.selection import select_encoder
from rtfuse.outputs.base import Output, OutputContext
from rtfuse.outputs.controls import Json

log = logging.getLogger(__name__)


class EncoderOutput(Output[EncoderConfig]):
    def __init__(self, config: EncoderConfig, context: OutputContext) -> None:
        super().__init__(config, context)
        selected_config, self._selection_reason = select_encoder(config)
        self.encoder = Encoder(selected_config, context.reporter, context.channels.packets)

    def open(self, stack: ExitStack) -> None:
        encoder, channels = stack.enter_context(self.encoder), self._context.channels
        channels.keyframe_requests.subscribe(lambda _: encoder.request_keyframe())
        channels.fused_frames.subscribe(encoder.write)
        log.info("encoder: %s (%s)", encoder.config.kind, self._selection_reason)

    def get_status(self) -> Json:
        return {"encoder": self.encoder.config.kind}
