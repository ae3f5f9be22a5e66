"""Saving, loading and exporting a torch module as the files of a model directory."""

from __future__ import annotations

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import safetensors.torch
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from rtfuse.errors import InputError
from rtfuse.formats.files import write_atomically
from rtfuse.formats.model_card import WEIGHTS_FILE

_OPSET = 17  # the newest that TensorRT 8.6 reads
_MIN_FP16_ELEMENTS = 64  # a smaller tensor saves fewer bytes than its Cast node adds


def save_weights(network: nn.Module, directory: Path, half: bool = False) -> None:
    tensors = {
        name: (tensor.half() if half and tensor.is_floating_point() else tensor).contiguous()
        for name, tensor in network.state_dict().items()
    }
    with write_atomically(directory / WEIGHTS_FILE) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors))


def load_weights(network: nn.Module, directory: Path) -> None:
    path = directory / WEIGHTS_FILE
    try:
        network.load_state_dict(safetensors.torch.load_file(path))
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or corrupt; copy the model again") from error
    except RuntimeError as error:
        raise InputError(f"{path} belongs to a network of another shape; use that model's recipe") from error


def export_onnx(
    network: nn.Module,
    path: Path,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    dynamic_axes: Mapping[str, Mapping[int, str]],
) -> None:
    """Trace `network(*inputs.values())` to `path`. `dynamic_axes` names each tensor's variable axes."""
    traced = io.BytesIO()
    with warnings.catch_warnings():
        # Torch's newer exporter cannot write this opset.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            network,
            tuple(inputs.values()),
            traced,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=dynamic_axes,
            opset_version=_OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(traced.getvalue())
    _store_exact_weights_as_fp16(model.graph)
    onnx.checker.check_model(model)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def _store_exact_weights_as_fp16(graph: onnx.GraphProto) -> None:
    """Store weights that FP16 holds without loss as FP16. The graph still computes in FP32."""
    for initializer in graph.initializer:
        values = numpy_helper.to_array(initializer)
        if values.dtype != np.float32 or values.size < _MIN_FP16_ELEMENTS:
            continue
        if np.array_equal(fp16_values := values.astype(np.float16), values):
            name = initializer.name
            initializer.CopyFrom(numpy_helper.from_array(fp16_values, f"{name}.half"))
            graph.node.insert(
                0, onnx.helper.make_node("Cast", [initializer.name], [name], to=onnx.TensorProto.FLOAT)
            )
