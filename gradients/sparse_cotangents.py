"""Sparse cotangents, which keep the gradient of many small reads from one tensor cheap.

The cotangent that `x[i]` gives to `x` is zero almost everywhere. Making it dense for each of `n`
reads would cost `n` times the size of `x`. So the rules of `slice` and `gather` return a
`SparseCotangent`, and the backward pass collects these cotangents in a `SparseSum`. That adds them
to the tensor's dense cotangent by updates, which a compiler can run in place, or joins them with
one concatenation if they tile the tensor.

A *mask* marks the entries of a cotangent that a selection such as `where` kept. The other entries
stay 0, even against an infinite derivative. A *flag* is a mask with no axes.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, final

import numpy as np

from unified_api.core import Tensor, current, dtypes
from unified_api.gradients.analysis.repeats import may_repeat
from unified_api.gradients.cotangents import (
    Cotangent,
    Masked,
    accumulate,
    flag_of_sum,
    full_mask,
    unmasked,
)
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import add, logical_or
from unified_api.ops.indexing.declarations import scatter_add_op, set_slice_op, slice_op, unslice_op
from unified_api.ops.indexing.reads import small_part_size
from unified_api.ops.indexing.subscripts import Window
from unified_api.ops.manipulation import broadcast_arrays, concat, reshape
from unified_api.ops.repeated_indices import add_with_repeats_summed

# Beyond this many terms, one scatter of all the terms is quicker than an update for each. Every
# eager update copies the tensor, whereas a graph's updates can run in place.
_MAX_EAGER_UPDATES = 4
_MAX_TRACED_UPDATES = 9
# In less than double precision, more updates than this are summed before they are added to a total,
# if their places may repeat.
_MAX_UNSUMMED_UPDATES = 32


class SparseCotangent(NamedTuple):
    """A cotangent that is 0 outside the entries that one `slice` or `gather` has read.

    Attributes:
        value: The cotangent of the entries that were read.
        whole: The tensor that they were read from. Only its spec is used.
        window: What a `slice` read: an index or `(start, count, step)` for each leading axis. It
            is empty for a `gather`.
        indices: The indices of a `gather`. They are empty for a `slice`.
        flag: A scalar mask for the whole cotangent, if it has one.
        selection: A mask with the shape of `value`. It is given only if the dense cotangent needs a
            mask, and `flag` is then `None`.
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
    def is_small(self) -> bool:
        """Whether an update of the dense cotangent is quicker than adding another dense tensor."""
        if not self.whole.spec.large and not current().tracing:
            return False  # only the number of ops matters
        return self.axis_count > 0 and 0 < self.value.size <= small_part_size(self.whole.spec)

    @property
    def is_worth_collecting(self) -> bool:
        """Whether to add this cotangent together with others, in place of making it dense now."""
        if self.indices:
            return self.is_small
        # A slice may tile the tensor with others, as the halves of a split or of a roll do.
        return bool(self.window) and (self.value.size * 2 <= self.whole.size or current().tracing)

    @property
    def axis_count(self) -> int:
        """The number of leading axes that the read indexes."""
        return len(self.indices or self.window)

    def dense(self) -> Cotangent:
        """Return the same cotangent with the shape of the whole tensor."""
        value = self._in_zeros(self.value)
        if self.selection is not None:
            return Masked(value, self._in_zeros(self.selection))
        return value if self.flag is None else Masked(value, self.flag)

    def added_to(self, total: Cotangent) -> Cotangent:
        """Return `accumulate(total, self.dense())`, by updating the entries that were read."""
        value = self._added(unmasked(total), self.value)
        if not isinstance(total, Masked):
            return value
        if self.selection is not None:
            return Masked(value, self._added(full_mask(total), self.selection))
        return value if self.flag is None else Masked(value, logical_or(total.mask, self.flag))

    def _in_zeros(self, part: Tensor) -> Tensor:
        """Return the value or the selection, placed in zeros with the shape of the whole tensor."""
        if self.indices:
            return scatter_add_op(zeros_like(self.whole, part.dtype), part, *self.indices)
        return unslice_op(part, window=self.window, shape=self.whole.shape)

    def _added(self, total: Tensor, part: Tensor) -> Tensor:
        """Return `total` with the value or the selection added. Booleans are added with "or"."""
        if not self.indices:
            combine = add if part.spec.inexact else logical_or
            new_part = combine(slice_op(total, window=self.window), part)
            return set_slice_op(total, new_part, window=self.window)
        sizes = total.shape[: self.axis_count]
        shape = part.shape[: part.ndim - total.ndim + self.axis_count]
        is_narrow = part.spec.inexact and part.dtype not in dtypes.DOUBLE
        is_long = math.prod(shape) > _MAX_UNSUMMED_UPDATES
        if is_narrow and is_long and may_repeat(sizes, self.indices, shape):
            return add_with_repeats_summed(total, part, self.indices)
        return scatter_add_op(total, part, *self.indices)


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

    def added_to(self, total: Cotangent | None) -> Cotangent:
        """Return the dense sum of the terms and of the tensor's cotangent so far."""
        terms = self._terms
        axis = _split_axis(terms) if len(terms) > 1 else None
        if axis is not None:
            return accumulate(total, _concatenated(axis, terms))
        small = []
        for term in terms:
            if term.is_small:
                small.append(term)
            else:
                total = accumulate(total, term.dense())
        if len(small) > (_MAX_TRACED_UPDATES if current().tracing else _MAX_EAGER_UPDATES):
            by_kind = itertools.groupby(sorted(small, key=_kind), _kind)
            small = [_joined(list(alike)) for _, alike in by_kind]
        for term in small:
            total = term.dense() if total is None else term.added_to(total)
        assert total is not None
        return total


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


def _selections(terms: Sequence[SparseCotangent]) -> list[Tensor] | None:
    """Return the selection of each term, or `None` if some term has none."""
    selections = [term.selection for term in terms if term.selection is not None]
    return selections if len(selections) == len(terms) else None


def _concatenated(axis: int, terms: Sequence[SparseCotangent]) -> Cotangent:
    """Return the sum of terms that tile the whole tensor along `axis`."""
    shape = terms[0].whole.shape
    ranges = sorted([(_as_range(term.window[axis]), i) for i, term in enumerate(terms)])
    before, after = shape[:axis], shape[axis + 1 :]

    def tiled(parts: Sequence[Tensor]) -> Tensor:
        tiles = [reshape(parts[i], (*before, count, *after)) for (_, count, _), i in ranges]
        return concat(tiles, axis=axis)

    value = tiled([term.value for term in terms])
    selections = _selections(terms)
    mask = tiled(selections) if selections else flag_of_sum([term.flag for term in terms])
    return value if mask is None else Masked(value, mask)


def _kind(term: SparseCotangent) -> tuple[int, bool]:
    """Return the number of axes that a term's read indexes, and whether the read is a slice."""
    return term.axis_count, not term.indices


def _joined(terms: Sequence[SparseCotangent]) -> SparseCotangent:
    """Return terms of one kind as one term, which a single gather could have given."""
    whole = terms[0].whole
    row_shape = whole.shape[terms[0].axis_count :]

    def rows(parts: Sequence[Tensor]) -> Tensor:
        return concat([reshape(part, (-1, *row_shape)) for part in parts])

    selections = _selections(terms)
    return SparseCotangent(
        value=rows([term.value for term in terms]),
        whole=whole,
        window=(),
        indices=_flat_indices(terms),
        flag=flag_of_sum([term.flag for term in terms]),
        selection=rows(selections) if selections else None,
    )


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
