"""Chooses the residuals of a loop's body, and extends the body to return them.

The choice looks only at the body's ops and sizes, and not at which gradients will be asked for. It
affects time and memory alone, since every carry is either kept or can be restored from its log.
"""

from collections.abc import Iterable

from unified_api.core import Node, Program, TensorSpec
from unified_api.gradients.analysis.traits import TRAITS
from unified_api.gradients.engine.dependence import partly_read_inputs
from unified_api.gradients.residuals.extension import extended_node, with_nodes, with_outputs
from unified_api.gradients.residuals.preparation import as_scan, prepared, with_programs
from unified_api.gradients.residuals.undo import has_chain, log_values, with_log
from unified_api.ops.indexing.reads import small_part_size
from unified_api.tracing.nested.control_ops import cond_op, scan_op, while_op

# An inner `while_loop` runs as a scan only if its residuals are at most this many times the size of
# the array that this spares storing. Steps that read a row and a column of a matrix need twice.
_MAX_RESIDUALS_RATIO = 4


def with_residuals(body: Program, carries: int, scanned: int) -> Program:
    """Return a loop's body extended to return its residuals. The result is cached.

    A carry that is missing from the outputs after the next carries has a log, for `undo`.
    """
    key = (with_residuals, carries, scanned)

    def extend() -> Program:
        extended = _with_counted_loops(prepared(body))
        kept = []
        for position, carry in enumerate(body.inputs[:carries]):
            limit = small_part_size(body.specs[carry])
            if limit:
                extended = _with_few_reads(extended, position, carries, limit)
            logging = _with_short_log(extended, position, carries, limit)
            if logging is None:
                kept.append(carry)
            else:
                extended = logging
        costly = _costly_values(extended, carries, scanned)
        extended = with_outputs(extended, [*kept, *costly], start=carries)
        # A tape may meet the extended loop again, as an inner loop or for a higher derivative.
        return extended.derive(key, lambda: extended)

    return body.derive(key, extend)


def _total_size(specs: Iterable[TensorSpec]) -> int:
    return sum([spec.size or 0 for spec in specs])


def _with_counted_loops(program: Program) -> Program:
    """Return a body with a scan in place of each inner `while_loop` that `_is_worth_counting`.

    Only a scan can hand its residuals to an outer loop, which would otherwise keep whole arrays.
    """

    def rewrite() -> Program:
        nodes = [with_programs(node, _with_counted_loops) for node in program.nodes]
        nodes = [as_scan(node) if _is_worth_counting(node) else node for node in nodes]
        return with_nodes(program, nodes, program.specs)

    return program.derive(_with_counted_loops, rewrite)


def _is_worth_counting(node: Node) -> bool:
    """Return whether a node is a `while_loop` that goes along one axis of a much larger array.

    The sign of such a loop is that its `max_steps` is no more than the size of an axis. Another
    loop's `max_steps` may be far above its number of steps, and a scan takes all of them.
    """
    if node.op is not while_op or not node.attrs["max_steps"]:
        return False
    body, carries, steps = node.attrs["body"], node.attrs["carries"], node.attrs["max_steps"]
    updated = [i for i in range(carries) if has_chain(body, i, carries)]
    specs = [body.input_specs[i] for i in (*updated, *partly_read_inputs(body))]
    sizes = [x.size for x in specs if steps <= small_part_size(x) and steps <= max(x.dims)]
    if not sizes:
        return False
    residuals = with_residuals(body, carries, scanned=0).output_specs[carries:]
    return bool(steps * _total_size(residuals) <= _MAX_RESIDUALS_RATIO * max(sizes))


def _with_short_log(body: Program, carry: int, carries: int, limit: int) -> Program | None:
    """Return the body with the log of a carry, if the carry has one of at most `limit` entries."""
    if not limit or not has_chain(body, carry, carries):
        return None
    logging = with_log(body, carry, carries)
    log_size = _total_size([logging.specs[x] for x in log_values(logging, carry, carries)])
    return logging if log_size <= limit else None


