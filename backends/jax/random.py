"""Kernels for random draws, in the forms that XLA turns into vector instructions on a CPU."""

import math

import jax.numpy as jnp
from jax import lax

from unified_api.backends.jax.kernels import kernel
from unified_api.core import Array, DType, Ints, dtypes
from unified_api.ops.random.philox import random_columns

_LEAST_BLOCKS = 256  # for fewer, a loop costs more than it saves

# Minimax polynomials in `x**2` for `abs(x) <= pi / 4`, highest power first. They are those of Arm's
# Optimized Routines and so of glibc's `cosf`, which XLA calls, and they round to the same float32.
_COSINE = "0x1.99343027bf8c3p-16 -0x1.6c087e89a359dp-10 0x1.55553e1068f19p-5 -0x1.ffffffd0c621cp-2"
_SINE = "-0x1.994eb3774cf24p-13 0x1.1107605230bc4p-7 -0x1.555545995a603p-3"


@kernel
def random_bits(key: Array, shape: Ints, dtype: DType) -> Array:
    size = math.prod(shape)
    count = -(-size * dtype.itemsize // 16)  # of blocks, each of two 64-bit words

    def words(start: Array) -> Array:
        # Computing each block twice is quicker than interleaving its columns.
        index = start + jnp.arange(count, dtype=dtypes.uint64)
        return jnp.where(index & 1 == 0, *random_columns(index >> 1, key, dtypes.uint64))

    # The loop keeps XLA from fusing the rounds into what reads them, where they would run scalar.
    halves = jnp.array([0, count], dtypes.uint64)
    bits = lax.map(words, halves) if count >= _LEAST_BLOCKS else words(halves[:, None])
    return lax.bitcast_convert_type(bits, dtype).reshape(-1)[:size].reshape(shape)


@kernel
def cos_of_turns(turns: Array) -> Array:
    angle = math.tau * turns
    if angle.dtype != dtypes.float32:
        return jnp.cos(angle)
    return lax.platform_dependent(angle, cpu=_inline_cos, default=jnp.cos)


def _inline_cos(angle: Array) -> Array:
    """For a float32 angle of a few turns at most. XLA's own calls the C library for each one."""
    x = angle.astype(dtypes.float64)
    quarters = jnp.round(x * (2 / math.pi))
    x, quadrant = x - quarters * (math.pi / 2), quarters.astype(dtypes.int32)
    cosine, sine = (
        jnp.polyval(jnp.array([*map(float.fromhex, terms.split()), 1]), x * x)
        for terms in (_COSINE, _SINE)
    )
    y = jnp.where(quadrant & 1 == 0, cosine, x * sine)
    return jnp.where((quadrant + 1) & 2 == 0, y, -y).astype(angle.dtype)
