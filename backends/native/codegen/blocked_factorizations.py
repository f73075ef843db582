"""Emits LU and Cholesky factorizations and triangular solves, for matrices of any size.

All three go through a matrix block by block. They first subtract from a block the product of the
blocks that are finished, and then treat the block by the same method with smaller blocks. So nearly
all the work is in `subtract_product`, which keeps a *tile* of its result in registers. At a side of
`BLOCK`, the code is unrolled. Nothing is allocated, and no function's frame grows with the matrix.

Every matrix that is overwritten is padded, as `ir/factorizations.py` describes. `sizes` is what is
left of `Blocking.block_sizes` at some depth of the recursion.
"""

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.builder import DOUBLE, VOID, IRValue
from unified_api.backends.native.codegen.matrices import (
    Entry,
    StridedMatrix,
    as_word,
    column_indices,
    for_range,
    join_parts,
    library_function,
    outlined,
    real_entry,
    split_parts,
)
from unified_api.backends.native.ir.factorizations import BLOCK, Blocking
from unified_api.backends.native.ir.target import WORD_BYTES
from unified_api.core import Ints

# Substitution takes this many right sides at a time, so that they stay in the L1 cache.
_SUBSTITUTED_COLUMNS = 32
# A product takes this many columns of its right factor at a time, which stay in the L2 cache.
_PRODUCT_COLUMNS = 48


def subtract_product(
    blocking: Blocking, c: StridedMatrix, a: StridedMatrix, b: StridedMatrix, sizes: Ints = ()
) -> None:
    """Emit `c -= a @ b`. Any side may be 0, and `a` may have any strides."""
    f = c.f
    has_work = (c.rows > 0) & (c.columns > 0) & (a.columns > 0)
    if len(sizes) > 1:
        interrupts.spend(f, c.rows * c.columns * a.columns)
    if blocking.calls_blas and len(sizes) > 1:
        is_wide = c.columns > 2 * BLOCK  # otherwise BLAS would spend its time on packing `a`
        with f.when(has_work & is_wide):
            _subtract_by_blas(library_function(f), c, a.with_any_strides(), b)
        has_work = has_work & ~is_wide
    with f.when(has_work):
        _subtract_by_tiles(blocking, c, a.with_any_strides(), b)


@outlined(is_interruptible=False)
def _subtract_by_tiles(
    blocking: Blocking, c: StridedMatrix, a: StridedMatrix, b: StridedMatrix
) -> None:
    """Emit `c -= a @ b`, in tiles that have eight vectors to hide the latency of an addition."""
    f = c.f

    def subtract_from(start: IRValue, stop: IRValue, rows: int, lanes: int) -> None:
        with f.loop(0, c.rows, rows) as tile:
            # A row past the last repeats it, and stores the same numbers again.
            indices = [(tile.index + i).at_most(c.rows - 1) for i in range(rows)]
            c_rows, a_rows = ([x.block(slice(i, None)) for i in indices] for x in (c, a))
            with f.loop(start, stop, lanes) as loop:
                _subtract_from_tile(blocking, c_rows, a_rows, b, loop.index, lanes)

    # Complex tiles have two vectors for each row already. Small matrices gain nothing from wide
    # tiles, which would double the time to compile.
    has_wide_tiles = blocking.fuses and not c.is_complex
    lanes = 2 * BLOCK if has_wide_tiles else BLOCK
    end = (c.columns + (BLOCK - 1)) & -lanes
    with for_range(0, end, _PRODUCT_COLUMNS) as start:
        subtract_from(start, (start + _PRODUCT_COLUMNS).at_most(end), BLOCK, lanes)
    if has_wide_tiles:
        with f.when(end < c.columns):
            subtract_from(end, c.columns, rows=2 * BLOCK, lanes=BLOCK)


