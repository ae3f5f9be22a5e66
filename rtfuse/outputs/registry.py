"""The registry of outputs. An output's module is imported only when the rig file enables it."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rtfuse.config import RigConfig
from rtfuse.outputs.access import load_credentials
from rtfuse.outputs.base import Output, OutputContext, Outputs
from rtfuse.outputs.controls import RigControls
from rtfuse.protocols import Reporter
from rtfuse.runtime.channels import Channels

OUTPUT_CLASSES = {
    "rtsp": "rtfuse.outputs.rtsp.output:RtspOutput",
    "publish": "rtfuse.outputs.publish.output:PublishOutput",
    "record": "rtfuse.outputs.record.output:RecordOutput",
    "encoder": "rtfuse.outputs.encoder:EncoderOutput",
    "monitor": "rtfuse.outputs.monitor.output:MonitorOutput",
    "window": "rtfuse.outputs.window:WindowOutput",
}
"""The `Output` class for each section of `RigConfig`. An absent section disables its output.

Outputs open in this order and close in reverse. A subscriber of `packets` goes before the encoder, so that it
receives the encoder's last packets. An output with a status goes before the monitor, which serves it.
"""


def check_outputs(config: RigConfig) -> None:
    """Raise `InputError` for errors in the output sections and passwords, without opening anything."""
    credentials = load_credentials(config.access)
    for section, output_class in _import_enabled_classes(config).items():
        output_class.check(getattr(config, section), credentials)


@contextmanager
def open_outputs(
    config: RigConfig, channels: Channels, reporter: Reporter, controls: RigControls
) -> Iterator[Outputs]:
    """Open every enabled output and subscribe it to `channels`."""
    check_outputs(config)
    credentials = load_credentials(config.access)
    outputs = Outputs({})
    for section, output_class in _import_enabled_classes(config).items():
        context = OutputContext(config, channels, reporter, credentials, controls, outputs)
        outputs = Outputs({**outputs, section: output_class(getattr(config, section), context)})
    with ExitStack() as stack:
        for output in outputs.values():
            output.open(stack)
        yield outputs


def _import_enabled_classes(config: RigConfig) -> dict[str, type[Output[Any]]]:
    return {
        section: pkgutil.resolve_name(class_path)
        for section, class_path in OUTPUT_CLASSES.items()
        if getattr(config, section)
    }
