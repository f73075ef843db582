"""A pass that groups a program's nodes into chains, each of which a compiler can run as one loop.

The compiler gives each node a *fusion key*, and nodes with equal keys may share a chain. A chain
grows greedily, in program order. A node in between that cannot join is hoisted before the chain if
it is independent of it, and is otherwise postponed until after the chain.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import TypeAlias

from unified_api.backends.shared.passes.in_place import DONATED
from unified_api.core import Node, Program

FusionKey: TypeAlias = Callable[[Node], Hashable | None]

# A chain ends once this many nodes are postponed, which keeps the time of the pass linear.
_MAX_POSTPONED = 8
# A chain ends before more large values than this are hoisted, as each stays in memory meanwhile.
_MAX_HOISTED_LARGE = 4
_SEVERAL = -1  # in place of a group's index, for a value that is needed in more than one place


def fuse(program: Program, fusion_key: FusionKey) -> list[Node | Program]:
    """Return the program's parts in a valid order: chains, and the nodes whose key is `None`.

    Each chain is a program that numbers its values as the whole program does.
    """
    if not any(map(fusion_key, program.nodes)):
        return list(program.nodes)
    groups = list(_group_nodes(program, fusion_key))
    sole_reader = dict.fromkeys(program.outputs, _SEVERAL)  # the group that reads each value
    for index, group in enumerate(groups):
        for value in (value for node in group for value in node.inputs):
            sole_reader[value] = index if sole_reader.get(value, index) == index else _SEVERAL

    def as_program(index: int, nodes: list[Node]) -> Program:
        made = dict.fromkeys(y for node in nodes for y in node.outputs)
        inputs = tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
        outputs = tuple(y for y in made if sole_reader.get(y) != index)
        return replace(program, inputs=inputs, constants={}, nodes=tuple(nodes), outputs=outputs)

    return [
        as_program(index, group) if fusion_key(group[0]) else group[0]
        for index, group in enumerate(groups)
    ]


def _group_nodes(program: Program, fusion_key: FusionKey) -> Iterator[list[Node]]:
    """Yield lists of nodes in a valid order. Each is a chain, or a single node that has no key."""
    pending = list(reversed(program.nodes))  # a stack, with the next node on top
    while pending:
        first = pending.pop()
        chain_key = fusion_key(first)
        chain = [first]
        chain_values = set(first.outputs)
        postponed: list[Node] = []
        postponed_values: set[int] = set()
        hoisted_large = 0
        while chain_key and pending and len(postponed) < _MAX_POSTPONED:
            # Checks, effects and nodes that overwrite an array keep their order.
            if pending[-1].observable or DONATED in pending[-1].attrs:
                break
            node = pending.pop()
            key = fusion_key(node)
            is_ready = postponed_values.isdisjoint(node.inputs)
            if is_ready and key == chain_key:
                chain.append(node)
                chain_values.update(node.outputs)
            elif is_ready and not key and chain_values.isdisjoint(node.inputs):
                if any(program.specs[y].large for y in node.outputs):
                    hoisted_large += 1
                if hoisted_large > _MAX_HOISTED_LARGE:
                    pending.append(node)
                    break
                yield [node]
            else:
                postponed.append(node)
                postponed_values.update(node.outputs)
        yield chain
        pending += reversed(postponed)
