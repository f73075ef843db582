"""Makes the variables of a new layer, with their initial values. A dtype of `None` is float32."""

from typing import Any

from unified_api.core import DTypeLike, Ints
from unified_api.modules import checks
from unified_api.ops.creation import full
from unified_api.ops.variable import Variable


def uniform(layer: object, rng: Any, shape: Ints, bound: float, dtype: DTypeLike) -> Variable:
    """Return a variable drawn uniformly between `-bound` and `bound`. Errors name the `layer`."""
    rng = checks.generator(layer, rng)
    return Variable(rng.uniform(shape, checks.float_dtype(dtype), low=-bound, high=bound))


def constant(shape: Ints, value: float, dtype: DTypeLike) -> Variable:
    """Return a variable whose entries all equal `value`."""
    return Variable(full(shape, value, dtype=checks.float_dtype(dtype)))
