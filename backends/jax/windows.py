"""Slices whose position is an argument, so that all slices of one size share a compiled kernel.

A *window* is the attribute that says what a slice takes. For each leading axis it has an index,
which drops the axis, or a tuple `(start, count, step)`.
"""

import jax.numpy as jnp
from jax import lax

from unified_api.core import Array, Ints
from unified_api.ops.indexing.subscripts import Window

Extents = tuple[int | None, ...]  # the count along each axis of a window, or `None` for an index


def split_window(window: Window) -> tuple[Extents | None, list[int]]:
    """Return a window's extents and its starts. The extents are `None` if a step is not 1."""
    extents: list[int | None] = []
    starts = []
    for part in window:
        start, count, step = (part, None, 1) if isinstance(part, int) else part
        if step != 1:
            return None, []
        extents.append(count)
        starts.append(start)
    return tuple(extents), starts


def dynamic_slice(extents: Extents, starts: Array, x: Array) -> Array:
    """Return the part of `x` that is in the window."""
    corner, sizes = _corner_and_sizes(extents, starts, x.shape)
    result_shape = (*(n for n in extents if n is not None), *x.shape[len(extents) :])
    return lax.dynamic_slice(x, corner, sizes).reshape(result_shape)


def dynamic_unslice(extents: Extents, shape: Ints, starts: Array, part: Array) -> Array:
    """Return zeros of this `shape`, with `part` in the window."""
    corner, sizes = _corner_and_sizes(extents, starts, shape)
    return lax.dynamic_update_slice(jnp.zeros(shape, part.dtype), part.reshape(sizes), corner)


def _corner_and_sizes(extents: Extents, starts: Array, shape: Ints) -> tuple[list[Array], Ints]:
    """Return where a window starts and how long it is, along every axis of an array."""
    whole_axes = shape[len(extents) :]
    corner = [*starts, *[jnp.zeros((), starts.dtype)] * len(whole_axes)]
    sizes = (*(1 if n is None else n for n in extents), *whole_axes)
    return corner, sizes
