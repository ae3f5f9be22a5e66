"""`rtfuse stokes`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rtfuse.cli._console import console, track_progress
from rtfuse.cli._polar import PolarOptions, add_polar_options

app = typer.Typer()


@app.command()
@add_polar_options("polar_calibration", "base")
def stokes(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="P",
            help="A mosaic, a .raw dump, a directory of either, a video or a directory of 4 angle images.",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="OUT", help="A directory, image, video, .tif or .npz."),
    ],
    polar_options: PolarOptions,
    view: Annotated[
        list[str] | None,
        typer.Option(
            metavar="V,V",
            help="s0, dolp, aolp (the default three), aolp-overlay, i0, i45, i90, i135, angles, glare-free, "
            "dehaze, polarizer.",
        ),
    ] = None,
    angle: Annotated[float | None, typer.Option(metavar="DEG", help="Of the virtual polarizer.")] = None,
    dolp_min: Annotated[float, typer.Option(metavar="X", help="The lowest DoLP that views show.")] = 0.0,
    dolp_max: Annotated[float, typer.Option(metavar="X", help="The highest DoLP that views show.")] = 1.0,
    dolp_colour_map: Annotated[
        str, typer.Option(metavar="NAME", help="grey, viridis, inferno or turbo.")
    ] = "grey",
    export: Annotated[
        list[str] | None,
        typer.Option(metavar="E,E", help="In a directory, also write float values: tiff, npz."),
    ] = None,
    legend: Annotated[
        bool, typer.Option(help="Draw the AoLP wheel, the DoLP scale and the angles' labels.")
    ] = True,
    calibration: Annotated[
        Path | None, typer.Option(metavar="F", help="Made by `rtfuse calibrate polar`.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace earlier output.")] = False,
) -> None:
    """Compute S0, DoLP and AoLP, and write them as images or as float values."""
    from rtfuse.offline.stokes import StokesBatch, StokesOutput

    stokes_output = StokesOutput.from_options(
        output, _split_comma_lists(view), _split_comma_lists(export), angle, legend, overwrite
    )
    sequence, config = polar_options.open_inputs(
        {"polar": source},
        demosaic="adaptive",
        calibration=calibration,
        dolp_min=dolp_min,
        dolp_max=dolp_max,
        dolp_colour_map=dolp_colour_map,
    )
    batch = StokesBatch(sequence, config, stokes_output)
    batch.check_destination(source)
    result = batch.write_results(partial(track_progress, label="processing", total=sequence.sample_count))
    console.print(result.format_summary(output))
    result.raise_if_incomplete()


def _split_comma_lists(values: list[str] | None) -> list[str]:
    names = (name.strip().lower() for value in values or () for name in value.split(","))
    return list(dict.fromkeys(filter(None, names)))
