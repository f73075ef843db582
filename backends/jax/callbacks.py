"""Calls an op's host code, its kernel in Python and NumPy, from inside an XLA program.

A callback may run on a thread where 64-bit types are not enabled, and JAX then narrows its
arguments and results to 32 bits. So arrays of 64-bit numbers are passed *packed*: as their bits, in
an extra last axis of uint32 words. Packing leaves an array of any other dtype as it is.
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

_WORD_BYTES = 4


def call_host(node: Node, inputs: Sequence[Array], specs: Sequence[TensorSpec]) -> list[Array]:
    """Add a call of a node's host code to the current JAX trace, and return the node's outputs.

    `specs` describe those outputs. The host code must not raise, so `shared/passes/status.py` wraps
    it beforehand.
    """
    kernel = node.op.host
    assert kernel is not None
    input_types = [(x.shape, x.dtype) for x in inputs]

    def callback(*packed: Array) -> list[np.ndarray]:
        arrays = [
            _unpack_on_host(np.asarray(x), shape, dtype)
            for x, (shape, dtype) in zip(packed, input_types)
        ]
        return list(map(_pack_on_host, kernel(*arrays, **node.attrs)))

    pure_callback = partial(jax.pure_callback, vmap_method="sequential")
    call: Any = io_callback if node.op.effect else pure_callback
    results = call(callback, list(map(_packed_spec, specs)), *map(_pack, inputs))
    return list(map(_unpack, results, specs))


def _packed_spec(spec: TensorSpec) -> jax.ShapeDtypeStruct:
    """Return the shape and dtype that an array of this spec has once it is packed."""
    if spec.dtype not in dtypes.DOUBLE:
        return jax.ShapeDtypeStruct(spec.dims, spec.dtype)
    return jax.ShapeDtypeStruct((*spec.dims, spec.dtype.itemsize // _WORD_BYTES), np.uint32)


def _pack(x: Array) -> Array:
    """Pack an argument of the callback, inside the XLA program."""
    if x.dtype == dtypes.complex128:
        return jnp.concatenate([_pack(x.real), _pack(x.imag)], -1)
    return lax.bitcast_convert_type(x, np.uint32) if x.dtype in dtypes.DOUBLE else x


def _unpack(packed: Array, spec: TensorSpec) -> Array:
    """Unpack a result of the callback, inside the XLA program."""
    if spec.dtype is dtypes.complex128:
        real = lax.bitcast_convert_type(packed[..., :2], np.float64)
        imag = lax.bitcast_convert_type(packed[..., 2:], np.float64)
        return lax.complex(real, imag)
    return lax.bitcast_convert_type(packed, spec.dtype) if spec.dtype in dtypes.DOUBLE else packed


def _pack_on_host(array: np.ndarray) -> np.ndarray:
    if array.dtype not in dtypes.DOUBLE:
        return array
    return np.ravel(array).view(np.uint32).reshape(*array.shape, array.itemsize // _WORD_BYTES)


def _unpack_on_host(packed: np.ndarray, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    # This copies, since XLA reuses its buffer and the host code may keep what it is given.
    return np.array(packed, order="C").reshape(-1).view(dtype).reshape(shape)
