"""Complex functions on their branch cuts, and at infinities and NaN, where XLA departs from C99."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from unified_api.backends.jax.kernels import kernel
from unified_api.backends.numpy import NumPyBackend
from unified_api.core import OPS, Array, DType, dtypes, make_spec

# The sign of each part of the result, relative to the same part of the input; 0 if it is not tied
# to that. On a cut this is how a zero's sign picks the side, which XLA ignores.
_SIGNS = {
    **dict.fromkeys(("asin", "asinh", "atan", "atanh"), (1, 1)),
    **dict.fromkeys(("acosh", "sqrt"), (0, 1)),
    "acos": (0, -1),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "log2", "log10"), (0, 0)),
    **dict.fromkeys(("abs", "sin", "cos", "tan", "sinh", "cosh", "tanh"), (0, 0)),
}
_KINDS = (0.0, 1.0, math.inf, -0.0, -1.0, -math.inf, math.nan)


def _kernel(name: str, z: Array) -> Array:
    y = getattr(jnp, name)(z)
    if z.dtype not in dtypes.COMPLEX:
        return y
    if any(signs := _SIGNS[name]):
        parts = zip((y.real, y.imag), (z.real, z.imag), signs)
        y = lax.complex(*[jnp.copysign(a, b if s > 0 else -b) if s else a for a, b, s in parts])
    # With a NaN, or with only zeros and infinities, the kinds of the parts decide the result.
    row, column = _kind(z.real), _kind(z.imag)
    decided = jnp.isnan(z) | ((row % 3 != 1) & (column % 3 != 1))
    return jnp.where(decided, jnp.asarray(_special_values(name, z.dtype))[row, column], y)


def _kind(x: Array) -> Array:
    """Where in `_KINDS` each element belongs."""
    size = jnp.where(jnp.isinf(x), 2, x != 0)
    return jnp.where(jnp.isnan(x), 6, size + 3 * jnp.signbit(x))


@functools.cache
def _special_values(name: str, dtype: DType) -> Array:
    """What the NumPy backend gives for each pair of kinds."""
    grid = np.array([[complex(a, b) for b in _KINDS] for a in _KINDS], dtype)
    return NumPyBackend().kernel(OPS[name], [make_spec(grid.shape, dtype)], {})(grid)


kernel.update({name: functools.partial(_kernel, name) for name in _SIGNS})
