"""Each public module of a command package defines a Typer `app` that holds its commands."""

from __future__ import annotations

import importlib
import pkgutil

import typer


def add_commands(parent: typer.Typer, package: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if not module.name.startswith("_"):
            parent.add_typer(importlib.import_module(f"{package}.{module.name}").app)
