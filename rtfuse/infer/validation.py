"""Validation of a GPU runner against the CPU's outputs before it is used."""

from __future__ import annotations

import logging
import math
from contextlib import ExitStack

import numpy as np

from rtfuse.errors import BackendError
from rtfuse.frame import Image8
from rtfuse.infer.network import BackendClosedError, Compiler
from rtfuse.protocols import Runner, Tensors

TOLERANCE_LEVELS = 2
_PATCH_PX = 24

log = logging.getLogger(__name__)


def compile_and_validate(compiler: Compiler, reference: Runner, inputs: Tensors) -> Runner:
    """Compile a runner for the shapes of `inputs`: FP16 if it matches `reference`, otherwise FP32."""
    cases = [(case, reference.run(case)) for case in (inputs, fill_test_pattern(inputs))]
    try:
        return _validate_runner(compiler.compile(inputs, "fp16"), cases)
    except BackendClosedError:
        raise
    except BackendError as error:
        log.warning("%s; trying FP32", error)
    return _validate_runner(compiler.compile(inputs, "fp32"), cases)


def _validate_runner(runner: Runner, cases: list[tuple[Tensors, Tensors]]) -> Runner:
    with ExitStack() as cleanup:
        cleanup.callback(runner.close)
        error_levels = max(
            compute_max_error_levels(runner.run(inputs), expected) for inputs, expected in cases
        )
        if error_levels > TOLERANCE_LEVELS:
            raise BackendError(
                f"{runner.backend} is rejected: it differs from the CPU by {error_levels:.3g} grey levels, "
                f"and the limit is {TOLERANCE_LEVELS}"
            )
        cleanup.pop_all()
    return runner


def compute_max_error_levels(outputs: Tensors, expected: Tensors) -> float:
    """Return the maximum error over all outputs in grey levels; infinity for a wrong shape or NaN.

    For a float output, one level is 1/255 of max(1, the peak magnitude of the expected output).
    """
    max_error = 0.0
    for name, expected_output in expected.items():
        output = outputs[name]
        if output.shape != expected_output.shape or not np.isfinite(output).all():
            return math.inf
        level_size = (
            1.0 if expected_output.dtype == np.uint8 else float(np.abs(expected_output).max(initial=1)) / 255
        )
        error = np.abs(np.subtract(output, expected_output, dtype=np.float32)).max(initial=0)
        max_error = max(max_error, float(error) / level_size)
    return max_error


def fill_test_pattern(inputs: Tensors) -> Tensors:
    """Return `inputs` with every image replaced by noisy patches that span black to white.

    The first frame may be black (a lens cap), which hides most errors. The images are the uint8 inputs. If
    the network has none, all inputs are treated as images in the range 0 to 1.
    """
    rng = np.random.default_rng(0)
    image_names = [name for name, array in inputs.items() if array.dtype == np.uint8]
    if image_names:
        return {**inputs, **{name: _make_patch_image(inputs[name].shape, rng) for name in image_names}}
    return {
        name: _make_patch_image(array.shape, rng) / array.dtype.type(255) for name, array in inputs.items()
    }


def _make_patch_image(shape: tuple[int, ...], rng: np.random.Generator) -> Image8:
    # Short axes, such as channels, get one value per element.
    patch_indices = [np.arange(side) // (_PATCH_PX if side > _PATCH_PX else 1) for side in shape]
    patch_counts = [indices[-1] + 1 for indices in patch_indices]
    pixels = rng.integers(-32, 288, patch_counts, np.int16)[np.ix_(*patch_indices)]
    pixels += rng.integers(-4, 5, shape, np.int16)
    return np.asarray(pixels.clip(0, 255), np.uint8)
