"""Emits the routines that factor tiny matrices, or solve with them, with no loop over their rows.

A matrix stays in registers, and rows are swapped by selects. So there are no branches, and each
lane of a vector can hold another matrix of the stack. The few matrices that need scaling, or that
may be singular to within rounding, are *doubtful*. They are redone by `linear_systems.py`.

The routine's arrays may have any strides. They depend on its stage:

- To solve: the matrices, the right sides, the solutions, and whether each matrix is invertible.
- To substitute: the lower triangles, the right sides and the solutions.
- For determinants: the matrices, and the three results of `linear_systems.determinant`.
- For Cholesky's method: the matrices and their lower factors.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from unified_api.backends.native.codegen import interrupts, linear_systems
from unified_api.backends.native.codegen.blocked_factorizations import (
    cholesky_in_registers,
    is_valid_root,
)
from unified_api.backends.native.codegen.builder import BOOL, DOUBLE, FunctionBuilder, IRValue
from unified_api.backends.native.codegen.linear_systems import LUFactors, phase_times
from unified_api.backends.native.codegen.matrices import (
    Entry,
    StridedMatrix,
    Word,
    for_each,
    local_matrix,
    outlined,
    real_entry,
    stacks,
    task_items,
)
from unified_api.backends.native.ir.factorizations import (
    BLOCK,
    MAX_UNROLLED_RIGHT_SIDES,
    MAX_UNROLLED_ROWS,
    Blocking,
    FactorRow,
    FactorStage,
    UnrolledFactorization,
)
from unified_api.backends.shared import equilibration, singularity
from unified_api.core import Ints

_ARRAY_COUNTS = {
    FactorStage.SOLVE: 4,
    FactorStage.SOLVE_STRICTLY: 4,
    FactorStage.SUBSTITUTE: 3,
    FactorStage.DETERMINANT: 4,
    FactorStage.CHOLESKY: 2,
}
_CYCLES = 200  # the estimated cost of one vector of matrices

_Lanes: TypeAlias = Sequence[StridedMatrix]  # for one array, the matrix of each lane


class _Elimination(NamedTuple):
    """The factors of a matrix in registers."""

    lu: list[list[Entry]]
    swaps: list[tuple[int, int, IRValue]]  # two rows, and whether they were swapped

    @property
    def pivots(self) -> list[Entry]:
        return [row[k] for k, row in enumerate(self.lu)]

    def is_singular(self) -> IRValue:
        return _any(pivot.pivot_size().equals(0) for pivot in self.pivots)

    def solve(self, column: Sequence[Entry]) -> list[Entry]:
        x = list(column)
        for k, i, swaps in self.swaps:
            x[k], x[i] = x[k].replaced_if(swaps, x[i]), x[i].replaced_if(swaps, x[k])
        for i, row in enumerate(self.lu):
            for k in range(i):
                x[i] = x[i].minus_product(row[k], x[k])
        for k, pivot in reversed(list(enumerate(self.pivots))):
            x[k] = pivot.divider()(x[k])
            for i in range(k):
                x[i] = x[i].minus_product(self.lu[i][k], x[k])
        return x


def _any(conditions: Iterable[IRValue]) -> IRValue:
    return functools.reduce(operator.or_, conditions)


def _eliminate(matrix: list[list[Entry]]) -> _Elimination:
    """Factor a matrix by partial pivoting. Each row in turn takes the pivot's place if it wins."""
    lu = [list(row) for row in matrix]
    size = len(lu)
    swaps = []
    for k in range(size - 1):
        for i in range(k + 1, size):
            wins = lu[i][k].pivot_size() > lu[k][k].pivot_size()
            swaps.append((k, i, wins))
            pairs = list(zip(lu[k], lu[i]))
            lu[k] = [upper.replaced_if(wins, lower) for upper, lower in pairs]
            lu[i] = [lower.replaced_if(wins, upper) for upper, lower in pairs]
        divide = lu[k][k].divider()
        for row in lu[k + 1 :]:
            row[k] = divide(row[k])
            for j in range(k + 1, size):
                row[j] = row[j].minus_product(row[k], lu[k][j])
    return _Elimination(lu, swaps)


