"""Lazy arrays: each is an expression for the element at an index, and is stored only when needed.

The leaves of an expression are literals, loads and functions of the index. A leaf that varies has a
stride for each axis of the array. So slicing, transposing or broadcasting only changes offsets and
strides, and fusing two ops only nests their expressions. A *view* is a lazy array that is one
strided load, and so is already in memory. A load's offset and strides are in bytes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, final

import numpy as np

from unified_api.backends.native.ir.constants import may_be_users, without_repeats
from unified_api.backends.native.ir.operations import CYCLES
from unified_api.core import DType, Ints, dtypes
from unified_api.ops.indexing.subscripts import Window

# The largest magnitude of an "index". It is far enough from int64's limits that sums cannot wrap.
MAX_INDEX = 1 << 48


@final
@dataclass(eq=False, slots=True)
class MemoryBuffer:
    """A block of memory: a temporary, a constant, an array of the call, or a loop's current row."""

    size: int  # in bytes
    owner: object = None  # for a temporary, the block of steps that allocated it
    constant: np.ndarray | None = None  # for a constant, its data
    may_be_users: bool = False  # whether a constant may hold the user's data
    row_of: LazyArray | None = None  # for a loop's current row, the view that the loop goes through
    # For a *pointer*, which stands for other memory in each iteration of a loop, its first memory.
    first_target: MemoryBuffer | None = None
    alias_of: MemoryBuffer | None = None  # a buffer whose memory it uses in place of its own
    alias_offset: int = 0  # where it starts within `alias_of`

    @property
    def moves(self) -> bool:
        """Whether it has no memory of its own, and a loop changes its address."""
        return bool(self.row_of or self.first_target)

    def root(self) -> MemoryBuffer:
        """Return the buffer that really has the memory, at the end of the chain of aliases."""
        root = self
        while parent := root.alias_of:
            if parent.alias_of:  # skipping a link, as in union-find, keeps long chains cheap
                root.alias_offset += parent.alias_offset
                root.alias_of = parent.alias_of
            root = root.alias_of or parent
        return root

    def start(self) -> int:
        """Return where this buffer starts within its `root`."""
        offset = 0
        buffer = self
        while buffer.alias_of:
            offset += buffer.alias_offset
            buffer = buffer.alias_of
        return offset


