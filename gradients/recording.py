"""One call of a function under a tape, which can then be differentiated in either direction."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unified_api.core import Cell, Operand, Tensor, with_own_memory
from unified_api.core.context import contained
from unified_api.core.source import origin
from unified_api.core.static import spread
from unified_api.core.trees import flatten, leaves, map_leaves, unchecked
from unified_api.errors import ArgumentError, DTypeError
from unified_api.gradients import origins
from unified_api.gradients.cotangents import Cotangents, filled
from unified_api.gradients.engine.assignments import Differentiator
from unified_api.gradients.engine.forward import NOTHING, Tangent, push
from unified_api.gradients.engine.segments import in_order, segment_op
from unified_api.gradients.entries import Entry
from unified_api.gradients.sources import as_source, is_differentiable, is_source
from unified_api.gradients.tape import GradientTape, flatten_seeds
from unified_api.ops.tensor.conversion import is_array, to_tensor
from unified_api.ops.tensor.idle_gradient import IdleGradient
from unified_api.ops.variable import Variable
from unified_api.tracing.arguments import Arguments, array_to_tensor

Function: TypeAlias = Callable[..., Any]


class Recording:
    """One call of a function under a tape that watches some of its arguments."""

    def __init__(
        self, f: Function, args: Any, kwargs: Any, positions: Sequence[int], persistent: bool
    ) -> None:
        # Written with plain loops and shortcuts, since this is much of a small gradient's time.
        chosen = [args[i] for i in positions]
        found, self._structure = flatten(chosen)
        self._given = found
        self._tape = tape = GradientTape(persistent)
        tape._variables = set()
        self.leaves = list(map(as_source, found))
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
                    tape._follow(x._tensor())
        arguments = Arguments(args, kwargs)
        if kwargs or len(args) > len(positions):
            for key in (*range(len(args)), *kwargs):
                if key not in positions:
                    _pass_as_constant(arguments, key, chosen, tape)

        def run() -> Any:
            with tape:
                # Under the tape, since a registered class may compute as it is rebuilt.
                arguments.replace_each(positions, self._structure, found, self.leaves)
                result = arguments.pass_to(f)
                if tape._variables:  # one that is returned as it is must be read under the tape
                    return map_leaves(lambda y: y.value if isinstance(y, Variable) else y, result)
                return read_assigned(result, tape)

        self.result = contained(run)
        # The call may have changed a module's attributes, and its gradient must match it still.
        self._final = self._structure
        if not arguments.may_be_changed.isdisjoint(positions):
            self._final = flatten([args[i] for i in positions])[1]

    def pull_back(self, target: Any, cotangent: Any = None) -> tuple[Any, ...]:
        """A tree of gradients for each watched argument: `None` where a leaf cannot have one."""
        return self.gradients(*flatten_seeds(target, cotangent))

    def gradients(self, targets: Sequence[Tensor], seeds: Sequence[Tensor]) -> tuple[Any, ...]:
        gradients: list[Any] = self._tape._gradients(targets, seeds, self.sources)
        for index, gradient in enumerate(gradients):
            if gradient is None:
                gradients[index] = _zero_gradient(self.sources[index])
        if self._tape._variables:
            origins.note(self._structure, self._given, spread(gradients, self.differentiable))
        return self.like_arguments(gradients)

    def like_arguments(self, values: Sequence[Tensor]) -> tuple[Any, ...]:
        """A value for each source, in the trees of the watched arguments."""
        found = values if all(self.differentiable) else spread(values, self.differentiable)
        if self._final is not self._structure and self._final != self._structure:
            by_path, paths = dict(zip(self._structure.paths(), found)), self._final.paths()
            if by_path.keys() <= set(paths):
                return tuple(unchecked(self._final).unflatten(map(by_path.get, paths)))
        return tuple(unchecked(self._structure).unflatten(found))

    @property
    def entries(self) -> list[Entry]:
        return self._tape._entries

    def pull(self, targets: Sequence[Tensor], seeds: Cotangents) -> list[Tensor]:
        """The gradient of each source."""
        found = self._tape._gradients(targets, seeds, self.sources)
        return [to_tensor(filled(g, x)) for g, x in zip(found, self.sources)]

    def push(self, seeds: Cotangents, targets: Sequence[Tensor]) -> list[Tensor]:
        """The tangent of each target, given those of the first sources."""
        tangents = {
            x._key: Tangent(seed)
            for source, seed in zip(self.sources, seeds)
            if seed is not None
            for x in self._tape._uses(source)
        }
        inputs = [x for op, xs, *_ in self.entries if op is not segment_op for x in xs]
        uses = collections.Counter([x._key for x in (*inputs, *targets)])
        token = origin.set(origin.get())
        try:
            for op, xs, attrs, ys, location in in_order(self.entries):
                given = [tangents.get(x._key, NOTHING) for x in xs]
                if any(t.value is not None or t.fault for t in given):
                    origin.set(location)
                    found = zip(ys, push(op, given, ys, xs, attrs))
                    tangents.update({y._key: t for y, t in found if y._key})
                for x in xs:
                    uses[x._key] -= 1
                    if not uses[x._key]:
                        tangents.pop(x._key, None)
        finally:
            origin.reset(token)
        return [filled(tangents.get(y._key, NOTHING).value_or_raise(), y) for y in targets]

    def require_sources(self, name: str, positions: Sequence[int]) -> None:
        if all(self.differentiable):
            return
        for position, tree in zip(positions, unchecked(self._structure).unflatten(self.leaves)):
            found = leaves(tree)
            if any(map(is_differentiable, found)) and not any(map(is_source, found)):
                raise ArgumentError(f"{name}: no variable of argument {position} is trainable")
            if found and not any(map(is_differentiable, found)):
                kind = getattr(found[0], "dtype", type(found[0]).__name__)
                raise DTypeError(
                    f"{name}: argument {position} is {kind}, and only floats and complex numbers "
                    "have gradients; convert it, or pick another with `argnums`"
                )


def _pass_as_constant(
    arguments: Arguments, key: int | str, chosen: Sequence[Any], tape: GradientTape
) -> None:
    """Make tensors of the arrays in an argument that is not differentiated."""
    tree = arguments[key]
    if type(tree) is np.ndarray:
        arguments[key] = to_tensor(tree)
    elif type(tree) is not Tensor:
        old, structure = flatten(tree)
        new = old if set(map(type, old)) == {Tensor} else list(map(array_to_tensor, old))
        if tape._variables:
            new = _held_constant(tree, new, chosen, tape._held)
        arguments.replace(key, structure, old, new)


def _held_constant(
    argument: Any, found: list[Any], chosen: Sequence[Any], held: set[Cell]
) -> list[Any]:
    """The leaves for an argument that is not differentiated, as in `grad(f)(net, net)`.

    Where it repeats a variable of a chosen argument of the same form, it gets the value instead.
    """
    for tree in chosen:
        if type(tree) is type(argument):
            theirs = leaves(tree)
            if len(found) != len(theirs):
                continue
            repeated = {x for x, y in zip(found, theirs) if x is y and isinstance(x, Variable)}
            if repeated := set(filter(is_source, repeated)):
                held.update(repeated)
                found = [x.value if isinstance(x, Variable) and x in repeated else x for x in found]
    return found


def read_assigned(result: Any, layer: Differentiator) -> Any:
    """The result, with the value of each variable that was assigned one of the layer's tensors."""

    def is_assigned(y: Any) -> bool:
        return isinstance(y, Variable) and y in layer._assigned

    if not layer._assigned or not any(map(is_assigned, leaves(result))):
        return result
    return map_leaves(lambda y: y.value if is_assigned(y) else y, result)


def _zero_gradient(source: Operand) -> Tensor:
    zeros = filled(None, source)
    return IdleGradient(zeros, used=False) if isinstance(source, Variable) else zeros


def plain(tree: Any) -> Any:
    """A result with arrays and traced Python numbers as ordinary tensors."""
    return map_leaves(lambda y: with_own_memory(to_tensor(y)) if is_array(y) else y, tree)
