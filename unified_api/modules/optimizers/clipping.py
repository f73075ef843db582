"""Clips the joint norm of a set of gradients, at any magnitude that their dtype can hold.

Squaring the entries as they are could overflow or underflow. So the norm is measured in units of
the largest entry. Then no square overflows, and a square that underflows is too small to matter.
"""

import functools

from unified_api.core import Tensor, dtypes
from unified_api.ops.elementwise import abs, add, maximum, minimum, sqrt, square, where
from unified_api.ops.tensor.conversion import cast

# The unit stays between `1 / limit` and `limit`, so that neither it nor its reciprocal is
# subnormal. Some backends flush subnormal numbers to 0.
_UNIT_LIMITS = {dtypes.float32: 2.0**100, dtypes.float64: 2.0**900}

_EPS = 1e-6  # what PyTorch adds to the norm
_MIN_NORM_WITH_EPS = 0.01  # for a smaller `max_norm`, `_EPS` would distort the result and is unused


def clip_by_norm(gradients: dict[str, Tensor], max_norm: float) -> dict[str, Tensor]:
    """Return float32 or float64 gradients, scaled to a joint norm of at most `max_norm`."""
    tensors = [g for g in gradients.values() if g.size]
    if not tensors:
        return gradients
    dtype = functools.reduce(dtypes.promote_types, [g.dtype for g in tensors])
    limit = _UNIT_LIMITS[dtype]
    eps = _EPS if max_norm >= _MIN_NORM_WITH_EPS else 0.0

    largest = functools.reduce(maximum, [abs(g).max() for g in tensors])
    inverse_unit = 1 / minimum(maximum(largest, 1 / limit), limit)
    sum_of_squares = functools.reduce(add, [square(g * inverse_unit).sum() for g in tensors])
    norm_in_units = sqrt(sum_of_squares) + inverse_unit * eps

    # The two factors are applied in turn, since their product may underflow.
    is_within = norm_in_units <= max_norm * inverse_unit
    to_units = where(is_within, 1, inverse_unit)
    to_max_norm = where(is_within, 1, max_norm / norm_in_units)
    return {name: cast(g * to_units * to_max_norm, g.dtype) for name, g in gradients.items()}
