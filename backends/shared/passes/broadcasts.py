"""Letting elementwise ops work on what was broadcast, and broadcasting their results instead.

The gradient of a sum or a mean starts as one number spread over a whole array.
"""

from dataclasses import replace

from unified_api.core import Node, Program
from unified_api.core.lowering import prune
from unified_api.ops.manipulation import broadcast_op


def delay_broadcasts(program: Program) -> Program:
    specs, nodes = list(program.specs), []
    sources: dict[int, int] = {}
    for node in program.nodes:
        op, inputs, attrs, outputs, location = node
        if op.elementwise and not sources.keys().isdisjoint(inputs):
            node = node._replace(inputs=tuple([sources.get(value, value) for value in inputs]))
            (spec,) = op.output_specs([specs[x] for x in node.inputs], attrs)
            if spec.shape != (shape := specs[outputs[0]].shape):
                specs.append(spec)
                nodes.append(node._replace(outputs=(len(specs) - 1,)))
                node = Node(broadcast_op, nodes[-1].outputs, {"shape": shape}, outputs, location)
        if node.op is broadcast_op:
            sources[outputs[0]] = node.inputs[0]
        nodes.append(node)
    return prune(replace(program, specs=tuple(specs), nodes=tuple(nodes))) if sources else program
