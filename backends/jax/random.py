"""JAX's kernels for random draws, in the forms that XLA turns into vector instructions on a CPU."""

import math

import jax.numpy as jnp
from jax import lax

from unified_api.backends.jax.kernels import kernel
from unified_api.core import Array, DType, Ints, dtypes
from unified_api.ops.random.philox import random_columns

_BYTES_PER_BLOCK = 16  # Philox makes a block of two 64-bit words from each counter
_MIN_BLOCKS_FOR_LOOP = 256  # for fewer blocks, the loop in `random_bits` costs more than it saves

# Minimax polynomials in `x**2` for `abs(x) <= pi / 4`, highest power first. They come from Arm's
# Optimized Routines. So does glibc's `cosf`, which XLA calls, so both round to the same float32.
# The constant term, 1, is left out, and the second polynomial gives `sin(x) / x`.
_COSINE = "0x1.99343027bf8c3p-16 -0x1.6c087e89a359dp-10 0x1.55553e1068f19p-5 -0x1.ffffffd0c621cp-2"
_SINE = "-0x1.994eb3774cf24p-13 0x1.1107605230bc4p-7 -0x1.555545995a603p-3"


@kernel
def random_bits(key: Array, shape: Ints, dtype: DType) -> Array:
    """Return the same Philox stream as the op's definition, computed in two halves."""
    size = math.prod(shape)
    block_count = (size * dtype.itemsize + _BYTES_PER_BLOCK - 1) // _BYTES_PER_BLOCK
    words_per_half = block_count

    def words_from(start: Array) -> Array:
        # Computing each block once for each of its words is quicker than interleaving the words.
        word_index = start + jnp.arange(words_per_half, dtype=dtypes.uint64)
        is_first_word = word_index & 1 == 0
        first_words, second_words = random_columns(word_index >> 1, key, dtypes.uint64)
        return jnp.where(is_first_word, first_words, second_words)

    starts = jnp.array([0, words_per_half], dtypes.uint64)
    if block_count >= _MIN_BLOCKS_FOR_LOOP:
        # A loop keeps XLA from fusing the rounds into their consumer, where they would run scalar.
        words = lax.map(words_from, starts)
    else:
        words = words_from(starts[:, None])
    return lax.bitcast_convert_type(words, dtype).reshape(-1)[:size].reshape(shape)


@kernel
def cos_of_turns(turns: Array) -> Array:
    """Return `cos(2 * pi * turns)`, which normal draws use."""
    angle = math.tau * turns
    if angle.dtype != dtypes.float32:
        return jnp.cos(angle)
    return lax.platform_dependent(angle, cpu=_vectorized_cos, default=jnp.cos)


def _vectorized_cos(angle: Array) -> Array:
    """Return the cosine of a float32 angle of at most a few turns.

    XLA's own cosine calls the C library for each element.
    """
    x = angle.astype(dtypes.float64)
    quarter_turns = jnp.round(x * (2 / math.pi))
    x = x - quarter_turns * (math.pi / 2)
    quadrant = quarter_turns.astype(dtypes.int32)
    cosine, sine_over_x = (
        jnp.polyval(jnp.array([*map(float.fromhex, terms.split()), 1]), x * x)
        for terms in (_COSINE, _SINE)
    )
    # In the four quadrants, the result is cos(x), -sin(x), -cos(x) and sin(x).
    y = jnp.where(quadrant & 1 == 0, cosine, x * sine_over_x)
    return jnp.where((quadrant + 1) & 2 == 0, y, -y).astype(angle.dtype)
