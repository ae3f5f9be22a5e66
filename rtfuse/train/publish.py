"""Writing a trained task to a model directory."""

from __future__ import annotations

from pathlib import Path

import torch

from rtfuse.config.recipe import Recipe
from rtfuse.errors import InputError, RtfuseError
from rtfuse.evaluate.timing import describe_machine
from rtfuse.formats.files import check_overwrite, check_writable
from rtfuse.formats.model_card import (
    BUNDLED_MODEL_DIRECTORY,
    CARD_FILE,
    CHECKPOINT_FILE,
    RECIPE_FILE,
    DataCredit,
    ModelCard,
    get_variant,
    read_card,
    write_card,
)
from rtfuse.methods.common.export import load_weights, save_weights
from rtfuse.train.checkpoint import TrainingState
from rtfuse.train.distributed import get_world_size
from rtfuse.train.recipe_writer import save_recipe
from rtfuse.train.samples import TrainingDataset
from rtfuse.train.task import Task


def check_output_directory(directory: Path, allow_existing: bool) -> None:
    """Raise `InputError` before training if the model could not be written to `directory` afterwards."""
    if (directory / CHECKPOINT_FILE).exists() and not allow_existing:
        raise InputError(f"{directory} holds an unfinished run; pass --resume, or --overwrite to start again")
    if not directory.is_dir() or any(directory.iterdir()):
        check_overwrite(directory, allow_existing)
    check_writable(directory / CARD_FILE)


def find_parent_model(recipe: Recipe, data_root: Path) -> Path | None:
    """Return the directory of the model that `recipe` fine-tunes, or None."""
    if recipe.start_from is None:
        return None
    bundled = BUNDLED_MODEL_DIRECTORY / recipe.start_from
    directory = bundled if (bundled / RECIPE_FILE).is_file() else data_root / recipe.start_from
    variant, parent_variant = map(
        get_variant, (recipe.settings, read_card(directory, recipe.method).settings)
    )
    if parent_variant != variant:
        raise InputError(
            f"{recipe.start_from} is of the {parent_variant} variant, and the recipe is not; "
            f'set variant = "{parent_variant}" under [settings], or pass --fine-tune {variant}'
        )
    return directory


def publish_model(
    task: Task, dataset: TrainingDataset, state: TrainingState, directory: Path, device: torch.device
) -> None:
    """Write the weights, exports, recipe and card. The scores are those of the weights as stored."""
    recipe, network = state.recipe, task.network.eval()
    parent = find_parent_model(recipe, state.data_root)
    parent_credits = read_card(parent).data if parent else ()
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise RtfuseError("the weights became non-finite in the last step; lower the learning rate")
    (directory / CARD_FILE).unlink(missing_ok=True)  # without its card, a partly replaced model is rejected
    save_weights(network, directory, half=recipe.precision == "fp16")
    load_weights(network, directory)
    with torch.no_grad():
        scores = task.validate(dataset.validation)
        network.cpu()
        task.export(directory)
    save_recipe(directory / RECIPE_FILE, recipe)

    credits = [
        DataCredit(
            name=sample_set.config.name,
            scenes=len(sample_set.training),
            credit=sample_set.config.credit,
            licence=sample_set.config.licence,
        )
        for sample_set in dataset.sets
    ]
    card = ModelCard(
        version=2 if get_variant(recipe.settings) == "natural" else 1,
        method=recipe.method,
        layers=recipe.layers,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        settings=recipe.settings,
        steps=recipe.steps,
        training_s=round(state.training_s, 1),
        trained_on=f"{get_world_size()} × {_describe_device(device)}",
        data=tuple(dict.fromkeys([*credits, *parent_credits])),
        scores={"validation": {name: round(value, 4) for name, value in scores.items()}},
    )
    write_card(directory, card)


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.get_num_threads()} thread(s) of {describe_machine()['cpu']}"
