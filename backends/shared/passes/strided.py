"""Finds the gathers and scatters that a library can run as plain slicing, such as `x[:, i]`.

A trace records such a key as one gather or scatter, with a constant `arange` for each slice. Array
libraries slice many times faster than they gather, so their compilers turn the constants back into
slices.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unified_api.core import Ints, Node, Program
from unified_api.ops.indexing.declarations import FIRST_INDEX


class StridedKey(NamedTuple):
    """The key of a gather or a scatter that has slices, single indices and at most one array.

    Attributes:
        slices: For each of the op's indices, its slice, or `None` if the index is used as it is.
        part_shape: The shape of what the key selects.
        array_axis: The axis that an array indexes, if the key has an array.
    """

    slices: tuple[slice | None, ...]
    part_shape: Ints
    array_axis: int | None

    def filled(self, indices: Sequence[Any]) -> tuple[Any, ...]:
        """Return the key to subscript an array with, given the op's indices."""
        key = [index if part is None else part for part, index in zip(self.slices, indices)]
        if self.array_axis is not None:
            key[self.array_axis] = indices[self.array_axis].reshape(-1)
        return tuple(key)


def strided_key(program: Program, node: Node) -> StridedKey | None:
    """Return the key of a gather, a `scatter_set` or a `scatter_add` that is plain slicing.

    The key of a gather may also have one array, as `x[rows, 1:]` does. A scatter's may not, since
    the array could repeat a place. The result is `None` for any other node, and for a key that has
    no slice.
    """
    if node.op.name not in ("gather", "scatter_set", "scatter_add"):
        return None
    indices = node.inputs[FIRST_INDEX[node.op] :]
    sizes = program.specs[node.inputs[0]].dims
    shapes = [program.specs[index].dims for index in indices]
    slices = [_as_slice(program.constants.get(x), size) for x, size in zip(indices, sizes)]
    unsliced = [axis for axis, part in enumerate(slices) if part is None]
    if len(unsliced) == len(slices):
        return None
    array_axes = [axis for axis in unsliced if shapes[axis]]
    if array_axes:
        # NumPy would move an array's axis to the front if a slice parted it from a single index.
        are_adjacent = unsliced[-1] - unsliced[0] < len(unsliced)
        if len(array_axes) > 1 or node.op.name != "gather" or not are_adjacent:
            return None
    # The axes of the indices' broadcast shape along which each index runs, counted from the end.
    axes = [axis - len(shape) for shape in shapes for axis, size in enumerate(shape) if size != 1]
    if axes != sorted(set(axes)):  # the key would transpose, or take a diagonal
        return None
    part_shape = (*(math.prod(shape) for shape in shapes if shape), *sizes[len(indices) :])
    return StridedKey(tuple(slices), part_shape, array_axes[0] if array_axes else None)


def _as_slice(index: np.ndarray | None, size: int) -> slice | None:
    """Return the rising slice that equals a constant index into an axis of this size, if any does.

    An index that is out of range has no slice, since slicing would cut it short.
    """
    if index is None or not index.size or index.size not in index.shape:
        return None
    positions = index.ravel()
    start, stop = int(positions[0]), int(positions[-1]) + 1
    step = int(positions[1]) - start if index.size > 1 else 1
    if start < 0 or stop > size or step <= 0 or (np.diff(positions) != step).any():
        return None
    return slice(start, stop, step)
