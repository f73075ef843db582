"""Calling NumPy code from inside an XLA program.

A callback may run on a thread where 64-bit types are not enabled, and JAX then narrows what
crosses. So 64-bit values cross as 32-bit words.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from unified_api.core import dtypes
from unified_api.core.dtypes import DType
from unified_api.core.program import Node
from unified_api.core.spec import TensorSpec
from unified_api.core.tensor import Array

_WIDE = frozenset({dtypes.int64, dtypes.uint64, dtypes.float64, dtypes.complex128})


def call_host(
    node: Node,
    inputs: Sequence[Array],
    specs: Sequence[TensorSpec],
    skip: Array,
    keep: Callable[[BaseException], int],
) -> tuple[list[Array], Array]:
    """The outputs of the node's host kernel, and 0 or the ticket that `keep` gave its exception."""
    kernel, signature = node.op.host, [(x.shape, x.dtype) for x in inputs]
    assert kernel is not None

    def callback(skip: Array, *packed: Array) -> list[np.ndarray]:
        results, ticket = None, 0
        if not np.asarray(skip):
            try:
                arrays = [_from_words(np.asarray(x), *s) for x, s in zip(packed, signature)]
                results = kernel(*arrays, **node.attrs)
            except BaseException as exception:  # XLA would wrap it, and log it too
                ticket = keep(exception)
        if results is None:
            results = [np.zeros(spec.dims, spec.dtype) for spec in specs]
        return [*map(_to_words, results), np.asarray(ticket, np.int32)]

    shapes = [*map(_packed_spec, specs), jax.ShapeDtypeStruct((), np.int32)]
    operands = (skip, *map(_pack, inputs))
    results: Any
    if node.op.effect:
        results = io_callback(callback, shapes, *operands)
    else:
        results = jax.pure_callback(callback, shapes, *operands, vmap_method="sequential")
    return [_unpack(y, spec) for y, spec in zip(results, specs)], results[-1]


def _packed_spec(spec: TensorSpec) -> jax.ShapeDtypeStruct:
    if spec.dtype not in _WIDE:
        return jax.ShapeDtypeStruct(spec.dims, spec.dtype)
    return jax.ShapeDtypeStruct((*spec.dims, spec.dtype.itemsize // 4), np.uint32)


def _pack(x: Array) -> Array:
    if x.dtype == dtypes.complex128:
        return jnp.concatenate([_pack(x.real), _pack(x.imag)], -1)
    return lax.bitcast_convert_type(x, np.uint32) if x.dtype in _WIDE else x


def _unpack(words: Array, spec: TensorSpec) -> Array:
    if spec.dtype is dtypes.complex128:
        parts = (lax.bitcast_convert_type(w, np.float64) for w in (words[..., :2], words[..., 2:]))
        return lax.complex(*parts)
    return lax.bitcast_convert_type(words, spec.dtype) if spec.dtype in _WIDE else words


def _from_words(words: np.ndarray, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    # A copy, since XLA reuses its buffer and the kernel may keep what it is given.
    return np.array(words, order="C").reshape(-1).view(dtype).reshape(shape)


def _to_words(array: np.ndarray) -> np.ndarray:
    if array.dtype not in _WIDE:
        return array
    return np.ravel(array).view(np.uint32).reshape(*array.shape, array.itemsize // 4)
