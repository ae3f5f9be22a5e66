"""`rtfuse check`."""

from pathlib import Path
from typing import Annotated

import typer

from rtfuse.cli._console import defer_log_messages

app = typer.Typer()


@app.command()
def check(rig: Annotated[Path, typer.Argument(metavar="RIG.toml")]) -> None:
    """Check a rig file and the files that it names, without opening a camera or a port."""
    from rtfuse.app import check_rig
    from rtfuse.outputs.registry import OUTPUT_CLASSES

    with defer_log_messages():
        config = check_rig(rig)
    cameras = ", ".join(f"{role} ({camera.kind})" for role, camera in config.cameras.items())
    outputs = [name for name in OUTPUT_CLASSES if name != "encoder" and getattr(config, name)]
    print(f"{rig} is good: {cameras}; method {config.fusion.method}; outputs: {', '.join(outputs) or 'none'}")
