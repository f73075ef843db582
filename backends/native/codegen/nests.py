"""The code of a loop nest.

There is no loop for a remainder. The last vector ends where its axis does, and so may repeat some
lanes of the one before. Those are masked wherever doing them twice would show.
"""

import math
from collections.abc import Sequence
from typing import final

import numpy as np

from unified_api.backends.native.codegen.builder import INT, WORD, Function, Type, Value, type_of
from unified_api.backends.native.codegen.elementwise import CODE
from unified_api.backends.native.codegen.functions import FUNCTIONS, from_libm
from unified_api.backends.native.kernels import Access, Instruction, Loops, Store, identity

_INLINED = 2048  # in a nest with fewer elements, compiling a function again outweighs its calls

Totals = dict[Store, list[Value]]  # a running total, and perhaps what rounding has left out of it


def nest(f: Function, loops: Loops) -> None:
    _Emitter(f, loops).level(0, {})


@final
class _Emitter:
    """Level `n` is the inside of the first `n` loops. A value is computed at the first that can."""

    def __init__(self, f: Function, loops: Loops) -> None:
        self.f, self.loops, self.kernel = f, loops, loops.kernel
        self.bases = f.operands(self.kernel.operands)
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
            totals = {store: self._add(store, total) for store, total in totals.items()}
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
        start, stop = 0, steps * lanes
        if axis == 0 and tasks > 1:
            start, stop = ((f.parameters[1] + end) * steps // tasks * lanes for end in (0, 1))
        with f.loop(start, stop, lanes, *[x for total in totals.values() for x in total]) as loop:
            index, carried = loop.index, iter(loop.carried)
            if size % lanes:
                index = index.at_most(size - lanes)
                self.fresh = f.constants(INT, range(lanes)) >= (loop.index - index).cast(INT)
            self._enter(axis, index, loop.index.equals(start))
            totals = self.level(
                axis + 1, {s: [next(carried) for _ in x] for s, x in totals.items()}
            )
            loop.carried = [x for total in totals.values() for x in total]
        return totals

    def _enter(self, axis: int, index: Value | int, first: Value | None) -> None:
        self.firsts.append(first)
        for strides in dict.fromkeys(strides[: axis + 1] for strides in self.strides):
            before, step = self.offsets[strides[:-1]], strides[-1] and index and index * strides[-1]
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
        if math.prod(self.kernel.dims) >= _INLINED:
            return FUNCTIONS[op](*self.f.alike(*operands))
        return self.f.outlined(FUNCTIONS[op], *self.f.alike(*operands))

    def _places(self, access: Access, type: Type, extra: Value | None) -> Sequence[Value]:
        """One pointer if that serves the whole vector, and otherwise one for each lane."""
        level = max([axis + 1 for axis, stride in enumerate(access.strides) if stride], default=0)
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

    def _term(self, store: Store) -> Value:
        """What a store is given at this step."""
        value = self.values[store.value].cast(type_of(store.running)).splat(self.loops.lanes)
        across = store.level <= self.loops.vector
        return self.fresh.select(value, self._identity(store)) if across and self.fresh else value

    def _identity(self, store: Store, zero: float = -0.0) -> Value:
        number = identity(store.combine, store.running)
        return self.f.constant(type_of(store.running), number or zero)

    def _start(self, store: Store) -> list[Value]:
        return [self._identity(store, 0.0).splat(self.loops.lanes)] * (1 + store.compensated)

    def _add(self, store: Store, total: list[Value]) -> list[Value]:
        term = self._term(store)
        new = CODE[store.combine](total[0], term)
        if not store.compensated:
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
        extra = None if store.index is None else self.values[store.index]
        fresh = self.fresh if value.type.lanes > 1 else None
        if store.by_task:
            base = self.bases[target.operand]
            self.bases[target.operand] = base.at(self.f.parameters[1] * store.by_task)
        if store.by_lane:
            (place,) = self._places(target, type, extra)
            old, places = place.load(value.type), [place]
        else:
            places = self._places(target, type, extra)
            old = (
                self._load(target, type, extra) if store.updates or self.kernel.in_place else value
            )
        if store.updates:
            value = CODE[store.combine](self._so_far(store, old), value)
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
        return start.select(self._identity(store, 0.0), old)
