"""Fitting the adaptive demosaic: `python -m rtfuse.train.demosaic DIRECTORY... -o FILE`.

Each directory holds scenes as four angle images, in `i0/`, `i45/`, `i90/` and `i135/`.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import torch
import typer
from torch import Tensor, nn
from torch.nn import functional

from rtfuse.errors import InputError
from rtfuse.formats.files import check_overwrite, write_atomically
from rtfuse.formats.polar_files import find_angle_sets, read_angle_set
from rtfuse.frame import infer_bit_depth
from rtfuse.train.demosaic_network import AdaptiveDemosaic

_CROP_PX, _BORDER_PX, _GRID_PX = 56, 6, 3
_LOSS_WEIGHTS = torch.tensor([0.2, 1.0, 0.08])  # of S0, DoLP and the polarization direction
_SHAPES_WEIGHT = 0.3
_LEARNING_RATE = 0.02
_REWEIGHT_POINTS = (0, 0.05, 0.2, 0.5)  # fractions of the run at which the sampling weights are recomputed


def _to_mosaic(angles: Tensor) -> Tensor:
    """Sample (n, 4, h, w) angle images as (n, 1, h, w) mosaics in Sony's layout."""
    mosaic = angles[:, :1].clone()
    for angle, row, column in ((2, 0, 0), (1, 0, 1), (3, 1, 0)):
        mosaic[:, 0, row::2, column::2] = angles[:, angle, row::2, column::2]
    return mosaic


