"""Gives each temporary buffer an offset in the arena, the one allocation that holds them all.

The planner replays the program's allocations and frees at compile time, so buffers whose live
ranges do not overlap may share memory.
"""

import bisect
import collections
import itertools
from collections.abc import Collection, Sequence
from typing import final

from unified_api.backends.native.ir.lazy_arrays import MemoryBuffer
from unified_api.backends.native.ir.rounding import round_up
from unified_api.backends.native.ir.steps import BranchStep, LoopStep, ProgramStep
from unified_api.backends.shared.passes.liveness import ALIGNMENT


def lay_out(
    steps: Sequence[ProgramStep], external: Collection[MemoryBuffer], start: int
) -> tuple[dict[MemoryBuffer, int], int]:
    """Return the offset of each temporary, from `start` on, and the size that the arena needs.

    Constants, the rows and pointers of loops, and the `external` buffers are elsewhere.
    """
    ranges = _LiveRanges(steps)
    allocations = collections.defaultdict(list)
    frees = collections.defaultdict(list)
    for buffer, first_use in ranges.first_use.items():
        if buffer.constant is None and not buffer.moves and buffer not in external:
            allocations[first_use].append(buffer)
            frees[ranges.last_use[buffer]].append(buffer)
    allocator = _BestFitAllocator(start)
    offsets = {}
    for time in sorted({*allocations, *frees}):
        for buffer in allocations[time]:
            offsets[buffer] = allocator.allocate(_aligned_size(buffer))
        for buffer in frees[time]:
            allocator.free(offsets[buffer], _aligned_size(buffer))
    return offsets, allocator.end


def _aligned_size(buffer: MemoryBuffer) -> int:
    return max(round_up(buffer.size, ALIGNMENT), ALIGNMENT)


@final
class _LiveRanges:
    """The times at which each buffer is first and last used. Aliases count as their root.

    A loop or a branch uses its outside buffers both before and after its inner steps, so they stay
    alive throughout.
    """

    def __init__(self, steps: Sequence[ProgramStep]) -> None:
        self.first_use: dict[MemoryBuffer, int] = {}
        self.last_use: dict[MemoryBuffer, int] = {}
        self._clock = itertools.count()
        self._visit(steps)

    def _visit(self, steps: Sequence[ProgramStep]) -> None:
        """Record each step's uses of buffers, both before and after any steps nested in it."""
        for step in steps:
            self._record_uses(step)
            if isinstance(step, LoopStep):
                self._visit(step.body)
                self._record_uses(step)
            elif isinstance(step, BranchStep):
                self._visit(step.if_true + step.if_false)
                self._record_uses(step)

    def _record_uses(self, step: ProgramStep) -> None:
        now = next(self._clock)
        for buffer in (*step.reads, *step.writes):
            root = buffer.root()
            self.first_use.setdefault(root, now)
            self.last_use[root] = now


@final
class _BestFitAllocator:
    """Hands out offsets from the smallest free gap that fits, and grows `end` if none does."""

    def __init__(self, start: int) -> None:
        self.end = start
        self._gaps: list[tuple[int, int]] = []  # the size and the start of each, sorted
        self._end_by_start: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        """Reserve `size` bytes in the smallest gap that fits, or at the end. Return the offset."""
        index = bisect.bisect_left(self._gaps, (size, 0))
        if index < len(self._gaps):
            _, start = self._gaps[index]
        else:  # extend the gap at the end, if there is one
            start = self._start_by_end.get(self.end, self.end)
        end = start + size
        if start in self._end_by_start:
            gap_end = self._remove_gap(start)
            if end < gap_end:
                self.free(end, gap_end - end)
        self.end = max(self.end, end)
        return start

    def free(self, start: int, size: int) -> None:
        """Make a range a gap, merged with the gaps on either side of it."""
        end = start + size
        if end in self._end_by_start:
            end = self._remove_gap(end)
        if start in self._start_by_end:
            start = self._start_by_end[start]
            self._remove_gap(start)
        self._end_by_start[start] = end
        self._start_by_end[end] = start
        bisect.insort(self._gaps, (end - start, start))

    def _remove_gap(self, start: int) -> int:
        """Forget the gap that begins at `start`, and return its end."""
        end = self._end_by_start.pop(start)
        del self._start_by_end[end]
        del self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        return end
