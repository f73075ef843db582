"""Transposes a scan's carry if the steps only read and update columns of it.

The entries of a column lie in as many cache lines, which all compete for the same few cache sets
if the rows' length is a power of two. So the loop works on a transposed copy, where each column is
contiguous. Only the order of the indices changes, as `x[rows, i]` is `x.T[i, rows]`.
"""

import dataclasses
import math

from unified_api.backends.shared.passes.liveness import ALIGNMENT
from unified_api.core import Ints, Node, Program
from unified_api.ops.indexing.declarations import UPDATE_OPS, gather_op, set_slice_op

_MIN_TRANSPOSED_BYTES = 1 << 15  # a smaller carry fits the first cache in any layout


def transpose_carries(body: Program, carries: int, length: int) -> tuple[Program, dict[int, Ints]]:
    """Return the body for transposed carries, and the order of axes of each, by its position."""
    orders = {}
    for position in range(carries):
        spec = body.input_specs[position]
        if len(spec.dims) < 2 or math.prod(spec.dims) * spec.dtype.itemsize < _MIN_TRANSPOSED_BYTES:
            continue
        versions, accesses = _indexed_accesses(body, position)
        order = _better_order(body, accesses, length) if accesses else None
        if order:
            body = _with_order(body, versions, order)
            orders[position] = order
    return body, orders


def _indices(access: Node) -> Ints:
    return access.inputs[1:] if access.op is gather_op else access.inputs[2:]


def _indexed_accesses(body: Program, position: int) -> tuple[set[int], list[Node]]:
    """Return a carry's versions, and its gathers and scatters, or none if it has any other use."""
    versions = {body.inputs[position]}
    accesses = []
    for node in body.nodes:
        if versions.isdisjoint(node.inputs):
            continue
        is_scatter = node.op in UPDATE_OPS and node.op is not set_slice_op
        if not (is_scatter or node.op is gather_op) or not versions.isdisjoint(node.inputs[1:]):
            return versions, []
        accesses.append(node)
        if is_scatter:
            versions.update(node.outputs)
    returned = [i for i, value in enumerate(body.outputs) if value in versions]
    return versions, accesses if returned == [position] else []


def _better_order(body: Program, accesses: list[Node], length: int) -> Ints | None:
    """Return the axes with those first that every access has one index for, if that pays."""
    array = body.specs[accesses[0].inputs[0]]
    indexed = min(len(_indices(node)) for node in accesses)

    def has_many_indices(axis: int) -> bool:
        return any(body.specs[_indices(node)[axis]].size != 1 for node in accesses)

    order = (*sorted(range(indexed), key=has_many_indices), *range(indexed, len(array.dims)))
    contiguous_bytes = math.prod(array.dims[indexed:]) * array.dtype.itemsize
    parts = [node.outputs[0] if node.op is gather_op else node.inputs[1] for node in accesses]
    touched = length * sum(math.prod(body.specs[part].dims) for part in parts)
    repays_copies = touched >= math.prod(array.dims) and contiguous_bytes < ALIGNMENT
    return order if repays_copies and order != tuple(sorted(order)) else None


def _with_order(body: Program, versions: set[int], order: Ints) -> Program:
    """Return the body with the axes of the `versions`, and so their indices, in another order."""
    specs = list(body.specs)
    for value in versions:
        specs[value] = specs[value].with_shape(tuple([specs[value].dims[axis] for axis in order]))
    nodes = []
    for node in body.nodes:
        if not versions.isdisjoint(node.inputs):
            indices = _indices(node)
            reordered = [indices[axis] for axis in order[: len(indices)]]
            node = node._replace(inputs=(*node.inputs[: -len(indices)], *reordered))
        nodes.append(node)
    return dataclasses.replace(body, specs=tuple(specs), nodes=tuple(nodes))
