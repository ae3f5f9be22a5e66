"""A model directory: a card, safetensors weights, ONNX exports and the recipe. Nothing is pickled.

The card is written last, so a directory with a card is a finished model.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from rtfuse.errors import InputError
from rtfuse.formats.files import write_atomically
from rtfuse.schema import (
    Modality,
    Section,
    Variant,
    VersionedSection,
    parse_variant_name,
    read_text,
    read_toml,
    validate_model,
)

CARD_FILE = "card.json"
WEIGHTS_FILE = "weights.safetensors"
ONNX_FILE = "model.onnx"
RECIPE_FILE = "recipe.toml"
CHECKPOINT_FILE = "checkpoint.safetensors"

BUNDLED_MODEL_DIRECTORY = Path(__file__).parent.parent / "weights"
"""Contains one directory for each model that is bundled with rtfuse."""


def get_variant(settings: Mapping[str, Any]) -> Variant:
    """Return the variant that the `settings` of a generator's recipe or card describe."""
    return "natural" if settings.get("variant") == "natural" else "detail"


class DataCredit(Section):
    name: str
    scenes: int
    """The number of training samples, excluding the validation set."""
    credit: str
    licence: str
    """The licence as the dataset's publisher states it."""


class ModelCard(VersionedSection):
    version: int = Field(2, ge=1)
    """2 for the generator's natural variant, which a reader of version 1 would run wrongly; otherwise 1."""
    method: str
    layers: tuple[Modality, ...]
    parameters: int
    settings: dict[str, Any] = Field(default_factory=dict)
    """The recipe's method settings, from which the network is rebuilt."""
    steps: int
    training_s: float
    trained_on: str
    """The device and the number of ranks."""
    data: tuple[DataCredit, ...]
    """Includes the datasets of the model that it was fine-tuned from."""
    scores: dict[str, dict[str, float]]
    """By dataset, then by metric. Training adds `validation`."""


def read_card(directory: Path, method: str | None = None) -> ModelCard:
    """Read the card of the model in `directory`. If `method` is given, the card's method must equal it."""
    path = directory / CARD_FILE
    if not path.is_file():
        if (directory / CHECKPOINT_FILE).is_file():
            raise InputError(f"{directory} is still in training; finish it with rtfuse train --resume")
        if parse_variant_name(directory):
            raise InputError(f"{directory} is a model for generator, not {method}; use the method generator")
        raise InputError(
            f"{directory} is not a model: it has no {CARD_FILE}; name a directory made by rtfuse train"
        )
    try:
        card = validate_model(ModelCard, json.loads(read_text(path)), path)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON ({error}); copy the model again") from error
    if method not in (None, card.method):
        raise InputError(
            f"{directory} is a model for {card.method}, not {method}; use the method {card.method}"
        )
    return card


def write_card(directory: Path, card: ModelCard) -> None:
    with write_atomically(directory / CARD_FILE) as temporary_path:
        temporary_path.write_text(card.model_dump_json(indent=2) + "\n", encoding="utf-8")


def find_bundled_model(method: str, modalities: Collection[Modality], variant: Variant = "natural") -> Path:
    """Return the bundled model of `method` that supports `modalities` and the fewest other modalities."""
    prefix = "natural" if (method, variant) == ("generator", "natural") else method
    modalities_by_directory = {
        path.parent: set(read_toml(path).unwrap()["layers"])
        for path in sorted(BUNDLED_MODEL_DIRECTORY.glob(f"{prefix}*/{RECIPE_FILE}"))
    }
    candidates = [
        directory for directory, supported in modalities_by_directory.items() if set(modalities) <= supported
    ]
    if not candidates:
        raise InputError(f"{method} does not fuse {' with '.join(modalities)}; choose another method")
    # With empty `modalities`, a thermal model is preferred to a DoLP model.
    return min(
        candidates,
        key=lambda path: (len(modalities_by_directory[path]), "dolp" in modalities_by_directory[path]),
    )
