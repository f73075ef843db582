"""The definitions of `sort`, `top_k` and `searchsorted`. In each, NaN is the largest value."""

import math

import numpy as np

from unified_api.core import Tensor, dtypes
from unified_api.core.context import define
from unified_api.ops import reductions
from unified_api.ops.arranging import pad
from unified_api.ops.creation import arange, zeros
from unified_api.ops.elementwise import isnan, minimum, where
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.indexing.reads import gather_along
from unified_api.ops.manipulation import moveaxis, reshape
from unified_api.ops.sorting import argsort, argsort_op, sort_op
from unified_api.ops.tensor.conversion import cast

# `top_k` splits a row into groups of this size. Smaller groups would need more sorts, and larger
# groups would make each sort longer.
_GROUP_SIZE = 4


def _top_k(x: Tensor, k: int, axis: int) -> Tensor:
    """Return the positions of the `k` largest elements along an axis, from the largest down."""
    if k == 1:
        return reductions.argmax_op(x, axes=(axis,), keepdims=True)
    if x.dtype is dtypes.bool:
        x = cast(x, dtypes.uint8)
    return moveaxis(_top_k_of_rows(moveaxis(x, axis, -1), k), -1, axis)


def _top_k_of_rows(x: Tensor, k: int) -> Tensor:
    """Return `_top_k` along the last axis, without sorting the whole of a long row.

    The `k` largest elements lie in the `k` groups whose maxima are largest. So this function finds
    those groups by recursion, and then sorts only their elements.
    """
    *batch, size = x.shape
    candidate_count = k * _GROUP_SIZE
    if k == 0 or candidate_count > size / 2:  # grouping would save too little
        return argsort(x, descending=True)[..., :k]
    last_axis = len(batch)
    group_count = (size + _GROUP_SIZE - 1) // _GROUP_SIZE
    # The padding is never chosen: it is the lowest value, and it comes last, so it loses each tie.
    lowest = -math.inf if x.spec.inexact else int(np.iinfo(x.dtype).min)
    widths = [(0, 0)] * last_axis + [(0, group_count * _GROUP_SIZE - size)]
    x = pad(x, widths, constant_values=lowest)
    maxima = reductions.max(reshape(x, (*batch, group_count, _GROUP_SIZE)), -1)
    # The groups go back into their order in the row, so that the earlier of tied elements wins.
    best_groups = sort_op(_top_k_of_rows(maxima, k), axis=last_axis)
    positions = best_groups[..., None] * _GROUP_SIZE + arange(_GROUP_SIZE)
    positions = reshape(positions, (*batch, candidate_count))
    candidates = gather_along(x, last_axis, positions)
    return gather_along(positions, last_axis, _top_k_of_rows(candidates, k))


def _sorts_before(a: Tensor, b: Tensor) -> Tensor:
    """Return `a < b` in the order of `sort`, in which NaN comes last."""
    return (a < b) | (isnan(b) & ~isnan(a))


def _searchsorted(table: Tensor, x: Tensor, side: str) -> Tensor:
    """Count the entries of the sorted `table` that go before each `x`, by a binary search.

    The search sets the count's bits from the highest down, so every element takes the same steps.
    """
    count = zeros(x.shape, dtypes.int64)
    for bit in reversed(range(len(table).bit_length())):
        proposed = count + 2**bit
        entry = gather_op(table, minimum(proposed, len(table)) - 1)
        goes_before = _sorts_before(entry, x) if side == "left" else ~_sorts_before(x, entry)
        count = where(goes_before & (proposed <= len(table)), proposed, count)
    return count


define("sort", lambda x, axis: gather_along(x, axis, argsort_op(x, axis=axis)))
define("top_k", _top_k)
define("searchsorted", _searchsorted)
