"""A program as a function that JAX can trace, including its control flow and its host code."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from unified_api.backends.jax.callbacks import call_host
from unified_api.backends.jax.kernels import kernel, registry
from unified_api.backends.jax.options import opaque
from unified_api.backends.shared.passes.status import Failures
from unified_api.backends.shared.passes.updates import merge_scatters
from unified_api.core import Array, Attrs, Node, Op, Program, TensorSpec
from unified_api.core.lowering import lower
from unified_api.tracing.nested.custom_op import check_results, custom_op_op


def has_jax_kernel(op: Op, attrs: Attrs) -> bool:
    """Whether this is a custom op with a kernel in `jax.numpy`."""
    return op is custom_op_op and attrs["op"].jax is not None


def prepare(program: Program) -> tuple[Program, Failures | None]:
    """The program as `evaluate` takes it. XLA cannot raise, so if it can fail it gives a status."""
    program = lower(program, registry.supports)
    if not program.observable:
        return program, None
    failures = Failures(program, has_jax_kernel)
    return lower(failures.program, registry.supports), failures


def evaluate(program: Program, *inputs: Array, given: Mapping[int, Array] = {}) -> list[Array]:
    """The outputs, under a JAX trace. Some of the constants may be `given` as arrays."""
    values = {v: given[v] if v in given else jnp.asarray(x) for v, x in program.constants.items()}
    values = {v: opaque(x) for v, x in values.items()}
    values.update(zip(program.inputs, inputs))
    for node in program.nodes:
        arrays = [values[x] for x in node.inputs]
        if node.op.host:
            outputs = _host(node, arrays, [program.specs[y] for y in node.outputs])
        else:
            run: Any = registry.find(node.op, [program.specs[x] for x in node.inputs], node.attrs)
            outputs = run(*arrays) if node.op.multiple else [run(*arrays)]
        values.update(zip(node.outputs, map(opaque, outputs)))
    return [values[y] for y in program.outputs]


def _host(node: Node, arrays: Sequence[Array], specs: Sequence[TensorSpec]) -> list[Array]:
    if not has_jax_kernel(node.op, node.attrs):
        return call_host(node, arrays, specs)
    results = node.attrs["op"].jax(*arrays, **node.attrs["options"].fill())
    results = [jnp.asarray(y) for y in (results if isinstance(results, tuple) else [results])]
    check_results(node.attrs["op"], "`jax` kernel", results, specs)
    return list(results)


@kernel
def cond(pred: Array, *operands: Array, if_true: Program, if_false: Program) -> Any:
    return lax.cond(pred, partial(evaluate, if_true), partial(evaluate, if_false), *operands)


@kernel
def while_loop(*inputs: Array, body: Program, carries: int, max_steps: int | None) -> Any:
    body = merge_scatters(body)

    def going(state: Any) -> Array:
        return state[0][0] if max_steps is None else state[0][0] & (state[1] < max_steps)

    def step(state: Any) -> Any:
        return evaluate(body, *state[0], *inputs[carries:]), state[1] + 1

    return lax.while_loop(going, step, (list(inputs[:carries]), 0))[0]


@kernel
def scan(
    *inputs: Array, body: Program, carries: int, scanned: int, length: int, reverse: bool
) -> list[Array]:
    body = merge_scatters(body)

    def step(carry: list[Array], x: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        outputs = evaluate(body, *carry, *x, *inputs[carries + scanned :])
        return outputs[:carries], outputs[carries:]

    xs = inputs[carries : carries + scanned]
    carry, ys = lax.scan(step, list(inputs[:carries]), xs, length, reverse)
    return [*carry, *ys]
