"""Recognizes the slices that pick one *row* of an array, such as `x[3]`, `x[3, 4]` or `x[:, 3]`.

Such a slice has an integer for some axes, and keeps the other axes whole. The rows along those axes
are numbered in row-major order.
"""

import math
from typing import NamedTuple

from unified_api.core import Ints, Tensor
from unified_api.ops.indexing.subscripts import Window
from unified_api.ops.manipulation import permute_dims, reshape

# The most elements in a packed row. The ops on longer rows already fill their vectors, and run much
# faster one by one, while their operands are in the processor's cache.
MAX_ROW_SIZE = 512


class Row(NamedTuple):
    """One row of an array."""

    axes: Ints  # the axes that pick it
    number: int


def row_of(window: Window, shape: Ints) -> Row | None:
    """Return the row that a window picks from an array of this shape, if it picks a short row."""
    axes = []
    number = 0
    row_size = math.prod(shape[len(window) :])
    for axis, (entry, size) in enumerate(zip(window, shape)):
        if isinstance(entry, int):
            axes.append(axis)
            number = number * size + entry
        elif entry == (0, size, 1):
            row_size *= size
        else:
            return None
    return Row(tuple(axes), number) if axes and 0 < row_size <= MAX_ROW_SIZE else None


def as_rows(x: Tensor, axes: Ints) -> Tensor:
    """Return `x` with its rows along these axes listed on the first axis."""
    shape = x.spec.dims
    others = [axis for axis in range(len(shape)) if axis not in axes]
    rows = reshape(permute_dims(x, (*axes, *others)), (-1, *[shape[axis] for axis in others]))
    return row_major(rows)


def row_major(x: Tensor) -> Tensor:
    """Return `x` by way of one flat axis, so that a compiler stores each row contiguously."""
    return reshape(reshape(x, -1), x.spec.dims)


def from_rows(rows: Tensor, axes: Ints, shape: Ints) -> Tensor:
    """Return the array of this shape for which `as_rows` would give `rows`."""
    order = [*axes, *[axis for axis in range(len(shape)) if axis not in axes]]
    permuted = reshape(rows, [shape[axis] for axis in order])
    return permute_dims(permuted, [order.index(axis) for axis in range(len(shape))])
