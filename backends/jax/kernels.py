"""The kernels that JAX does not share with NumPy."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax

from unified_api.backends.shared import find_kernel
from unified_api.backends.shared.structural import Axes, as_key
from unified_api.core import dtypes
from unified_api.core.backend import Kernel
from unified_api.core.op import Attrs, Op
from unified_api.core.tensor import Array
from unified_api.ops.indexing import Window

F = TypeVar("F", bound=Callable[..., Any])

OVERRIDES: dict[str, Callable[..., Any]] = {}


def override(function: F) -> F:
    """Register `function(*arrays, **attrs)` for the op of its name, less any underscores."""
    OVERRIDES[function.__name__.strip("_")] = function
    return function


def select(op: Op, attrs: Attrs) -> Kernel:
    """The kernel for an op, as a function that JAX can trace."""
    if op.name in OVERRIDES:
        return functools.partial(OVERRIDES[op.name], **attrs)
    return find_kernel(jnp, "jax.scipy.special", op, attrs)


@override
def astype(x: Array, dtype: dtypes.DType) -> Array:
    # XLA turns a product with a converted bool into a choice, which makes `False * inf` 0.
    hide = x.dtype == dtypes.bool and dtype in dtypes.INEXACT
    return (x.astype(dtypes.uint8) if hide else x).astype(dtype)


@override
def unslice(part: Array, window: Window, shape: Axes) -> Array:
    return jnp.zeros(shape, part.dtype).at[as_key(window)].set(part)


@override
def gather(x: Array, *indices: Array) -> Array:
    if 0 in x.shape[: len(indices)]:  # then no index is valid, and JAX refuses even to trace it
        shape = jnp.broadcast_shapes(*[index.shape for index in indices])
        return jnp.zeros((*shape, *x.shape[len(indices) :]), x.dtype)
    return x.at[indices].get(mode="clip")


@override
def scatter_add(x: Array, updates: Array, *indices: Array) -> Array:
    wide = dtypes.float32 if x.dtype in dtypes.HALF else x.dtype  # or many repeats stall
    return x.astype(wide).at[indices].add(updates.astype(wide)).astype(x.dtype) if x.size else x


@override
def matmul(a: Array, b: Array, flip_a: bool, flip_b: bool) -> Array:
    # Accelerators default to fewer bits than float32 has, which NumPy would not agree with.
    precision = lax.Precision.HIGHEST
    if a.shape[:-2] != b.shape[:-2]:
        return jnp.matmul(a.mT if flip_a else a, b.mT if flip_b else b, precision=precision)
    batch = tuple(range(a.ndim - 2))
    contracted = ((a.ndim - 1 - flip_a,), (b.ndim - 2 + flip_b,))
    return lax.dot_general(a, b, (contracted, (batch, batch)), precision=precision)


def _search(find: Callable[..., Array]) -> Callable[..., Array]:
    def search(x: Array, axes: Axes, keepdims: bool) -> Array:
        kept = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
        x, axis = (x, axes[0]) if len(axes) == 1 else (x.ravel(), 0)
        # JAX expands this op only as it compiles, and the caller of an exported graph may do that
        # without 64-bit types.
        index = jnp.int32 if x.shape[axis] < 2**31 else jnp.int64
        return find(x, axis, index).astype(jnp.int64).reshape(kept)

    return search


OVERRIDES.update(argmax=_search(lax.argmax), argmin=_search(lax.argmin))
