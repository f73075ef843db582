"""From steps to the table that the driver runs.

An arena starts with the registers. The first is 0, the next hold the addresses of the arena and of
the call's arrays, and the rest are the counters and moving rows of loops.
"""

import collections
import itertools
from collections.abc import Collection, Sequence
from typing import final

import numpy as np

from unified_api.backends.native.codegen import emit_driver as runtime
from unified_api.backends.native.codegen.jit import Code, compile_routines
from unified_api.backends.native.ir.lazy_arrays import Buffer, in_memory
from unified_api.backends.native.ir.routines import Builtin, Routine
from unified_api.backends.native.ir.steps import Branch, Call, Copy, Host, Loop, Place, Step, place
from unified_api.backends.native.schedule.memory_planning import lay_out
from unified_api.backends.shared.passes.liveness import ALIGNMENT

ARENA = 1  # its register
_STEP_CYCLES = 20
_UNNOTICED = 600  # cycles, beside the Python around any call


@final
class Assembly:
    """`hosts` has, by its address, each step that is Python's and the address of the next.

    Once a step has written to a buffer that is `atomic`, the driver does not pause for signals.
    """

    def __init__(
        self, steps: Sequence[Step], arrays: Sequence[Buffer], atomic: Collection[Buffer]
    ) -> None:
        self.registers = {buffer: ARENA + 1 + i for i, buffer in enumerate(arrays)}
        count, self._counters = ARENA + 1 + len(arrays), {}
        for loop in (x for step in steps for x in step.walk() if isinstance(x, Loop)):
            self._counters[loop] = count
            self.registers.update({row: count + 1 + i for i, row in enumerate(loop.rows)})
            count += 1 + len(loop.rows)
        self.offsets, self.size = lay_out(steps, self.registers, 8 * count + -8 * count % ALIGNMENT)
        self._words: list[int] = []
        self._routines: dict[Routine, list[int]] = {}  # and the words that hold each one's address
        self._cycles = collections.Counter[Routine]()  # that a call spends in each
        self._repeats = 1
        self._jumps: list[int] = []
        self._hosts: dict[int, Host] = {}
        self._held: set[Buffer | Code] = set()  # the table has their addresses
        self._atomic, self._pauses, self.is_threaded = set(atomic), True, False
        self._emit(steps)
        end = self._step(None, [])

        self._cycles[Builtin.BIND_ARRAYS] = 0
        codes = compile_routines(self._cycles, _cold(self._cycles))
        self._held.update(codes.values())
        self.bind, self.drive = (codes[x].address for x in (Builtin.BIND_ARRAYS, Builtin.DRIVER))
        self._table = np.array(self._words, np.int64)
        self.start = start = self._table.ctypes.data
        for routine, words in self._routines.items():
            self._table[words] = codes[routine].address
        self._table[self._jumps] += start
        self.end, length = start + 8 * end, 8 * (runtime.HEADER + 2)
        self.hosts = {start + 8 * i: (x, start + 8 * i + length) for i, x in self._hosts.items()}
        del self._words, self._routines, self._cycles, self._jumps

    def operand(self, where: Place) -> tuple[int, int]:
        """A register, and how far on from its value the place is."""
        buffer, offset = where
        if buffer is None:
            return 0, offset
        if (root := buffer.root()).constant is not None:
            self._held.add(root)
            return 0, root.constant.ctypes.data + offset
        if root in self.registers:
            return self.registers[root], offset
        return ARENA, self.offsets[root] + offset

    def _step(
        self,
        routine: Routine | None,
        operands: Sequence[tuple[int, int]],
        cycles: int = 0,
        tasks: int = 1,
    ) -> int:
        index, words = len(self._words), self._words
        assert len(operands) <= runtime.MOST_OPERANDS
        if routine:
            self._routines.setdefault(routine, []).append(index)
            self._cycles[routine] += (cycles + _STEP_CYCLES) * self._repeats
        self._cycles[Builtin.DRIVER] += _STEP_CYCLES * self._repeats
        words += [0, tasks, 0, (cycles + _STEP_CYCLES) * self._pauses, len(operands) or 1]
        for operand in operands or [(0, 0)]:
            words += operand
        return index

    def _aim(self, step: int, target: int | None = None) -> None:
        """Have a step jump to another; by default, to the next that is made."""
        self._words[step + 2] = 8 * (len(self._words) if target is None else target)
        self._jumps.append(step + 2)

    def _emit(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if self._atomic and not self._atomic.isdisjoint(x.root() for x in step.writes):
                self._pauses = False
            match step:
                case Call(routine=routine, operands=operands, cycles=cycles, tasks=tasks):
                    call = self._step(routine, list(map(self.operand, operands)), cycles, tasks)
                    if step.again:
                        self._aim(call, call)
                    self.is_threaded |= tasks > 1
                case Copy(source=source, target=target):
                    places = (target, 0), (source, 0), (None, source.size)
                    self._step(Builtin.COPY, list(map(self.operand, places)), source.size // 8)
                case Host():
                    self._hosts[self._step(None, [])] = step
                case Branch(flag=flag, if_true=if_true, if_false=if_false):
                    skip = self._step(Builtin.JUMP_UNLESS, [self.operand(place(flag))])
                    self._emit(if_true)
                    if if_false:
                        done = self._step(Builtin.JUMP_UNLESS, [(ARENA, 0)])  # which is always 0
                        self._aim(skip)
                        self._emit(if_false)
                        skip = done
                    self._aim(skip)
                case Loop():
                    self._loop(step)

    def _loop(self, loop: Loop) -> None:
        counter, views = 8 * self._counters[loop], [row.rows for row in loop.rows if row.rows]
        firsts = [(0, loop.length), *[self.operand(place(x)) for x in views]]
        for index, first in enumerate(firsts):
            self._step(Builtin.SET_WORD, [(ARENA, counter + 8 * index), first])
        top, outside = len(self._words), self._repeats
        self._repeats *= loop.likely_length
        test = loop.flag and self._step(Builtin.JUMP_UNLESS, [self.operand(place(loop.flag))])
        self._emit(loop.body)
        moves = in_memory(np.array([-1, *[x.term.strides[0] for x in views]], np.int64))
        operands = (ARENA, counter), self.operand(place(moves)), (0, 8 * len(firsts))
        self._aim(self._step(Builtin.ADVANCE_LOOP, operands), top)
        if test:
            self._aim(test)
        self._repeats = outside


def _cold(cycles: collections.Counter[Routine]) -> set[Routine]:
    """The routines whose time, all together, does not show in a call's."""
    routines = sorted(cycles, key=cycles.__getitem__)
    sums = itertools.accumulate(cycles[routine] for routine in routines)
    most = max(_UNNOTICED, cycles.total() // 400)
    return {routine for routine, total in zip(routines, sums) if total <= most}