def _subtract_from_tile(
    blocking: Blocking,
    c_rows: list[StridedMatrix],
    a_rows: list[StridedMatrix],
    b: StridedMatrix,
    column: IRValue,
    lanes: int,
) -> None:
    """Emit `c -= a @ b` for some rows, and for `lanes` columns from `column` on."""
    initial = [row.vector(0, column, lanes) for row in c_rows]
    with b.f.loop(0, b.rows, carried=join_parts(initial)) as depth:
        b_row = b.vector(depth.index, column, lanes)
        totals = [
            total.minus_product(a_row[0, depth.index], b_row, blocking.fuses)
            for total, a_row in zip(split_parts(depth.carried, b.is_complex), a_rows)
        ]
        depth.carried = join_parts(totals)
    for row, total in zip(c_rows, totals):
        row[0, column] = total


@outlined(is_interruptible=False)
def _subtract_by_blas(gemm: IRValue, c: StridedMatrix, a: StridedMatrix, b: StridedMatrix) -> None:
    """Emit `c -= a @ b` as a call of `gemm`. Either the rows or the columns of `a` are contiguous.

    BLAS is column-major, so it computes the transpose. Its strides are positive, so the matrices of
    a substitution from the last row up are turned back.
    """
    f = c.f
    is_reversed = c.row_stride < 0
    c_start = is_reversed.select(c.upside_down().start, c.start)
    a_start = is_reversed.select(a.reversed().start, a.start)
    b_start = is_reversed.select(b.upside_down().start, b.start)
    is_row_major = abs(as_word(f, a.column_stride)).equals(a.entry_bytes)
    a_stride = is_row_major.select(a.row_stride, a.column_stride)
    transposition = as_word(f, ord("C" if a.is_conjugated else "T"))

    def reference(*values: IRValue) -> IRValue:
        """Return a pointer to some words. A narrower integer or a character is a word's start."""
        pointer = f.alloca(len(values) * WORD_BYTES)
        for i, value in enumerate(values):
            pointer.word(i).store(value)
        return pointer

    def number(x: float) -> IRValue:
        return reference(*real_entry(f.constant(DOUBLE, x), c.is_complex).parts)

    def leading_dimension(stride: IRValue) -> IRValue:
        return reference(abs(stride) // c.entry_bytes)

    options = as_word(f, ord("N")), is_row_major.select(ord("N"), transposition)
    f.call(
        gemm,
        VOID,
        *map(reference, (*options, c.columns, c.rows, a.columns)),
        number(-1),
        *(b_start, leading_dimension(b.row_stride)),
        *(a_start, leading_dimension(a_stride)),
        number(1),
        *(c_start, leading_dimension(c.row_stride)),
    )


def substitute(blocking: Blocking, lower: StridedMatrix, x: StridedMatrix, is_unit: bool) -> None:
    """Emit `x = inv(lower) @ x`. If `is_unit`, the diagonal counts as ones and is not read."""
    _substitute_by_blocks(blocking, lower, x, is_unit, blocking.block_sizes)


def _substitute_by_blocks(
    blocking: Blocking, lower: StridedMatrix, x: StridedMatrix, is_unit: bool, sizes: Ints
) -> None:
    with x.f.when(x.columns > 0):
        if sizes:
            _substitute_large(blocking, lower.with_any_strides(), x, is_unit, sizes)
        else:
            _substitute_unrolled(blocking, lower.with_any_strides(), x, is_unit)


@outlined(is_interruptible=True)
def _substitute_large(
    blocking: Blocking, lower: StridedMatrix, x: StridedMatrix, is_unit: bool, sizes: Ints
) -> None:
    """Emit `substitute` for more than `BLOCK` rows, in blocks of `sizes[0]` rows."""
    f = x.f
    width = _SUBSTITUTED_COLUMNS if len(sizes) == 1 else x.columns
    with f.loop(0, x.columns, width) as strip, f.loop(0, x.rows, sizes[0]) as loop:
        columns = slice(strip.index, (strip.index + width).at_most(x.columns))
        done = slice(loop.index)
        current = slice(loop.index, (loop.index + sizes[0]).at_most(x.rows))
        unknowns = x.block(current, columns)
        known = x.block(done, columns)
        subtract_product(blocking, unknowns, lower.block(current, done), known, sizes)
        _substitute_by_blocks(blocking, lower.block(current, current), unknowns, is_unit, sizes[1:])


def _clamped_indices(count: IRValue) -> list[IRValue]:
    """Return `BLOCK` indices, of which those past `count` repeat the last valid index.

    Unrolled code computes nonsense for a repeated index. So it stores its results in reverse
    order, and the valid result overwrites the nonsense.
    """
    return [(count - 1).at_most(i) for i in range(BLOCK)]


@outlined(is_interruptible=False)
def _substitute_unrolled(
    blocking: Blocking, lower: StridedMatrix, x: StridedMatrix, is_unit: bool
) -> None:
    """Emit `substitute` for at most `BLOCK` rows."""
    indices = _clamped_indices(x.rows)
    multipliers = [[lower[i, j] for j in indices[:row]] for row, i in enumerate(indices)]
    dividers = [] if is_unit else [lower[i, i].divider() for i in indices]
    with x.f.loop(0, x.columns, BLOCK) as loop:
        solved: list[Entry] = []
        for row, i in enumerate(indices):
            unknown = x.vector(i, loop.index)
            for multiplier, known in zip(multipliers[row], solved):
                unknown = unknown.minus_product(multiplier, known, blocking.fuses)
            solved.append(unknown if is_unit else dividers[row](unknown))
        for i, solution in reversed(list(zip(indices, solved))):
            x[i, loop.index] = solution


def factor_cholesky(blocking: Blocking, a: StridedMatrix, sizes: Ints) -> None:
    """Turn the upper triangle of a Hermitian `a` into `U`, where `a == adjoint(U) @ U`.

    If `a` is not positive definite, or not finite, some entry on the diagonal of `U` is not a
    finite, positive number. The lower triangle is spoiled.
    """
    if not sizes:
        _factor_cholesky_unrolled(blocking, a)
        return
    with a.f.loop(0, a.rows, sizes[0]) as loop:
        end = (loop.index + sizes[0]).at_most(a.rows)
        done, current = slice(loop.index), slice(loop.index, end)
        remaining = slice(loop.index, None)
        above = a.block(done, current).adjoint()
        subtract_product(
            blocking, a.block(current, remaining), above, a.block(done, remaining), sizes
        )
        square = a.block(current, current)
        factor_cholesky(blocking, square, sizes[1:])
        beside = a.block(current, slice(end, None))
        _substitute_by_blocks(blocking, square.adjoint(), beside, False, sizes[1:])


def _factor_cholesky_unrolled(blocking: Blocking, a: StridedMatrix) -> None:
    indices = _clamped_indices(a.rows)
    upper = {(i, j): a[indices[i], indices[j]] for i in range(BLOCK) for j in range(i, BLOCK)}
    cholesky_in_registers(upper, BLOCK, blocking.fuses)
    for (i, j), entry in reversed(upper.items()):
        a[indices[i], indices[j]] = entry


def cholesky_in_registers(upper: dict[tuple[int, int], Entry], size: int, fuses: bool) -> None:
    """Like `factor_cholesky`, on the entries of an upper triangle by their rows and columns."""
    for k in range(size):
        pivot, *imaginary = upper[k, k].parts
        for part in imaginary:  # it is 0, unless the matrix is not finite
            pivot += part * 0
        root = pivot.f.intrinsic("sqrt", pivot)
        upper[k, k] = real_entry(root, is_complex=bool(imaginary))
        for j in range(k + 1, size):
            upper[k, j] = upper[k, j].over(root)
        for i, j in upper:
            if i > k:
                upper[i, j] = upper[i, j].minus_product(upper[k, i].conj(), upper[k, j], fuses)


def is_valid_root(diagonal_entry: Entry) -> IRValue:
    """Return whether an entry on the diagonal of a Cholesky factor shows no failure."""
    return (diagonal_entry.real > 0) & diagonal_entry.is_finite()


def factor_lu(blocking: Blocking, a: StridedMatrix, swaps: IRValue) -> None:
    """Turn `a` into its factors `L` and `U`, by Crout's method with partial pivoting.

    The diagonal of `L` is ones, and is not stored. `swaps` points to a word for each row, which
    gets the row that it was swapped with. A pivot of 0 is left on the diagonal of `U`.
    """
    _factor_columns(blocking, a, swaps, as_word(a.f, 0), a.columns, blocking.block_sizes)


def _factor_columns(
    blocking: Blocking, a: StridedMatrix, swaps: IRValue, start: IRValue, stop: IRValue, sizes: Ints
) -> None:
    """Factor a range of columns, from which all earlier columns have been eliminated."""
    if not sizes:
        _eliminate_panel(blocking, a, swaps, start, stop)
        return
    with a.f.loop(start, stop, sizes[0]) as loop:
        end = (loop.index + sizes[0]).at_most(stop)
        done, current, later = slice(start, loop.index), slice(loop.index, end), slice(end, stop)

        def update(rows: slice, columns: slice) -> None:
            factors = a.block(rows, done), a.block(done, columns)
            subtract_product(blocking, a.block(rows, columns), *factors, sizes)

        update(slice(loop.index, None), current)
        _factor_columns(blocking, a, swaps, loop.index, end, sizes[1:])
        update(current, later)
        square = a.block(current, current)
        _substitute_by_blocks(blocking, square, a.block(current, later), True, sizes[1:])


def swap_rows(a: StridedMatrix, first: IRValue, second: IRValue) -> None:
    with a.f.when(first.differs(second)), a.f.loop(0, a.columns, BLOCK) as loop:
        j = loop.index
        a[first, j], a[second, j] = a.vector(second, j), a.vector(first, j)


@outlined(is_interruptible=False)
def _eliminate_panel(
    blocking: Blocking, a: StridedMatrix, swaps: IRValue, start: IRValue, stop: IRValue
) -> None:
    """Factor at most `BLOCK` columns, of which each row is one vector. Whole rows are swapped."""
    f = a.f
    zero = f.constant(DOUBLE, 0)

    def with_rival(best: list[IRValue], row: IRValue, column: IRValue) -> list[IRValue]:
        """Return the row and the size of the best pivot, once an entry has been considered."""
        best_row, best_size = best
        size = a[row, column].pivot_size()
        wins = size > best_size
        return [wins.select(row, best_row), best_size.at_least(size)]

    with f.loop(start, a.rows, carried=[start, zero]) as search:
        search.carried = with_rival(search.carried, search.index, start)
    with f.loop(start, stop, carried=search.carried[:1]) as step:
        k = step.index
        (pivot_row,) = step.carried
        swaps.word(k).store(pivot_row)
        swap_rows(a, k, pivot_row)
        pivot = a[k, k]
        divide = pivot.replaced_if(pivot.pivot_size().equals(0), 1).divider()
        pivot_vector = a.vector(k, start)
        is_later, is_pivot_column = column_indices(start) > k, column_indices(start).equals(k)
        next_column = (k + 1).at_most(stop - 1)

        def eliminate_and_find_next_pivot() -> list[IRValue]:
            with f.loop(k + 1, a.rows, carried=[k + 1, zero]) as rows:
                multiplier = divide(a[rows.index, k])
                row = a.vector(rows.index, start)
                updated = row.minus_product(multiplier, pivot_vector, blocking.fuses)
                row = row.replaced_if(is_later, updated).replaced_if(is_pivot_column, multiplier)
                a[rows.index, start] = row
                rows.carried = with_rival(rows.carried, rows.index, next_column)
            return rows.carried[:1]

        step.carried = f.replace_if(k + 1 < a.rows, [k], eliminate_and_find_next_pivot)
