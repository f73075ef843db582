"""Control flow on NumPy: Python's own, around compiled branches and bodies."""

import itertools
from collections.abc import Sequence

import numpy as np

from unified_api.backends.numpy.compiler import compile_program, compile_step
from unified_api.backends.numpy.kernels import planner
from unified_api.core import Array, Kernel, Program, TensorSpec


@planner
def cond(*_: TensorSpec, if_true: Program, if_false: Program) -> Kernel:
    first, second = compile_program(if_true), compile_program(if_false)
    return lambda pred, *operands: (first if pred else second)(*operands)


@planner
def while_loop(*_: TensorSpec, body: Program, carries: int, max_steps: int | None) -> Kernel:
    step, overwritten = compile_step(body, carries)

    def run(*inputs: Array) -> Sequence[Array]:
        carry, fixed = _own(inputs[:carries], overwritten), inputs[carries:]
        for _ in itertools.count() if max_steps is None else range(max_steps):
            if not carry[0]:
                break
            carry = step(*carry, *fixed)
        return carry

    return run


@planner
def scan(
    *_: TensorSpec, body: Program, carries: int, scanned: int, length: int, reverse: bool
) -> Kernel:
    (step, overwritten), end = compile_step(body, carries), carries + scanned

    def run(*inputs: Array) -> Sequence[Array]:
        carry, xs, fixed = _own(inputs[:carries], overwritten), inputs[carries:end], inputs[end:]
        ys = [np.empty((length, *y.dims), y.dtype) for y in body.output_specs[carries:]]
        for i in range(length)[:: -1 if reverse else 1]:
            outputs = step(*carry, *[x[i] for x in xs], *fixed)
            carry = outputs[:carries]
            for y, row in zip(ys, outputs[carries:]):
                y[i] = row
        return (*carry, *ys)

    return run


def _own(carry: Sequence[Array], overwritten: list[int]) -> Sequence[Array]:
    return [x.copy() if index in overwritten else x for index, x in enumerate(carry)]
