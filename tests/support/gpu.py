"""Pytest marks for tests that need a GPU that PyTorch can use."""

import pytest
import torch

requires_gpu = [
    pytest.mark.hardware,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU"),
]
parametrize_devices = pytest.mark.parametrize(
    "device", [torch.device("cpu"), pytest.param(torch.device("cuda", 0), marks=requires_gpu)], ids=str
)
