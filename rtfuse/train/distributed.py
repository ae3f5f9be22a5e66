"""Data-parallel training in processes started by `torchrun`. Only tensors are sent between ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from rtfuse.errors import InputError


@contextmanager
def init_process_group(device_type: str) -> Iterator[torch.device]:
    """Join the process group if `torchrun` started this process, and yield this rank's device."""
    if device_type == "auto":
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cpu")
    if device_type == "cuda":
        local_rank, device_count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
        if local_rank >= device_count:
            raise InputError(
                f"torch finds {device_count} CUDA device(s) and needs {local_rank + 1}; pass --device cpu"
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    if "WORLD_SIZE" not in os.environ:
        yield device
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_set_on_any_rank(flag: bool) -> bool:
    if get_world_size() == 1:
        return flag
    set_count = torch.tensor(int(flag))
    dist.all_reduce(set_count)
    return bool(set_count)


def broadcast_bytes(content: bytes) -> bytes:
    """Return rank 0's `content` on every rank, so that the machines need no shared disk."""
    if get_world_size() == 1:
        return content
    length = torch.tensor(len(content))
    dist.broadcast(length, 0)
    buffer = bytearray(content if get_rank() == 0 else int(length))
    dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
    return bytes(buffer)


def average_gradients(parameters: Sequence[Tensor]) -> None:
    """Average the gradients over all ranks in one all-reduce. A missing gradient counts as zero."""
    if get_world_size() == 1:
        return
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
    dist.all_reduce(flat)
    means = torch.split(flat / get_world_size(), [parameter.numel() for parameter in parameters])
    for parameter, mean in zip(parameters, means, strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(mean.view(parameter.shape))
