"""The interface of an output, and the context from which it is built."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rtfuse.config import RigConfig
from rtfuse.outputs.access import Credentials
from rtfuse.outputs.controls import Json, RigControls
from rtfuse.protocols import Reporter
from rtfuse.runtime.channels import Channels

_Config = TypeVar("_Config")
_OutputType = TypeVar("_OutputType", bound="Output[Any]")


@dataclass(frozen=True, slots=True)
class OutputContext:
    """The parts of a rig that an output may use."""

    rig_config: RigConfig
    channels: Channels
    reporter: Reporter
    credentials: Credentials | None
    """The user and password from `[access]`."""
    controls: RigControls
    preceding_outputs: Outputs
    """The enabled outputs that precede this one in the registry. They open earlier and close later."""


class Output(ABC, Generic[_Config]):
    """One section of the rig file, of type `_Config`, as a running output.

    All outputs are checked, then all are constructed, then all are opened. So a constructor may validate and
    raise `InputError`, but must not acquire a port, file or thread.
    """

    url: str | None = None
    """The address that the output serves, without credentials. Set by `open`."""

    def __init__(self, config: _Config, context: OutputContext) -> None:
        self._config, self._context = config, context

    @classmethod
    def check(cls, config: _Config, credentials: Credentials | None) -> None:
        """Raise `InputError` for errors that show without opening anything, as `rtfuse check` does."""

    @abstractmethod
    def open(self, stack: ExitStack) -> None:
        """Start the output, register its cleanup on `stack`, and subscribe it to its channels.

        Subscriptions last as long as the rig, so a subscriber must ignore messages once it is closed.
        """

    def get_status(self) -> Json:
        """Return this output's entries of the status's `outputs`. Must not block or include secrets."""
        return {}


class Outputs(Mapping[str, Output[Any]]):
    """An immutable mapping from section names to `Output` instances, in registry order."""

    def __init__(self, outputs: Mapping[str, Output[Any]]) -> None:
        self._outputs = dict(outputs)

    def __getitem__(self, section: str) -> Output[Any]:
        return self._outputs[section]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def find_output(self, output_class: type[_OutputType]) -> _OutputType | None:
        """Return the enabled output of `output_class`, if there is one."""
        return next((output for output in self._outputs.values() if isinstance(output, output_class)), None)

    @property
    def urls(self) -> list[str]:
        return [output.url for output in self._outputs.values() if output.url]

    def get_status(self) -> Json:
        """Return the status's `outputs`. Any thread may call this."""
        # These documented keys are present even when their outputs are disabled.
        status: Json = {"encoder": None, "rtsp": None, "record": None, "publish": []}
        for output in self._outputs.values():
            status |= output.get_status()
        return status