def _with_few_reads(body: Program, carry: int, carries: int, limit: int) -> Program:
    """Return the body extended with its reads of a carry, if they have at most `limit` entries.

    A step that reads more than that can afford to copy the carry, and to read it again.
    """
    extended, reads = _find_reads(body, frozenset({carry}), limit)
    if _total_size([extended.specs[x] for x in reads]) > limit:
        return body
    return with_outputs(extended, reads, start=carries)


def _find_reads(program: Program, arrays: frozenset[int], limit: int) -> tuple[Program, list[int]]:
    """Return the values of at most `limit` entries that a program computes from large values.

    A value is large if it is one of the inputs at the positions `arrays`, or if it is computed from
    a large value and has more than `limit` entries. The program is returned too, with its branches
    and loops extended to return what their own backward passes read from the large values.
    """

    def find() -> tuple[Program, list[int]]:
        large = {program.inputs[i] for i in arrays}
        specs = list(program.specs)
        nodes, reads = [], []
        for node in program.nodes:
            if not large.isdisjoint(node.inputs):
                if node.op is cond_op:
                    node = _cond_with_reads(node, large, limit, specs)
                elif node.op is scan_op:
                    node = _scan_with_reads(node, large, limit, specs)
                for y in node.outputs:
                    if (specs[y].size or 0) <= limit:
                        reads.append(y)
                    else:
                        large.add(y)
            nodes.append(node)
        return with_nodes(program, nodes, specs), reads

    return program.derive((_find_reads, arrays, limit), find)


def _cond_with_reads(node: Node, large: set[int], limit: int, specs: list[TensorSpec]) -> Node:
    """Return a `cond` that also returns its branches' reads of the `large` values."""
    arrays = frozenset(i for i, x in enumerate(node.inputs[1:]) if x in large)
    branches = {
        name: with_outputs(*_find_reads(branch, arrays, limit))
        for name, branch in node.attrs.items()
    }
    return extended_node(node, branches, specs)


def _scan_with_reads(node: Node, large: set[int], limit: int, specs: list[TensorSpec]) -> Node:
    """Return a `scan` that stacks all its residuals, if those have at most `limit` entries.

    They include its reads of the `large` values among its fixed operands, which are fixed only for
    one step of the outer loop.
    """
    carries, scanned = node.attrs["carries"], node.attrs["scanned"]
    arrays = frozenset(
        i for i, x in enumerate(node.inputs) if i >= carries + scanned and x in large
    )
    body = with_outputs(*_find_reads(node.attrs["body"], arrays, limit), start=carries)
    body = with_residuals(body, carries, scanned)
    if node.attrs["length"] * _total_size(body.output_specs[carries:]) > limit:
        return node
    return extended_node(node, {"body": body}, specs)


def _costly_values(body: Program, carries: int, scanned: int) -> list[int]:
    """Return the values that differ between steps, and are quicker to store than to recompute."""
    varying = set(body.inputs[: carries + scanned])
    stacked = set(body.outputs[carries:])
    costly: list[int] = []
    terms: set[int] = set()  # the results of `matmul`, the stacked reads, and the sums of either
    for node in body.nodes:
        if varying.isdisjoint(node.inputs):
            continue
        varying.update(node.outputs)
        op = node.op
        is_exact_elementwise = op.elementwise and not body.specs[node.outputs[0]].inexact
        if not (is_exact_elementwise or op.transparent or TRAITS[op].cheap or node.programs):
            costly += node.outputs
        is_stacked_read = op.name in ("gather", "slice") and node.outputs[0] in stacked
        if op.name == "matmul" or is_stacked_read:
            terms.update(node.outputs)
        elif op.name in ("add", "subtract") and not terms.isdisjoint(node.inputs):
            terms.update(node.outputs)
            # No rule reads the terms of a sum, so storing `a @ b + c @ d` spares storing both.
            if terms.issuperset(node.inputs):
                costly += node.outputs
    return costly
