"""Passes over one block's steps that remove needless stores and copies.

Steps are first built as if every result had a buffer of its own. These passes then make one buffer
an alias of another, wherever the old contents are no longer needed. Each takes the `block` that
owns the steps, because only that block's own temporaries may be dropped or given other memory.

A *block* is the list of steps of a program, a branch or a loop's body.
"""

import collections
import math
from collections.abc import Collection, Sequence

from unified_api.backends.native.ir.lazy_arrays import MemoryBuffer
from unified_api.backends.native.ir.steps import (
    CallStep,
    CopyStep,
    FallbackStep,
    LoopStep,
    ProgramStep,
)
from unified_api.backends.native.schedule.fusion import FusionGroup

# Ctrl-C must wait once a variable has been overwritten. This much work takes under a second.
_MAX_UNINTERRUPTED_CYCLES = 1 << 30
# A smaller temporary stays in the first cache whether or not its memory is used again at once.
_MIN_OVERWRITTEN_BYTES = 1 << 14


def try_alias(buffer: MemoryBuffer, other: MemoryBuffer, block: object, offset: int = 0) -> bool:
    """Give `buffer` the memory of `other` from `offset` on, and return whether that was allowed.

    It is allowed only for a temporary of `block` that is not an alias already.
    """
    if buffer.owner is not block or buffer.alias_of:
        return False
    buffer.alias_of = other
    buffer.alias_offset = offset
    return True


def without_dead_stores(steps: Sequence[ProgramStep], block: object) -> list[ProgramStep]:
    """Return the steps without the stores and copies to temporaries that nothing reads."""
    read_later: set[MemoryBuffer] = set()

    def is_needed(buffer: MemoryBuffer) -> bool:
        return buffer in read_later or buffer.owner is not block or bool(buffer.alias_of)

    kept = []
    for step in reversed(steps):
        if isinstance(step, FusionGroup):
            step.drop_dead_stores(is_needed)
        elif isinstance(step, CopyStep) and not is_needed(step.target):
            continue
        kept.append(step)
        read_later.update(step.reads)
    return kept[::-1]


def coalesce_copies(steps: Sequence[ProgramStep], block: object) -> None:
    """Let the source and target of a copy share memory, if nothing uses the source afterwards."""
    last_use = {x: index for index, step in enumerate(steps) for x in (*step.reads, *step.writes)}
    for index, step in enumerate(steps):
        if isinstance(step, CopyStep) and last_use[step.source] == index:
            try_alias(step.source, step.target, block, step.offset)


def lend_old_buffers(
    steps: Sequence[ProgramStep], olds: Collection[MemoryBuffer], block: object
) -> None:
    """Let a temporary that starts as a copy of a buffer take its memory, if that is then dead.

    `olds` are buffers from outside the block whose contents nothing needs after it, as a loop's
    carries are.
    """
    uses = [(x.root(), i) for i, step in enumerate(steps) for x in (*step.reads, *step.writes)]
    last_use = dict(uses)
    for index, step in enumerate(steps):
        if isinstance(step, CopyStep) and step.source in olds and last_use[step.source] == index:
            temporary = step.target.root()
            if temporary.size == step.source.size:
                try_alias(temporary, step.source, block)


def update_in_place(
    steps: Sequence[ProgramStep], updates: Sequence[tuple[MemoryBuffer, MemoryBuffer]], atomic: bool
) -> list[CopyStep]:
    """For each pair `(old, new)`, try to make the steps write `new` directly over `old`.

    Return the copies that must follow the steps, one for each pair where that is not safe. If
    `atomic`, nothing is overwritten until after the last step that could fail or run for long.
    """
    uses = collections.defaultdict(list)
    first_safe = _start_of_short_tail(steps) if atomic else 0
    for index, step in enumerate(steps):
        for buffer in (*step.reads, *step.writes):
            uses[buffer.root()].append(index)
        if atomic and any(isinstance(x, FallbackStep | LoopStep) for x in step.walk()):
            first_safe = max(first_safe, index + 1)

    copies = []
    for old, new in updates:
        if not uses[new]:
            continue
        first_write = uses[new][0]
        last_read = max(uses[old], default=-1)
        writer = steps[first_write]
        if first_write < first_safe or last_read > first_write:
            copies.append(CopyStep.between(new, old))
        elif last_read < first_write or isinstance(writer, CopyStep):
            new.alias_of = old
        elif isinstance(writer, FusionGroup) and writer.may_overwrite(old, new):
            new.alias_of = old
            writer.in_place = True
        else:
            copies.append(CopyStep.between(new, old))
    return copies


def overwrite_dying_inputs(steps: Sequence[ProgramStep], block: object) -> None:
    """Let a large result overwrite a temporary that its nest is the last to read.

    That saves memory, and the processor need not fetch the result's old contents to write it.
    """
    first_use: dict[MemoryBuffer, int] = {}
    last_use: dict[MemoryBuffer, int] = {}
    for index, step in enumerate(steps):
        for root in [buffer.root() for buffer in (*step.reads, *step.writes)]:
            if root.owner is block and root.size >= _MIN_OVERWRITTEN_BYTES:
                first_use.setdefault(root, index)
                last_use[root] = index
    for index in sorted(set(first_use.values())):
        group = steps[index]
        if not isinstance(group, FusionGroup):
            continue
        written = dict.fromkeys(x.root() for x in group.writes)
        read = dict.fromkeys(x.root() for x in group.reads)
        dying = [x for x in read if last_use.get(x) == index and x not in written]
        for new in [x for x in written if first_use.get(x) == index]:
            fitting = (x for x in dying if x.size == new.size and group.may_overwrite(x, new))
            old = next(fitting, None)
            if old:
                dying.remove(old)
                new.alias_of = old
                last_use[old] = last_use[new]
                group.in_place = True


def _start_of_short_tail(steps: Sequence[ProgramStep]) -> int:
    """Return the first position from which the remaining steps are short in all."""
    cycles = 0
    for index in reversed(range(len(steps))):
        cycles += sum(map(_compute_cycles, steps[index].walk()))
        if cycles > _MAX_UNINTERRUPTED_CYCLES:
            return index + 1
    return 0


def _compute_cycles(step: ProgramStep) -> int:
    """Estimate a step's cycles. A mere pass over memory, as an update itself is, counts as 0."""
    if not isinstance(step, FusionGroup):
        return step.cycles if isinstance(step, CallStep) else 0
    elements = math.prod(step.dims)
    is_one_pass = any(buffer.size >= elements for buffer in (*step.reads, *step.writes))
    return 0 if is_one_pass else elements * len(step.values)
