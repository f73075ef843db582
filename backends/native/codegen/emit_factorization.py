"""Emits the routines that go through a stack of matrices of any size, and factor or solve each.

`ir/factorizations.py` describes the routines' operands. The code for one matrix comes from
`blocked_factorizations.py` and `linear_systems.py`, or else from LAPACK. Where a routine takes the
*factors*, they are three arrays: the fields of `LUFactors`. A *flag* is a boolean per matrix.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from unified_api.backends.native.codegen import interrupts, linear_systems
from unified_api.backends.native.codegen.blocked_factorizations import (
    factor_cholesky,
    is_valid_root,
    substitute,
)
from unified_api.backends.native.codegen.builder import (
    BOOL,
    DOUBLE,
    VOID,
    WORD,
    FunctionBuilder,
    IRValue,
)
from unified_api.backends.native.codegen.linear_systems import LUFactors, has_zero_on_diagonal
from unified_api.backends.native.codegen.matrices import (
    StridedMatrix,
    accumulate,
    accumulate_entries,
    clear_padding,
    column_indices,
    fill_with_nan,
    for_range,
    library_function,
    share,
    stacks,
    task_items,
)
from unified_api.backends.native.ir.factorizations import (
    BLOCK,
    BlockedFactorization,
    Blocking,
    FactorStage,
    LapackCall,
)
from unified_api.backends.native.ir.target import WORD_BYTES

_ITEM_CYCLES = 100  # the estimated cost of an item, apart from its arithmetic


@contextlib.contextmanager
def _for_each_matrix(
    f: FunctionBuilder, arrays: int, is_complex: bool, right_sides: int | None = None
) -> Iterator[list[StridedMatrix]]:
    """Emit a loop over this task's items, and give the item's matrix from each array.

    The array at the position `right_sides` is narrowed to the item's range of columns.
    """
    matrices_at = stacks(f, arrays, is_complex)
    with f.loop(*task_items(f)) as loop:
        if right_sides is None:
            matrices = matrices_at(loop.index)
        else:
            parts, width = share(f, "items_per_matrix"), share(f, "columns_per_item")
            matrices = matrices_at(loop.index // parts)
            x = matrices[right_sides].as_padded()
            first = loop.index % parts * width
            columns = slice(first, (first + width).at_most(x.columns))
            matrices[right_sides] = x.block(slice(None), columns)
        size = functools.reduce(IRValue.at_least, [x.rows * x.columns for x in matrices])
        interrupts.spend(f, size * matrices[0].rows + _ITEM_CYCLES)
        yield matrices


def _as_factors(arrays: Sequence[StridedMatrix]) -> LUFactors:
    matrix, lu, details = arrays
    return LUFactors(matrix.as_padded(), lu.as_padded(), details.as_real().as_padded())


def _lu(f: FunctionBuilder, blocking: Blocking) -> None:
    """Emit the LU factorization. Its arrays are the factors, and a flag for "no pivot is 0"."""
    with _for_each_matrix(f, 4, blocking.is_complex) as (*factors, invertible):
        linear_systems.factor(blocking, _as_factors(factors), invertible.start)


def _check(f: FunctionBuilder, blocking: Blocking) -> None:
    """Emit the tests for a singular matrix.

    The arrays are the factors, their flag, the probe's weights, scratch memory, and the new flag.
    """
    with _for_each_matrix(f, 7, blocking.is_complex) as (*factors, old, weights, scratch, new):
        new.start.store(old.start.load(BOOL))
        linear_systems.check(
            blocking, _as_factors(factors), weights.as_real(), scratch.as_padded(), new.start
        )


def _determinant(f: FunctionBuilder, blocking: Blocking) -> None:
    """Emit `linear_systems.determinant`. The arrays are the factors, a flag and the results."""
    with _for_each_matrix(f, 7, blocking.is_complex) as matrices:
        *factors, invertible, sign, magnitudes, exponent = matrices
        results = sign, magnitudes.as_real(), exponent.as_real()
        linear_systems.determinant(_as_factors(factors), invertible.start, results)


def _solve(f: FunctionBuilder, blocking: Blocking, transposed: bool = False) -> None:
    """Emit a solve in place. The arrays are the right sides, the factors, and a flag."""
    with _for_each_matrix(f, 5, blocking.is_complex, right_sides=0) as (x, *factors, invertible):
        linear_systems.solve(blocking, _as_factors(factors), x, invertible.start, None, transposed)


def _solve_strictly(f: FunctionBuilder, blocking: Blocking) -> None:
    """Like `_solve`, with one more array: scratch memory for an item's residual."""
    with _for_each_matrix(f, 6, blocking.is_complex, right_sides=0) as matrices:
        x, *factors, invertible, residual = matrices
        linear_systems.solve(
            blocking, _as_factors(factors), x, invertible.start, residual.as_padded(), False
        )


def _substitute(f: FunctionBuilder, blocking: Blocking) -> None:
    """Emit a triangular solve in place. The arrays are the right sides and the lower triangle."""
    with _for_each_matrix(f, 2, blocking.is_complex, right_sides=0) as (x, lower):
        clear_padding(x)
        substitute(blocking, lower, x, is_unit=False)
        with f.when(has_zero_on_diagonal(lower), is_rare=True):
            fill_with_nan(x)


def _cholesky(f: FunctionBuilder, blocking: Blocking) -> None:
    """Turn each matrix into its upper factor, or into NaN if it is not positive definite."""
    with _for_each_matrix(f, 1, blocking.is_complex) as (matrix,):
        a = matrix.as_padded()
        clear_padding(a)
        factor_cholesky(blocking, a, blocking.block_sizes)
        with for_range(1, a.rows) as i, for_range(0, i, BLOCK) as j:
            a[i, j] = a.vector(i, j).replaced_if(column_indices(j) < i, 0)
        failures = accumulate(a.rows, lambda i: (~is_valid_root(a[i, i])).cast(DOUBLE))
        with f.when(failures > 0, is_rare=True):
            fill_with_nan(a)


_STAGES: dict[FactorStage, Callable[[FunctionBuilder, Blocking], None]] = {
    FactorStage.LU: _lu,
    FactorStage.CHECK: _check,
    FactorStage.DETERMINANT: _determinant,
    FactorStage.SOLVE: _solve,
    FactorStage.SOLVE_STRICTLY: _solve_strictly,
    FactorStage.SOLVE_TRANSPOSED: functools.partial(_solve, transposed=True),
    FactorStage.SUBSTITUTE: _substitute,
    FactorStage.CHOLESKY: _cholesky,
}


def emit_blocked_factorization(f: FunctionBuilder, routine: BlockedFactorization) -> None:
    _STAGES[routine.stage](f, routine.blocking)


def emit_lapack_call(f: FunctionBuilder, routine: LapackCall) -> None:
    """Emit the calls of a function of LAPACK, which may hang or print on a matrix with NaN."""
    is_complex = dict(routine.results)
    info = f.alloca(WORD_BYTES)
    with _for_each_matrix(f, routine.arguments + 1, False) as (*arguments, converged):
        results = {i: replace(arguments[i], is_complex=is_complex[i]) for i in is_complex}
        a = results[routine.matrix]
        bad_entries = accumulate_entries(a, lambda i, j: (~a[i, j].is_finite()).cast(DOUBLE))
        info.store(f.constant(WORD, 0))
        with f.when(bad_entries.equals(0)):
            f.call(library_function(f), VOID, *[x.start for x in arguments], info)
        with f.when(bad_entries > 0):
            for result in results.values():
                fill_with_nan(result)
        converged.start.store(info.load(WORD).equals(0))