def _needs_scaling(magnitudes: list[list[IRValue]], largest: IRValue) -> IRValue:
    """Emit `equilibration.needs_scaling`. Among so few entries, one small entry is not rare."""
    is_small = [[x * equilibration.SMALL_RATIO < largest for x in row] for row in magnitudes]
    indices = [(i, j) for i in range(len(magnitudes)) for j in range(len(magnitudes))]
    has_small_diagonal = _any(is_small[i][j] for i, j in indices if i == j)
    has_small_entry = _any(is_small[i][j] & (magnitudes[i][j] > 0) for i, j in indices)
    lower = [magnitudes[i][j] > 0 for i, j in indices if j < i]
    return has_small_diagonal & has_small_entry & _any([largest.f.constant(BOOL, 0), *lower])


def _gather(lanes: _Lanes, row: Word, column: Word) -> Entry:
    """Load a vector that has one entry of each of some matrices."""
    first, *others = (matrix[row, column] for matrix in lanes)
    return first.map(lambda *parts: first.real.f.vector(parts), *others)


def _scatter(lanes: _Lanes, row: Word, column: Word, entries: Entry) -> None:
    """Undo `_gather`."""
    for lane, matrix in enumerate(lanes):
        matrix[row, column] = entries.map(functools.partial(IRValue.lane, index=lane))


def emit_unrolled_factorization(f: FunctionBuilder, routine: UnrolledFactorization) -> None:
    """Emit one task, which goes through its share of the stack with a matrix in each lane."""
    stage, is_complex, size, lanes = routine
    matrices_at = stacks(f, _ARRAY_COUNTS[stage], is_complex)
    start, stop = task_items(f)
    with f.loop(start, stop, lanes) as loop:
        if lanes > 1:
            interrupts.spend(f, _CYCLES)
        # A lane past the last matrix repeats it, and stores the same numbers again.
        indices = [loop.index, *[(loop.index + i).at_most(stop - 1) for i in range(1, lanes)]]
        arrays = zip(*map(matrices_at, indices))
        if stage is FactorStage.CHOLESKY:
            _cholesky(size, *arrays)
        elif stage is FactorStage.SUBSTITUTE:
            _substitute(size, *arrays)
        else:
            is_doubtful = _eliminate_and_use(stage, size, *arrays)
            with f.when(is_doubtful.any(), is_rare=True):
                flags = f.alloca(lanes)
                flags.store(is_doubtful)
                with f.loop(0, lanes) as lane, f.when(flags.offset(lane.index).load(BOOL)):
                    matrices = matrices_at((loop.index + lane.index).at_most(stop - 1))
                    _redo(stage, (BLOCK,) if size > BLOCK else (), *matrices)


def _cholesky(size: int, a: _Lanes, lower: _Lanes) -> None:
    """Store the lower factor, which is the transpose of the upper factor of the transpose."""
    upper = {(i, j): _gather(a, j, i) for i in range(size) for j in range(i, size)}
    cholesky_in_registers(upper, size, fuses=False)
    failed = _any(~is_valid_root(upper[k, k]) for k in range(size))
    zero = upper[0, 0].map(lambda part: part.f.constant(part.type, 0))
    for i, j in itertools.product(range(size), repeat=2):
        _scatter(lower, i, j, upper.get((j, i), zero).replaced_if(failed, math.nan))


def _substitute(size: int, a: _Lanes, b: _Lanes, x: _Lanes) -> None:
    """Store to `x` the solutions for the lower triangles of `a` and the right sides `b`."""
    lower = [[_gather(a, i, j) for j in range(i + 1)] for i in range(size)]

    def solve(column: list[Entry]) -> list[Entry]:
        solution: list[Entry] = []
        for unknown, (*multipliers, pivot) in zip(column, lower):
            for multiplier, known in zip(multipliers, solution):
                unknown = unknown.minus_product(multiplier, known)
            solution.append(pivot.divider()(unknown))
        return solution

    _store_solutions(size, solve, _any(row[-1].pivot_size().equals(0) for row in lower), b, x)


