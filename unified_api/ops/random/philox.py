"""The source of random bits: Philox4x32-10, of Salmon, Moraes, Dror and Shaw (SC 2011).

Philox is a counter-based generator. It scrambles a counter of four 32-bit words, under a key of two
words, into a *block* of four random words. Here the key is the seed, and the counter is the number
of the block and the number of the draw. No block depends on another, so a backend may compute them
in any order, and all backends get the same bits.

In `philox` and `round_keys`, `key` is that key of two words. In `random_bits_op` and
`random_columns`, `key` is a generator's whole state: the seed and the number of the draw.

Each word is held in a uint64, which has room for the product of two words. The functions use only
operators and `astype`, so they work on tensors, and on the arrays of NumPy and JAX.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unified_api.core import DType, Ints, Op, TensorSpec, dtypes
from unified_api.ops.inference import demand

WORD_BITS = np.uint64(32)
WORD_MASK = np.uint64(0xFFFFFFFF)

# The published constants. Changing any of them would change the stream of every seed.
_ROUNDS = 10
MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
# The first 32 bits of the fractions of the golden ratio and of the square root of 3.
_KEY_INCREMENTS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)


def _infer_random_bits(key: TensorSpec, shape: Ints, dtype: DType) -> TensorSpec:
    fits = key is TensorSpec((2,), dtypes.uint64) and dtype in (dtypes.uint32, dtypes.uint64)
    demand(fits, f"it takes two uint64s and gives uint32 or uint64, got {key} and {dtype}")
    return TensorSpec(shape, dtype)


# `random_bits(key)` gives uniform unsigned integers. `key` is the seed and the number of the draw.
random_bits_op = Op("random_bits", _infer_random_bits, attrs={"shape": Ints, "dtype": np.dtype})


def round_keys(key: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Yield the two words of the key for each round. Every round adds a constant to each word."""
    for _ in range(_ROUNDS):
        yield key
        key = [(word + increment) & WORD_MASK for word, increment in zip(key, _KEY_INCREMENTS)]


def philox(counter: Sequence[Any], key: Sequence[Any]) -> tuple[Any, ...]:
    """Return the four random words for a counter of four words and a key of two words."""
    a, b, c, d = counter
    for first_key, second_key in round_keys(key):
        # A round multiplies two words, and mixes the upper halves of the products into the others.
        product_a = a * MULTIPLIERS[0]
        product_c = c * MULTIPLIERS[1]
        a = (product_c >> WORD_BITS) ^ b ^ first_key
        b = product_c & WORD_MASK
        c = (product_a >> WORD_BITS) ^ d ^ second_key
        d = product_a & WORD_MASK
    return a, b, c, d


def random_columns(blocks: Any, key: Any, dtype: DType) -> list[Any]:
    """Return the 128 bits of each block, as four arrays of uint32 or as two arrays of uint64.

    Args:
        blocks: The numbers of the blocks, as uint64. Each array of the result has their shape.
        key: The seed and the number of the draw, as uint64.
        dtype: Either uint32 or uint64.
    """
    draw_number, seed = key[1], key[0]
    counter = (*_split_words(blocks), *_split_words(draw_number))
    a, b, c, d = philox(counter, _split_words(seed))
    if dtype == dtypes.uint32:
        return [word.astype(dtype) for word in (a, b, c, d)]
    return [pair.astype(dtype) for pair in (a | (b << WORD_BITS), c | (d << WORD_BITS))]


def _split_words(x: Any) -> tuple[Any, Any]:
    """Return the lower and the upper 32 bits of a uint64."""
    return x & WORD_MASK, x >> WORD_BITS
