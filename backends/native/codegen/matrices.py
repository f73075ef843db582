"""Matrices of real or complex doubles, for the emitters of factorizations.

Operators on an `Entry`, and indexing a `StridedMatrix`, emit instructions. So one emitter serves
real and complex matrices, and reads like the algorithm that it generates.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeAlias, final

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.builder import DOUBLE, WORD, FunctionBuilder, IRValue
from unified_api.backends.native.ir.factorizations import BLOCK, StackLayout, StackShares
from unified_api.backends.native.ir.rounding import round_up

DOUBLE_BYTES = 8
_FIRST_ARRAY = 2  # among a routine's operands, after the table and the function's address

Word: TypeAlias = IRValue | int
_Parameters = ParamSpec("_Parameters")


@final
@dataclass(frozen=True)
class Entry:
    """A real or complex number in registers, or a vector of such numbers."""

    parts: tuple[IRValue, ...]  # the real part, and then any imaginary part

    @property
    def real(self) -> IRValue:
        return self.parts[0]

    @property
    def is_complex(self) -> bool:
        return len(self.parts) == 2

    def map(self, function: Callable[..., IRValue], *others: Entry) -> Entry:
        """Apply a function to the real parts of some entries, and again to the imaginary parts."""
        return Entry(tuple(map(function, self.parts, *[x.parts for x in others])))

    def __add__(self, other: Entry) -> Entry:
        return self.map(operator.add, other)

    def __sub__(self, other: Entry) -> Entry:
        return self.map(operator.sub, other)

    def __mul__(self, other: Entry) -> Entry:
        if not other.is_complex:
            return self.map(lambda part: part * other.real)
        (a, b), (c, d) = self.parts, other.parts
        return Entry((a * c - b * d, a * d + b * c))

    def __abs__(self) -> IRValue:
        if not self.is_complex:
            return abs(self.real)
        # Squaring the parts themselves could overflow or underflow.
        a, b = map(abs, self.parts)
        larger, smaller = (a > b).select(a, b), (a > b).select(b, a)
        ratio = (smaller < larger).select(smaller / larger, 1)
        return larger * a.f.intrinsic("sqrt", 1 + ratio * ratio)

    def times(self, factor: IRValue | float) -> Entry:
        """Return the product with a real number."""
        return self.map(lambda part: part * factor)

    def over(self, divisor: IRValue) -> Entry:
        """Return the quotient by a real number."""
        return self.map(lambda part: part / divisor)

    def conj(self) -> Entry:
        return Entry((self.real, *[-part for part in self.parts[1:]]))

    def minus_product(self, a: Entry, b: Entry, fuses: bool = False) -> Entry:
        """Return `self - a * b`. If `fuses`, the products need not be rounded."""
        if not fuses:
            return self - a * b
        add_product = functools.partial(self.real.f.intrinsic, "fmuladd")
        # LLVM folds the negation of a vector into the instruction, but not that of a scalar.
        a = a.map(lambda part: part.splat(self.real.type.lanes))
        if not self.is_complex:
            return Entry((add_product(-a.real, b.real, self.real),))
        (a_real, a_imag), (b_real, b_imag), (real, imag) = a.parts, b.parts, self.parts
        real = add_product(a_imag, b_imag, add_product(-a_real, b_real, real))
        imag = add_product(-a_imag, b_real, add_product(-a_real, b_imag, imag))
        return Entry((real, imag))

    def divider(self) -> Callable[[Entry], Entry]:
        """Return a function that divides by this entry. A complex one uses Smith's method."""
        if not self.is_complex:
            return lambda x: x.over(self.real)
        real, imag = self.parts
        is_mostly_real = abs(real) >= abs(imag)
        ratio = is_mostly_real.select(imag, real) / is_mostly_real.select(real, imag)
        # This is the conjugate, divided by its larger part.
        turn = Entry((is_mostly_real.select(1, ratio), -is_mostly_real.select(ratio, 1)))
        denominator = (self * turn).real
        return lambda x: (x * turn).over(denominator)

    def pivot_size(self) -> IRValue:
        """Return LAPACK's measure of a pivot: the sum of the magnitudes of its parts."""
        return functools.reduce(operator.add, map(abs, self.parts))

    def is_finite(self) -> IRValue:
        return functools.reduce(operator.and_, [abs(part) < math.inf for part in self.parts])

    def replaced_if(self, condition: IRValue, other: Entry | float) -> Entry:
        """Return `other` in the lanes where the condition holds, and this entry in the others."""
        if not isinstance(other, Entry):
            other = real_entry(self.real.f.constant(DOUBLE, other), self.is_complex)
        return other.map(condition.select, self)


