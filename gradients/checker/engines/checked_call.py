"""Turns a user's f, with its nested arguments and results, into a flat function."""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unified_api.core import trees as structure
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.precision import (
    DOUBLE,
    Array,
    Precision,
    is_inexact,
    precision_of,
    widen,
)
from unified_api.gradients.checker.engines.subject_under_test import Engine, Input, Subject, joined
from unified_api.tracing.guards.monitor import TraceMonitor

CONSTRAINTS = ("positive", "symmetric")
CAPTURED = -1  # the argnum of an input that is in no argument
_MODULE_TABLE = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")  # of a torch.nn.Module


class Use(NamedTuple):
    """One call of a custom op within f. `wanted` has the arguments that need a gradient."""

    name: str
    location: str | None
    call: Callable[[], "Call"]
    wanted: list[int]  # as places among the leaves
    module: str | None = None


class OpsUnknown(Exception):
    """The engine cannot list the custom ops of this f."""


class Call:
    """`f(*args, **kwargs)` as a function of the inexact arrays among `args`, and what it captures.

    A *place* is a number among `leaves`. A *position* is one among `values`, the inexact leaves.
    """

    def __init__(
        self,
        engine: Engine,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None = None,
        outputs: Any = None,
    ) -> None:
        self.engine, self.f, self.args, self.kwargs = engine, f, args, dict(kwargs or {})
        self.argument_names = _argument_names(f, len(args))
        trees = list(map(engine.open, args, self.argument_names))
        self._rebuild: Callable[[Any], list[Any]] = joined(trees, list).rebuild
        self.leaves: list[Any] = []
        self.names: list[str] = []
        self.argnums: list[int] = []
        self.values: dict[int, Array] = {}
        for argnum, tree in enumerate(trees):
            for name, leaf in zip(tree.names, tree.leaves):
                self.add(name, leaf, argnum)
        self.given = len(self.leaves)  # the rest are captured
        self._wanted = [outputs] if isinstance(outputs, int | str) else outputs
        self._inner: dict[Any, Precision] = {}
        # Learned from the first call.
        self.output_places: list[int] = []
        self.output_names: list[str] = []
        self.notes: list[str] = []
        self.fixed_rows: dict[int, set[int]] = {}  # by place

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        return self.select(self.run(values))

    def session(self, budget: Budget) -> contextlib.AbstractContextManager[Any]:
        """Learns what else f uses, by running it. Leaving the block puts all state back."""
        return contextlib.nullcontext()

    def uses(self, arrays: Sequence[Array], checked: Sequence[int]) -> Iterator[Use]:
        """The calls of custom ops whose rules take part in the gradient."""
        return iter(())

    def has_unchecked_ops(self, argnums: Any) -> bool:
        """Whether a backward may run on a path that no moved input follows."""
        return False

    def look_inside(self, arrays: Sequence[Array], budget: Budget) -> Precision | None:
        """The coarsest precision on the way from the inputs to the outputs, if it can be seen."""
        return None

    def is_wanted(self, place: int) -> bool:
        """Whether an inexact leaf is checked when the caller does not say which are."""
        return True

    def obstacle(self, leaf: Any) -> str:
        """Why a leaf of floats cannot be moved, and what to do."""
        dtype = str(leaf.dtype).rpartition(".")[2]
        return f"is {dtype}, which has too few digits for a slope. Check f in a wider dtype"

    def constants(self) -> list[tuple[str, Any]]:
        """The floats outside its arguments that f is known to use, and that are no inputs."""
        return []

    @functools.cached_property
    def reachable(self) -> list[tuple[str, Any]]:
        """What f may read besides the leaves of its arguments, by the names that its code has."""
        leaves = structure.leaves((self.args, self.kwargs))
        values = TraceMonitor(self.f, self.args, self.kwargs, leaves).reachable_values()
        return [(_MODULE_TABLE.sub(r".\1", name), value) for name, value in values if name]

    def run(self, values: Sequence[Any]) -> Any:
        return self.f(*self.arguments(values), **self.keywords())

    def filled(self, values: Sequence[Any]) -> Iterator[Any]:
        """What f gets for each leaf."""
        given = dict(zip(self.values, values))
        for place, leaf in enumerate(self.leaves):
            yield given[place] if place in given else self.engine.constant(leaf)

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        return self._rebuild(self.filled(values))

    def keywords(self) -> dict[str, Any]:
        trees = {name: self.engine.open(tree, name) for name, tree in self.kwargs.items()}
        return {n: x.rebuild(list(map(self.engine.constant, x.leaves))) for n, x in trees.items()}

    def add(self, name: str, leaf: Any, argnum: int = CAPTURED) -> None:
        value = self.engine.to_numpy(leaf)
        if value is not None and is_inexact(value.dtype):
            self.values[len(self.leaves)] = value
        self.leaves.append(leaf)
        self.names.append(name)
        self.argnums.append(argnum)

    def select(self, result: Any) -> list[Any]:
        """The leaves of a result that are checked."""
        if not self.output_places:
            self.choose_outputs(result)
        leaves = self.engine.leaves(result)
        return [leaves[place] for place in self.output_places]

    def subject(self, inputs: Sequence[Input], budget: Budget) -> Subject:
        def inner(arrays: Sequence[Array]) -> Precision:
            key = (self.engine.overrides, *[x.dtype for x in arrays])
            if key not in self._inner:
                self._inner[key] = self.look_inside(arrays, budget) or DOUBLE
            return self._inner[key]

        return Subject(self.engine, self, inputs, self.output_names, budget, inner)

    def inputs(self, argnums: Any, constraints: Any) -> list[Input]:
        """The inexact arrays, of which those within `argnums` are to be checked."""
        chosen = self.chosen(argnums)
        kinds = self._constraints(constraints)
        inputs = []
        for place, value in list(self.values.items()):
            checked = self.argnums[place] in chosen
            if not checked and type(self.leaves[place]) in (float, complex):
                del self.values[place]  # f may need it as a plain number
                continue
            if argnums is None and not self.is_wanted(place):
                self.notes.append(f"{self.names[place]} is left out: it does not require grad")
                checked = False
            rows = tuple(sorted(self.fixed_rows.get(place, ())))
            source = Input(self.names[place], value, checked, fixed_rows=rows)
            inputs.append(constrained(source, kinds[place]))
        return inputs

    def nothing_to_check(self) -> ArgumentError:
        kinds = [str(self.engine.dtype(leaf) or type(leaf).__name__) for leaf in self.leaves]
        return ArgumentError(
            "nothing is differentiable among the arguments, which hold "
            f"{', '.join(dict.fromkeys(kinds)) or 'nothing'}. Pass at least one "
            "floating-point or complex array: np.array([1.0, 2.0]), not np.array([1, 2])."
        )

    def chosen(self, argnums: Any) -> set[int]:
        if argnums is None:
            return set(self.argnums)
        numbers = argnums if isinstance(argnums, Sequence) else [argnums]
        chosen = {self._argnum(number, "argnums") for number in numbers}
        for number in chosen - {self.argnums[place] for place in self.values}:
            raise ArgumentError(
                f"argnums names argument {number} ({self.argument_names[number]}), which holds "
                "nothing differentiable: no floating-point or complex array"
            )
        return chosen

    def _argnum(self, number: Any, option: str) -> int:
        count = len(self.args)
        if not isinstance(number, int | np.integer) or not -count <= number < count:
            raise ArgumentError(
                f"{option} has {number!r}, but f is given {count} positional argument(s)"
            )
        return int(number) % count

    def _constraints(self, constraints: Any) -> list[str | None]:
        if constraints is None or isinstance(constraints, str):
            constraints = [constraints] * len(self.args)
        if not isinstance(constraints, Mapping | Sequence):
            raise ArgumentTypeError(
                "constraints must be a name such as 'symmetric', one name or None per argument, "
                f"or a dict from arguments to names, but is {constraints!r}"
            )
        kinds: list[str | None] = [None] * len(self.leaves)
        pairs = constraints.items() if isinstance(constraints, Mapping) else enumerate(constraints)
        for key, kind in pairs:
            if kind is not None and kind not in CONSTRAINTS:
                raise ArgumentError(f"unknown constraint {kind!r}; there are {CONSTRAINTS}")
            for place in self._places(key):
                kinds[place] = kind
        return kinds

    def _places(self, key: Any) -> list[int]:
        if key in self.names:
            return [self.names.index(key)]
        if isinstance(key, str):
            if key not in self.argument_names:
                raise ArgumentError(f"constraints has {key!r}, but the arguments are {self.names}")
            key = self.argument_names.index(key)
        number = self._argnum(key, "constraints")
        return [place for place, argnum in enumerate(self.argnums) if argnum == number]

    def choose_outputs(self, result: Any, marked: Callable[[Any], bool] = lambda y: False) -> None:
        """`marked` picks the results that the library declares to have no gradient."""
        parts, found = structure.flatten_above(result, lambda part: part is not result)
        paths = [at.codify("output") for at in found.accessors()]
        trees = list(map(self.engine.open, parts, paths))
        keys = [at[0] if at else 0 for at, tree in zip(found.paths(), trees) for _ in tree.leaves]
        wanted = keys if self._wanted is None else list(self._wanted)
        if isinstance(result, Sequence):
            wanted = [k + len(result) if isinstance(k, int) and k < 0 else k for k in wanted]
        for key in set(wanted) - set(keys):
            raise ArgumentError(
                f"outputs has {key!r}, but f returns {structure.describe(found)}; "
                "give positions or keys in that result"
            )
        leaves = self.engine.leaves(result)
        for place, name in enumerate(name for tree in trees for name in tree.names):
            dtype = self.engine.dtype(leaves[place])
            if keys[place] not in wanted:
                self.notes.append(f"{name} is left out: it is not among `outputs`")
            elif dtype is None or not is_inexact(dtype):
                kind = type(leaves[place]).__name__ if dtype is None else dtype
                self.notes.append(f"{name} is left out: {kind} is not differentiable")
            elif marked(leaves[place]):
                self.notes.append(f"{name} is left out: it is marked non-differentiable")
            else:
                self.output_places.append(place)
                self.output_names.append(name)
        if not self.output_places:
            raise ArgumentError(
                "f returns nothing differentiable: " + ("; ".join(self.notes) or "it returns None")
            )


