"""Running a network on an image of any size, within bounded memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Planes: TypeAlias = NDArray[np.float32]
"""(channels, h, w)."""


@dataclass(frozen=True, slots=True)
class Tiling:
    """A network's constraints on its input size. Every length is a multiple of `unit_px`."""

    unit_px: int
    """The sides of the input must be multiples of this."""
    receptive_radius_px: int
    """The radius of the receptive field. Tiles overlap by twice this, so they leave no seam."""
    max_side_px: int

    def run_network(self, network: Callable[[Planes], Planes], planes: Planes) -> NDArray[np.float32]:
        """Return the (h, w) output of `network` on `planes`. All tiles share one size, and so one engine."""
        height, width = planes.shape[1:]
        padding = [(0, -length % self.unit_px) for length in (height, width)]
        padded = np.pad(planes, [(0, 0), *padding], "symmetric")
        out = np.empty(padded.shape[1:], np.float32)
        for (rows, top), (columns, left) in itertools.product(*map(self._iter_spans, out.shape)):
            tile = network(np.ascontiguousarray(padded[:, rows, columns]))
            out[rows, columns][top:, left:] = tile[0, top:, left:]
        return out[:height, :width]

    def _iter_spans(self, length: int) -> Iterator[tuple[slice, int]]:
        """Yield each tile's extent, and the number of its leading pixels that the previous tile supplies."""
        overlap = 2 * self.receptive_radius_px
        tile_count = max(1, -((overlap - length) // (self.max_side_px - overlap)))
        stride = -((overlap - length) // (tile_count * self.unit_px)) * self.unit_px
        for index in range(tile_count):
            start = min(index * stride, length - stride - overlap)
            yield slice(start, start + stride + overlap), self.receptive_radius_px if index else 0
