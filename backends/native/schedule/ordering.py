"""Orders a program's nodes so that its updates can run in place.

An *update* makes a changed copy of an array: a scatter, a `set_slice`, or a branch or a loop that
holds one. It can overwrite the array if nothing reads that afterwards. Users often write the update
first, as in `x.at[i].set(x[j]).at[j].set(x[i])`, so small reads are moved up before it.

`updated_input` follows a chain of updates back, so that a branch or a loop can tell which of its
inputs to overwrite.
"""

import collections
import math
from collections.abc import Iterator, Sequence

from unified_api.core import Node, Program
from unified_api.ops.indexing.declarations import UPDATE_OPS

MIN_UPDATED_SIZE = 17  # a smaller array is kept in registers, where copying it costs nothing
_MAX_MOVED_NODES = 32  # for one read, counting the nodes that compute its indices

_VIEW_OPS = frozenset({"reshape", "permute_dims", "slice"})


def reads_before_updates(program: Program) -> Sequence[Node]:
    """Return a program's nodes, with each array's small reads moved before its first update."""
    return program.derive(reads_before_updates, lambda: _Reordering(program).nodes())


def _updated_values(node: Node) -> Sequence[int]:
    """Return the inputs that a node might overwrite."""
    if node.op in UPDATE_OPS:
        return node.inputs[:1]
    if node.op.name == "cond":
        return node.inputs[1:]
    if node.op.name in ("scan", "while_loop"):
        return node.inputs[: node.attrs["carries"]]
    return ()


class _Reordering:
    """Finds the order for one program. A node is given by its position in the original order."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._producers: dict[int, int] = {}
        self._users: dict[int, list[int]] = collections.defaultdict(list)
        self._placed: dict[int, None] = {}  # an ordered set

    def nodes(self) -> Sequence[Node]:
        """Return the nodes in their new order."""
        nodes = self._program.nodes
        updates = [
            (position, value)
            for position, node in enumerate(nodes)
            for value in _updated_values(node)
            if self._size(value) >= MIN_UPDATED_SIZE
        ]
        if not updates:
            return nodes
        for position, node in enumerate(nodes):
            self._producers.update(dict.fromkeys(node.outputs, position))
            for value in node.inputs:
                self._users[value].append(position)
        next_position = 0
        for update, value in updates:
            self._placed.update(dict.fromkeys(range(next_position, update)))
            next_position = update
            for read in self._small_reads(value):
                self._placed.update(dict.fromkeys(self._movable_with(read)))
        self._placed.update(dict.fromkeys(range(next_position, len(nodes))))
        return [nodes[position] for position in self._placed]

    def _size(self, value: int) -> int:
        return math.prod(self._program.specs[value].dims)

    def _small_reads(self, array: int) -> Iterator[int]:
        """Yield the nodes that take at most half of an array's elements, perhaps through views.

        A value's users are yielded only the first time that it is asked about.
        """
        size = self._size(array)
        views = [array]
        while views:
            for position in self._users.pop(views.pop(), ()):
                node = self._program.nodes[position]
                if node.op.multiple:
                    continue
                (output,) = node.outputs
                if 2 * self._size(output) <= size:
                    yield position
                elif node.op.name in _VIEW_OPS:
                    views.append(output)

    def _movable_with(self, read: int) -> list[int]:
        """Return a node and the unplaced nodes that it needs, or nothing if they cannot move up.

        A gather may pass the check of its indices, since native code keeps every index in bounds.
        """
        needed: set[int] = set()
        pending = [read]
        while pending:
            position = pending.pop()
            if position in self._placed or position in needed:
                continue
            node = self._program.nodes[position]
            if node.op.multiple or node.op in UPDATE_OPS or len(needed) == _MAX_MOVED_NODES:
                return []
            needed.add(position)
            pending += [self._producers[x] for x in node.inputs if x in self._producers]
        return sorted(needed)


def updated_input(program: Program, output: int) -> int | None:
    """Return the position of the input that an output is an update of, or `None`.

    `output` is a position too. An input that is returned unchanged counts as updated.
    """
    producers = program.derive(
        updated_input, lambda: {y: node for node in program.nodes for y in node.outputs}
    )
    value = program.outputs[output]
    while value in producers:
        node = producers[value]
        position = node.outputs.index(value)
        if node.op.name == "cond":
            found = [updated_input(branch, position) for branch in node.programs]
            operand = next((index for index in found if index is not None), None)
            if operand is None:
                return None
            value = node.inputs[1 + operand]
        elif node.op.name == "reshape" or position < len(_updated_values(node)):
            value = node.inputs[position]
        else:
            return None
    is_input = value in program.inputs and program.specs[value] is program.output_specs[output]
    return program.inputs.index(value) if is_input else None
