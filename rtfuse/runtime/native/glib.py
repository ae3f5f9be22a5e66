"""A ctypes loader for GLib-based C libraries, so that users need not compile PyGObject."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from ctypes import POINTER, c_char_p, c_int, c_uint32
from types import SimpleNamespace
from typing import Any

from rtfuse.errors import InputError


class GError(ctypes.Structure):
    _fields_ = (("domain", c_uint32), ("code", c_int), ("message", c_char_p))


ERROR = POINTER(POINTER(GError))
"""As a signature's last type: the caller omits that argument, and a failure raises `GLibError`."""


class GLibError(Exception):
    def __init__(self, error: GError) -> None:
        super().__init__(error.message.decode(errors="replace"))
        self.domain: int = error.domain
        self.code: int = error.code


def load_library(soname: str, packages: str, signatures: Mapping[str, tuple[Any, ...]]) -> Any:
    """Return a namespace of the functions in `signatures`, each given as (result type, *argument types).

    They may come from `soname` or its dependencies. Functions that the installed release lacks are omitted.
    """
    try:
        library = ctypes.CDLL(soname)
    except OSError as error:
        raise InputError(f"{soname} is not installed; run `sudo apt install {packages}`") from error
    library.g_error_free.argtypes = (POINTER(GError),)
    functions: dict[str, Callable[..., Any]] = {}
    for name, (result, *arguments) in signatures.items():
        if hasattr(library, name):
            function = library[name]
            function.restype, function.argtypes = result, arguments
            functions[name] = _wrap_gerror(function, library) if arguments[-1:] == [ERROR] else function
    return SimpleNamespace(**functions)


def _wrap_gerror(function: Callable[..., Any], library: ctypes.CDLL) -> Callable[..., Any]:
    def call_checked(*arguments: object) -> Any:
        error_pointer = POINTER(GError)()
        result = function(*arguments, ctypes.byref(error_pointer))
        if error_pointer:
            error = GLibError(error_pointer.contents)
            library.g_error_free(error_pointer)
            raise error
        return result

    return call_checked
