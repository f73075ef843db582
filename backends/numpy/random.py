"""NumPy's kernel for random bits, which gives the same Philox stream as `ops/random/philox.py`.

Philox turns a counter into a *block* of four 32-bit words. On NumPy that takes about a hundred
passes over the data, so this kernel works in place, on chunks that fit in the cache.
"""

import functools
import math

import numpy as np

from unified_api.backends.numpy.arenas import aligned_empty
from unified_api.backends.numpy.kernels import planner
from unified_api.core import Array, DType, Ints, Kernel, TensorSpec
from unified_api.ops.random.philox import MULTIPLIERS, WORD_BITS, WORD_MASK, round_keys

_BYTES_PER_BLOCK = 16
_BLOCKS_PER_CHUNK = 16384  # so that the five working arrays fit in the L2 cache


@planner
def random_bits(key: TensorSpec, shape: Ints, dtype: DType) -> Kernel:
    return functools.partial(_draw_bits, shape, dtype)


def _draw_bits(shape: Ints, dtype: DType, key: Array) -> Array:
    """Return random unsigned integers. `key` holds the seed and the number of the draw."""
    seed, draw = key[0], key[1]
    size = math.prod(shape)
    block_count = (size * dtype.itemsize + _BYTES_PER_BLOCK - 1) // _BYTES_PER_BLOCK
    keys = list(round_keys((seed & WORD_MASK, seed >> WORD_BITS)))
    blocks = np.empty((block_count, 4), "<u4")
    work = aligned_empty((5, min(block_count, _BLOCKS_PER_CHUNK)), np.uint64)
    for start in range(0, block_count, _BLOCKS_PER_CHUNK):
        chunk = blocks[start : start + _BLOCKS_PER_CHUNK]
        a, b, c, d, scratch = work[:, : len(chunk)]
        # The counter's words are the halves of the block's number, and then of the draw's number.
        a[:] = np.arange(start, start + len(chunk), dtype=np.uint64)
        np.right_shift(a, WORD_BITS, out=b)
        a &= WORD_MASK
        c[:] = draw & WORD_MASK
        d[:] = draw >> WORD_BITS
        for first_key, second_key in keys:
            a *= MULTIPLIERS[0]
            c *= MULTIPLIERS[1]
            # The upper halves of `b` and `d` hold leftovers, which the mask then clears.
            for word, product, round_key in ((b, c, first_key), (d, a, second_key)):
                word ^= np.right_shift(product, WORD_BITS, out=scratch)
                word ^= round_key
                word &= WORD_MASK
            a, b, c, d = b, c, d, a
        for column, word in enumerate((a, b, c, d)):
            chunk[:, column] = word
    integers = blocks.reshape(-1).view(dtype.newbyteorder("<"))
    return integers[:size].reshape(shape).astype(dtype, copy=False)
