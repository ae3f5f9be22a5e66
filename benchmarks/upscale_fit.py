"""Fit the filters of `rtfuse.imaging.upscale` on the training pairs, and replace the bundled weights."""

import json

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.upscale_pairs import DATASETS, ReducedPair, enlarge_bicubic, iter_reduced_pairs, reduce_image
from rtfuse.imaging.upscale import (
    FEATURE_COUNT,
    GATE_EPSILON,
    SIDE,
    WEIGHTS_PATH,
    compute_guide_gains,
    pad_image,
)

HIDDEN_SIZES = {2: (4,), 4: (24, 24)}
STEP_COUNTS = {2: 5000, 4: 40000}
SAMPLES_PER_PAIR = {"tno": 8000, "roadscene": 1500, "msrs": 800, "flir": 1000}
BATCH_SIZE = 1024
LEARNING_RATE = 6e-3


def sample_pair(pair: ReducedPair, scale: int, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return `count` neighbourhoods and their expected blocks, both relative to the centre pixel.

    Detailed pixels are drawn more often. The filter commutes with scaling, so each sample is scaled to make
    the squared error an unbiased estimate of the image's error relative to bicubic's.
    """
    reduced_guide = reduce_image(pair.guide, scale)
    gains = compute_guide_gains(pair.thermal, reduced_guide)[..., None, None]
    thermal, guide = (
        sliding_window_view(pad_image(image), (SIDE, SIDE)) for image in (pair.thermal, reduced_guide)
    )
    activity = np.abs(thermal - pair.thermal[..., None, None]).mean(axis=(2, 3)).ravel() + 0.3
    activity /= activity.mean()
    indices = rng.choice(len(activity), count, p=activity / activity.sum())
    y, x = np.unravel_index(indices, pair.thermal.shape)
    expected, guide_blocks = (
        image.reshape(len(thermal), scale, -1, scale)[y, :, x] for image in (pair.expected, pair.guide)
    )
    windows = thermal[y, x] - gains[y, x] * guide[y, x]
    centres = windows[:, SIDE // 2, SIDE // 2, None, None]
    bicubic_error = np.mean((enlarge_bicubic(pair) - pair.expected.astype(np.float32)) ** 2)
    weights = (activity[indices] * bicubic_error)[:, None, None] ** -0.5
    return [(windows - centres) * weights, (expected - gains[y, x] * guide_blocks - centres) * weights]


def load_samples(scale: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the features and the expected blocks, each sample in four mirrorings."""
    rng = np.random.default_rng(0)
    samples = [
        sample_pair(pair, scale, SAMPLES_PER_PAIR[dataset], rng)
        for dataset in DATASETS
        for pair in iter_reduced_pairs(dataset, "train", scale, step=1 if scale == 4 else 4)
    ]
    windows, blocks = (
        np.concatenate([np.flip(array, axes).reshape(len(array), -1) for axes in ((), 1, 2, (1, 2))])
        for array in map(np.concatenate, zip(*samples, strict=True))
    )
    return torch.from_numpy(np.delete(windows, FEATURE_COUNT // 2, axis=1)), torch.from_numpy(blocks)


def fit_filter(
    features: torch.Tensor, blocks: torch.Tensor, hidden_sizes: tuple[int, ...], step_count: int
) -> list[torch.Tensor]:
    """Return the layers' matrices. They are fitted on whitened features, which the result no longer needs."""
    torch.manual_seed(0)
    eigenvalues, eigenvectors = torch.linalg.eigh(features.T @ features / len(features))
    whitening = (eigenvectors / eigenvalues.sqrt()).T
    features = features @ whitening.T
    sizes = zip((FEATURE_COUNT, *hidden_sizes), hidden_sizes, strict=False)
    layers = [torch.randn(2 * outputs, inputs) / inputs**0.5 for inputs, outputs in sizes]
    linear, output = blocks.T @ features / len(features), torch.zeros(blocks.shape[1], hidden_sizes[-1])
    parameters = [matrix.requires_grad_() for matrix in (*layers, linear, output)]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True)
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / step_count)
        indices = torch.randint(len(features), (BATCH_SIZE,))
        hidden = batch = features[indices].T
        for layer in layers:
            value, gate = layer[::2] @ hidden, (layer[1::2] @ hidden).abs()
            hidden = value * gate / (value.abs() + gate + float(GATE_EPSILON))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(linear @ batch + output @ hidden, blocks[indices].T).backward()
        optimizer.step()
    return [layers[0] @ whitening, *layers[1:], torch.cat([linear @ whitening, output], dim=1)]


def main() -> None:
    torch.set_num_threads(1)
    document: dict[str, object] = {"version": 1}
    for scale, hidden_sizes in HIDDEN_SIZES.items():
        matrices = fit_filter(*load_samples(scale), hidden_sizes, STEP_COUNTS[scale])
        document[str(scale)] = [matrix.detach().double().numpy().round(5).tolist() for matrix in matrices]
    WEIGHTS_PATH.write_text(json.dumps(document, separators=(",", ":")).replace("],", "],\n") + "\n")


if __name__ == "__main__":
    main()
