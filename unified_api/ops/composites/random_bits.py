"""The definition of `random_bits`, which runs the Philox generator in integer ops."""

import math

from unified_api.core import DType, Ints, Tensor, dtypes
from unified_api.core.context import define
from unified_api.ops.creation import arange
from unified_api.ops.manipulation import reshape, stack
from unified_api.ops.random.philox import random_columns

_BYTES_PER_BLOCK = 16  # Philox makes a block of 128 bits from each value of its counter


def _random_bits(key: Tensor, shape: Ints, dtype: DType) -> Tensor:
    """Return random unsigned integers for `key`, which holds the seed and the number of the draw.

    Enough blocks are laid end to end, and what is left over from the last block is dropped.
    """
    size = math.prod(shape)
    block_count = (size * dtype.itemsize + _BYTES_PER_BLOCK - 1) // _BYTES_PER_BLOCK
    block_numbers = arange(block_count, dtype=dtypes.uint64)
    blocks = stack(random_columns(block_numbers, key, dtype), axis=1)
    return reshape(reshape(blocks, -1)[:size], shape)


define("random_bits", _random_bits)
