"""Finds the padding rows of the `Embedding` layers in a graph.

A padding row gets no gradient on purpose, so the checker must not perturb it. While its Python code
runs, the layer says so through `declare_constant_row`. A graph holds only the layer's ops, so this
module looks for this pattern of ops:

    rows = gather(table, index)
    where(reshape(equal(index, padding_idx)), stop_gradient(rows), rows)

In a `Program` each value is a number, and `producers` maps a value to the node that computes it.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from unified_api.core.program import Node, Program
from unified_api.tracing.batching.mapped_loops import mapped_loop_op
from unified_api.tracing.nested.control_ops import cond_op, scan_op, while_op
from unified_api.tracing.nested.remat import remat_op

# The last inputs of each of these ops, which include the captured variables, go to its programs.
_CONTROL_FLOW = (cond_op, while_op, scan_op, remat_op, mapped_loop_op)


def padding_rows(program: Program) -> Iterator[tuple[int, int]]:
    """Yield `(position, row)` for each padding row of a table that is an input of the program."""
    producers = {value: node for node in program.nodes for value in node.outputs}
    for node in program.nodes:
        for table, row in _padding_rows_at(node, program, producers):
            while copy := _producer(table, producers, "identity", "astype"):
                (table,) = copy.inputs
            if table in program.inputs:
                yield program.inputs.index(table), row


def _padding_rows_at(
    node: Node, program: Program, producers: Mapping[int, Node]
) -> Iterator[tuple[int, int]]:
    """Yield `(table, row)` for a lookup that ends at this node, or for those nested in the node."""
    if node.op in _CONTROL_FLOW:
        for nested in node.programs:
            for position, row in padding_rows(nested):
                yield node.inputs[position - len(nested.inputs)], row
    if node.op.name != "where":
        return
    mask, stopped, rows = node.inputs
    stop = _producer(stopped, producers, "stop_gradient")
    lookup = _producer(rows, producers, "gather")
    if stop and stop.inputs == (rows,) and lookup and len(lookup.inputs) == 2:
        table, index = lookup.inputs
        masked = _masked_row(mask, index, program, producers)
        if masked is not None and 0 <= masked < program.specs[table].dims[0]:
            yield table, masked


def _masked_row(
    mask: int, index: int, program: Program, producers: Mapping[int, Node]
) -> int | None:
    """Return `row` if the mask is `(index == row)[..., None]`, and otherwise None."""
    constants = program.constants
    if program.specs[mask].shape != (*program.specs[index].dims, 1):
        return None
    if mask in constants and index in constants:  # the trace has folded the comparison
        is_masked = constants[mask][..., 0]
        masked_rows = constants[index][is_masked]
        is_one_row = masked_rows.size and np.all(is_masked == (constants[index] == masked_rows[0]))
        return int(masked_rows[0]) if is_one_row else None
    reshape = _producer(mask, producers, "reshape")
    comparison = reshape and _producer(reshape.inputs[0], producers, "equal")
    if not comparison:
        return None
    compared, row = comparison.inputs
    if compared != index or row not in constants or constants[row].ndim:
        return None
    return int(constants[row])


def _producer(value: int, producers: Mapping[int, Node], *op_names: str) -> Node | None:
    """Return the node that computes the value, if its op is among those named."""
    node = producers.get(value)
    return node if node and node.op.name in op_names else None