@final
class Expr:
    """One node of an expression. Its *position* is `offset + sum(index * strides)`.

    `op` is one of the scalar `OPERATIONS`, which applies to the `arguments`, or one of these:

    - "literal" is the number whose bytes are in `literal`.
    - "load" reads `buffer` at its position. If it has an argument it is *indirect*, and adds that
      value to the address, as in a gather.
    - "index" is its position, as an int64.
    - "in_range" says whether `0 <= position < count`.
    - "likely" is its argument, a boolean that is expected to be true.
    - "piecewise" is like "where", but the loads of the side that is not chosen may be out of
      bounds, and so must not run. Its condition is an "in_range" or a "likely".

    `node_count` and `cycles` are the size and the estimated cost of the whole expression, and
    `has_pieces` says whether any part of it is "piecewise".
    """

    __slots__ = (
        "arguments",
        "buffer",
        "count",
        "cycles",
        "dtype",
        "has_pieces",
        "literal",
        "node_count",
        "offset",
        "op",
        "strides",
    )

    def __init__(
        self,
        op: str,
        dtype: DType,
        arguments: Sequence[Expr] = (),
        *,
        buffer: MemoryBuffer | None = None,
        offset: int = 0,
        strides: Ints = (),
        literal: bytes | None = None,
        count: int = 0,
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.arguments = arguments
        self.buffer = buffer
        self.offset = offset
        self.strides = strides
        self.literal = literal
        self.count = count
        self.node_count = 1
        self.cycles = CYCLES[op]
        self.has_pieces = False
        for argument in set(arguments):
            self.node_count += argument.node_count
            self.cycles += argument.cycles
            self.has_pieces |= argument.has_pieces
        if op == "piecewise":  # most elements are computed by code that has only one of the sides
            _, if_true, if_false = arguments
            self.cycles = CYCLES[op] + max(if_true.cycles, if_false.cycles)
            self.has_pieces = True

    def loads(self) -> Iterator[Expr]:
        """Yield every load in the expression, perhaps more than once."""
        if self.buffer:
            yield self
        for argument in dict.fromkeys(self.arguments):
            yield from argument.loads()

    def replacing(self, replacements: dict[Expr, Expr]) -> Expr:
        """Return the expression with some nodes replaced. Rewritten nodes join `replacements`."""
        if self.arguments and self not in replacements:
            arguments = [x.replacing(replacements) for x in self.arguments]
            replacements[self] = Expr(
                self.op,
                self.dtype,
                arguments,
                buffer=self.buffer,
                offset=self.offset,
                strides=self.strides,
            )
        return replacements.get(self, self)

    def strided_nodes(self) -> Iterator[Expr]:
        """Yield every node that has a position, perhaps more than once."""
        if self.op in _STRIDED_OPS:
            yield self
        for argument in dict.fromkeys(self.arguments):
            yield from argument.strided_nodes()


_STRIDED_OPS = ("load", "index", "in_range")

# Takes the strides of a node, and returns what to add to its offset, and its new strides.
Reindexer: TypeAlias = Callable[[Ints], tuple[int, Sequence[int]]]


def _reindexed(expr: Expr, shape: Ints, reindex: Reindexer, done: dict[Expr, Expr]) -> Expr:
    """Rewrite every position in an expression, and drop the pieces that lie outside the result.

    `shape` is the shape of the result. `done` keeps common subexpressions shared.
    """
    if expr.literal is not None:
        return expr
    if expr in done:
        return done[expr]
    if expr.op == "piecewise":
        condition, if_true, if_false = expr.arguments
        decided = _reindexed(condition, shape, reindex, done).literal
        if decided is not None:
            return _reindexed(if_true if any(decided) else if_false, shape, reindex, done)
    arguments = [_reindexed(x, shape, reindex, done) for x in expr.arguments]
    if expr.op not in _STRIDED_OPS:
        result = Expr(expr.op, expr.dtype, arguments)
    else:
        shift, new_strides = reindex(expr.strides)
        offset = expr.offset + shift
        strides = tuple([step if n > 1 else 0 for n, step in zip(shape, new_strides, strict=True)])
        if expr.op == "index":
            result = index_array(shape, offset, strides).expr
        elif expr.op == "in_range":
            result = in_range(shape, offset, strides, expr.count).expr
        else:
            result = Expr(
                "load", expr.dtype, arguments, buffer=expr.buffer, offset=offset, strides=strides
            )
    done[expr] = result
    return result


class LazyArray(NamedTuple):
    """An expression over a shape. Every stride along an axis of size 1 is 0."""

    shape: Ints
    expr: Expr

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_literal(self) -> bool:
        """Whether every element is one number that is known at compile time."""
        return self.expr.literal is not None

    @property
    def is_view(self) -> bool:
        """Whether it is a single strided load, and so is already in memory."""
        return self.expr.buffer is not None and not self.expr.arguments

    @property
    def is_computed(self) -> bool:
        """Whether it is neither a literal nor a view, so that each use of it costs work."""
        return not (self.is_literal or self.is_view)

    @property
    def is_index(self) -> bool:
        """Whether it is a linear function of the index, as `arange` is, and so needs no memory."""
        return self.expr.op == "index"

    @property
    def buffer(self) -> MemoryBuffer:
        """The buffer of a view."""
        assert self.expr.buffer
        return self.expr.buffer

    @property
    def strides(self) -> Ints:
        """The strides of a view."""
        return self.expr.strides

    @property
    def is_whole_buffer(self) -> bool:
        """Whether it is a view of all of a buffer, in row-major order."""
        itemsize = self.dtype.itemsize
        return (
            self.is_view
            and self.buffer.size == self.size * itemsize
            and self.expr.offset == 0
            and self.strides == dense_strides(self.shape, itemsize)
        )

    def in_buffer(self, buffer: MemoryBuffer) -> LazyArray:
        """Return the view that has this view's layout, in another buffer."""
        return strided_view(buffer, self.shape, self.dtype, self.strides, self.expr.offset)

    def footprint(self, load: Expr) -> int:
        """Return how many different elements one of this array's loads may read."""
        return self.size if load.arguments else footprint(self.shape, load.strides)

    def reindexed(self, shape: Sequence[int], reindex: Reindexer) -> LazyArray:
        """Return an array of another shape, whose positions `reindex` has rewritten."""
        shape = tuple(shape)
        return LazyArray(shape, _reindexed(self.expr, shape, reindex, {}))

    def broadcast(self, shape: Ints) -> LazyArray:
        if shape == self.shape:
            return self
        added = (0,) * (len(shape) - len(self.shape))
        return self.reindexed(shape, lambda old: (0, added + old))

    def with_trailing_axes(self, sizes: Ints) -> LazyArray:
        """Return the array repeated along new last axes of the given sizes."""
        added = (0,) * len(sizes)
        return self.reindexed((*self.shape, *sizes), lambda old: (0, old + added))

    def permuted(self, axes: Sequence[int]) -> LazyArray:
        """Return the array with these axes, in this order. An axis left out is read at index 0."""
        if tuple(axes) == tuple(range(len(self.shape))):
            return self
        shape = [self.shape[i] for i in axes]
        return self.reindexed(shape, lambda old: (0, [old[i] for i in axes]))

    def transposed(self) -> LazyArray:
        """Return the array with its last two axes swapped."""
        rank = len(self.shape)
        return self.permuted((*range(rank - 2), rank - 1, rank - 2))

    def squeezed(self) -> LazyArray:
        return self.permuted([axis for axis, n in enumerate(self.shape) if n != 1])

    def sliced(self, window: Window) -> LazyArray:
        """Index the first axes, each by an integer or by a range `(start, count, step)`."""
        starts = [x if isinstance(x, int) else x[0] for x in window]
        ranges = {axis: x for axis, x in enumerate(window) if not isinstance(x, int)}

        def reindex(old: Ints) -> tuple[int, list[int]]:
            shift = sum([start * stride for start, stride in zip(starts, old)])
            strides = [old[axis] * step for axis, (_, _, step) in ranges.items()]
            return shift, [*strides, *old[len(window) :]]

        counts = [count for _, count, _ in ranges.values()]
        return self.reindexed([*counts, *self.shape[len(window) :]], reindex)

    def narrowed(self, axis: int, start: int, count: int) -> LazyArray:
        """Return `count` consecutive entries along one axis."""
        untouched = [(0, n, 1) for n in self.shape[:axis]]
        return self.sliced((*untouched, (start, count, 1)))

    def reshaped(self, shape: Ints) -> LazyArray | None:
        """Return the array in another shape, or `None` if strides cannot express that."""
        if shape == self.shape:
            return self
        new_strides = {
            node.strides: _reshaped_strides(self.shape, node.strides, shape)
            for node in self.expr.strided_nodes()
        }
        if None in new_strides.values():
            return None
        return self.reindexed(shape, lambda old: (0, new_strides[old] or ()))


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Ints, itemsize: int) -> Ints:
    """Return the strides of row-major order, with 0 for each axis of size 1."""
    return tuple(
        [math.prod(shape[i + 1 :]) * itemsize if n > 1 else 0 for i, n in enumerate(shape)]
    )


