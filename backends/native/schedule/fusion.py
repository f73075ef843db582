"""A group of stores that are fused into one loop nest, while that nest is still being built.

The group flattens expressions into numbered values, and gives equal values one number. A load of
something that the group itself stores becomes the stored value, so it never goes through memory.
A piecewise expression becomes a selection between its pieces, whose loads are masked.

A *block* is the list of steps of a program, a branch or a loop's body. While the block is being
built, the group stands in that list. Finishing the block replaces the group by a call of its nest.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias, final

from unified_api.backends.native.ir.lazy_arrays import Expr, MemoryBuffer, extent
from unified_api.backends.native.ir.loop_nests import (
    Access,
    IndexFormula,
    Instruction,
    LoopNest,
    Store,
)
from unified_api.backends.native.ir.steps import ProgramStep, StepOperand
from unified_api.core import DType, Ints, dtypes


class _BufferAccess(NamedTuple):
    """The address of a load or store, in bytes. `to_nest` replaces the buffer by a number."""

    buffer: MemoryBuffer
    offset: int
    strides: Ints
    dtype: DType  # which tells a complex number from its real part, at the same address

    @property
    def layout(self) -> tuple[int, Ints, int]:
        """The offset, strides and item size, which say what bytes it touches at each index."""
        return self.offset, self.strides, self.dtype.itemsize


def _access_of(load: Expr) -> _BufferAccess:
    assert load.buffer
    return _BufferAccess(load.buffer, load.offset, load.strides, load.dtype)


# The op, dtype, arguments and data of an `Instruction`. A plain tuple is quicker to make.
_PendingInstruction: TypeAlias = tuple[
    str, DType, Ints, _BufferAccess | IndexFormula | bytes | None
]
# The conditions under which a piece is chosen: the number of each, and the value that it has there.
_Conditions: TypeAlias = tuple[tuple[int, bool], ...]


class _PendingStore(NamedTuple):
    """A write of one of the group's values to memory, which `to_nest` turns into a `Store`."""

    value: int  # the number of the value that is written
    target: _BufferAccess
    dtype: DType
    combine: str  # the operation that merges the value into the target; empty to overwrite
    reduces: bool  # whether the total starts from the identity, and not from memory
    indirect_offset: int | None  # for a scatter, the number of the value to add to the address

    @property
    def is_assignment(self) -> bool:
        """Whether it simply overwrites its target, being neither a reduction nor a scatter."""
        return not self.combine and self.indirect_offset is None


