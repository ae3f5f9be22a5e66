"""Resolving command-line options to a recipe."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rtfuse.config.recipe import DatasetConfig, Recipe, load_recipe
from rtfuse.errors import InputError
from rtfuse.formats.model_card import (
    BUNDLED_MODEL_DIRECTORY,
    CARD_FILE,
    RECIPE_FILE,
    find_bundled_model,
    read_card,
)
from rtfuse.formats.recording.reader import find_takes
from rtfuse.schema import Modality, parse_variant_name, validate_model
from rtfuse.train.methods import TASKS, check_trainable

_FINE_TUNING_FRACTION = 0.2  # of the parent recipe's steps and learning rate


def resolve_recipe(
    method: str | None,
    recipe_name: str | None,
    fine_tune: str | None,
    dataset_config: DatasetConfig | None,
    overrides: Mapping[str, Any],
) -> Recipe:
    """Return the recipe to train with, after applying `dataset_config` and `overrides`.

    It is based on `recipe_name`, else on the recipe of `fine_tune`, else on that of the bundled model for the
    dataset's modalities.
    """
    modalities = _list_modalities(dataset_config) if dataset_config else ()
    parent = _find_model(fine_tune, modalities) if fine_tune else None
    if recipe_name:
        recipe = load_recipe(_find_recipe(recipe_name))
    else:
        check_trainable(method or "generator")
        recipe = load_recipe((parent or find_bundled_model(method or "generator", modalities)) / RECIPE_FILE)
    if method not in (None, recipe.method):
        raise InputError(f"that recipe is for {recipe.method}, not {method}; leave out --method")
    if dataset_config and not set(modalities) & set(recipe.layers):
        required = " and ".join(recipe.layers)
        raise InputError(f"that model fuses {required}, which the training data lacks; choose another model")

    fields = recipe.model_dump()
    if dataset_config:
        fields["data"] = [dataset_config]
    if dataset_config and not recipe_name:
        fields["start_from"] = None  # use the bundled recipe's settings, but not its initial weights
    if parent:
        fields["start_from"] = parent.name if parent.parent == BUNDLED_MODEL_DIRECTORY else parent
    if parent and not recipe_name:
        fields["steps"] = max(1, round(recipe.steps * _FINE_TUNING_FRACTION))
        fields["learning_rate"] = recipe.learning_rate * _FINE_TUNING_FRACTION
    fields |= {key: value for key, value in overrides.items() if key != "adversarial_steps"}
    scaled_adversarial_steps = recipe.adversarial.steps * fields["steps"] // recipe.steps
    fields["adversarial"]["steps"] = overrides.get("adversarial_steps", scaled_adversarial_steps)
    return validate_model(Recipe, fields, "the options")


def _list_modalities(dataset_config: DatasetConfig) -> tuple[Modality, ...]:
    recorded_roles = (
        find_takes(dataset_config.recording)[0].read_rig_snapshot().settings.get("cameras", ())
        if dataset_config.recording
        else ()
    )
    input_names = {*dataset_config.inputs, *recorded_roles}
    present: dict[Modality, bool] = {
        "thermal": "thermal" in input_names,
        "dolp": bool(input_names & {"polar", "dolp"}),
    }
    return tuple(modality for modality, is_present in present.items() if is_present)


def _find_model(name: str, modalities: tuple[Modality, ...]) -> Path:
    """Return the model directory for `name`: a path, else a method's or a named bundled model."""
    directory = Path(name).resolve()
    if not (directory / CARD_FILE).exists():
        if name in TASKS:
            directory = find_bundled_model(name, modalities)
        elif variant := parse_variant_name(Path(name)):
            directory = find_bundled_model("generator", modalities, variant)
        elif (BUNDLED_MODEL_DIRECTORY / name / CARD_FILE).exists():
            directory = BUNDLED_MODEL_DIRECTORY / name
    read_card(directory)
    return directory


def _find_recipe(name: str) -> Path:
    for path in (
        Path(name),
        Path(name) / RECIPE_FILE,
        BUNDLED_MODEL_DIRECTORY / name / RECIPE_FILE,
        BUNDLED_MODEL_DIRECTORY / f"{name}.toml",
    ):
        if path.is_file():
            return path
    names = (
        path.parent.name if path.name == RECIPE_FILE else path.stem
        for path in BUNDLED_MODEL_DIRECTORY.rglob("*.toml")
    )
    bundled = ", ".join(sorted(names))
    raise InputError(f"there is no recipe {name}; name a TOML file, a model's directory or one of {bundled}")
