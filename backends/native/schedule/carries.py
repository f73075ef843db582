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
    rotations: list[list[MemoryBuffer]]  # see `LoopStep`
    epilogue: list[CopyStep]  # the copies out of the pointers, once the loop has ended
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
        inherited = self._inherited_memory(values, origins)
        heirs = {source: carry for carry, source in inherited.items()}
        for carry, value in zip(self.current, values):
            old = carry.buffer
            if old in inherited:
                freed = inherited[old]
            else:  # it takes its own memory, or else the memory that its heirs leave unused
                freed = old
                while freed in heirs:
                    freed = heirs[freed]
            new = store_next(block, freed, value)
            self._sources[old] = new
            if new is not freed:
                self._updates.append((freed, new))

    def _inherited_memory(
        self, values: Sequence[LazyArray], origins: Sequence[int | None]
    ) -> dict[MemoryBuffer, MemoryBuffer]:
        """Map a carry's pointer to the pointer whose memory it takes over, and so is *heir* to.

        A pointer has at most one heir. A next value that is an old carry itself has the first
        claim, ahead of a value that is an update of that carry.
        """
        pointers = [x.buffer for x in self.current]
        claims = [(old, x.buffer) for old, x in zip(pointers, values) if x.is_whole_buffer]
        claims += [(old, pointers[i]) for old, i in zip(pointers, origins) if i is not None]
        inherited: dict[MemoryBuffer, MemoryBuffer] = {}
        unclaimed = set(self._movable)
        for old, wanted in claims:
            if old in self._movable and old not in inherited and wanted in unclaimed:
                unclaimed.remove(wanted)
                inherited[old] = wanted
        return inherited

    def finish(self, block: StepBlock) -> FinishedBody:
        """Finish the loop's body. Each copy into a pointer that it would end with is left out."""
        steps = block.finish(self._updates)
        sources = {old: new.root() for old, new in self._sources.items() if old in self._movable}
        # A next value that could not overwrite its buffer gets a *spare* pointer in the rotation.
        spares = {
            new: old for old, new in self._updates if old in self._movable and not new.alias_of
        }
        for new in spares:
            new.first_target = MemoryBuffer(new.size, owner=self._outer)
        steps = [step for step in steps if not _copies_from_spare(step, spares)]
        rotations = _permutation_cycles(sources | spares)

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
                    result = MemoryBuffer(pointer.size, owner=self._outer)
                    final_memory[pointer] = result
                    memory[result] = None
                    epilogue.append(CopyStep.between(pointer, result))
        for pointer in {x.buffer for x in self.current}.difference(*rotations):
            pointer.alias_of = pointer.first_target  # it never moves, so it needs no register
        final = [x.in_buffer(final_memory[x.buffer]) for x in self.current]
        return FinishedBody(steps, rotations, epilogue, final, list(memory))


def _returns_to_python(step: ProgramStep) -> bool:
    """Return whether a step runs a NumPy kernel, other than to raise the error of a check."""
    return any(isinstance(x, FallbackStep) and not x.node.op.error for x in step.walk())


def _copies_from_spare(step: ProgramStep, spares: dict[MemoryBuffer, MemoryBuffer]) -> bool:
    """Return whether a step copies a spare over its old buffer, which rotating makes needless."""
    return isinstance(step, CopyStep) and spares.get(step.source) is step.target


def _permutation_cycles(sources: dict[MemoryBuffer, MemoryBuffer]) -> list[list[MemoryBuffer]]:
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
