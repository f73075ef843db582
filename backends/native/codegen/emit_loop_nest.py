"""Emits the code of a scheduled loop nest, already vectorized and with its invariants hoisted.

The *depth* of a piece of code is the number of loops around it, and each value is computed at the
least depth that it can be. A reduction keeps its running total in registers through all the loops
that are deeper than its store.

There is no loop for a remainder. The last vector is shifted back to end where its axis does, as in
Halide's `ShiftInwards`, and so may repeat some lanes of the vector before it. Those lanes are
masked wherever computing them twice would change the result.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias, final

import numpy as np

from unified_api.backends.native.codegen.builder import (
    INT,
    WORD,
    FunctionBuilder,
    IRType,
    IRValue,
    ValueOrNumber,
    type_of,
)
from unified_api.backends.native.codegen.elementary_functions import ELEMENTARY_FUNCTIONS, call_libm
from unified_api.backends.native.codegen.elementwise import SIMPLE_OPERATIONS
from unified_api.backends.native.codegen.half_conversions import convert
from unified_api.backends.native.ir.loop_nests import (
    SUM_CHUNK,
    Access,
    Instruction,
    ScheduledNest,
    Store,
)
from unified_api.backends.native.ir.operations import reduction_identity
from unified_api.backends.native.ir.rounding import ceil_div
from unified_api.core import DType, Ints

# The registers of each reduction that is under way: its running total, followed for a compensated
# sum by the rounding error that the total has lost so far.
_Accumulators: TypeAlias = dict[Store, list[IRValue]]


def emit_loop_nest(f: FunctionBuilder, scheduled: ScheduledNest, operands: list[IRValue]) -> None:
    """Emit a nest, given a pointer for each of its operands."""
    _NestEmitter(f, scheduled, operands).emit_depth(0, {})


@final
class _NestEmitter:
    """Emits one nest from the outside in. The body of each loop is emitted exactly once."""

    def __init__(
        self, f: FunctionBuilder, scheduled: ScheduledNest, operands: list[IRValue]
    ) -> None:
        self._f = f
        self._scheduled = scheduled
        self._nest = scheduled.nest
        self._lanes = scheduled.lanes
        self._operands = operands
        self._depths = self._nest.depths()
        self._all_strides = dict.fromkeys(access.strides for access, _ in self._nest.accesses())
        self._values: dict[int, IRValue] = {}
        # `sum(index * strides)` over the open loops, for each prefix of an access's strides.
        self._offsets: dict[Ints, IRValue | int] = {(): 0}
        # For each open loop, whether this is its first iteration, or `None` if it has only one.
        self._is_first: list[IRValue | None] = []
        # The lanes that the previous vector has not already covered, or `None` if none can repeat.
        self._new_lanes: IRValue | None = None

    def emit_depth(self, depth: int, totals: _Accumulators) -> _Accumulators:
        """Emit everything inside the first `depth` loops, and return the updated `totals`."""
        for number, instruction in enumerate(self._nest.instructions):
            if self._depths[number] == depth:
                self._values[number] = self._compute(instruction)
        stores = [store for store in self._nest.stores if store.depth == depth]
        if depth == len(self._nest.dims):
            totals = {x: self._accumulate(x, total, self._term(x)) for x, total in totals.items()}
            for store in stores:
                self._write(store, self._term(store))
            return totals
        totals = self._emit_loop(depth, totals | {x: self._initial_total(x) for x in stores})
        for store in stores:
            self._write(store, self._final_total(store, *totals.pop(store)))
        return totals

    def _emit_loop(self, axis: int, totals: _Accumulators) -> _Accumulators:
        """Emit the loop over one axis with all that is inside it, and return the new `totals`."""
        f = self._f
        size = self._nest.dims[axis]
        step = self._lanes if axis == self._scheduled.vector_axis else 1
        trips = ceil_div(size, step)
        if trips == 1:
            self._open_loop(axis, index=None, is_first=None)
            return self.emit_depth(axis + 1, totals)
        start: ValueOrNumber = 0
        stop: ValueOrNumber = trips * step
        if axis == self._scheduled.parallel_axis:
            tasks = self._scheduled.tasks
            start = f.task * trips // tasks * step
            stop = (f.task + 1) * trips // tasks * step

        def iteration(position: IRValue, totals: _Accumulators) -> _Accumulators:
            index = position
            if size % step:
                index = position.at_most(size - step)
                repeated_lanes = (position - index).cast(INT)
                self._new_lanes = f.constant_vector(INT, range(step)) >= repeated_lanes
            self._open_loop(axis, index, is_first=position.equals(start))
            return self.emit_depth(axis + 1, totals)

        def chunk(position: IRValue, totals: _Accumulators) -> _Accumulators:
            """Reduce `SUM_CHUNK` iterations in the terms' own dtype, and add that to the totals."""
            end = (position + SUM_CHUNK * step).at_most(stop)
            empty = {x: [self._identity(x, self._term_dtype(x)).splat(self._lanes)] for x in totals}
            subtotals = self._loop_carrying(position, end, step, empty, iteration)
            return {x: self._accumulate(x, total, subtotals[x][0]) for x, total in totals.items()}

        is_innermost = axis == len(self._nest.dims) - 1
        if is_innermost and trips > SUM_CHUNK and any(store.is_long_sum for store in totals):
            return self._loop_carrying(start, stop, SUM_CHUNK * step, totals, chunk)
        return self._loop_carrying(start, stop, step, totals, iteration)

    def _loop_carrying(
        self,
        start: ValueOrNumber,
        stop: ValueOrNumber,
        step: int,
        totals: _Accumulators,
        body: Callable[[IRValue, _Accumulators], _Accumulators],
    ) -> _Accumulators:
        """Emit a loop that runs `totals = body(index, totals)`, and return the final totals."""
        with self._f.loop(start, stop, step, list(itertools.chain(*totals.values()))) as loop:
            carried = iter(loop.carried)
            totals = {store: [next(carried) for _ in total] for store, total in totals.items()}
            totals = body(loop.index, totals)
            loop.carried = list(itertools.chain(*totals.values()))
        return totals

    def _open_loop(self, axis: int, index: IRValue | None, is_first: IRValue | None) -> None:
        """Record that a loop is entered, and add `index * stride` to the offsets of the accesses.

        `index` and `is_first` are `None` if the loop has only one iteration.
        """
        self._is_first.append(is_first)
        for strides in dict.fromkeys(strides[: axis + 1] for strides in self._all_strides):
            offset = self._offsets[strides[:axis]]
            if index and strides[axis]:
                distance = index * strides[axis]
                offset = offset + distance if offset else distance
            self._offsets[strides] = offset

    def _compute(self, instruction: Instruction) -> IRValue:
        """Emit the code of one instruction, and return its value."""
        op, dtype, arguments, data = instruction
        inputs = [self._values[x] for x in arguments]
        type = type_of(dtype)
        if isinstance(data, Access):
            return self._load(data, type, *inputs)
        if isinstance(data, bytes):
            return self._f.constant_from_bits(type, int.from_bytes(data, "little"))
        if op == "astype":
            return convert(inputs[0], self._nest.instructions[arguments[0]].dtype, dtype)
        if op in SIMPLE_OPERATIONS:
            return SIMPLE_OPERATIONS[op](*inputs)
        if op not in ELEMENTARY_FUNCTIONS:
            return call_libm(op, *inputs)
        inputs = self._f.unify(*inputs)
        if self._scheduled.is_hot:
            return ELEMENTARY_FUNCTIONS[op](*inputs)
        return self._f.call_outlined(op, ELEMENTARY_FUNCTIONS[op], *inputs)

    def _pointers(
        self, access: Access, type: IRType, indirect_offset: IRValue | None
    ) -> Sequence[IRValue]:
        """Return one pointer if the lanes are contiguous or all the same, and else one per lane."""
        loop_offset = self._offsets[access.strides[: access.depth]]
        base = self._operands[access.operand].offset(loop_offset).offset(access.offset)
        stride = self._lane_stride(access)
        lanes = range(self._lanes)
        if indirect_offset and indirect_offset.type.lanes > 1:
            return [base.offset(indirect_offset.lane(i)).offset(i * stride) for i in lanes]
        base = base.offset(indirect_offset or 0)
        itemsize = ceil_div(type.bits, 8)
        if stride in (0, itemsize):
            return [base]
        return [base.offset(i * stride) for i in lanes]

    def _lane_stride(self, access: Access) -> int:
        """Return the bytes between the addresses of neighbouring lanes, or 0 in scalar code."""
        return access.strides[self._scheduled.vector_axis] if self._lanes > 1 else 0

    def _load(
        self, access: Access, type: IRType, indirect_offset: IRValue | None = None
    ) -> IRValue:
        """Load a vector, or a scalar if all the lanes would be the same."""
        pointers = self._pointers(access, type, indirect_offset)
        if len(pointers) == 1 and self._lane_stride(access):
            return pointers[0].load(type.with_lanes(self._lanes))
        return self._f.vector([pointer.load(type) for pointer in pointers])

    def _reduces_lanes(self, store: Store) -> bool:
        """Return whether a store is outside the vectorized loop, whose lanes form one total."""
        return store.depth <= self._scheduled.vector_axis

    def _term_dtype(self, store: Store) -> DType:
        return self._nest.instructions[store.value].dtype

    def _term(self, store: Store) -> IRValue:
        """Return the vector that this iteration gives to a store."""
        value = self._values[store.value].splat(self._lanes)
        if self._new_lanes and self._reduces_lanes(store):
            return self._new_lanes.select(value, self._identity(store, self._term_dtype(store)))
        return value

    def _identity(self, store: Store, dtype: DType) -> IRValue:
        return self._f.constant(type_of(dtype), reduction_identity(store.combine, dtype))

    def _initial_total(self, store: Store) -> list[IRValue]:
        """Return a reduction's registers before its first term."""
        identity = self._identity(store, store.accumulator_dtype).splat(self._lanes)
        # A long sum of doubles has no wider dtype to use, so it tracks its rounding error instead.
        is_compensated = store.is_long_sum and store.accumulator_dtype == self._term_dtype(store)
        return [identity, identity] if is_compensated else [identity]

    def _accumulate(self, store: Store, registers: list[IRValue], term: IRValue) -> list[IRValue]:
        """Return a reduction's registers after one more term."""
        total = registers[0]
        term = term.cast(total.type)
        new_total = SIMPLE_OPERATIONS[store.combine](total, term)
        if len(registers) == 1:
            return [new_total]
        _, error = registers
        added = new_total - total  # Knuth's two-sum gives the exact error of this addition
        lost = (total - (new_total - added)) + (term - added)
        return [new_total, error + lost]

    def _final_total(self, store: Store, total: IRValue, error: IRValue | None = None) -> IRValue:
        """Return what a reduction stores, given its registers after the last term."""
        if error:  # an infinite total makes the error NaN, which must not reach the result
            total = (abs(error) < np.inf).select(total + error, total)
        while self._reduces_lanes(store) and total.type.lanes > 1:
            half = total.type.lanes // 2
            low = total.shuffle(range(half))
            high = total.shuffle(range(half, 2 * half))
            total = SIMPLE_OPERATIONS[store.combine](low, high)
        return total

    def _write(self, store: Store, value: IRValue) -> None:
        """Write a value to a store's target, merged with the old contents where that is needed."""
        type = type_of(store.dtype)
        target = store.target
        indirect = None if store.indirect_offset is None else self._values[store.indirect_offset]
        if store.task_stride:
            task_offset = self._f.task * store.task_stride
            self._operands[target.operand] = self._operands[target.operand].offset(task_offset)
        pointers = self._pointers(target, type, indirect)

        # If the new contents depend on the old, a repeated lane must keep what it already holds.
        depends_on_old = store.reads_target or self._nest.in_place
        old = value
        if store.per_lane:
            old = pointers[0].load(type.with_lanes(self._lanes))
        elif depends_on_old:
            old = self._load(target, type, indirect)
        if store.reads_target:
            so_far = self._total_in_memory(store, old) if store.reduces else old
            new = SIMPLE_OPERATIONS[store.combine](so_far, value.cast(type))
        else:
            new = value.cast(type)
        if depends_on_old and self._new_lanes and value.type.lanes > 1:
            new = self._new_lanes.select(new, old.cast(type))
        for lane, pointer in enumerate(pointers):
            pointer.store(new.lane(lane) if len(pointers) > 1 else new)

    def _total_in_memory(self, store: Store, old: IRValue) -> IRValue:
        """Return the total so far, given the `old` contents of a reduction's target.

        On the first visit the target holds garbage, so the total is the reduction's identity. That
        visit comes when every reduced loop around the store is at its first iteration.
        """
        is_first_visit = self._f.constant(WORD, 1).equals(1)
        for is_first, stride in zip(self._is_first[: store.depth], store.target.strides):
            if is_first and not stride:
                is_first_visit &= is_first
        return is_first_visit.select(self._identity(store, store.dtype), old)
