"""Sparse cotangents, which keep the gradient of many small reads from one tensor cheap.

The cotangent that `x[i]` gives to `x` is zero almost everywhere. Making it dense for each of `n`
reads would cost `n` times the size of `x`. So the rules of `slice` and `gather` return a
`SparseCotangent`, and the backward pass collects these cotangents in a `SparseSum`, which adds them
all with one concatenation or a few scatters.

A *mask* marks the entries of a cotangent that a selection such as `where` kept. The other entries
stay 0, even against an infinite derivative. A *flag* is a mask with no axes.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, final

import numpy as np

from unified_api.core import Tensor, current
from unified_api.gradients.cotangents import Cotangent, Masked, accumulate, flag_of_sum, unmasked
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import not_equal
from unified_api.ops.indexing.declarations import scatter_add_op, unslice_op
from unified_api.ops.indexing.subscripts import Window
from unified_api.ops.manipulation import broadcast_arrays, concat, reshape

_MAX_DENSE_TERMS = 4  # up to this many terms, dense additions are quicker than one scatter
# A cotangent is collected only if the whole tensor is at least this many times its size. The bound
# for a slice lets the halves of a split be collected, since they can simply be concatenated.
_MIN_RATIO_FOR_GATHER = 4
_MIN_RATIO_FOR_SLICE = 2


class SparseCotangent(NamedTuple):
    """A cotangent that is 0 outside the entries that one `slice` or `gather` has read.

    Attributes:
        value: The cotangent of the entries that were read.
        whole: The tensor that they were read from. Only its spec is used.
        window: What a `slice` read: an index or `(start, count, step)` for each leading axis. It
            is empty for a `gather`.
        indices: The indices of a `gather`. They are empty for a `slice`.
        flag: A scalar mask for the whole cotangent, if it has one.
        selection: A tensor like `value` that is nonzero at the selected entries. It is given only
            if the dense cotangent needs a mask.
    """

    value: Tensor
    whole: Tensor
    window: Window
    indices: Sequence[Tensor]
    flag: Tensor | None = None
    selection: Tensor | None = None

    @property
    def spec(self) -> None:
        """`None`, so that the backward pass's fast path, taken if `g.spec is x.spec`, skips it."""
        return None

    @property
    def is_worth_collecting(self) -> bool:
        """Whether to add this cotangent together with others, in place of making it dense now."""
        ratio = _MIN_RATIO_FOR_GATHER if self.indices else _MIN_RATIO_FOR_SLICE
        if not self.axis_count or self.value.size * ratio > self.whole.size:
            return False
        return self.whole.spec.large or not self.indices

    @property
    def axis_count(self) -> int:
        """The number of leading axes that the read indexes."""
        return len(self.indices or self.window)

    def dense(self) -> Cotangent:
        """Return the same cotangent with the shape of the whole tensor."""
        if self.indices:
            value = scatter_add_op(zeros_like(self.whole), self.value, *self.indices)
        else:
            value = unslice_op(self.value, window=self.window, shape=self.whole.shape)
        if self.selection is not None:
            return Masked(value, not_equal(unmasked(self.sparse_selection().dense()), 0))
        return value if self.flag is None else Masked(value, self.flag)

    def sparse_selection(self) -> "SparseCotangent":
        """Return `selection` as a sparse cotangent, so that it can be placed as the value is."""
        assert self.selection is not None
        return SparseCotangent(self.selection, self.whole, self.window, self.indices)


@final
class SparseSum:
    """Collects the sparse cotangents of one tensor, to add them all at once."""

    def __init__(self) -> None:
        self._terms: list[SparseCotangent] = []
        self._size = 0

    def add(self, term: SparseCotangent) -> bool:
        """Add a term, and return whether the terms now take as much memory as their dense total."""
        self._terms.append(term)
        self._size += term.value.size
        return self._size >= term.whole.size

    def total(self) -> Cotangent:
        """Return the dense sum of the terms."""
        terms = self._terms
        axis = _split_axis(terms) if len(terms) > 1 else None
        combine: Callable[[Sequence[SparseCotangent]], Tensor]
        if axis is not None:
            combine = functools.partial(_concatenated, axis)
        elif len(terms) > _MAX_DENSE_TERMS and terms[0].whole.spec.large:
            combine = _scattered
        else:
            return functools.reduce(accumulate, map(SparseCotangent.dense, terms))
        total = combine(terms)
        if all(term.selection is not None for term in terms):
            selection = combine(list(map(SparseCotangent.sparse_selection, terms)))
            return Masked(total, not_equal(selection, 0))
        flag = flag_of_sum([term.flag for term in terms])
        return total if flag is None else Masked(total, flag)


def _split_axis(terms: Sequence[SparseCotangent]) -> int | None:
    """Return the axis along which the terms exactly tile the whole tensor, if there is one."""
    shape = terms[0].whole.shape
    axis = terms[0].axis_count - 1
    whole_leading_axes = tuple([(0, size, 1) for size in shape[:axis]])
    if any(term.indices or term.window[:-1] != whole_leading_axes for term in terms):
        return None
    end = 0
    for start, count, step in sorted([_as_range(term.window[axis]) for term in terms]):
        if start != end or step != 1:
            return None
        end += count
    return axis if end == shape[axis] else None


def _concatenated(axis: int, terms: Sequence[SparseCotangent]) -> Tensor:
    """Return the sum of terms that tile the whole tensor along `axis`."""
    shape = terms[0].whole.shape
    ranges = sorted([(_as_range(term.window[axis]), i) for i, term in enumerate(terms)])
    before, after = shape[:axis], shape[axis + 1 :]
    values = [reshape(terms[i].value, (*before, count, *after)) for (_, count, _), i in ranges]
    return concat(values, axis=axis)


def _scattered(terms: Sequence[SparseCotangent]) -> Tensor:
    """Return the sum of any terms, with one scatter for each kind of read among them."""

    def kind(term: SparseCotangent) -> tuple[int, bool]:
        is_slice = not term.indices
        return term.axis_count, is_slice

    total = zeros_like(terms[0].whole)
    for (axis_count, _), group in itertools.groupby(sorted(terms, key=kind), kind):
        alike = list(group)
        values = concat([reshape(term.value, (-1, *total.shape[axis_count:])) for term in alike])
        total = scatter_add_op(total, values, *_flat_indices(alike))
    return total


def _flat_indices(terms: Sequence[SparseCotangent]) -> list[Tensor]:
    """Return, for each indexed axis, a vector of the positions that terms of one kind have read."""
    if terms[0].indices:
        by_axis = zip(*[broadcast_arrays(*term.indices) for term in terms])
        return [concat([reshape(index, -1) for index in indices]) for indices in by_axis]
    grids = [np.meshgrid(*map(_positions, term.window), indexing="ij") for term in terms]
    return [current().constant(np.concatenate(indices, axis=None)) for indices in zip(*grids)]


def _as_range(extent: int | tuple[int, int, int]) -> tuple[int, int, int]:
    """Return one axis of a window, which may be a single index, as `(start, count, step)`."""
    return (extent, 1, 1) if isinstance(extent, int) else extent


def _positions(extent: int | tuple[int, int, int]) -> np.ndarray:
    """Return the positions that one axis of a window covers."""
    start, count, step = _as_range(extent)
    return start + step * np.arange(count, dtype=np.int64)
