"""The backward pass of a `while_loop` in a NumPy graph, for which the loop runs forward only once.

`shared/passes/rewinds.py` makes the loop save values in the slots of buffers. Here such a buffer is
a dict from slots to arrays, which costs nothing to make, and grows as the loop runs.
"""

from typing import Any

import numpy as np

from unified_api.backends.shared.passes.rewinds import (
    join_rewinds,
    load_slot_op,
    new_buffer_op,
    save_slot_op,
)
from unified_api.core import Array, Kernel, Op, Program
from unified_api.core.lowering import OpPredicate, lower
from unified_api.core.program import nodes_at_any_depth
from unified_api.tracing.batching.mapped_loops import mapped_loop_op
from unified_api.tracing.nested.rewinding import rewind_op

# The ops that lowering must keep, for this file or for native code, which "auto" may go on to.
LOOP_OPS = (mapped_loop_op, rewind_op)
# The bytes that a dict's entry, its key and an array's header take.
_SLOT_OVERHEAD = 200


def with_plain_loops(program: Program, supports: OpPredicate) -> Program:
    """Return a lowered program without the `LOOP_OPS`. `supports` says which ops have kernels."""
    if not any(node.op in LOOP_OPS for node in nodes_at_any_depth(program)):
        return program
    in_lock_step = lower(program, lambda op: op is not mapped_loop_op and supports(op))
    joined = join_rewinds(in_lock_step, slot_overhead=_SLOT_OVERHEAD)
    return lower(joined, lambda op: op in BUFFER_KERNELS or supports(op))


def _save_slot(buffer: dict[int, Array], x: Array, slot: Any) -> dict[int, Array]:
    # An array's memory may be reused once this kernel returns. A NumPy scalar never changes.
    buffer[int(slot)] = x.copy() if type(x) is np.ndarray else x
    return buffer


BUFFER_KERNELS: dict[Op, Kernel] = {
    new_buffer_op: lambda: [{}],
    save_slot_op: _save_slot,
    load_slot_op: lambda buffer, slot: buffer[int(slot)],
}
