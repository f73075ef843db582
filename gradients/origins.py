"""Which variable each leaf of a gradient belongs to.

A gradient is a tree of plain tensors, which may be scaled, summed and passed between compiled
functions before an optimizer gets it. Only its paths survive all of that. So each tree of variables
that is differentiated is noted here, and an optimizer looks up where its own variables stood.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, final

from unified_api.core.trees import Structure, dotted
from unified_api.ops.tensor.idle_gradient import IdleGradient
from unified_api.ops.variable import Variable

_MOST_ORIGINS = 32  # for one variable, which may stand beside a new one at every step
_MOST_PATHS = 256

_clock = itertools.count()
_paths: dict[Hashable, tuple[str, ...]] = {}


@final
@dataclasses.dataclass(eq=False, slots=True)
class Origin:
    """A tree that has been differentiated. It keeps none of its leaves alive."""

    paths: tuple[str, ...]
    variables: dict[str, weakref.ref[Variable]]  # the trainable ones
    time: int = 0


@final
@dataclasses.dataclass(eq=False, slots=True)
class _History:
    """What is known of one variable."""

    variable: weakref.ref[Variable]
    origins: dict[Hashable, Origin]
    gradient: weakref.ref[Any] | None = None  # the latest
    was_idle: bool = False
    was_used: bool = False
    idle_since_step: bool = False
    used_since_step: bool = False
    loses_mark: bool = False


_histories: dict[int, _History] = {}  # by id, since `==` on variables compares their values


def note(structure: Structure, leaves: Sequence[Any], gradients: Sequence[Any]) -> None:
    """Record that `gradients` are those of the `leaves` of a tree."""
    places = [i for i, x in enumerate(leaves) if isinstance(x, Variable) and x.trainable]
    if not places:
        return
    histories = [_history(leaves[index]) for index in places]
    for history, index in zip(histories, places):
        gradient = gradients[index]
        history.gradient = None if gradient is None else weakref.ref(gradient)
        is_marked = type(gradient) is IdleGradient
        if is_marked:
            history.idle_since_step = True
        if is_marked and gradient.used is False:
            history.was_idle = True
        elif gradient is not None:
            history.was_used = history.used_since_step = True
    paths = paths_of(structure)
    key = (paths, *places, *histories)
    if (origin := histories[0].origins.get(key)) is None:
        origin = Origin(paths, {paths[i]: x.variable for i, x in zip(places, histories)})
        _add(key, origin, histories)
    origin.time = now()


def now() -> int:
    """A time that is later than that of every origin."""
    return next(_clock)


def paths_of(structure: Structure) -> tuple[str, ...]:
    """`dotted`, cached without the structure, whose static parts might keep a model alive."""
    key = (hash(structure), *structure.paths())
    if (paths := _paths.get(key)) is None:
        if len(_paths) >= _MOST_PATHS:
            _paths.clear()
        paths = _paths[key] = tuple(dotted(structure))
    return paths


def origins_of(variables: Sequence[Variable]) -> list[Origin]:
    """The trees that have held any of the variables, the one last differentiated first."""
    histories = filter(None, [_histories.get(id(x)) for x in variables])
    found = {origin for history in histories for origin in list(history.origins.values())}
    return sorted(found, key=lambda origin: -origin.time)


def is_latest_gradient(gradient: object, variable: Variable) -> bool:
    """Whether this is the very tensor that was last made as the variable's gradient."""
    history = _histories.get(id(variable))
    return bool(history and history.gradient and history.gradient() is gradient)


def is_never_used(variable: Variable) -> bool:
    """Whether `grad` has been asked for its gradient, and no loss has yet depended on it."""
    history = _histories.get(id(variable))
    return history is not None and history.was_idle and not history.was_used


def is_used_since_step(variable: Variable) -> bool:
    """Return whether a loss is known to have depended on the variable since its last step."""
    history = _histories.get(id(variable))
    return history is not None and history.used_since_step


def record_step(variable: Variable, gradient: object) -> bool:
    """Note that an optimizer has received this gradient, and return whether it may be idle."""
    is_marked = type(gradient) is IdleGradient
    history = _histories.get(id(variable))
    if history is None:
        return is_marked
    was_idle, was_used = history.idle_since_step, history.used_since_step
    history.idle_since_step = history.used_since_step = False
    if is_marked or gradient is None:
        return is_marked
    if was_idle and not is_latest_gradient(gradient, variable):
        history.loses_mark = True
        return True
    return not was_used and (history.loses_mark or is_never_used(variable))


def _history(variable: Variable) -> _History:
    if (key := id(variable)) not in _histories:
        forget = _histories.pop
        _histories[key] = _History(weakref.ref(variable, lambda _: forget(key, None)), {})
    return _histories[key]


def _add(key: Hashable, origin: Origin, histories: Sequence[_History]) -> None:
    """File it under its variables, and under those that they have replaced."""
    earlier = {x for history in histories for x in list(history.origins.values())}
    replaced = [x() for old in earlier if old.paths == origin.paths for x in old.variables.values()]
    for history in {*histories, *[_history(x) for x in replaced if x is not None]}:
        history.origins[key] = origin
        if len(history.origins) > _MOST_ORIGINS:
            oldest, _ = min(history.origins.items(), key=lambda item: item[1].time)
            history.origins.pop(oldest, None)
