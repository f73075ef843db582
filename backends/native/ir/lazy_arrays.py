"""Arrays that need not be anywhere: each is a formula for its element at an index.

A formula's loads have a stride for each axis. So slicing, transposing or broadcasting an array only
changes strides, and one that is in memory is just a formula of one load.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, final

import numpy as np

from unified_api.backends.native.ir.loop_nests import cycles
from unified_api.core import DType, Ints
from unified_api.ops.indexing.subscripts import Window


@final
@dataclass(eq=False, slots=True)
class Buffer:
    """Memory: a constant, an argument, a temporary, or the row of one that a loop is at."""

    size: int
    block: object = None  # that made it, if it is a temporary
    constant: np.ndarray | None = None
    rows: Array | None = None
    home: Buffer | None = None  # whose memory it has been given in place of its own

    def root(self) -> Buffer:
        root = self
        while root.home:
            root.home = root.home.home or root.home  # which keeps long chains short
            root = root.home
        return root


@final
class Term:
    """One node of a formula. `size` counts its nodes, and `cycles` what they cost."""

    __slots__ = (
        "arguments", "buffer", "bytes", "cycles", "dtype", "offset", "op", "size", "strides",
    )  # fmt: skip

    def __init__(
        self, op: str, dtype: DType, arguments: Sequence[Term] = (), buffer: Buffer | None = None,
        offset: int = 0, strides: Ints = (), bytes: bytes | None = None,
    ) -> None:  # fmt: skip
        self.op, self.dtype, self.arguments = op, dtype, arguments
        self.buffer, self.offset, self.strides, self.bytes = buffer, offset, strides, bytes
        self.size, self.cycles = 1, cycles(op)
        for x in set(arguments):
            self.size += x.size
            self.cycles += x.cycles

    def loads(self) -> Iterator[Term]:
        if self.buffer:
            yield self
        for x in dict.fromkeys(self.arguments):
            yield from x.loads()


# From the strides of a load: how far its start moves, and its new strides.
Move: TypeAlias = Callable[[Ints], tuple[int, Sequence[int]]]


def _moved(term: Term, move: Move, done: dict[Term, Term]) -> Term:
    if term.bytes is None and term not in done:
        arguments = [_moved(x, move, done) for x in term.arguments]
        shift, strides = move(term.strides) if term.buffer else (0, ())
        done[term] = Term(
            term.op, term.dtype, arguments, term.buffer, term.offset + shift, tuple(strides)
        )
    return done.get(term, term)


class Array(NamedTuple):
    """A formula over a shape. The stride along an axis of size 1 is always 0."""

    shape: Ints
    term: Term

    @property
    def dtype(self) -> DType:
        return self.term.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_view(self) -> bool:
        return self.term.buffer is not None and not self.term.arguments

    @property
    def buffer(self) -> Buffer:
        assert self.term.buffer
        return self.term.buffer

    @property
    def is_whole(self) -> bool:
        """Whether it is all of a buffer, in row-major order."""
        term = self.term
        return (
            self.is_view
            and self.buffer.size == self.size * term.dtype.itemsize
            and ((term.offset, term.strides) == (0, dense(self.shape, term.dtype.itemsize)))
        )

    def footprint(self, load: Term) -> int:
        """How many different elements one of its loads reads."""
        return self.size if load.arguments else footprint(self.shape, load.strides)

    def moved(self, shape: Sequence[int], move: Move) -> Array:
        def tidy(strides: Ints) -> tuple[int, list[int]]:
            shift, new = move(strides)
            return shift, [stride * (n > 1) for n, stride in zip(shape, new, strict=True)]

        return Array(tuple(shape), _moved(self.term, tidy, {}))

    def broadcast(self, shape: Ints) -> Array:
        added = (0,) * (len(shape) - len(self.shape))
        return self if shape == self.shape else self.moved(shape, lambda old: (0, added + old))

    def permuted(self, axes: Sequence[int]) -> Array:
        """Just these axes, in this order. Any other is taken at 0."""
        if tuple(axes) == tuple(range(len(self.shape))):
            return self
        return self.moved([self.shape[i] for i in axes], lambda old: (0, [old[i] for i in axes]))

    def transposed(self) -> Array:
        rank = len(self.shape)
        return self.permuted((*range(rank - 2), rank - 1, rank - 2))

    def squeezed(self) -> Array:
        return self.permuted([axis for axis, n in enumerate(self.shape) if n != 1])

    def sliced(self, window: Window) -> Array:
        ranges = [(axis, *x) for axis, x in enumerate(window) if not isinstance(x, int)]
        starts = [x if isinstance(x, int) else x[0] for x in window]

        def move(old: Ints) -> tuple[int, list[int]]:
            strides = [old[axis] * step for axis, _, _, step in ranges]
            return sum([a * b for a, b in zip(starts, old)]), [*strides, *old[len(window) :]]

        return self.moved([*(x[2] for x in ranges), *self.shape[len(window) :]], move)

    def part(self, axis: int, start: int, count: int) -> Array:
        return self.sliced((*[(0, n, 1) for n in self.shape[:axis]], (start, count, 1)))

    def reshaped(self, shape: Ints) -> Array | None:
        """In another shape, if strides can say so."""
        if shape == self.shape:
            return self
        found = {x.strides: _restrided(self.shape, x.strides, shape) for x in self.term.loads()}
        if None in found.values():
            return None
        return self.moved(shape, lambda old: (0, found[old] or ()))


@functools.lru_cache(maxsize=1024)
def dense(shape: Ints, item: int) -> Ints:
    """The strides of row-major order."""
    return tuple([math.prod(shape[i + 1 :]) * item * (n > 1) for i, n in enumerate(shape)])


@functools.lru_cache(maxsize=1024)
def _restrided(old: Ints, strides: Ints, new: Ints) -> Ints | None:
    runs: list[tuple[int, int]] = []  # lengths and strides, innermost last
    for n, stride in zip(old, strides):
        if runs and runs[-1][1] == n * stride:
            runs[-1] = runs[-1][0] * n, stride
        elif n != 1:
            runs.append((n, stride))
    result, length, stride = [], 1, 0
    for n in reversed(new):
        if length == 1 and n != 1:
            length, stride = runs.pop()
        if length % n:
            return None
        result.append(stride)
        length, stride = length // n, stride * n
    return tuple(reversed(result))


def footprint(shape: Ints, strides: Ints) -> int:
    """The number of elements, leaving out the axes along which they only repeat."""
    return math.prod([n for n, stride in zip(shape, strides) if stride])


def span(shape: Ints, strides: Ints) -> int:
    """The bytes from the first element to the last."""
    return sum([(n - 1) * stride for n, stride in zip(shape, strides)])


def whole(buffer: Buffer, shape: Ints, dtype: DType) -> Array:
    return Array(shape, Term("load", dtype, (), buffer, 0, dense(shape, dtype.itemsize)))


def literal(number: object, dtype: DType, shape: Ints = ()) -> Array:
    return Array(shape, Term("literal", dtype, bytes=np.array(number, dtype).tobytes()))


def in_memory(array: np.ndarray) -> Array:
    array = np.asarray(array, order="C")
    return whole(Buffer(array.nbytes, constant=array), array.shape, array.dtype)


def constant(array: np.ndarray) -> Array:
    """A literal if its elements are all the same. A broadcast stays one."""
    distinct = np.asarray(array[tuple([slice(None if x else 1) for x in array.strides])], order="C")
    bits = distinct.reshape(-1, 1).view(np.uint8)
    if not bits.size or ((bits[-1] == bits[0]).all() and (bits == bits[0]).all()):
        return literal(distinct.flat[0] if bits.size else 0, array.dtype, array.shape)
    return in_memory(distinct).broadcast(array.shape)


def apply(op: str, *operands: Array | float, dtype: DType | None = None) -> Array:
    """An operation on arrays of one shape. Numbers and the result get the last one's dtype."""
    last = next(x for x in reversed(operands) if isinstance(x, Array))
    terms = [(x if isinstance(x, Array) else literal(x, last.dtype)).term for x in operands]
    return Array(last.shape, Term(op, dtype or last.dtype, terms))


def cast(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else apply("astype", x, dtype=dtype)
