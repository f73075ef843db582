"""Turns a user's f, with its nested arguments and results, into a flat function."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from unified_api.core import trees as structure
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.gradients.checker.budget import Budget
from unified_api.gradients.checker.precision import is_inexact, precision_of, widen
from unified_api.gradients.checker.subject import Array, Engine, Input

CONSTRAINTS = ("positive", "symmetric")
_CAPTURED = -1  # the argnum of an input that is no argument


class Call:
    """`f(*args, **kwargs)` as a function of the inexact arrays among `args`."""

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
        self.leaves, self._structure = structure.flatten(args)
        named = zip(self.argument_names, args)
        self.names = [path for name, tree in named for path in structure.paths(tree, name)]
        self.argnums = [int(path[0]) for path in self._structure.paths()]
        values = [engine.to_numpy(leaf) for leaf in self.leaves]
        self.values = {i: x for i, x in enumerate(values) if x is not None and is_inexact(x.dtype)}
        self._wanted = [outputs] if isinstance(outputs, int | str) else outputs
        # Learned from the first call.
        self.result_structure: structure.Structure | None = None
        self.output_places: list[int] = []
        self.output_names: list[str] = []
        self.notes: list[str] = []

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        return self.select(self.run(values))

    def warm_up(self, budget: Budget) -> None:
        """A chance to learn of further inputs by running f."""

    def run(self, values: Sequence[Any]) -> Any:
        return self.f(*self.arguments(values), **self.keywords())

    def arguments(self, values: Sequence[Any]) -> Any:
        given = dict(zip(self.values, values))
        return self._structure.unflatten(
            given[place] if place in given else self.engine.constant(self.leaves[place])
            for place in range(self._structure.num_leaves)
        )

    def capture(self, name: str, leaf: Any) -> None:
        """Adds an input that is no argument."""
        value = self.engine.to_numpy(leaf)
        assert value is not None
        self.values[len(self.leaves)] = value
        self.leaves.append(leaf)
        self.names.append(name)
        self.argnums.append(_CAPTURED)

    def keywords(self) -> Any:
        return structure.map_leaves(self.engine.constant, self.kwargs) if self.kwargs else {}

    def select(self, result: Any) -> list[Any]:
        """The leaves of a result that are checked."""
        leaves, found = structure.flatten(result)
        if self.result_structure is None:
            self._choose_outputs(result, leaves, found)
        return [leaves[place] for place in self.output_places]

    def leave_out(self, output: int, reason: str) -> None:
        self.notes.append(f"{self.output_names.pop(output)} is left out: {reason}")
        del self.output_places[output]

    def inputs(self, argnums: Any, constraints: Any) -> list[Input]:
        """The inexact arrays, of which those within `argnums` are to be checked."""
        chosen = self._chosen(argnums)
        kinds = self._constraints(constraints)
        inputs = []
        for place, value in list(self.values.items()):
            checked = self.argnums[place] in chosen
            if not checked and type(self.leaves[place]) in (float, complex):
                del self.values[place]  # f may need it as a plain number
                continue
            if argnums is None and not self.engine.is_wanted(self.leaves[place]):
                self.notes.append(f"{self.names[place]} is left out: it does not require grad")
                checked = False
            inputs.append(_constrained(Input(self.names[place], value, checked), kinds[place]))
        if not any(source.checked for source in inputs):
            kinds = [str(self.engine.dtype(leaf) or type(leaf).__name__) for leaf in self.leaves]
            raise ArgumentError(
                "nothing is differentiable among the arguments, which hold "
                f"{', '.join(dict.fromkeys(map(str, kinds))) or 'nothing'}. Pass at least one "
                "floating-point or complex array: np.array([1.0, 2.0]), not np.array([1, 2])."
            )
        return inputs

    def _chosen(self, argnums: Any) -> set[int]:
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

    def _choose_outputs(self, result: Any, leaves: list[Any], found: structure.Structure) -> None:
        keys = [path[0] if path else 0 for path in found.paths()]
        wanted = keys if self._wanted is None else list(self._wanted)
        if isinstance(result, Sequence):
            wanted = [k + len(result) if isinstance(k, int) and k < 0 else k for k in wanted]
        for key in set(wanted) - set(keys):
            raise ArgumentError(
                f"outputs has {key!r}, but f returns {structure.describe(found)}; "
                "give positions or keys in that result"
            )
        for place, name in enumerate(structure.paths(result, "output")):
            dtype = self.engine.dtype(leaves[place])
            if keys[place] not in wanted:
                self.notes.append(f"{name} is left out: it is not among `outputs`")
            elif dtype is None or not is_inexact(dtype):
                kind = type(leaves[place]).__name__ if dtype is None else dtype
                self.notes.append(f"{name} is left out: {kind} is not differentiable")
            else:
                self.output_places.append(place)
                self.output_names.append(name)
        if not self.output_places:
            raise ArgumentError(
                "f returns nothing differentiable: " + ("; ".join(self.notes) or "it returns None")
            )
        self.result_structure = found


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


def _constrained(source: Input, kind: str | None) -> Input:
    value: Array = source.value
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
    return Input(source.name, value, True, kind)
