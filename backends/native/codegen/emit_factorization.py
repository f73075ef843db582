"""Emits the routines that solve and factor small float64 matrices in place.

For such matrices a call to LAPACK would be most of the time. Each task takes a share of a stack of
matrices. The sizes are operands, so one compiled routine serves every shape.

`eliminate` follows the method of `backends/shared/linalg.py` step by step. It scales the rows and
columns of a badly scaled matrix. It may also solve for an extra right side, the *probe*, whose
solution is huge if the matrix is nearly singular. The reasons for both are in `equilibration.py`
and `singularity.py` there.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from unified_api.backends.native.codegen.builder import (
    DOUBLE,
    WORD,
    FunctionBuilder,
    IRValue,
    ValueOrNumber,
)
from unified_api.backends.native.ir.routines import MAX_RIGHT_SIDES
from unified_api.backends.shared import equilibration, singularity

# Larger matrices are left to NumPy, which also checks them for growth during elimination.
_MAX_ROWS = singularity.MAX_ROWS_WITHOUT_GROWTH
_DOUBLE_BYTES = 8
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023


@dataclass
class _Doubles:
    """A row-major matrix of doubles in memory. Indexing it emits a load or a store.

    With a `width` of 1 it is a vector, and takes a single index.
    """

    start: IRValue
    width: ValueOrNumber = 1

    def __getitem__(self, index: ValueOrNumber | tuple[ValueOrNumber, ValueOrNumber]) -> IRValue:
        return self._address(index).load(DOUBLE)

    def __setitem__(
        self, index: ValueOrNumber | tuple[ValueOrNumber, ValueOrNumber], value: ValueOrNumber
    ) -> None:
        stored = value if isinstance(value, IRValue) else self.start.f.constant(DOUBLE, value)
        self._address(index).store(stored)

    def _address(self, index: ValueOrNumber | tuple[ValueOrNumber, ValueOrNumber]) -> IRValue:
        row, column = index if isinstance(index, tuple) else (index, 0)
        return self.start.offset((row * self.width + column) * _DOUBLE_BYTES)


@dataclass
class _System:
    """One matrix `[a, b]` of the stack: a square matrix with any right sides beside it."""

    work: _Doubles
    rows: IRValue
    columns: IRValue  # of `a` and `b` together
    probe_columns: IRValue  # 1 if the last column holds the probe's weights, and otherwise 0
    summary: _Doubles  # two numbers to report, which `eliminate` and `cholesky` each describe


@contextlib.contextmanager
def _for_range(f: FunctionBuilder, start: ValueOrNumber, stop: IRValue) -> Iterator[IRValue]:
    """Emit a loop over a range that may be empty, and give its index."""
    with f.when(stop > start), f.loop(start, stop) as loop:
        yield loop.index


@contextlib.contextmanager
def _for_each_system(f: FunctionBuilder) -> Iterator[_System]:
    """Emit a loop over this task's share of the stack.

    The routine's operands are pointers to the stack and to the summaries, and then the numbers of
    matrices, tasks, rows, columns and probe columns.
    """
    stack, summaries = f.operands(2)
    _, _, count, tasks, rows, columns, probe_columns = f.operands(7, WORD)
    task = f.task
    with _for_range(f, task * count // tasks, (task + 1) * count // tasks) as index:
        work = _Doubles(stack.offset(index * rows * columns * _DOUBLE_BYTES), columns)
        yield _System(
            work,
            rows,
            columns,
            probe_columns,
            summary=_Doubles(summaries.offset(index * (2 * _DOUBLE_BYTES))),
        )


def _new_vector(f: FunctionBuilder) -> _Doubles:
    """Return uninitialized local memory for one number per row."""
    return _Doubles(f.alloca(_MAX_ROWS * _DOUBLE_BYTES))


def _total(f: FunctionBuilder, count: IRValue, term: Callable[[IRValue], IRValue]) -> IRValue:
    """Emit the sum of `term(i)` for `i` below `count`, which is at least 1."""
    with f.loop(0, count, carried=[f.constant(DOUBLE, 0)]) as loop:
        loop.carried = [loop.carried[0] + term(loop.index)]
    return loop.carried[0]


def _total_of_square(
    f: FunctionBuilder, count: IRValue, term: Callable[[IRValue, IRValue], IRValue]
) -> IRValue:
    """Emit the sum of `term(i, j)` for `i` and `j` below `count`, which is at least 1."""
    return _total(f, count, lambda i: _total(f, count, lambda j: term(i, j)))


def _maximum(f: FunctionBuilder, count: IRValue, term: Callable[[IRValue], IRValue]) -> IRValue:
    """Emit the largest of 0 and `term(i)` for `i` below `count`, which is at least 1."""
    with f.loop(0, count, carried=[f.constant(DOUBLE, 0)]) as loop:
        loop.carried = [loop.carried[0].at_least(term(loop.index))]
    return loop.carried[0]


def _copy_system(f: FunctionBuilder, system: _System, copy: _Doubles) -> IRValue:
    """Copy the system, and return the largest magnitude in its square part."""
    with _for_range(f, 0, system.rows) as i, _for_range(f, 0, system.columns) as j:
        copy[i, j] = system.work[i, j]
    return _maximum(f, system.rows, lambda i: _maximum(f, system.rows, lambda j: abs(copy[i, j])))


def _needs_scaling(f: FunctionBuilder, rows: IRValue, a: _Doubles, largest: IRValue) -> IRValue:
    """Emit `equilibration.needs_scaling`: whether pivoting could go wrong on `a` as it stands."""
    threshold = largest * (1 / equilibration.SMALL_RATIO)

    def is_small(i: IRValue, j: IRValue) -> IRValue:
        return abs(a[i, j]) < threshold

    def count_nonzero(test: Callable[[IRValue, IRValue], IRValue]) -> IRValue:
        return _total_of_square(
            f, rows, lambda i, j: (test(i, j) & (abs(a[i, j]) > 0)).cast(DOUBLE)
        )

    def has_small_and_lower_entries() -> list[IRValue]:
        lower = count_nonzero(lambda i, j: j < i)
        nonzero = lower + count_nonzero(lambda i, j: j >= i)
        return [(count_nonzero(is_small) * equilibration.RARE_RATIO > nonzero) & (lower > 0)]

    has_small_diagonal = _total(f, rows, lambda i: is_small(i, i).cast(DOUBLE)) > 0
    return f.replace_if(has_small_diagonal, [has_small_diagonal], has_small_and_lower_entries)[0]


def _find_scales(
    f: FunctionBuilder, rows: IRValue, a: _Doubles, row_scales: _Doubles, column_scales: _Doubles
) -> None:
    """Emit Sinkhorn's iteration, for scales under which each row and column of `abs(a)` sums to 1.

    The scales are left in `row_scales` and `column_scales`, not yet rounded to powers of 2.
    """
    with f.loop(0, rows) as loop:
        column_scales[loop.index] = 1

    def update_column(j: IRValue) -> IRValue:
        """Rescale a column. Return how far its sum was from 1, or NaN to end the iteration."""
        total = _total(f, rows, lambda i: row_scales[i] * abs(a[i, j]))
        deviation = abs(total * column_scales[j] - 1)
        column_scales[j] = 1 / total
        in_range = (total < equilibration.MAX_SCALE) & (total > 1 / equilibration.MAX_SCALE)
        return in_range.select(deviation, math.nan)

    steps = equilibration.max_steps(_MAX_ROWS)
    with f.loop(0, steps) as iteration:
        with f.loop(0, rows) as loop:
            i = loop.index
            row_scales[i] = 1 / _total(f, rows, lambda j: abs(a[i, j]) * column_scales[j])
        continues = _total(f, rows, update_column) > equilibration.SUM_TOLERANCE
        iteration.index = continues.select(iteration.index, steps)  # which ends the loop


def _round_scales(f: FunctionBuilder, rows: IRValue, scales: _Doubles) -> IRValue:
    """Round the scales down to powers of 2, in place, and return the sum of their exponents."""

    def round_one(i: IRValue) -> IRValue:
        power = (scales[i].bitcast("i") & equilibration.EXPONENT_BITS).bitcast("f")
        is_usable = (power > 0) & (power < math.inf)
        power = is_usable.select(power, 1)
        scales[i] = power
        return ((power.bitcast("i") >> _MANTISSA_BITS) - _EXPONENT_BIAS).cast(DOUBLE)

    return _total(f, rows, round_one)


def _equilibrate(
    f: FunctionBuilder, system: _System, a: _Doubles, column_scales: _Doubles
) -> list[IRValue]:
    """Scale the system, and return its new largest magnitude and the sum of the exponents."""
    work, rows = system.work, system.rows
    row_scales = _new_vector(f)
    _find_scales(f, rows, a, row_scales, column_scales)
    exponent = _round_scales(f, rows, row_scales) + _round_scales(f, rows, column_scales)
    with _for_range(f, 0, rows) as i, _for_range(f, 0, system.columns - system.probe_columns) as j:
        work[i, j] *= row_scales[i]
        with f.when(j < rows):
            work[i, j] *= column_scales[j]
    return [_copy_system(f, system, a), exponent]


def _factor(f: FunctionBuilder, system: _System, a: _Doubles) -> None:
    """Factor the matrix by partial pivoting, and apply `inv(L)` to the right sides.

    The rows of the copy `a` are swapped too. The first number of the summary becomes the sign of
    the swaps, or 0 if a pivot is 0.
    """
    work, rows, columns = system.work, system.rows, system.columns
    system.summary[0] = 1
    with _for_range(f, 0, rows) as k:
        with f.loop(k, rows, carried=[k, abs(work[k, k])]) as search:
            best, size = search.carried
            rival = abs(work[search.index, k])
            wins = rival > size
            search.carried = [wins.select(search.index, best), wins.select(rival, size)]
        best, _ = search.carried
        with f.when(best.differs(k)):
            system.summary[0] = -system.summary[0]
            with _for_range(f, 0, columns) as j:
                for matrix in (work, a):
                    matrix[k, j], matrix[best, j] = matrix[best, j], matrix[k, j]
        pivot = work[k, k]
        with f.when(pivot.equals(0)):
            system.summary[0] = 0
        with f.when(pivot.differs(0)), _for_range(f, k + 1, rows) as i:
            multiplier = work[i, k] / pivot
            work[i, k] = multiplier
            with _for_range(f, k + 1, columns) as j:
                work[i, j] -= multiplier * work[k, j]


def _substitute_back(f: FunctionBuilder, system: _System) -> None:
    """Apply `inv(U)` to the right sides, which makes them the solutions."""
    work, rows = system.work, system.rows
    with _for_range(f, 0, rows) as from_last, _for_range(f, rows, system.columns) as j:
        k = rows - 1 - from_last
        x = work[k, j] / work[k, k]
        work[k, j] = x
        with _for_range(f, 0, k) as i:
            work[i, j] -= work[i, k] * x


def _refine(f: FunctionBuilder, system: _System, copy: _Doubles) -> None:
    """Emit one step of iterative refinement for each solution but the probe's.

    `copy` is the system before elimination, with its rows in the order of the pivots.
    """
    work, rows = system.work, system.rows
    correction = _new_vector(f)
    with _for_range(f, rows, system.columns - system.probe_columns) as j:
        with _for_range(f, 0, rows) as k:  # find the residual, and solve with L
            correction[k] = copy[k, j] - _total(f, rows, lambda i: copy[k, i] * work[i, j])
            with _for_range(f, 0, k) as i:
                correction[k] -= work[k, i] * correction[i]
        with _for_range(f, 0, rows) as from_last:  # solve with U
            k = rows - 1 - from_last
            change = correction[k] / work[k, k]
            work[k, j] += (abs(change) < math.inf).select(change, 0)
            with _for_range(f, 0, k) as i:
                correction[i] -= work[i, k] * change


def _is_singular(
    f: FunctionBuilder, system: _System, a: _Doubles, largest: IRValue, peak: IRValue
) -> IRValue:
    """Emit `singularity.is_singular`. `peak` is the largest magnitude in the probe's solution."""
    work, rows = system.work, system.rows
    left = _new_vector(f)

    def right(i: IRValue) -> IRValue:
        return work[i, system.columns - 1] / peak

    with _for_range(f, 0, rows) as k:  # solve with the transpose of U
        left[k] = right(k) * largest
        with _for_range(f, 0, k) as i:
            left[k] -= work[i, k] * left[i]
        left[k] /= work[k, k]
    with _for_range(f, 0, rows) as from_last:  # solve with the transpose of L
        k = rows - 1 - from_last
        with _for_range(f, 0, k) as i:
            left[i] -= work[k, i] * left[k]

    def sum_of_terms(function: Callable[[IRValue], IRValue]) -> IRValue:
        return _total_of_square(f, rows, lambda i, j: function(left[i] * a[i, j] * right(j)))

    expected = _total(f, rows, lambda i: right(i) * right(i)) * largest
    rounding = sum_of_terms(abs) * singularity.SINGULAR_DISTANCE
    error = abs(sum_of_terms(lambda term: term) - expected)
    return expected < rounding + 2 * error


