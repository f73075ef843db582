"""Finds the linear part of an integer lazy array, so that indexing by it can become a stride.

An index such as `start + 2 * arange(n)` is the sum of a *dynamic* part, which depends on data, and
a linear function of the position in the array.
"""

from typing import NamedTuple

import numpy as np

from unified_api.backends.native.ir.lazy_arrays import MAX_INDEX, Expr, LazyArray, extent, pointwise
from unified_api.core import Ints, dtypes


class LinearIndex(NamedTuple):
    """The int64 array `dynamic + offset + sum(index * strides)`."""

    dynamic: LazyArray | None
    offset: int
    strides: Ints

    def plus(self, other: "LinearIndex") -> "LinearIndex":
        dynamic = self.dynamic or other.dynamic
        if self.dynamic and other.dynamic:
            dynamic = pointwise("add", self.dynamic, other.dynamic)
        strides = tuple([a + b for a, b in zip(self.strides, other.strides)])
        return LinearIndex(dynamic, self.offset + other.offset, strides)

    def times(self, factor: int) -> "LinearIndex":
        dynamic = pointwise("multiply", self.dynamic, factor) if self.dynamic else None
        return LinearIndex(dynamic, self.offset * factor, tuple([x * factor for x in self.strides]))


def as_linear(x: LazyArray) -> LinearIndex | None:
    """Return an array as a linear index, or `None` unless it is a window or wholly linear.

    A *window* has a linear part that varies along some axes, and a dynamic part that does not.
    """
    if x.dtype is not dtypes.int64:
        return None
    index = _split(x.shape, x.expr)
    if max(map(abs, extent(x.shape, index.offset, index.strides))) > MAX_INDEX:
        return None
    if not index.dynamic:
        return index
    axes = [axis for axis, stride in enumerate(index.strides) if stride]
    varying = dynamic_axes(index.dynamic)
    return index if axes and varying.isdisjoint(axes) else None


def dynamic_axes(x: LazyArray) -> set[int]:
    """Return the axes along which an array's elements may differ."""
    nodes = x.expr.strided_nodes()
    return {axis for node in nodes for axis, stride in enumerate(node.strides) if stride}


def _split(shape: Ints, expr: Expr) -> LinearIndex:
    """Separate an expression's linear part. Regrouping is exact, since int64 arithmetic wraps."""
    no_strides = (0,) * len(shape)
    if expr.op == "index":
        return LinearIndex(None, expr.offset, expr.strides)
    if expr.literal is not None:
        return LinearIndex(None, int(np.frombuffer(expr.literal, np.int64)[0]), no_strides)
    if expr.op == "negative":
        return _split(shape, expr.arguments[0]).times(-1)
    if expr.op in ("add", "subtract", "multiply"):
        left, right = expr.arguments
        a = _split(shape, left)
        b = a if right is left else _split(shape, right)
        if expr.op != "multiply":
            return a.plus(b if expr.op == "add" else b.times(-1))
        if left.literal is not None:
            return b.times(a.offset)
        if right.literal is not None:
            return a.times(b.offset)
    return LinearIndex(LazyArray(shape, expr), 0, no_strides)
