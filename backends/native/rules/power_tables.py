"""Lowers the powers of a base to many whole exponents that are known at compile time.

That is how polynomials and discounts are written, as in `x[:, None] ** arange(n)`. Each exponent is
split into `coarse + fine`, where `coarse` is a multiple of about `sqrt(n)`. A table holds each
base's powers for those few exponents, so any other power is the product of two entries.

The entries come from repeated multiplication in twice the precision, and so are correctly rounded
in practice. Their product is then within 2 units in the last place.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unified_api.backends.native.ir.lazy_arrays import (
    Expr,
    LazyArray,
    cast,
    constant_view,
    literal,
    pointwise,
)
from unified_api.backends.native.ir.rounding import round_to_odd_cache_lines
from unified_api.backends.native.schedule.scheduler import Scheduler
from unified_api.core import Ints, dtypes

# Each entry has code of its own, so the table is bounded, and so is the largest exponent.
_MAX_EXPONENT = 1023
# Each exponent gets two offsets into the table, which are cached on disk with the code.
_MAX_EXPONENT_COUNT = 1 << 12
# With fewer powers than this in one call of the program, that code does not repay its compile time.
_MIN_POWERS = 1 << 13
# An entry costs a fraction of a general power, so a table pays with this many for each exponent.
_MAX_ENTRIES_PER_EXPONENT = 2
# A negative exponent is a general power, so at most this share of the exponents may be negative.
_MAX_NEGATIVE_SHARE = 0.25


class _Extended(NamedTuple):
    """The float64 number `high + low`. `low` is `None` if `high` is precise enough alone."""

    high: LazyArray
    low: LazyArray | None


def power_by_table(
    s: Scheduler,
    base: LazyArray,
    exponent: LazyArray,
    shape: Ints,
    general_power: Callable[[Scheduler, LazyArray, LazyArray, Ints], LazyArray],
) -> LazyArray | None:
    """Return `base ** exponent` in `shape`, or `None` if a table cannot give it or does not pay."""
    size = math.prod(shape)
    exponents = _whole_numbers(exponent) if size * s.block.repeats >= _MIN_POWERS else None
    if exponents is None or size == base.size:
        return None
    largest = max(int(exponents.max()), 0)
    fine_count = math.isqrt(largest) + 1
    coarse_count = largest // fine_count + 1
    negatives = np.unique(exponents[exponents < 0])
    uses = size // base.size
    if fine_count + coarse_count > _MAX_ENTRIES_PER_EXPONENT * uses:
        return None
    if len(negatives) > _MAX_NEGATIVE_SHARE * uses:
        return None

    # The table's rows are for the fine exponents, then the coarse ones, then the negative ones.
    first_negative_row = fine_count + coarse_count
    width = round_to_odd_cache_lines(base.size, base.dtype.itemsize)
    padded = s.block.allocate((first_negative_row + len(negatives), width), base.dtype)
    table = padded.narrowed(1, 0, base.size)
    bases = s.for_reuse(s.reshape(base, (base.size,)))
    zero = literal(0, dtypes.float64, bases.shape)
    first = _Extended(cast(bases, dtypes.float64), zero if base.dtype == dtypes.float64 else None)
    last = _store_powers(s, table.narrowed(0, 0, fine_count), first)
    _store_powers(s, table.narrowed(0, fine_count, coarse_count), _product(s, last, first))
    if len(negatives):
        rows = table.narrowed(0, first_negative_row, len(negatives))
        column = constant_view(negatives.astype(base.dtype)[:, None], is_from_user=True)
        s.block.store(rows, general_power(s, bases, column, rows.shape), disjoint=True)

    is_negative = exponents < 0
    coarse, fine = np.divmod(exponents, fine_count)
    negative_rows = first_negative_row + np.searchsorted(negatives, exponents)
    first_rows = np.where(is_negative, negative_rows, fine_count + coarse)
    second_rows = np.where(is_negative, 0, fine)  # row 0 holds ones
    factors = [_look_up(table, rows, base.shape, shape) for rows in (first_rows, second_rows)]
    return pointwise("multiply", *factors)


def _whole_numbers(x: LazyArray) -> np.ndarray | None:
    """Return a constant as integers, or `None` unless it suits a table in size and in values."""
    if not x.is_view or x.buffer.constant is None:
        return None
    unbroadcast = [n if stride else 1 for n, stride in zip(x.shape, x.strides)]
    if math.prod(unbroadcast) > _MAX_EXPONENT_COUNT:
        return None
    values: np.ndarray = np.ndarray(
        unbroadcast, x.dtype, x.buffer.constant, x.expr.offset, x.strides
    )
    is_suitable = (abs(values) <= _MAX_EXPONENT) & (np.trunc(values) == values)
    return values.astype(np.int64) if is_suitable.all() else None


def _store_powers(s: Scheduler, rows: LazyArray, base: _Extended) -> _Extended:
    """Store `base ** i` in row `i`, and return the power in the last row."""
    power = _Extended(literal(1, dtypes.float64, base.high.shape), None)
    for i in range(rows.shape[0]):
        if i:
            power = base if i == 1 else _product(s, power, base)
        s.block.store(rows.sliced((i,)), cast(_rounded(power), rows.dtype), disjoint=True)
    return power


def _product(s: Scheduler, a: _Extended, b: _Extended) -> _Extended:
    """Return `a * b`, with its parts stored so that a chain of products stays short."""
    high = s.realize(pointwise("multiply", a.high, b.high))
    if a.low is None or b.low is None:
        return _Extended(high, b.low)
    cross_terms = pointwise("multiply", a.high, b.low), pointwise("multiply", a.low, b.high)
    error = pointwise("product_error", a.high, b.high)
    return _Extended(high, s.realize(pointwise("add", error, pointwise("add", *cross_terms))))


def _rounded(x: _Extended) -> LazyArray:
    """Return `high + low`, or `high` where that is 0, infinite or NaN, and `low` is meaningless."""
    if x.low is None:
        return x.high
    sizes = pointwise("abs", x.low), pointwise("abs", x.high)
    is_ordinary = pointwise("less", *sizes, dtype=dtypes.bool)
    return pointwise("where", is_ordinary, pointwise("add", x.high, x.low), x.high)


def _look_up(table: LazyArray, rows: np.ndarray, base_shape: Ints, shape: Ints) -> LazyArray:
    """Return each base's entry in the row that `rows` gives for each exponent."""
    first_row = table.sliced((0,)).reshaped(base_shape)
    assert first_row
    offsets = constant_view(rows * table.strides[0], is_from_user=True).broadcast(shape)
    strides = first_row.broadcast(shape).strides
    load = Expr("load", table.dtype, [offsets.expr], buffer=table.buffer, strides=strides)
    return LazyArray(shape, load)