@functools.lru_cache(maxsize=1024)
def _reshaped_strides(old_shape: Ints, old_strides: Ints, new_shape: Ints) -> Ints | None:
    """Return the strides that visit the same elements in the same order, if there are any."""
    # Merge neighbouring axes into runs that have one stride. Each is a length and that stride.
    runs: list[tuple[int, int]] = []
    for n, stride in zip(old_shape, old_strides):
        if runs and runs[-1][1] == n * stride:
            outer_length, _ = runs.pop()
            runs.append((outer_length * n, stride))
        elif n != 1:
            runs.append((n, stride))
    # Cut the new axes out of the runs, innermost first. No axis may straddle two runs.
    new_strides = []
    length, stride = 1, 0
    for n in reversed(new_shape):
        if length == 1 and n != 1:
            length, stride = runs.pop()
        if length % n:
            return None
        new_strides.append(stride)
        length //= n
        stride *= n
    return tuple(reversed(new_strides))


def footprint(shape: Ints, strides: Ints) -> int:
    """Return the number of elements, leaving out the axes along which they only repeat."""
    return math.prod([n for n, stride in zip(shape, strides) if stride])


def span_bytes(shape: Ints, strides: Ints) -> int:
    """Return the distance from the start of the first element to the start of the last."""
    return sum([(n - 1) * stride for n, stride in zip(shape, strides)])


def extent(shape: Ints, offset: int, strides: Ints) -> tuple[int, int]:
    """Return the least and the greatest value of `offset + sum(index * strides)`."""
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides)]
    backward = sum([reach for reach in reaches if reach < 0])
    return offset + backward, offset + sum(reaches) - backward


