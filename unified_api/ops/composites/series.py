"""What the definitions of special functions are made of: power series, and sines of `pi * x`."""

import math
from collections.abc import Iterable

from unified_api.core import Tensor
from unified_api.ops.creation import full_like
from unified_api.ops.elementwise import round, sin

LOG_ROOT_TAU = math.log(math.tau) / 2


def polynomial(x: Tensor, coefficients: Iterable[float]) -> Tensor:
    """The sum of `coefficients[k] * x**k`, by Horner's rule."""
    *lower, leading = map(float, coefficients)
    total = full_like(x, leading)
    for coefficient in reversed(lower):
        total = total * x + coefficient if coefficient else total * x
    return total


def sin_and_cos_pi(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of `pi * x`. Half turns are taken off before any rounding, so the zeros are exact."""
    whole = round(x)
    rest = x - whole
    sign = 1 - 2 * abs(whole - 2 * round(whole / 2))
    return sign * sin(math.pi * rest), sign * sin(math.pi * (0.5 - abs(rest)))
