"""Float32 approximations, accurate to about 1e-5, that vectorise inside a kernel where libm calls do not."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import float32 as f32

from rtfuse.runtime.jit import inline

HALF_PI = f32(np.pi / 2)
LOG2_E = f32(np.log2(np.e))

_MANTISSA_BITS = 23
_SQRT_HALF_BITS = int(f32(np.sqrt(0.5)).view(np.int32))


@inline
def approximate_log2(x: Any) -> Any:
    """Return log2(`x`) for positive `x`. Zero gives -127, so that x·log2(x) is 0 there."""
    bits = f32(x).view(np.int32)
    exponent = np.int32(bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    m = np.int32(bits - (exponent << _MANTISSA_BITS)).view(np.float32) - f32(1)
    high_order_terms = f32(-0.3674924) + m * (f32(0.3221677) + m * f32(-0.2065972))
    return f32(np.int32(exponent)) + m * (
        f32(1.4427135) + m * (f32(-0.7211317) + m * (f32(0.4793469) + m * high_order_terms))
    )


@inline
def approximate_exp2(x: Any) -> Any:
    """Return 2 ** `x` for `x` below 127."""
    x = max(x, f32(-126))
    integer_part = np.floor(x)
    m = x - integer_part
    scale = np.int32((np.int32(integer_part) + 127) << _MANTISSA_BITS).view(np.float32)
    return scale * (
        f32(1) + m * (f32(0.6930185) + m * (f32(0.2414459) + m * (f32(0.0519498) + m * f32(0.0135817))))
    )


@inline
def approximate_arctan_ratio(dy: Any, dx: Any) -> Any:
    """Return arctan(`dy` / `dx`) for integer-valued arguments, and π/2 where `dx` is 0."""
    is_steep = abs(dy) >= abs(dx)
    t = min(abs(dy), abs(dx)) / max(abs(dy), abs(dx), f32(1))
    s = t * t
    angle = t * (
        f32(0.9998663)
        + s * (f32(-0.3303039) + s * (f32(0.1801553) + s * (f32(-0.0851501) + s * f32(0.0208419))))
    )
    angle = HALF_PI - angle if is_steep else angle
    return -angle if dy * dx < 0 else angle


@inline
def approximate_tan(x: Any) -> Any:
    """Return tan(`x`) for `x` from 0 to 1.48, by five terms of Lambert's continued fraction."""
    s = x * x
    return x * (f32(945) + s * (s - f32(105))) / (f32(945) + s * (f32(15) * s - f32(420)))
