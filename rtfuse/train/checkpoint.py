"""Checkpoints: one safetensors file with every component's tensors and the training state as JSON."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from rtfuse.config.recipe import Recipe
from rtfuse.errors import InputError
from rtfuse.formats.files import write_atomically
from rtfuse.formats.model_card import CHECKPOINT_FILE
from rtfuse.train.distributed import broadcast_bytes, get_rank
from rtfuse.train.task import Stateful

_STATE_KEY = "journal"  # stored spelling, as are the field names of TrainingState


class TrainingState(BaseModel):
    """A run's recipe and progress."""

    recipe: Recipe
    data_root: Path
    fingerprint: str = ""
    """The data checksum and the world size. A resumed run is reproducible only if it is unchanged."""
    step: int = 0
    training_s: float = 0.0
    curve: list[dict[str, float]] = []
    recent: dict[str, tuple[float, int]] = {}
    """The sum and count of each loss since the last validation."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    state: TrainingState
    tensors: Mapping[str, Tensor]

    def restore_components(self, components: Mapping[str, Stateful]) -> None:
        """Load each of `components` from the tensors whose keys start with its name."""
        for name, component in components.items():
            prefix = f"{name}/"
            component_tensors = {
                key.removeprefix(prefix): tensor
                for key, tensor in self.tensors.items()
                if key.startswith(prefix)
            }
            if isinstance(component, nn.Module):
                component.load_state_dict(component_tensors)
                continue
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, tensor in component_tensors.items():
                parameter, state_name = key.split(".")
                state[int(parameter)][state_name] = tensor
            component.load_state_dict({**component.state_dict(), "state": state})


def _flatten_state_dict(component: Stateful) -> dict[str, Tensor]:
    if isinstance(component, nn.Module):
        return component.state_dict()
    state = component.state_dict()["state"]
    return {
        f"{parameter}.{state_name}": tensor
        for parameter, parameter_state in state.items()
        for state_name, tensor in parameter_state.items()
    }


def save_checkpoint(directory: Path, state: TrainingState, components: Mapping[str, Stateful]) -> None:
    tensors = {
        f"{name}/{key}": tensor.contiguous()
        for name, component in components.items()
        for key, tensor in _flatten_state_dict(component).items()
    }
    tensors[_STATE_KEY] = torch.frombuffer(bytearray(state.model_dump_json().encode()), dtype=torch.uint8)
    with write_atomically(directory / CHECKPOINT_FILE) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors))


def load_checkpoint(directory: Path) -> Checkpoint:
    """Load the checkpoint in `directory` on rank 0, and return it on every rank."""
    path = directory / CHECKPOINT_FILE
    if get_rank() == 0 and not path.is_file():
        raise InputError(f"{directory} holds no unfinished run; leave out --resume to start one")
    try:
        tensors = safetensors.torch.load(broadcast_bytes(path.read_bytes() if get_rank() == 0 else b""))
        return Checkpoint(
            TrainingState.model_validate_json(tensors.pop(_STATE_KEY).numpy().tobytes()), tensors
        )
    except (OSError, KeyError, safetensors.SafetensorError, ValidationError) as error:
        raise InputError(f"{path} is corrupt or unreadable; start again with --overwrite") from error
