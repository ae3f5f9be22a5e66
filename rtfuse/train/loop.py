"""The training loop of every learned method: seeding, validation, checkpoints and writing the model."""

from __future__ import annotations

import logging
import math
import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from rtfuse.errors import RtfuseError
from rtfuse.formats.model_card import CHECKPOINT_FILE
from rtfuse.methods.common.export import load_weights
from rtfuse.train.adversary import Adversary, get_zero_loss
from rtfuse.train.checkpoint import Checkpoint, TrainingState, save_checkpoint
from rtfuse.train.curve import write_curve
from rtfuse.train.data import load_dataset
from rtfuse.train.distributed import get_rank, get_world_size, is_set_on_any_rank
from rtfuse.train.methods import find_task
from rtfuse.train.progress import ProgressTracker, ignore_progress
from rtfuse.train.publish import find_parent_model, publish_model
from rtfuse.train.task import Stateful, StepContext

_CHECKPOINT_INTERVAL_S = 60

log = logging.getLogger(__name__)


class TrainingRun:
    """Trains one recipe into `directory`. Only rank 0 validates and writes files."""

    def __init__(
        self,
        start: TrainingState | Checkpoint,
        directory: Path,
        device: torch.device,
        track_progress: ProgressTracker = ignore_progress,
    ) -> None:
        self._state = state = start.state if isinstance(start, Checkpoint) else start
        self._directory, self._device, self._track_progress = directory, device, track_progress
        recipe = state.recipe
        open_task, parent = find_task(recipe.method), find_parent_model(recipe, state.data_root)
        self._dataset = load_dataset(recipe, state.data_root, track_progress)
        torch.manual_seed(recipe.seed)
        self._task = open_task(recipe, self._dataset, device)
        self._adversary = Adversary(recipe, device)
        self._components: dict[str, Stateful] = {"network": self._task.network, **self._task.components}
        if recipe.adversarial.steps:
            self._components |= self._adversary.components

        fingerprint = f"{self._dataset.compute_checksum():08x}/{get_world_size()}"
        if isinstance(start, Checkpoint):
            start.restore_components(self._components)
            if state.fingerprint != fingerprint:
                log.warning("the data or the number of ranks has changed, so the result will differ")
        elif parent:
            log.info("starting from the weights of %s", recipe.start_from)
            load_weights(self._task.network, parent)
        state.fingerprint = fingerprint

    def train(self) -> None:
        """Run the remaining steps and write the model."""
        state, recipe = self._state, self._state.recipe
        validation_steps = {
            math.ceil(recipe.steps * (n + 1) / recipe.validations) for n in range(recipe.validations)
        }
        last_save_s = time.monotonic()
        with _catch_stop_signals() as stop_event:
            if state.step == 0:
                self._run_validation()
            for index in self._track_progress(
                range(state.step, recipe.steps), "training", recipe.steps - state.step
            ):
                self._run_step(index)
                if state.step in validation_steps:
                    self._run_validation()
                should_stop = is_set_on_any_rank(stop_event.is_set())
                checkpoint_due = (
                    state.step in validation_steps or time.monotonic() - last_save_s > _CHECKPOINT_INTERVAL_S
                )
                if get_rank() == 0 and (should_stop or checkpoint_due):
                    save_checkpoint(self._directory, state, self._components)
                    last_save_s = time.monotonic()
                if should_stop:
                    raise RtfuseError(
                        f"stopped at step {state.step} of {recipe.steps}; "
                        f"continue with rtfuse train --resume -o {shlex.quote(str(self._directory))}"
                    )
            if get_rank() == 0:
                publish_model(self._task, self._dataset, state, self._directory, self._device)
                (self._directory / CHECKPOINT_FILE).unlink(missing_ok=True)

    def _run_step(self, index: int) -> None:
        state, recipe = self._state, self._state.recipe
        started_s = time.perf_counter()
        rng = np.random.default_rng([recipe.seed, index, get_rank()])
        torch.manual_seed(int(rng.integers(2**63)))
        is_adversarial = index >= recipe.steps - recipe.adversarial.steps
        step = StepContext(
            index,
            index / recipe.steps,
            rng,
            self._adversary.compute_loss if is_adversarial else get_zero_loss,
        )
        for name, loss in self._task.train_step(step).items():
            if not math.isfinite(value := loss.item()):
                raise RtfuseError(f"{name} became {value} at step {index + 1}; lower the learning rate")
            total, count = state.recent.get(name, (0.0, 0))
            state.recent[name] = total + value, count + 1
        state.step = index + 1
        state.training_s += time.perf_counter() - started_s

    def _run_validation(self) -> None:
        if get_rank() != 0:
            return
        state = self._state
        self._task.network.eval()
        with torch.no_grad():
            scores = self._task.validate(self._dataset.validation)
        self._task.network.train()
        losses = {name: total / count for name, (total, count) in state.recent.items()}
        state.curve.append({"step": state.step, **scores, **losses})
        state.recent.clear()
        write_curve(self._directory, state.curve)
        logged = {"loss": losses["loss"], **scores} if losses else scores
        log.info(
            "step %d: %s", state.step, "  ".join(f"{name} {value:.4f}" for name, value in logged.items())
        )


@contextmanager
def _catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets, so that the step can finish. A second SIGINT raises."""
    stop_event = threading.Event()

    def request_stop(*_: object) -> None:
        stop_event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous_handlers = {
        signal_number: signal.signal(signal_number, request_stop)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
