"""Finding out which updates of a scatter go to the same place, their *target*.

The answer matters because the last update of a target wins in `scatter_set`. `are_distinct` proves
from a program that no two updates share a target, as holds for `x[:, i]` and `x[i + arange(n)]`.
Where it cannot, `last_updates` computes the answer at a cost that depends on the updates alone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unified_api.core import Ints, Op, Program, Tensor, current, dtypes
from unified_api.core.program import producers
from unified_api.ops import reductions
from unified_api.ops.creation import arange, zeros
from unified_api.ops.elementwise import where
from unified_api.ops.indexing.declarations import gather_op, scatter_add_op, scatter_set_op
from unified_api.ops.manipulation import reshape
from unified_api.ops.sorting import argsort_op, searchsorted_op

# Comparing every pair of up to this many updates is quicker than sorting them.
_MAX_COMPARED_UPDATES = 32
# With this many places for each update, sorting the updates is quicker than filling every place.
SORTING_RATIO = 16
# An index is followed back through at most this many ops, which bounds the time of a proof.
_MAX_DEPTH = 6


class IndexPattern(NamedTuple):
    """What is known of an index tensor: it is an unknown tensor plus a constant.

    Both fields broadcast to the index's shape. A constant index has an unknown part with no axes.

    Attributes:
        unknown_shape: The shape of the unknown part.
        offsets: The constant part.
    """

    unknown_shape: Ints
    offsets: np.ndarray

    @classmethod
    def of(cls, shape: Ints, known: np.ndarray | None) -> "IndexPattern":
        """Return the pattern of an index that is either a `known` constant or wholly unknown."""
        return cls(shape, np.zeros((), np.int64)) if known is None else cls((), known)


def index_pattern(program: Program, value: int, depth: int = _MAX_DEPTH) -> IndexPattern:
    """Return the pattern of an int64 value of a program, from the ops that compute the value."""
    shape = program.specs[value].dims
    node = producers(program).get(value)
    opaque = IndexPattern.of(shape, program.constants.get(value))
    if node is None or not depth or math.prod(shape) == 1:
        return opaque
    if any(program.specs[x].dtype is not dtypes.int64 for x in node.inputs):
        return opaque
    if node.op.name in ("add", "subtract"):
        a, b = (index_pattern(program, x, depth - 1) for x in node.inputs)
        offsets = a.offsets + b.offsets if node.op.name == "add" else a.offsets - b.offsets
        return IndexPattern(np.broadcast_shapes(a.unknown_shape, b.unknown_shape), offsets)
    if node.op.name == "reshape":
        (source,) = node.inputs
        pattern = index_pattern(program, source, depth - 1)
        return _reshaped(pattern, program.specs[source].dims, shape) or opaque
    return opaque


def _reshaped(pattern: IndexPattern, old: Ints, new: Ints) -> IndexPattern | None:
    """Return the pattern after a reshape, if that only adds and removes axes of size 1."""
    if [size for size in old if size != 1] != [size for size in new if size != 1]:
        return None

    def moved(shape: Ints) -> Ints:
        padded = (1,) * (len(old) - len(shape)) + shape
        sizes = iter([size for size, whole in zip(padded, old) if whole != 1])
        return tuple([1 if whole == 1 else next(sizes) for whole in new])

    offsets = pattern.offsets.reshape(moved(pattern.offsets.shape))
    return IndexPattern(moved(pattern.unknown_shape), offsets)


def are_distinct(patterns: Sequence[IndexPattern], sizes: Ints, shape: Ints) -> bool:
    """Return whether it is certain that no two updates have the same target.

    An axis of the updates is *decided* once two updates with one target are known to agree on that
    axis. An index decides the axes of its offsets if they all differ, and if its unknown part
    varies only along axes that are decided already.

    Args:
        patterns: The pattern of each index.
        sizes: The sizes of the axes that the indices refer to.
        shape: The shape that the indices broadcast to.
    """
    undecided = _long_axes(shape)
    if 0 in shape or 0 in sizes or not undecided:
        return True
    # A negative index counts from the end, so indices are equal if they differ by the axis's size.
    one_to_one = [
        pattern
        for pattern, size in zip(patterns, sizes)
        if np.unique(pattern.offsets % size).size == pattern.offsets.size
    ]
    for _ in one_to_one:  # each pass that achieves anything uses up an index
        for pattern in one_to_one:
            if undecided.isdisjoint(_long_axes(pattern.unknown_shape)):
                undecided -= _long_axes(pattern.offsets.shape)
    return not undecided


def _long_axes(shape: Ints) -> set[int]:
    """Return the axes that have more than one entry, counted from the end."""
    return {axis for axis, size in enumerate(reversed(shape)) if size > 1}


def flat_targets(shape: Ints, indices: Sequence[Tensor]) -> Tensor:
    """Return a vector of the updates' targets, as flat indices into the leading axes of a shape."""
    targets = indices[0] % shape[0]
    for index, size in zip(indices[1:], shape[1:]):
        targets = targets * size + index % size
    return reshape(targets, -1)


def update_numbers(shape: Ints) -> Tensor:
    """Return the number of each update, in row-major order, for indices that have this shape."""
    return current().constant(np.arange(math.prod(shape), dtype=np.int64).reshape(shape))


def last_updates(sizes: Ints, indices: Sequence[Tensor], shape: Ints) -> Tensor:
    """Return, for each update, the number of the last update that has the same target.

    The numbers are those of `update_numbers`. `sizes` and `shape` are as in `are_distinct`.
    """
    count = math.prod(shape)
    # An eager scatter copies its whole array anyway, so there the fewest ops are best.
    if not current().tracing or count * SORTING_RATIO > math.prod(sizes):
        written = scatter_set_op(zeros(sizes, dtypes.int64), update_numbers(shape), *indices)
        return gather_op(written, *indices)
    targets = flat_targets(sizes, indices)
    if count <= _MAX_COMPARED_UPDATES:
        last = reductions.max(where(targets[:, None] == targets, arange(count), 0), axis=1)
    else:
        order = argsort_op(targets, axis=0)
        ends = searchsorted_op(gather_op(targets, order), targets, side="right")
        last = gather_op(order, ends - 1)
    return reshape(last, shape)


def add_with_repeats_summed(total: Tensor, updates: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Return `scatter_add(total, updates, *indices)`, with the updates of each target summed first.

    Added one by one, each small update could be rounded away against a large total.
    """
    row_shape = total.shape[len(indices) :]
    shape = updates.shape[: updates.ndim - len(row_shape)]
    count = math.prod(shape)
    if count > 1:
        # The last update of each target gets the sum, and the other updates get zeros.
        last = last_updates(total.shape[: len(indices)], indices, shape)
        sums = scatter_add_op(zeros((count, *row_shape), total.dtype), updates, last)
        updates = reshape(sums, updates.shape)
    return scatter_add_op(total, updates, *indices)


def scatter_into_part(scatter: Op, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """Return `scatter(x, updates, *indices)`, by reading the part, changing it and writing it back.

    All the updates of one target go to the row of the last update, which wins when it is written.
    """
    row_shape = x.shape[len(indices) :]
    shape = updates.shape[: updates.ndim - len(row_shape)]
    old_rows = reshape(gather_op(x, *indices), (math.prod(shape), *row_shape))
    new_rows = scatter(old_rows, updates, last_updates(x.shape[: len(indices)], indices, shape))
    return scatter_set_op(x, reshape(new_rows, updates.shape), *indices)
