"""The gradients of reads from a tensor, which together cost what was read, or the whole once."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, final

import numpy as np

from unified_api.core import Tensor, current
from unified_api.gradients.cotangents import Cotangent, Masked, accumulate, either, unmasked
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import not_equal
from unified_api.ops.indexing.declarations import scatter_add_op, unslice_op
from unified_api.ops.indexing.subscripts import Window
from unified_api.ops.manipulation import broadcast_arrays, concat, reshape

_FEW = 4  # so many parts are sooner added one by one


class Part(NamedTuple):
    """A cotangent of `whole` that is 0 outside a window, or else outside what `indices` pick."""

    value: Tensor
    whole: Tensor
    window: Window
    indices: Sequence[Tensor]
    flag: Tensor | None = None  # as that of a `Masked`
    seen: Tensor | None = None  # the `indicator` of the value, if the whole needs a mask

    @property
    def spec(self) -> None:
        """Equal to no tensor's spec, so the backward pass always looks at it."""
        return None

    @property
    def waits(self) -> bool:
        """Whether it is worth adding together with others: it is small, or a piece of a split."""
        share = _FEW if self.indices else 2
        if not self.axes or self.value.size * share > self.whole.size:
            return False
        return self.whole.spec.large or not self.indices

    @property
    def axes(self) -> int:
        return len(self.indices or self.window)

    def dense(self) -> Cotangent:
        if self.indices:
            value = scatter_add_op(zeros_like(self.whole), self.value, *self.indices)
        else:
            value = unslice_op(self.value, window=self.window, shape=self.whole.shape)
        if self.seen is not None:
            return Masked(value, not_equal(unmasked(self.marks().dense()), 0))
        return value if self.flag is None else Masked(value, self.flag)

    def marks(self) -> "Part":
        assert self.seen is not None
        return Part(self.seen, self.whole, self.window, self.indices)


@final
class Parts:
    """Those of one tensor, which wait until they are together as large as it is."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._size = 0

    def add(self, part: Part) -> bool:
        """Whether it is time to take the total."""
        self._parts.append(part)
        self._size += part.value.size
        return self._size >= part.whole.size

    def total(self) -> Cotangent:
        parts = self._parts
        if len(parts) > 1 and (axis := _split_axis(parts)) is not None:
            combine: Callable[[Sequence[Part]], Tensor] = functools.partial(_joined, axis)
        elif len(parts) > _FEW and parts[0].whole.spec.large:
            combine = _scattered
        else:
            return functools.reduce(accumulate, map(Part.dense, parts))
        total = combine(parts)
        if all(part.seen is not None for part in parts):
            return Masked(total, not_equal(combine(list(map(Part.marks, parts))), 0))
        flag = either([part.flag for part in parts])
        return total if flag is None else Masked(total, flag)


def _split_axis(parts: Sequence[Part]) -> int | None:
    """The axis along which the parts, put end to end, make up the whole."""
    shape, axis = parts[0].whole.shape, parts[0].axes - 1
    leading = tuple([(0, size, 1) for size in shape[:axis]])
    if any(part.indices or part.window[:-1] != leading for part in parts):
        return None
    end = 0
    for start, count, step in sorted([_extent(part.window[axis]) for part in parts]):
        if start != end or step != 1:
            return None
        end += count
    return axis if end == shape[axis] else None


def _joined(axis: int, parts: Sequence[Part]) -> Tensor:
    shape = parts[0].whole.shape
    pieces = sorted([(_extent(part.window[axis]), i) for i, part in enumerate(parts)])
    before, after = shape[:axis], shape[axis + 1 :]
    values = [reshape(parts[i].value, (*before, n, *after)) for (_, n, _), i in pieces]
    return concat(values, axis=axis)


def _scattered(every: Sequence[Part]) -> Tensor:
    total = zeros_like(every[0].whole)
    kind = lambda part: (part.axes, not part.indices)
    for (axes, _), group in itertools.groupby(sorted(every, key=kind), kind):
        parts = list(group)
        values = concat([reshape(part.value, (-1, *total.shape[axes:])) for part in parts])
        total = scatter_add_op(total, values, *_flat_indices(parts))
    return total


def _flat_indices(parts: Sequence[Part]) -> list[Tensor]:
    if parts[0].indices:
        columns = zip(*[broadcast_arrays(*part.indices) for part in parts])
        return [concat([reshape(index, -1) for index in column]) for column in columns]
    grids = [np.meshgrid(*map(_positions, part.window), indexing="ij") for part in parts]
    return [current().constant(np.concatenate(column, None)) for column in zip(*grids)]


def _extent(extent: int | tuple[int, int, int]) -> tuple[int, int, int]:
    return (extent, 1, 1) if isinstance(extent, int) else extent


def _positions(extent: int | tuple[int, int, int]) -> np.ndarray:
    start, count, step = _extent(extent)
    return start + step * np.arange(count, dtype=np.int64)
