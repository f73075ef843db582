"""Piecewise lazy arrays, whose formula differs from one range of an axis to the next.

They let `concat`, `pad`, `roll` and the gradient of a slice fuse into their users.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from unified_api.backends.native.ir.lazy_arrays import Expr, LazyArray, in_range, pointwise
from unified_api.backends.native.ir.rounding import ceil_div
from unified_api.core import Ints


def piecewise(condition: LazyArray, if_true: LazyArray, if_false: LazyArray) -> LazyArray:
    """Choose between two arrays, each of which is valid only where it is chosen."""
    if condition.expr.literal is not None:
        return if_true if any(condition.expr.literal) else if_false
    return pointwise("piecewise", condition, if_true, if_false)


def _stretched(part: LazyArray, shape: Ints, starts: Sequence[int]) -> LazyArray:
    """Return an array of a larger shape that has `part` at `starts`, and is invalid elsewhere."""

    def reindex(strides: Ints) -> tuple[int, Ints]:
        return -sum([start * stride for start, stride in zip(starts, strides)]), strides

    return part.reindexed(shape, reindex)


def _is_within(shape: Ints, axis: int, start: int, count: int) -> LazyArray:
    """Return the boolean array that is true for `count` entries along an axis, from `start` on."""
    strides = tuple([1 if i == axis and n > 1 else 0 for i, n in enumerate(shape)])
    return in_range(shape, -start, strides, count)


def overlaid(background: LazyArray, part: LazyArray, starts: Sequence[int]) -> LazyArray:
    """Return `background` with the box whose corner is at `starts` replaced by `part`."""
    shape = background.shape
    result = _stretched(part, shape, starts)
    for axis in reversed(range(len(shape))):
        is_inside = _is_within(shape, axis, starts[axis], part.shape[axis])
        result = piecewise(is_inside, result, background)
    return result


def joined(parts: Sequence[LazyArray], axis: int, shape: Ints) -> LazyArray:
    """Return arrays that are not empty, side by side along an axis."""
    starts = itertools.accumulate([part.shape[axis] for part in parts], initial=0)
    result = None
    for part, start in zip(parts, starts):
        piece = _stretched(part, shape, [start if i == axis else 0 for i in range(len(shape))])
        result = piecewise(_is_within(shape, axis, 0, start), result, piece) if result else piece
    assert result
    return result


def true_range(offset: int, stride: int, count: int) -> tuple[int, int]:
    """Return the start and the stop of the integers `i` with `0 <= offset + i * stride < count`."""
    if stride < 0:
        offset, stride = count - 1 - offset, -stride
    return ceil_div(-offset, stride), ceil_div(count - offset, stride)


def only_axis(strides: Ints) -> int | None:
    """Return the axis whose stride is not 0, or `None` unless there is exactly one."""
    axes = [axis for axis, stride in enumerate(strides) if stride]
    return axes[0] if len(axes) == 1 else None


class Piece(NamedTuple):
    """The range along one axis in which a condition of a piecewise array is true."""

    axis: int
    start: int
    stop: int


def pieces_of(expr: Expr, shape: Ints) -> list[Piece]:
    """Return the range of each condition in an expression that varies along just one axis."""
    pieces = []
    for test in expr.strided_nodes():
        axis = only_axis(test.strides) if test.op == "in_range" else None
        if axis is not None:
            start, stop = true_range(test.offset, test.strides[axis], test.count)
            pieces.append(Piece(axis, max(start, 0), min(stop, shape[axis])))
    return pieces
