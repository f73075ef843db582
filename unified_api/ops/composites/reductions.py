"""Definitions of reductions, running totals, sorting and checks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from unified_api.core import DType, Ints, Tensor, Tensors, dtypes
from unified_api.core.context import define
from unified_api.core.scalars import out_of_range_error
from unified_api.ops.arranging import pad
from unified_api.ops.creation import arange, ones, zeros
from unified_api.ops.elementwise import add, isnan, minimum, multiply, where
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.indexing.reads import gather_along
from unified_api.ops.indexing.subscripts import out_of_range
from unified_api.ops.manipulation import concat, moveaxis, reshape
from unified_api.ops.markers import fail_if, require_op
from unified_api.ops.reductions import all, any_op, argmax_op, max, max_op, min, min_op, sum_op
from unified_api.ops.sorting import argsort, argsort_op, sort_op
from unified_api.ops.tensor.conversion import cast

_GROUP = 4  # smaller ones add more sorts to `top_k`, and larger ones make each longer


def _mirrored(x: Tensor) -> Tensor:
    """`x` in the opposite order. Negating would not do that for every integer."""
    return -x if x.spec.inexact else ~x


def _argmax(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    shape = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
    chosen = (x == max_op(x, axes=axes, keepdims=True)) | isnan(x)
    places = where(chosen, reshape(arange(math.prod(shape)), shape), math.prod(shape))
    return min_op(places, axes=axes, keepdims=keepdims)


def _prod(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    kept = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
    count = math.prod([x.shape[axis] for axis in axes])
    factors = reshape(moveaxis(x, axes, range(len(axes))), (count, *kept))
    while len(factors) > 1:  # neighbours, whose products are the likeliest to stay in range
        pairs = factors[:-1:2] * factors[1::2]
        factors = concat([pairs, factors[-1:]]) if len(factors) % 2 else pairs
    return factors[0] if count else ones(kept, x.dtype)


def _running(combine: Callable[..., Tensor], x: Tensor, axis: int) -> Tensor:
    """The totals at odd places are those of the pairs, and each even one is a step further."""
    x = moveaxis(x, axis, 0)
    if len(x) > 1:
        odd = _running(combine, combine(x[:-1:2], x[1::2]), 0)
        x = x.at[1::2].set(odd).at[2::2].set(combine(odd[: (len(x) - 1) // 2], x[2::2]))
    return moveaxis(x, 0, axis)


def _top_k(x: Tensor, k: int, axis: int) -> Tensor:
    if k == 1:
        return argmax_op(x, axes=(axis,), keepdims=True)
    rows = moveaxis(cast(x, dtypes.uint8) if x.dtype is dtypes.bool else x, axis, -1)
    return moveaxis(_largest(rows, k), -1, axis)


def _largest(x: Tensor, k: int) -> Tensor:
    """The `k` largest of a row are in the `k` groups with the highest peaks, so few are sorted."""
    *batch, size = x.shape
    if not 0 < 2 * _GROUP * k <= size:
        return argsort(x, descending=True)[..., :k]
    lowest = -math.inf if x.spec.inexact else int(np.iinfo(x.dtype).min)  # last, it loses each tie
    groups, last = -(-size // _GROUP), len(batch)
    x = pad(x, [(0, 0)] * last + [(0, groups * _GROUP - size)], constant_values=lowest)
    best = sort_op(_largest(max(reshape(x, (*batch, groups, _GROUP)), -1), k), axis=last)
    places = reshape(best[..., None] * _GROUP + arange(_GROUP), (*batch, k * _GROUP))
    return gather_along(places, last, _largest(gather_along(x, last, places), k))


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | (isnan(b) & ~isnan(a))


def _searchsorted(table: Tensor, x: Tensor, side: str) -> Tensor:
    """How many entries come first, found one bit at a time."""
    count = zeros(x.shape, dtypes.int64)
    for bit in reversed(range(len(table).bit_length())):
        more = count + 2**bit
        entry = gather_op(table, minimum(more, len(table)) - 1)
        first = _precedes(entry, x) if side == "left" else ~_precedes(x, entry)
        count = where(first & (more <= len(table)), more, count)
    return count


def _check_index(index: Tensor, size: int, lowest: int, name: str) -> Tensors:
    if not index.size:
        return ()
    low, high = min(index), max(index)
    failed = (low < lowest) | (high >= size)
    detail = where(high >= size, high, low)
    return fail_if(failed, detail, out_of_range, size=size, lowest=lowest, name=name)


def _check_fits(x: Tensor, dtype: DType) -> Tensors:
    changed = cast(cast(x, dtype), x.dtype) != x
    return fail_if(
        changed | ((x < 0) & (dtype in dtypes.UNSIGNED)), x, out_of_range_error, dtype=dtype
    )


def _require(ok: Tensor, **attrs: Any) -> Tensors:
    return fail_if(~all(ok), 0, require_op.error, **attrs)


define("min", lambda x, **attrs: _mirrored(max_op(_mirrored(x), **attrs)))
define("any", lambda x, **attrs: sum_op(cast(x, dtypes.int64), **attrs) > 0)
define("all", lambda x, **attrs: ~any_op(~x, **attrs))
define("argmax", _argmax)
define("argmin", lambda x, **attrs: argmax_op(_mirrored(x), **attrs))
define("prod", _prod)
define("cumulative_sum", partial(_running, add))
define("cumulative_prod", partial(_running, multiply))
define("sort", lambda x, axis: gather_along(x, axis, argsort_op(x, axis=axis)))
define("top_k", _top_k)
define("searchsorted", _searchsorted)
define("check_index", _check_index)
define("check_fits", _check_fits)
define("require", _require)
