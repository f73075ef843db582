"""The implementation of `from_jax`.

The function is traced to a jaxpr, which JAX's backend inlines and the other backends compile and
call. A gradient uses the jaxpr of its own call, whatever the function's closure holds by then.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, final

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun, take_current_trace

from unified_api.backends.jax.defenses import defensively
from unified_api.backends.jax.options import exact_jit, is_defensive
from unified_api.bridges.bridged_op import (
    BridgedOp,
    Flags,
    FlatFunction,
    InspectedCall,
    Orders,
    restricted,
)
from unified_api.core import Array, Template, Tensor, TensorSpec, dtypes, make_spec
from unified_api.core.static import split
from unified_api.core.trees import map_leaves
from unified_api.tracing.callables import Derived, Wrapper
from unified_api.tracing.function.compiled import Function, eagerly

Jit = Callable[[FlatFunction], FlatFunction]


@final
class JaxBridge(Wrapper):
    """What `from_jax` returns.

    It calls through a `ua.function` in every mode, so that guards notice when Python state that `f`
    reads has changed. Each trace makes a new op, and so a new jaxpr.
    """

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f)
        self._op = JaxOp(f)  # `ua.load(path, ops=[bridge])` looks for this
        self._traced = Function(Derived(f, _with_a_new_op), None, ())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _to_our_tree((args, kwargs))
        with eagerly(False):
            return _to_jax_tree(self._traced(*args, **kwargs), kinds=(_Node,))

    def _options(self) -> tuple[Any, ...]:
        """Return the constructor's arguments after `f`, which `Wrapper` needs to make a copy."""
        return ()

    def __repr__(self) -> str:
        return f"<ua.from_jax of {self.__name__}>"


def _with_a_new_op(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return JaxOp(f).call_on_trees(args, kwargs)


@final
class JaxOp(BridgedOp):
    """The op that runs a JAX function, or one of its derivatives."""

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f, jax=self._inline)
        self._user_enabled_x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
        self._jitted = functools.cache(lambda jit, *key: jit(self._flat_function(*key)))

    def _x64_context(self, specs: Sequence[TensorSpec]) -> Any:
        """Return the context in which JAX narrows none of these arguments' dtypes."""
        has_64_bits = any(spec.dtype in dtypes.DOUBLE for spec in specs)
        return jax.enable_x64(self._user_enabled_x64 or has_64_bits)

    def _inspect(self, call: Template, inputs: Sequence[Tensor]) -> InspectedCall:
        """Trace `f` to a jaxpr, which gives its results' specs and a function that runs it."""
        templates = []

        def flat(*arrays: Array) -> list[Array]:
            args, kwargs = _to_jax_tree(call.fill(arrays), kinds=(_Node, _Key))
            results = _to_our_tree(self._f(*args, **kwargs))
            template, outputs = split(results, (jax.Array, np.ndarray, np.generic))
            templates.append(template)
            return outputs

        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        with self._x64_context([x.spec for x in inputs]):
            jaxpr = jax.make_jaxpr(flat)(*shapes)
        specs = tuple([TensorSpec(y.shape, y.dtype) for y in jaxpr.out_avals])
        return InspectedCall(results=templates[0], specs=specs, function=jaxpr_as_fun(jaxpr))

    def _pullback(self, function: FlatFunction, wanted: Flags, given: Flags) -> FlatFunction:
        def pull_back(*arrays: Array) -> Any:
            inputs = arrays[: len(wanted)]
            cotangents = list(arrays[len(wanted) :])
            differentiated = restricted(function, inputs, wanted, given)
            _, vjp = jax.vjp(differentiated, *compress(inputs, wanted))
            return vjp(cotangents)

        return pull_back

    def _inline(self, *arrays: Array, call: Template, orders: Orders) -> tuple[Array, ...]:
        """Run the op as part of a program that JAX is tracing, whose XLA options then apply."""
        return self._run(jax.jit, arrays, call, orders)

    def _on_host(self, *arrays: Array, call: Template, orders: Orders) -> tuple[Array, ...]:
        # Step outside any `jax.jit` of the user's, since the caller needs values and not tracers.
        with take_current_trace():
            return self._run(_jit_with_our_options, arrays, call, orders)

    def _run(
        self, jit: Jit, arrays: Sequence[Array], call: Template, orders: Orders
    ) -> tuple[Array, ...]:
        """Call the op's function on the arrays. `jit` compiles it, once for each set of specs."""
        specs = tuple([make_spec(x.shape, x.dtype) for x in arrays])
        with self._x64_context(specs[: call.slots]):
            return tuple(self._jitted(jit, specs, call, orders)(*arrays))


def _jit_with_our_options(function: FlatFunction) -> FlatFunction:
    """Compile the function with the XLA options that avoid XLA's known bugs.

    If this version of XLA lacks one of the options, the function is rewritten to avoid the bugs.
    """

    def call(*arrays: Array) -> Sequence[Array]:
        return (defensively(function) if is_defensive() else function)(*arrays)

    return exact_jit(call)


@dataclasses.dataclass
class _Node:
    """Stands in our trees for an object that is a tree to JAX, but would be a leaf to us."""

    children: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class _Key:
    """Stands in our trees for a JAX random key, for which we have no dtype.

    A key among the results reaches the user in this form, to be passed to a bridged function.
    """

    data: Any
    impl: Any = dataclasses.field(metadata={"static": True})


def _to_our_tree(tree: Any) -> Any:
    """Return the tree with a `_Node` or a `_Key` for each value that only JAX can take apart."""

    def convert(x: Any) -> Any:
        if not jax.tree_util.all_leaves([x]):
            children, structure = jax.tree.flatten(x)
            return _Node(list(map(convert, children)), structure)
        if isinstance(x, jax.Array) and jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key):
            return _Key(jax.random.key_data(x), jax.random.key_impl(x))
        return x

    return map_leaves(convert, tree)


def _to_jax_tree(tree: Any, kinds: tuple[type, ...]) -> Any:
    """Undo `_to_our_tree` for the stand-ins whose class is among `kinds`."""

    def convert(x: Any) -> Any:
        if type(x) is _Node:
            return x.structure.unflatten(_to_jax_tree(x.children, kinds))
        if type(x) is _Key:
            return jax.random.wrap_key_data(x.data, impl=x.impl)
        return x

    return map_leaves(convert, tree, is_leaf=lambda x: type(x) in kinds)
