"""The functions of Aravis 0.8 that rtfuse calls."""

from __future__ import annotations

from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint, c_uint64
from ctypes import c_void_p as handle
from functools import cache
from typing import Any

from rtfuse.runtime.native.glib import ERROR, load_library

BUFFER_SUCCESS = 0
NEVER_ADJUST_PACKET_SIZE = 0
FIXED_SOCKET_BUFFER = 0
UNREACHABLE_CODES = (2, 4, 5)  # ArvDeviceError: not connected, transfer error, timeout

_GTYPE = c_size_t
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "g_free": (None, handle),
    "g_inet_address_new_from_string": (handle, c_char_p),
    "g_object_set": (None, handle, c_char_p, c_int, handle),
    "g_object_unref": (None, handle),
    "g_type_check_instance_is_a": (c_int, handle, _GTYPE),
    "arv_buffer_get_data": (handle, handle, POINTER(c_size_t)),
    "arv_buffer_get_frame_id": (c_uint64, handle),
    "arv_buffer_get_image_height": (c_int, handle),
    "arv_buffer_get_image_padding": (None, handle, POINTER(c_int), POINTER(c_int)),
    "arv_buffer_get_image_width": (c_int, handle),
    "arv_buffer_get_status": (c_int, handle),
    "arv_buffer_get_system_timestamp": (c_uint64, handle),
    "arv_buffer_get_timestamp": (c_uint64, handle),
    "arv_buffer_new": (handle, c_size_t, handle),
    "arv_device_create_stream": (handle, handle, handle, handle, ERROR),
    "arv_device_error_quark": (c_uint,),
    "arv_device_execute_command": (None, handle, c_char_p, ERROR),
    "arv_device_get_feature": (handle, handle, c_char_p),
    "arv_device_is_feature_available": (c_int, handle, c_char_p, ERROR),
    "arv_gc_boolean_get_value": (c_int, handle, ERROR),
    "arv_gc_boolean_set_value": (None, handle, c_int, ERROR),
    "arv_gc_enumeration_dup_available_string_values": (POINTER(c_char_p), handle, POINTER(c_uint), ERROR),
    "arv_gc_string_get_value": (c_char_p, handle, ERROR),
    "arv_gc_string_set_value": (None, handle, c_char_p, ERROR),
    "arv_gv_device_auto_packet_size": (c_uint, handle, ERROR),
    "arv_gv_device_is_controller": (c_int, handle),
    "arv_gv_device_new": (handle, handle, handle, ERROR),
    "arv_gv_device_set_packet_size_adjustment": (None, handle, c_int),
    "arv_stream_push_buffer": (None, handle, handle),
    "arv_stream_timeout_pop_buffer": (handle, handle, c_uint64),
    "arv_stream_try_pop_buffer": (handle, handle),
    **{
        f"arv_gc_{kind}_get_type": (_GTYPE,)
        for kind in ("boolean", "enumeration", "string", "integer", "float")
    },
    **{f"arv_gc_integer_get_{part}": (c_int64, handle, ERROR) for part in ("value", "min", "max")},
    **{f"arv_gc_float_get_{part}": (c_double, handle, ERROR) for part in ("value", "min", "max")},
    "arv_gc_integer_set_value": (None, handle, c_int64, ERROR),
    "arv_gc_float_set_value": (None, handle, c_double, ERROR),
}


@cache
def load_aravis() -> Any:
    return load_library("libaravis-0.8.so.0", "libaravis-0.8-0", _SIGNATURES)
