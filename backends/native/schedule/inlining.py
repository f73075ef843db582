"""A pass that compiles a loop of short steps, with its whole body, into one routine.

The driver, which runs a program's steps one by one, spends some cycles between any two of them.
That would be most of the time of a loop over scalars or small vectors. Inside one routine there is
no such cost, and small carries stay in registers.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import final

from unified_api.backends.native.ir.inlined_loops import (
    CopyBytes,
    ExitIf,
    ForLoop,
    IfElse,
    InlinedAddress,
    InlinedBuffer,
    InlinedLoop,
    InlinedRow,
    InlinedStatement,
    RunNest,
)
from unified_api.backends.native.ir.lazy_arrays import MemoryBuffer
from unified_api.backends.native.ir.loop_nests import ScheduledNest
from unified_api.backends.native.ir.routines import Builtin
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
from unified_api.backends.native.ir.target import WORD_BYTES

_MAX_INSTRUCTIONS = 600  # in one routine, to bound the compile time
_NEST_INSTRUCTIONS = 6  # the estimate for a nest's loops, apart from its values and stores
_STEP_INSTRUCTIONS = 4  # the estimate for a copy, a check, a branch or a loop
_LONG_STEP_CYCLES = 1000  # next to a step this long, the driver's cost does not show
_BURST_CYCLES = 1 << 24  # the routine returns after about this long, so that Ctrl-C is seen
_MAX_LOCAL_BYTES = 128  # a buffer up to this size is copied to the stack, to end up in registers


def inline_short_loops(steps: Sequence[ProgramStep]) -> list[ProgramStep]:
    """Return the steps with every suitable loop, at any depth, replaced by a call."""
    result: list[ProgramStep] = []
    for step in steps:
        if isinstance(step, LoopStep) and _should_inline(step):
            result += _inline(step)
        elif isinstance(step, LoopStep):
            result.append(dataclasses.replace(step, body=inline_short_loops(step.body)))
        elif isinstance(step, BranchStep):
            if_true = inline_short_loops(step.if_true)
            if_false = inline_short_loops(step.if_false)
            result.append(dataclasses.replace(step, if_true=if_true, if_false=if_false))
        else:
            result.append(step)
    return result


def _should_inline(loop: LoopStep) -> bool:
    """Return whether a loop is small, calls only short nests, and needs Python only to raise."""
    instructions = 0
    for step in loop.walk():
        match step:
            case CallStep(routine=ScheduledNest(nest=nest), tasks=1) if (
                step.cycles < _LONG_STEP_CYCLES
            ):
                instructions += len(nest.instructions) + len(nest.stores) + _NEST_INSTRUCTIONS
            case CallStep():
                return False
            case FallbackStep(node=node) if not node.op.error:
                return False
            case _:
                instructions += _STEP_INSTRUCTIONS
    return instructions <= _MAX_INSTRUCTIONS and _cycles(loop.body) <= _BURST_CYCLES


def _cycles(steps: Sequence[ProgramStep]) -> int:
    """Estimate the most cycles that the steps can take. The result is never 0."""
    total = 1
    for step in steps:
        match step:
            case CallStep(cycles=cycles):
                total += cycles
            case CopyStep(source=source):
                total += source.size // COPY_BYTES_PER_CYCLE
            case BranchStep(if_true=if_true, if_false=if_false):
                total += _cycles(if_true) + _cycles(if_false)
            case LoopStep(body=body, length=length):
                total += length * _cycles(body)
    return total


def _inline(loop: LoopStep) -> Iterator[ProgramStep]:
    """Yield the steps that replace a loop: reset its counter, call its routine, and run its checks.

    A check that fails only ends the routine. Its own step then sees the flag, and raises the error.
    """
    translator = _LoopTranslator()
    translated = translator.loop(loop)
    check_flags = [translator.address(address_of(check.flag)) for check in translator.checks]
    written = {x.root() for step in loop.walk() for x in step.writes}
    described = []
    for buffer in translator.buffers:
        is_local = buffer.size <= _MAX_LOCAL_BYTES and not buffer.row_of
        local_size = buffer.size if is_local else 0
        described.append(InlinedBuffer(local_size, is_written=buffer in written))
    iteration_cycles = _cycles(loop.body)
    burst = min(_BURST_CYCLES // iteration_cycles, loop.length)

    counter = MemoryBuffer(WORD_BYTES)
    yield CallStep(
        reads=(),
        writes=[counter],
        routine=Builtin.SET_WORD,
        operands=[(counter, 0), (None, 0)],
    )
    buffers = [counter, *translator.buffers]
    yield CallStep(
        reads=buffers,
        writes=[counter, *written],
        routine=InlinedLoop(translated, tuple(described), tuple(check_flags), burst),
        operands=[(buffer, 0) for buffer in buffers],
        cycles=burst * iteration_cycles,
        repeats_while_true=True,
    )
    yield from translator.checks


@final
class _LoopTranslator:
    """Translates steps to the IR of inlined loops, and numbers the buffers as it meets them."""

    def __init__(self) -> None:
        self.buffers: dict[MemoryBuffer, int] = {}  # the index of each buffer to pass the routine
        self.checks: list[BranchStep] = []  # the steps that became an `ExitIf`
        self._rows: dict[MemoryBuffer, int] = {}  # the loops' current rows, numbered from -1 down

    def address(self, operand: StepOperand) -> InlinedAddress:
        """Translate an operand, and give its buffer the next index if the buffer is new."""
        buffer, offset = operand
        assert buffer
        root = buffer.root()
        if root in self._rows:
            return InlinedAddress(self._rows[root], offset)
        return InlinedAddress(self.buffers.setdefault(root, len(self.buffers)), offset)

    def loop(self, step: LoopStep) -> ForLoop:
        """Return a loop step, with its whole body, as a statement of the inlined routine."""
        rows = []
        for row in step.rows:
            assert row.row_of
            self._rows[row] = -1 - len(self._rows)
            first = self.address(address_of(row.row_of))
            rows.append(InlinedRow(self._rows[row], first, stride=row.row_of.strides[0]))
        body = self._statements(step.body)
        flag = self.address(address_of(step.flag)) if step.flag else None
        return ForLoop(body, step.length, flag, tuple(rows))

    def _statements(self, steps: Sequence[ProgramStep]) -> tuple[InlinedStatement, ...]:
        return tuple(map(self._statement, steps))

    def _statement(self, step: ProgramStep) -> InlinedStatement:
        """Return a step as a statement. A branch that only calls NumPy becomes an early exit."""
        match step:
            case CallStep(routine=ScheduledNest() as scheduled, operands=operands):
                return RunNest(scheduled, tuple(map(self.address, operands)))
            case CopyStep(source=source, target=target):
                return CopyBytes(self.address((target, 0)), self.address((source, 0)), source.size)
            case BranchStep(flag=flag, if_true=[FallbackStep()]):
                self.checks.append(step)
                return ExitIf(self.address(address_of(flag)))
            case BranchStep(flag=flag, if_true=if_true, if_false=if_false):
                condition = self.address(address_of(flag))
                return IfElse(condition, self._statements(if_true), self._statements(if_false))
        assert isinstance(step, LoopStep)
        return self.loop(step)
