"""Finds the gathers and scatters that a library can run as plain slicing, such as `x[:, i]`.

A trace records such a key as one gather or scatter, with a constant `arange` for each slice. Array
libraries slice many times faster than they gather, so their compilers turn the constants back.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unified_api.core import Ints, Node, Program

_FIRST_INDEX = {"gather": 1, "scatter_set": 2, "scatter_add": 2}  # its position among the inputs


class StridedKey(NamedTuple):
    """The key of a gather or a scatter that only has slices and single indices.

    Attributes:
        slices: For each of the op's indices, its slice, or `None` if the index is a scalar.
        part_shape: The shape of what the key selects.
    """

    slices: tuple[slice | None, ...]
    part_shape: Ints

    def filled(self, indices: Sequence[Any]) -> tuple[Any, ...]:
        """Return the key to subscript an array with, given the op's indices."""
        return tuple([index if part is None else part for part, index in zip(self.slices, indices)])


def strided_key(program: Program, node: Node) -> StridedKey | None:
    """Return the key of a gather, a `scatter_set` or a `scatter_add` that is plain slicing.

    The result is `None` for any other node, and for a key that has no slice.
    """
    if node.op.name not in _FIRST_INDEX:
        return None
    slices: list[slice | None] = []
    counts = []
    axes = []  # of the indices' broadcast shape, along which the slices run, counted from the end
    for value in node.inputs[_FIRST_INDEX[node.op.name] :]:
        if not program.specs[value].rank:
            slices.append(None)
            continue
        index = program.constants.get(value)
        part = None if index is None else _as_slice(index)
        if index is None or part is None:
            return None
        slices.append(part)
        counts.append(index.size)
        if index.size > 1:
            axes.append(index.shape.index(index.size) - index.ndim)
    if not counts or axes != sorted(set(axes)):  # the key would transpose, or take a diagonal
        return None
    row_shape = program.specs[node.inputs[0]].dims[len(slices) :]
    return StridedKey(tuple(slices), (*counts, *row_shape))


def _as_slice(index: np.ndarray) -> slice | None:
    """Return the slice with a positive step that equals an index along one axis, if one does."""
    if not index.size or index.size not in index.shape:
        return None
    positions = index.ravel()
    start = int(positions[0])
    step = int(positions[1]) - start if index.size > 1 else 1
    if start < 0 or step <= 0 or (np.diff(positions) != step).any():
        return None
    return slice(start, int(positions[-1]) + 1, step)
