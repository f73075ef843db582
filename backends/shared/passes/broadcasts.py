"""A pass that moves broadcasts after the elementwise ops that use them.

`exp(broadcast_to(x, shape))` becomes `broadcast_to(exp(x), shape)`, which computes each distinct
element once. This is common in backward passes, since the gradient of a sum or a mean starts as one
number that is broadcast to a whole array.
"""

from dataclasses import replace

from unified_api.core import Node, Program
from unified_api.core.lowering import prune
from unified_api.ops.manipulation import broadcast_op


def delay_broadcasts(program: Program) -> Program:
    """Return the program with each elementwise op applied to its inputs before their broadcast."""
    specs = list(program.specs)
    nodes = []
    unbroadcast: dict[int, int] = {}  # for the output of each broadcast, its input
    for node in program.nodes:
        op, inputs, attrs, outputs, location = node
        if op.elementwise and not unbroadcast.keys().isdisjoint(inputs):
            node = node._replace(inputs=tuple([unbroadcast.get(x, x) for x in inputs]))
            (spec,) = op.output_specs([specs[x] for x in node.inputs], attrs)
            full_shape = specs[outputs[0]].shape
            if spec.shape != full_shape:
                small_result = len(specs)
                specs.append(spec)
                nodes.append(node._replace(outputs=(small_result,)))
                node = Node(broadcast_op, (small_result,), {"shape": full_shape}, outputs, location)
        if node.op is broadcast_op:
            unbroadcast[outputs[0]] = node.inputs[0]
        nodes.append(node)
    if not unbroadcast:
        return program
    return prune(replace(program, specs=tuple(specs), nodes=tuple(nodes)))
