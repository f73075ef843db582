"""Packs code that was written scalar by scalar into ops on vectors, which compile far sooner.

A Python loop over the reactions of a chemical network traces to thousands of ops on scalars, or
under `vmap` and `jacobian` on short vectors. Many of them are alike, and independent of each other.
Such ops form a *pack*: one op on arrays that have a *row* for each of the original ops. Gathers by
constant indices bring the operands into place. A sum that is written with `+` still adds its terms
in the written order.

- `rows.py` recognizes the slices that pick one row of an array.
- `row_updates.py` turns a long run of updates of single rows into plain values.
- `planning.py` finds the packs, and decides which of them are worth making.
- `emission.py` writes the packed program.
"""

import dataclasses
import functools

from unified_api.backends.native.passes.packing.emission import emit_packs
from unified_api.backends.native.passes.packing.planning import plan_packs
from unified_api.backends.native.passes.packing.row_updates import without_row_updates
from unified_api.core import Program
from unified_api.core.lowering import OpPredicate, lower
from unified_api.core.program import map_programs

__all__ = ["pack"]

# Fewer ops than this compile in about a fifth of a second, and run as fast or faster unpacked.
MIN_PACKED_NODES = 1000


def pack(program: Program, supports: OpPredicate) -> Program:
    """Return a lowered program with its ops, and those of its loops and branches, in packs.

    `supports` says which ops need not be lowered any further.
    """
    pack_nested = functools.partial(pack, supports=supports)
    nodes = list(program.nodes)
    has_changed = False
    for index, node in enumerate(nodes):
        if node.op.multiple and node.programs:
            nodes[index] = node._replace(attrs=map_programs(pack_nested, node.attrs))
            has_changed |= nodes[index].programs != node.programs
    if has_changed:
        program = dataclasses.replace(program, nodes=tuple(nodes))
    if len(nodes) < MIN_PACKED_NODES:
        return program
    plan = plan_packs(without_row_updates(program))
    is_worthwhile = sum(each.node_count for each in plan.packs) >= MIN_PACKED_NODES
    return lower(emit_packs(plan), supports) if is_worthwhile else program
