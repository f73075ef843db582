"""Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (SC 2011)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unified_api.backends.shared.table import kernel
from unified_api.core.dtypes import DType
from unified_api.core.tensor import Array

_ROUNDS = 10
_CHUNK = 8192  # NumPy makes a hundred passes over the blocks, so they should fit in its cache
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
_LOW, _WORD = np.uint64(0xFFFFFFFF), np.uint64(32)


def philox(counter: Sequence[Array], key: Sequence[Array]) -> tuple[Array, ...]:
    """Four random words for four of a counter and two of a key. Each is held in a uint64."""
    a, b, c, d = counter
    for _ in range(_ROUNDS):
        p, q = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (q >> _WORD) ^ b ^ key[0], q & _LOW, (p >> _WORD) ^ d ^ key[1], p & _LOW
        key = [(word + step) & _LOW for word, step in zip(key, _KEY_STEPS)]
    return a, b, c, d


@kernel
def random_bits(xp: Any, key: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    def words(x: Array) -> tuple[Array, Array]:
        return x & _LOW, x >> _WORD

    def run(start: int, stop: int) -> Array:
        blocks = xp.arange(start, stop, dtype=np.uint64)
        a, b, c, d = philox((*words(blocks), *words(key[1])), words(key[0]))
        columns = (a, b, c, d) if dtype.itemsize == 4 else (a | b << _WORD, c | d << _WORD)
        return xp.stack([x.astype(dtype) for x in columns], 1)

    size = math.prod(shape)
    count = -(-size * dtype.itemsize // 16)
    if xp is np and count > _CHUNK:
        bits = np.concatenate([run(i, min(i + _CHUNK, count)) for i in range(0, count, _CHUNK)])
    else:
        bits = run(0, count)
    return bits.reshape(-1)[:size].reshape(shape)
