import cv2
import numpy as np
import pytest
import torch

from rtfuse.evaluate.metrics import score
from rtfuse.methods.common.filters import (
    Moments,
    compute_edge_strength,
    compute_sobel,
    compute_ssim_map,
    compute_window_mean,
)
from rtfuse.train.samples import to_batch
from tests.support.synthetic_inputs import make_texture

IMAGES = make_texture(0), make_texture(1)
A, B = (to_batch([image], torch.device("cpu")) for image in IMAGES)


def test_sobel_and_box_mean_match_opencv():
    plane = A[0, 0].numpy()
    for actual, order in zip(compute_sobel(A), [(1, 0), (0, 1)], strict=True):
        np.testing.assert_allclose(actual[0, 0], cv2.Sobel(plane, -1, *order)[1:-1, 1:-1], atol=1e-5)
    np.testing.assert_allclose(
        compute_window_mean(A, 5, None)[0, 0], cv2.blur(plane, (5, 5))[2:-2, 2:-2], atol=1e-5
    )


def test_ssim_map_matches_ssim_metric():
    expected = score(IMAGES[0], *IMAGES, ["SSIM"])["SSIM"]
    assert compute_ssim_map(Moments(A), Moments(B)).mean().item() == pytest.approx(expected, abs=1e-4)


def test_a_flat_image_has_a_finite_gradient():
    flat = torch.zeros(1, 1, 8, 8, requires_grad=True)
    compute_edge_strength(flat).sum().backward()
    assert flat.grad.isfinite().all()
