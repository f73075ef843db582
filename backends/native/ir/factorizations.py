"""Descriptions of the routines that factor matrices and solve with the factors.

A *routine* is one function of machine code. Each routine here works through a *stack* of matrices
in double precision. Its operands are a table, the address of a function of BLAS or LAPACK (or 0),
and then the address of each of its arrays. The table holds a `StackShares`, followed by a
`StackLayout` for each array. Since all sizes are in the table, one routine serves many shapes.

The routines work on vectors of `BLOCK` neighbouring columns. So the arrays that they overwrite are
*padded*: each row is contiguous, and has room for a multiple of `BLOCK` entries.
"""

import enum
from typing import NamedTuple, TypeAlias

BLOCK = 4
# The limits of an `UnrolledFactorization`. Its code grows with the cube of the number of rows.
MAX_UNROLLED_ROWS = 8
MAX_UNROLLED_COMPLEX_ROWS = 4
MAX_UNROLLED_RIGHT_SIDES = 16


class StackShares(NamedTuple):
    """How tasks share a stack. An *item* is one matrix, or one range of its right sides."""

    items: int
    items_per_task: int
    items_per_matrix: int
    columns_per_item: int


class StackLayout(NamedTuple):
    """The shape of each matrix of an array, and the array's strides in bytes."""

    rows: int
    columns: int
    matrix_stride: int
    thread_stride: int  # 0 unless the array is scratch memory, with one matrix for each thread
    row_stride: int
    column_stride: int


class Blocking(NamedTuple):
    """How a routine cuts a matrix into blocks, and how it multiplies those blocks."""

    is_complex: bool
    block_sizes: tuple[int, ...]  # of the blocks, then of their own blocks, down to `BLOCK`
    fuses: bool  # whether a multiplication and a subtraction may be rounded once
    calls_blas: bool  # whether BLAS's `gemm` multiplies the largest blocks


class FactorRow(enum.IntEnum):
    """The rows of the padded, real matrix that holds all of an LU factorization but `L` and `U`."""

    SWAPS = 0  # for each row in turn, the row that it was swapped with
    ROW_SCALES = 1  # the scales are set only for a matrix that needs scaling
    COLUMN_SCALES = 2
    SUMMARY = 3  # `BLOCK` numbers, which `codegen/linear_systems.py` names


class FactorStage(enum.StrEnum):
    """What a routine does. The emitter of each stage documents its arrays."""

    LU = enum.auto()
    CHECK = enum.auto()  # tests whether a factored matrix is singular to within rounding
    DETERMINANT = enum.auto()
    SOLVE = enum.auto()
    SOLVE_STRICTLY = enum.auto()  # also refines the solutions of a matrix that was scaled
    SOLVE_TRANSPOSED = enum.auto()
    SUBSTITUTE = enum.auto()  # solves with a lower triangle
    CHOLESKY = enum.auto()


class BlockedFactorization(NamedTuple):
    """A routine for matrices of any size. It allocates nothing, and needs no LAPACK."""

    stage: FactorStage
    blocking: Blocking


class UnrolledFactorization(NamedTuple):
    """A routine for tiny matrices, which it keeps in registers. It stores no LU factors."""

    stage: FactorStage  # any but `LU`, `CHECK` and `SOLVE_TRANSPOSED`
    is_complex: bool
    size: int
    lanes: int  # how many matrices it works on together, with one in each lane of a vector


class LapackCall(NamedTuple):
    """A routine that calls a function of LAPACK for each matrix of a stack.

    Its arrays are the function's arguments, apart from `info`, and last a flag for each matrix that
    says whether the function converged. A matrix that is not finite never reaches LAPACK, and all
    of its results are NaN.
    """

    arguments: int
    matrix: int  # the position of the argument that must be finite
    results: tuple[tuple[int, bool], ...]  # the position of each result, and whether it is complex


FactorizationRoutine: TypeAlias = BlockedFactorization | UnrolledFactorization | LapackCall
