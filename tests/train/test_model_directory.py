import json
import shutil

import pytest
from torch import nn

from benchmarks.model_scores import add_scores
from rtfuse.config.recipe import load_recipe
from rtfuse.errors import InputError
from rtfuse.formats.model_card import (
    BUNDLED_MODEL_DIRECTORY,
    CARD_FILE,
    RECIPE_FILE,
    WEIGHTS_FILE,
    find_bundled_model,
    read_card,
)
from rtfuse.methods.common.export import load_weights
from rtfuse.train.methods import TASKS
from rtfuse.train.recipe_writer import save_recipe

RECIPES = sorted(BUNDLED_MODEL_DIRECTORY.rglob("*.toml"))


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(BUNDLED_MODEL_DIRECTORY / "polar-net", tmp_path / "model")


@pytest.mark.parametrize(
    "path", RECIPES, ids=[str(path.relative_to(BUNDLED_MODEL_DIRECTORY)) for path in RECIPES]
)
def test_bundled_recipes_use_credited_unrestricted_training_data_by_relative_path(path):
    recipe = load_recipe(path)
    assert recipe.method in TASKS
    assert (
        recipe.start_from is None or (BUNDLED_MODEL_DIRECTORY / recipe.start_from.name / CARD_FILE).is_file()
    )
    for dataset in recipe.data:
        assert dataset.credit
        assert dataset.licence != "not recorded"
        for directory in dataset.inputs.values():
            assert not directory.is_absolute()
            assert "train" in directory.parts
            assert "wen" not in directory.parts  # for non-commercial use only
    if path.name == RECIPE_FILE:
        card = read_card(path.parent, recipe.method)
        assert (card.steps, card.layers) == (recipe.steps, recipe.layers)
        assert {dataset.name for dataset in card.data} >= {dataset.name for dataset in recipe.data}


@pytest.mark.parametrize("modalities", [("thermal",), ("dolp",), ("thermal", "dolp")])
def test_bundled_model_is_found_by_modalities(modalities):
    assert read_card(find_bundled_model("generator", modalities)).layers == modalities


def test_recipe_round_trips_and_keeps_comments(model):
    recipe, text = load_recipe(model / RECIPE_FILE), (model / RECIPE_FILE).read_bytes()
    save_recipe(model / RECIPE_FILE, recipe)
    assert (model / RECIPE_FILE).read_bytes() == text
    changed = recipe.model_copy(update={"seed": 7})
    save_recipe(model / RECIPE_FILE, changed)
    assert load_recipe(model / RECIPE_FILE) == changed


def test_scores_are_added_to_a_card(model):
    add_scores(model, "custom", {"Qabf": 0.123456})
    assert read_card(model).scores["custom"] == {"Qabf": 0.1235}
    assert "validation" in read_card(model).scores


def test_wrong_corrupt_or_newer_model_raises_input_error(model):
    with pytest.raises(InputError, match="for polar-net, not generator"):
        read_card(model, "generator")
    with pytest.raises(InputError, match="another shape"):
        load_weights(nn.Linear(1, 1), model)
    (model / WEIGHTS_FILE).write_bytes(b"\x80\x04 a pickle")
    with pytest.raises(InputError, match="corrupt"):
        load_weights(nn.Linear(1, 1), model)
    (model / CARD_FILE).write_text(
        json.dumps({**json.loads((model / CARD_FILE).read_text()), "version": 3, "new": 1})
    )
    with pytest.raises(InputError, match="upgrade rtfuse"):
        read_card(model)
    (model / CARD_FILE).write_text("{")
    with pytest.raises(InputError, match="not valid JSON"):
        read_card(model)
