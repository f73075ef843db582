"""The code of a loop whose steps are too short to be worth a call each."""

from collections.abc import Sequence
from typing import final

from unified_api.backends.native.codegen.builder import BOOL, VOID, WORD, Function, Value
from unified_api.backends.native.codegen.emit_loop_nest import nest
from unified_api.backends.native.ir.inlined_loops import (
    At,
    Choose,
    Move,
    Part,
    Repeat,
    Run,
    Slot,
    Stop,
)


def sequence(
    f: Function, loop: Repeat, slots: tuple[Slot, ...], flags: tuple[At, ...], burst: int
) -> Value:
    """Go on from the step that the first operand counts, for a burst. Return whether there is more.

    Small buffers are copied to the stack, from where LLVM takes them into registers.
    """
    counter, *given = f.operands(1 + len(slots))
    bases = [f.reserve(slot.size) if slot.size else base for slot, base in zip(slots, given)]
    local = [x for x in zip(slots, given, bases) if x[0].size]
    for slot, outside, inside in local:
        _copy(inside, outside, slot.size)
    emitter, more = _Emitter(f, dict(enumerate(bases))), f.reserve(1)
    for place in (more, *map(emitter.at, flags)):
        place.store(f.constant(BOOL, 0))
    start = counter.load(WORD)
    stop = (start + burst).at_most(loop.length)
    emitter.repeat(loop, start, stop, emitter.end)
    counter.store(stop)
    more.store(stop < loop.length)
    f.enter(emitter.end)
    for slot, outside, inside in local:
        if slot.is_written:
            _copy(outside, inside, slot.size)
    return more.load(BOOL)


def _copy(target: Value, source: Value, size: int) -> None:
    f = target.f
    volatile = f.constant(BOOL, 0)
    f.call("llvm.memcpy.p0.p0.i64", VOID, target, source, f.constant(WORD, size), volatile)


@final
class _Emitter:
    def __init__(self, f: Function, bases: dict[int, Value]) -> None:
        self.f, self.bases, self.end = f, bases, f.label()

    def at(self, place: At) -> Value:
        return self.bases[place.slot].at(place.offset)

    def repeat(self, loop: Repeat, start: Value | int, stop: Value | int, end: str) -> None:
        with self.f.loop(start, stop) as steps:
            if loop.flag:
                self.f.jump_if(~self.at(loop.flag).load(BOOL), end)
            for slot, first, stride in loop.rows:
                self.bases[slot] = self.at(first).at(steps.index * stride)
            self.parts(loop.body)

    def parts(self, parts: Sequence[Part]) -> None:
        f = self.f
        for part in parts:
            match part:
                case Run(loops, operands):
                    nest(f, loops, list(map(self.at, operands)))
                case Move(target, source, size):
                    _copy(self.at(target), self.at(source), size)
                case Stop(flag):
                    f.jump_if(self.at(flag).load(BOOL), self.end)
                case Choose(flag, if_true, if_false):
                    holds = self.at(flag).load(BOOL)
                    for condition, branch in ((holds, if_true), (~holds, if_false)):
                        with f.when(condition):
                            self.parts(branch)
                case Repeat():
                    self.repeat(part, 0, part.length, after := f.label())
                    f.enter(after)
