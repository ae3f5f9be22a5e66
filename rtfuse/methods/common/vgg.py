"""The convolutions of a pretrained VGG16 or VGG19, for grey images."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import safetensors
import torch
from torch import Tensor, nn

from rtfuse.errors import InputError

HUB_MODELS = {"vgg16": "timm/vgg16.tv_in1k", "vgg19": "timm/vgg19.tv_in1k"}
WIDTHS = (64, 128, 256, 512, 512)
"""The channels of the five layer groups. Each group has half the resolution of the previous one."""

_WEIGHTS_FILE = "model.safetensors"
_GROUP_DEPTHS = {"vgg16": (2, 2, 3, 3, 3), "vgg19": (2, 2, 4, 4, 4)}
_ONLY_IN_VGG19 = "features.34.weight"
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def find_vgg(source: str | Path) -> Path:
    """Return the weights file of `vgg16` or `vgg19` (downloaded once), or that in directory `source`."""
    if source not in HUB_MODELS:
        path = Path(source).expanduser() / _WEIGHTS_FILE
        if not path.is_file():
            raise InputError(
                f"there is no {path}; set vgg to vgg16, vgg19 or a directory that holds {_WEIGHTS_FILE}"
            )
        return path
    model = HUB_MODELS[str(source)]
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(model, _WEIGHTS_FILE), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(model, _WEIGHTS_FILE))
    except OSError as error:
        alternative = ", or to vgg16" if source == "vgg19" else ""
        raise InputError(
            f"cannot download {model} from the Hugging Face hub ({type(error).__name__}); "
            f"set vgg to a directory that holds its {_WEIGHTS_FILE}{alternative}"
        ) from error


def build_layers(kind: str) -> tuple[nn.Sequential, dict[str, int]]:
    """Return the layers as torchvision numbers them, and each ReLU's index by its conventional name."""
    layers, relu_indices, channels = nn.Sequential(), {}, 3
    for group, (width, depth) in enumerate(zip(WIDTHS, _GROUP_DEPTHS[kind], strict=True), start=1):
        for number in range(1, depth + 1):
            layers.extend([nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)])
            relu_indices[f"relu{group}_{number}"], channels = len(layers) - 1, width
        layers.append(nn.MaxPool2d(2))
    return layers, relu_indices


class Vgg(nn.Module):
    """A frozen VGG that returns the features at `taps`, such as `relu1_2`, of (n, 1, h, w) in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, weights: Path, taps: Sequence[str]) -> None:
        super().__init__()
        try:
            with safetensors.safe_open(weights, "pt") as stored:
                self.kind = "vgg19" if _ONLY_IN_VGG19 in set(stored.keys()) else "vgg16"
                layers, relu_indices = build_layers(self.kind)
                if unknown := set(taps) - set(relu_indices):
                    raise InputError(
                        f"{self.kind} has no layer {min(unknown)}; use {', '.join(relu_indices)}"
                    )
                self._taps = [relu_indices[tap] for tap in taps]
                self.features = nn.Sequential(*list(layers)[: max(self._taps) + 1])
                self.load_state_dict({name: stored.get_tensor(name) for name in self.state_dict()})
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{weights} is corrupt or is no VGG16 or VGG19; use the file of {HUB_MODELS['vgg16']}"
            ) from error
        self.register_buffer("mean", torch.tensor(_IMAGENET_MEAN).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(_IMAGENET_STD).view(1, 3, 1, 1), persistent=False)
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        x, features = (images - self.mean) / self.std, []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self._taps:
                features.append(x)
        return features
