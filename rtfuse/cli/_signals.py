"""Ctrl-C, SIGTERM and a terminal's hangup, which are treated alike."""

from __future__ import annotations

import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType

_IS_HANGUP_IGNORED = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # as under nohup
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *(() if _IS_HANGUP_IGNORED else (signal.SIGHUP,)))
_RETRY_DELAY_S = 0.01


def install_interrupt_handlers() -> None:
    """Make the stop signals raise `KeyboardInterrupt`, so that partial files are cleaned up."""
    for signal_number in (*_STOP_SIGNALS, signal.SIGALRM):
        signal.signal(signal_number, _raise_keyboard_interrupt)


def _raise_keyboard_interrupt(_signal_number: int, frame: FrameType | None) -> None:
    """Inside an LLVM callback, which would swallow the exception and fail, retry by a timer instead."""
    modules = (stack_frame.f_globals.get("__name__", "") for stack_frame, _ in traceback.walk_stack(frame))
    if not any(module.startswith("llvmlite.binding") for module in modules):
        raise KeyboardInterrupt
    signal.setitimer(signal.ITIMER_REAL, _RETRY_DELAY_S)


class SignalListener:
    """Calls `callback` on its own thread for each stop signal, until the process ends.

    Python's own handlers run on the main thread, which may be inside the compiler for seconds or hold a lock.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._read_descriptor, write_descriptor = os.pipe()
        os.set_blocking(write_descriptor, False)
        signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
        self.set_callback(callback)
        threading.Thread(target=self._wait_for_signals, name="signals", daemon=True).start()

    def set_callback(self, callback: Callable[[], None]) -> None:
        """Replace the callback, and reinstall the handlers in case a vendor SDK has replaced them."""
        self._callback = callback
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, lambda *_: None)

    def _wait_for_signals(self) -> None:
        while True:
            if os.read(self._read_descriptor, 1)[0] in _STOP_SIGNALS:
                self._callback()