def function_name(f: Any) -> str:
    while isinstance(f, functools.partial):
        f = f.func
    name = getattr(f, "__name__", None) or getattr(f, "name", type(f).__name__)
    owner = getattr(f, "__self__", None)
    return owner.__name__ if isinstance(owner, type) and name == "apply" else str(name)


def _argument_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind < inspect.Parameter.VAR_POSITIONAL]
    return [*names, *(f"args[{number}]" for number in range(len(names), count))][:count]


def constrained(source: Input, kind: str | None) -> Input:
    value = source.value
    if kind is None or not source.checked:
        return source
    if kind == "positive" and (value.dtype.kind == "c" or not (value > 0).all()):
        raise ArgumentError(f"{source.name} is constrained to be positive, but is not")
    if kind == "symmetric":
        if value.ndim < 2 or value.shape[-1] != value.shape[-2]:
            raise ArgumentError(
                f"{source.name} is constrained to be symmetric, but has shape {value.shape}"
            )
        mirrored = np.swapaxes(widen(value), -1, -2).conj()
        allowed = precision_of(value.dtype).rounding * np.abs(mirrored).max(initial=0)
        if (np.abs(widen(value) - mirrored) > allowed).any():
            raise ArgumentError(f"{source.name} is constrained to be symmetric, but is not")
        value = ((widen(value) + mirrored) / 2).astype(value.dtype)
    return dataclasses.replace(source, value=value, constraint=kind)
