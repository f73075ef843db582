"""Making one routine of a loop whose steps take less time than the driver does between them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import final

from unified_api.backends.native.ir.inlined_loops import (
    At,
    Choose,
    InlinedLoop,
    Move,
    Part,
    Repeat,
    Run,
    Slot,
    Stop,
)
from unified_api.backends.native.ir.lazy_arrays import Buffer
from unified_api.backends.native.ir.loop_nests import Loops
from unified_api.backends.native.ir.routines import Builtin
from unified_api.backends.native.ir.steps import Branch, Call, Copy, Host, Loop, Place, Step, place

_MOST_CODE = 600  # instructions
_LONG_STEP = 1000  # cycles, beside which the driver's do not show
_BURST = 1 << 24  # cycles after which the routine returns, so that Ctrl-C is seen
_REGISTERS = 128  # bytes of a buffer that may be kept in them


def inlined(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, Loop) and _is_short(step):
            yield from _whole(step)
        elif isinstance(step, Loop):
            yield dataclasses.replace(step, body=list(inlined(step.body)))
        elif isinstance(step, Branch):
            if_true, if_false = list(inlined(step.if_true)), list(inlined(step.if_false))
            yield dataclasses.replace(step, if_true=if_true, if_false=if_false)
        else:
            yield step


def _is_short(loop: Loop) -> bool:
    code = 0
    for step in loop.walk():
        match step:
            case Call(routine=Loops() as loops, tasks=1, cycles=cycles) if cycles < _LONG_STEP:
                code += len(loops.kernel.instructions) + len(loops.kernel.stores) + 6
            case Call():
                return False
            case Host(node=node) if not node.op.error:
                return False
            case _:
                code += 4
    return code <= _MOST_CODE and _cycles(loop.body) <= _BURST


def _cycles(steps: Sequence[Step]) -> int:
    total = 1
    for step in steps:
        match step:
            case Call(cycles=cycles):
                total += cycles
            case Copy(source=source):
                total += source.size // 8
            case Branch(if_true=if_true, if_false=if_false):
                total += _cycles(if_true) + _cycles(if_false)
            case Loop(body=body, length=length):
                total += length * _cycles(body)
    return total


def _whole(loop: Loop) -> Iterator[Step]:
    """A check that fails ends the routine, and is then made again to raise its error."""
    names, counter = _Names(), Buffer(8)
    (repeat,) = names.parts([loop])
    written = {x.root() for step in loop.walk() for x in step.writes}
    slots = [
        Slot(x.size * (x.size <= _REGISTERS and not x.rows), x in written) for x in names.slots
    ]
    flags = tuple([names.at(place(check.flag)) for check in names.checks])
    cycles = _cycles(loop.body)
    burst = min(_BURST // cycles, loop.length)
    routine = InlinedLoop(repeat, tuple(slots), flags, burst)
    buffers = [counter, *names.slots]
    operands = [(x, 0) for x in buffers]
    yield Call((), [counter], Builtin.SET_WORD, [(counter, 0), (None, 0)], "count")
    yield Call(buffers, [counter, *written], routine, operands, "loop", burst * cycles, again=True)
    yield from names.checks


@final
class _Names:
    def __init__(self) -> None:
        self.slots: dict[Buffer, int] = {}
        self.rows: dict[Buffer, int] = {}
        self.checks: list[Branch] = []

    def at(self, where: Place) -> At:
        assert where[0]
        root = where[0].root()
        return At(self.rows.get(root) or self.slots.setdefault(root, len(self.slots)), where[1])

    def parts(self, steps: Sequence[Step]) -> tuple[Part, ...]:
        return tuple(map(self._part, steps))

    def _part(self, step: Step) -> Part:
        match step:
            case Call(routine=Loops() as loops, operands=operands):
                return Run(loops, tuple(map(self.at, operands)))
            case Copy(source=source, target=target):
                return Move(self.at((target, 0)), self.at((source, 0)), source.size)
            case Branch(flag=flag, if_true=[Host()]):
                self.checks.append(step)
                return Stop(self.at(place(flag)))
            case Branch(flag=flag, if_true=if_true, if_false=if_false):
                return Choose(self.at(place(flag)), self.parts(if_true), self.parts(if_false))
        assert isinstance(step, Loop)
        rows = []
        for row in step.rows:
            assert row.rows
            self.rows[row] = slot = -1 - len(self.rows)
            rows.append((slot, self.at(place(row.rows)), row.rows.term.strides[0]))
        body = self.parts(step.body)
        return Repeat(body, step.length, step.flag and self.at(place(step.flag)), tuple(rows))
