"""Gives a loop's carries their memory, so that handing a value to the next step needs no copy.

The next value of a carry is written over the old one where that is safe. Where it is not, as in a
stencil, or where carries trade places, the loop *rotates* its buffers: its body works through
pointers, which exchange their memory after each iteration. That is also known as double buffering.
"""

from collections.abc import Sequence
from typing import NamedTuple, final

from unified_api.backends.native.ir.lazy_arrays import LazyArray, MemoryBuffer, new_array
from unified_api.backends.native.ir.steps import CopyStep, FallbackStep, ProgramStep
from unified_api.backends.native.ir.target import MAX_REGISTER_BYTES
from unified_api.backends.native.schedule.blocks import StepBlock


class FinishedBody(NamedTuple):
    """A loop's body, with what the loop around it needs to know about the carries."""

    steps: list[ProgramStep]
    rotations: list[list[MemoryBuffer]]  # as a `LoopStep` has them
    epilogue: list[CopyStep]  # likewise
    final: list[LazyArray]  # the carries after the last iteration
    memory: list[MemoryBuffer]  # every buffer that holds a carry at some time


def store_next(block: StepBlock, old: MemoryBuffer, value: LazyArray) -> MemoryBuffer:
    """Store what `old` is to hold once the block ends, and return the buffer that then has it."""
    if value.is_whole_buffer and value.buffer is old:
        return old
    new = new_array(value.shape, value.dtype)
    block.store_result(new, value)
    return new.buffer


@final
class LoopCarries:
    """The carries of one loop.

    Args:
        outer: The block that the loop is in.
        initial: Whole buffers of that block with the first values, which the loop may overwrite.
        length: The number of iterations, or `None` if that is not known at compile time.

    Attributes:
        current: The carries as the body reads them.
    """

    def __init__(self, outer: StepBlock, initial: Sequence[LazyArray], length: int | None) -> None:
        self._outer = outer
        self._length = length
        self.current = list(initial)
        self._movable: set[MemoryBuffer] = set()  # the pointers that may take part in a rotation
        for index, x in enumerate(initial):
            if x.buffer.size > MAX_REGISTER_BYTES:
                self.current[index] = new_array(x.shape, x.dtype)
                self.current[index].buffer.first_target = x.buffer
                self._movable.add(self.current[index].buffer)
        # For each carry's buffer, the buffer that has its next value when an iteration ends.
        self._sources: dict[MemoryBuffer, MemoryBuffer] = {}
        # Each buffer that a next value may overwrite, with the buffer of that value.
        self._updates: list[tuple[MemoryBuffer, MemoryBuffer]] = []

    def store(
        self, block: StepBlock, values: Sequence[LazyArray], origins: Sequence[int | None]
    ) -> None:
        """Store the next carries, at the end of the loop's body.

        `origins` has the position of the carry that each value is an update of, if there is one.
        """
        if any(_returns_to_python(step) for step in block.steps):
            self._movable = set()  # NumPy's kernels need views of memory that stays in place
        # For each pointer whose memory a next carry takes over, the pointer of that carry.
        heirs: dict[MemoryBuffer, MemoryBuffer] = {}
        pairs = [(old.buffer, value) for old, value in zip(self.current, values)]
        wishes = [(old, value.buffer) for old, value in pairs if value.is_whole_buffer]
        wishes += [
            (old, self.current[origin].buffer)
            for (old, _), origin in zip(pairs, origins)
            if origin is not None
        ]
        inherited: dict[MemoryBuffer, MemoryBuffer] = {}  # the inverse of `heirs`
        for old, wanted in wishes:
            if {old, wanted} <= self._movable and wanted not in heirs and old not in inherited:
                heirs[wanted] = old
                inherited[old] = wanted
        for old, value in pairs:
            freed = inherited.get(old, old)
            while old not in inherited and freed in heirs:
                freed = heirs[freed]
            new = store_next(block, freed, value)
            self._sources[old] = new
            if new is not freed:
                self._updates.append((freed, new))

    def finish(self, block: StepBlock) -> FinishedBody:
        """Finish the loop's body. Each copy into a pointer that it would end with is left out."""
        steps = block.finish(self._updates)
        sources = {old: new.root() for old, new in self._sources.items() if old in self._movable}
        spares = {new: old for old, new in self._updates if old in self._movable}
        spares = {new: old for new, old in spares.items() if not new.alias_of}
        for new in spares:
            new.first_target = MemoryBuffer(new.size, owner=self._outer)
        steps = [x for x in steps if not (isinstance(x, CopyStep) and _ends_update(x, spares))]
        rotations = _cycles(sources | spares)

        final_memory = {x.buffer: x.buffer.first_target or x.buffer for x in self.current}
        memory = dict.fromkeys(final_memory.values())
        epilogue = []
        for pointers in rotations:
            targets = [pointer.first_target for pointer in pointers if pointer.first_target]
            memory |= dict.fromkeys(targets)
            for index, pointer in enumerate(pointers):
                if self._length is not None:
                    final_memory[pointer] = targets[(index + self._length) % len(targets)]
                elif pointer not in spares:  # where it ends up is known only at run time
                    result = final_memory[pointer] = MemoryBuffer(pointer.size, owner=self._outer)
                    memory[result] = None
                    epilogue.append(CopyStep.between(pointer, result))
        for pointer in {x.buffer for x in self.current}.difference(*rotations):
            pointer.alias_of = pointer.first_target  # it never moves, so it needs no register
        final = [x.in_buffer(final_memory[x.buffer]) for x in self.current]
        return FinishedBody(steps, rotations, epilogue, final, list(memory))


def _returns_to_python(step: ProgramStep) -> bool:
    """Return whether a step runs a NumPy kernel, other than to raise the error of a check."""
    return any(isinstance(x, FallbackStep) and not x.node.op.error for x in step.walk())


def _ends_update(copy: CopyStep, spares: dict[MemoryBuffer, MemoryBuffer]) -> bool:
    return spares.get(copy.source) is copy.target


def _cycles(sources: dict[MemoryBuffer, MemoryBuffer]) -> list[list[MemoryBuffer]]:
    """Return the cycles of a permutation that have several members, each followed by its source."""
    remaining = dict(sources)
    cycles = []
    for first in sources:
        cycle = []
        member = first
        while member in remaining:
            cycle.append(member)
            member = remaining.pop(member)
        if len(cycle) > 1:
            cycles.append(cycle)
    return cycles
