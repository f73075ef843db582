"""Running a flat graph as a JAX function that keeps our derivatives under JAX's transforms.

A flat graph takes a list of tensors and returns a list of tensors, all with known sizes.

JAX gets a gradient by transposing a function's forward rule, which would ignore our reverse rules.
So the forward rule here is one JAX primitive, `_derivative`. Evaluating that primitive runs our
JVP, and transposing it runs our VJP. Each of those is another flat graph, exported in the same way.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from unified_api.backends.jax.lowering import evaluate, has_jax_kernel, prepare
from unified_api.backends.jax.options import exact_jit
from unified_api.core import Array, Node, Program
from unified_api.core.static import spread
from unified_api.export.flat_graph import FlatGraph
from unified_api.export.jax_failures import mark_failure, raise_on_failure

# `_keeping_64_bits` exports for all these platforms, since the caller may later export for any.
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

ArrayFunction = Callable[..., list[Array]]


@final
class DifferentiableGraph:
    """Holds `call`, the JAX function that runs a flat graph.

    `x64` is whether the caller has enabled JAX's 64-bit dtypes.
    """

    def __init__(self, flat: FlatGraph, x64: bool) -> None:
        self._flat = flat
        self._graph = flat.graph
        self._program, self._failures = prepare(flat.graph._program.without_effects)
        self._function_of = functools.cache(lambda derived: DifferentiableGraph(derived, x64).call)
        can_export = not any(python_callbacks(self._program))
        self._jitted = exact_jit(
            self._evaluate, wrap=lambda f: f if x64 else _keeping_64_bits(f, can_export)
        )
        self.call: jax.custom_jvp[list[Array]] = jax.custom_jvp(self._run)
        self.call.defjvp(self._jvp, symbolic_zeros=True)

    def _run(self, *arrays: Array) -> list[Array]:
        """Run the compiled program on the arguments, the captured tensors and the variables."""
        hidden = [*self._graph._captures, *(variable._value for variable in self._graph.variables)]
        data = [x._data if isinstance(x._data, jax.Array) else np.asarray(x._data) for x in hidden]
        with jax.enable_x64(True):
            outputs: list[Array] = self._jitted(*arrays, *data)
        if self._failures is None:
            return outputs
        *results, status = outputs
        return raise_on_failure(results, status, self._failures)

    def _evaluate(self, *arrays: Array) -> list[Array]:
        """Run the program under JAX's trace.

        If the program has run-time checks, its last output is a status that says if one failed.
        """
        outputs = evaluate(self._program, *arrays)
        if self._failures is None:
            return outputs
        *results, status = outputs
        return mark_failure(results, status)

    def _jvp(self, xs: Sequence[Array], ts: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """Return the outputs and their tangents, for the inputs `xs` and their tangents `ts`."""
        pairs = zip(self._graph.inputs, ts)
        has_tangent = tuple([x.inexact and not isinstance(t, SymbolicZero) for x, t in pairs])
        is_inexact = [y.inexact for y in self._graph.outputs]

        def push(xs: Sequence[Array], ts: Sequence[Array]) -> list[Array]:
            return self._function_of(self._flat.pushforward(has_tangent))(*xs, *ts)

        def pull(xs: Sequence[Array], gs: Sequence[Array | None]) -> list[Array]:
            given = tuple([g is not None for g in spread(gs, is_inexact)])
            cotangents = [g for g in gs if g is not None]
            return self._function_of(self._flat.pullback(has_tangent, given))(*xs, *cotangents)

        ys = self.call(*xs)
        types = tuple([jax.typeof(y) for y in compress(ys, is_inexact)])
        rules = _DerivativeRules(push, pull, primal_count=len(xs), tangent_types=types)
        found = _derivative.bind(*xs, *compress(ts, has_tangent), rules=rules)
        # JAX gives integers and booleans a tangent too, of the empty dtype `float0`.
        return ys, [
            np.zeros(y.shape, jax.dtypes.float0) if t is None else t
            for y, t in zip(ys, spread(found, is_inexact))
        ]


class _DerivativeRules(NamedTuple):
    """The parameter of `_derivative`, whose inputs are the primals and then their tangents.

    Only the rule that JAX goes on to use is traced.
    """

    push: ArrayFunction  # from (primals, tangents) to the outputs' tangents
    pull: ArrayFunction  # from (primals, the outputs' cotangents) to the tangents' cotangents
    primal_count: int
    tangent_types: tuple[Any, ...]  # JAX's abstract values for the results of `push`


def _push(*arrays: Array, rules: _DerivativeRules) -> list[Array]:
    """Evaluate `_derivative`: return the outputs' tangents, from the primals and their tangents."""
    return rules.push(arrays[: rules.primal_count], arrays[rules.primal_count :])


