"""Emits a `scan` or `while_loop`, with its whole body, as one routine.

A *routine* is one function of machine code, which a step of a compiled program calls.
"""

from collections.abc import Sequence
from typing import final

from unified_api.backends.native.codegen.builder import BOOL, VOID, WORD, FunctionBuilder, IRValue
from unified_api.backends.native.codegen.emit_loop_nest import emit_loop_nest
from unified_api.backends.native.ir.inlined_loops import (
    CopyBytes,
    ExitIf,
    ForLoop,
    IfElse,
    InlinedAddress,
    InlinedLoop,
    InlinedStatement,
    RunNest,
)


def emit_inlined_loop(f: FunctionBuilder, routine: InlinedLoop) -> IRValue:
    """Emit a routine that runs the next iterations of a loop, and returns whether more remain.

    One call runs at most `routine.burst` iterations, so that Python can handle signals in between.
    Small buffers are copied to the stack for the call, and LLVM moves them into registers.
    """
    loop, buffers, check_flags, burst = routine
    counter, *given = f.operands(1 + len(buffers))
    bases = [f.alloca(x.local_size) if x.local_size else base for x, base in zip(buffers, given)]
    for buffer, original, local in zip(buffers, given, bases):
        if buffer.local_size:
            _memcpy(local, original, buffer.local_size)
    emitter = _StatementEmitter(f, dict(enumerate(bases)))
    # `has_more` stays false if the loop leaves early. The flags are cleared because the checks
    # that follow the routine read every flag, even a flag that the routine never reached.
    has_more = f.alloca(1)
    for flag in (has_more, *map(emitter.pointer, check_flags)):
        flag.store(f.constant(BOOL, 0))

    start = counter.load(WORD)
    stop = (start + burst).at_most(loop.length)
    emitter.emit_loop(loop, start, stop, emitter.exit_label)
    counter.store(stop)
    has_more.store(stop < loop.length)

    f.start_block(emitter.exit_label)
    for buffer, original, local in zip(buffers, given, bases):
        if buffer.local_size and buffer.is_written:
            _memcpy(original, local, buffer.local_size)
    return has_more.load(BOOL)


def _memcpy(target: IRValue, source: IRValue, size: int) -> None:
    f = target.f
    is_volatile = f.constant(BOOL, 0)
    f.call("llvm.memcpy.p0.p0.i64", VOID, target, source, f.constant(WORD, size), is_volatile)


@final
class _StatementEmitter:
    """Emits the statements of one routine.

    `bases` has a pointer for each `InlinedAddress.base`: to the start of a buffer, or to the row of
    a scanned array that belongs to the current iteration.
    """

    def __init__(self, f: FunctionBuilder, bases: dict[int, IRValue]) -> None:
        self._f = f
        self._bases = bases
        self.exit_label = f.new_label()

    def pointer(self, address: InlinedAddress) -> IRValue:
        return self._bases[address.base].offset(address.offset)

    def emit_loop(
        self, loop: ForLoop, start: IRValue | int, stop: IRValue | int, break_label: str
    ) -> None:
        """Emit a range of a loop's iterations. It jumps to `break_label` once its flag is false."""
        with self._f.loop(start, stop) as iteration:
            if loop.flag:
                self._f.jump_if(~self.pointer(loop.flag).load(BOOL), break_label)
            for row in loop.rows:
                self._bases[row.base] = self.pointer(row.first).offset(iteration.index * row.stride)
            self._emit_statements(loop.body)

    def _emit_statements(self, statements: Sequence[InlinedStatement]) -> None:
        f = self._f
        for statement in statements:
            match statement:
                case RunNest(scheduled, operands):
                    emit_loop_nest(f, scheduled, list(map(self.pointer, operands)))
                case CopyBytes(target, source, size):
                    _memcpy(self.pointer(target), self.pointer(source), size)
                case ExitIf(flag):
                    f.jump_if(self.pointer(flag).load(BOOL), self.exit_label)
                case IfElse(flag, if_true, if_false):
                    holds = self.pointer(flag).load(BOOL)
                    for condition, branch in ((holds, if_true), (~holds, if_false)):
                        with f.when(condition):
                            self._emit_statements(branch)
                case ForLoop():
                    after = f.new_label()
                    self.emit_loop(statement, 0, statement.length, after)
                    f.start_block(after)
