"""The loop IR, which is all that the scheduler and the code generator share.

A kernel is a box of indices, values computed at each, and stores. It names its memory by operand
numbers, so equal kernels are equal tuples and share their code.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unified_api.core import DType, Ints, dtypes


def _operations(kinds: str, cycles: int, names: str) -> dict[str, tuple[str, int]]:
    return dict.fromkeys(names.split(), (kinds, cycles))


_LIBM = "tan asin acos atan atan2 sinh cosh asinh acosh atanh log2 log10 hypot erfc nextafter"
# For each operation, the kinds of dtype that it takes, and roughly the cycles for one vector.
OPERATIONS = {
    **_operations("biuf", 1, "astype where equal not_equal less less_equal maximum minimum"),
    **_operations("iuf", 1, "add subtract multiply negative abs clamp"),
    **_operations("biu", 1, "bitwise_and bitwise_or bitwise_xor bitwise_invert"),
    **_operations("iu", 2, "bitwise_left_shift bitwise_right_shift"),
    **_operations("f", 1, "floor ceil trunc round copysign signbit"),
    **_operations("f", 5, "divide sqrt"),
    **_operations("f", 16, "exp expm1 log log1p"),
    **_operations("f", 28, "tanh tanh_slope sin cos erf ndtr pow"),
    **_operations("iu", 60, "floor_divide"),
    **_operations("iuf", 100, "remainder"),
    **_operations("f", 200, _LIBM),
}
SHORT_RUN = 32  # terms that a sum adds one after another, before their rounding errors pile up
COMPUTED = dtypes.BITS | {dtypes.float32, dtypes.float64}  # the others are only moved


def cycles(op: str) -> int:
    return OPERATIONS[op][1] if op in OPERATIONS else int(op == "load")


def identity(combine: str, dtype: DType) -> float:
    """What a reduction of nothing gives."""
    if combine not in ("maximum", "minimum"):
        return int(combine == "multiply")
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min if combine == "maximum" else np.iinfo(dtype).max)
    lowest, highest = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    return lowest if combine == "maximum" else highest


class Access(NamedTuple):
    """A place for each index, in bytes from an operand."""

    operand: int
    offset: int
    strides: Ints

    @property
    def axes(self) -> int:
        """A bit for each axis along which it moves."""
        return sum(1 << axis for axis, stride in enumerate(self.strides) if stride)

    def text(self, dtype: DType, extra: int | None) -> str:
        steps = [stride // dtype.itemsize for stride in self.strides]
        terms = [f"{n}*" * (n != 1) + f"i{axis}" for axis, n in enumerate(steps) if n]
        terms += [str(self.offset // dtype.itemsize)] * bool(self.offset)
        return f"m{self.operand}[{' + '.join(terms + [f'v{extra}'] * (extra is not None)) or 0}]"


class Instruction(NamedTuple):
    """An operation on earlier values, a "literal" of some bytes, or a "load".

    The argument of a load, if it has one, is an offset that comes from data.
    """

    op: str
    dtype: DType
    arguments: Ints
    data: Access | bytes | None = None

    def __str__(self) -> str:
        if isinstance(self.data, Access):
            return self.data.text(self.dtype, *self.arguments or [None])
        if isinstance(self.data, bytes):
            return str(np.frombuffer(self.data, self.dtype)[0])
        return f"{self.op}({', '.join(f'v{x}' for x in self.arguments)})"


class Store(NamedTuple):
    """A value goes to its target: in place of what is there, or by `combine` together with it.

    One that `reduces` starts from the identity. One with a `shift` goes that much further.
    """

    value: int
    target: Access
    dtype: DType
    running: DType  # in which it is combined
    combine: str = ""
    reduces: bool = False
    shift: int | None = None
    # The rest is filled in with the order of the loops.
    level: int = 0  # how many loops are around it; a total stays in registers through the others
    updates: bool = False  # it combines with memory
    long: bool = False  # a sum that goes in short runs, whose totals it adds with more precision
    by_task: int = 0  # bytes between the totals that tasks keep apart
    by_lane: bool = False  # each lane keeps a total apart


class Kernel(NamedTuple):
    """If it is `in_place`, a store may go where a load at the same index came from."""

    dims: Ints
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    operands: int
    in_place: bool

    def accesses(self) -> Iterator[tuple[Access, DType]]:
        yield from ((x.data, x.dtype) for x in self.instructions if isinstance(x.data, Access))
        yield from ((store.target, store.dtype) for store in self.stores)

    def axes(self) -> list[int]:
        """For each value, a bit for each axis along which it varies."""
        found: list[int] = []
        for _, _, arguments, data in self.instructions:
            axes = data.axes if isinstance(data, Access) else 0
            for x in arguments:
                axes |= found[x]
            found.append(axes)
        return found

    def along(self, axes: Ints, dims: Ints) -> "Kernel":
        """The same with just these axes, in this order and of these sizes."""

        def moved(access: Access) -> Access:
            return Access(access.operand, access.offset, tuple([access.strides[i] for i in axes]))

        values = [
            x._replace(data=moved(x.data)) if isinstance(x.data, Access) else x
            for x in self.instructions
        ]
        stores = [store._replace(target=moved(store.target)) for store in self.stores]
        return self._replace(dims=dims, instructions=tuple(values), stores=tuple(stores))


class Loops(NamedTuple):
    """A kernel whose axes are loops, outermost first. Its tasks share out one of them."""

    kernel: Kernel
    vector: int  # the axis that is taken so many lanes at a time, or -1
    lanes: int
    tasks: int = 1
    split: int = -1  # the axis that they share
    is_hot: bool = False  # whether it runs often enough to repay longer code

    def lines(self) -> Iterator[str]:
        kernel, levels = self.kernel, [axes.bit_length() for axes in self.kernel.axes()]
        for level in range(len(kernel.dims) + 1):
            for index, x in enumerate(kernel.instructions):
                if levels[index] == level:
                    yield f"{'  ' * level}v{index} = {x}"
            if level < len(kernel.dims):
                lanes = f", {self.lanes} at a time" * (level == self.vector)
                tasks = f", in {self.tasks} tasks" * (level == self.split)
                yield f"{'  ' * level}for i{level} < {kernel.dims[level]}{lanes}{tasks}:"
        for store in kernel.stores:
            sign = {"add": "+", "multiply": "*"}.get(store.combine, store.combine)
            target = store.target.text(store.dtype, store.shift)
            yield f"{'  ' * len(kernel.dims)}{target} {sign}= v{store.value}"


class Tile(NamedTuple):
    """The part of a product that the registers hold."""

    dtype: DType
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class Tiling(NamedTuple):
    """The words that describe a product to its routine. Strides and places are in bytes."""

    m: int
    n: int
    k: int
    row_block: int  # a task takes so many rows and columns of the result
    column_block: int
    depth: int  # and so much of `k` at a time
    width: int  # and of its columns
    row_blocks: int
    blocks: int  # in one matrix of a stack
    b_row: int
    b_column: int
    c_row: int
    packs_b: int
    unpacked: int  # the first column that is packed one element at a time
    a_packed: int  # where in the scratch memory, if at all
    scratch: int  # for each thread
    # Where tables of offsets follow these words.
    a_batches: int
    b_batches: int
    a_rows: int
    a_columns: int
    packed_columns: int
