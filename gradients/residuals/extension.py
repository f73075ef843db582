"""Adds outputs to a program, and to a node whose programs have gained outputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from unified_api.core import Node, Program, TensorSpec
from unified_api.ops.manipulation import broadcast_op
from unified_api.tracing.nested.control_ops import cond_op


def with_outputs(program: Program, values: Iterable[int], start: int = 0) -> Program:
    """Return the program with those values appended that are not among `outputs[start:]` yet."""
    returned = set(program.outputs[start:])
    added = [value for value in dict.fromkeys(values) if value not in returned]
    return replace(program, outputs=(*program.outputs, *added)) if added else program


def with_nodes(program: Program, nodes: Sequence[Node], specs: Sequence[TensorSpec]) -> Program:
    """Return the program with these nodes and specs, or the program itself if no value is new."""
    if len(specs) == len(program.specs) and all(a is b for a, b in zip(nodes, program.nodes)):
        return program
    return replace(program, nodes=tuple(nodes), specs=tuple(specs))


def extended_node(node: Node, programs: Mapping[str, Program], specs: list[TensorSpec]) -> Node:
    """Return a `cond`, a `scan` or a `remat` with extended programs in place of its own.

    Args:
        node: The node.
        programs: The new programs, by the name of their attribute.
        specs: The spec of each value of the program that has the node. The specs of the node's new
            outputs are appended to it.
    """
    if all(program is node.attrs[name] for name, program in programs.items()):
        return node
    count = len(node.outputs)
    if node.op is cond_op:
        programs = _with_matching_outputs(programs, count)
    attrs = MappingProxyType({**node.attrs, **programs})
    added = node.op.output_specs([specs[x] for x in node.inputs], attrs)[count:]
    outputs = (*node.outputs, *range(len(specs), len(specs) + len(added)))
    specs += added
    return node._replace(attrs=attrs, outputs=outputs)


def _with_matching_outputs(branches: Mapping[str, Program], start: int) -> dict[str, Program]:
    """Return branches whose outputs from `start` on have the same specs in the same order.

    Outputs of different branches share a position if they have the same spec. A branch returns
    zeros at a position for which it has no output.
    """
    slots: list[TensorSpec] = []
    for branch in branches.values():
        free = list(slots)
        for spec in branch.output_specs[start:]:
            if spec in free:
                free.remove(spec)
            else:
                slots.append(spec)
    return {name: _filling(branch, start, slots) for name, branch in branches.items()}


def _filling(branch: Program, start: int, slots: Sequence[TensorSpec]) -> Program:
    """Return the branch with an output of each of the specs `slots`, from position `start` on."""
    specs = list(branch.specs)
    constants = dict(branch.constants)
    nodes = list(branch.nodes)
    outputs = list(branch.outputs[:start])
    unplaced = list(branch.outputs[start:])
    for spec in slots:
        value = next((x for x in unplaced if specs[x] is spec), None)
        if value is None:
            zero, value = len(specs), len(specs) + 1
            specs += [spec.with_shape(()), spec]
            constants[zero] = np.zeros((), spec.dtype)
            nodes.append(Node(broadcast_op, (zero,), {"shape": spec.dims}, (value,), location=None))
        else:
            unplaced.remove(value)
        outputs.append(value)
    return Program(
        specs=tuple(specs),
        inputs=branch.inputs,
        constants=MappingProxyType(constants),
        nodes=tuple(nodes),
        outputs=tuple(outputs),
    )
