"""The `rtfuse` command. Modules here import the rest of rtfuse inside their commands, so help is quick."""

from __future__ import annotations

import gc
import logging
import os
import sys
import threading
from typing import Annotated, NoReturn

import typer

from rtfuse import __version__
from rtfuse.cli._commands import add_commands
from rtfuse.cli._console import console, log_handler
from rtfuse.cli._signals import install_interrupt_handlers
from rtfuse.cli._streams import exit_immediately, protect_standard_error
from rtfuse.errors import InputError, RtfuseError

app = typer.Typer(
    help="Real-time fusion of thermal, visible and polarization cameras. Start with `rtfuse demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
add_commands(app, __name__)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"rtfuse {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    protect_standard_error()
    logger = logging.getLogger("rtfuse")
    logger.addHandler(log_handler)
    logger.setLevel(logging.INFO)
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # it warns about TIFF tags and duplicates errors
    install_interrupt_handlers()
    try:
        app(prog_name="rtfuse")
    except RtfuseError as error:
        console.print(f"error: {error}", style="red")
        _exit_process(error.exit_status)
    except MemoryError:
        console.print("error: out of memory; use smaller images or a lighter method", style="red")
        _exit_process(RtfuseError.exit_status)
    except OSError as error:
        if error.filename is None:
            raise
        # Even `Path.exists` raises in a directory that this user may not search.
        console.print(f"error: cannot use {error.filename}: {error.strerror}; check the path", style="red")
        _exit_process(InputError.exit_status)
    except SystemExit as exit_request:
        if not isinstance(exit_request.code, int):
            raise
        _exit_process(exit_request.code)


def _exit_process(status: int) -> NoReturn:
    """Exit, bypassing finalization if a thread is blocked in a driver or a method: it could hang or abort."""
    if any(thread.daemon and thread.name.startswith("rtfuse-") for thread in threading.enumerate()):
        exit_immediately(status)
    gc.freeze()  # otherwise finalization spends about 0.15 s collecting Numba's objects
    sys.exit(status)
