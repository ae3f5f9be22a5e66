"""The discriminator of the adversarial stage."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm


class PatchDiscriminator(nn.Module):
    """Scores each patch of an image for its resemblance to one source.

    The input is high-pass filtered. Otherwise the discriminator would separate the sources by brightness and
    pull the fused image towards their mean.
    """

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, out_channels in ((1, 16), (16, 32), (32, 32)):
            layers += [
                spectral_norm(nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1)),
                nn.LeakyReLU(0.2),
            ]
        self.layers = nn.Sequential(*layers, spectral_norm(nn.Conv2d(32, 1, 1)))

    def forward(self, image: Tensor) -> Tensor:
        low_pass = functional.interpolate(functional.avg_pool2d(image, 8), image.shape[-2:], mode="bilinear")
        scores: Tensor = self.layers(8 * (image - low_pass))
        return scores