def _transpose(
    cotangents: Sequence[Any], *arrays: Array, rules: _DerivativeRules
) -> list[Array | None]:
    """Return the cotangent of each input that JAX is solving for, and `None` for the others."""
    given = [None if type(g) is ad.Zero else g for g in cotangents]
    gradients = rules.pull(arrays[: rules.primal_count], given)
    is_wanted = [ad.is_undefined_primal(x) for x in arrays]
    return spread(compress(gradients, is_wanted[rules.primal_count :]), is_wanted)


def _differentiate(
    arrays: Sequence[Array], tangents: Sequence[Any], *, rules: _DerivativeRules
) -> Any:
    """Return the JVP of `_derivative` itself, for derivatives of a higher order."""
    has_tangent = [type(t) is not ad.Zero for t in tangents]

    def push(*varied: Array) -> list[Array]:
        pairs = zip(arrays, spread(varied, has_tangent))
        return _push(*[x if new is None else new for x, new in pairs], rules=rules)

    return jax.jvp(push, [*compress(arrays, has_tangent)], [*compress(tangents, has_tangent)])


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, rules: _DerivativeRules) -> Any:
    """Apply `_derivative` to a batch, with both rules mapped, so that it still transposes."""
    count = rules.primal_count
    size = next(x.shape[axis] for x, axis in zip(arrays, axes) if axis is not None)
    tangents = [
        jnp.broadcast_to(t, (size, *t.shape)) if axis is None else jnp.moveaxis(t, axis, 0)
        for t, axis in zip(arrays[count:], axes[count:])
    ]
    in_axes = tuple(axes[:count]), 0
    types = [jax.core.ShapedArray((size, *y.shape), y.dtype) for y in rules.tangent_types]
    batched = _DerivativeRules(
        push=jax.vmap(rules.push, in_axes, axis_size=size),
        pull=jax.vmap(rules.pull, in_axes, axis_size=size),
        primal_count=count,
        tangent_types=tuple(types),
    )
    outputs = _derivative.bind(*arrays[:count], *tangents, rules=batched)
    return outputs, [0] * len(outputs)


_derivative = Primitive("unified_api_derivative")
_derivative.multiple_results = True
_derivative.def_impl(_push)
_derivative.def_abstract_eval(lambda *_, rules: list(rules.tangent_types))
mlir.register_lowering(_derivative, mlir.lower_fun(_push))
ad.primitive_transposes[_derivative] = _transpose
ad.primitive_jvps[_derivative] = _differentiate
batching.primitive_batchers[_derivative] = _batch


def _keeping_64_bits(function: ArrayFunction, can_export: bool) -> ArrayFunction:
    """Return the function in a form that keeps its 64-bit types if the caller has x64 off.

    JAX may batch and lower a jitted function later, outside our `enable_x64` block. So the returned
    function has its own batching rule and, if `can_export`, is lowered to StableHLO as it is
    traced. `can_export` is false for a function that calls back into Python.
    """

    @custom_vmap
    def call(*arrays: Array) -> Any:
        if not can_export:
            return function(*arrays)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        exported = jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*shapes)
        return exported.call(*arrays)

    @call.def_vmap
    def batch(size: int, is_batched: Sequence[bool], *arrays: Array) -> Any:
        in_axes = tuple(0 if flag else None for flag in is_batched)
        mapped = jax.vmap(function, in_axes, axis_size=size)
        with jax.enable_x64(True):
            outputs = _keeping_64_bits(mapped, can_export)(*arrays)
        return outputs, [True] * len(outputs)

    return call


def python_callbacks(program: Program) -> Iterator[Node]:
    """Yield the nodes, at any depth, that would call back into Python from XLA's code."""
    for node in program.nodes:
        if node.op.host and not has_jax_kernel(node.op, node.attrs):
            yield node
        for nested in node.programs:
            yield from python_callbacks(nested)
