"""The loop IR: nested loops around straight-line code that loads, computes and stores.

A nest refers to memory only by operand number, and to a value by the position of its instruction.
So nests that do the same thing to different buffers are equal tuples, and share their machine code.

An *axis mask* is an integer with bit `i` set for axis `i`. The *depth* of a piece of code is the
number of loops around it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from unified_api.core import DType, Ints

NO_AXIS = -1  # less than every axis and every depth, which comparisons rely on
# A long sum adds this many terms in a row, and then starts afresh, before rounding errors pile up.
SUM_CHUNK = 32


def axis_mask(strides: Ints) -> int:
    """Return the mask of the axes whose stride is not 0."""
    return sum(1 << axis for axis, stride in enumerate(strides) if stride)


class Access(NamedTuple):
    """The address `operand + offset + sum(index[i] * strides[i])`, in bytes."""

    operand: int
    offset: int
    strides: Ints

    @property
    def depth(self) -> int:
        """The least depth at which the address is known."""
        return axis_mask(self.strides).bit_length()


class IndexFormula(NamedTuple):
    """The position `offset + sum(index[i] * strides[i])` of an "index" or an "in_range"."""

    offset: int
    strides: Ints
    limit: int = 0  # an "in_range" says whether `0 <= position < limit`


class Instruction(NamedTuple):
    """One value of a nest: an operation on earlier values, or a leaf with its `data`.

    The ops are those of a lazy array's `Expr`, except that a "piecewise" has become a "where" of
    masked loads. A "load" that has an argument is *indirect*: the argument is a further offset in
    bytes, which is computed from data, as in a gather. A "masked_load" has a boolean as one more,
    last argument. Where that is false it gives 0, and does not touch memory.
    """

    op: str
    dtype: DType
    arguments: Ints
    data: Access | IndexFormula | bytes | None = None

    @property
    def indirect_offset(self) -> int | None:
        """For an indirect load, the value that is added to its address."""
        offsets = self.arguments[:-1] if self.op == "masked_load" else self.arguments
        return offsets[0] if offsets and isinstance(self.data, Access) else None


class Store(NamedTuple):
    """A write of one of the nest's values to memory: an assignment, a reduction or a scatter."""

    value: int  # the position of the instruction whose result is written
    target: Access
    dtype: DType  # the dtype in memory
    accumulator_dtype: DType  # the dtype in which a reduction keeps its running total
    combine: str = ""  # the operation that merges the value into the target; empty to overwrite
    reduces: bool = False  # whether the total starts from the identity, and not from memory
    indirect_offset: int | None = None  # for a scatter, the value that is added to the address

    # Loop planning fills in the fields below, once the order of the loops is known.
    depth: int = 0  # where the write happens; a total stays in registers through the deeper loops
    reads_target: bool = False  # whether the write combines with what memory already holds
    is_long_sum: bool = False  # whether to add chunks of `SUM_CHUNK` terms with extra precision
    task_stride: int = 0  # if each task writes its own partial totals, the bytes between them
    per_lane: bool = False  # whether each vector lane writes its own partial total


class LoopNest(NamedTuple):
    """What is computed and stored at each index of the shape `dims`."""

    dims: Ints
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    operand_count: int
    in_place: bool  # whether a store may overwrite what a load at the same index has read

    @property
    def rank(self) -> int:
        return len(self.dims)

    def accesses(self) -> Iterator[tuple[Access, DType]]:
        """Yield the address and dtype of every load, and then of every store."""
        for instruction in self.instructions:
            if isinstance(instruction.data, Access):
                yield instruction.data, instruction.dtype
        for store in self.stores:
            yield store.target, store.dtype

    def all_strides(self) -> list[Ints]:
        """Return the distinct strides of the loads, the stores and the functions of the index."""
        strided = [x.data for x in self.instructions if isinstance(x.data, Access | IndexFormula)]
        strided += [store.target for store in self.stores]
        return list(dict.fromkeys([x.strides for x in strided]))

    def axis_masks(self) -> list[int]:
        """Return, for each value, the mask of the axes along which it varies."""
        masks: list[int] = []
        for _, _, arguments, data in self.instructions:
            mask = axis_mask(data.strides) if isinstance(data, Access | IndexFormula) else 0
            for argument in arguments:
                mask |= masks[argument]
            masks.append(mask)
        return masks

    def depths(self) -> list[int]:
        """Return, for each value, the least depth at which it can be computed."""
        return [mask.bit_length() for mask in self.axis_masks()]

    def with_axes(self, axes: Ints, dims: Ints, steps: Ints = ()) -> LoopNest:
        """Return this nest with only the given axes, in that order and with the sizes `dims`.

        An axis may come twice. `steps`, if given, has how many entries each new axis advances by.
        """
        steps = steps or (1,) * len(axes)

        def reordered(x: _Strided) -> _Strided:
            strides = tuple([x.strides[i] * step for i, step in zip(axes, steps)])
            return x._replace(strides=strides)  # type: ignore[return-value]

        instructions = [
            x._replace(data=reordered(x.data)) if isinstance(x.data, Access | IndexFormula) else x
            for x in self.instructions
        ]
        stores = [store._replace(target=reordered(store.target)) for store in self.stores]
        return self._replace(dims=dims, instructions=tuple(instructions), stores=tuple(stores))


_Strided = TypeVar("_Strided", bound=Access | IndexFormula)


class Interior(NamedTuple):
    """A simpler body for the innermost loop, for the iterations that are far from any edge.

    It may run while that loop's index is from `start` to just below `stop`, if each of the
    `assumptions` holds. An assumption is the number of a boolean that is computed outside the loop,
    and the value that it must have.
    """

    start: int
    stop: int
    assumptions: tuple[tuple[int, bool], ...]
    # The values to compute, each with its number. An integer stands for the value of that number.
    instructions: tuple[tuple[int, Instruction | int], ...]


class RunTimeBound(NamedTuple):
    """A limit on the innermost loop, at one of the nest's values plus `shift`."""

    value: int
    shift: int
    is_stop: bool  # whether the loop may stop at the limit; otherwise it may start there


class ScheduledNest(NamedTuple):
    """A nest whose axes are in loop order, outermost first, with its vectors and tasks chosen."""

    nest: LoopNest
    vector_axis: int  # the axis that is computed `lanes` elements at a time, or `NO_AXIS`
    lanes: int
    tasks: int = 1
    parallel_axis: int = NO_AXIS  # the axis whose range is divided among the tasks
    is_hot: bool = False  # whether it runs often enough to repay the compile time of longer code
    # The lanes of the narrower vectors that end the innermost loop, if it has a remainder of them.
    tail: Ints = ()
    interior: Interior | None = None
    bounds: tuple[RunTimeBound, ...] = ()  # outside these, the innermost loop would change nothing
