"""`rtfuse demo`."""

from pathlib import Path
from typing import Annotated

import typer

from rtfuse.cli._live import ReportOption, SecondsOption, run_rig

app = typer.Typer()


@app.command()
def demo(
    seconds: SecondsOption = None,
    record: Annotated[Path | None, typer.Option(metavar="DIR", help="Record into this directory.")] = None,
    report: ReportOption = None,
    rtsp_port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8554,
    monitor_port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
) -> None:
    """Run a simulated rig of three cameras, with no hardware."""
    from rtfuse.config import RigConfig
    from rtfuse.frame import ROLES
    from rtfuse.schema import validate_model

    rig = {
        "cameras": {role: {"kind": "simulated"} for role in ROLES},
        "rtsp": {"port": rtsp_port},
        "monitor": {"port": monitor_port},
        "record": record and {"dir": record},
    }
    run_rig(validate_model(RigConfig, rig, "demo"), seconds, report)
