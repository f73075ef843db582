"""Kernels that give complex functions the results of C99 where XLA departs from them.

XLA departs in two ways. On a branch cut it ignores the sign of a zero, which should pick the side,
so the kernels correct the signs of the result. It also differs at zeros, infinities and NaN, so
there the kernels look the result up in a table that the NumPy backend fills.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from unified_api.backends.jax.kernels import kernel
from unified_api.backends.numpy import NumPyBackend
from unified_api.core import OPS, Array, DType, dtypes, make_spec

# For each function, how the signs of its result's real and imaginary parts follow from the signs of
# the same parts of its input.
_SAME, _OPPOSITE, _UNRELATED = 1, -1, 0
_WITHOUT_SIGN_RULE = "exp expm1 log log1p log2 log10 abs sin cos tan sinh cosh tanh"
_SIGN_RULES = {
    **dict.fromkeys(("asin", "asinh", "atan", "atanh"), (_SAME, _SAME)),
    **dict.fromkeys(("acosh", "sqrt"), (_UNRELATED, _SAME)),
    "acos": (_UNRELATED, _OPPOSITE),
    **dict.fromkeys(_WITHOUT_SIGN_RULE.split(), (_UNRELATED, _UNRELATED)),
}

# An example of each category of real number. A category is an index into this tuple. A number is
# called ordinary if it is finite and not zero.
_CATEGORY_EXAMPLES = (0.0, 1.0, math.inf, -0.0, -1.0, -math.inf, math.nan)
_ORDINARY, _INFINITE, _NAN = 1, 2, 6
_NEGATIVE_OFFSET = 3  # from a positive number's category to its negation's


def _evaluate(name: str, z: Array) -> Array:
    """Apply `jax.numpy`'s function of this name, and correct its result if `z` is complex."""
    y = getattr(jnp, name)(z)
    if z.dtype not in dtypes.COMPLEX:
        return y
    real_rule, imag_rule = _SIGN_RULES[name]
    if (real_rule, imag_rule) != (_UNRELATED, _UNRELATED):
        real = _apply_sign_rule(real_rule, y.real, z.real)
        imag = _apply_sign_rule(imag_rule, y.imag, z.imag)
        y = lax.complex(real, imag)
    # With a NaN, or with only zeros and infinities, the categories of the parts decide the result.
    row, column = _category(z.real), _category(z.imag)
    is_special = jnp.isnan(z) | (_is_not_ordinary(row) & _is_not_ordinary(column))
    return jnp.where(is_special, jnp.asarray(_special_values(name, z.dtype))[row, column], y)


def _apply_sign_rule(rule: int, result_part: Array, input_part: Array) -> Array:
    """Return a real or imaginary part of the result, with the sign that `rule` prescribes."""
    if rule == _UNRELATED:
        return result_part
    return jnp.copysign(result_part, input_part if rule == _SAME else -input_part)


def _category(x: Array) -> Array:
    """Return the category of each element, as an index into `_CATEGORY_EXAMPLES`."""
    unsigned = jnp.where(jnp.isinf(x), _INFINITE, jnp.where(x != 0, _ORDINARY, 0))
    signed = jnp.where(jnp.signbit(x), unsigned + _NEGATIVE_OFFSET, unsigned)
    return jnp.where(jnp.isnan(x), _NAN, signed)


def _is_not_ordinary(category: Array) -> Array:
    """Return where a category stands for a zero, an infinity or NaN."""
    return category % _NEGATIVE_OFFSET != _ORDINARY


@functools.cache
def _special_values(name: str, dtype: DType) -> Array:
    """Return the NumPy backend's results, by the categories of the real and imaginary parts."""
    examples = _CATEGORY_EXAMPLES
    grid = np.array([[complex(real, imag) for imag in examples] for real in examples], dtype)
    return NumPyBackend().kernel(OPS[name], [make_spec(grid.shape, dtype)], {})(grid)


kernel.update({name: functools.partial(_evaluate, name) for name in _SIGN_RULES})
