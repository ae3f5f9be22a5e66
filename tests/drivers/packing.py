import numpy as np


def pack12(pixels, packing):
    """Pack (h, w) 12-bit pixels into the (h, 3w/2) bytes that a camera sends."""
    first, second = pixels[:, ::2], pixels[:, 1::2]
    first_byte, nibble = (first & 255, first >> 8) if packing == "12p" else (first >> 4, first & 15)
    triples = np.stack([first_byte, nibble | (second & 15) << 4, second >> 4], axis=-1)
    return triples.astype(np.uint8).reshape(len(pixels), -1)
