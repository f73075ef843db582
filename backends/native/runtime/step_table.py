"""Encodes steps as the table of words that the driver runs, and has their routines compiled.

Loops and branches become jumps between the table's rows, whose format `codegen/emit_driver.py`
describes. Each operand is a *register* plus an offset, so one table serves every call, wherever the
call's arrays are. The registers are the first words of the arena, the block of memory that holds
the call's temporaries:

- Register 0 is always 0, and serves for constants' addresses and for plain numbers.
- Register 1 holds the address of the arena itself.
- The next registers hold the addresses of the call's inputs and outputs.
- Last, each loop has a counter, followed by the address of the current row of each of its arrays,
  and by the pointers through which it rotates its carries.

A *routine* is one function of machine code, which a step of a compiled program calls.
"""

import collections
import itertools
from collections.abc import Collection, Sequence
from typing import TypeAlias, final

import numpy as np

from unified_api.backends.native.codegen.emit_driver import JUMP_WORD
from unified_api.backends.native.codegen.jit import compile_routines
from unified_api.backends.native.ir.lapack import LapackAddress
from unified_api.backends.native.ir.lazy_arrays import LazyArray, MemoryBuffer, constant_view
from unified_api.backends.native.ir.rounding import round_up
from unified_api.backends.native.ir.routines import Builtin, Routine
from unified_api.backends.native.ir.steps import (
    COPY_BYTES_PER_CYCLE,
    BranchStep,
    CallStep,
    CopyStep,
    FallbackStep,
    LoopStep,
    ProgramStep,
    StepOperand,
    address_of,
)
from unified_api.backends.native.ir.target import MAX_OPERANDS, WORD_BYTES
from unified_api.backends.native.runtime.images import (
    ARENA_REGISTER,
    ZERO_REGISTER,
    FallbackRow,
    ImageConstant,
    PlacedView,
    ProgramImage,
    constant_register,
)
from unified_api.backends.native.schedule.memory_planning import lay_out
from unified_api.backends.shared.passes.liveness import ALIGNMENT
from unified_api.core import make_spec

_DRIVER_CYCLES = 20  # the estimated overhead of each row
_MAX_TASK_CYCLES = 1 << 40  # a larger estimate means no more, and might not fit in a word
# Routines are left unoptimized if together they take at most `_NEGLIGIBLE_CYCLES`, far less than
# the Python around any call, or at most `1 / _NEGLIGIBLE_SHARE` of the call's time.
_NEGLIGIBLE_CYCLES = 600
_NEGLIGIBLE_SHARE = 400
_SHORT_WHILE_LENGTH = 4  # the steps of a line search, or of Newton's method

_EncodedOperand: TypeAlias = tuple[int, int]  # a register, and the number to add to its value


def encode_steps(
    steps: Sequence[ProgramStep],
    arrays: Sequence[LazyArray],
    input_count: int,
    overwritten: Collection[int],
    outputs: list[int],
) -> ProgramImage:
    """Return the image of some steps.

    `arrays` are the call's inputs, and then the arrays that it allocates. `outputs` are indices in
    that list, and so are `overwritten`, the inputs that outputs are written over. Once a step has
    written to such an input, the call can no longer be interrupted, so that Ctrl-C cannot leave
    some variables updated and others not.
    """
    buffers = [x.buffer for x in arrays]
    memory = _MemoryMap(steps, buffers)
    encoder = _RowEncoder(memory, [buffers[i] for i in overwritten])
    encoder.add_steps(steps)
    last_row = encoder.add_row(None, [])

    # A `while_loop` may take few steps or many, and a cold routine must be negligible either way.
    estimates = encoder.routine_cycles, encoder.least_routine_cycles
    if encoder.is_threaded:
        for cycles in estimates:
            cycles[Builtin.WORKER] = 0
    cold = set.intersection(*[set(_cold_routines(cycles)) for cycles in estimates])
    compiled = compile_routines(encoder.routine_cycles, cold)
    return ProgramImage(
        words=np.array(encoder.words, np.int64),
        routines=[(compiled[routine], rows) for routine, rows in encoder.routine_rows.items()],
        constants=memory.constants,
        jumps=encoder.jump_words,
        lapack_functions=encoder.lapack_words,
        last_row=last_row,
        fallbacks=encoder.fallback_rows,
        driver=compiled[Builtin.DRIVER],
        worker=compiled.get(Builtin.WORKER),
        arena_bytes=memory.arena_bytes,
        new_arrays=[(x.shape, x.dtype) for x in arrays[input_count:]],
        outputs=outputs,
    )