def index_array(shape: Ints, offset: int, strides: Ints) -> LazyArray:
    """Return the int64 array `offset + sum(index * strides)`."""
    if not any(strides):
        return literal(offset, dtypes.int64, shape)
    return LazyArray(shape, Expr("index", dtypes.int64, offset=offset, strides=strides))


def in_range(shape: Ints, offset: int, strides: Ints, count: int) -> LazyArray:
    """Return the boolean array `0 <= offset + sum(index * strides) < count`."""
    least, greatest = extent(shape, offset, strides)
    if least >= 0 and greatest < count:
        return literal(True, dtypes.bool, shape)
    if greatest < 0 or least >= count:
        return literal(False, dtypes.bool, shape)
    test = Expr("in_range", dtypes.bool, offset=offset, strides=strides, count=count)
    return LazyArray(shape, test)


def strided_view(
    buffer: MemoryBuffer, shape: Ints, dtype: DType, strides: Ints, offset: int = 0
) -> LazyArray:
    return LazyArray(shape, Expr("load", dtype, buffer=buffer, offset=offset, strides=strides))


def new_array(shape: Ints, dtype: DType, owner: object = None) -> LazyArray:
    """Return a row-major view of a new buffer, which nothing has written yet."""
    buffer = MemoryBuffer(math.prod(shape) * dtype.itemsize, owner)
    return strided_view(buffer, shape, dtype, dense_strides(shape, dtype.itemsize))


def literal(number: object, dtype: DType, shape: Ints = ()) -> LazyArray:
    """Return an array that is `number` everywhere, and takes no memory."""
    return LazyArray(shape, Expr("literal", dtype, literal=np.array(number, dtype).tobytes()))


def constant_view(array: np.ndarray, is_from_user: bool = False) -> LazyArray:
    """Return a view of a NumPy array, which is copied first unless it is in row-major order.

    The array is written to the cache on disk, unless it may come from the user's data.
    """
    array = np.asarray(array, order="C")
    buffer = MemoryBuffer(array.nbytes, constant=array, may_be_users=is_from_user)
    strides = dense_strides(array.shape, array.itemsize)
    return strided_view(buffer, array.shape, array.dtype, strides)


def constant(array: np.ndarray) -> LazyArray:
    """Return a NumPy array as a literal or an index if it is one, and else as a view.

    An array that NumPy has broadcast is not expanded.
    """
    if not array.size:
        return literal(0, array.dtype, array.shape)
    distinct = without_repeats(array)
    bits = distinct.reshape(-1, 1).view(np.uint8)
    # Comparing the two ends first spares most arrays a pass over all their elements.
    if (bits[-1] == bits[0]).all() and (bits == bits[0]).all():
        return literal(distinct.flat[0], array.dtype, array.shape)
    result = _as_index(distinct)
    if not result:
        result = constant_view(distinct, is_from_user=may_be_users(array))
    return result.broadcast(array.shape)


def _as_index(array: np.ndarray) -> LazyArray | None:
    """Return an int64 array as a linear function of its index, or `None` if it is not one."""
    if array.dtype != dtypes.int64:
        return None
    first = int(array.flat[0])
    neighbours = dense_strides(array.shape, 1)  # of the first element, along each axis
    strides = tuple([int(array.flat[i]) - first for i in neighbours])
    ends_right = array.flat[-1] == first + span_bytes(array.shape, strides)
    if not ends_right or max(map(abs, extent(array.shape, first, strides))) > MAX_INDEX:
        return None
    for axis, (n, stride) in enumerate(zip(array.shape, strides)):
        if n > 1 and (np.diff(array, axis=axis) != stride).any():
            return None
    return index_array(array.shape, first, strides)


def pointwise(op: str, *operands: LazyArray | float, dtype: DType | None = None) -> LazyArray:
    """Apply one of the scalar `OPERATIONS` to arrays of one shape.

    Python numbers take the dtype of the last array. So does the result, unless `dtype` is given.
    """
    last = next(x for x in reversed(operands) if isinstance(x, LazyArray))
    arrays = [x if isinstance(x, LazyArray) else literal(x, last.dtype) for x in operands]
    return LazyArray(last.shape, Expr(op, dtype or last.dtype, [x.expr for x in arrays]))


def cast(x: LazyArray, dtype: DType) -> LazyArray:
    return x if x.dtype == dtype else pointwise("astype", x, dtype=dtype)
