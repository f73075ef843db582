"""Turns the user's call `f(*args, **kwargs)` into a function that takes and returns flat lists.

The arguments are flattened into *leaves*, which are followed by any *captured* leaves: parameters
that f uses without receiving them. The floating-point and complex leaves are the *inputs* of the
flat function, and all other leaves reach f as constants. So there are two numberings. A *place* is
an index among all the leaves, and a *position* is an index among the inputs alone.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unified_api.core import trees
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.constraints import CONSTRAINTS, with_constraint
from unified_api.gradients.checker.engines.interface import Engine, join_trees
from unified_api.gradients.checker.engines.precision import (
    DOUBLE,
    Array,
    Precision,
    is_checkable_dtype,
)
from unified_api.gradients.checker.engines.subject_under_test import Input, Subject
from unified_api.tracing.guards.monitor import TraceMonitor

CAPTURED = -1  # stands for the argument number of a leaf that is in no argument

# Matches `._parameters['w']` and the like in a path into a torch.nn.Module, which users write `.w`.
_TORCH_MODULE_ENTRY = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")


class CustomOpCall(NamedTuple):
    """One call of a custom op within f, recorded so that the op can be checked alone.

    Attributes:
        name: The name of the op.
        location: The file and line of its definition, if they are known.
        make_call: Returns a call of the op alone, at the arguments that it had within f.
        differentiated_places: The indices, among the leaves of those arguments, of the leaves that
            need a gradient.
        module: The name of the PyTorch module that called the op, if any.
    """

    name: str
    location: str | None
    make_call: Callable[[], "CheckedCall"]
    differentiated_places: list[int]
    module: str | None = None


class CustomOpsUnknown(Exception):
    """The engine cannot list the custom ops that f calls."""


class CheckedCall:
    """`f(*args, **kwargs)` as a flat function, from its inputs to the outputs that are checked.

    This class suffices for an f that depends only on its arguments. An engine that can look inside
    f has a subclass.

    Args:
        engine: The engine for the library in which f is written.
        f: The user's function.
        args: Its positional arguments.
        kwargs: Its keyword arguments, which are never differentiated.
        outputs: The user's `outputs` option: the indices or keys of the results to check.

    Attributes:
        argument_names: The name of each positional argument.
        leaves: The leaves of `args`, and then the captured leaves.
        names: The path of each leaf.
        argnums: For each leaf, the number of the argument that holds it, or `CAPTURED`.
        num_argument_leaves: How many of the leaves come from `args`.
        input_values: The value of each input, by its place. Its order gives the positions.
        fixed_rows: The rows of an input that f declares to be constants, by the input's place.
        output_places: The indices of the checked outputs among the leaves of f's result. This and
            `output_names` are filled in when f first runs.
        output_names: The path of each checked output.
        notes: Remarks for the report.
    """

    def __init__(
        self,
        engine: Engine,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None = None,
        outputs: Any = None,
    ) -> None:
        self.engine = engine
        self.f = f
        self.args = args
        self.kwargs = dict(kwargs or {})
        self.argument_names = _argument_names(f, len(args))
        self.leaves: list[Any] = []
        self.names: list[str] = []
        self.argnums: list[int] = []
        self.input_values: dict[int, Array] = {}
        self.fixed_rows: dict[int, set[int]] = {}
        self.output_places: list[int] = []
        self.output_names: list[str] = []
        self.notes: list[str] = []
        self._requested_outputs = [outputs] if isinstance(outputs, int | str) else outputs
        self._inner_precisions: dict[Any, Precision] = {}

        flat_args = list(map(engine.flatten, args, self.argument_names))
        self._rebuild_args: Callable[[Any], list[Any]] = join_trees(flat_args, list).rebuild
        for argnum, argument in enumerate(flat_args):
            for name, leaf in zip(argument.names, argument.leaves):
                self.add_leaf(name, leaf, argnum)
        self.num_argument_leaves = len(self.leaves)

    def add_leaf(self, name: str, leaf: Any, argnum: int = CAPTURED) -> None:
        """Append a leaf, and make it an input if it is floating-point or complex."""
        value = self.engine.to_numpy(leaf)
        if value is not None and is_checkable_dtype(value.dtype):
            self.input_values[len(self.leaves)] = value
        self.leaves.append(leaf)
        self.names.append(name)
        self.argnums.append(argnum)

    # Running f. Here `values` has one of the engine's own arrays for each input.

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        return self.checked_outputs(self.run(values))

    def run(self, values: Sequence[Any]) -> Any:
        """Return the whole result of f at these inputs."""
        return self.f(*self.arguments(values), **self.keywords())

    def leaves_for(self, values: Sequence[Any]) -> Iterator[Any]:
        """Yield what f receives for each leaf: one of `values` for an input, or else a constant."""
        by_place = dict(zip(self.input_values, values))
        for place, leaf in enumerate(self.leaves):
            yield by_place[place] if place in by_place else self.engine.as_constant(leaf)

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        """Return the positional arguments of f, with these inputs in them."""
        return self._rebuild_args(self.leaves_for(values))

    def keywords(self) -> dict[str, Any]:
        """Return the keyword arguments of f, in which every leaf is a constant."""
        keywords = {}
        for name, tree in self.kwargs.items():
            flat = self.engine.flatten(tree, name)
            keywords[name] = flat.rebuild([self.engine.as_constant(leaf) for leaf in flat.leaves])
        return keywords

    def checked_outputs(self, result: Any) -> list[Any]:
        """Return the leaves of f's result that are checked."""
        if not self.output_places:
            self.choose_outputs(result)
        leaves = self.engine.leaves(result)
        return [leaves[place] for place in self.output_places]

    # What an engine's subclass may know about f.

    def session(self, budget: Budget) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which the check runs.

        Entering it may run f to find the captured leaves. Leaving it restores the caller's state.
        """
        return contextlib.nullcontext()

    def custom_op_calls(
        self, arrays: Sequence[Array], checked: Sequence[int]
    ) -> Iterator[CustomOpCall]:
        """Yield the calls of custom ops between the inputs at `checked` and the outputs."""
        return iter(())

    def has_unchecked_ops(self, argnums: Any) -> bool:
        """Return whether f may use a custom backward that perturbing the inputs cannot test."""
        return False

    def find_inner_precision(self, arrays: Sequence[Array], budget: Budget) -> Precision | None:
        """Return the lowest precision between the inputs and the outputs, or None if unknown."""
        return None

    def is_checked_by_default(self, place: int) -> bool:
        """Return whether this input is checked when the user gives no `argnums`."""
        return True

    def why_not_perturbable(self, leaf: Any) -> str:
        """Return the words that follow a float leaf's name, to say why it cannot be perturbed."""
        dtype = str(leaf.dtype).rpartition(".")[2]
        return (
            f"is {dtype}, which has too few digits for finite differences. Check f in a wider dtype"
        )

    def constant_floats(self) -> list[tuple[str, Any]]:
        """Return `(name, value)` for other floats that f is known to use and that are no inputs."""
        return []

    @functools.cached_property
    def reachable_values(self) -> list[tuple[str, Any]]:
        """`(name, value)` for whatever f's code may read, apart from its arguments' leaves."""
        leaves = trees.leaves((self.args, self.kwargs))
        found = TraceMonitor(self.f, self.args, self.kwargs, leaves).reachable_values()
        return [(_TORCH_MODULE_ENTRY.sub(r".\1", name), value) for name, value in found if name]

    # Applying the user's options.

    def subject(self, inputs: Sequence[Input], budget: Budget) -> Subject:
        """Return this call as the subject of a check."""

        def cached_precision(arrays: Sequence[Array]) -> Precision:
            key = (self.engine.is_overriding_casts, *[x.dtype for x in arrays])
            if key not in self._inner_precisions:
                self._inner_precisions[key] = self.find_inner_precision(arrays, budget) or DOUBLE
            return self._inner_precisions[key]

        return Subject(
            engine=self.engine,
            function=self,
            inputs=inputs,
            output_names=self.output_names,
            budget=budget,
            find_inner_precision=cached_precision,
        )

    def inputs(self, argnums: Any, constraints: Any) -> list[Input]:
        """Return the inputs, marked according to the user's `argnums` and `constraints`.

        A Python number that is not checked stops being an input, since f may need a plain number.
        """
        checked_argnums = self.checked_argnums(argnums)
        leaf_constraints = self._constraint_of_each_leaf(constraints)
        inputs = []
        for place, value in list(self.input_values.items()):
            name = self.names[place]
            checked = self.argnums[place] in checked_argnums
            if not checked and type(self.leaves[place]) in (float, complex):
                del self.input_values[place]
                continue
            if argnums is None and not self.is_checked_by_default(place):
                self.notes.append(f"{name} is left out: it does not require grad")
                checked = False
            fixed_rows = tuple(sorted(self.fixed_rows.get(place, ())))
            source = Input(name, value, checked=checked, fixed_rows=fixed_rows)
            inputs.append(with_constraint(source, leaf_constraints[place]))
        return inputs

    def nothing_to_check_error(self) -> ArgumentError:
        """Return the error for a call that has no input to check."""
        kinds = [str(self.engine.dtype(leaf) or type(leaf).__name__) for leaf in self.leaves]
        return ArgumentError(
            "nothing is differentiable among the arguments, which hold "
            f"{', '.join(dict.fromkeys(kinds)) or 'nothing'}. Pass at least one "
            "floating-point or complex array: np.array([1.0, 2.0]), not np.array([1, 2])."
        )

    def checked_argnums(self, argnums: Any) -> set[int]:
        """Return the argument numbers that `argnums` selects. None also selects `CAPTURED`."""
        if argnums is None:
            return set(self.argnums)
        numbers = argnums if isinstance(argnums, Sequence) else [argnums]
        selected = {self._normalized_argnum(number, "argnums") for number in numbers}
        without_inputs = selected - {self.argnums[place] for place in self.input_values}
        if without_inputs:
            number = min(without_inputs)
            raise ArgumentError(
                f"argnums names argument {number} ({self.argument_names[number]}), which holds "
                "nothing differentiable: no floating-point or complex array"
            )
        return selected

    def _normalized_argnum(self, number: Any, option: str) -> int:
        """Validate an argument number from the option named, and count it from the start."""
        count = len(self.args)
        if not isinstance(number, int | np.integer) or not -count <= number < count:
            raise ArgumentError(
                f"{option} has {number!r}, but f is given {count} positional argument(s)"
            )
        return int(number) % count

    def _constraint_of_each_leaf(self, constraints: Any) -> list[str | None]:
        """Expand the `constraints` option, in any of its forms, to one name or None per leaf."""
        if constraints is None or isinstance(constraints, str):
            constraints = [constraints] * len(self.args)
        if not isinstance(constraints, Mapping | Sequence):
            raise ArgumentTypeError(
                "constraints must be a name such as 'symmetric', one name or None per argument, "
                f"or a dict from arguments to names, but is {constraints!r}"
            )
        by_place: list[str | None] = [None] * len(self.leaves)
        pairs = constraints.items() if isinstance(constraints, Mapping) else enumerate(constraints)
        for key, constraint in pairs:
            if constraint is not None and constraint not in CONSTRAINTS:
                raise ArgumentError(f"unknown constraint {constraint!r}; there are {CONSTRAINTS}")
            for place in self._places_named_by(key):
                by_place[place] = constraint
        return by_place

    def _places_named_by(self, key: Any) -> list[int]:
        """Return the places for a key of `constraints`: a path, an argument's name or number."""
        if key in self.names:
            return [self.names.index(key)]
        if isinstance(key, str):
            if key not in self.argument_names:
                raise ArgumentError(f"constraints has {key!r}, but the arguments are {self.names}")
            key = self.argument_names.index(key)
        number = self._normalized_argnum(key, "constraints")
        return [place for place, argnum in enumerate(self.argnums) if argnum == number]

    def choose_outputs(
        self, result: Any, is_non_differentiable: Callable[[Any], bool] = lambda output: False
    ) -> None:
        """Decide which leaves of f's result are checked, and note why any other is left out.

        `is_non_differentiable` tells whether the library declares an output to have no gradient.
        """
        names, keys, requested_keys = self._output_names_and_keys(result)
        leaves = self.engine.leaves(result)
        for place, name in enumerate(names):
            leaf = leaves[place]
            dtype = self.engine.dtype(leaf)
            if keys[place] not in requested_keys:
                self.notes.append(f"{name} is left out: it is not among `outputs`")
            elif dtype is None or not is_checkable_dtype(dtype):
                kind = type(leaf).__name__ if dtype is None else dtype
                self.notes.append(f"{name} is left out: {kind} is not differentiable")
            elif is_non_differentiable(leaf):
                self.notes.append(f"{name} is left out: it is marked non-differentiable")
            else:
                self.output_places.append(place)
                self.output_names.append(name)
        if not self.output_places:
            reasons = "; ".join(self.notes) or "it returns None"
            raise ArgumentError(f"f returns nothing differentiable: {reasons}")

    def _output_names_and_keys(self, result: Any) -> tuple[list[str], list[Any], list[Any]]:
        """Return the path of each leaf of a result, its key, and the keys that are to be checked.

        A leaf's key is the index or dict key of the top-level item that holds it.
        """
        items, structure = trees.flatten_above(result, lambda item: item is not result)
        names: list[str] = []
        keys: list[Any] = []
        for item, accessor, path in zip(items, structure.accessors(), structure.paths()):
            item_names = self.engine.flatten(item, accessor.codify("output")).names
            key = path[0] if path else 0  # a bare array counts as item 0
            names += item_names
            keys += [key] * len(item_names)

        requested = keys if self._requested_outputs is None else list(self._requested_outputs)
        if isinstance(result, Sequence):
            requested = [k + len(result) if isinstance(k, int) and k < 0 else k for k in requested]
        unknown = set(requested) - set(keys)
        if unknown:
            raise ArgumentError(
                f"outputs has {unknown.pop()!r}, but f returns {trees.describe(structure)}; "
                "give positions or keys in that result"
            )
        return names, keys, requested


def function_name(f: Any) -> str:
    """Return the name of f for a report. `SomeFunction.apply`, in PyTorch, gives `SomeFunction`."""
    while isinstance(f, functools.partial):
        f = f.func
    name = getattr(f, "__name__", None) or getattr(f, "name", type(f).__name__)
    owner = getattr(f, "__self__", None)
    if isinstance(owner, type) and name == "apply":
        return owner.__name__
    return str(name)


def _argument_names(f: Callable[..., Any], count: int) -> list[str]:
    """Return the names of f's first `count` arguments, with `args[i]` where f gives no name."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):  # some built-in functions have no signature
        parameters = []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [each.name for each in parameters if each.kind in positional]
    names += [f"args[{number}]" for number in range(len(names), count)]
    return names[:count]
