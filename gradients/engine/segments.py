"""What a tape records, and how it forgets the values of a stretch of that and gets them back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import final

from unified_api.core import Op, Tensor, Tensors
from unified_api.core.context import AbstractContext
from unified_api.core.ended_contexts import end
from unified_api.core.program import reapply
from unified_api.core.tensor import Key, with_key
from unified_api.gradients.entries import Entry, without_values
from unified_api.tracing.nested.transcript import Transcript

# Ends a segment on a tape. Its inputs are the tensors that the segment took from outside.
segment_op = Op("segment", lambda *_, **__: (), multiple=True)


@final
class Segment(Transcript):
    """Lies under a tape during an immediate `remat`.

    Its entries stay on the tape without their values. Those come back under their old keys, so
    every tape and every tangent takes them for the tensors that they were.
    """

    def __init__(self, entries: list[Entry], parent: AbstractContext) -> None:
        super().__init__()
        self.parent, self.locates = parent, parent.locates
        self._entries, self._start = entries, len(entries)
        self._dropped: set[Key | None] = set()

    def close(self) -> None:
        entries, self._entries = self._entries, []
        self._count = len(entries) - self._start
        if self._count > 0:
            made = set(self.keys) - {x._key for x in self.outside.values()}

            def drop(x: Tensor) -> Tensor:
                if x._data is None or x._key not in made:
                    return x
                self._dropped.add(x._key)
                return without_values(x)

            _replace(entries, self._count, drop)
            self._program = self.program(())
            outside = tuple(self.outside.values())
            entries.append((segment_op, outside, {"segment": self}, (), None))
        self.outside = {}
        self.parent = self.root
        end(self)

    def restore(self, entries: list[Entry], outside: Tensors) -> None:
        """Give the last entries, which are this segment's, their values again."""
        program, keys = self._program, self.keys
        values = {value: with_key(x, None) for value, x in zip(program.inputs, outside)}
        last = {value: node for node in program.nodes for value in (*node.inputs, *node.outputs)}
        found: dict[Key | None, Tensor] = {}
        for node in program.nodes:
            inputs = tuple([values[value] for value in node.inputs])
            for value, y in zip(node.outputs, reapply(node.op, inputs, node.attrs)):
                values[value] = y
                if keys[value] in self._dropped:
                    found[keys[value]] = with_key(y, keys[value])
            for value in {*node.inputs, *node.outputs}:
                if last[value] is node:
                    del values[value]
        _replace(entries, self._count, lambda x: found.get(x._key, x))


def _replace(entries: list[Entry], count: int, change: Callable[[Tensor], Tensor]) -> None:
    """Change the tensors of the last entries. Those of an inner segment are left to it."""
    index = len(entries) - 1
    while index >= len(entries) - count:
        op, inputs, attrs, outputs, location = entries[index]
        # The closure of a custom gradient's backward keeps its tensors anyway.
        if not (op.transparent and op.multiple and "backward" in attrs):
            inputs, outputs = tuple(map(change, inputs)), tuple(map(change, outputs))
            entries[index] = op, inputs, attrs, outputs, location
        if op is segment_op:
            index -= attrs["segment"]._count
        index -= 1


def in_order(entries: list[Entry]) -> Iterator[Entry]:
    """The entries from the first on, with the values of one segment at a time."""
    parts = []
    stop = len(entries)
    while stop:
        op, _, attrs, _, _ = entries[stop - 1]
        start = stop - 1 - (attrs["segment"]._count if op is segment_op else 0)
        parts.append((start, stop))
        stop = start
    for start, stop in reversed(parts):
        *inner, (op, outside, attrs, _, _) = entries[start:stop]
        if op is segment_op:
            attrs["segment"].restore(inner, outside)
            yield from in_order(inner)
        else:
            yield entries[start]
