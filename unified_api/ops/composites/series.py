"""The building blocks of the special functions' definitions: polynomials, and `sin(pi * x)`."""

import math
from collections.abc import Iterable

from unified_api.core import Tensor
from unified_api.ops.creation import full_like
from unified_api.ops.elementwise import round, sin

LOG_ROOT_TAU = math.log(math.tau) / 2  # `log(sqrt(2 * pi))`


def polynomial(x: Tensor, coefficients: Iterable[float]) -> Tensor:
    """Return the sum of `coefficients[k] * x**k`, by Horner's rule."""
    *lower_coefficients, leading = map(float, coefficients)
    total = full_like(x, leading)
    for coefficient in reversed(lower_coefficients):
        total = total * x
        if coefficient != 0:
            total = total + coefficient
    return total


def sin_and_cos_pi(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `sin(pi * x)` and `cos(pi * x)`, with exact zeros, and accurately for a large `x`.

    The nearest whole number is taken off `x`, which is exact, before the product with pi rounds.
    """
    whole = round(x)
    fraction = x - whole
    sign = 1 - 2 * abs(whole - 2 * round(whole / 2))  # `(-1) ** whole`
    sine = sign * sin(math.pi * fraction)
    cosine = sign * sin(math.pi * (0.5 - abs(fraction)))
    return sine, cosine
