"""The wrapper that keeps a third-party driver's options out of messages, the status and recordings."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rtfuse.config.cameras import PluginCamera
from rtfuse.config.redaction import Redactor, iter_strings
from rtfuse.errors import FrameDropped, RtfuseError
from rtfuse.frame import Frame, Role, StreamInfo
from rtfuse.protocols import Source


class PluginSource:
    """A `Source` that masks the text of `config.options` in the errors and `StreamInfo` of `driver`.

    Options that the driver lists in its `public_options` attribute are not masked.
    """

    def __init__(
        self, driver: Callable[[Role, PluginCamera], Source], role: Role, config: PluginCamera
    ) -> None:
        public_keys = getattr(driver, "public_options", ())
        private_options = [value for key, value in config.options.items() if key not in public_keys]
        self._redactor = Redactor(iter_strings(private_options))
        self._cached_infos: tuple[StreamInfo, StreamInfo] | None = None
        with self._redact_errors():
            self._source = driver(role, config)

    def __enter__(self) -> PluginSource:
        with self._redact_errors():
            self._open_source = self._source.__enter__()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        with self._redact_errors():
            self._source.__exit__(*exc_info)

    @property
    def info(self) -> StreamInfo:
        with self._redact_errors():
            return self._redact_info(self._open_source.info)

    def read(self, timeout_s: float) -> Frame | None:
        with self._redact_errors():
            frame = self._open_source.read(timeout_s)
        return None if frame is None else replace(frame, stream=self._redact_info(frame.stream))

    def _redact_info(self, info: StreamInfo) -> StreamInfo:
        if self._cached_infos is None or self._cached_infos[0] is not info:
            redact = self._redactor.redact_value
            self._cached_infos = (
                info,
                replace(info, camera_id=redact(info.camera_id), settings=redact(info.settings)),
            )
        return self._cached_infos[1]

    @contextmanager
    def _redact_errors(self) -> Iterator[None]:
        redact = self._redactor.redact_text
        try:
            yield
        except FrameDropped as error:
            raise FrameDropped(redact(error.reason)) from None
        except RtfuseError as error:
            error.args = (redact(str(error)),)
            raise error from None
        except Exception as error:
            report = "".join(traceback.format_exception(error))
            if redact(report) == report:
                raise
            raise RuntimeError(f"the camera's driver failed:\n{redact(report)}") from None
