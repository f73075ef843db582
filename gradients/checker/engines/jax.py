"""JAX functions and models. Imported only for `engine="jax"`."""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from unified_api.core import trees as structure
from unified_api.gradients.checker.engines import jaxprs
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.checked_call import Call, OpsUnknown, Use
from unified_api.gradients.checker.engines.precision import Array, Precision, coarsest
from unified_api.gradients.checker.engines.subject_under_test import (
    Engine,
    Flat,
    MissingRule,
    Opened,
    Pullback,
    Pushed,
    joined,
)

_CONTAINERS = (list, dict, collections.OrderedDict, collections.defaultdict, type(None))
_NO_RULE = ("Reverse-mode differentiation does not work", "can't apply forward-mode autodiff")


@dataclasses.dataclass(frozen=True)
class _Setting:
    """A Python float in an Equinox model, which differentiates only its arrays."""

    value: float


class JaxEngine(Engine):
    def __init__(self, args: tuple[Any, ...]) -> None:
        leaves = self.leaves(args)
        devices = {device for x in leaves if isinstance(x, jax.Array) for device in x.devices()}
        self._device = devices.pop() if len(devices) == 1 else None
        self._in_double: dict[Any, Any] = {}
        given = [x for x in map(self.to_numpy, leaves) if x is not None]
        self._x64 = jax.dtypes.canonicalize_dtype(float) == np.float64 or _has_double(given)

    def open(self, tree: Any, name: str, in_equinox: bool = False) -> Opened:
        """Our own trees, and all that are registered with JAX."""
        node: Any
        if is_registered(tree):
            pairs, node = jax.tree_util.tree_flatten_with_path(tree, lambda x: x is not tree)
            children = [(child, name + jax.tree_util.keystr(path)) for path, child in pairs]
            in_equinox |= any(cls.__module__.startswith("equinox") for cls in type(tree).__mro__)
        else:
            parts, node = structure.flatten_above(tree, is_registered)
            if node.is_leaf():
                leaf = _Setting(tree) if in_equinox and type(tree) is float else tree
                return Opened([leaf], [name], lambda leaves: leaves[0])
            children = [(part, at.codify(name)) for part, at in zip(parts, node.accessors())]
        trees = [self.open(child, path, in_equinox) for child, path in children]
        return joined(trees, node.unflatten)

    def leaves(self, tree: Any) -> list[Any]:
        return [tree] if isinstance(tree, jax.Array) else self.open(tree, "").leaves

    def to_numpy(self, leaf: Any) -> Array | None:
        return None if self.dtype(leaf) is None else super().to_numpy(leaf)  # a key has none

    def constant(self, leaf: Any) -> Any:
        if type(leaf) is _Setting:
            return leaf.value
        if not isinstance(leaf, np.ndarray):
            return leaf
        # A copy, because device_put may share the memory, and f may donate its arguments.
        return jax.device_put(np.array(leaf), self._device)

    def placed(self, arrays: Sequence[Array]) -> list[Any]:
        return [self.constant(np.asarray(array)) for array in arrays]

    def evaluate(self, function: Flat, arrays: Sequence[Array]) -> list[Array]:
        with _precision_for(arrays):
            return [np.asarray(y) for y in self._run(function, function, self.placed(arrays))]

    def linearize(
        self, function: Flat, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        if self.overrides:
            outputs = self.evaluate(function, arrays)
            backward = self.backward(function, len(arrays), checked)
            key = (function, *checked)
            transpose: Flat = lambda seeds: self._run(key, backward, [*self.placed(arrays), *seeds])
        else:
            with _precision_for(arrays), _needing_rules():
                outputs, transpose = _vjp(function, self.placed(arrays), checked)

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            with _precision_for(arrays), _needing_rules():
                return [np.asarray(each) for each in transpose(self.placed(cotangents))]

        return [np.asarray(output) for output in outputs], pullback

    def backward(self, function: Flat, count: int, checked: Sequence[int]) -> Flat:
        return lambda values: _vjp(function, values[:count], checked)[1](values[count:])

    def push_forward(
        self, function: Flat, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> Pushed:
        def pushed(values: Sequence[Any]) -> Any:
            of_moved, moved = _in(function, values[: len(arrays)], list(tangents))
            outputs, found = jax.jvp(of_moved, moved, values[len(arrays) :])
            return [*outputs, *found]

        with _precision_for(arrays), _needing_rules():
            values = self.placed([*arrays, *tangents.values()])
            found = list(map(np.asarray, self._run((function, "jvp", *tangents), pushed, values)))
        return found[: len(found) // 2], found[len(found) // 2 :]

    def _run(self, key: Any, function: Flat, values: Sequence[Any]) -> Any:
        if not self.overrides:
            return function(values)
        if key not in self._in_double:
            with jax.enable_x64(self._x64):  # as it was given, so that it draws the same numbers
                dtypes = (jax.dtypes.canonicalize_dtype(x.dtype) for x in values)
                specs = map(jax.ShapeDtypeStruct, (x.shape for x in values), dtypes)
                traced = jax.make_jaxpr(lambda *values: function([*values]))(*specs)
            self._in_double[key] = jax.jit(functools.partial(jaxprs.in_double, traced))
        return self._in_double[key](*values)


class JaxCall(Call):
    """A call whose inputs also include the arrays of f, if f is a model or a method of one."""

    engine: JaxEngine

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None = None,
        outputs: Any = None,
    ) -> None:
        owner = f.__self__ if inspect.ismethod(f) else f
        owner = owner if is_registered(owner) else None
        super().__init__(JaxEngine((args, owner)), f, args, kwargs, outputs)
        self._owner = None if owner is None else self.engine.open(owner, "self")
        if self._owner:
            for name, leaf in zip(self._owner.names, self._owner.leaves):
                self.add(name, leaf)

    def run(self, values: Sequence[Any]) -> Any:
        f: Any = self.f
        if self._owner:
            owner = self._owner.rebuild(list(self.filled(values))[self.given :])
            f = f.__func__.__get__(owner) if inspect.ismethod(f) else owner
        return f(*self.arguments(values), **self.keywords())

    def constants(self) -> list[tuple[str, Any]]:
        return [(name, x.value) for name, x in zip(self.names, self.leaves) if type(x) is _Setting]

    def look_inside(self, arrays: Sequence[Array], budget: Budget) -> Precision | None:
        if self.engine.overrides:
            return None
        budget.spend()
        try:
            with _precision_for(arrays):
                traced = jax.make_jaxpr(lambda values: self(values))(self.engine.placed(arrays))
        except Exception:  # f needs the values of its inputs
            return None
        return jaxprs.precision(traced.jaxpr, [coarsest([array]) for array in arrays])

    def uses(self, arrays: Sequence[Array], checked: Sequence[int]) -> Iterator[Use]:
        try:
            with _precision_for(arrays):
                values = self.engine.placed(arrays)
                with jax.disable_jit():  # which unrolls every scan
                    traced = jax.make_jaxpr(lambda values: self(values))(values)
                wanted = [position in checked for position in range(len(arrays))]
                calls = jaxprs.custom_calls(traced, values, wanted)
        except Exception as error:
            raise OpsUnknown(f"f cannot be traced ({type(error).__name__})") from error
        for name, location, op, args, places in calls:
            yield Use(name, location, functools.partial(JaxCall, op, args), places)


def is_registered(x: Any) -> bool:
    """Whether it is a pytree to JAX, other than one of Python's containers."""
    is_container = type(x) in _CONTAINERS or isinstance(x, tuple)
    return not is_container and not jax.tree_util.all_leaves([x])


def _in(function: Flat, values: Sequence[Any], positions: Sequence[int]) -> tuple[Any, list[Any]]:
    """The function of just the values at these positions, and those values."""

    def of_chosen(*chosen: Any) -> list[Any]:
        given = dict(zip(positions, chosen))
        return function([given.get(position, value) for position, value in enumerate(values)])

    return of_chosen, [values[position] for position in positions]


def _vjp(function: Flat, values: Sequence[Any], checked: Sequence[int]) -> tuple[list[Any], Flat]:
    of_checked, sources = _in(function, values, checked)
    outputs, transpose = jax.vjp(of_checked, *sources)

    def pullback(seeds: Sequence[Any]) -> list[Any]:
        # JAX's complex cotangents and gradients are the conjugates of ours.
        cotangents = _conjugates([g.astype(y.dtype) for g, y in zip(seeds, outputs)])
        return _conjugates(transpose(cotangents))

    return outputs, pullback


def _conjugates(values: Sequence[Any]) -> list[Any]:
    return [value.conj() if value.dtype.kind == "c" else value for value in values]


@contextlib.contextmanager
def _needing_rules() -> Iterator[None]:
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        if isinstance(error, NotImplementedError) or str(error).startswith(_NO_RULE):
            raise MissingRule(f"{type(error).__name__}: {error}") from error
        raise


def _precision_for(arrays: Sequence[Array]) -> Any:
    """Enables 64 bits only for 64-bit inputs, since that also widens the defaults within f."""
    return jax.enable_x64(True) if _has_double(arrays) else contextlib.nullcontext()


def _has_double(arrays: Sequence[Array]) -> bool:
    return any(array.real.dtype == np.float64 for array in arrays)
