"""GigE Vision cameras through Aravis, with no vendor SDK. Packets are received into the frame's array."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtfuse.config.cameras import GigeCamera, SettingValue
from rtfuse.drivers.base import decode_device_string
from rtfuse.drivers.gige import libaravis
from rtfuse.drivers.gige.discovery import locate_camera
from rtfuse.drivers.gige.formats import WireFormat
from rtfuse.drivers.gige.source import GigeSource
from rtfuse.drivers.gige.transport import (
    FEATURE_UNAVAILABLE,
    FeatureRejected,
    ReceivedFrame,
    make_in_use_error,
)
from rtfuse.errors import DeviceLost, FrameDropped
from rtfuse.frame import Role
from rtfuse.runtime.native.glib import GLibError

SOCKET_BUFFER_BYTES = 32 << 20

_BUFFER_COUNT = 4
_CONVERTERS_BY_NODE_TYPE = {
    "boolean": bool,
    "string": decode_device_string,
    "integer": int,
    "float": float,
}  # enumerations are strings


class AravisSource(GigeSource):
    def __init__(self, role: Role, config: GigeCamera) -> None:
        super().__init__(role, config)
        libaravis.load_aravis()

    def open_transport(self) -> AravisTransport:
        # Aravis's discovery always takes a second, and holds a lock that blocks other cameras.
        camera = locate_camera(self._config)
        try:
            with socket.socket(type=socket.SOCK_DGRAM) as route:
                route.connect((str(camera.address), 1))
                return AravisTransport(route.getsockname()[0], str(camera.address), self._config)
        except (OSError, GLibError) as error:
            raise DeviceLost(
                f"{self._config.name} is seen on {camera.interface} but does not answer at {camera.address}; "
                "run `rtfuse doctor`"
            ) from error


class AravisTransport:
    def __init__(self, host_address: str, camera_address: str, config: GigeCamera) -> None:
        self._arv = arv = libaravis.load_aravis()
        self._config = config
        self._stream: int | None = None
        self._buffer_arrays: dict[int, NDArray[np.uint8]] = {}  # backing arrays, by ArvBuffer
        addresses = [
            arv.g_inet_address_new_from_string(text.encode()) for text in (host_address, camera_address)
        ]
        try:
            self._device = arv.arv_gv_device_new(*addresses)
        finally:
            for address in addresses:
                arv.g_object_unref(address)

    @contextmanager
    def _translate_errors(self, is_rejection_fatal: bool = False) -> Iterator[None]:
        try:
            yield
        except GLibError as error:
            is_device_error = error.domain == self._arv.arv_device_error_quark()
            if is_rejection_fatal or (is_device_error and error.code in libaravis.UNREACHABLE_CODES):
                raise DeviceLost(
                    f"{self._config.name} stopped answering: {error}; check its cable"
                ) from error
            raise FeatureRejected(str(error)) from error

    def claim_control(self) -> None:
        if not self._arv.arv_gv_device_is_controller(self._device):
            raise make_in_use_error(self._config)
        self._arv.arv_gv_device_set_packet_size_adjustment(self._device, libaravis.NEVER_ADJUST_PACKET_SIZE)
        with suppress(FeatureRejected):
            self.execute_command("AcquisitionStop")  # a crashed client leaves the camera streaming and locked
        with suppress(FeatureRejected):
            self.write_feature("TLParamsLocked", 0)
        with suppress(FeatureRejected), self._translate_errors():
            self._arv.arv_gv_device_auto_packet_size(self._device)

    def _has_node_type(self, node: int, node_type: str) -> bool:
        return bool(
            self._arv.g_type_check_instance_is_a(node, getattr(self._arv, f"arv_gc_{node_type}_get_type")())
        )

    def _call_feature(self, name: str, action: str, *arguments: object) -> Any:
        """Call `action` on feature `name` through the Aravis interface for its node type."""
        with self._translate_errors():
            if self._arv.arv_device_is_feature_available(self._device, name.encode()):
                node = self._arv.arv_device_get_feature(self._device, name.encode())
                for node_type, convert in _CONVERTERS_BY_NODE_TYPE.items():
                    if self._has_node_type(node, node_type):
                        result = getattr(self._arv, f"arv_gc_{node_type}_{action}")(node, *arguments)
                        return None if result is None else convert(result)
        raise FeatureRejected(FEATURE_UNAVAILABLE)

    def read_feature(self, name: str) -> SettingValue | None:
        with suppress(FeatureRejected):
            value: SettingValue | None = self._call_feature(name, "get_value")
            return value
        return None

    def write_feature(self, name: str, value: SettingValue) -> None:
        self._call_feature(name, "set_value", value.encode() if isinstance(value, str) else value)

    def execute_command(self, name: str) -> None:
        with self._translate_errors():
            self._arv.arv_device_execute_command(self._device, name.encode())

    def get_bounds(self, name: str) -> tuple[float, float]:
        try:
            return self._call_feature(name, "get_min"), self._call_feature(name, "get_max")
        except FeatureRejected as error:
            raise DeviceLost(f"{self._config.name} gives no range for {name}: {error}") from error

    def get_choices(self, name: str) -> list[str]:
        node, count = self._arv.arv_device_get_feature(self._device, name.encode()), c_uint()
        if not node or not self._has_node_type(node, "enumeration"):
            return []
        with self._translate_errors(is_rejection_fatal=True):
            entries = self._arv.arv_gc_enumeration_dup_available_string_values(node, byref(count))
        names = [decode_device_string(entries[index]) for index in range(count.value)]
        self._arv.g_free(entries)
        return names

    def start(self) -> None:
        self._payload_bytes = int(self.read_feature("PayloadSize") or 0)
        with self._translate_errors(is_rejection_fatal=True):
            self._stream = self._arv.arv_device_create_stream(self._device, None, None)
            self._arv.g_object_set(self._stream, b"socket-buffer", libaravis.FIXED_SOCKET_BUFFER, None)
            self._arv.g_object_set(self._stream, b"socket-buffer-size", SOCKET_BUFFER_BYTES, None)
            for _ in range(_BUFFER_COUNT):
                self._add_buffer()
            with suppress(FeatureRejected):
                self.write_feature("TLParamsLocked", 1)
            self._arv.arv_device_execute_command(self._device, b"AcquisitionStart")

    def _add_buffer(self) -> None:
        memory = np.empty(self._payload_bytes, np.uint8)
        buffer = self._arv.arv_buffer_new(memory.size, memory.ctypes.data)
        self._buffer_arrays[buffer] = memory
        self._arv.arv_stream_push_buffer(self._stream, buffer)

    def read_frame(self, timeout_s: float, wire_format: WireFormat) -> ReceivedFrame | None:
        arv = self._arv
        buffer = arv.arv_stream_timeout_pop_buffer(self._stream, round(timeout_s * 1e6))
        if not buffer:
            return None
        while arv.arv_buffer_get_status(buffer) == libaravis.BUFFER_SUCCESS:
            if not (next_buffer := arv.arv_stream_try_pop_buffer(self._stream)):
                return self._detach_frame(buffer, wire_format)
            if arv.arv_buffer_get_status(next_buffer) != libaravis.BUFFER_SUCCESS:
                # It appears as a gap in the frame ids.
                arv.arv_stream_push_buffer(self._stream, next_buffer)
                return self._detach_frame(buffer, wire_format)
            arv.arv_stream_push_buffer(self._stream, buffer)
            buffer = next_buffer
        arv.arv_stream_push_buffer(self._stream, buffer)
        raise FrameDropped("incomplete")

    def _detach_frame(self, buffer: int, wire_format: WireFormat) -> ReceivedFrame:
        arv, filled_bytes, padding = self._arv, c_size_t(), c_int()
        arv.arv_buffer_get_data(buffer, byref(filled_bytes))
        if hasattr(arv, "arv_buffer_get_image_padding"):  # not in Ubuntu 22.04's release
            arv.arv_buffer_get_image_padding(buffer, byref(padding), byref(c_int()))
        size_wh = arv.arv_buffer_get_image_width(buffer), arv.arv_buffer_get_image_height(buffer)
        frame_id, device_ns = arv.arv_buffer_get_frame_id(buffer), arv.arv_buffer_get_timestamp(buffer)
        # Aravis timestamps the first packet's arrival with the wall clock.
        age_ns = max(time.time_ns() - arv.arv_buffer_get_system_timestamp(buffer), 0)
        arrived_ns = time.monotonic_ns() - age_ns
        data = self._buffer_arrays.pop(buffer)[: filled_bytes.value]
        arv.g_object_unref(buffer)
        self._add_buffer()
        return ReceivedFrame(
            wire_format.decode_frame(data, size_wh, padding.value), frame_id, device_ns, arrived_ns
        )

    def close(self) -> None:
        if self._stream:
            with suppress(FeatureRejected, DeviceLost):
                self.execute_command("AcquisitionStop")
                self.write_feature("TLParamsLocked", 0)
            self._arv.g_object_unref(self._stream)
            self._buffer_arrays.clear()
        self._arv.g_object_unref(self._device)
