"""Emits the routine for running totals, products, `argmax` and `argmin`.

To *fold* a *line*, the elements along one axis, is to combine them from first to last. The *state*
of a fold is a list of vectors: the one or two parts of a total, or the best value so far and its
index. Where the lines do not fill the last vector, that vector is shifted back to end with them.
Some lines are then folded twice, to the same result.
"""

from typing import TypeAlias, final

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.builder import WORD, FunctionBuilder, IRValue, type_of
from unified_api.backends.native.codegen.elementwise import SIMPLE_OPERATIONS
from unified_api.backends.native.codegen.line_tasks import (
    entry,
    load_fields,
    load_lanes,
    store_lanes,
    task_grid,
)
from unified_api.backends.native.ir.line_routines import MAX_BLOCK_LINES, Fold, FoldOperands, Walk
from unified_api.backends.native.ir.target import WORD_BYTES
from unified_api.core import dtypes

_State: TypeAlias = list[IRValue]
_MAX_STATE_VECTORS = 2
_STEP_CYCLES = 4


def emit_fold(f: FunctionBuilder, routine: Fold) -> None:
    """Emit one task, which folds its share of the blocks of lines."""
    operands = load_fields(f.parameters[0], FoldOperands)
    blocks = (operands.lines + operands.block_lines - 1) // operands.block_lines
    with task_grid(f, operands.outer, blocks, operands.tasks) as (outer, block):
        emitter = _FoldEmitter(f, routine, operands, outer)
        first_line = block * operands.block_lines
        match routine.walk:
            case Walk.CHAINS:
                emitter.fold_in_registers(first_line)
            case Walk.BLOCKS:
                emitter.fold_block(first_line)
            case Walk.VECTORS:
                emitter.search_contiguous(first_line)