def eliminate(f: FunctionBuilder) -> None:
    """Emit the routine that turns each `[a, b]` into `[lu, solve(a, b)]`.

    `lu` holds the factors of `a` after scaling. The summary's first number is the sign of the row
    swaps, or 0 if the matrix is singular, and then the solutions are NaN. Its second number is the
    power of 2 by which scaling multiplied the determinant.
    """
    width = _MAX_ROWS + MAX_RIGHT_SIDES + 1
    system_bytes = _MAX_ROWS * width * _DOUBLE_BYTES
    a = _Doubles(f.alloca(system_bytes), width)  # the system before elimination
    column_scales = _new_vector(f)
    with _for_each_system(f) as system:
        work, rows = system.work, system.rows
        last = system.columns - 1
        largest = _copy_system(f, system, a)
        is_scaled = _needs_scaling(f, rows, a, largest)
        largest, exponent = f.replace_if(
            is_scaled,
            [largest, f.constant(DOUBLE, 0)],
            lambda: _equilibrate(f, system, a, column_scales),
        )
        system.summary[1] = exponent
        with f.when(system.probe_columns > 0), _for_range(f, 0, rows) as i:
            work[i, last] *= largest
        _factor(f, system, a)
        _substitute_back(f, system)
        with f.when(system.probe_columns > 0):
            with f.when(is_scaled):
                _refine(f, system, a)
            peak = _maximum(f, rows, lambda i: abs(work[i, last]))
            with f.when(peak > singularity.SUSPICIOUS_SIZE):
                singular = _is_singular(f, system, a, largest, peak)
                system.summary[0] = singular.select(0, system.summary[0])
        refused = system.summary[0].equals(0)
        with (
            f.when(is_scaled | refused),
            _for_range(f, 0, rows) as i,
            _for_range(f, rows, last + 1) as j,
        ):
            work[i, j] *= refused.select(math.nan, column_scales[i])


def cholesky(f: FunctionBuilder) -> None:
    """Emit the routine that turns each matrix into its lower Cholesky factor.

    The summary's first number is 0 if the matrix is positive definite, and otherwise NaN.
    """
    with _for_each_system(f) as system:
        work, rows = system.work, system.rows
        system.summary[0] = 0
        with _for_range(f, 0, rows) as k:
            pivot = work[k, k]
            with f.when(~((pivot > 0) & (pivot < math.inf))):
                system.summary[0] = math.nan
            work[k, k] = root = f.intrinsic("sqrt", pivot)
            with _for_range(f, k + 1, rows) as i:
                work[k, i] = 0
                work[i, k] = multiplier = work[i, k] / root
                with _for_range(f, k + 1, i + 1) as j:
                    work[i, j] -= multiplier * work[j, k]
