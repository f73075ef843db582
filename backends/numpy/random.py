"""Philox as `ops/random/philox.py` has it. NumPy makes a hundred passes, so they run in cache."""

import functools
import math

import numpy as np

from unified_api.backends.numpy.buffers import aligned_empty
from unified_api.backends.numpy.kernels import planner
from unified_api.core import Array, DType, Ints, Kernel, TensorSpec
from unified_api.ops.random.philox import LOW, MULTIPLIERS, WORD, round_keys

_CHUNK = 16384  # blocks at a time


@planner
def random_bits(key: TensorSpec, shape: Ints, dtype: DType) -> Kernel:
    return functools.partial(_draw, shape, dtype)


def _draw(shape: Ints, dtype: DType, key: Array) -> Array:
    size = math.prod(shape)
    count = -(-size * dtype.itemsize // 16)
    keys = list(round_keys((key[0] & LOW, key[0] >> WORD)))
    blocks, work = np.empty((count, 4), "<u4"), aligned_empty((5, min(count, _CHUNK)), np.uint64)
    for start in range(0, count, _CHUNK):
        rows = blocks[start : start + _CHUNK]
        a, b, c, d, spare = work[:, : len(rows)]
        a[:] = np.arange(start, start + len(rows), dtype=np.uint64)
        np.right_shift(a, WORD, out=b)
        a &= LOW
        c[:], d[:] = key[1] & LOW, key[1] >> WORD
        for first, second in keys:
            a *= MULTIPLIERS[0]
            c *= MULTIPLIERS[1]
            # The upper halves of `b` and `d` hold leftovers, which the mask then clears.
            for word, product, round_key in ((b, c, first), (d, a, second)):
                word ^= np.right_shift(product, WORD, out=spare)
                word ^= round_key
                word &= LOW
            a, b, c, d = b, c, d, a
        for column, word in enumerate((a, b, c, d)):
            rows[:, column] = word
    words = blocks.reshape(-1).view(dtype.newbyteorder("<"))
    return words[:size].reshape(shape).astype(dtype, copy=False)
