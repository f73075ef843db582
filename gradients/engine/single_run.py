"""Lets a graph run a loop once, although forward mode meets that loop only on a tape.

A forward `jacobian` first records its function, and then applies each op's JVP. The JVP of a loop
or a branch is a second loop or branch, which computes the values again beside their tangents. In a
trace neither has run yet, so the second takes the place of the first, with its checks and prints.
"""

from typing import NamedTuple

from unified_api.core import Attrs, Op, Tensor, Tensors, current
from unified_api.core.layer import Owned
from unified_api.core.program import without_effects
from unified_api.gradients.engine.forward import FUSED_JVP_RULES, Tangents, op_jvp
from unified_api.ops.manipulation import permute_op
from unified_api.ops.partial.deferred import has_unknown_sizes
from unified_api.tracing.batching.batcher import Batcher
from unified_api.tracing.builder import Builder, TracedValue


class _Origin(NamedTuple):
    """The node of a trace that computes a tensor."""

    position: int
    value: int  # the node's output
    # What lies between that output and the tensor: each `vmap` that wraps it, and each permutation
    # of axes that such a `vmap` made.
    path: list[object]


def recorded_op_jvp(op: Op, tangents: Tangents, ys: Tensors, xs: Tensors, attrs: Attrs) -> Tangents:
    """Like `op_jvp`, but in a trace let the JVP of a loop or a branch supersede the op itself."""
    if op not in FUSED_JVP_RULES:
        return op_jvp(op, tangents, ys, xs, attrs)
    builder = current().root
    if not isinstance(builder, Builder) or has_unknown_sizes(op, xs, attrs):
        return op_jvp(op, tangents, ys, xs, attrs)
    old = _origins_in_one_node(builder, op, ys)
    if not old:
        return op_jvp(op, tangents, ys, xs, attrs)

    nodes = builder._nodes
    first_added = len(nodes)
    successor = None
    try:
        new_ys, output_tangents = FUSED_JVP_RULES[op](tangents, xs, **attrs)
        new = _origins_in_one_node(builder, op, tuple(new_ys))
        if [y.path for y in new] == [y.path for y in old] and new[0].position >= first_added:
            successor = new[0].position
    finally:
        # Whatever does not supersede the op must not repeat the op's effects.
        for position in range(first_added, len(nodes)):
            if position != successor:
                node = nodes[position]
                nodes[position] = node._replace(attrs=without_effects(node.attrs))
    if successor is not None:
        builder._supersede(old[0].position, successor, {a.value: b.value for a, b in zip(old, new)})
    return output_tangents


def _origins_in_one_node(builder: Builder, op: Op, ys: Tensors) -> list[_Origin]:
    """Return the origin of each tensor if one node of this op computes them all, and else `[]`."""
    origins = list(filter(None, [_origin(builder, y) for y in ys]))
    positions = {origin.position for origin in origins}
    is_one_node = len(origins) == len(ys) and len(positions) == 1
    return origins if is_one_node and builder._nodes[origins[0].position].op is op else []


def _origin(builder: Builder, y: Tensor) -> _Origin | None:
    """Return the node of the trace that computes `y`, if there is such a node."""
    path: list[object] = []
    while type(y._data) is Owned and type(y._data.owner) is Batcher:
        path.append(y._data.owner)
        y = y._data.owner.unwrap(y)
    data = y._data
    if type(data) is not TracedValue or data.trace is not builder:
        return None
    value = data.index
    while (position := builder._position_of(value)) is not None:
        node = builder._nodes[position]
        if node.op is not permute_op:
            return _Origin(position, value, path)
        path.append(node.attrs["axes"])
        (value,) = node.inputs
    return None