@final
class _MemoryMap:
    """Gives each buffer of some steps its place. `arrays` are the buffers of a call's arrays."""

    def __init__(self, steps: Sequence[ProgramStep], arrays: Sequence[MemoryBuffer]) -> None:
        numbers = itertools.count(ARENA_REGISTER + 1)
        self._registers = {buffer: next(numbers) for buffer in arrays}
        self.counter_registers: dict[LoopStep, int] = {}
        for loop in (x for step in steps for x in step.walk() if isinstance(x, LoopStep)):
            self.counter_registers[loop] = next(numbers)
            self._registers.update({row: next(numbers) for row in loop.rows})
            self._registers.update({x: next(numbers) for x in itertools.chain(*loop.rotations)})
        register_bytes = round_up(WORD_BYTES * next(numbers), ALIGNMENT)
        self._offsets, self.arena_bytes = lay_out(steps, self._registers, register_bytes)
        self.constants: list[ImageConstant] = []

    def encode_operand(self, operand: StepOperand) -> _EncodedOperand:
        """Return the register, and the offset from its value, that give an operand."""
        buffer, offset = operand
        if buffer is None:
            return ZERO_REGISTER, offset
        root = buffer.root()
        offset += buffer.start()
        if root.constant is not None and root not in self._registers:
            self._registers[root] = constant_register(len(self.constants))
            self.constants.append(ImageConstant(root.constant, root.may_be_users, words=[]))
        if root in self._registers:
            return self._registers[root], offset
        return ARENA_REGISTER, self._offsets[root] + offset

    def place(self, view: LazyArray) -> PlacedView:
        """Return where Python can find a view during a call."""
        register, offset = self.encode_operand(address_of(view))
        owner = view.buffer.root()
        while owner.row_of:
            owner = owner.row_of.buffer.root()
        owner_register, _ = self.encode_operand((owner, 0))
        spec = make_spec(view.shape, view.dtype)
        return PlacedView(spec, view.strides, register, offset, owner_register)


