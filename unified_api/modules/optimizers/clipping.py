"""Clipping the norm of gradients, at any magnitude that their dtype can hold."""

import functools

from unified_api.core import Tensor, dtypes
from unified_api.ops.elementwise import abs, add, maximum, minimum, sqrt, square, where
from unified_api.ops.tensor.conversion import cast

# Bounds on the unit in which the norm is measured. Its reciprocal must not be subnormal, since some
# backends flush those to 0.
_UNIT_LIMITS = {dtypes.float32: 2.0**100, dtypes.float64: 2.0**900}

# PyTorch adds this to the norm. It would swamp a tiny bound, so below this one it is left out.
_EPS, _LEAST_BOUND_WITH_EPS = 1e-6, 0.01


def clip_by_norm(gradients: dict[str, Tensor], max_norm: float) -> dict[str, Tensor]:
    """Float32 and float64 gradients, scaled so that their joint norm is at most `max_norm`."""
    tensors = [g for g in gradients.values() if g.size]
    if not tensors:
        return gradients
    dtype = functools.reduce(dtypes.promote_types, [g.dtype for g in tensors])
    limit = _UNIT_LIMITS[dtype]

    # In units of the largest entry, no square overflows, and none that matters underflows.
    largest = functools.reduce(maximum, [abs(g).max() for g in tensors])
    per_unit = 1 / minimum(maximum(largest, 1 / limit), limit)
    norm = sqrt(functools.reduce(add, [square(g * per_unit).sum() for g in tensors]))
    norm = norm + per_unit * (_EPS * (max_norm >= _LEAST_BOUND_WITH_EPS))

    # The two factors are applied in turn, since their product may underflow.
    is_within = norm <= max_norm * per_unit
    first, second = where(is_within, 1, per_unit), where(is_within, 1, max_norm / norm)
    return {path: cast(g * first * second, g.dtype) for path, g in gradients.items()}
