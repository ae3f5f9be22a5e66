"""The registry of fusion methods. Each is imported only when it is opened."""

from __future__ import annotations

import pkgutil
from pathlib import Path
from typing import get_args

from rtfuse.config import FusionConfig
from rtfuse.errors import InputError
from rtfuse.protocols import Backend, FusionMethod

METHODS = {
    "generator": "rtfuse.methods.generator.method:open_method",
    "pyramid": "rtfuse.methods.classic.method:open_pyramid",
    "blend": "rtfuse.methods.classic.method:open_blend",
    "polar-net": "rtfuse.methods.polar_net.method:open_method",
    "latlrr-gan": "rtfuse.methods.latlrr_gan.method:open_method",
    "attention-gan": "rtfuse.methods.attention_gan.method:open_method",
    "rpca-latlrr": "rtfuse.methods.rpca_latlrr.method:open_method",
    "nsst-pcnn": "rtfuse.methods.nsst_pcnn.method:open_method",
}
VGG_METHODS = ("latlrr-gan", "rpca-latlrr")


def open_method(
    name: str, backend: str = "auto", model: Path | None = None, vgg: str | Path | None = None
) -> FusionMethod:
    """Load a method. `model` is `detail` or a trained directory; `vgg` is vgg16, vgg19 or a directory."""
    if name not in METHODS:
        raise InputError(f"unknown method {name!r}; choose from {', '.join(METHODS)}")
    if backend not in get_args(Backend):
        raise InputError(f"unknown backend {backend!r}; choose from {', '.join(get_args(Backend))}")
    if vgg is not None and name not in VGG_METHODS:
        raise InputError(f"method {name} uses no VGG; leave vgg out, or choose {' or '.join(VGG_METHODS)}")
    open_function = pkgutil.resolve_name(METHODS[name])
    method: FusionMethod = (
        open_function(backend, model) if vgg is None else open_function(backend, model, vgg)
    )
    return method


def open_configured_method(config: FusionConfig) -> FusionMethod:
    return open_method(config.method, config.backend, config.model, config.vgg)


def list_method_specific_keys(config: FusionConfig) -> list[str]:
    """Return the keys set in `config` that belong to its own method, and may be invalid for another."""
    values = {"model": config.model, "vgg": config.vgg, "backend": config.backend not in ("auto", "cpu")}
    return [key for key, value in values.items() if value]


def select_method(config: FusionConfig, name: str) -> FusionConfig:
    """Return `config` for the method `name` with its bundled weights.

    The method-specific keys get their defaults, except that a method that uses VGG retains `vgg`.
    """
    keys = [key for key in list_method_specific_keys(config) if key != "vgg" or name not in VGG_METHODS]
    defaults = {key: FusionConfig.model_fields[key].default for key in keys}
    return config.model_copy(update={"method": name, **defaults})
