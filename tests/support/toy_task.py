"""A method that trains in milliseconds. Run as a program, it is `rtfuse` with that method registered."""

import os
import signal
import sys

import torch
from torch import nn

from rtfuse.cli import main
from rtfuse.train import distributed
from rtfuse.train.methods import TASKS
from rtfuse.train.samples import to_batch
from rtfuse.train.task import step_optimiser

TASK_ENTRY = {"toy": "tests.support.toy_task"}


class ToyTask:
    """Uses both random generators and optimiser state, so that any resume error changes its weights."""

    def __init__(self, recipe, dataset, device):
        self._recipe, self._dataset, self._device = recipe, dataset, device
        self.network = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Dropout(0.2), nn.Conv2d(4, 1, 1))
        self.network.drift = nn.ParameterList([torch.zeros(())])
        self.components = {"optimiser": torch.optim.Adam(self.network[:3].parameters())}
        self._drift_optimiser = torch.optim.SGD(self.network.drift.parameters())

    def train_step(self, step):
        if os.environ.get("TOY_SIGNAL") == f"step {step.index} rank {distributed.get_rank()}":
            signal.raise_signal(signal.SIGINT)
        # Each step adds the ranks' mean first draw to the drift.
        step_optimiser(self._drift_optimiser, -step.rng.random() * self.network.drift[0], 1.0)
        crop = self._dataset.draw_sample(step.rng, "thermal").crop_randomly(step.rng, self._recipe.crop_px)
        sources = {name: to_batch([crop.images[name]], self._device) for name in ("base", "thermal")}
        fused = self.network[:3](torch.cat(list(sources.values()), 1))
        loss = (fused - sources["thermal"]).square().mean() + step.adversarial_loss(fused, sources)
        step_optimiser(self.components["optimiser"], loss, self._recipe.learning_rate * (1 - step.progress))
        return {"loss": loss}

    def validate(self, samples):
        sources = torch.cat([to_batch([image], self._device) for image in samples[0].images.values()], 1)
        return {"error": (self.network[:3](sources) - sources[:, 1:]).abs().mean().item()}

    def export(self, directory):
        (directory / "model.onnx").touch()


open_task = ToyTask

if __name__ == "__main__":
    TASKS.update(TASK_ENTRY)
    sys.argv = [argument.replace("{rank}", os.environ.get("RANK", "0")) for argument in sys.argv]
    main()
