"""A pass that moves each update in a loop's body behind the reads of the array that it changes.

The old array is then dead when the new array is made, so the update can run in place. The backward
pass gains too: it meets the update first, and adds the reads' cotangents to the update's.
"""

from dataclasses import replace

from unified_api.core import Node, Program
from unified_api.ops.indexing.declarations import UPDATE_OPS


def with_updates_last(program: Program) -> Program:
    """Return the program with each update behind the reads of its array, where that is possible."""
    nodes = list(program.nodes)
    last_use = {x: node for node in nodes for x in node.inputs}
    # Going backward leaves the positions of the updates that are still to be moved as they are.
    for position in reversed(range(len(nodes))):
        update = nodes[position]
        if update.op in UPDATE_OPS and last_use[update.inputs[0]] is not update:
            nodes[position:] = _with_first_delayed(nodes[position:])
    is_same = all(a is b for a, b in zip(nodes, program.nodes))
    return program if is_same else replace(program, nodes=tuple(nodes))


def _with_first_delayed(nodes: list[Node]) -> list[Node]:
    """Move the first node, an update, and its dependents behind the last read of its array.

    The nodes stay as they are if a read depends on the update, or if a check would be moved.
    """
    update, *later = nodes
    array = update.inputs[0]
    end = max([i + 1 for i, node in enumerate(later) if array in node.inputs], default=0)
    ahead, delayed = [], [update]
    dependent = set(update.outputs)
    for node in later[:end]:
        if dependent.isdisjoint(node.inputs):
            ahead.append(node)
        elif node.observable or array in node.inputs:
            return nodes
        else:
            delayed.append(node)
            dependent.update(node.outputs)
    return [*ahead, *delayed, *later[end:]]
