"""The engine for JAX functions and models. It is imported only for `engine="jax"`.

Gradients come from `jax.vjp` and `jax.jvp`. Whatever needs to look inside f works on its trace, a
jaxpr, and is in jaxprs.py.

An *engine* is the adapter through which the gradient checker runs and differentiates the user's
function f.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from unified_api.core import trees
from unified_api.gradients.checker.engines import jaxprs
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.checked_call import (
    CheckedCall,
    CustomOpCall,
    CustomOpsUnknown,
)
from unified_api.gradients.checker.engines.interface import (
    Engine,
    FlatFunction,
    FlatTree,
    MissingRule,
    OutputsAndTangents,
    Pullback,
    join_trees,
    split_outputs_and_tangents,
)
from unified_api.gradients.checker.engines.precision import Array, Precision, coarsest

_PYTHON_CONTAINERS = (list, dict, collections.OrderedDict, collections.defaultdict, type(None))
# How JAX's messages begin when f can be differentiated only in the other mode.
_NO_RULE_MESSAGES = (
    "Reverse-mode differentiation does not work",
    "can't apply forward-mode autodiff",
)


@dataclasses.dataclass(frozen=True)
class _StaticFloat:
    """A Python float in an Equinox model. Equinox gives it no gradient, so it is no input."""

    value: float


class JaxEngine(Engine):
    """Runs and differentiates JAX functions. `args` decide the device and the default dtypes."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        leaves = self.leaves(args)
        devices = {device for x in leaves if isinstance(x, jax.Array) for device in x.devices()}
        self._device = devices.pop() if len(devices) == 1 else None
        self._compiled_in_double: dict[Any, Any] = {}
        arrays = [x for x in map(self.to_numpy, leaves) if x is not None]
        is_x64_enabled = jax.dtypes.canonicalize_dtype(float) == np.float64
        self._given_in_x64 = is_x64_enabled or _has_double(arrays)

    def flatten(self, tree: Any, name: str, in_equinox: bool = False) -> FlatTree:
        """Flatten a tree in which our own node types and those registered with JAX may be mixed."""
        structure: Any
        if _is_custom_pytree(tree):
            pairs, structure = jax.tree_util.tree_flatten_with_path(tree, lambda x: x is not tree)
            children = [(child, name + jax.tree_util.keystr(path)) for path, child in pairs]
            in_equinox |= any(cls.__module__.startswith("equinox") for cls in type(tree).__mro__)
        else:
            parts, structure = trees.flatten_above(tree, _is_custom_pytree)
            if structure.is_leaf():
                leaf = _StaticFloat(tree) if in_equinox and type(tree) is float else tree
                return FlatTree([leaf], [name], rebuild=lambda leaves: leaves[0])
            paths = [accessor.codify(name) for accessor in structure.accessors()]
            children = list(zip(parts, paths))
        subtrees = [self.flatten(child, path, in_equinox) for child, path in children]
        return join_trees(subtrees, structure.unflatten)

    def leaves(self, tree: Any) -> list[Any]:
        return [tree] if isinstance(tree, jax.Array) else self.flatten(tree, "").leaves

    def to_numpy(self, leaf: Any) -> Array | None:
        if self.dtype(leaf) is None:  # as for a random key, which cannot be converted
            return None
        return super().to_numpy(leaf)

    def as_constant(self, leaf: Any) -> Any:
        if type(leaf) is _StaticFloat:
            return leaf.value
        if not isinstance(leaf, np.ndarray):
            return leaf
        # A copy, because device_put may share the memory, and f may donate its arguments.
        return jax.device_put(np.array(leaf), self._device)

    def to_device(self, arrays: Sequence[Array]) -> list[Any]:
        """Return copies of the arrays as JAX arrays, on the device of f's arguments."""
        return [self.as_constant(np.asarray(array)) for array in arrays]

    def evaluate(self, function: FlatFunction, arrays: Sequence[Array]) -> list[Array]:
        with _x64_if_needed(arrays):
            outputs = self._run(function, self.to_device(arrays), cache_key=function)
            return [np.asarray(output) for output in outputs]

    def linearize(
        self, function: FlatFunction, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        jax_pullback: FlatFunction
        if self.is_overriding_casts:
            # The backward names narrow dtypes too, so it is traced and widened as a whole.
            outputs = self.evaluate(function, arrays)
            backward = self.backward_function(function, len(arrays), checked)

            def jax_pullback(cotangents: Sequence[Any]) -> list[Any]:
                values = [*self.to_device(arrays), *cotangents]
                return self._run(backward, values, cache_key=(function, *checked))

        else:
            with _x64_if_needed(arrays), _reporting_missing_rules():
                outputs, jax_pullback = _vjp(function, self.to_device(arrays), checked)

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            with _x64_if_needed(arrays), _reporting_missing_rules():
                return [np.asarray(each) for each in jax_pullback(self.to_device(cotangents))]

        return [np.asarray(output) for output in outputs], pullback

    def backward_function(
        self, function: FlatFunction, num_inputs: int, checked: Sequence[int]
    ) -> FlatFunction:
        def gradients(values: Sequence[Any]) -> list[Any]:
            _, pullback = _vjp(function, values[:num_inputs], checked)
            return pullback(values[num_inputs:])

        return gradients

    def push_forward(
        self, function: FlatFunction, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> OutputsAndTangents:
        num_inputs = len(arrays)

        def forward_mode(values: Sequence[Any]) -> list[Any]:
            restricted, primals = _restrict(function, values[:num_inputs], list(tangents))
            outputs, output_tangents = jax.jvp(restricted, primals, values[num_inputs:])
            return [*outputs, *output_tangents]

        with _x64_if_needed(arrays), _reporting_missing_rules():
            values = self.to_device([*arrays, *tangents.values()])
            results = self._run(forward_mode, values, cache_key=(function, "jvp", *tangents))
            return split_outputs_and_tangents([np.asarray(result) for result in results])

    def _run(self, function: FlatFunction, values: Sequence[Any], cache_key: Any) -> list[Any]:
        """Call the function or, to override its casts, a compiled float64 version of its trace."""
        if not self.is_overriding_casts:
            return function(values)
        if cache_key not in self._compiled_in_double:
            # Trace under the user's own x64 setting, so that f draws the same random numbers.
            with jax.enable_x64(self._given_in_x64):
                specs = [
                    jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))
                    for x in values
                ]
                traced = jax.make_jaxpr(lambda *values: function([*values]))(*specs)
            in_double = functools.partial(jaxprs.run_in_double, traced)
            self._compiled_in_double[cache_key] = jax.jit(in_double)
        results: list[Any] = self._compiled_in_double[cache_key](*values)
        return results


