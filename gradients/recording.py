"""One call of a user's function under a tape, which can then be differentiated in either mode.

`grad`, `vjp` and `jacobian` all start by making a `Recording`. It flattens the chosen arguments,
passes the function its own copies of their leaves, and puts derivatives back into trees like those
arguments.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unified_api.core import Cell, Operand, Tensor, with_own_memory
from unified_api.core.context import run_isolated
from unified_api.core.source import origin
from unified_api.core.static import spread
from unified_api.core.trees import flatten, leaves, map_leaves, unchecked
from unified_api.errors import ArgumentError, DTypeError
from unified_api.gradients import origins
from unified_api.gradients.cotangents import Cotangents, filled
from unified_api.gradients.engine.assignments import Differentiator
from unified_api.gradients.engine.forward import NO_TANGENT, Tangent
from unified_api.gradients.engine.segments import restored_entries, segment_op
from unified_api.gradients.engine.single_run import recorded_op_jvp
from unified_api.gradients.entries import Entry
from unified_api.gradients.sources import as_source, is_differentiable, is_source
from unified_api.gradients.tape import GradientTape, flatten_seeds
from unified_api.ops.tensor.conversion import is_array, to_tensor
from unified_api.ops.tensor.idle_gradient import IdleGradient
from unified_api.ops.variable import Variable
from unified_api.tracing.arguments import Arguments, array_to_tensor

AnyFunction: TypeAlias = Callable[..., Any]


class Recording:
    """Calls `f(*args, **kwargs)` under a tape that watches the arguments at `positions`.

    With `persistent`, the call can be differentiated more than once.

    Attributes:
        result: What `f` returned.
        leaves: The leaves of the watched arguments, as `f` received them.
        differentiable: For each of those leaves, whether it gets a gradient.
        sources: The leaves that get a gradient.
    """

    def __init__(
        self, f: AnyFunction, args: Any, kwargs: Any, positions: Sequence[int], persistent: bool
    ) -> None:
        # Written with plain loops and shortcuts, since this is much of a small gradient's time.
        watched = [args[i] for i in positions]
        given_leaves, self._structure = flatten(watched)
        self._given_leaves = given_leaves
        self._tape = tape = GradientTape(persistent)
        tape._variables = set()
        self.leaves = list(map(as_source, given_leaves))
        self.differentiable: list[bool] = []
        self.sources: list[Any] = []
        for x in self.leaves:
            is_wanted = x.spec.inexact if type(x) is Tensor else is_source(x)
            self.differentiable.append(is_wanted)
            if is_wanted:
                self.sources.append(x)
                if isinstance(x, Variable):
                    tape._variables.add(x)
                else:
                    tape._track(x._tensor())
        arguments = Arguments(args, kwargs)
        if kwargs or len(args) > len(positions):
            for key in (*range(len(args)), *kwargs):
                if key not in positions:
                    _pass_as_constant(arguments, key, watched, tape)

        def run() -> Any:
            with tape:
                # Under the tape, since a registered class may compute as it is rebuilt.
                arguments.replace_each(positions, self._structure, given_leaves, self.leaves)
                result = arguments.pass_to(f)
                if tape._variables:  # a variable in the result must be read under the tape
                    return map_leaves(lambda y: y.value if isinstance(y, Variable) else y, result)
                return read_assigned(result, tape)

        self.result = run_isolated(run)
        # The call may have added attributes to a module, and its gradient must still match it.
        self._structure_after = self._structure
        if not arguments.may_be_changed.isdisjoint(positions):
            _, self._structure_after = flatten([args[i] for i in positions])

    @property
    def entries(self) -> list[Entry]:
        return self._tape._entries

    def vjp(self, target: Any, cotangent: Any = None) -> tuple[Any, ...]:
        """Like `gradients`, but take a tree of targets and a user's tree of cotangents."""
        return self.gradients(*flatten_seeds(target, cotangent))

    def gradients(self, targets: Sequence[Tensor], seeds: Sequence[Tensor]) -> tuple[Any, ...]:
        """Return a tree of gradients for each watched argument, given the targets' cotangents.

        A source that no target depends on gets zeros, and a leaf that is no source gets `None`.
        """
        gradients: list[Any] = self._tape._gradients(targets, seeds, self.sources)
        for index, gradient in enumerate(gradients):
            if gradient is None:
                gradients[index] = _zero_gradient(self.sources[index])
        if self._tape._variables:
            by_leaf = spread(gradients, self.differentiable)
            origins.record_gradients(self._structure, self._given_leaves, by_leaf)
        return self.like_arguments(gradients)

    def like_arguments(self, values: Sequence[Tensor]) -> tuple[Any, ...]:
        """Return trees like the watched arguments, given a value for each source."""
        by_leaf = values if all(self.differentiable) else spread(values, self.differentiable)
        if (
            self._structure_after is not self._structure
            and self._structure_after != self._structure
        ):
            by_path = dict(zip(self._structure.paths(), by_leaf))
            paths = self._structure_after.paths()
            if by_path.keys() <= set(paths):  # leaves were only added, and the new ones get `None`
                return tuple(unchecked(self._structure_after).unflatten(map(by_path.get, paths)))
        return tuple(unchecked(self._structure).unflatten(by_leaf))

    def flat_vjp(self, targets: Sequence[Tensor], seeds: Cotangents) -> list[Tensor]:
        """Return the gradient of each source as a plain tensor, given the targets' cotangents."""
        gradients = self._tape._gradients(targets, seeds, self.sources)
        return [to_tensor(filled(g, x)) for g, x in zip(gradients, self.sources)]

    def flat_jvp(self, seeds: Cotangents, targets: Sequence[Tensor]) -> list[Tensor]:
        """Return the tangent of each target, given the tangents of the first sources.

        This runs forward mode over the tape, so the function is not called again.
        """
        tangents = {
            x._key: Tangent(seed)
            for source, seed in zip(self.sources, seeds)
            if seed is not None
            for x in self._tape._tensors_for(source)
        }
        inputs = [x for op, xs, *_ in self.entries if op is not segment_op for x in xs]
        uses_left = collections.Counter([x._key for x in (*inputs, *targets)])
        token = origin.set(origin.get())  # the loop changes the line that errors blame
        try:
            for op, xs, attrs, ys, location in restored_entries(self.entries):
                input_tangents = [tangents.get(x._key, NO_TANGENT) for x in xs]
                if any(t.value is not None or t.error for t in input_tangents):
                    origin.set(location)
                    output_tangents = recorded_op_jvp(op, input_tangents, ys, xs, attrs)
                    tangents.update({y._key: t for y, t in zip(ys, output_tangents) if y._key})
                for x in xs:  # free each tangent after its last use
                    uses_left[x._key] -= 1
                    if not uses_left[x._key]:
                        tangents.pop(x._key, None)
        finally:
            origin.reset(token)
        return [filled(tangents.get(y._key, NO_TANGENT).value_or_raise(), y) for y in targets]

    def require_sources(self, caller: str, positions: Sequence[int]) -> None:
        """Check that each watched argument with any leaves has a leaf that gets a gradient."""
        if all(self.differentiable):
            return
        for position, tree in zip(positions, unchecked(self._structure).unflatten(self.leaves)):
            flat = leaves(tree)
            if any(map(is_differentiable, flat)) and not any(map(is_source, flat)):
                raise ArgumentError(
                    f"{caller}: no variable of argument {position} is trainable, so there is "
                    "nothing to differentiate"
                )
            if flat and not any(map(is_differentiable, flat)):
                kind = getattr(flat[0], "dtype", type(flat[0]).__name__)
                raise DTypeError(
                    f"{caller}: argument {position} is {kind}, and only floats and complex numbers "
                    "have gradients; convert it, or pick another with `argnums`"
                )


