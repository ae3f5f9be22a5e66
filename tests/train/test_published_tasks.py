"""Training the four published thermal and visible methods for a few steps of their bundled recipes."""

import numpy as np
import pytest
import safetensors.torch
import torch

import rtfuse
from rtfuse.config.recipe import DatasetConfig, load_recipe
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.errors import InputError
from rtfuse.formats.images import write_image
from rtfuse.formats.model_card import BUNDLED_MODEL_DIRECTORY, RECIPE_FILE, WEIGHTS_FILE
from rtfuse.methods.common.filters import compute_sobel
from rtfuse.methods.registry import VGG_METHODS
from rtfuse.train.checkpoint import TrainingState
from rtfuse.train.data import load_dataset
from rtfuse.train.loop import TrainingRun
from rtfuse.train.methods import find_task
from rtfuse.train.published.attention_gan import compute_ms_ssim
from rtfuse.train.published.latlrr_gan import compute_content_loss
from rtfuse.train.task import StepContext
from tests.support.gpu import parametrize_devices
from tests.support.vgg import write_vgg

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    directory = write_vgg(tmp_path_factory.mktemp("data"))
    for index in range(3):
        visible = SimulatedScene("visible", (64, 56)).render(index)
        write_image(directory / "visible" / f"{index}.png", visible)
        write_image(directory / "thermal" / f"{index}.png", 255 - visible[::-1, :, 0])
    return directory


def load_short_recipe(path, data_root, **overrides):
    recipe = load_recipe(path)
    test_settings = {"vgg": str(data_root), "patches": 1}
    return recipe.model_copy(
        update={
            "steps": 2,
            "batch": 1,
            "validations": 1,
            "crop_px": min(recipe.crop_px, 64),
            "settings": {key: test_settings.get(key, value) for key, value in recipe.settings.items()},
            "data": (DatasetConfig(name="simulated", thermal="thermal", visible="visible"),),
            **overrides,
        }
    )


@parametrize_devices
@pytest.mark.parametrize("method", ["latlrr-gan", "attention-gan", "rpca-latlrr", "nsst-pcnn"])
def test_a_bundled_recipe_makes_a_half_precision_model_that_fuses(method, data_root, tmp_path, device):
    TrainingRun(
        TrainingState(
            recipe=load_short_recipe(BUNDLED_MODEL_DIRECTORY / method / RECIPE_FILE, data_root),
            data_root=data_root,
        ),
        tmp_path,
        device,
    ).train()
    assert {tensor.dtype for tensor in safetensors.torch.load_file(tmp_path / WEIGHTS_FILE).values()} == {
        torch.float16
    }
    visible = SimulatedScene("visible", (40, 30)).render(0)[..., 1].copy()
    with rtfuse.Fuser(method, "cpu", tmp_path, data_root if method in VGG_METHODS else None) as fuser:
        assert np.corrcoef(fuser(thermal=visible, visible=visible).ravel(), visible.ravel())[0, 1] > 0.9


@pytest.mark.parametrize("method", ["latlrr-gan", "attention-gan"])
def test_paper_schedule_step_updates_generator_and_discriminators(method, data_root):
    recipe = load_short_recipe(BUNDLED_MODEL_DIRECTORY / f"{method}-paper.toml", data_root)
    torch.manual_seed(0)
    task = find_task(method)(recipe, load_dataset(recipe, data_root), CPU)
    discriminators = [
        component for component in task.components.values() if isinstance(component, torch.nn.Module)
    ]
    weights = [
        parameter
        for module in (task.network, *discriminators)
        for parameter in module.parameters()
        if parameter.ndim > 1
    ]
    before = [weight.detach().clone() for weight in weights]
    task.train_step(StepContext(0, 0.0, np.random.default_rng(0), None))
    assert discriminators and not any(map(torch.equal, before, weights))


@pytest.mark.parametrize("method", ["latlrr-gan", "attention-gan", "nsst-pcnn"])
def test_unsupported_crop_size_is_rejected(method, data_root):
    recipe = load_short_recipe(BUNDLED_MODEL_DIRECTORY / method / RECIPE_FILE, data_root, crop_px=70)
    with pytest.raises(InputError, match="pixels; use"):
        find_task(method)(recipe, load_dataset(recipe, data_root), CPU)


def test_the_content_loss_is_thermal_intensity_and_eight_times_visible_gradient():
    components = torch.rand(2, 2, 12, 12, generator=torch.Generator().manual_seed(0))
    thermal, visible = components.split(1, 1)
    assert torch.isclose(
        compute_content_loss(visible + 0.1, components), (visible + 0.1 - thermal).square().mean()
    )
    gradient_error = sum(
        (a - b).square().mean() for a, b in zip(compute_sobel(thermal), compute_sobel(visible), strict=True)
    )
    assert torch.isclose(compute_content_loss(thermal, components), 8 * gradient_error)


def test_ms_ssim_is_one_for_a_copy_and_falls_with_noise():
    image, noise = torch.rand(2, 1, 1, 48, 48, generator=torch.Generator().manual_seed(0))
    scores = [compute_ms_ssim(image, image + amount * (noise - 0.5)).item() for amount in (0, 0.3, 1)]
    assert scores[0] == pytest.approx(1, abs=1e-4) and scores[0] > scores[1] > scores[2]