def real_entry(x: IRValue, is_complex: bool = False) -> Entry:
    """Return a real number as an entry, with an imaginary part of 0 if `is_complex`."""
    return Entry((x, x.f.constant(x.type, 0)) if is_complex else (x,))


def join_parts(entries: Sequence[Entry]) -> list[IRValue]:
    """Return the parts of some entries in one list, as a loop or a branch carries them."""
    return [part for x in entries for part in x.parts]


def split_parts(parts: Sequence[IRValue], is_complex: bool) -> list[Entry]:
    """Undo `join_parts`."""
    step = 2 if is_complex else 1
    return [Entry(tuple(parts[i : i + step])) for i in range(0, len(parts), step)]


@final
@dataclass(frozen=True)
class StridedMatrix:
    """A matrix in memory. `m[i, j]` loads or stores an entry. Strides are in bytes."""

    start: IRValue
    rows: IRValue
    columns: IRValue
    row_stride: IRValue
    column_stride: Word
    is_complex: bool
    is_conjugated: bool = False  # whether loads give the conjugate of what memory holds

    @property
    def f(self) -> FunctionBuilder:
        return self.start.f

    @property
    def entry_bytes(self) -> int:
        return 2 * DOUBLE_BYTES if self.is_complex else DOUBLE_BYTES

    def address(self, row: Word, column: Word) -> IRValue:
        return self.start.offset(row * self.row_stride).offset(column * self.column_stride)

    def __getitem__(self, index: tuple[Word, Word]) -> Entry:
        address = self.address(*index)
        offsets = range(0, self.entry_bytes, DOUBLE_BYTES)
        entry = Entry(tuple([address.offset(offset).load(DOUBLE) for offset in offsets]))
        return entry.conj() if self.is_conjugated else entry

    def __setitem__(self, index: tuple[Word, Word], value: Entry | IRValue | float) -> None:
        """Store an entry, or a real number. A vector goes to neighbouring columns."""
        if not isinstance(value, Entry):
            number = value if isinstance(value, IRValue) else self.f.constant(DOUBLE, value)
            value = real_entry(number, self.is_complex)
        address = self.address(*index)
        lanes = value.real.type.lanes
        if lanes > 1 and self.is_complex:
            real, imag = value.parts
            interleaved = [i + part * lanes for i in range(lanes) for part in range(2)]
            address.store(real.shuffle(interleaved, imag))
            return
        for i, part in enumerate(value.parts):
            address.offset(i * DOUBLE_BYTES).store(part)

    def vector(self, row: Word, column: Word, lanes: int = BLOCK) -> Entry:
        """Load neighbouring entries of a contiguous row."""
        address = self.address(row, column)
        if not self.is_complex:
            return Entry((address.load(DOUBLE.with_lanes(lanes)),))
        pairs = address.load(DOUBLE.with_lanes(2 * lanes))
        return Entry(tuple([pairs.shuffle(range(part, 2 * lanes, 2)) for part in range(2)]))

    def block(self, rows: slice, columns: slice = slice(None)) -> StridedMatrix:
        """Return the part of the matrix in a range of rows and a range of columns."""

        def length(span: slice, whole: IRValue) -> IRValue:
            stop = whole if span.stop is None else as_word(self.f, span.stop)
            return stop - span.start if span.start else stop

        return replace(
            self,
            start=self.address(rows.start or 0, columns.start or 0),
            rows=length(rows, self.rows),
            columns=length(columns, self.columns),
        )

    def transposed(self) -> StridedMatrix:
        return replace(
            self,
            rows=self.columns,
            columns=self.rows,
            row_stride=as_word(self.f, self.column_stride),
            column_stride=self.row_stride,
        )

    def adjoint(self) -> StridedMatrix:
        return replace(self.transposed(), is_conjugated=self.is_complex)

    def upside_down(self) -> StridedMatrix:
        """Return the matrix with its rows in reverse order."""
        return replace(self, start=self.address(self.rows - 1, 0), row_stride=-self.row_stride)

    def reversed(self) -> StridedMatrix:
        """Reverse both the rows and the columns, which makes an upper triangle a lower one."""
        return self.upside_down().transposed().upside_down().transposed()

    def as_real(self) -> StridedMatrix:
        return replace(self, is_complex=False)

    def as_padded(self) -> StridedMatrix:
        """Promise that the rows are contiguous, with room for a multiple of `BLOCK` entries."""
        return replace(self, column_stride=self.entry_bytes)

    def with_any_strides(self) -> StridedMatrix:
        """Forget a known stride, so that one copy of a helper function serves every layout."""
        return replace(self, column_stride=as_word(self.f, self.column_stride))


