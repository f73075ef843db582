"""Factoring small matrices of doubles in place, where a call of LAPACK would be most of the time.

Each task takes a share of a stack of matrices. Sizes are operands, so one routine serves all.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

from unified_api.backends.native.codegen.builder import DOUBLE, WORD, Function, Operand, Value

_DWARFED = 16.0  # an entry so many times the pivot, in its row, makes a better one


@contextlib.contextmanager
def _each(f: Function, start: Operand, stop: Value) -> Iterator[Value]:
    with f.when(stop > start), f.loop(start, stop) as loop:
        yield loop.index


@contextlib.contextmanager
def _matrices(f: Function) -> Iterator[tuple[Callable[[Value, Value], Value], Value, Value, Value]]:
    """Where a matrix has each entry, its rows and columns, and its place in a stack of scalars."""
    (stack, scalars), (count, tasks, rows, columns) = f.operands(2), f.operands(6, WORD)[2:]
    task = f.parameters[1]
    with _each(f, task * count // tasks, (task + 1) * count // tasks) as index:
        matrix = stack.at(index * rows * columns * 8)
        yield lambda i, j: matrix.at((i * columns + j) * 8), rows, columns, scalars.at(index * 8)


def _largest(
    f: Function, entry: Callable[[Value], Value], start: Value, stop: Value
) -> list[Value]:
    """The index and the magnitude of the largest entry in a range that is not empty."""
    with f.loop(start, stop, 1, start, abs(entry(start).load(DOUBLE))) as search:
        best, largest = search.carried
        size = abs(entry(search.index).load(DOUBLE))
        wins = size > largest
        search.carried = [wins.select(search.index, best), wins.select(size, largest)]
    return search.carried


def _swap(first: Value, second: Value) -> None:
    a, b = first.load(DOUBLE), second.load(DOUBLE)
    first.store(b)
    second.store(a)


def eliminate(f: Function) -> None:
    """`[a, b]` becomes `[u, solve(a, b)]`. Its scalar is the sign of the swaps.

    Each pivot is the largest in its column and nearly so in its row, which is rook pivoting. So the
    scales of neither do any harm. Below each pivot is kept the column that it came from.
    """
    with _matrices(f) as (at, rows, columns, sign):
        sign.store(f.constant(DOUBLE, 1))
        with _each(f, 0, rows - 1) as k:
            with f.loop(0, 1, 1, k) as walk:
                (column,) = walk.carried
                row, size = _largest(f, lambda i: at(i, column), k, rows)
                other, rival = _largest(f, lambda j: at(row, j), k, rows)
                moves = rival > size * _DWARFED
                walk.carried = [moves.select(other, column)]
                walk.index = moves.select(walk.index - 1, walk.index)  # which goes round again
            with f.when(row.differs(k)):
                sign.store(-sign.load(DOUBLE))
                with _each(f, k, columns) as j:
                    _swap(at(k, j), at(row, j))
            with f.when(column.differs(k)):
                sign.store(-sign.load(DOUBLE))
                with _each(f, 0, rows) as i:
                    _swap(at(i, k), at(i, column))
            pivot = at(k, k).load(DOUBLE)
            with f.when(pivot.differs(0)), _each(f, k + 1, rows) as i:
                factor = at(i, k).load(DOUBLE) / pivot
                with _each(f, k + 1, columns) as j:
                    at(i, j).store(at(i, j).load(DOUBLE) - factor * at(k, j).load(DOUBLE))
            at(k + 1, k).store(column)
        with _each(f, 0, rows) as back, _each(f, rows, columns) as j:
            k = rows - 1 - back
            x = at(k, j).load(DOUBLE) / at(k, k).load(DOUBLE)
            at(k, j).store(x)
            with _each(f, 0, k) as i:
                at(i, j).store(at(i, j).load(DOUBLE) - at(i, k).load(DOUBLE) * x)
        with _each(f, 1, rows) as back:
            k = rows - 1 - back
            column = at(k + 1, k).load(WORD)
            with f.when(column.differs(k)), _each(f, rows, columns) as j:
                _swap(at(k, j), at(column, j))


def cholesky(f: Function) -> None:
    """A matrix becomes its lower factor. Its scalar is 0 if that worked, and otherwise NaN."""
    with _matrices(f) as (at, rows, _, status):
        status.store(zero := f.constant(DOUBLE, 0))
        with _each(f, 0, rows) as k:
            pivot = at(k, k).load(DOUBLE)
            with f.when(~((pivot > 0) & (pivot < math.inf))):
                status.store(f.constant(DOUBLE, math.nan))
            at(k, k).store(root := f.intrinsic("sqrt", pivot))
            with _each(f, k + 1, rows) as i:
                at(k, i).store(zero)
                at(i, k).store(factor := at(i, k).load(DOUBLE) / root)
                with _each(f, k + 1, i + 1) as j:
                    at(i, j).store(at(i, j).load(DOUBLE) - factor * at(j, k).load(DOUBLE))
