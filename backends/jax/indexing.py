"""JAX's kernels for updates."""

import math

import jax.numpy as jnp

from unified_api.backends.jax.kernels import override
from unified_api.backends.shared.structural import as_key
from unified_api.core.tensor import Array
from unified_api.ops.keys import Window


@override
def set_slice(x: Array, part: Array, window: Window) -> Array:
    return x.at[as_key(window)].set(part)


@override
def scatter_set(x: Array, updates: Array, *indices: Array) -> Array:
    shape = updates.shape[: updates.ndim - x.ndim + len(indices)]
    if not x.size or not updates.size:
        return x
    if math.prod(shape) == 1:
        return x.at[indices].set(updates)
    # XLA writes repeated indices in any order, so all but the last are sent out of range.
    order = jnp.arange(math.prod(shape)).reshape(shape)
    last = jnp.zeros(x.shape[: len(indices)], order.dtype).at[indices].max(order)
    first = jnp.where(last[indices] == order, indices[0], x.shape[0])
    return x.at[(first, *indices[1:])].set(updates, mode="drop")
