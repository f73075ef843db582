"""JAX's elementwise kernels, where its own function departs from the standard or from NumPy."""

import jax.numpy as jnp

from unified_api.backends.jax.kernels import kernel
from unified_api.core import Array, dtypes


@kernel
def sign(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.sign(x))


@kernel
def remainder(a: Array, b: Array) -> Array:
    result = jnp.remainder(a, b)
    return result if a.dtype in dtypes.INTEGRAL else jnp.copysign(result, b)


@kernel
def logaddexp(a: Array, b: Array) -> Array:
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.logaddexp(a.astype(wide), b.astype(wide)).astype(a.dtype)


@kernel
def pow_(a: Array, b: Array) -> Array:
    if a.dtype in dtypes.COMPLEX:
        return jnp.where((a == 0) & (b.real > 0), 0, jnp.pow(a, b))
    if a.dtype in dtypes.FLOATING:
        return jnp.pow(a, b)
    power = jnp.ones_like(a)  # JAX's own reads only the lowest six bits of the exponent
    for bit in range(8 * a.dtype.itemsize):
        power, a = jnp.where((b >> bit) & 1, power * a, power), a * a
    return power
