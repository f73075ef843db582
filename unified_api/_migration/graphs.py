"""Keeping the meaning of graphs that an earlier release saved or pickled."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unified_api.core import Node, Program
from unified_api.core.attributes import NO_ATTRS
from unified_api.ops.markers import reassign, stop_gradient_op


def stop_gradients_at_assignments(program: Program) -> Program:
    """Return the program with `stop_gradient` on every value that it assigns to a variable.

    Up to version 0.2.0 an assignment stopped a gradient by itself. Now it raises an error instead.
    """
    specs = list(program.specs)
    nodes = []
    for node in program.nodes:
        if node.op is reassign:
            new, old = node.inputs
            stopped = len(specs)
            specs.append(specs[new])
            nodes.append(Node(stop_gradient_op, (new,), NO_ATTRS, (stopped,), node.location))
            node = node._replace(inputs=(stopped, old))
        elif node.programs:
            subprograms = {
                name: stop_gradients_at_assignments(value)
                for name, value in node.attrs.items()
                if isinstance(value, Program)
            }
            node = node._replace(attrs={**node.attrs, **subprograms})
        nodes.append(node)
    return replace(program, specs=tuple(specs), nodes=tuple(nodes))


def likely_generators(values: Sequence[np.ndarray]) -> list[int]:
    """Return the indices of the variables whose values could be a random generator's state.

    Version 0.1.0 did not record which variables those are, but no other had this shape and dtype.
    """
    return [i for i, x in enumerate(values) if x.shape == (2,) and x.dtype == "uint64"]
