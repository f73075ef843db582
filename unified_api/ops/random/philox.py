"""Random bits: Philox4x32-10, of Salmon, Moraes, Dror and Shaw (SC 2011)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unified_api.core import DType, Ints, Op, TensorSpec, dtypes
from unified_api.ops.inference import demand

_ROUNDS = 10
MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
WORD_MASK, WORD_BITS = np.uint64(0xFFFFFFFF), np.uint64(32)


def _infer(key: TensorSpec, shape: Ints, dtype: DType) -> TensorSpec:
    fits = key is TensorSpec((2,), dtypes.uint64) and dtype in (dtypes.uint32, dtypes.uint64)
    demand(fits, f"it takes two uint64s to uint32 or uint64, not {key} to {dtype}")
    return TensorSpec(shape, dtype)


# The input is a seed and the number of the draw.
random_bits_op = Op("random_bits", _infer, attrs={"shape": Ints, "dtype": np.dtype})


def round_keys(key: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """The two words of the key as each round sees them."""
    for _ in range(_ROUNDS):
        yield key
        key = [(word + step) & WORD_MASK for word, step in zip(key, _KEY_STEPS)]


def philox(counter: Sequence[Any], key: Sequence[Any]) -> tuple[Any, ...]:
    """Four random words for four of a counter and two of a key, each held in a uint64.

    It uses only operators, so it serves tensors and arrays alike.
    """
    a, b, c, d = counter
    for first, second in round_keys(key):
        p, q = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b, c, d = (
            (q >> WORD_BITS) ^ b ^ first,
            q & WORD_MASK,
            (p >> WORD_BITS) ^ d ^ second,
            p & WORD_MASK,
        )
    return a, b, c, d


def random_columns(blocks: Any, key: Any, dtype: DType) -> list[Any]:
    """For each numbered block of a draw, its 128 bits as so many columns of the dtype."""
    number, draw, seed = ((x & WORD_MASK, x >> WORD_BITS) for x in (blocks, key[1], key[0]))
    a, b, c, d = philox((*number, *draw), seed)
    columns = (a, b, c, d) if dtype.itemsize == 4 else (a | b << WORD_BITS, c | d << WORD_BITS)
    return [x.astype(dtype) for x in columns]