def _compute_dolp(mean: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return ((2 * (x * x + y * y) + 1e-12).sqrt() / mean.clamp(min=5e-4)).clamp(max=1)


def _compute_squared_errors(network: AdaptiveDemosaic, angles: Tensor) -> Tensor:
    """Return the (n, 3, h, w) squared errors without the border, in the order of `_LOSS_WEIGHTS`."""
    s1, s2 = angles[:, 0:1] - angles[:, 2:3], angles[:, 1:2] - angles[:, 3:4]
    mean, x, y = angles.mean(1, keepdim=True), -(s1 + s2) / 4, (s2 - s1) / 4
    predicted = network(_to_mosaic(angles))
    direction = ((predicted[1] - x) ** 2 + (predicted[2] - y) ** 2) / (mean + 0.02) ** 2
    errors = torch.cat(
        [(predicted[0] - mean) ** 2, (_compute_dolp(*predicted) - _compute_dolp(mean, x, y)) ** 2, direction],
        1,
    )
    return errors[..., _BORDER_PX:-_BORDER_PX, _BORDER_PX:-_BORDER_PX]


class _CropSampler:
    """Importance-samples crops of one scene by their error, each with the weight that removes that bias.

    Errors are relative to the scene's mean error, so the loss tracks the mean PSNR of the scenes.
    """

    def __init__(self, angles: Tensor, weight: float = 1.0) -> None:
        self._weight = weight
        self._angles = angles[:, : angles.shape[1] // 2 * 2, : angles.shape[2] // 2 * 2]

    @torch.no_grad()
    def update_density(self, network: AdaptiveDemosaic) -> Tensor:
        """Recompute the sampling density from the errors of `network`, and return their PSNR in dB."""
        errors = _compute_squared_errors(network, self._angles[None])[0]
        self._mean_errors = errors.mean((1, 2)) + 1e-12
        relative = (errors / self._mean_errors[:, None, None]).mean(0, keepdim=True)
        self._density = functional.avg_pool2d(relative, _CROP_PX - 2 * _BORDER_PX, _GRID_PX)[0] + 0.15
        self._density /= self._density.mean()
        self._cumulative_density = self._density.flatten().cumsum(0).numpy()
        return -10 * self._mean_errors.log10()

    def draw_crop(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        flat_index = np.searchsorted(self._cumulative_density, rng.random() * self._cumulative_density[-1])
        row, column = divmod(int(flat_index), self._density.shape[1])
        angles = self._angles[:, row * _GRID_PX :, column * _GRID_PX :][:, :_CROP_PX, :_CROP_PX]
        # Rotating or mirroring the angles, or the image, gives another physically valid scene.
        angles = angles.roll(int(rng.integers(4)), 0).flip([axis for axis in range(3) if rng.random() < 0.5])
        loss_weights = self._weight / (self._mean_errors * self._density[row, column])
        return angles.mT if rng.random() < 0.5 else angles, loss_weights


def _draw_shapes(rng: np.random.Generator, side: int = 384, oversampling: int = 4) -> Tensor:
    """Render edges sharper than any in the photographs, between unpolarized and polarized surfaces."""
    canvas = np.full((side * oversampling, side * oversampling, 4), 0.3, np.float32)
    for _ in range(120):
        corners = (rng.random(2) + rng.normal(0, 0.08, (3, 2))) * len(canvas)
        dolp = rng.choice([0, 0, 0, 0.1, 0.9]) * rng.random()
        counts = rng.uniform(0.03, 0.5) * (
            1 + dolp * np.cos(np.pi / 2 * np.arange(4) - rng.uniform(0, 2 * np.pi))
        )
        cv2.fillConvexPoly(canvas, corners.astype(np.int32), counts.tolist())
    irradiance = cv2.resize(
        cv2.GaussianBlur(canvas, (0, 0), 0.4 * oversampling), (side, side), interpolation=cv2.INTER_AREA
    )
    return torch.tensor(rng.poisson(irradiance * 10_000) / 10_000, dtype=torch.float32).permute(2, 0, 1)


def _load_scenes(directories: list[Path]) -> dict[str, _CropSampler]:
    samplers = {}
    for directory in directories:
        if not (angle_sets := find_angle_sets(directory)):
            raise InputError(
                f"{directory} holds no sets of four angle images; give it i0/, i45/, i90/ and i135/"
            )
        for name, paths in angle_sets.items():
            angles = read_angle_set(paths)
            scaled = torch.tensor(angles / 2.0 ** infer_bit_depth(angles), dtype=torch.float32)
            samplers[f"{directory.parent.name}/{name}"] = _CropSampler(scaled.permute(2, 0, 1))
    return samplers


def fit_demosaic(samplers: list[_CropSampler], steps: int, seed: int) -> AdaptiveDemosaic:
    torch.manual_seed(seed)
    rng, network = np.random.default_rng(seed), AdaptiveDemosaic()
    samplers = [*samplers, _CropSampler(_draw_shapes(rng), _SHAPES_WEIGHT)]
    optimiser = torch.optim.Adam(network.parameters(), _LEARNING_RATE, betas=(0.9, 0.98))
    for step in range(steps):
        if step in {round(fraction * steps) for fraction in _REWEIGHT_POINTS}:
            for sampler in samplers:
                sampler.update_density(network)
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 50, 1 - step / steps)
        crops, weights = map(torch.stack, zip(*(sampler.draw_crop(rng) for sampler in samplers), strict=True))
        optimiser.zero_grad()
        torch.autograd.backward(
            (_compute_squared_errors(network, crops).mean((2, 3)) * weights * _LOSS_WEIGHTS).mean()
        )
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
    return network


def main(
    directories: list[Path],
    output: Annotated[Path, typer.Option("--output", "-o")],
    steps: int = 5000,
    seed: int = 0,
    overwrite: bool = False,
) -> None:
    check_overwrite(output, overwrite)
    samplers = _load_scenes(directories)
    network = fit_demosaic(list(samplers.values()), steps, seed)
    s0_db, dolp_db, _ = (
        torch.stack([sampler.update_density(network) for sampler in samplers.values()]).mean(0).tolist()
    )
    record = {
        "version": 1,
        "recipe": {"steps": steps, "seed": seed, "scenes": list(samplers)},
        "training_psnr_db": {"s0": round(s0_db, 2), "dolp": round(dolp_db, 2)},
        **{
            name: np.round(tensor.double().tolist(), 8).tolist()
            for name, tensor in network.compute_kernel_weights().items()
        },
    }
    with write_atomically(output) as temporary_path:
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
        temporary_path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    typer.echo(f"wrote {output}: S0 {s0_db:.2f} dB and DoLP {dolp_db:.2f} dB on the training scenes")


if __name__ == "__main__":
    typer.run(main)
