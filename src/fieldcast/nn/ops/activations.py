"""Vectorized activations and their derivatives, accurate to float32, for fusion into kernels."""

from typing import Any

from fieldcast.nn.ops.kernel import inline
from fieldcast.nn.ops.vectors import select_if_less, shift_to_exponent

# Adding this leaves a float32 no bits for a fraction, and its lowest bits hold the biased exponent of 2**x.
_ROUNDING_OFFSET = 1.5 * 2**23 + 127


@inline
def _compute_exp(x: Any) -> Any:
    """Compute exp(x) as 2**n * exp(r) with small r. `x` is clamped to [-40, 40], so that products are not denormal."""
    x = select_if_less(x, -40.0, -40.0, select_if_less(40.0, x, 40.0, x))
    rounded = x * 1.4426950408889634 + _ROUNDING_OFFSET
    r = x - (rounded - _ROUNDING_OFFSET) * 0.6931471805599453
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * shift_to_exponent(rounded)


@inline
def compute_gelu(x: Any) -> tuple[Any, Any]:
    """Return the exact GELU and its derivative, using the error function of Abramowitz and Stegun, 7.1.26."""
    gaussian = _compute_exp(x * x * -0.5)
    t = 1 / (1 + 0.2316418883 * select_if_less(x, 0.0, 0.0 - x, x))
    tail = (
        gaussian * t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    )
    cdf = select_if_less(x, 0.0, tail, 1 - tail)
    return x * cdf, cdf + x * gaussian * 0.3989422804014327


@inline
def compute_silu(x: Any) -> tuple[Any, Any]:
    """Return SiLU and its derivative."""
    sigmoid = 1 / (1 + _compute_exp(0.0 - x))
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))
