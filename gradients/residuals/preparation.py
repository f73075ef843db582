"""Rewrites a loop's body so that it reaches large arrays only by plain reads and updates.

The rewritten body computes the same values. But its backward step costs only what it touches, and
`selection.py` can see which entries those are.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from unified_api.core import Node, Program
from unified_api.core.program import map_programs
from unified_api.gradients.residuals.extension import with_nodes
from unified_api.ops.indexing.declarations import UPDATE_OPS
from unified_api.ops.indexing.reads import small_part_size
from unified_api.ops.repeated_indices import scatter_into_part
from unified_api.tracing.nested.control_ops import cond_op, scan_op, while_op
from unified_api.tracing.nested.direct_reads import with_direct_reads
from unified_api.tracing.nested.remat import remat_op
from unified_api.tracing.nested.splicing import Splicer
from unified_api.tracing.nested.update_order import with_updates_last


def prepared(program: Program) -> Program:
    """Return the program rewritten at every depth, or the program itself if nothing changes."""

    def rewrite() -> Program:
        nodes = [with_programs(node, prepared) for node in program.nodes]
        rewritten = _with_linear_scatters(with_nodes(program, nodes, program.specs))
        rewritten = with_updates_last(with_direct_reads(rewritten, through_elementwise=True))
        return rewritten.derive(prepared, lambda: rewritten)

    return program.derive(prepared, rewrite)


def with_programs(node: Node, rewrite: Callable[[Program], Program]) -> Node:
    """Return a branch, a loop or a `remat` with its programs rewritten. Other nodes stay."""
    if node.op not in (cond_op, scan_op, while_op, remat_op):
        return node
    rewritten = node._replace(attrs=map_programs(rewrite, node.attrs))
    return node if rewritten.programs == node.programs else rewritten


def _with_linear_scatters(program: Program) -> Program:
    """Return the program with each small `scatter_max` and the like done on a copy of the part.

    The rules of these scatters read and make whole arrays.
    """

    def is_small_and_nonlinear(node: Node) -> bool:
        if node.op not in UPDATE_OPS or node.op.linear:
            return False
        whole, updates, *_ = (program.specs[x] for x in node.inputs)
        return 0 < (updates.size or 0) <= small_part_size(whole)

    if not any(map(is_small_and_nonlinear, program.nodes)):
        return program
    splicer = Splicer(program)
    for node in program.nodes:
        if is_small_and_nonlinear(node):
            splicer.replace(node, node.inputs, partial(scatter_into_part, node.op))
        else:
            splicer.keep(node)
    return splicer.program()


def as_scan(loop: Node) -> Node:
    """Return a `while_loop` as a scan of `max_steps` steps, which do nothing once it has ended."""
    body, carries = loop.attrs["body"], loop.attrs["carries"]
    ended = replace(body, constants={}, nodes=(), outputs=body.inputs[:carries])
    inputs = tuple(range(len(body.inputs)))
    outputs = tuple(range(len(inputs), len(inputs) + carries))
    condition = inputs[0]
    branches = MappingProxyType({"if_true": body, "if_false": ended})
    step = Program(
        specs=(*body.input_specs, *body.output_specs),
        inputs=inputs,
        constants={},
        nodes=(Node(cond_op, (condition, *inputs), branches, outputs, loop.location),),
        outputs=outputs,
    )
    length = loop.attrs["max_steps"]
    attrs = {"body": step, "carries": carries, "scanned": 0, "length": length, "reverse": False}
    return loop._replace(op=scan_op, attrs=MappingProxyType(attrs))