def _eliminate_and_use(stage: FactorStage, size: int, a: _Lanes, *arrays: _Lanes) -> IRValue:
    """Store solutions or determinants, and return which matrices are doubtful."""
    matrix = [[_gather(a, i, j) for j in range(size)] for i in range(size)]
    magnitudes = [list(map(abs, row)) for row in matrix]
    largest = functools.reduce(IRValue.at_least, itertools.chain(*magnitudes))
    is_doubtful = _needs_scaling(magnitudes, largest)
    factors = _eliminate(matrix)
    if stage is FactorStage.DETERMINANT:
        _store_determinants(factors, *arrays)
        return is_doubtful
    b, x, invertible = arrays
    is_singular = factors.is_singular()
    _store_solutions(size, factors.solve, is_singular, b, x)
    for lane, flag in enumerate(invertible):
        flag.start.store(~is_singular.lane(lane))
    if stage is FactorStage.SOLVE_STRICTLY:
        weights = singularity.probe_weights(size)[:, 0].tolist()
        probed = factors.solve([real_entry(largest * w, a[0].is_complex) for w in weights])
        is_doubtful |= _any(y.pivot_size() > singularity.SUSPICIOUS_SIZE for y in probed)
    return is_doubtful


def _store_solutions(
    size: int,
    solve: Callable[[list[Entry]], list[Entry]],
    is_singular: IRValue,
    b: _Lanes,
    x: _Lanes,
) -> None:
    """Store to `x` what `solve` gives for each column of `b`, or NaN for a singular matrix."""
    with is_singular.f.loop(0, b[0].columns) as column:
        solution = solve([_gather(b, i, column.index) for i in range(size)])
        for i, entries in enumerate(solution):
            _scatter(x, i, column.index, entries.replaced_if(is_singular, math.nan))


def _store_determinants(
    factors: _Elimination, signs: _Lanes, magnitudes: _Lanes, exponents: _Lanes
) -> None:
    """Store the results that `linear_systems.determinant` describes."""
    f = signs[0].f
    is_singular = factors.is_singular()
    sign = real_entry(f.constant(DOUBLE, 1), signs[0].is_complex)
    for k, pivot in enumerate(factors.pivots):
        swaps = [swapped for row, _, swapped in factors.swaps if row == k]
        sign = phase_times(sign, pivot, functools.reduce(operator.xor, swaps, f.constant(BOOL, 0)))
        magnitude = real_entry(abs(pivot)).replaced_if(is_singular, 0)
        _scatter([x.as_real() for x in magnitudes], 0, k, magnitude)
    _scatter(signs, 0, 0, sign.replaced_if(is_singular, 0))
    for exponent in exponents:
        exponent.as_real()[0, 0] = 0


@outlined(is_interruptible=True)
def _redo(stage: FactorStage, block_sizes: Ints, a: StridedMatrix, *arrays: StridedMatrix) -> None:
    """Compute the results for one doubtful matrix, with scaling and with all the tests."""
    f = a.f
    blocking = Blocking(a.is_complex, block_sizes, fuses=False, calls_blas=False)

    def new_matrix(columns: IRValue, max_columns: int) -> StridedMatrix:
        room = local_matrix(f, MAX_UNROLLED_ROWS, max_columns, a.is_complex)
        return replace(room, rows=a.rows, columns=columns)

    def copy(target: StridedMatrix, source: StridedMatrix) -> None:
        with for_each(source) as index:
            target[index] = source[index]

    details = local_matrix(f, len(FactorRow), MAX_UNROLLED_ROWS, is_complex=False)
    matrix, lu = (new_matrix(a.columns, MAX_UNROLLED_ROWS) for _ in range(2))
    factors = LUFactors(matrix, lu, replace(details, columns=a.columns))
    copy(factors.matrix, a)
    if stage is FactorStage.DETERMINANT:
        sign, magnitudes, exponent = arrays
        flag = f.alloca(1)
        linear_systems.factor(blocking, factors, flag)
        linear_systems.determinant(factors, flag, (sign, magnitudes.as_real(), exponent.as_real()))
        return
    b, x, invertible = arrays
    linear_systems.factor(blocking, factors, invertible.start)
    work = new_matrix(b.columns, MAX_UNROLLED_RIGHT_SIDES)
    scratch = None
    if stage is FactorStage.SOLVE_STRICTLY:
        weights = local_matrix(f, MAX_UNROLLED_ROWS, 1, is_complex=False)
        for i, (weight,) in enumerate(singularity.probe_weights(MAX_UNROLLED_ROWS).tolist()):
            weights[i, 0] = weight
        scratch = new_matrix(b.columns, MAX_UNROLLED_RIGHT_SIDES)
        linear_systems.check(blocking, factors, weights, scratch, invertible.start)
    copy(work, b)
    linear_systems.solve(blocking, factors, work, invertible.start, scratch, False)
    copy(x, work)