def as_word(f: FunctionBuilder, x: Word) -> IRValue:
    return x if isinstance(x, IRValue) else f.constant(WORD, x)


def local_matrix(f: FunctionBuilder, rows: int, columns: int, is_complex: bool) -> StridedMatrix:
    """Return a tiny, padded matrix in the function's own frame."""
    entry_bytes = 2 * DOUBLE_BYTES if is_complex else DOUBLE_BYTES
    row_bytes = round_up(columns, BLOCK) * entry_bytes
    return StridedMatrix(
        start=f.alloca(rows * row_bytes),
        rows=as_word(f, rows),
        columns=as_word(f, columns),
        row_stride=as_word(f, row_bytes),
        column_stride=entry_bytes,
        is_complex=is_complex,
    )


def column_indices(first: IRValue) -> IRValue:
    """Return the column of each lane of a vector that starts at the column `first`."""
    return first.f.constant_vector(WORD, range(BLOCK)) + first


@contextlib.contextmanager
def for_range(start: Word, stop: IRValue, step: Word = 1) -> Iterator[IRValue]:
    """Emit a loop over a range that may be empty, and give its index."""
    with stop.f.when(stop > start), stop.f.loop(start, stop, step) as loop:
        yield loop.index


@contextlib.contextmanager
def for_each(matrix: StridedMatrix, lanes: int = 1) -> Iterator[tuple[IRValue, IRValue]]:
    """Emit loops over a matrix that is not empty, and give the index of each entry or vector."""
    with matrix.f.loop(0, matrix.rows) as row, matrix.f.loop(0, matrix.columns, lanes) as column:
        yield row.index, column.index


def accumulate(
    count: IRValue,
    term: Callable[[IRValue], IRValue],
    combine: Callable[[IRValue, IRValue], IRValue] = operator.add,
    lanes: int = 1,
) -> IRValue:
    """Emit a total that starts at 0, of `term(i)` for `i` below `count`, which is at least 1.

    With several `lanes`, each term is a vector for that many indices, and the total is a scalar.
    """
    f = count.f
    with f.loop(0, count, lanes, carried=[f.constant(DOUBLE.with_lanes(lanes), 0)]) as loop:
        loop.carried = [combine(loop.carried[0], term(loop.index))]
    return functools.reduce(combine, map(loop.carried[0].lane, range(lanes)))


def accumulate_entries(
    matrix: StridedMatrix,
    term: Callable[[IRValue, IRValue], IRValue],
    combine: Callable[[IRValue, IRValue], IRValue] = operator.add,
    lanes: int = 1,
) -> IRValue:
    """Like `accumulate`, for `term(i, j)` at each entry or vector of a matrix."""
    row_total = lambda i: accumulate(matrix.columns, functools.partial(term, i), combine, lanes)
    return accumulate(matrix.rows, row_total, combine)


