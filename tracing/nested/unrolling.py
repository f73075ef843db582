"""Running a graph's control flow as Python, so that the current context sees every op inside it.

The gradient checker uses this to watch the values within branches and loops. Each function here
takes the inputs and attributes of one op, and needs real values, so it cannot run under a trace.
"""

import itertools
from collections.abc import Callable, Sequence

from unified_api.core import Op, Program, Tensor
from unified_api.ops.creation import zeros
from unified_api.ops.manipulation import stack, unstack
from unified_api.tracing.nested.control_ops import cond_op, scan_op, while_op
from unified_api.tracing.nested.remat import remat_op
from unified_api.tracing.nested.rewinding import rewind_op, rewinding_program


def _run_cond(
    pred: Tensor, *operands: Tensor, if_true: Program, if_false: Program
) -> Sequence[Tensor]:
    branch = if_true if pred else if_false
    return branch.replay(operands)


def _run_while(
    *inputs: Tensor, body: Program, carries: int, max_steps: int | None
) -> Sequence[Tensor]:
    carry, fixed = inputs[:carries], inputs[carries:]
    for _ in itertools.islice(itertools.count(), max_steps):
        going = carry[0]
        if not going:
            break
        carry = body.replay([*carry, *fixed])
    return carry


def _run_scan(
    *inputs: Tensor, body: Program, carries: int, scanned: int, length: int, reverse: bool
) -> Sequence[Tensor]:
    xs_end = carries + scanned
    carry, xs, fixed = inputs[:carries], inputs[carries:xs_end], inputs[xs_end:]
    if not length:
        return [*carry, *(zeros((0, *y.dims), y.dtype) for y in body.output_specs[carries:])]
    elements = [unstack(x) for x in xs]
    positions = reversed(range(length)) if reverse else range(length)
    ys = []
    for position in positions:
        outputs = body.replay([*carry, *(of_one_x[position] for of_one_x in elements), *fixed])
        carry = outputs[:carries]
        ys.append(outputs[carries:])
    if reverse:
        ys.reverse()
    return [*carry, *map(stack, zip(*ys))]


# For each op that holds programs, a function that runs it in Python.
UNROLLED: dict[Op, Callable[..., Sequence[Tensor]]] = {
    cond_op: _run_cond,
    while_op: _run_while,
    scan_op: _run_scan,
    rewind_op: lambda *inputs, **attrs: rewinding_program(**attrs).replay(inputs),
    remat_op: lambda *inputs, program: program.replay(inputs),
}
