"""The `[[publish]]` output: one publisher per target."""

from __future__ import annotations

from contextlib import ExitStack

from rtfuse.config.outputs import PublishConfig
from rtfuse.outputs.access import Credentials
from rtfuse.outputs.base import Output
from rtfuse.outputs.controls import Json
from rtfuse.outputs.publish.publisher import Publisher, build_uplink_arguments


class PublishOutput(Output[tuple[PublishConfig, ...]]):
    @classmethod
    def check(cls, config: tuple[PublishConfig, ...], credentials: Credentials | None) -> None:
        for target in config:
            build_uplink_arguments(target)

    def open(self, stack: ExitStack) -> None:
        reporter, channels = self._context.reporter, self._context.channels
        self.publishers = tuple(
            stack.enter_context(Publisher(target, reporter, channels.request_keyframe, f"publish.{number}"))
            for number, target in enumerate(self._config, 1)
        )
        for publisher in self.publishers:
            stack.callback(publisher.begin_closing)  # so that their close timeouts run concurrently
            channels.packets.subscribe(publisher.write)

    def get_status(self) -> Json:
        return {"publish": [publisher.get_status() for publisher in self.publishers]}
