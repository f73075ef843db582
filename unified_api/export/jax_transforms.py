"""A flat graph under JAX's transforms, each of which gets another flat graph for its rule."""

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
from unified_api.export.jax_failures import checked, marked

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")  # any of which the caller may go on to export for


@final
class Differentiable:
    """A flat graph as `call`, a JAX function whose derivatives are more of these."""

    def __init__(self, flat: FlatGraph, x64: bool) -> None:
        self._flat, self._graph = flat, flat.graph
        self._program, self._failures = prepare(flat.graph._program.without_effects)
        self._derived = functools.cache(lambda other: Differentiable(other, x64).call)
        ahead = not any(callbacks(self._program))
        self._jitted = exact_jit(self._evaluate, wrap=lambda f: f if x64 else _sealed(f, ahead))
        self.call: jax.custom_jvp[list[Array]] = jax.custom_jvp(self._run)
        self.call.defjvp(self._jvp, symbolic_zeros=True)

    def _run(self, *arrays: Array) -> list[Array]:
        hidden = [*self._graph._captures, *(variable._value for variable in self._graph.variables)]
        data = [x._data if isinstance(x._data, jax.Array) else np.asarray(x._data) for x in hidden]
        with jax.enable_x64(True):
            outputs: list[Array] = self._jitted(*arrays, *data)
        if self._failures is None:
            return outputs
        return checked(outputs[:-1], outputs[-1], self._failures)

    def _evaluate(self, *arrays: Array) -> list[Array]:
        outputs = evaluate(self._program, *arrays)
        return outputs if self._failures is None else marked(outputs[:-1], outputs[-1])

    def _jvp(self, xs: Sequence[Array], ts: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        pairs = zip(self._graph.inputs, ts)
        moving = tuple([x.inexact and not isinstance(t, SymbolicZero) for x, t in pairs])
        inexact = [y.inexact for y in self._graph.outputs]

        def push(xs: Sequence[Array], ts: Sequence[Array]) -> list[Array]:
            return self._derived(self._flat.pushforward(moving))(*xs, *ts)

        def pull(xs: Sequence[Array], gs: Sequence[Array | None]) -> list[Array]:
            given = tuple([g is not None for g in spread(gs, inexact)])
            seeds = [g for g in gs if g is not None]
            return self._derived(self._flat.pullback(moving, given))(*xs, *seeds)

        ys = self.call(*xs)
        types = tuple([jax.typeof(y) for y in compress(ys, inexact)])
        found = _linear.bind(*xs, *compress(ts, moving), map=_Map(push, pull, len(xs), types))
        zeros = [np.zeros(y.shape, jax.dtypes.float0) for y in ys]
        return ys, [zero if t is None else t for t, zero in zip(spread(found, inexact), zeros)]


class _Map(NamedTuple):
    """A derivative and its transpose, at a point of so many arrays. Only the one used is traced."""

    push: Callable[..., list[Array]]
    pull: Callable[..., list[Array]]
    count: int  # type: ignore[assignment]
    types: tuple[Any, ...]  # of the tangents that it gives


def _push(*arrays: Array, map: _Map) -> list[Array]:
    return map.push(arrays[: map.count], arrays[map.count :])


def _transpose(cotangents: Sequence[Any], *arrays: Array, map: _Map) -> list[Array | None]:
    found = map.pull(arrays[: map.count], [None if type(g) is ad.Zero else g for g in cotangents])
    unknown = [ad.is_undefined_primal(x) for x in arrays]
    return spread(compress(found, unknown[map.count :]), unknown)


def _differentiate(arrays: Sequence[Array], tangents: Sequence[Any], *, map: _Map) -> Any:
    moving = [type(t) is not ad.Zero for t in tangents]

    def push(*some: Array) -> list[Array]:
        merged = [x if new is None else new for x, new in zip(arrays, spread(some, moving))]
        return _push(*merged, map=map)

    return jax.jvp(push, [*compress(arrays, moving)], [*compress(tangents, moving)])


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, map: _Map) -> Any:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes) if axis is not None)
    tangents = [
        jnp.broadcast_to(t, (size, *t.shape)) if axis is None else jnp.moveaxis(t, axis, 0)
        for t, axis in zip(arrays[map.count :], axes[map.count :])
    ]
    point = tuple(axes[: map.count])
    push, pull = (jax.vmap(f, (point, 0), axis_size=size) for f in (map.push, map.pull))
    types = tuple([jax.core.ShapedArray((size, *y.shape), y.dtype) for y in map.types])
    found = _linear.bind(*arrays[: map.count], *tangents, map=_Map(push, pull, map.count, types))
    return found, [0] * len(found)


# JAX makes a gradient by transposing the forward rule, and this tells it to use ours instead.
_linear = Primitive("unified_api_derivative")
_linear.multiple_results = True
_linear.def_impl(_push)
_linear.def_abstract_eval(lambda *_, map: list(map.types))
mlir.register_lowering(_linear, mlir.lower_fun(_push))
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _differentiate
batching.primitive_batchers[_linear] = _batch


def _sealed(function: Callable[..., list[Array]], ahead: bool) -> Callable[..., list[Array]]:
    """A function that keeps its 64-bit types under a caller who has not enabled them.

    JAX batches and lowers a jitted function after it has returned, outside any `enable_x64`. So
    this one brings its own batching rule and, with `ahead`, is StableHLO by then.
    """

    @custom_vmap
    def call(*arrays: Array) -> Any:
        if not ahead:
            return function(*arrays)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*shapes).call(*arrays)

    @call.def_vmap
    def batch(size: int, batched: Sequence[bool], *arrays: Array) -> Any:
        mapped = jax.vmap(function, tuple(0 if b else None for b in batched), axis_size=size)
        with jax.enable_x64(True):
            outputs = _sealed(mapped, ahead)(*arrays)
        return outputs, [True] * len(outputs)

    return call


def callbacks(program: Program) -> Iterator[Node]:
    """The nodes that would call back into Python."""
    for node in program.nodes:
        if node.op.host and not has_jax_kernel(node.op, node.attrs):
            yield node
        for nested in node.programs:
            yield from callbacks(nested)
