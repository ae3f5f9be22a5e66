"""The registry of trainable methods. Each module defines `open_task`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from rtfuse.errors import InputError

if TYPE_CHECKING:
    from rtfuse.train.task import OpenTask

TASKS = {
    "generator": "rtfuse.train.generator.task",
    "polar-net": "rtfuse.train.published.polar_net",
    "latlrr-gan": "rtfuse.train.published.latlrr_gan",
    "attention-gan": "rtfuse.train.published.attention_gan",
    "rpca-latlrr": "rtfuse.train.published.rpca_latlrr",
    "nsst-pcnn": "rtfuse.train.published.nsst_pcnn",
}


def check_trainable(method: str) -> None:
    if method not in TASKS:
        raise InputError(f"{method!r} is not a method that can be trained; use {', '.join(TASKS)}")


def find_task(method: str) -> OpenTask:
    check_trainable(method)
    open_task: OpenTask = importlib.import_module(TASKS[method]).open_task
    return open_task
