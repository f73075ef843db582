"""Updating part of a loop's carry in the time that the part takes, and not the whole."""

import collections
from collections.abc import Sequence
from dataclasses import replace

from unified_api.core import Node, Program, TensorSpec, dtypes
from unified_api.core.lowering import prune
from unified_api.tracing.passes.liveness import Step

UPDATES = ("scatter_add", "scatter_set", "set_slice")


def merge_scatters(program: Program) -> Program:
    """Turn `a + scatter_add(zeros, ...)`, as a gather's gradient has, into `scatter_add(a, ...)`.

    Only the rounding of repeated indices changes, since those are added in another order.
    """
    if not any(node.op.name == "scatter_add" for node in program.nodes):
        return program
    uses = collections.Counter([*program.outputs, *(x for n in program.nodes for x in n.inputs)])
    zeros = {value for value, array in program.constants.items() if not array.any()}
    specs, nodes = list(program.specs), []
    scatters: dict[int, list[Node]] = {}  # those that have made a value, starting from zeros
    for node in program.nodes:
        name, inputs, y = node.op.name, node.inputs, node.outputs[0] if node.outputs else -1
        sparse = [x for x in inputs if x in scatters and uses[x] == 1]
        if name == "broadcast_to" and inputs[0] in zeros:
            zeros.add(y)
        elif name == "scatter_add" and (inputs[0] in zeros or inputs[0] in sparse):
            scatters[y] = [*scatters.get(inputs[0], ()), node]
        elif name == "add" and sparse and _is_whole(node, specs):
            total, chain = inputs[inputs[0] == sparse[-1]], scatters[sparse[-1]]
            if total in sparse:
                scatters[y] = scatters.pop(total) + chain
            for scatter in chain:
                specs.append(specs[y])
                made = y if scatter is chain[-1] else len(specs) - 1
                nodes.append(scatter._replace(inputs=(total, *scatter.inputs[1:]), outputs=(made,)))
                total = made
            continue
        nodes.append(node)
    return prune(replace(program, specs=tuple(specs), nodes=tuple(nodes)))


def _is_whole(add: Node, specs: Sequence[TensorSpec]) -> bool:
    a, b = add.inputs
    return specs[a] is specs[b] and specs[a].dtype not in dtypes.HALF


def in_place(steps: Sequence[Step], first: int, last: int, outputs: Sequence[int]) -> list[int]:
    """The steps by which one carry becomes its next value, if each may overwrite the one before.

    Any other step that reads one of those values must come in time, and take a copy of a part.
    """
    found, value = [], first
    made = {first}
    for index, step in enumerate(steps):
        if made.isdisjoint(step.inputs):
            continue
        if step.inputs[0] != value or not made.isdisjoint(step.inputs[1:]):
            return []
        if step.name in UPDATES:
            found.append(index)
            made.add(value := step.outputs[0])
        elif step.name not in ("gather", "slice"):
            return []
    return found if value == last and sum(y in made for y in outputs) == 1 else []
