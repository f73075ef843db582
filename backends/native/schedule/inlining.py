"""A pass that compiles a loop of short steps, with its whole body, into one routine.

The driver, which runs a program's steps one by one, spends some cycles between any two of them.
That would be most of the time of a loop over scalars or small vectors. Inside one routine there is
no such cost, and small carries stay in registers. A loop with no carries is also shared among
threads.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple, final

import numpy as np

from unified_api.backends.native.ir.inlined_loops import (
    REPORT_ANY_FAILED,
    REPORT_DETAIL,
    REPORT_FLAGS,
    CopyBytes,
    ExitIf,
    ForLoop,
    IfElse,
    InlinedAddress,
    InlinedBuffer,
    InlinedLoop,
    InlinedPointer,
    InlinedRow,
    InlinedStatement,
    RunNest,
)
from unified_api.backends.native.ir.lazy_arrays import MemoryBuffer, constant_view, strided_view
from unified_api.backends.native.ir.loop_nests import ScheduledNest
from unified_api.backends.native.ir.rounding import round_up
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
from unified_api.backends.native.ir.target import (
    MAX_OPERANDS,
    MAX_REGISTER_BYTES,
    MAX_TASKS,
    MIN_TASK_CYCLES,
)
from unified_api.backends.shared.passes.liveness import ALIGNMENT
from unified_api.core import dtypes

# The most instructions in one routine, which bounds its compile time. A hot loop, whose body runs
# at least `_MIN_HOT_ITERATIONS` times in one call of the program, may have more.
_MAX_INSTRUCTIONS = 600
_MAX_HOT_INSTRUCTIONS = 3000
_MIN_HOT_ITERATIONS = 256
_MAX_BUFFER_OPERANDS = MAX_OPERANDS - 2  # the others are the number of tasks and the report
_NEST_INSTRUCTIONS = 6  # the estimate for a nest's loops, apart from its values and stores
_STEP_INSTRUCTIONS = 4  # the estimate for a copy, a check, a branch or a loop
_LONG_STEP_CYCLES = 1000  # next to a step this long, the driver's cost does not show
_MAX_UNPOLLED_CYCLES = 1 << 16  # a loop that may take longer than this polls for Ctrl-C
# Each task needs its own temporaries, so a loop is shared only if they take at most this much.
_MAX_PARALLEL_BYTES = 1 << 21
_MAX_PARALLEL_STACK_BYTES = 1 << 16  # the temporaries that do not fit in this are kept in the arena


def inline_short_loops(steps: Sequence[ProgramStep], repeats: int = 1) -> list[ProgramStep]:
    """Return the steps with every suitable loop, at any depth, replaced by a call.

    `repeats` estimates how often the steps run in one call of the program.
    """
    result: list[ProgramStep] = []
    for step in steps:
        if isinstance(step, LoopStep):
            result += _inlined(step, repeats) or [_with_inlined_body(step, repeats)]
        elif isinstance(step, BranchStep):
            if_true = inline_short_loops(step.if_true, repeats)
            if_false = inline_short_loops(step.if_false, repeats)
            result.append(dataclasses.replace(step, if_true=if_true, if_false=if_false))
        else:
            result.append(step)
    return result


def _with_inlined_body(loop: LoopStep, repeats: int) -> LoopStep:
    """Return a loop that the driver still runs, with the suitable loops in its body inlined."""
    body = inline_short_loops(loop.body, repeats * loop.likely_length)
    return dataclasses.replace(loop, body=body)


def _most_iterations(loop: LoopStep) -> int:
    """Estimate how often the innermost body in a loop runs."""
    inner = [_most_iterations(step) for step in loop.body if isinstance(step, LoopStep)]
    return loop.likely_length * max(inner, default=1)


def _written_buffers(loop: LoopStep) -> set[MemoryBuffer]:
    """Return the roots of the buffers that a loop writes, at any depth."""
    return {x.root() for step in loop.walk() for x in step.writes}


def _temporaries(loop: LoopStep) -> set[MemoryBuffer]:
    """Return the buffers that a loop writes, and that nothing outside it uses."""
    results = {x.root() for x in loop.writes}
    return {x for x in _written_buffers(loop) - results if not x.moves}


def _task_count(loop: LoopStep) -> int:
    """Return how many tasks would share a loop's iterations, if it were inlined."""
    if not loop.is_parallel or sum(x.size for x in _temporaries(loop)) > _MAX_PARALLEL_BYTES:
        return 1
    return max(1, min(_cycles([loop]) // MIN_TASK_CYCLES, loop.length, MAX_TASKS))


def _should_inline(loop: LoopStep, is_hot: bool, tasks: int) -> bool:
    """Return whether a loop is small, calls only short nests, and needs Python only to raise."""
    instructions = 0
    for step in loop.walk():
        match step:
            case CallStep(routine=ScheduledNest(nest=nest), tasks=1):
                if step.cycles >= _LONG_STEP_CYCLES and tasks == 1:
                    return False
                instructions += len(nest.instructions) + len(nest.stores) + _NEST_INSTRUCTIONS
            case CallStep():
                return False
            case FallbackStep(node=node) if not node.op.error:
                return False
            case _:
                instructions += _STEP_INSTRUCTIONS
    return instructions <= (_MAX_HOT_INSTRUCTIONS if is_hot else _MAX_INSTRUCTIONS)


def _cycles(steps: Sequence[ProgramStep]) -> int:
    """Estimate the cycles that the steps take. The result is never 0."""
    total = 1
    for step in steps:
        match step:
            case CallStep(cycles=cycles):
                total += cycles
            case CopyStep(source=source):
                total += source.size // COPY_BYTES_PER_CYCLE
            case BranchStep(if_true=if_true, if_false=if_false):
                total += max(_cycles(if_true), _cycles(if_false))
            case LoopStep(body=body):
                total += step.likely_length * _cycles(body)
    return total


def _inlined(loop: LoopStep, repeats: int) -> list[ProgramStep] | None:
    """Return the steps that replace a loop, or `None` if the loop should not be inlined."""
    is_hot = repeats * _most_iterations(loop) >= _MIN_HOT_ITERATIONS
    tasks = _task_count(loop)
    if not _should_inline(loop, is_hot, tasks):
        return None
    translator = _LoopTranslator()
    translated = translator.loop(loop)
    memory = _place_buffers(loop, translator.buffers, tasks)
    if len(memory.operands) > _MAX_BUFFER_OPERANDS:
        return None
    routine = InlinedLoop(translated, memory.described, is_parallel=tasks > 1, unrolls=is_hot)
    report = MemoryBuffer(REPORT_FLAGS + len(translator.checks))
    buffers = [report, *memory.operands]
    call = CallStep(
        reads=buffers,
        writes=[report, *memory.written],
        routine=routine,
        operands=[(None, tasks), *[(buffer, 0) for buffer in buffers]],
        cycles=_cycles([loop]),
        tasks=tasks,
    )
    return _with_raising(call, report, translator.checks) if translator.checks else [call]


class _RoutineMemory(NamedTuple):
    """Where an inlined loop keeps its buffers."""

    described: tuple[InlinedBuffer, ...]  # one for each buffer that the loop uses
    operands: list[MemoryBuffer]  # the buffers that are passed to the routine
    written: list[MemoryBuffer]  # the operands that the routine writes


def _place_buffers(loop: LoopStep, buffers: Collection[MemoryBuffer], tasks: int) -> _RoutineMemory:
    """Decide which of a loop's buffers live on the stack, and which the routine is passed."""
    temporaries = _temporaries(loop)
    written = _written_buffers(loop)
    per_task = _per_task_buffers([x for x in buffers if x in temporaries], tasks)
    described = []
    operands = {}  # whether each is written
    for buffer in buffers:
        if buffer in per_task:
            stride = per_task[buffer].size // tasks
            described.append(InlinedBuffer(0, is_written=True, is_operand=True, task_stride=stride))
            operands[per_task[buffer]] = True
            continue
        is_written = buffer in written
        if tasks > 1 and is_written:
            # Tasks must not share a temporary, nor write back whole copies of a shared result.
            is_local = buffer in temporaries
        else:
            is_local = buffer.size <= MAX_REGISTER_BYTES and not buffer.moves
        is_operand = not (is_local and buffer in temporaries)
        described.append(InlinedBuffer(buffer.size if is_local else 0, is_written, is_operand))
        if is_operand:
            operands[buffer] = is_written
    written_operands = [buffer for buffer, is_written in operands.items() if is_written]
    return _RoutineMemory(tuple(described), list(operands), written_operands)


def _per_task_buffers(
    temporaries: Sequence[MemoryBuffer], tasks: int
) -> dict[MemoryBuffer, MemoryBuffer]:
    """Return a buffer with a part for each task, for each temporary that overflows the stack."""
    if tasks == 1:
        return {}
    by_size = sorted(temporaries, key=lambda x: x.size)
    totals = itertools.accumulate(x.size for x in by_size)
    too_large = [x for x, total in zip(by_size, totals) if total > _MAX_PARALLEL_STACK_BYTES]
    return {x: MemoryBuffer(tasks * round_up(x.size, ALIGNMENT)) for x in too_large}


def _with_raising(
    call: CallStep, report: MemoryBuffer, checks: Sequence[FallbackStep]
) -> list[ProgramStep]:
    """Return the call of a routine that has checks, with the steps that raise their errors.

    A check that fails only ends the routine, with a report from which a later step raises.
    """
    zeros = constant_view(np.zeros(report.size, np.uint8))
    clear = CopyStep.between(zeros.buffer, report)
    raising = [_raising_from(report, number, check) for number, check in enumerate(checks)]
    if call.tasks > 1:  # one task must run the loop again, to find which failure comes first
        _, *buffer_operands = call.operands
        rerun = dataclasses.replace(call, operands=[(None, 1), *buffer_operands], tasks=1)
        raising = [clear, rerun, *raising]
    any_failed = strided_view(report, (), dtypes.bool, (), REPORT_ANY_FAILED)
    return [clear, call, BranchStep(call.reads, [], any_failed, if_true=raising, if_false=[])]


def _raising_from(report: MemoryBuffer, number: int, check: FallbackStep) -> ProgramStep:
    """Return the step that raises a check's error, if a routine's report names that check."""
    flag = strided_view(report, (), dtypes.bool, (), REPORT_FLAGS + number)
    detail = strided_view(report, (), dtypes.int64, (), REPORT_DETAIL)
    raises = dataclasses.replace(check, reads=[report], inputs=[flag, detail])
    return BranchStep([report], [], flag, if_true=[raises], if_false=[])


@final
class _LoopTranslator:
    """Translates steps to the IR of inlined loops, and numbers the buffers as it meets them."""

    def __init__(self) -> None:
        self.buffers: dict[MemoryBuffer, int] = {}  # the index of each buffer to pass the routine
        self.checks: list[FallbackStep] = []  # the step that raises, for each `ExitIf`
        self._rows: dict[MemoryBuffer, int] = {}  # the loops' rows and pointers, from -1 down

    def address(self, operand: StepOperand) -> InlinedAddress:
        """Translate an operand, and give its buffer the next index if the buffer is new."""
        buffer, offset = operand
        assert buffer
        root = buffer.root()
        offset += buffer.start()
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
        pointers = []
        for rotation in step.rotations:
            bases = [self._rows.setdefault(x, -1 - len(self._rows)) for x in rotation]
            for pointer, base, source in zip(rotation, bases, [*bases[1:], bases[0]]):
                first = self.address((pointer.first_target, 0))
                pointers.append(InlinedPointer(base, first, source))
        body = self._statements(step.body)
        flag = self.address(address_of(step.flag)) if step.flag else None
        cycles = _cycles(step.body)
        polls = step.length * cycles > _MAX_UNPOLLED_CYCLES
        return ForLoop(
            body=body,
            length=step.length,
            flag=flag,
            rows=tuple(rows),
            pointers=tuple(pointers),
            epilogue=self._statements(step.epilogue),
            polling_cycles=cycles if polls else 0,
        )

    def _statements(self, steps: Sequence[ProgramStep]) -> tuple[InlinedStatement, ...]:
        return tuple(map(self._statement, steps))

    def _statement(self, step: ProgramStep) -> InlinedStatement:
        """Return a step as a statement. A branch that only calls NumPy becomes an early exit."""
        match step:
            case CallStep(routine=ScheduledNest() as scheduled, operands=operands):
                return RunNest(scheduled, tuple(map(self.address, operands)))
            case CopyStep(source=source, target=target, offset=offset):
                start = self.address((target, offset))
                return CopyBytes(start, self.address((source, 0)), source.size)
            case BranchStep(if_true=[FallbackStep() as check]):
                flag_address, detail = [self.address(address_of(x)) for x in check.inputs]
                self.checks.append(check)
                return ExitIf(flag_address, detail, number=len(self.checks) - 1)
            case BranchStep(flag=flag, if_true=if_true, if_false=if_false):
                condition = self.address(address_of(flag))
                return IfElse(condition, self._statements(if_true), self._statements(if_false))
        assert isinstance(step, LoopStep)
        return self.loop(step)
