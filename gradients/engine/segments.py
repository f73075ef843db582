"""Eager checkpointing: dropping the values of a stretch of a tape, and recomputing them later.

While `remat` runs a function eagerly, a `Segment` lies beneath each tape and logs every op that
runs. Afterwards the function's entries stay on the tape without their values, followed by one
`segment` entry. When the backward pass reaches that entry, it runs the log again. Both modes know a
tensor by its key. The recomputed tensors get their old keys, and so count as the originals.
"""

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

# Ends a segment on a tape. Its inputs are the tensors that the segment took from outside, and its
# attribute "segment" is the `Segment`.
segment_op = Op("segment", lambda *_, **__: (), multiple=True)


@final
class Segment(Transcript):
    """Logs the ops of one eager call of `remat`, on behalf of one tape.

    Args:
        entries: The tape. The entries that are added to it before `close` make up the segment.
        parent: The context that runs the ops.
    """

    def __init__(self, entries: list[Entry], parent: AbstractContext) -> None:
        super().__init__()
        self.parent = parent
        self.locates = parent.locates
        self._entries = entries
        self._start = len(entries)
        self._dropped: set[Key | None] = set()

    def close(self) -> None:
        """Drop the values that the segment computed, and append its `segment` entry to the tape."""
        entries = self._entries
        self._entries = []  # the tape will refer to the segment, so avoid a reference cycle
        self._entry_count = len(entries) - self._start
        if self._entry_count > 0:
            computed = set(self.keys) - {x._key for x in self.outside.values()}

            def drop(x: Tensor) -> Tensor:
                if x._data is None or x._key not in computed:
                    return x
                self._dropped.add(x._key)
                return without_values(x)

            _replace_tensors(entries, self._entry_count, drop)
            self._program = self.program(())
            outside = tuple(self.outside.values())
            entries.append((segment_op, outside, {"segment": self}, (), None))
        self.outside = {}
        self.parent = self.root
        end(self)

    def restore(self, entries: list[Entry], outside: Tensors) -> None:
        """Recompute the dropped values, and put them back in the last of `entries`.

        `outside` holds the inputs of the `segment` entry, which has been removed from `entries`.
        """
        program, keys = self._program, self.keys
        values = {value: with_key(x, None) for value, x in zip(program.inputs, outside)}
        last_use = {
            value: node for node in program.nodes for value in (*node.inputs, *node.outputs)
        }
        restored: dict[Key | None, Tensor] = {}
        for node in program.nodes:
            inputs = tuple([values[value] for value in node.inputs])
            for value, y in zip(node.outputs, reapply(node.op, inputs, node.attrs)):
                values[value] = y
                if keys[value] in self._dropped:
                    restored[keys[value]] = with_key(y, keys[value])
            for value in {*node.inputs, *node.outputs}:
                if last_use[value] is node:
                    del values[value]
        _replace_tensors(entries, self._entry_count, lambda x: restored.get(x._key, x))


def _replace_tensors(entries: list[Entry], count: int, change: Callable[[Tensor], Tensor]) -> None:
    """Apply `change` to the tensors of the last `count` entries, skipping nested segments."""
    index = len(entries) - 1
    while index >= len(entries) - count:
        op, inputs, attrs, outputs, location = entries[index]
        # The closure of a custom gradient's backward keeps its tensors alive anyway.
        is_custom_gradient = op.transparent and op.multiple and "backward" in attrs
        if not is_custom_gradient:
            inputs = tuple(map(change, inputs))
            outputs = tuple(map(change, outputs))
            entries[index] = op, inputs, attrs, outputs, location
        if op is segment_op:
            index -= attrs["segment"]._entry_count
        index -= 1


def restored_entries(entries: list[Entry]) -> Iterator[Entry]:
    """Yield a tape's entries from first to last, restoring the values of one segment at a time."""
    # Each span is a single entry or a whole segment. Only its last entry says how long it is.
    spans = []
    stop = len(entries)
    while stop:
        op, _, attrs, _, _ = entries[stop - 1]
        start = stop - 1
        if op is segment_op:
            start -= attrs["segment"]._entry_count
        spans.append((start, stop))
        stop = start
    for start, stop in reversed(spans):
        *inner, (op, outside, attrs, _, _) = entries[start:stop]
        if op is segment_op:
            attrs["segment"].restore(inner, outside)
            yield from restored_entries(inner)
        else:
            yield entries[start]