def copy_padded(target: StridedMatrix, source: StridedMatrix) -> None:
    with for_each(source, BLOCK) as (i, j):
        target[i, j] = source.vector(i, j)


def clear_padding(matrix: StridedMatrix) -> None:
    """Set the padding of each row to 0, since stale bytes could be slow subnormal numbers."""
    first = matrix.columns & -BLOCK
    is_padding = column_indices(first) >= matrix.columns
    with matrix.f.when(first < matrix.columns), for_range(0, matrix.rows) as i:
        matrix[i, first] = matrix.vector(i, first).replaced_if(is_padding, 0)


def fill_with_nan(matrix: StridedMatrix) -> None:
    with for_each(matrix) as index:
        matrix[index] = math.nan


def outlined(
    is_interruptible: bool,
) -> Callable[[Callable[_Parameters, None]], Callable[_Parameters, None]]:
    """Return a decorator under which an emitter's code becomes a helper function, and is called.

    The emitter's positional arguments that are matrices or `IRValue`s are passed at run time. A
    module holds a copy of the helper for each value of the other arguments. Only a helper that
    `is_interruptible` may call `interrupts.spend` or another such helper.
    """

    def decorate(emit: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
        @functools.wraps(emit)
        def call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> None:
            passed: list[IRValue] = []
            signature = _map_run_time_values(passed.append, (*arguments, *options.items()))
            digest = hashlib.blake2b(repr(signature).encode(), digest_size=8).hexdigest()
            name = f"{emit.__name__}.{digest}"

            def body(*parameters: IRValue) -> None:
                remaining = iter(parameters)
                emit(*_map_run_time_values(lambda _: next(remaining), arguments), **options)

            if is_interruptible:
                interrupts.call_interruptible(passed[0].f, name, body, *passed)
            else:
                passed[0].f.call_outlined(name, body, *passed)

        return call

    return decorate


def _map_run_time_values(function: Callable[[IRValue], Any], x: Any) -> Any:
    """Apply a function to each `IRValue` in some nested tuples and matrices."""
    if isinstance(x, IRValue):
        return function(x)
    if isinstance(x, StridedMatrix):
        return StridedMatrix(*_map_run_time_values(function, tuple(vars(x).values())))
    if isinstance(x, tuple):
        items = [_map_run_time_values(function, item) for item in x]
        return tuple(items) if type(x) is tuple else type(x)(*items)
    return x


# The rest reads the operands of a routine, which `ir/factorizations.py` describes.


def library_function(f: FunctionBuilder) -> IRValue:
    """Return the pointer to the function of BLAS or LAPACK that the routine was given."""
    _, function = f.operands(_FIRST_ARRAY)
    return function


def share(f: FunctionBuilder, name: str) -> IRValue:
    """Load one field of the routine's `StackShares`."""
    (table,) = f.operands(1)
    return table.word(StackShares._fields.index(name)).load(WORD)


def task_items(f: FunctionBuilder) -> tuple[IRValue, IRValue]:
    """Return the start and the stop of this task's range of items, which is never empty."""
    start = f.task * share(f, "items_per_task")
    return start, (start + share(f, "items_per_task")).at_most(share(f, "items"))


def stacks(
    f: FunctionBuilder, count: int, is_complex: bool
) -> Callable[[IRValue], list[StridedMatrix]]:
    """Return a function that gives the matrix at an index, from each of the routine's arrays."""
    table, _, *addresses = f.operands(_FIRST_ARRAY + count)
    firsts = []
    for position, address in enumerate(addresses):
        layout = table.word(len(StackShares._fields) + position * len(StackLayout._fields))
        fields = {name: layout.word(i).load(WORD) for i, name in enumerate(StackLayout._fields)}
        start = address.offset(f.thread * fields.pop("thread_stride"))
        matrix_stride = fields.pop("matrix_stride")
        matrix = StridedMatrix(start, is_complex=is_complex, is_conjugated=False, **fields)
        firsts.append((matrix, matrix_stride))
    return lambda index: [replace(x, start=x.start.offset(index * step)) for x, step in firsts]
