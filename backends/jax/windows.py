"""Slices whose position is an argument, so that all those of one size share a compiled kernel."""

import jax.numpy as jnp
from jax import lax

from unified_api.core import Array
from unified_api.ops.indexing.subscripts import Window

Extents = tuple[int | None, ...]  # None for an axis that an index drops


def split_window(window: Window) -> tuple[Extents | None, list[int]]:
    """A window's extents and starts. There are no extents if it has a stride."""
    starts = [part if isinstance(part, int) else part[0] for part in window]
    if any(isinstance(part, tuple) and part[2] != 1 for part in window):
        return None, starts
    return tuple(None if isinstance(part, int) else part[1] for part in window), starts


def slide(extents: Extents, shape: tuple[int, ...] | None, starts: Array, x: Array) -> Array:
    """`slice`, or with a `shape`, `unslice`."""
    whole = x.shape if shape is None else shape
    rest = whole[len(extents) :]
    corner = [*starts, *[jnp.zeros((), starts.dtype)] * len(rest)]
    sizes = (*(1 if n is None else n for n in extents), *rest)
    if shape is None:
        kept = (*(n for n in extents if n is not None), *rest)
        return lax.dynamic_slice(x, corner, sizes).reshape(kept)
    return lax.dynamic_update_slice(jnp.zeros(shape, x.dtype), x.reshape(sizes), corner)