@final
class _FoldEmitter:
    """Emits the folds of lines that share their index on the outer axis."""

    def __init__(
        self, f: FunctionBuilder, routine: Fold, operands: FoldOperands, outer: IRValue
    ) -> None:
        self._f = f
        self._combine = routine.combine
        self._keeps_all = routine.keeps_all
        self._lanes = routine.lanes
        self._operands = operands
        self._source = operands.source.offset(outer * operands.source_outer_stride)
        self._target = operands.target.offset(outer * operands.target_outer_stride)
        self._is_search = routine.combine in ("argmax", "argmin")
        is_complex = routine.dtype in dtypes.COMPLEX
        part_dtype = dtypes.real_dtype(routine.dtype) if is_complex else routine.dtype
        self._part_offsets = range(0, routine.dtype.itemsize, part_dtype.itemsize)
        self._part_type = type_of(part_dtype).with_lanes(routine.lanes)
        self._state_type = type_of(routine.state_dtype)
        has_contiguous_lanes = routine.walk is not Walk.CHAINS and not is_complex
        self._source_lane_stride = None if has_contiguous_lanes else operands.source_line_stride
        self._target_lane_stride = None if has_contiguous_lanes else operands.target_line_stride

    def fold_in_registers(self, first_line: IRValue) -> None:
        """Fold one vector of lines from end to end."""
        line = self._shifted_back(first_line)
        with self._f.loop(1, self._operands.length, carried=self._first_state(line)) as loop:
            loop.carried = self._next_state(loop.carried, line, loop.index)
            interrupts.spend(self._f, _STEP_CYCLES)
        self._finish(loop.carried, line)

    def fold_block(self, first_line: IRValue) -> None:
        """Fold a block of neighbouring lines step by step, with their states on the stack."""
        f = self._f
        count = (self._operands.lines - first_line).at_most(self._operands.block_lines)
        states = [f.alloca(MAX_BLOCK_LINES * WORD_BYTES) for _ in range(_MAX_STATE_VECTORS)]

        def slots(index: IRValue, like: _State) -> list[IRValue]:
            return [entry(array, index, x.type) for array, x in zip(states, like)]

        def save(index: IRValue, state: _State) -> None:
            for slot, x in zip(slots(index, state), state):
                slot.store(x)

        def saved(index: IRValue, like: _State) -> _State:
            return [slot.load(x.type) for slot, x in zip(slots(index, like), like)]

        with f.loop(0, count, self._lanes) as i:
            first = self._first_state(self._shifted_back(first_line + i.index))
            save(i.index, first)
        with f.loop(1, self._operands.length) as step:
            with f.loop(0, count, self._lanes) as i:
                line = self._shifted_back(first_line + i.index)
                save(i.index, self._next_state(saved(i.index, first), line, step.index))
            interrupts.spend(f, count)
        if not self._keeps_all:
            with f.loop(0, count, self._lanes) as i:
                self._finish(saved(i.index, first), self._shifted_back(first_line + i.index))

    def search_contiguous(self, line: IRValue) -> None:
        """Search one line. Each lane finds the best of its own elements, and then they merge."""
        f = self._f
        length = self._operands.length
        first = self._first_state(line)
        with f.loop(self._lanes, length, self._lanes, carried=first) as loop:
            position = loop.index.at_most(length - self._lanes)
            loop.carried = self._next_state(loop.carried, line, position)
            interrupts.spend(f, _STEP_CYCLES)
        best, vector_start = loop.carried
        index = vector_start + f.constant_vector(self._state_type, range(self._lanes))
        while best.type.lanes > 1:
            low, high = _halves(best)
            low_index, high_index = _halves(index)
            wins_tie = ~self._beats(low, high) & (high_index < low_index)
            high_wins = self._beats(high, low) | wins_tie
            best = high_wins.select(high, low)
            index = high_wins.select(high_index, low_index)
        self._finish([best, index], line)

    def _shifted_back(self, line: IRValue) -> IRValue:
        """Return where to start a vector of lines, so that it does not pass the last line."""
        return line.at_most(self._operands.lines - self._lanes)

    def _load(self, line: IRValue, position: IRValue | int) -> list[IRValue]:
        """Return the parts of a vector of elements."""
        operands = self._operands
        start = self._source.offset(line * operands.source_line_stride)
        start = start.offset(operands.source_step * position)
        return [
            load_lanes(start.offset(offset), self._part_type, self._source_lane_stride)
            for offset in self._part_offsets
        ]

    def _first_state(self, line: IRValue) -> _State:
        parts = self._load(line, 0)
        if self._is_search:
            return [*parts, self._f.constant(self._state_type, 0).splat(self._lanes)]
        if self._keeps_all:
            self._store(parts, line, 0)
        return [x.cast(self._state_type) for x in parts]

    def _next_state(self, state: _State, line: IRValue, position: IRValue) -> _State:
        """Combine the elements at a position with the state."""
        parts = self._load(line, position)
        if self._is_search:
            (value,) = parts
            best, index = state
            wins = self._beats(value, best)
            return [wins.select(value, best), wins.select(position.cast(self._state_type), index)]
        parts = [x.cast(self._state_type) for x in parts]
        if self._combine == "multiply" and len(parts) == 2:
            (a, b), (c, d) = state, parts
            state = [a * c - b * d, a * d + b * c]
        else:
            state = [SIMPLE_OPERATIONS[self._combine](a, b) for a, b in zip(state, parts)]
        if self._keeps_all:
            self._store([x.cast(self._part_type) for x in state], line, position)
        return state

    def _finish(self, state: _State, line: IRValue) -> None:
        """Store the result of a fold, unless every running total has been stored already."""
        if self._is_search:
            _, index = state
            self._store([index.cast(WORD)], line, 0)
        elif not self._keeps_all:
            self._store([x.cast(self._part_type) for x in state], line, 0)

    def _store(self, parts: list[IRValue], line: IRValue, position: IRValue | int) -> None:
        operands = self._operands
        start = self._target.offset(line * operands.target_line_stride)
        start = start.offset(operands.target_step * position)
        for offset, x in zip(self._part_offsets, parts):
            store_lanes(start.offset(offset), x, self._target_lane_stride)

    def _beats(self, a: IRValue, b: IRValue) -> IRValue:
        """Return whether `a` is strictly more extreme than `b`. NaN beats every number."""
        is_no_better = a <= b if self._combine == "argmax" else a >= b
        return ~is_no_better & b.equals(b) if a.type.kind == "f" else ~is_no_better


def _halves(x: IRValue) -> tuple[IRValue, IRValue]:
    half = x.type.lanes // 2
    return x.shuffle(range(half)), x.shuffle(range(half, 2 * half))
