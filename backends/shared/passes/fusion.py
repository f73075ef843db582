"""Gathering the nodes that a compiler can run as one loop."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import TypeAlias

from unified_api.core import Node, Program

Kind: TypeAlias = Callable[[Node], Hashable | None]

_PATIENCE = 8  # how many nodes may wait on a chain before it is cut
_MOST_HELD = 4  # how many large values may be made ahead of a chain, and so held until it runs


def fuse(program: Program, kind: Kind) -> list[Node | Program]:
    """The nodes in a valid order, with each chain of one kind as a program over the same values.

    A node whose kind is `None` stays by itself.
    """
    if not any(map(kind, program.nodes)):
        return list(program.nodes)
    groups = list(_chains(program, kind))
    user: dict[int, int] = dict.fromkeys(program.outputs, -1)  # the one group that reads a value
    for index, group in enumerate(groups):
        for value in (value for node in group for value in node.inputs):
            user[value] = index if user.get(value, index) == index else -1

    def chain(index: int, nodes: list[Node]) -> Program:
        made = dict.fromkeys(y for node in nodes for y in node.outputs)
        inputs = tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
        outputs = tuple(y for y in made if user.get(y) != index)
        return replace(program, inputs=inputs, constants={}, nodes=tuple(nodes), outputs=outputs)

    return [chain(i, group) if kind(group[0]) else group[0] for i, group in enumerate(groups)]


def _chains(program: Program, kind: Kind) -> Iterator[list[Node]]:
    pending = list(reversed(program.nodes))
    while pending:
        chain = [pending.pop()]
        wanted, made = kind(chain[0]), set(chain[0].outputs)
        waiting: list[Node] = []
        blocked: set[int] = set()
        held = 0
        while wanted and pending and len(waiting) < _PATIENCE and not pending[-1].observable:
            node = pending.pop()
            own = kind(node)
            if own == wanted and blocked.isdisjoint(node.inputs):
                chain.append(node)
                made.update(node.outputs)
            elif not own and made.isdisjoint(node.inputs) and blocked.isdisjoint(node.inputs):
                held += any(program.specs[y].large for y in node.outputs)
                if held > _MOST_HELD:
                    pending.append(node)
                    break
                yield [node]
            else:
                waiting.append(node)
                blocked.update(node.outputs)
        yield chain
        pending += reversed(waiting)
