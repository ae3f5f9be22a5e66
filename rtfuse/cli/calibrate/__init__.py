"""`rtfuse calibrate`."""

import typer

from rtfuse.cli._commands import add_commands

app = typer.Typer(name="calibrate", help="Calibrate a rig or a polarization sensor.", no_args_is_help=True)
add_commands(app, __name__)
