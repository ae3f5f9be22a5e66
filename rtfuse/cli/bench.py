"""The `rtfuse bench` command."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from rtfuse.cli._console import console, defer_log_messages
from rtfuse.cli._size import parse_size

app = typer.Typer()


@app.command()
def bench(
    method: Annotated[str, typer.Option(metavar="M")] = "generator",
    model: Annotated[Path | None, typer.Option(metavar="DIR", help="A trained model, or `detail`.")] = None,
    vgg: Annotated[
        str | None, typer.Option(help="vgg16, vgg19 or a directory, for methods that use one.")
    ] = None,
    size: Annotated[
        str, typer.Option(metavar="WxH", help="Size of the image pair that is fused.")
    ] = "640x512",
    seconds: Annotated[float, typer.Option(min=0.01, max=600, help="Duration of each measurement.")] = 0.5,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with hardware and package versions.")
    ] = False,
) -> None:
    """Time fusion against the Laplacian baseline and on each back end, and time the other stages."""
    from rtfuse.evaluate.backends import time_backends
    from rtfuse.evaluate.stages import time_fusion, time_stages
    from rtfuse.evaluate.timing import describe_machine, keep_allocator_warm

    keep_allocator_warm()
    with defer_log_messages(), console.status("timing"):
        results = {
            "fusion": time_fusion(method, parse_size(size), seconds, model, vgg),
            "backends": time_backends(method, seconds=seconds, model=model, vgg=vgg),
            "stages": time_stages(seconds),
            "machine": describe_machine(),
        }
    print(json.dumps(results, indent=2) if as_json else _format_table(method, results))


def _format_table(method: str, results: dict[str, Any]) -> str:
    fusion, backends = results["fusion"], results["backends"]
    rows = [
        (
            f"{method}, {fusion['size']}",
            fusion[method],
            f"{fusion['times_baseline']:.1f}x the baseline's speed",
        ),
        (f"Laplacian baseline, {fusion['size']}", fusion["baseline"], ""),
    ]
    for name, entry in backends["backends"].items():
        transfer_ratio = entry.get("times_transfers")
        note = entry.get("missing") or (f"{transfer_ratio}x its transfers alone" if transfer_ratio else "")
        rows.append((f"{method} on {entry.get('backend', name)}, {backends['size']}", entry, note))
    rows += [(name, times, "") for name, times in results["stages"].items()]
    lines = [f"{'':40}{'p50 ms':>9}{'p99 ms':>9}"]
    for name, times, note in rows:
        percentile_columns = "".join(
            f"{times[key]:9.2f}" if key in times else f"{'-':>9}" for key in ("p50_ms", "p99_ms")
        )
        lines.append(f"{name:40}{percentile_columns}  {note}".rstrip())
    return "\n".join(lines)
