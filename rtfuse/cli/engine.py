"""`rtfuse engine`."""

from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rtfuse.cli._size import parse_size

app = typer.Typer(name="engine", help="Prepare TensorRT engines.", no_args_is_help=True)


class EngineModalities(str, Enum):
    thermal = "thermal"
    dolp = "dolp"
    both = "both"


@app.command()
def build(
    size: Annotated[str, Option(help="Output size: that of the visible camera, or of S0.")] = "1224x1024",
    layers: Annotated[
        EngineModalities, Option(help="The modalities fused into the base image.")
    ] = EngineModalities.dolp,
    colour: Annotated[bool, Option("--colour/--grey", help="Whether the base image has colour.")] = False,
    method: str = "generator",
    model: Annotated[Path | None, Option(help="A trained model, or `detail`.")] = None,
    vgg: Annotated[str | None, Option(help="vgg16, vgg19 or a directory, for methods that use VGG.")] = None,
) -> None:
    """Build an engine ahead of time and check it against the CPU. The defaults fit a polarization camera."""
    from rtfuse.evaluate.backends import make_sample_images
    from rtfuse.frame import format_size
    from rtfuse.infer.trt.cache import get_cache_directory
    from rtfuse.processing.fuser import Fuser

    size_wh = parse_size(size)
    with Fuser(method, "tensorrt", model, vgg) as fuser:
        modalities = ("thermal", "dolp") if layers is EngineModalities.both else (layers.value,)
        fuser(**make_sample_images(size_wh, modalities, colour))
        print(f"{method} at {format_size(size_wh)} is ready on {fuser.backend}, in {get_cache_directory()}")
