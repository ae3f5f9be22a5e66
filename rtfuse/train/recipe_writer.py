"""Writing the recipe into a model directory."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import tomlkit

from rtfuse.config.recipe import Recipe, load_recipe
from rtfuse.errors import InputError
from rtfuse.formats.files import write_atomically


def save_recipe(path: Path, recipe: Recipe) -> None:
    """Write `recipe` as TOML, unless `path` already holds an equal recipe, whose comments are then kept."""
    with suppress(InputError):
        if load_recipe(path) == recipe:
            return
    text = tomlkit.dumps(recipe.model_dump(mode="json", exclude_none=True))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
