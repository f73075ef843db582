"""Keeping the meaning of graphs that an earlier release saved or pickled."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unified_api.core import Node, Program, leaves
from unified_api.core.attributes import NO_ATTRS
from unified_api.core.program import map_programs
from unified_api.core.static import SLOT
from unified_api.core.trees import static_fields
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
            node = node._replace(attrs=map_programs(stop_gradients_at_assignments, node.attrs))
        nodes.append(node)
    return replace(program, specs=tuple(specs), nodes=tuple(nodes))


def upgrade_document(document: dict[str, Any], variable_count: int) -> dict[str, Any]:
    """Return a graph file's JSON document with the fields that an earlier release did not write."""
    defaults = {
        # Version 0.1.0 did not record the names of the function's positional parameters.
        "names": [],
        # Nor did it record which variables hold the state of a random generator. So all are listed,
        # and the loader picks those that have the shape and dtype of such a state.
        "generators": list(range(variable_count)),
        # Up to version 0.2.0 an assignment stopped a gradient. See `stop_gradients_at_assignments`.
        "assignments_refuse_gradients": False,
        # Nor did those versions mark the gradients of variables that a loss did not use.
        "idle": [],
    }
    return defaults | document


def has_tensor_in_static_field(cls: type, fields: Mapping[str, Any]) -> bool:
    """Return whether a saved dataclass has a tensor's slot in a field that `cls` declares static.

    A slot marks where one of the graph's tensors goes. In version 0.1.0 a static field was a leaf,
    so it could hold such a tensor. An instance of `cls` would hide the slot in its structure, so
    the loader must make a class with the same fields, none of them static, instead.
    """
    return any(x is SLOT for x in leaves([fields[name] for name in static_fields(cls)]))
