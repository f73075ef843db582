"""Emits the code of a scheduled loop nest, already vectorized and with its invariants hoisted.

The *depth* of a piece of code is the number of loops around it, and each value is computed at the
least depth that it can be. A reduction keeps its running total in registers through all the loops
that are deeper than its store.

There is no loop for a remainder. The last vector is shifted back to end where its axis does, as in
Halide's `ShiftInwards`, and so may repeat some lanes of the vector before it. Those lanes are
masked wherever computing them twice would change the result. A short loop may instead end with a
*tail* of narrower vectors.

If the nest has an *interior*, its innermost loop has a second, simpler body, which runs wherever it
can. So masks cost time only at the edges.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import TypeAlias, final

import numpy as np

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.builder import (
    BOOL,
    INT,
    WORD,
    FunctionBuilder,
    IRValue,
    type_of,
)
from unified_api.backends.native.codegen.elementary_functions import ELEMENTARY_FUNCTIONS, call_libm
from unified_api.backends.native.codegen.elementwise import SIMPLE_OPERATIONS
from unified_api.backends.native.codegen.half_conversions import convert
from unified_api.backends.native.codegen.nest_memory import LoopIndex, NestMemory
from unified_api.backends.native.ir.loop_nests import (
    SUM_CHUNK,
    Access,
    IndexFormula,
    Instruction,
    Interior,
    ScheduledNest,
    Store,
)
from unified_api.backends.native.ir.operations import CYCLES, reduction_identity
from unified_api.backends.native.ir.rounding import ceil_div
from unified_api.core import DType

# The registers of each reduction that is under way: its running total, followed for a compensated
# sum by the rounding error that the total has lost so far.
_Accumulators: TypeAlias = dict[Store, list[IRValue]]

_LONG_LOOP_CYCLES = 1 << 25  # a loop that takes longer than this polls for Ctrl-C
_MAX_UNROLLED_INSTRUCTIONS = 160  # in all the copies of an unrolled body


def emit_loop_nest(
    f: FunctionBuilder, scheduled: ScheduledNest, operands: list[IRValue], unrolls: bool = False
) -> None:
    """Emit a nest, given a pointer for each of its operands.

    If `unrolls`, short loops are written out. Their addresses are then constants, which lets LLVM
    keep an operand that is on the stack in registers.
    """
    _NestEmitter(f, scheduled, operands, unrolls).emit_depth(0, {})


def _flattened(totals: _Accumulators) -> list[IRValue]:
    return list(itertools.chain(*totals.values()))


def _regrouped(registers: Iterable[IRValue], like: _Accumulators) -> _Accumulators:
    """Undo `_flattened`, for registers that stand for those of `like`."""
    remaining = iter(registers)
    return {store: [next(remaining) for _ in total] for store, total in like.items()}


@final
class _NestEmitter:
    """Emits one nest from the outside in."""

    def __init__(
        self, f: FunctionBuilder, scheduled: ScheduledNest, operands: list[IRValue], unrolls: bool
    ) -> None:
        self._f = f
        self._scheduled = scheduled
        self._nest = nest = scheduled.nest
        self._lanes = scheduled.lanes
        self._memory = NestMemory(f, scheduled, operands)
        self._unrolls = unrolls and not scheduled.bounds
        self._steps = [self._lanes if i == scheduled.vector_axis else 1 for i in range(nest.rank)]
        self._sizes = list(nest.dims)  # of the loops, without any tail
        if scheduled.tail:
            self._sizes[-1] -= sum(scheduled.tail)
        self._trips = list(map(ceil_div, self._sizes, self._steps))
        self._task_trips = list(self._trips)  # the most iterations of each loop in one task
        if scheduled.tasks > 1:
            axis = scheduled.parallel_axis
            self._task_trips[axis] = ceil_div(self._trips[axis], scheduled.tasks)
        self._by_depth: list[list[tuple[int, Instruction]]] = [[] for _ in range(nest.rank + 1)]
        for number, (instruction, depth) in enumerate(zip(nest.instructions, nest.depths())):
            self._by_depth[depth].append((number, instruction))
        self._body_cycles = sum([CYCLES[x.op] for _, x in self._by_depth[-1]]) + len(nest.stores)
        self._values: dict[int, IRValue] = {}
        # For each open loop, whether this is its first iteration.
        self._is_first: dict[int, IRValue | bool] = {}
        # The lanes that the previous vector has not already covered, or `None` if none can repeat.
        self._new_lanes: IRValue | None = None

    def emit_depth(self, depth: int, totals: _Accumulators) -> _Accumulators:
        """Emit everything inside the first `depth` loops, and return the updated `totals`."""
        if depth == self._nest.rank:
            return self._emit_body(self._by_depth[depth], totals)
        self._emit_values(self._by_depth[depth])
        stores = [store for store in self._nest.stores if store.depth == depth]
        totals = self._emit_loop(depth, totals | {x: self._initial_total(x) for x in stores})
        if depth == self._nest.rank - 1:
            totals = self._emit_tail(totals)
        for store in stores:
            self._write(store, self._final_total(store, *totals.pop(store)))
        return totals

    def _emit_values(self, instructions: Iterable[tuple[int, Instruction | int]]) -> None:
        """Compute some numbered values. An integer stands for the earlier value of that number."""
        for number, x in instructions:
            self._values[number] = self._values[x] if isinstance(x, int) else self._compute(x)

    def _emit_body(
        self, instructions: Iterable[tuple[int, Instruction | int]], totals: _Accumulators
    ) -> _Accumulators:
        """Emit a body of the innermost loop, and return the updated `totals`."""
        self._emit_values(instructions)
        totals = {x: self._accumulate(x, total, self._term(x)) for x, total in totals.items()}
        for store in self._nest.stores:
            if store.depth == self._nest.rank:
                self._write(store, self._term(store))
        return totals

    def _emit_loop(self, axis: int, totals: _Accumulators) -> _Accumulators:
        """Emit the loop over one axis with all that is inside it, and return the new `totals`."""
        f = self._f
        step, trips = self._steps[axis], self._trips[axis]
        is_innermost = axis == self._nest.rank - 1
        if self._is_written_out(axis):
            for position in range(0, trips * step, step):
                totals = self._emit_iteration(axis, position, position == 0, totals)
            return totals
        start = f.constant(WORD, 0)
        stop = f.constant(WORD, trips * step)
        if axis == self._scheduled.parallel_axis:
            tasks = self._scheduled.tasks
            start = f.task * trips // tasks * step
            stop = (f.task + 1) * trips // tasks * step
        if not (is_innermost and self._scheduled.bounds):
            return self._emit_range(axis, start, stop, totals)
        start, stop = self._within_bounds(start, stop)
        run = lambda: _flattened(self._emit_range(axis, start, stop, totals))
        return _regrouped(f.replace_if(start < stop, _flattened(totals), run), totals)

    def _emit_tail(self, totals: _Accumulators) -> _Accumulators:
        """Emit the narrower vectors that follow the innermost loop, and return the new `totals`."""
        axis = self._nest.rank - 1
        position = self._sizes[axis]
        for lanes in self._scheduled.tail:
            self._memory.lanes = lanes
            self._open_loop(axis, position, is_first=False, new_lanes=None)
            totals = self._emit_body(self._by_depth[-1], totals)
            position += lanes
        self._memory.lanes = self._lanes
        return totals

    def _is_written_out(self, axis: int) -> bool:
        """Return whether to emit each iteration along an axis, in place of a loop."""
        interior = self._scheduled.interior
        is_innermost = axis == self._nest.rank - 1
        if self._trips[axis] == 1:
            return not (interior and is_innermost)
        if not self._unrolls or interior or self._scheduled.tasks > 1:
            return False
        body = len(self._by_depth[-1]) + len(self._nest.stores)
        return math.prod(self._trips) * body <= _MAX_UNROLLED_INSTRUCTIONS

    def _within_bounds(self, start: IRValue, stop: IRValue) -> tuple[IRValue, IRValue]:
        """Narrow the innermost loop's range to the vectors that are within the nest's bounds."""
        size, step = self._nest.dims[-1], self._steps[-1]
        for value, shift, is_stop in self._scheduled.bounds:
            # Clamping comes before shifting, which could otherwise overflow.
            limit = self._values[value].at_least(-shift).at_most(size - shift) + shift
            if is_stop:
                stop = stop.at_most(limit)
            else:
                start = start.at_least(limit & -step)
        return start, stop

    def _emit_range(
        self, axis: int, start: IRValue, stop: IRValue, totals: _Accumulators
    ) -> _Accumulators:
        """Emit the iterations of a loop from `start` to `stop`, of which there is at least one."""
        step = self._steps[axis]
        is_innermost = axis == self._nest.rank - 1
        interior = self._scheduled.interior if is_innermost else None
        assumed = self._assumptions_hold(interior) if interior else None

        def iteration(position: IRValue, totals: _Accumulators) -> _Accumulators:
            return self._emit_iteration(axis, position, position.equals(start), totals)

        def run(first: IRValue, end: IRValue, totals: _Accumulators) -> _Accumulators:
            """Emit a loop over part of the range, which uses the interior if there is one."""
            if interior and assumed:
                return self._emit_with_interior(interior, assumed, first, end, totals)
            return self._loop_carrying(first, end, step, totals, iteration)

        def chunk(position: IRValue, totals: _Accumulators) -> _Accumulators:
            """Reduce `SUM_CHUNK` iterations in the terms' own dtype, and add that to the totals."""
            end = (position + SUM_CHUNK * step).at_most(stop)
            empty = {x: [self._identity(x, self._term_dtype(x)).splat(self._lanes)] for x in totals}
            subtotals = run(position, end, empty)
            return {x: self._accumulate(x, total, subtotals[x][0]) for x, total in totals.items()}

        if is_innermost and self._trips[axis] > SUM_CHUNK and any(x.is_long_sum for x in totals):
            return self._loop_carrying(start, stop, SUM_CHUNK * step, totals, chunk)
        return run(start, stop, totals)

    def _assumptions_hold(self, interior: Interior) -> IRValue:
        """Return whether the conditions from outside the innermost loop suit the interior."""
        holds = self._f.constant(BOOL, 1)
        for number, expected in interior.assumptions:
            condition = self._values[number]
            is_violated = ~condition if expected else condition
            holds &= ~is_violated.any()
        return holds

    def _emit_with_interior(
        self,
        interior: Interior,
        assumed: IRValue,
        start: IRValue,
        stop: IRValue,
        totals: _Accumulators,
    ) -> _Accumulators:
        """Emit an innermost loop, in which one iteration runs the whole interior as a loop."""
        f = self._f
        axis = self._nest.rank - 1
        step = self._steps[axis]

        def inner_iteration(position: IRValue, totals: _Accumulators) -> _Accumulators:
            self._open_loop(axis, position, is_first=False, new_lanes=None)
            return self._emit_body(interior.instructions, totals)

        with f.loop(start, stop, step, _flattened(totals)) as loop:
            position = loop.index
            before = _regrouped(loop.carried, totals)

            # Each side returns the last position that it has done, followed by the totals.
            def inside() -> list[IRValue]:
                end = stop.at_most(interior.stop)
                after = self._loop_carrying(position, end, step, before, inner_iteration)
                last_position = (end - 1) & -step
                return [last_position, *_flattened(after)]

            def at_edge() -> list[IRValue]:
                return [position, *_flattened(self._emit_iteration(axis, position, False, before))]

            is_inside = assumed & (position >= interior.start) & (position < interior.stop)
            loop.index, *loop.carried = f.if_else(is_inside, inside, at_edge)
        return _regrouped(loop.carried, totals)

    def _loop_carrying(
        self,
        start: IRValue,
        stop: IRValue,
        step: int,
        totals: _Accumulators,
        body: Callable[[IRValue, _Accumulators], _Accumulators],
    ) -> _Accumulators:
        """Emit a loop that runs `totals = body(index, totals)`, and return the final totals."""
        with self._f.loop(start, stop, step, _flattened(totals)) as loop:
            totals = body(loop.index, _regrouped(loop.carried, totals))
            loop.carried = _flattened(totals)
        return totals

    def _emit_iteration(
        self, axis: int, position: LoopIndex, is_first: IRValue | bool, totals: _Accumulators
    ) -> _Accumulators:
        """Emit one iteration of a loop, shifted back if its vector would pass the axis's end."""
        size, step = self._sizes[axis], self._steps[axis]
        index = position
        new_lanes = None
        if isinstance(position, int) and position + step > size:
            index = size - step
            new_lanes = self._f.constant_vector(INT, range(step)) >= position - index
        elif isinstance(position, IRValue) and size % step:
            index = position.at_most(size - step)
            new_lanes = self._f.constant_vector(INT, range(step)) >= (position - index).cast(INT)
        self._open_loop(axis, index, is_first, new_lanes)
        return self.emit_depth(axis + 1, totals)

    def _open_loop(
        self, axis: int, index: LoopIndex, is_first: IRValue | bool, new_lanes: IRValue | None
    ) -> None:
        """Start an iteration of the loop over an axis."""
        iteration_cycles = math.prod(self._task_trips[axis + 1 :]) * self._body_cycles
        if iteration_cycles <= _LONG_LOOP_CYCLES < iteration_cycles * self._task_trips[axis]:
            interrupts.spend(self._f, iteration_cycles)
        self._is_first[axis] = is_first
        if axis == self._scheduled.vector_axis:
            self._new_lanes = new_lanes
        self._memory.set_index(axis, index)

    def _compute(self, instruction: Instruction) -> IRValue:
        """Emit the code of one instruction, and return its value."""
        op, dtype, arguments, data = instruction
        inputs = [self._values[x] for x in arguments]
        type = type_of(dtype)
        if isinstance(data, Access):
            mask = inputs.pop() if op == "masked_load" else None
            return self._memory.load(data, type, inputs[0] if inputs else None, mask)
        if isinstance(data, IndexFormula):
            position = self._memory.position(data)
            return position.bitcast("u") < data.limit if op == "in_range" else position.cast(type)
        if op == "likely":
            return inputs[0]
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

    def _reduces_lanes(self, store: Store) -> bool:
        """Return whether a store is outside the vectorized loop, whose lanes form one total."""
        return store.depth <= self._scheduled.vector_axis

    def _term_dtype(self, store: Store) -> DType:
        return self._nest.instructions[store.value].dtype

    def _term(self, store: Store) -> IRValue:
        """Return the vector that this iteration gives to a store."""
        lanes = self._memory.lanes
        value = self._values[store.value].splat(lanes)
        if lanes < self._lanes and self._reduces_lanes(store):
            padding = [self._identity(store, self._term_dtype(store))] * (self._lanes - lanes)
            return self._f.vector([*map(value.lane, range(lanes)), *padding])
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
            indirect = self._f.task * store.task_stride

        # If the new contents depend on the old, a repeated lane must keep what it already holds.
        has_repeats = self._new_lanes is not None and value.type.lanes > 1
        depends_on_old = store.reads_target or (self._nest.in_place and has_repeats)
        old = value
        if store.per_lane:
            old = self._memory.pointer(target, indirect).load(type.with_lanes(self._lanes))
        elif depends_on_old:
            old = self._memory.load(target, type, indirect)
        if store.reads_target:
            so_far = self._total_in_memory(store, old) if store.reduces else old
            new = SIMPLE_OPERATIONS[store.combine](so_far, value.cast(type))
        else:
            new = value.cast(type)
        if depends_on_old and has_repeats and self._new_lanes:
            new = self._new_lanes.select(new, old.cast(type))
        self._memory.store(store, new, indirect)

    def _total_in_memory(self, store: Store, old: IRValue) -> IRValue:
        """Return the total so far, given the `old` contents of a reduction's target.

        On the first visit the target holds garbage, so the total is the reduction's identity. That
        visit comes when every reduced loop around the store is at its first iteration.
        """
        is_first_visit = self._f.constant(BOOL, 1)
        for axis, stride in enumerate(store.target.strides[: store.depth]):
            if not stride:
                is_first_visit &= self._is_first[axis]
        return is_first_visit.select(self._identity(store, store.dtype), old)
