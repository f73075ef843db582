"""`from_jax`. A call keeps the jaxpr that it saw, whatever `f`'s closure holds later."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, final

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun, take_current_trace

from unified_api.backends.jax.options import exact_jit, is_defensive
from unified_api.bridges.bridged_op import Flat, Foreign, Mask, Orders, Signature, Specs, with_some
from unified_api.bridges.jax_defenses import defensively
from unified_api.core import Array, Template, Tensor, TensorSpec, dtypes, make_spec
from unified_api.core.static import split
from unified_api.core.trees import map_leaves
from unified_api.tracing.callables import Derived, Wrapper
from unified_api.tracing.function.compiled import Function, eagerly


@final
class JaxBridge(Wrapper):
    """It is a `function` in every mode, so it traces again when what `f` reads has changed."""

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f)
        self._op = JaxOp(f)  # for `load`
        self._traced = Function(Derived(f, _with_a_new_op), None, ())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _opened((args, kwargs))
        with eagerly(False):
            return _closed(self._traced(*args, **kwargs), (_Node,))

    def _options(self) -> tuple[Any, ...]:
        return ()

    def __repr__(self) -> str:
        return f"<ua.from_jax of {self.__name__}>"


def _with_a_new_op(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return JaxOp(f).over_trees(args, kwargs)


@final
class JaxOp(Foreign):
    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f, jax=self._inline)
        self._x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
        self._jitted = functools.cache(lambda jit, *key: jit(self._function(*key)))

    def _widths(self, specs: Sequence[TensorSpec]) -> Any:
        """The context in which `f` sees those dtypes as they are."""
        return jax.enable_x64(self._x64 or any(spec.dtype in dtypes.DOUBLE for spec in specs))

    def _inspect(self, call: Template, inputs: Sequence[Tensor]) -> Signature:
        templates = []

        def flat(*arrays: Array) -> list[Array]:
            args, kwargs = _closed(call.fill(arrays), (_Node, _Key))
            results = _opened(self._f(*args, **kwargs))
            template, outputs = split(results, (jax.Array, np.ndarray, np.generic))
            templates.append(template)
            return outputs

        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        with self._widths([x.spec for x in inputs]):
            jaxpr = jax.make_jaxpr(flat)(*shapes)
        specs = tuple([TensorSpec(y.shape, y.dtype) for y in jaxpr.out_avals])
        return Signature(templates[0], specs, jaxpr_as_fun(jaxpr))

    def _pullback(self, function: Flat, wanted: Mask, given: Mask) -> Flat:
        def pull_back(*arrays: Array) -> Any:
            inputs, cotangents = arrays[: len(wanted)], list(arrays[len(wanted) :])
            narrowed = with_some(function, inputs, wanted, given)
            return jax.vjp(narrowed, *compress(inputs, wanted))[1](cotangents)

        return pull_back

    def _inline(self, *arrays: Array, call: Template, orders: Orders) -> tuple[Array, ...]:
        jit = _defensive_jit if is_defensive() else jax.jit
        return self._run(jit, arrays, call, orders)

    def _on_host(self, *arrays: Array, call: Template, orders: Orders) -> tuple[Array, ...]:
        with take_current_trace():  # out of any `jax.jit` of the user's, since values are due now
            return self._run(_jit_with_our_options, arrays, call, orders)

    def _run(
        self, jit: Callable[[Flat], Flat], arrays: Sequence[Array], call: Template, orders: Orders
    ) -> tuple[Array, ...]:
        specs: Specs = tuple([make_spec(x.shape, x.dtype) for x in arrays])
        with self._widths(specs[: call.slots]):
            return tuple(self._jitted(jit, specs, call, orders)(*arrays))


def _defensive_jit(function: Flat) -> Flat:
    return jax.jit(defensively(function))


def _jit_with_our_options(function: Flat) -> Flat:
    """Compile with our XLA options or, if this version of XLA lacks one of them, defensively."""

    def call(*arrays: Array) -> Sequence[Array]:
        return (defensively(function) if is_defensive() else function)(*arrays)

    return exact_jit(call)


@dataclasses.dataclass
class _Node:
    """An instance of a class that is a tree to JAX, but a leaf to us."""

    children: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class _Key:
    """A random key, for which we have no dtype. A result stays one, to be passed back in."""

    data: Any
    impl: Any = dataclasses.field(metadata={"static": True})


def _opened(tree: Any) -> Any:
    def opened(x: Any) -> Any:
        if not jax.tree_util.all_leaves([x]):
            children, structure = jax.tree.flatten(x)
            return _Node(list(map(opened, children)), structure)
        if isinstance(x, jax.Array) and jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key):
            return _Key(jax.random.key_data(x), jax.random.key_impl(x))
        return x

    return map_leaves(opened, tree)


def _closed(tree: Any, kinds: tuple[type, ...]) -> Any:
    """With its nodes of those kinds as JAX had them."""

    def closed(x: Any) -> Any:
        if type(x) is _Node:
            return x.structure.unflatten(_closed(x.children, kinds))
        return jax.random.wrap_key_data(x.data, impl=x.impl) if type(x) is _Key else x

    return map_leaves(closed, tree, is_leaf=lambda x: type(x) in kinds)
