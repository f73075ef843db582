"""What the rules for folds, sorts and Fourier transforms share: views of lines, and calls.

A *line* is the elements along one axis of an array, at a fixed index on every other axis. The
routines see every array as three axes, `(outer, length, inner)`, with the lines along the middle.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from unified_api.backends.native.ir.lazy_arrays import LazyArray
from unified_api.backends.native.ir.line_routines import LineRoutine
from unified_api.backends.native.ir.steps import CallStep, address_of
from unified_api.backends.native.schedule.scheduler import Scheduler
from unified_api.core import Ints


class LineOrder(NamedTuple):
    """An order of an array's axes, in which those before and after `axis` are each merged."""

    shape: Ints
    axis: int
    outer_axes: Ints
    inner_axes: Ints

    @staticmethod
    def in_memory(x: LazyArray, axis: int) -> LineOrder:
        """Return the order that `x`, or what it is computed from, has in memory."""
        loads = [load for load in x.expr.loads() if not load.arguments]
        full_size = [load.strides for load in loads if x.footprint(load) == x.size]
        total_stride = lambda i: sum([abs(strides[i]) for strides in full_size])
        order = sorted(range(len(x.shape)), key=total_stride, reverse=True)
        position = order.index(axis)
        return LineOrder(x.shape, axis, tuple(order[:position]), tuple(order[position + 1 :]))

    def with_axis_last(self) -> LineOrder:
        return self._replace(outer_axes=self.outer_axes + self.inner_axes, inner_axes=())

    @property
    def inner(self) -> int:
        return math.prod([self.shape[i] for i in self.inner_axes])

    @property
    def _axes(self) -> Ints:
        return (*self.outer_axes, self.axis, *self.inner_axes)

    def merged(self, s: Scheduler, x: LazyArray) -> LazyArray:
        """Return `x` in the shape `(outer, length, inner)`."""
        outer = math.prod([self.shape[i] for i in self.outer_axes])
        return s.reshape(x.permuted(self._axes), (outer, self.shape[self.axis], self.inner))

    def restored(self, s: Scheduler, y: LazyArray) -> LazyArray:
        """Undo `merged`, for an array whose lines may have another length."""
        shape = [y.shape[1] if i == self.axis else self.shape[i] for i in self._axes]
        inverse = [self._axes.index(i) for i in range(len(shape))]
        return s.reshape(y, tuple(shape)).permuted(inverse)


def with_contiguous_axis(s: Scheduler, x: LazyArray, axis: int) -> LazyArray:
    """Return a view of `x` that is contiguous along `axis`, after which all sizes must be 1."""
    if x.is_view and x.strides[axis] == x.dtype.itemsize:
        return x
    return s.block.materialize(x, any_layout=False)


def call_routine(
    s: Scheduler,
    routine: LineRoutine,
    operands: Sequence[LazyArray | int],
    *,
    writes: Sequence[LazyArray],
    label: str,
    cycles: int,
    tasks: int,
) -> None:
    """Add a call of a routine whose operands are views and plain integers."""
    step = CallStep(
        reads=[x.buffer for x in operands if isinstance(x, LazyArray)],
        writes=[x.buffer for x in writes],
        routine=routine,
        operands=[address_of(x) if isinstance(x, LazyArray) else (None, x) for x in operands],
        label=label,
        cycles=cycles,
        tasks=tasks,
    )
    s.block.append(step)
