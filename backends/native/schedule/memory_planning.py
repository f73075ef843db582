"""A place in one arena for each temporary. Those that are not alive together may overlap."""

import bisect
import collections
import itertools
from collections.abc import Collection, Sequence
from typing import final

from unified_api.backends.native.ir.lazy_arrays import Buffer
from unified_api.backends.native.ir.steps import Branch, Loop, Step
from unified_api.backends.shared.passes.liveness import ALIGNMENT


def lay_out(
    steps: Sequence[Step], given: Collection[Buffer], start: int
) -> tuple[dict[Buffer, int], int]:
    """The offset of each temporary from `start` on, and where the last ends."""
    lives = _Lives(steps)
    births, deaths = collections.defaultdict(list), collections.defaultdict(list)
    for buffer, first in lives.first.items():
        if buffer.constant is None and buffer.rows is None and buffer not in given:
            births[first].append(buffer)
            deaths[lives.last[buffer]].append(buffer)
    heap, offsets = _Heap(start), {}
    for time in sorted({*births, *deaths}):
        for buffer in births[time]:
            offsets[buffer] = heap.take(_rounded(buffer.size))
        for buffer in deaths[time]:
            heap.give(offsets[buffer], _rounded(buffer.size))
    return offsets, heap.end


def _rounded(size: int) -> int:
    return max(size + -size % ALIGNMENT, ALIGNMENT)


@final
class _Lives:
    """When each buffer is first and last used. What a loop is given lasts to its end."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        self._clock = itertools.count()
        self._visit(steps)

    def _visit(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._use(step)
            if isinstance(step, Loop | Branch):
                self._visit(step.body if isinstance(step, Loop) else step.if_true + step.if_false)
                self._use(step)

    def _use(self, step: Step) -> None:
        now = next(self._clock)
        for buffer in (*step.reads, *step.writes):
            self.first.setdefault(root := buffer.root(), now)
            self.last[root] = now


@final
class _Heap:
    """Best fit, joining free neighbours."""

    def __init__(self, start: int) -> None:
        self.end = start
        self._free: list[tuple[int, int]] = []  # sizes and offsets, sorted
        self._ends: dict[int, int] = {}  # of the free blocks, by where they start
        self._starts: dict[int, int] = {}  # and the other way round

    def take(self, size: int) -> int:
        index = bisect.bisect_left(self._free, (size, 0))
        last = self._starts.get(self.end, self.end)  # a free block at the end can grow
        start = self._free[index][1] if index < len(self._free) else last
        end = self._remove(start) if start in self._ends else start
        if start + size < end:
            self.give(start + size, end - start - size)
        self.end = max(self.end, start + size)
        return start

    def give(self, start: int, size: int) -> None:
        end = self._remove(start + size) if start + size in self._ends else start + size
        if start in self._starts:
            self._remove(start := self._starts[start])
        self._ends[start], self._starts[end] = end, start
        bisect.insort(self._free, (end - start, start))

    def _remove(self, start: int) -> int:
        del self._starts[end := self._ends.pop(start)]
        del self._free[bisect.bisect_left(self._free, (end - start, start))]
        return end
