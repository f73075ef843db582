"""The code of a loop nest.

There is no loop for a remainder. The last vector ends where its axis does, and so may repeat some
lanes of the one before. Those are masked wherever doing them twice would show.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import final

import numpy as np

from unified_api.backends.native.codegen.builder import (
    INT,
    WORD,
    Function,
    Operand,
    Type,
    Value,
    type_of,
)
from unified_api.backends.native.codegen.elementary_functions import FUNCTIONS, from_libm
from unified_api.backends.native.codegen.elementwise import CODE
from unified_api.backends.native.ir.loop_nests import (
    SHORT_RUN,
    Access,
    Instruction,
    Loops,
    Store,
    identity,
)
from unified_api.core import DType

Totals = dict[Store, list[Value]]  # a running total, and perhaps what rounding has left out of it


def nest(f: Function, loops: Loops, operands: list[Value] | None = None) -> None:
    _Emitter(f, loops, operands or f.operands(loops.kernel.operands)).level(0, {})


@final
class _Emitter:
    """Level `n` is the inside of the first `n` loops. A value is computed at the first that can."""

    def __init__(self, f: Function, loops: Loops, operands: list[Value]) -> None:
        self.f, self.loops, self.kernel = f, loops, loops.kernel
        self.bases = operands
        self.values: dict[int, Value] = {}
        self.offsets: dict[tuple[int, ...], Value | int] = {(): 0}  # by the strides so far
        self.firsts: list[Value | None] = []  # whether each open loop is at its first step
        self.fresh: Value | None = None  # the lanes that are not repeats
        self.levels = [axes.bit_length() for axes in self.kernel.axes()]
        self.strides = dict.fromkeys(access.strides for access, _ in self.kernel.accesses())

    def level(self, level: int, totals: Totals) -> Totals:
        for index, instruction in enumerate(self.kernel.instructions):
            if self.levels[index] == level:
                self.values[index] = self._compute(instruction)
        starting = [store for store in self.kernel.stores if store.level == level]
        if level == len(self.kernel.dims):
            totals = {x: self._add(x, total, self._term(x)) for x, total in totals.items()}
            for store in starting:
                self._write(store, self._term(store))
            return totals
        totals = self._loop(level, totals | {store: self._start(store) for store in starting})
        for store in starting:
            self._write(store, self._finish(store, *totals.pop(store)))
        return totals

    def _loop(self, axis: int, totals: Totals) -> Totals:
        f, size, tasks = self.f, self.kernel.dims[axis], self.loops.tasks
        lanes = self.loops.lanes if axis == self.loops.vector else 1
        steps = -(-size // lanes)
        if steps == 1:
            self._enter(axis, 0, None)
            return self.level(axis + 1, totals)
        start: Operand = 0
        stop: Operand = steps * lanes
        if axis == self.loops.split:
            start, stop = ((f.parameters[1] + end) * steps // tasks * lanes for end in (0, 1))

        def step(position: Value, totals: Totals) -> Totals:
            index = position.at_most(size - lanes) if size % lanes else position
            if size % lanes:
                self.fresh = f.constants(INT, range(lanes)) >= (position - index).cast(INT)
            self._enter(axis, index, position.equals(start))
            return self.level(axis + 1, totals)

        def run(position: Value, totals: Totals) -> Totals:
            end = (position + SHORT_RUN * lanes).at_most(stop)
            empty = {x: [self._identity(x, self._own(x)).splat(self.loops.lanes)] for x in totals}
            short = self._repeat(position, end, lanes, empty, step)
            return {x: self._add(x, total, short[x][0]) for x, total in totals.items()}

        if steps > SHORT_RUN and axis == len(self.kernel.dims) - 1 and any(x.long for x in totals):
            return self._repeat(start, stop, SHORT_RUN * lanes, totals, run)
        return self._repeat(start, stop, lanes, totals, step)

    def _repeat(
        self,
        start: Operand,
        stop: Operand,
        step: int,
        totals: Totals,
        body: Callable[[Value, Totals], Totals],
    ) -> Totals:
        with self.f.loop(start, stop, step, *itertools.chain(*totals.values())) as loop:
            carried = iter(loop.carried)
            totals = body(loop.index, {s: [next(carried) for _ in x] for s, x in totals.items()})
            loop.carried = list(itertools.chain(*totals.values()))
        return totals

    def _enter(self, axis: int, index: Value | int, first: Value | None) -> None:
        self.firsts.append(first)
        for strides in dict.fromkeys(strides[: axis + 1] for strides in self.strides):
            before = self.offsets[strides[:-1]]
            step = strides[-1] and index and index * strides[-1]
            self.offsets[strides] = before + step if before and step else before or step

    def _compute(self, instruction: Instruction) -> Value:
        op, dtype, arguments, data = instruction
        operands, type = [self.values[x] for x in arguments], type_of(dtype)
        if isinstance(data, Access):
            return self._load(data, type, *operands)
        if isinstance(data, bytes):
            return self.f.from_bits(type, int.from_bytes(data, "little"))
        if op == "astype":
            return operands[0].cast(type)
        if op in CODE:
            return CODE[op](*operands)
        if op not in FUNCTIONS:
            return from_libm(op, *operands)
        if self.loops.is_hot:
            return FUNCTIONS[op](*self.f.alike(*operands))
        return self.f.outlined(op, FUNCTIONS[op], *self.f.alike(*operands))

    def _places(self, access: Access, type: Type, extra: Value | None) -> Sequence[Value]:
        """One pointer if that serves the whole vector, and otherwise one for each lane."""
        level = access.axes.bit_length()
        base = self.bases[access.operand].at(self.offsets[access.strides[:level]]).at(access.offset)
        stride, lanes = self._stride(access), range(self.loops.lanes)
        if extra and extra.type.lanes > 1:
            return [base.at(extra.lane(i)).at(i * stride) for i in lanes]
        base = base.at(extra or 0)
        return [base] if stride in (0, -(-type.bits // 8)) else [base.at(i * stride) for i in lanes]

    def _stride(self, access: Access) -> int:
        return access.strides[self.loops.vector] if self.loops.lanes > 1 else 0

    def _load(self, access: Access, type: Type, extra: Value | None = None) -> Value:
        places = self._places(access, type, extra)
        if len(places) == 1 and self._stride(access):
            return places[0].load(type.times(self.loops.lanes))
        return self.f.vector([place.load(type) for place in places])

    def _own(self, store: Store) -> DType:
        return self.kernel.instructions[store.value].dtype

    def _term(self, store: Store) -> Value:
        """What a store is given at this step."""
        value = self.values[store.value].splat(self.loops.lanes)
        if store.level <= self.loops.vector and self.fresh:
            return self.fresh.select(value, self._identity(store, self._own(store)))
        return value

    def _identity(self, store: Store, dtype: DType) -> Value:
        return self.f.constant(type_of(dtype), identity(store.combine, dtype))

    def _start(self, store: Store) -> list[Value]:
        compensated = store.long and store.running == self._own(store)
        return [self._identity(store, store.running).splat(self.loops.lanes)] * (1 + compensated)

    def _add(self, store: Store, total: list[Value], term: Value) -> list[Value]:
        term = term.cast(total[0].type)
        new = CODE[store.combine](total[0], term)
        if len(total) == 1:
            return [new]
        taken = new - total[0]  # Knuth's two-sum
        return [new, total[1] + ((total[0] - (new - taken)) + (term - taken))]

    def _finish(self, store: Store, total: Value, error: Value | None = None) -> Value:
        if error:
            total = (abs(error) < np.inf).select(total + error, total)
        while store.level <= self.loops.vector and (half := total.type.lanes // 2):
            total = CODE[store.combine](total.pick(range(half)), total.pick(range(half, 2 * half)))
        return total

    def _write(self, store: Store, value: Value) -> None:
        type, target = type_of(store.dtype), store.target
        extra = None if store.shift is None else self.values[store.shift]
        fresh = self.fresh if value.type.lanes > 1 else None
        if store.by_task:
            base = self.bases[target.operand]
            self.bases[target.operand] = base.at(self.f.parameters[1] * store.by_task)
        places, old = self._places(target, type, extra), value
        if store.by_lane:
            old = places[0].load(type.times(self.loops.lanes))
        elif store.updates or self.kernel.in_place:
            old = self._load(target, type, extra)
        if store.updates:
            value = CODE[store.combine](self._so_far(store, old), value.cast(type))
        value = value.cast(type)
        if fresh and (store.updates or self.kernel.in_place):
            value = fresh.select(value, old.cast(type))
        for lane, place in enumerate(places):
            place.store(value.lane(lane) if len(places) > 1 else value)

    def _so_far(self, store: Store, old: Value) -> Value:
        """A reduction starts afresh at the first step of each loop that comes back to its place."""
        if not store.reduces:
            return old
        start = self.f.constant(WORD, 1).equals(1)
        for first, stride in zip(self.firsts[: store.level], store.target.strides):
            start = start & first if first and not stride else start
        return start.select(self._identity(store, store.dtype), old)
