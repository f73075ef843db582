"""Running a graph's control flow as Python, so that the current context sees every op in it."""

import itertools
from collections.abc import Callable, Sequence

from unified_api.core import Op, Program, Tensor
from unified_api.ops.creation import zeros
from unified_api.ops.manipulation import stack, unstack
from unified_api.tracing.nested.control_ops import cond_op, scan_op, while_op
from unified_api.tracing.nested.remat import remat_op
from unified_api.tracing.nested.rewinding import rewind_op, rewinding_program


def _cond(pred: Tensor, *operands: Tensor, if_true: Program, if_false: Program) -> Sequence[Tensor]:
    return (if_true if pred else if_false).replay(operands)


def _while(*inputs: Tensor, body: Program, carries: int, max_steps: int | None) -> Sequence[Tensor]:
    carry = inputs[:carries]
    for _ in itertools.islice(itertools.count(), max_steps):
        if not carry[0]:
            break
        carry = body.replay([*carry, *inputs[carries:]])
    return carry


def _scan(
    *inputs: Tensor, body: Program, carries: int, scanned: int, length: int, reverse: bool
) -> Sequence[Tensor]:
    end = carries + scanned
    carry, columns = inputs[:carries], list(map(unstack, inputs[carries:end]))
    order = -1 if reverse else 1
    rows = []
    for i in range(length)[::order]:
        outputs = body.replay([*carry, *(column[i] for column in columns), *inputs[end:]])
        carry = outputs[:carries]
        rows.append(outputs[carries:])
    if not rows:
        return [*carry, *(zeros((0, *y.dims), y.dtype) for y in body.output_specs[carries:])]
    return [*carry, *map(stack, zip(*rows[::order]))]


UNROLLED: dict[Op, Callable[..., Sequence[Tensor]]] = {
    cond_op: _cond,
    while_op: _while,
    scan_op: _scan,
    rewind_op: lambda *inputs, **attrs: rewinding_program(**attrs).replay(inputs),
    remat_op: lambda *inputs, program: program.replay(inputs),
}
