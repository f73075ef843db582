"""The rules for linear systems, determinants and Cholesky factors, none of which needs LAPACK.

A tiny system is solved by one routine, in registers. A larger matrix is factored by a step of its
own. Every solve with that matrix or with its transpose then uses the same factors, and a matrix
that a loop does not change is factored before the loop. Only the largest matrices call BLAS, for
its threads. `matrix_stacks.py` explains the terms *stack* and *padded*.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from unified_api.backends.native.ir.factorizations import (
    BLOCK,
    MAX_UNROLLED_COMPLEX_ROWS,
    MAX_UNROLLED_RIGHT_SIDES,
    MAX_UNROLLED_ROWS,
    BlockedFactorization,
    Blocking,
    FactorRow,
    FactorStage,
    UnrolledFactorization,
)
from unified_api.backends.native.ir.lapack import lapack_address
from unified_api.backends.native.ir.lazy_arrays import (
    Expr,
    LazyArray,
    constant_view,
    literal,
    pointwise,
)
from unified_api.backends.native.ir.rounding import ceil_div, round_up
from unified_api.backends.native.ir.target import task_count, threads_for
from unified_api.backends.native.rules.matrix_stacks import (
    as_double_view,
    as_outputs,
    as_stack,
    call_on_stacks,
    double_dtype,
    label_of,
    new_flags,
    new_padded,
    padded_copy,
)
from unified_api.backends.native.rules.reductions import reduce_axes
from unified_api.backends.native.rules.subprograms import run_traced
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, any_dtype_rules
from unified_api.backends.shared.singularity import probe_weights
from unified_api.core import Tensor, Tensors, dtypes
from unified_api.core.context import expand
from unified_api.ops import reductions
from unified_api.ops.arranging import roll
from unified_api.ops.creation import ones_like
from unified_api.ops.elementwise import exp, isfinite, where
from unified_api.ops.linalg.arguments import to_double
from unified_api.ops.linalg.solving import cofactors_op, identity_like, left_divide, slogdet_op
from unified_api.ops.tensor.conversion import cast
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested import exponential
from unified_api.tracing.nested.control_ops import cond_op

_LARGE_BLOCK = 96  # the side of a block that is factored within the caches
# Up to this many rows, every product is rounded before it is subtracted. That costs no time, and a
# singular matrix of small integers then more often gives a pivot of exactly 0.
_MAX_UNFUSED_ROWS = 24
_MIN_BLAS_ROWS = 384  # from here on, the threads of BLAS outweigh its copies
_MAX_COMPARED_NODES = 12  # in the expression of a matrix whose factors are shared
_MAX_MINORS_ROWS = 3  # up to here, each cofactor is a difference of two products at most

# An item, the unit that threads share, has at most this many right sides.
_ITEM_COLUMNS = 64
_ITEM_COLUMNS_WITH_BLAS = 2048

# The estimates of cost.
_MULTIPLICATIONS_PER_CYCLE = 4
_ROW_CYCLES = 40  # for each row, which waits for a division
_UNROLLED_ENTRY_CYCLES = 4


def _blocking(a: LazyArray) -> Blocking:
    """Choose how to cut up the square matrices `a`."""
    rows = a.shape[-1]
    return Blocking(
        is_complex=a.dtype in dtypes.COMPLEX,
        block_sizes=tuple([size for size in (_LARGE_BLOCK, BLOCK) if rows > size]),
        fuses=rows > _MAX_UNFUSED_ROWS,
        calls_blas=rows >= _MIN_BLAS_ROWS,
    )


def _cycles(a: LazyArray, columns: int) -> int:
    """Estimate the cost of solving with each square matrix of a stack for this many right sides."""
    count, rows, _ = a.shape
    multiplications = rows * rows * round_up(columns, BLOCK)
    if a.dtype in dtypes.COMPLEX:
        multiplications *= 4
    return count * (multiplications // _MULTIPLICATIONS_PER_CYCLE + rows * _ROW_CYCLES)


def _tasks_for(a: LazyArray, items: int, cycles: int) -> int:
    """Return how many tasks should share the work on `a`. BLAS has threads of its own."""
    return 1 if _blocking(a).calls_blas else task_count(items, cycles)


def _call_stage(
    s: Scheduler,
    stage: FactorStage,
    a: LazyArray,
    arrays: Sequence[LazyArray],
    *,
    cycles: int,
    writes: Sequence[LazyArray],
    scratch: Sequence[LazyArray] = (),
    items_per_matrix: int = 1,
    columns_per_item: int = 0,
) -> None:
    """Like `call_on_stacks`, for a `BlockedFactorization` of the square matrices `a`."""
    blocking = _blocking(a)
    gemm = "zgemm" if blocking.is_complex else "dgemm"
    call_on_stacks(
        s,
        BlockedFactorization(stage, blocking),
        arrays,
        label=label_of(stage.replace("_", " "), arrays[0]),
        cycles=cycles,
        tasks=_tasks_for(a, a.shape[0] * items_per_matrix, cycles),
        writes=writes,
        scratch=scratch,
        function=lapack_address(gemm) if blocking.calls_blas else 0,
        items_per_matrix=items_per_matrix,
        columns_per_item=columns_per_item,
    )


def _solve_in_place(
    s: Scheduler, stage: FactorStage, x: LazyArray, a: LazyArray, *others: LazyArray
) -> None:
    """Add a call that turns the padded right sides `x` into solutions, by ranges of columns."""
    count, rows, columns = x.shape
    max_width = _ITEM_COLUMNS_WITH_BLAS if _blocking(a).calls_blas else _ITEM_COLUMNS
    width = round_up(ceil_div(columns, ceil_div(columns, max_width)), 2 * BLOCK)
    parts = ceil_div(columns, width)
    cycles = _cycles(a, columns)
    scratch = []
    if stage is FactorStage.SOLVE_STRICTLY:
        threads = threads_for(_tasks_for(a, count * parts, cycles))
        scratch = [new_padded(s, (threads, rows, width), x.dtype)]
    _call_stage(
        s,
        stage,
        a,
        [x, a, *others, *scratch],
        cycles=cycles,
        writes=[x],
        scratch=scratch,
        items_per_matrix=parts,
        columns_per_item=width,
    )


@dataclass
class _Factorization:
    """The LU factorization of a stack, which the block of steps of `scheduler` computes."""

    scheduler: Scheduler
    factors: tuple[LazyArray, LazyArray, LazyArray]  # the scaled matrices, `L` and `U`, and details
    has_pivots: LazyArray  # for each matrix, whether no pivot is 0
    _is_regular: LazyArray | None = None

    def is_regular(self) -> LazyArray:
        """Return for each matrix whether it also passes the tests of a strict solve."""
        if self._is_regular is None:
            s = self.scheduler
            a = self.factors[0]
            count, rows, _ = a.shape
            cycles = _cycles(a, 1)
            threads = threads_for(_tasks_for(a, count, cycles))
            scratch = new_padded(s, (threads, rows, 2 * BLOCK), a.dtype)
            self._is_regular = flags = new_flags(s, count)
            weights = constant_view(probe_weights(rows)[None])
            arrays = [*self.factors, self.has_pivots, weights, scratch, flags]
            _call_stage(
                s, FactorStage.CHECK, a, arrays, cycles=cycles, writes=[flags], scratch=[scratch]
            )
        return self._is_regular


def _factoring_scheduler(s: Scheduler, a: LazyArray) -> Scheduler:
    """Return the scheduler outside all the loops in which `a` is the same in every iteration."""
    while s.outer and a.is_view and a.buffer in s.invariant_buffers:
        s = s.outer
    return s


def _factorization_key(a: LazyArray) -> Hashable:
    """Return a key that is equal for two arrays if they are the same expression."""

    def key(expr: Expr) -> Hashable:
        fields = [getattr(expr, name) for name in Expr.__slots__ if name != "arguments"]
        return *fields, *map(key, expr.arguments)

    # `x * x` repeats an argument, so a long expression may be a far larger tree.
    is_short = a.expr.node_count <= _MAX_COMPARED_NODES
    return _Factorization, a.shape, key(a.expr) if is_short else a.expr


def _find_factorization(s: Scheduler, a: LazyArray) -> _Factorization | None:
    """Return the factorization of the matrices `a` if an earlier step computes it."""
    return _factoring_scheduler(s, a).reusable.get(_factorization_key(a))


def _factorization(s: Scheduler, a: LazyArray) -> _Factorization:
    """Return the factorization of the matrices `a`, and add its step unless that is done."""
    found = _find_factorization(s, a)
    if found:
        return found
    s = _factoring_scheduler(s, a)
    matrices = padded_copy(s, as_stack(s, a))
    count, rows, _ = matrices.shape
    lu = new_padded(s, matrices.shape, matrices.dtype)
    details = new_padded(s, (count, len(FactorRow), rows), dtypes.float64)
    result = _Factorization(s, (matrices, lu, details), new_flags(s, count))
    arrays = [*result.factors, result.has_pivots]
    _call_stage(s, FactorStage.LU, lu, arrays, cycles=_cycles(lu, rows // 2), writes=arrays)
    s.reusable[_factorization_key(a)] = result
    return result


def _is_tiny(a: LazyArray, right_sides: int = 0) -> bool:
    """Return whether some square matrices suit an `UnrolledFactorization`."""
    max_rows = MAX_UNROLLED_COMPLEX_ROWS if a.dtype in dtypes.COMPLEX else MAX_UNROLLED_ROWS
    return a.shape[-1] <= max_rows and right_sides <= MAX_UNROLLED_RIGHT_SIDES


def _new_result(s: Scheduler, x: LazyArray) -> LazyArray:
    """Return a stack of doubles that has the size of the matrices `x`, and is not yet written."""
    return s.block.allocate((math.prod(x.shape[:-2]), *x.shape[-2:]), double_dtype(x))


def _call_unrolled(
    s: Scheduler, stage: FactorStage, inputs: Sequence[LazyArray], results: Sequence[LazyArray]
) -> None:
    """Add a call of an `UnrolledFactorization`. The first input is the tiny matrices."""
    views = [as_double_view(s, as_stack(s, x)) for x in inputs]
    count, rows, _ = views[0].shape
    cycles = sum(x.size for x in views) * _UNROLLED_ENTRY_CYCLES
    lanes = BLOCK if count >= BLOCK else 1
    call_on_stacks(
        s,
        UnrolledFactorization(stage, views[0].dtype in dtypes.COMPLEX, rows, lanes),
        [*views, *results],
        label=label_of(stage.replace("_", " "), views[-1]),
        cycles=cycles,
        tasks=task_count(count, cycles),
        writes=results,
    )


@any_dtype_rules
def solve(s: Scheduler, site: OpSite, a: LazyArray, b: LazyArray, strict: bool) -> list[LazyArray]:
    """Return the solutions, which are NaN for a singular matrix, and whether each is invertible."""
    *batch, rows, columns = b.shape
    if not a.size:
        return [b, literal(True, dtypes.bool, tuple(batch))]
    if not columns:  # only the flags are wanted
        _, flags = _solve(s, a, literal(0, b.dtype, (*batch, rows, 1)), strict)
        return [b, s.reshape(flags, tuple(batch))]
    return as_outputs(s, site, *_solve(s, a, b, strict))


def _solve(s: Scheduler, a: LazyArray, b: LazyArray, strict: bool) -> tuple[LazyArray, LazyArray]:
    """Return the stacks of solutions and of flags, for arrays that are not empty."""
    stage = FactorStage.SOLVE_STRICTLY if strict else FactorStage.SOLVE
    if _is_tiny(a, b.shape[-1]):
        x = _new_result(s, b)
        flags = new_flags(s, x.shape[0])
        _call_unrolled(s, stage, [a, b], [x, flags])
        return x, flags
    # The gradient of a solve is a solve with the transpose, and is not strict.
    factorization = _find_factorization(s, a)
    if not factorization and not strict:
        factorization = _find_factorization(s, a.transposed())
        if factorization:
            stage = FactorStage.SOLVE_TRANSPOSED
    factorization = factorization or _factorization(s, a)
    flags = factorization.is_regular() if strict else factorization.has_pivots
    x = padded_copy(s, as_stack(s, b))
    _solve_in_place(s, stage, x, *factorization.factors, flags)
    return x, flags


@any_dtype_rules
def solve_triangular(
    s: Scheduler, site: OpSite, a: LazyArray, b: LazyArray, lower: bool
) -> list[LazyArray]:
    triangle = as_double_view(s, as_stack(s, a))
    if _blocking(a).calls_blas and not _suits_blas(triangle):
        triangle = padded_copy(s, triangle)
    b = as_stack(s, b)
    count, rows, columns = b.shape
    # Reversing the rows and the columns makes an upper triangle a lower one.
    whole = (0, count, 1)
    in_order = (0, rows, 1) if lower else (rows - 1, rows, -1)
    triangle = triangle.sliced((whole, in_order, in_order))
    if _is_tiny(a, columns):
        x = _new_result(s, b)
        b, unknowns = (y.sliced((whole, in_order)) for y in (as_double_view(s, b), x))
        _call_unrolled(s, FactorStage.SUBSTITUTE, [triangle, b], [unknowns])
    else:
        x = padded_copy(s, b)
        _solve_in_place(s, FactorStage.SUBSTITUTE, x.sliced((whole, in_order)), triangle)
    return as_outputs(s, site, x)


def _suits_blas(a: LazyArray) -> bool:
    """Return whether the rows or the columns of a square view are contiguous, and in order."""
    inner, outer = sorted(a.strides[-2:])
    return inner == a.dtype.itemsize and outer >= a.shape[-1] * inner and outer % inner == 0


@any_dtype_rules
def slogdet(s: Scheduler, site: OpSite, a: LazyArray) -> list[LazyArray]:
    """Return the sign and the log magnitude of the determinant, from the pivots."""
    *batch, rows, _ = a.shape
    if not rows:
        return [literal(x, y.dtype, y.dims) for x, y in zip((1, 0), site.output_specs)]
    count = math.prod(batch)
    sign = s.block.allocate((count, 1, 1), double_dtype(a))
    magnitudes = s.block.allocate((count, 1, rows), dtypes.float64)
    exponent = s.block.allocate((count, 1, 1), dtypes.float64)
    results = [sign, magnitudes, exponent]
    if _is_tiny(a):
        _call_unrolled(s, FactorStage.DETERMINANT, [a], results)
    else:
        factorization = _factorization(s, a)
        arrays = [*factorization.factors, factorization.has_pivots, *results]
        cycles = magnitudes.size * _UNROLLED_ENTRY_CYCLES
        _call_stage(s, FactorStage.DETERMINANT, arrays[0], arrays, cycles=cycles, writes=results)
    scaled = reduce_axes(s, "add", pointwise("log", magnitudes), (2,), exponent.shape)
    logarithm = pointwise("subtract", scaled, pointwise("multiply", exponent, math.log(2)))
    return as_outputs(s, site, sign, logarithm)


@any_dtype_rules
def cholesky(s: Scheduler, site: OpSite, a: LazyArray) -> list[LazyArray]:
    if _is_tiny(a):
        lower = _new_result(s, a)
        _call_unrolled(s, FactorStage.CHOLESKY, [a], [lower])
        return as_outputs(s, site, lower)
    # The lower factor is the transpose of the upper factor of the transpose.
    upper = padded_copy(s, as_stack(s, a).transposed())
    cycles = _cycles(upper, a.shape[-1] // 4)
    _call_stage(s, FactorStage.CHOLESKY, upper, [upper], cycles=cycles, writes=[upper])
    return as_outputs(s, site, upper.transposed())


@any_dtype_rules
def cofactors(s: Scheduler, site: OpSite, a: LazyArray) -> list[LazyArray]:
    """Return the matrices of cofactors. Only a large, singular matrix needs LAPACK."""
    is_tiny = a.shape[-1] <= _MAX_MINORS_ROWS
    return run_traced(s, _cofactors_by_minors if is_tiny else _cofactors_by_inverse, a)


def _cofactors_by_minors(a: Tensor) -> Tensors:
    """Return the cofactors of tiny matrices, with NaN throughout for one that is not finite."""
    x = to_double(a)
    if x.shape[-1] == 1:
        result = ones_like(x)
    elif x.shape[-1] == 2:
        result = x[..., ::-1, ::-1] * np.array([[1.0, -1.0], [-1.0, 1.0]])
    else:
        # Taking the other rows and columns in cyclic order gives each minor its sign.
        rolled = {(i, j): roll(x, (-i, -j), (-2, -1)) for i in (1, 2) for j in (1, 2)}
        result = rolled[1, 1] * rolled[2, 2] - rolled[1, 2] * rolled[2, 1]
    is_finite = reductions.all(isfinite(x), (-2, -1), keepdims=True)
    return (cast(where(is_finite, result, math.nan), a.dtype),)


def _cofactors_by_inverse(a: Tensor) -> Tensors:
    """Return `det(a) * inv(a).mT` where that works, and else the op's definition, by an SVD."""
    x = to_double(a)
    sign, logarithm = slogdet_op.apply(x)
    determinant = (sign * exp(logarithm))[..., None, None]
    result = determinant * left_divide(x, identity_like(x)).mT
    is_sound = isfinite(result) & (abs(determinant) >= np.finfo(np.float64).tiny)
    worked = reductions.all(is_sound, (-2, -1), keepdims=True)

    def with_svd(x: Tensor, result: Tensor, worked: Tensor) -> Tensors:
        return (where(worked, result, *expand(cofactors_op, (x,), {})),)

    operands = x, result, worked
    specs = [operand.spec for operand in operands]
    (result,) = cond_op.apply(
        reductions.all(worked),
        *operands,
        if_true=subprogram(lambda x, result, worked: (result,), specs),
        if_false=subprogram(with_svd, specs),
    )
    return (cast(result, a.dtype),)


@any_dtype_rules
def expm_derivative(
    s: Scheduler, site: OpSite, a: LazyArray, direction: LazyArray
) -> list[LazyArray]:
    return run_traced(s, _expm_derivative, a, direction)


def _expm_derivative(a: Tensor, direction: Tensor) -> Tensors:
    return (exponential.expm_derivative(a, direction, ops_are_free=True),)
