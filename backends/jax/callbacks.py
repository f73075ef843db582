"""Calling NumPy code from inside an XLA program.

A callback may run on a thread where 64-bit types are not enabled, and JAX then narrows what
crosses. So 64-bit values cross as 32-bit words.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from unified_api.core import Array, DType, Node, TensorSpec, dtypes


def call_host(node: Node, inputs: Sequence[Array], specs: Sequence[TensorSpec]) -> list[Array]:
    """The outputs of a node's host kernel, which must not raise."""
    kernel, signature = node.op.host, [(x.shape, x.dtype) for x in inputs]
    assert kernel is not None

    def callback(*packed: Array) -> list[np.ndarray]:
        arrays = [_from_words(np.asarray(x), *s) for x, s in zip(packed, signature)]
        return list(map(_to_words, kernel(*arrays, **node.attrs)))

    pure = partial(jax.pure_callback, vmap_method="sequential")
    call: Any = io_callback if node.op.effect else pure
    results = call(callback, list(map(_packed_spec, specs)), *map(_pack, inputs))
    return list(map(_unpack, results, specs))


def _packed_spec(spec: TensorSpec) -> jax.ShapeDtypeStruct:
    if spec.dtype not in dtypes.DOUBLE:
        return jax.ShapeDtypeStruct(spec.dims, spec.dtype)
    return jax.ShapeDtypeStruct((*spec.dims, spec.dtype.itemsize // 4), np.uint32)


def _pack(x: Array) -> Array:
    if x.dtype == dtypes.complex128:
        return jnp.concatenate([_pack(x.real), _pack(x.imag)], -1)
    return lax.bitcast_convert_type(x, np.uint32) if x.dtype in dtypes.DOUBLE else x


def _unpack(words: Array, spec: TensorSpec) -> Array:
    if spec.dtype is dtypes.complex128:
        parts = (lax.bitcast_convert_type(w, np.float64) for w in (words[..., :2], words[..., 2:]))
        return lax.complex(*parts)
    return lax.bitcast_convert_type(words, spec.dtype) if spec.dtype in dtypes.DOUBLE else words


def _from_words(words: np.ndarray, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    # A copy, since XLA reuses its buffer and the kernel may keep what it is given.
    return np.array(words, order="C").reshape(-1).view(dtype).reshape(shape)


def _to_words(array: np.ndarray) -> np.ndarray:
    if array.dtype not in dtypes.DOUBLE:
        return array
    return np.ravel(array).view(np.uint32).reshape(*array.shape, array.itemsize // 4)
