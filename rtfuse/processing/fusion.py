"""The fusion stage: selects a method's inputs, runs it and blends the result at the cameras' borders."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from rtfuse.frame import (
    FusionInputs,
    Image8,
    PreprocessedFrame,
    ProcessedFrame,
    RegisteredFrame,
    Role,
    select_reference_role,
)
from rtfuse.imaging.palettes import lift_shadows
from rtfuse.imaging.warp import blend_into_background
from rtfuse.infer.overlap import start_fusion
from rtfuse.protocols import FusionMethod


def select_inputs(aligned: Mapping[Role, PreprocessedFrame], shadow_lift: float = 0) -> FusionInputs | None:
    """Return the images to fuse, or None if `aligned` holds only one. S0 replaces a missing visible image."""
    thermal, polar = aligned.get("thermal"), aligned.get("polar")
    if polar is None and len(aligned) < 2:
        return None
    base = lift_shadows(aligned[select_reference_role(aligned)].picture, shadow_lift)
    return FusionInputs(base, thermal.picture if thermal else None, polar.dolp if polar else None)


def fuse_frame(frame: RegisteredFrame, method: FusionMethod) -> ProcessedFrame:
    return _complete_frame(frame, method.fuse(frame.inputs) if frame.inputs else None)


def start_frame_fusion(frame: RegisteredFrame, method: FusionMethod) -> Callable[[], ProcessedFrame]:
    """Start `fuse_frame` and return a function that waits for its result, so that a GPU can be pipelined."""
    wait_for_image = start_fusion(method, frame.inputs) if frame.inputs else lambda: None
    return lambda: _complete_frame(frame, wait_for_image())


def _complete_frame(frame: RegisteredFrame, fused: Image8 | None) -> ProcessedFrame:
    """Blend a method's result, in place, into the base image where the other cameras' coverage ends."""
    if fused is None:
        fused = next((source.picture for source in frame.aligned.values()), None)
    elif frame.inputs and frame.geometry and (weights := frame.geometry.blend_weights) is not None:
        blend_into_background(fused, frame.inputs.base, weights)
    return ProcessedFrame(
        sequence=frame.sequence,
        sources=frame.sources,
        geometry=frame.geometry,
        aligned=frame.aligned,
        inputs=frame.inputs,
        fused=fused,
    )
