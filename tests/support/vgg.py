"""Writes a directory in the layout of the hub's VGG models, with seeded random weights."""

import safetensors.torch
import torch

from rtfuse.methods.common.vgg import build_layers


def write_vgg(directory, kind="vgg16"):
    torch.manual_seed(0)
    layers, _ = build_layers(kind)
    tensors = {f"features.{name}": tensor.half() for name, tensor in layers.state_dict().items()}
    safetensors.torch.save_file(tensors, directory / "model.safetensors")
    return directory
