"""The kernels that JAX does not share with NumPy."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax

from unified_api.backend import Kernel
from unified_api.backends.kernels import find_kernel
from unified_api.backends.kernels.structural import Axes, as_key
from unified_api.op import Attrs, Op
from unified_api.ops.indexing import Window
from unified_api.tensor import Array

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
    return x.at[indices].add(updates) if x.size else x


@override
def matmul(a: Array, b: Array, flip_a: bool, flip_b: bool) -> Array:
    # Accelerators default to fewer bits than float32 has, which NumPy would not agree with.
    precision = lax.Precision.HIGHEST
    if a.shape[:-2] != b.shape[:-2]:
        return jnp.matmul(a.mT if flip_a else a, b.mT if flip_b else b, precision=precision)
    batch = tuple(range(a.ndim - 2))
    contracted = ((a.ndim - 1 - flip_a,), (b.ndim - 2 + flip_b,))
    return lax.dot_general(a, b, (contracted, (batch, batch)), precision=precision)
