"""`rtfuse run`."""

from pathlib import Path
from typing import Annotated

import typer

from rtfuse.cli._live import ReportOption, SecondsOption, run_rig

app = typer.Typer()


@app.command()
def run(
    rig: Annotated[Path, typer.Argument(metavar="RIG.toml")],
    seconds: SecondsOption = None,
    report: ReportOption = None,
) -> None:
    """Run the cameras and outputs of a rig file."""
    run_rig(rig, seconds, report)
