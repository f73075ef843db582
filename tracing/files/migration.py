"""Keeping the meaning of programs that were saved when an op meant something else."""

from dataclasses import replace

from unified_api.core import Node, Program
from unified_api.core.attributes import NO_ATTRS
from unified_api.ops.markers import reassign, stop_gradient_op


def with_assignments_as_stops(program: Program) -> Program:
    """Up to version 0.2.0, an assignment stopped a gradient. Now it refuses one."""
    specs, nodes = list(program.specs), []
    for node in program.nodes:
        if node.op is reassign:
            new, old = node.inputs
            stopped = len(specs)
            specs.append(specs[new])
            nodes.append(Node(stop_gradient_op, (new,), NO_ATTRS, (stopped,), node.location))
            node = node._replace(inputs=(stopped, old))
        nodes.append(node)
    return replace(program, specs=tuple(specs), nodes=tuple(nodes))
