"""Rewriting a JAX function that we did not write, so that XLA's default options get it right.

Inside a user's own `jax.jit` we cannot set XLA's options, so our kernels are traced "defensively",
in forms that avoid XLA's known bugs: see `backends/jax/options.py`. This file does the same for a
function given to `from_jax`, or a custom op's `jax` kernel. It traces the function to a jaxpr, and
evaluates the jaxpr with two *defenses*: our reductions replace JAX's, and every numeric input of an
equation passes through an optimization barrier.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from unified_api.backends.jax.kernels import registry
from unified_api.backends.jax.options import opaque
from unified_api.core import OPS, Array, dtypes, make_spec

# JAX's primitives that XLA miscompiles, and our ops that stand in for them.
_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min"}
# The parameters in which calls, loops and branches keep their bodies.
_BODIES = ("jaxpr", "call_jaxpr", "body_jaxpr", "cond_jaxpr", "branches")
# These primitives' bodies work on single elements, shards or blocks, and stay as they are.
_PRIMITIVES_LEFT_UNCHANGED = ("reduce", "reduce_window", "shard_map", "pallas_call")


def defensively(function: Callable[..., Sequence[Array]]) -> Callable[..., list[Array]]:
    """Return `function` with the defenses. It must take arrays and return a sequence of arrays."""

    def call(*arrays: Array) -> list[Array]:
        return _evaluate(jax.make_jaxpr(function)(*arrays), *arrays)

    return call


def _evaluate(closed: ClosedJaxpr, *arrays: Array) -> list[Array]:
    """Evaluate a jaxpr under the current JAX trace, and apply the defenses to each equation."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arrays]))

    def read(atom: Var | Literal) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs = [_behind_barrier(read(x), x.aval) for x in equation.invars]
        values.update(zip(equation.outvars, _apply(equation, inputs)))
    return list(map(read, jaxpr.outvars))


def _behind_barrier(x: Array, abstract_value: Any) -> Array:
    """Hide an array of numbers from XLA's rewrites. Return any other value as it is."""
    is_array = isinstance(abstract_value, jax.core.ShapedArray)
    return opaque(x) if is_array and jnp.issubdtype(abstract_value.dtype, jnp.number) else x


def _apply(equation: JaxprEqn, inputs: Sequence[Array]) -> Sequence[Array]:
    """Return an equation's outputs. A reduction uses our kernel, and nested bodies are defended."""
    primitive = equation.primitive
    if primitive.name in _REDUCTIONS and inputs[0].dtype in dtypes.FLOATING:
        spec = make_spec(inputs[0].shape, inputs[0].dtype)
        attrs = {"axes": tuple(equation.params["axes"]), "keepdims": False}
        kernel: Any = registry.find(OPS[_REDUCTIONS[primitive.name]], [spec], attrs)
        return [kernel(inputs[0])]
    params = dict(equation.params)
    if primitive.name not in _PRIMITIVES_LEFT_UNCHANGED:
        params |= {name: _defended(params[name]) for name in _BODIES if name in params}
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs]


def _defended(body: Any) -> Any:
    """Return a jaxpr, or a tuple of jaxprs, traced again with the defenses.

    A bare `Jaxpr` cannot hold constants, so it is returned unchanged if it has or would gain any.
    """
    if isinstance(body, tuple):
        return tuple(map(_defended, body))
    if isinstance(body, ClosedJaxpr):
        return jax.make_jaxpr(functools.partial(_evaluate, body))(*body.in_avals)
    if isinstance(body, Jaxpr) and not body.constvars:
        defended = _defended(ClosedJaxpr(body, ()))
        return body if defended.consts else defended.jaxpr
    return body
