"""Finds the limits, known only at run time, outside which a nest's innermost loop changes nothing.

A slice of a traced length is written with a mask, as in `sum(where(arange(n) < length, x, 0))`. If
every store of a nest is masked like that, the loop can stop at `length`. The masks stay in its
body, so the limits need only enclose the entries that matter, and may be rounded to whole vectors.
"""

import numpy as np

from unified_api.backends.native.ir.loop_nests import (
    IndexFormula,
    Instruction,
    LoopNest,
    RunTimeBound,
    ScheduledNest,
    Store,
)
from unified_api.backends.native.ir.operations import reduction_identity


def find_bounds(scheduled: ScheduledNest) -> tuple[RunTimeBound, ...]:
    """Return the bounds that all the stores of a nest with loops have in common."""
    nest = scheduled.nest
    conditions = set.intersection(*[_conditions_for_change(nest, x) for x in nest.stores])
    if not conditions:
        return ()
    masks = nest.axis_masks()
    innermost = len(nest.dims) - 1
    # A bound is one number for the whole loop, and for all the lanes of a vector.
    forbidden_axes = 1 << innermost
    if scheduled.lanes > 1:
        forbidden_axes |= 1 << scheduled.vector_axis
    bounds = [_as_bound(nest, nest.instructions[number]) for number in sorted(conditions)]
    return tuple([x for x in bounds if x and not masks[x.value] & forbidden_axes])


def _conditions_for_change(nest: LoopNest, store: Store) -> set[int]:
    """Return booleans that must all be true for an iteration to affect what a store leaves."""
    op, _, arguments, _ = nest.instructions[store.value]
    if op != "where":
        return set()
    condition, _, otherwise = arguments
    if not _changes_nothing(nest, store, nest.instructions[otherwise]):
        return set()
    conditions = [condition]
    for number in conditions:  # the list grows as each conjunction is taken apart
        if nest.instructions[number].op == "bitwise_and":
            conditions += [x for x in nest.instructions[number].arguments if x not in conditions]
    return set(conditions)


def _changes_nothing(nest: LoopNest, store: Store, value: Instruction) -> bool:
    """Return whether a store could as well skip an iteration that gives it this value."""
    if store.reduces:
        identity = np.array(reduction_identity(store.combine, value.dtype), value.dtype)
        is_kept_in_registers = store.depth < len(nest.dims)
        return is_kept_in_registers and value.data == identity.tobytes()
    is_assignment = not store.combine and store.indirect_offset is None
    return is_assignment and value == Instruction("load", store.dtype, (), store.target)


def _as_bound(nest: LoopNest, comparison: Instruction) -> RunTimeBound | None:
    """Return the bound that a comparison makes, if one side is the innermost loop's index."""
    if comparison.op not in ("less", "less_equal"):
        return None
    left, right = comparison.arguments
    is_strict = comparison.op == "less"
    innermost_strides = (0,) * (len(nest.dims) - 1) + (1,)
    for index, limit in ((left, right), (right, left)):
        op, _, _, formula = nest.instructions[index]
        if op == "index" and isinstance(formula, IndexFormula):
            if formula.strides != innermost_strides:
                continue
            is_stop = index == left
            # `i <= limit` stops, and `limit < i` starts, one entry past the limit.
            past_limit = 1 if is_strict != is_stop else 0
            return RunTimeBound(limit, past_limit - formula.offset, is_stop)
    return None