def _pass_as_constant(
    arguments: Arguments, key: int | str, watched: Sequence[Any], tape: GradientTape
) -> None:
    """Make tensors of the arrays in an argument that is not differentiated."""
    tree = arguments[key]
    if type(tree) is np.ndarray:
        arguments[key] = to_tensor(tree)
    elif type(tree) is not Tensor:
        old, structure = flatten(tree)
        new = old if set(map(type, old)) == {Tensor} else list(map(array_to_tensor, old))
        if tape._variables:
            new = _hold_repeated_variables(tree, new, watched, tape._held_constant)
        arguments.replace(key, structure, old, new)


def _hold_repeated_variables(
    argument: Any, flat: list[Any], watched: Sequence[Any], held: set[Cell]
) -> list[Any]:
    """Return the leaves `flat` of a constant argument, with values in place of watched variables.

    In `grad(f)(net, net)`, the second argument must add nothing to the gradient. So a variable is
    replaced by its value, and added to `held`, if it has the same place in a `watched` argument of
    the same type.
    """
    for tree in watched:
        if type(tree) is type(argument):
            watched_leaves = leaves(tree)
            if len(flat) != len(watched_leaves):
                continue
            in_both = {
                x for x, y in zip(flat, watched_leaves) if x is y and isinstance(x, Variable)
            }
            repeated = set(filter(is_source, in_both))
            if repeated:
                held.update(repeated)
                flat = [x.value if isinstance(x, Variable) and x in repeated else x for x in flat]
    return flat


def read_assigned(result: Any, differentiator: Differentiator) -> Any:
    """Return a function's result, with some of the variables in it replaced by their values.

    Those are the variables that were assigned a value that is being differentiated. Reading such a
    variable links it to its assignment, so that its derivative raises and is not silently 0.
    """

    def is_assigned(y: Any) -> bool:
        return isinstance(y, Variable) and y in differentiator._assigned

    if not differentiator._assigned or not any(map(is_assigned, leaves(result))):
        return result
    return map_leaves(lambda y: y.value if is_assigned(y) else y, result)


def _zero_gradient(source: Operand) -> Tensor:
    """Return zeros for an unused source. For a variable, mark them so that optimizers skip it."""
    zeros = filled(None, source)
    return IdleGradient(zeros, used=False) if isinstance(source, Variable) else zeros


def with_plain_tensors(tree: Any) -> Any:
    """Return a function's result with its arrays and traced Python numbers as ordinary tensors."""
    return map_leaves(lambda y: with_own_memory(to_tensor(y)) if is_array(y) else y, tree)
