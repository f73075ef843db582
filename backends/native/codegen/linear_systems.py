"""Emits the steps of solving one linear system: scale and factor, test the matrix, and solve.

They follow the method of `backends/shared/linalg.py`. The rows and columns of a badly scaled matrix
are scaled. The test solves for an extra right side, the *probe*, whose solution is huge if the
matrix is nearly singular. The reasons for both are in `equilibration.py` and `singularity.py`
there. Unlike NumPy, these steps keep the factors, and use them for every solve with the matrix.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.blocked_factorizations import (
    factor_lu,
    substitute,
    subtract_product,
    swap_rows,
)
from unified_api.backends.native.codegen.builder import BOOL, DOUBLE, WORD, IRValue
from unified_api.backends.native.codegen.matrices import (
    Entry,
    StridedMatrix,
    accumulate,
    accumulate_entries,
    clear_padding,
    column_indices,
    copy_padded,
    fill_with_nan,
    for_each,
    for_range,
    join_parts,
    outlined,
    real_entry,
)
from unified_api.backends.native.ir.factorizations import BLOCK, Blocking, FactorRow
from unified_api.backends.shared import equilibration, singularity

_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_REFINED_ROWS = 96  # a residual is computed in blocks of rows, between which Ctrl-C is seen

# The places of the summary's numbers.
_LARGEST = (FactorRow.SUMMARY, 0)  # the largest magnitude in the scaled matrix
_IS_SCALED = (FactorRow.SUMMARY, 1)  # 1 or 0
_EXPONENT = (FactorRow.SUMMARY, 2)  # the power of 2 by which scaling multiplied the determinant


class LUFactors(NamedTuple):
    """The padded matrices that hold one factorization."""

    matrix: StridedMatrix  # the matrix itself, which `factor` scales in place
    lu: StridedMatrix
    details: StridedMatrix  # the rows that `FactorRow` lists

    @property
    def swaps(self) -> IRValue:
        return self.details.address(FactorRow.SWAPS, 0)

    @property
    def is_scaled(self) -> IRValue:
        return self.details[_IS_SCALED].real > 0


@outlined(is_interruptible=True)
def factor(blocking: Blocking, factors: LUFactors, invertible: IRValue) -> None:
    """Scale and factor `factors.matrix`. The flag at `invertible` says whether no pivot is 0."""
    a, lu, details = factors
    clear_padding(a)
    _copy_and_measure(factors)
    details[_IS_SCALED] = details[_EXPONENT] = 0
    with a.f.when(_needs_scaling(a, details[_LARGEST].real), is_rare=True):
        _find_scales(factors)
        rows, columns = FactorRow.ROW_SCALES, FactorRow.COLUMN_SCALES
        details[_EXPONENT] = _round_scales(details, rows) + _round_scales(details, columns)
        details[_IS_SCALED] = 1
        with for_each(a) as (i, j):
            a[i, j] = a[i, j] * details[rows, i] * details[columns, j]
        _copy_and_measure(factors)
    factor_lu(blocking, lu, factors.swaps)
    invertible.store(~has_zero_on_diagonal(lu))


def has_zero_on_diagonal(a: StridedMatrix) -> IRValue:
    with a.f.loop(0, a.rows, carried=[a.f.constant(BOOL, 0)]) as loop:
        loop.carried = [loop.carried[0] | a[loop.index, loop.index].pivot_size().equals(0)]
    return loop.carried[0]


@outlined(is_interruptible=False)
def _copy_and_measure(factors: LUFactors) -> None:
    """Copy the matrix to where it will be factored, and note its largest magnitude."""
    a, lu, details = factors

    def copy(i: IRValue, j: IRValue) -> IRValue:
        lu[i, j] = entries = a.vector(i, j)
        return abs(entries)

    details[_LARGEST] = accumulate_entries(a, copy, IRValue.at_least, lanes=BLOCK)


def _needs_scaling(a: StridedMatrix, largest: IRValue) -> IRValue:
    """Emit `equilibration.needs_scaling`: whether pivoting could go wrong on `a` as it stands."""
    f = a.f

    def is_small(magnitude: IRValue) -> IRValue:
        return magnitude * equilibration.SMALL_RATIO < largest

    def has_small_and_lower_entries() -> list[IRValue]:
        zeros = [f.constant(WORD.with_lanes(BLOCK), 0)] * 3
        with f.loop(0, a.rows, carried=zeros) as rows:
            with f.loop(0, a.columns, BLOCK, carried=rows.carried) as columns:
                magnitudes = abs(a.vector(rows.index, columns.index))
                is_nonzero = magnitudes > 0
                is_lower = column_indices(columns.index) < rows.index
                found = is_nonzero, is_nonzero & is_small(magnitudes), is_nonzero & is_lower
                columns.carried = [n + x.cast(WORD) for n, x in zip(columns.carried, found)]
            rows.carried = columns.carried
        nonzero, small, lower = (
            functools.reduce(operator.add, map(counts.lane, range(BLOCK)))
            for counts in rows.carried
        )
        return [(small * equilibration.RARE_RATIO > nonzero) & (lower > 0)]

    has_small_diagonal = accumulate(a.rows, lambda i: is_small(abs(a[i, i])).cast(DOUBLE)) > 0
    return f.replace_if(has_small_diagonal, [has_small_diagonal], has_small_and_lower_entries)[0]


def _find_scales(factors: LUFactors) -> None:
    """Emit Sinkhorn's iteration, for scales under which each row and column of `abs(a)` sums to 1.

    The scales are not yet rounded to powers of 2.
    """
    a, _, details = factors
    f = a.f
    rows, columns = FactorRow.ROW_SCALES, FactorRow.COLUMN_SCALES
    sums = FactorRow.SWAPS  # which is free until the matrix is factored

    def fill(row: FactorRow, number: float) -> None:
        with f.loop(0, a.columns, BLOCK) as loop:
            details[row, loop.index] = f.constant(DOUBLE.with_lanes(BLOCK), number)

    def update_column(j: IRValue) -> IRValue:
        """Rescale a column. Return how far its sum was from 1, or NaN to end the iteration."""
        total = details[sums, j].real
        deviation = abs(total * details[columns, j].real - 1)
        details[columns, j] = 1 / total
        in_range = (total < equilibration.MAX_SCALE) & (total > 1 / equilibration.MAX_SCALE)
        return in_range.select(deviation, math.nan)

    fill(columns, 1)
    affordable = f.constant(WORD, equilibration.STEP_BUDGET) // (a.rows * a.rows)
    steps = affordable.at_least(equilibration.MIN_STEPS).at_most(equilibration.MAX_STEPS)
    with f.loop(0, steps) as iteration:
        interrupts.spend(f, a.rows * a.rows)
        fill(sums, 0)
        with for_range(0, a.rows) as i:
            scaled = lambda j: abs(a.vector(i, j)) * details.vector(columns, j).real
            details[rows, i] = scale = 1 / accumulate(a.columns, scaled, lanes=BLOCK)
            with for_range(0, a.columns, BLOCK) as j:
                details[sums, j] = details.vector(sums, j).real + abs(a.vector(i, j)) * scale
        continues = accumulate(a.columns, update_column) > equilibration.SUM_TOLERANCE
        iteration.index = continues.select(iteration.index, steps)  # which ends the loop


def _round_scales(details: StridedMatrix, row: FactorRow) -> IRValue:
    """Round a row of scales down to powers of 2, and return the sum of their exponents."""

    def round_one(i: IRValue) -> IRValue:
        power = (details[row, i].real.bitcast("i") & equilibration.EXPONENT_BITS).bitcast("f")
        is_usable = (power > 0) & (power < math.inf)
        details[row, i] = power = is_usable.select(power, 1)
        return ((power.bitcast("i") >> _MANTISSA_BITS) - _EXPONENT_BIAS).cast(DOUBLE)

    return accumulate(details.columns, round_one)


@outlined(is_interruptible=True)
def _apply_inverse(
    blocking: Blocking, factors: LUFactors, x: StridedMatrix, transposed: bool
) -> None:
    """Multiply `x` in place by the inverse of the scaled matrix, or of its transpose."""
    lu = factors.lu.transposed() if transposed else factors.lu

    def swap() -> None:
        with for_range(0, x.rows) as i:
            row = x.rows - 1 - i if transposed else i
            swap_rows(x, row, factors.swaps.word(row).load(WORD))

    if not transposed:
        swap()
    substitute(blocking, lu, x, is_unit=not transposed)
    substitute(blocking, lu.reversed(), x.upside_down(), is_unit=transposed)
    if transposed:
        swap()


@outlined(is_interruptible=True)
def solve(
    blocking: Blocking,
    factors: LUFactors,
    x: StridedMatrix,
    invertible: IRValue,
    residual: StridedMatrix | None,
    transposed: bool,
) -> None:
    """Turn the right sides `x` into solutions, or into NaN if the flag at `invertible` is false.

    Given room for the `residual`, refine the solutions of a scaled matrix by one step.
    """
    f = x.f
    is_scaled = factors.is_scaled
    scales = [FactorRow.ROW_SCALES, FactorRow.COLUMN_SCALES]
    before, after = scales[::-1] if transposed else scales

    def scale(row: FactorRow) -> None:
        with for_each(x, BLOCK) as (i, j):
            x[i, j] = x.vector(i, j) * factors.details[row, i]

    clear_padding(x)
    with f.when(is_scaled, is_rare=True):
        scale(before)
        if residual:
            residual = replace(residual, columns=x.columns)
            copy_padded(residual, x)
    _apply_inverse(blocking, factors, x, transposed)
    with f.when(is_scaled, is_rare=True):
        if residual:
            _refine(blocking, factors, x, residual)
        scale(after)
    with f.when(~invertible.load(BOOL), is_rare=True):
        fill_with_nan(x)


def _refine(blocking: Blocking, factors: LUFactors, x: StridedMatrix, b: StridedMatrix) -> None:
    """Emit one step of iterative refinement of the solutions `x`. It overwrites `b`."""
    with for_range(0, x.rows, _REFINED_ROWS) as first:
        rows = slice(first, (first + _REFINED_ROWS).at_most(x.rows))
        matrix = factors.matrix.block(rows)
        subtract_product(blocking, b.block(rows), matrix, x, blocking.block_sizes)
    _apply_inverse(blocking, factors, b, False)
    with for_each(x, BLOCK) as (i, j):
        correction = b.vector(i, j)
        x[i, j] = x.vector(i, j) + correction.replaced_if(~correction.is_finite(), 0)


@outlined(is_interruptible=True)
def check(
    blocking: Blocking,
    factors: LUFactors,
    weights: StridedMatrix,
    scratch: StridedMatrix,
    invertible: IRValue,
) -> None:
    """Clear the flag at `invertible` if the matrix fails a test in `singularity.py`.

    `weights` is the real column `probe_weights`. `scratch` has two vectors for each row.
    """
    a = factors.matrix
    f = a.f
    largest = factors.details[_LARGEST].real
    solution = scratch.block(slice(None), slice(1))
    other = scratch.block(slice(None), slice(BLOCK, BLOCK + 1))
    with for_range(0, a.rows) as i:
        solution[i, 0] = other[i, 0] = (weights[i, 0].real * largest).splat(BLOCK)
    _apply_inverse(blocking, factors, solution, False)
    if blocking.block_sizes:  # a single block has too few rows
        with f.when(a.rows > singularity.MAX_ROWS_WITHOUT_GROWTH):
            lost_digits = _has_lost_digits(blocking, a, other, solution)
            invertible.store(invertible.load(BOOL) & ~lost_digits)
    peak = accumulate(a.rows, lambda i: abs(solution[i, 0]), IRValue.at_least)
    with f.when(peak > singularity.SUSPICIOUS_SIZE, is_rare=True):
        right, left = solution, other
        with for_range(0, a.rows) as i:
            right[i, 0] = entries = solution.vector(i, 0).over(peak)
            left[i, 0] = entries.conj().times(largest)
        _apply_inverse(blocking, factors, left, True)
        invertible.store(invertible.load(BOOL) & ~_is_singular(a, largest, left, right))


def _has_lost_digits(
    blocking: Blocking, a: StridedMatrix, probe: StridedMatrix, solution: StridedMatrix
) -> IRValue:
    """Emit `singularity.has_lost_digits`. It overwrites the probe."""

    def norm() -> IRValue:
        return accumulate(a.rows, lambda i: abs(probe[i, 0]))

    probe_norm = norm()
    subtract_product(blocking, probe, a, solution)
    residual = norm()

    def is_large() -> list[IRValue]:
        terms = accumulate_entries(a, lambda i, j: abs(a[i, j]) * abs(solution[j, 0]))
        return [residual > terms * singularity.MAX_RESIDUAL]

    # The terms of `a @ solution` add up to nearly the probe, so they are rarely needed.
    may_be_large = residual > probe_norm * (singularity.MAX_RESIDUAL / 2)
    return a.f.replace_if(may_be_large, [may_be_large], is_large)[0]


def _is_singular(
    a: StridedMatrix, largest: IRValue, left: StridedMatrix, right: StridedMatrix
) -> IRValue:
    """Emit `singularity.is_singular`."""
    f = a.f
    zeros = [f.constant(DOUBLE, 0)] * (3 if a.is_complex else 2)
    # The carried values are the sum of the terms' magnitudes, and the parts of the terms' sum.
    with f.loop(0, a.rows, carried=zeros) as rows:
        with f.loop(0, a.columns, carried=zeros) as columns:
            i, j = rows.index, columns.index
            term = left[i, 0] * a[i, j] * right[j, 0]
            columns.carried = list(map(operator.add, columns.carried, (abs(term), *term.parts)))
        rows.carried = list(map(operator.add, rows.carried, columns.carried))
    magnitudes, *total = rows.carried
    expected = accumulate(a.rows, lambda i: (right[i, 0] * right[i, 0].conj()).real) * largest
    error = abs(Entry(tuple(total)) - real_entry(expected, a.is_complex))
    return expected < magnitudes * singularity.SINGULAR_DISTANCE + 2 * error


def phase_times(sign: Entry, pivot: Entry, is_swapped: IRValue) -> Entry:
    """Return the sign of a determinant after one more pivot, and perhaps a swap of two rows."""
    if pivot.is_complex:
        phase = pivot.over(abs(pivot))
    else:
        x = pivot.real
        phase = real_entry(x.equals(x).select(x.f.intrinsic("copysign", 1, x), math.nan))
    product = sign * phase
    return product.replaced_if(is_swapped, product.times(-1))


@outlined(is_interruptible=False)
def determinant(factors: LUFactors, invertible: IRValue, results: Sequence[StridedMatrix]) -> None:
    """Store the three `results`, whose product is the determinant.

    They are the sign, a row of the pivots' magnitudes, and the power of 2 to divide by. For a
    singular matrix, the sign and the magnitudes are 0.
    """
    _, lu, details = factors
    sign, magnitudes, exponent = results
    f = lu.f
    is_singular = ~invertible.load(BOOL)
    one = real_entry(f.constant(DOUBLE, 1), lu.is_complex)
    with f.loop(0, lu.rows, carried=join_parts([one])) as loop:
        i = loop.index
        magnitudes[0, i] = is_singular.select(0, abs(lu[i, i]))
        is_swapped = factors.swaps.word(i).load(WORD).differs(i)
        loop.carried = join_parts([phase_times(Entry(tuple(loop.carried)), lu[i, i], is_swapped)])
    sign[0, 0] = Entry(tuple(loop.carried)).replaced_if(is_singular, 0)
    exponent[0, 0] = details[_EXPONENT]
