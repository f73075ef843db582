"""Emits a `scan` or `while_loop`, with its whole body, as one routine.

A *routine* is one function of machine code, which a step of a compiled program calls.
"""

from collections.abc import Sequence
from functools import partial
from typing import final

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.builder import (
    BOOL,
    POINTER,
    VOID,
    WORD,
    FunctionBuilder,
    IRValue,
)
from unified_api.backends.native.codegen.emit_loop_nest import emit_loop_nest
from unified_api.backends.native.ir.inlined_loops import (
    REPORT_ANY_FAILED,
    REPORT_DETAIL,
    REPORT_FLAGS,
    CopyBytes,
    ExitIf,
    ForLoop,
    IfElse,
    InlinedAddress,
    InlinedLoop,
    InlinedStatement,
    RunNest,
)
from unified_api.backends.native.ir.target import WORD_BYTES


def emit_inlined_loop(f: FunctionBuilder, routine: InlinedLoop) -> None:
    """Emit one task of a loop. Small buffers go on the stack, and so end up in registers."""
    loop, buffers = routine.loop, routine.buffers
    tasks, report, *given = f.operands(2 + sum(x.is_operand for x in buffers))
    operands = iter(given)
    originals = [next(operands) if x.is_operand else None for x in buffers]
    bases = {}
    for index, (buffer, original) in enumerate(zip(buffers, originals)):
        if original and buffer.task_stride:
            bases[index] = original.offset(f.task * buffer.task_stride)
        elif original and not buffer.local_size:
            bases[index] = original
        else:
            bases[index] = f.alloca(buffer.local_size)
            if original:
                _memcpy(bases[index], original, buffer.local_size)

    start: IRValue | int = 0
    stop: IRValue | int = loop.length
    if routine.is_parallel:
        start = f.task * loop.length // tasks.to_word()
        stop = (f.task + 1) * loop.length // tasks.to_word()
    _StatementEmitter(f, bases, report, routine.unrolls).emit_loop(loop, start, stop)

    for index, (buffer, original) in enumerate(zip(buffers, originals)):
        if original and buffer.local_size and buffer.is_written:
            _memcpy(original, bases[index], buffer.local_size)


def _memcpy(target: IRValue, source: IRValue, size: int) -> None:
    f = target.f
    is_volatile = f.constant(BOOL, 0)
    f.call("llvm.memcpy.p0.p0.i64", VOID, target, source, f.constant(WORD, size), is_volatile)


@final
class _StatementEmitter:
    """Emits the statements of one routine.

    `bases` has a pointer for each `InlinedAddress.base`: to the start of a buffer, or to the
    memory that a row or a rotating pointer stands for in the current iteration.
    """

    def __init__(
        self, f: FunctionBuilder, bases: dict[int, IRValue], report: IRValue, unrolls: bool
    ) -> None:
        self._f = f
        self._bases = bases
        self._report = report
        self._unrolls = unrolls

    def pointer(self, address: InlinedAddress) -> IRValue:
        return self._bases[address.base].offset(address.offset)

    def emit_loop(self, loop: ForLoop, start: IRValue | int, stop: IRValue | int) -> None:
        """Emit a range of a loop's iterations, which ends early once the loop's flag is false."""
        f = self._f
        after = f.new_label()
        slots = {x.base: f.alloca(WORD_BYTES) for x in loop.pointers}
        for pointer in loop.pointers:
            slots[pointer.base].store(self.pointer(pointer.first))
        with f.loop(start, stop) as iteration:
            self._bases.update({base: slot.load(POINTER) for base, slot in slots.items()})
            if loop.flag:
                f.jump_if(~self.pointer(loop.flag).load(BOOL), after)
            if loop.polling_cycles:
                interrupts.spend(f, loop.polling_cycles)
            for row in loop.rows:
                self._bases[row.base] = self.pointer(row.first).offset(iteration.index * row.stride)
            self._emit_statements(loop.body)
            for pointer in loop.pointers:
                slots[pointer.base].store(self._bases[pointer.source])
        f.start_block(after)
        self._bases.update({base: slot.load(POINTER) for base, slot in slots.items()})
        self._emit_statements(loop.epilogue)

    def _emit_check(self, check: ExitIf) -> None:
        """Emit code that fills in the report and leaves the routine, if a check has failed."""
        f = self._f
        true = f.constant(BOOL, 1)
        with f.when(self.pointer(check.flag).load(BOOL), is_rare=True):
            self._report.offset(REPORT_DETAIL).store(self.pointer(check.detail).load(WORD))
            self._report.offset(REPORT_ANY_FAILED).store(true)
            self._report.offset(REPORT_FLAGS + check.number).store(true)
            f.return_if(true)

    def _emit_statements(self, statements: Sequence[InlinedStatement]) -> None:
        f = self._f
        for statement in statements:
            match statement:
                case RunNest(scheduled, operands):
                    emit_loop_nest(f, scheduled, list(map(self.pointer, operands)), self._unrolls)
                case CopyBytes(target, source, size):
                    _memcpy(self.pointer(target), self.pointer(source), size)
                case ExitIf():
                    self._emit_check(statement)
                case IfElse(flag, if_true, if_false):
                    holds = self.pointer(flag).load(BOOL)
                    branches = [partial(self._emit_branch, x) for x in (if_true, if_false)]
                    f.if_else(holds, *branches)
                case ForLoop():
                    self.emit_loop(statement, 0, statement.length)

    def _emit_branch(self, statements: Sequence[InlinedStatement]) -> list[IRValue]:
        """Emit one side of a branch. It has no values to return, as its results are in memory."""
        self._emit_statements(statements)
        return []
