"""A simulated polarization sensor with known faults, and a 12-bit packer."""

import numpy as np

from rtfuse.frame import SONY_LAYOUT


class FaultySensor:
    """A 12-bit sensor with uneven dark levels, gains and analysers, shot noise, vignetting and defects."""

    ELECTRONS_PER_COUNT = 2.5

    def __init__(self, shape=(128, 160), layout=SONY_LAYOUT, tints=((1, 1), (1, 1))):
        self.rng = rng = np.random.default_rng(5)

        def tile_pattern(values):
            return np.tile(values, (shape[0] // len(values), shape[1] // len(values)))

        self.dark = 60 + rng.normal(0, 6, shape)
        self.gain = tile_pattern([[1.04, 0.98], [1.01, 0.96]]) * rng.normal(1, 0.03, shape)
        self.gain *= tile_pattern(np.kron(tints, np.ones((2, 2))))
        self.angle_rad = np.radians(
            tile_pattern(np.add(layout, [[1.5, -2], [1, 0.5]])) + rng.normal(0, 1.5, shape)
        )
        self.contrast = rng.uniform(0.88, 0.98, shape)
        y, x = np.mgrid[-1 : 1 : shape[0] * 1j, -1 : 1 : shape[1] * 1j]
        self.vignette = 1 - 0.08 * (y**2 + x**2)
        self.defects = rng.choice(self.dark.size, 24, replace=False)
        self.dark.flat[self.defects[:8]] = 1500
        self.dark.flat[self.defects[8:12]] = 5000
        self.gain.flat[self.defects[12:]] = 0

    def capture_frame(self, mean, dolp=0.0, aolp_deg=0.0, frames=1):
        """Return the rounded mean of `frames` exposures."""
        transmission = 1 + dolp * self.contrast * np.cos(2 * (self.angle_rad - np.radians(aolp_deg)))
        electrons = self.ELECTRONS_PER_COUNT * frames
        counts = self.rng.poisson(mean * self.vignette * self.gain * transmission * electrons) / electrons
        return np.rint(np.minimum(counts + self.dark, 4095)).astype(np.uint16)


def pack12(pixels, packing):
    flat = np.append(pixels, np.zeros(pixels.size % 2, np.uint16))
    first, second = flat[::2], flat[1::2]
    byte0, nibble = (first & 255, first >> 8) if packing == "12p" else (first >> 4, first & 15)
    triples = np.column_stack([byte0, nibble | (second & 15) << 4, second >> 4])
    return triples.astype(np.uint8).tobytes()[: (3 * pixels.size + 1) // 2]