@final
class _RowEncoder:
    """Writes a table's words. A row is identified by the index of its first word.

    It notes the words that will hold addresses, which are known only when the table is loaded.
    """

    def __init__(self, memory: _MemoryMap, overwritten: Collection[MemoryBuffer]) -> None:
        self.words: list[int] = []
        self.routine_rows: dict[Routine, list[int]] = {}
        self.jump_words: list[int] = []  # these hold offsets from the start of the table
        self.lapack_words: dict[str, list[int]] = {}  # by the name of the function
        self.fallback_rows: list[FallbackRow] = []
        self.routine_cycles = collections.Counter[Routine]()  # in one call of the program
        self.least_routine_cycles = collections.Counter[Routine]()  # if each `while_loop` is short
        self.is_threaded = False
        self._memory = memory
        self._encode = memory.encode_operand
        self._overwritten = set(overwritten)
        self._is_interruptible = True
        self._repeats = 1  # about how often the current row runs in one call
        self._least_repeats = 1

    def add_row(
        self,
        routine: Routine | None,
        operands: Sequence[_EncodedOperand],
        cycles: int = 0,
        tasks: int = 1,
    ) -> int:
        """Add a row, and return it. At a row with no routine, the driver returns to Python."""
        assert len(operands) <= MAX_OPERANDS
        row = len(self.words)
        cycles += _DRIVER_CYCLES
        if routine is not None:
            self.routine_rows.setdefault(routine, []).append(row)
            self._count_cycles(routine, cycles)
        self._count_cycles(Builtin.DRIVER, _DRIVER_CYCLES)
        operands = operands or [(ZERO_REGISTER, 0)]  # the driver always reads at least one
        task_cycles = min(cycles // tasks + 1, _MAX_TASK_CYCLES)
        address = jump = 0  # both are filled in later
        self.words += [address, tasks, jump, task_cycles, self._is_interruptible, len(operands)]
        for register, offset in operands:
            offset_word = len(self.words) + 1
            if register < 0:
                self._memory.constants[constant_register(register)].words.append(offset_word)
                register = ZERO_REGISTER
            elif isinstance(offset, LapackAddress):
                self.lapack_words.setdefault(offset.name, []).append(offset_word)
                offset = 0
            self.words += [register, offset]
        return row

    def _count_cycles(self, routine: Routine, cycles: int) -> None:
        self.routine_cycles[routine] += cycles * self._repeats
        self.least_routine_cycles[routine] += cycles * self._least_repeats

    def _set_jump(self, row: int, target: int | None = None) -> None:
        """Say where to go if a row's routine returns true. The default is the next row added."""
        target = len(self.words) if target is None else target
        self.words[row + JUMP_WORD] = WORD_BYTES * target
        self.jump_words.append(row + JUMP_WORD)

    def add_steps(self, steps: Sequence[ProgramStep]) -> None:
        for step in steps:
            if self._overwritten and any(x.root() in self._overwritten for x in step.writes):
                self._is_interruptible = False
            match step:
                case CallStep():
                    operands = list(map(self._encode, step.operands))
                    self.add_row(step.routine, operands, step.cycles, step.tasks)
                    self.is_threaded |= step.tasks > 1
                case CopyStep(source=source, target=target, offset=offset):
                    operands = list(map(self._encode, [(target, offset), (source, 0)]))
                    operands.append((ZERO_REGISTER, source.size))
                    self.add_row(Builtin.COPY, operands, source.size // COPY_BYTES_PER_CYCLE)
                case FallbackStep():
                    self._add_fallback(step)
                case BranchStep():
                    self._add_branch(step)
                case LoopStep():
                    self._add_loop(step)

    def _add_fallback(self, step: FallbackStep) -> None:
        row = self.add_row(None, [])
        fallback = FallbackRow(
            position=row,
            next_position=len(self.words),
            node=step.node,
            input_specs=step.input_specs,
            inputs=list(map(self._memory.place, step.inputs)),
            outputs=list(map(self._memory.place, step.outputs)),
        )
        self.fallback_rows.append(fallback)

    def _add_branch(self, branch: BranchStep) -> None:
        """Add the rows of both sides of a branch, and the jumps that skip the side not taken."""
        skip_true = self.add_row(Builtin.JUMP_UNLESS, [self._encode(address_of(branch.flag))])
        self.add_steps(branch.if_true)
        if not branch.if_false:
            self._set_jump(skip_true)
            return
        # The arena starts with the zero register, so this row always jumps.
        skip_false = self.add_row(Builtin.JUMP_UNLESS, [(ARENA_REGISTER, 0)])
        self._set_jump(skip_true)
        self.add_steps(branch.if_false)
        self._set_jump(skip_false)

    def _add_loop(self, loop: LoopStep) -> None:
        """Add the rows that set a loop's registers, run its body, and jump back to its top."""
        # The loop's registers are consecutive: a counter that runs down to 0, and then the address
        # of the current row of each of its arrays, and then its pointers.
        counter_offset = WORD_BYTES * self._memory.counter_registers[loop]
        arrays = [row.row_of for row in loop.rows if row.row_of]
        initial = [(ZERO_REGISTER, loop.length), *[self._encode(address_of(x)) for x in arrays]]
        increments = constant_view(np.array([-1, *[x.strides[0] for x in arrays]], np.int64))
        pointers = list(itertools.chain(*loop.rotations))
        targets = [self._encode((x.first_target, 0)) for x in pointers]
        for index, value in enumerate([*initial, *targets]):
            register = (ARENA_REGISTER, counter_offset + WORD_BYTES * index)
            self.add_row(Builtin.SET_WORD, [register, value])

        top = len(self.words)
        outer_repeats = self._repeats, self._least_repeats
        self._repeats *= loop.likely_length
        self._least_repeats *= min(loop.length, _SHORT_WHILE_LENGTH) if loop.flag else loop.length
        if loop.flag:
            self.add_row(Builtin.JUMP_UNLESS, [self._encode(address_of(loop.flag))])
        self.add_steps(loop.body)
        for rotation in loop.rotations:
            for pointer in rotation[:-1]:
                number, _ = self._encode((pointer, 0))
                self.add_row(Builtin.SWAP_WORDS, [(ARENA_REGISTER, WORD_BYTES * number)])
        operands = [
            (ARENA_REGISTER, counter_offset),
            self._encode(address_of(increments)),
            (ZERO_REGISTER, WORD_BYTES * len(initial)),
        ]
        self._set_jump(self.add_row(Builtin.ADVANCE_LOOP, operands), target=top)
        if loop.flag:
            self._set_jump(top)  # the test at the top leaves the loop
        self._repeats, self._least_repeats = outer_repeats
        self.add_steps(loop.epilogue)


def _cold_routines(cycles: collections.Counter[Routine]) -> set[Routine]:
    """Return the cheapest routines, as many as together take a negligible part of a call."""
    routines = sorted(cycles, key=cycles.__getitem__)
    running_totals = itertools.accumulate(cycles[routine] for routine in routines)
    negligible = max(_NEGLIGIBLE_CYCLES, cycles.total() // _NEGLIGIBLE_SHARE)
    return {routine for routine, total in zip(routines, running_totals) if total <= negligible}