class JaxCall(CheckedCall):
    """A call of a JAX function. If f is a model or its method, the model's arrays are inputs."""

    engine: JaxEngine

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None = None,
        outputs: Any = None,
    ) -> None:
        owner = f.__self__ if inspect.ismethod(f) else f
        model = owner if _is_custom_pytree(owner) else None
        super().__init__(JaxEngine((args, model)), f, args, kwargs, outputs)
        self._model = None if model is None else self.engine.flatten(model, "self")
        if self._model is not None:
            for name, leaf in zip(self._model.names, self._model.leaves):
                self.add_leaf(name, leaf)

    def run(self, values: Sequence[Any]) -> Any:
        f: Any = self.f
        if self._model is not None:
            model_leaves = list(self.leaves_for(values))[self.num_argument_leaves :]
            model = self._model.rebuild(model_leaves)
            f = f.__func__.__get__(model) if inspect.ismethod(f) else model
        return f(*self.arguments(values), **self.keywords())

    def constant_floats(self) -> list[tuple[str, Any]]:
        named_leaves = zip(self.names, self.leaves)
        return [(name, leaf.value) for name, leaf in named_leaves if type(leaf) is _StaticFloat]

    def find_inner_precision(self, arrays: Sequence[Array], budget: Budget) -> Precision | None:
        if self.engine.is_overriding_casts:  # then every op runs in float64
            return None
        budget.spend()
        try:
            with _x64_if_needed(arrays):
                traced = self._trace(self.engine.to_device(arrays))
        except Exception:  # f cannot be traced, as when it branches on its inputs
            return None
        return jaxprs.lowest_precision(traced.jaxpr, [coarsest([array]) for array in arrays])

    def custom_op_calls(
        self, arrays: Sequence[Array], checked: Sequence[int]
    ) -> Iterator[CustomOpCall]:
        try:
            with _x64_if_needed(arrays):
                values = self.engine.to_device(arrays)
                with jax.disable_jit():  # which unrolls every scan
                    traced = self._trace(values)
                is_checked = [position in checked for position in range(len(arrays))]
                calls = jaxprs.custom_rule_calls(traced, values, is_checked)
        except Exception as error:
            raise CustomOpsUnknown(f"f cannot be traced ({type(error).__name__})") from error
        for call in calls:
            yield CustomOpCall(
                name=call.name,
                location=call.location,
                make_call=functools.partial(JaxCall, call.function, call.args),
                differentiated_places=call.differentiated_args,
            )

    def _trace(self, values: Sequence[Any]) -> Any:
        # JAX caches traces by function, so each trace gets a new lambda.
        return jax.make_jaxpr(lambda values: self(values))(values)