@final
class FusionGroup(ProgramStep):
    """The stores that share one loop nest over the shape `dims`, and the values that they need.

    `position` is the group's index among the steps of its block.
    """

    def __init__(self, dims: Ints, position: int) -> None:
        self.dims = dims
        self.position = position
        self.max_values = 0  # the largest limit on its size that any of its stores came with
        self.in_place = False  # whether a store may overwrite what a load at its index has read
        # For each buffer, the layout of each load from it, followed by any offset or mask.
        self.reads: dict[MemoryBuffer, set[Hashable]] = {}
        self.writes: dict[MemoryBuffer, None] = {}  # an ordered set
        self.values: dict[_PendingInstruction, int] = {}  # each with its number
        self.stores: list[_PendingStore] = []
        self._assigned: dict[_BufferAccess, int] = {}  # the value that each assignment stores

    def can_forward(self, load: Expr) -> bool:
        """Return whether a load reads just what this group stores at the same index."""
        return not load.arguments and _access_of(load) in self._assigned

    def add(self, value: Expr, target: Expr, combine: str = "", reduces: bool = False) -> None:
        """Add a store of `value` to the address that the load `target` reads.

        `combine` and `reduces` describe a reduction or a scatter, as in `_PendingStore`.
        """
        numbers: dict[Expr, int] = {}
        store = _PendingStore(
            value=self._flatten(value, numbers),
            target=_access_of(target),
            dtype=target.dtype,
            combine=combine,
            reduces=reduces,
            indirect_offset=(
                self._flatten(target.arguments[0], numbers) if target.arguments else None
            ),
        )
        self.stores.append(store)
        self.writes[store.target.buffer] = None
        if store.is_assignment:
            self._assigned[store.target] = store.value

    def _flatten(self, expr: Expr, numbers: dict[Expr, int], conditions: _Conditions = ()) -> int:
        """Add the instructions that compute an expression, and return the number of its value.

        The value is needed only under the `conditions`. `numbers` remembers the number of each
        subexpression that has been added under them.
        """
        if expr in numbers:
            return numbers[expr]
        op = expr.op
        if op == "piecewise":
            test, if_true, if_false = expr.arguments
            holds = self._flatten(test, numbers, conditions)
            first = self._flatten(if_true, {}, (*conditions, (holds, True)))
            second = self._flatten(if_false, {}, (*conditions, (holds, False)))
            numbers[expr] = self._number(("where", expr.dtype, (holds, first, second), None))
            return numbers[expr]
        arguments = tuple([self._flatten(x, numbers, conditions) for x in expr.arguments])
        data: _BufferAccess | IndexFormula | bytes | None = expr.literal
        if op == "load":
            data = _access_of(expr)
            if data in self._assigned and not arguments:
                return self._assigned[data]
            if conditions and not self._stays_in_bounds(expr):
                op = "masked_load"
                arguments += (self._mask(conditions),)
        elif op in ("index", "in_range"):
            data = IndexFormula(expr.offset, expr.strides, expr.count)
        numbers[expr] = self._number((op, expr.dtype, arguments, data))
        return numbers[expr]

    def _stays_in_bounds(self, load: Expr) -> bool:
        """Return whether a load is sure to be within its buffer at every index of the group."""
        assert load.buffer
        if load.arguments:
            return False
        first, last = 0, load.buffer.size - load.dtype.itemsize
        if array := load.buffer.row_of:
            first, last = extent(array.shape[1:], 0, array.strides[1:])
        least, greatest = extent(self.dims, load.offset, load.strides)
        return first <= least and greatest <= last

    def _mask(self, conditions: _Conditions) -> int:
        """Return the number of the boolean that says whether all the conditions are met."""
        *outer, (mask, is_met_if_true) = conditions
        if not is_met_if_true:
            mask = self._number(("bitwise_invert", dtypes.bool, (mask,), None))
        if outer:
            mask = self._number(
                ("bitwise_and", dtypes.bool, (self._mask(tuple(outer)), mask), None)
            )
        return mask

    def _number(self, instruction: _PendingInstruction) -> int:
        """Return the number of an instruction, and add the instruction if it is new."""
        _, _, arguments, data = instruction
        if isinstance(data, _BufferAccess):
            self.reads.setdefault(data.buffer, set()).add((*data.layout, *arguments))
        return self.values.setdefault(instruction, len(self.values))

    def drop_dead_stores(self, is_needed: Callable[[MemoryBuffer], bool]) -> None:
        """Drop the stores to buffers that are not needed, and the values that only they used."""
        kept = [store for store in self.stores if is_needed(store.target.buffer)]
        instructions = list(self.values)
        live = {n for store in kept for n in (store.value, store.indirect_offset) if n is not None}
        for number in reversed(range(len(instructions))):
            if number in live:
                _, _, arguments, _ = instructions[number]
                live.update(arguments)

        self.values = {}
        self.reads = {}
        renumbered: dict[int | None, int] = {}
        for old in sorted(live):
            op, dtype, arguments, data = instructions[old]
            arguments = tuple([renumbered[x] for x in arguments])
            renumbered[old] = self._number((op, dtype, arguments, data))
        self.stores = [
            x._replace(value=renumbered[x.value], indirect_offset=renumbered.get(x.indirect_offset))
            for x in kept
        ]
        self.writes = dict.fromkeys(store.target.buffer for store in kept)

    def may_overwrite(self, old: MemoryBuffer, new: MemoryBuffer) -> bool:
        """Return whether `new`, which this group writes, can share the memory of `old`.

        It can if each element of `old` is read only at the index where it would be overwritten.
        """
        if not self.dims:
            return True  # with no loops, every load comes before the first store
        stores = [store for store in self.stores if store.target.buffer.root() is new]
        if not all(store.is_assignment and store.target.buffer.start() == 0 for store in stores):
            return False
        if any(buffer.root() is old and buffer.start() for buffer in self.reads):
            return False
        loads = {x for buffer, found in self.reads.items() if buffer.root() is old for x in found}
        return loads <= {store.target.layout for store in stores}

    def to_nest(self) -> tuple[LoopNest, list[StepOperand]]:
        """Return the group as a loop nest, and the operands to call that nest with.

        An operand points to the first access of its buffer, and not to the buffer's start, so that
        nests which work on different slices are equal.
        """
        operands: dict[MemoryBuffer, tuple[int, int]] = {}  # the number and offset of each

        def numbered(access: _BufferAccess) -> Access:
            root = access.buffer.root()
            offset = access.buffer.start() + access.offset
            operand, start = operands.setdefault(root, (len(operands), offset))
            return Access(operand, offset - start, access.strides)

        instructions = [
            Instruction(op, dtype, arguments, numbered(x) if isinstance(x, _BufferAccess) else x)
            for op, dtype, arguments, x in self.values
        ]
        stores = [
            Store(
                value=store.value,
                target=numbered(store.target),
                dtype=store.dtype,
                accumulator_dtype=instructions[store.value].dtype,
                combine=store.combine,
                reduces=store.reduces,
                indirect_offset=store.indirect_offset,
            )
            for store in self.stores
        ]
        nest = LoopNest(
            dims=self.dims,
            instructions=tuple(instructions),
            stores=tuple(stores),
            operand_count=len(operands),
            in_place=self.in_place,
        )
        return nest, [(buffer, start) for buffer, (_, start) in operands.items()]