def _is_custom_pytree(value: Any) -> bool:
    """Return whether JAX can flatten this value, and it is not one of Python's own containers."""
    if type(value) in _PYTHON_CONTAINERS or isinstance(value, tuple):
        return False
    return not jax.tree_util.all_leaves([value])


def _restrict(
    function: FlatFunction, values: Sequence[Any], positions: Sequence[int]
) -> tuple[Callable[..., list[Any]], list[Any]]:
    """Return a function of only the inputs at `positions`, and the values of those inputs."""

    def restricted(*free_values: Any) -> list[Any]:
        free = dict(zip(positions, free_values))
        return function([free.get(position, value) for position, value in enumerate(values)])

    return restricted, [values[position] for position in positions]


def _vjp(
    function: FlatFunction, values: Sequence[Any], checked: Sequence[int]
) -> tuple[list[Any], FlatFunction]:
    """Return the outputs, and the pullback to the checked inputs, both on JAX's arrays."""
    restricted, primals = _restrict(function, values, checked)
    outputs, jax_pullback = jax.vjp(restricted, *primals)

    def pullback(cotangents: Sequence[Any]) -> list[Any]:
        cotangents = [g.astype(output.dtype) for g, output in zip(cotangents, outputs)]
        # JAX's complex cotangents and gradients are the conjugates of ours.
        return _conjugates(jax_pullback(_conjugates(cotangents)))

    return outputs, pullback


def _conjugates(values: Sequence[Any]) -> list[Any]:
    return [value.conj() if value.dtype.kind == "c" else value for value in values]


@contextlib.contextmanager
def _reporting_missing_rules() -> Iterator[None]:
    """Turn the errors by which JAX says that it has no differentiation rule into `MissingRule`."""
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        if isinstance(error, NotImplementedError) or str(error).startswith(_NO_RULE_MESSAGES):
            raise MissingRule(f"{type(error).__name__}: {error}") from error
        raise


def _x64_if_needed(arrays: Sequence[Array]) -> Any:
    """Enable 64 bits, but only for 64-bit inputs, since that also widens f's default dtypes."""
    return jax.enable_x64(True) if _has_double(arrays) else contextlib.nullcontext()


def _has_double(arrays: Sequence[Array]) -> bool:
    return any(array.real.dtype == np.float64 for array in arrays)
