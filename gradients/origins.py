"""Records what an optimizer needs to know about gradients, and cannot read from them.

A gradient is a tree of plain tensors, which may be scaled, summed and passed between compiled
functions before an optimizer gets it. Only its paths survive all of that. So `grad` and tapes note
two things here, for each trainable variable:

- its *origins*, the differentiated trees in which it stood, from which an optimizer learns the path
  of the variable's gradient;
- whether the loss used it or left it *idle*, in which case an optimizer must skip it.

The gradient of a variable that may be idle is *marked*: it has the class `IdleGradient`. A *step*
is an optimizer's update. A compiled function makes these notes only while it is traced. Nothing
here keeps a variable alive.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, final

from unified_api.core.trees import Structure, dotted
from unified_api.ops.tensor.idle_gradient import IdleGradient
from unified_api.ops.variable import Variable

_MAX_ORIGINS = 32  # per variable, since every step may put the variable in a new tree
_MAX_CACHED_PATHS = 256  # a program differentiates far fewer kinds of tree, so this is only a bound

_clock = itertools.count()
_cached_paths: dict[Hashable, tuple[str, ...]] = {}


@final
@dataclasses.dataclass(eq=False, slots=True)
class Origin:
    """A tree that has been differentiated.

    Attributes:
        paths: The dotted paths of all its leaves.
        variables: Its trainable variables, by path.
        time: When it was last differentiated, by the clock of `now`.
    """

    paths: tuple[str, ...]
    variables: dict[str, weakref.ref[Variable]]
    time: int = 0


@final
@dataclasses.dataclass(eq=False, slots=True)
class _History:
    """What is known of one variable.

    Attributes:
        variable: The variable.
        origins: The trees that have held it, or another variable in its place.
        latest_gradient: The tensor that was last made as its gradient.
        ever_idle: Whether any loss has certainly not used it.
        ever_used: Whether any loss may have used it.
        idle_since_step: Whether a loss may have left it idle since an optimizer last received its
            gradient.
        used_since_step: Whether a loss may have used it in that time.
        loses_mark: Whether its `IdleGradient` has ever reached an optimizer as a plain tensor.
    """

    variable: weakref.ref[Variable]
    origins: dict[Hashable, Origin]
    latest_gradient: weakref.ref[Any] | None = None
    ever_idle: bool = False
    ever_used: bool = False
    idle_since_step: bool = False
    used_since_step: bool = False
    loses_mark: bool = False


_histories: dict[int, _History] = {}  # by id, since `==` on variables compares their values


def record_gradients(structure: Structure, leaves: Sequence[Any], gradients: Sequence[Any]) -> None:
    """Record that a tree with these leaves has been differentiated, and gave these gradients."""
    indices = [i for i, x in enumerate(leaves) if isinstance(x, Variable) and x.trainable]
    if not indices:
        return
    histories = [_history(leaves[index]) for index in indices]
    for history, index in zip(histories, indices):
        gradient = gradients[index]
        history.latest_gradient = None if gradient is None else weakref.ref(gradient)
        is_marked = type(gradient) is IdleGradient
        if is_marked:
            history.idle_since_step = True
        if is_marked and gradient.used is False:
            history.ever_idle = True
        elif gradient is not None:
            history.ever_used = history.used_since_step = True
    paths = paths_of(structure)
    key = (paths, *indices, *histories)
    origin = histories[0].origins.get(key)
    if origin is None:
        variables = {paths[i]: history.variable for i, history in zip(indices, histories)}
        origin = Origin(paths, variables)
        _add_origin(key, origin, histories)
    origin.time = now()


def now() -> int:
    """Return a time that is later than that of every origin so far."""
    return next(_clock)


def paths_of(structure: Structure) -> tuple[str, ...]:
    """Return the dotted paths of a structure's leaves, from a cache."""
    # The structure itself is no part of the key, since its static values might keep a model alive.
    key = (hash(structure), *structure.paths())
    paths = _cached_paths.get(key)
    if paths is None:
        if len(_cached_paths) >= _MAX_CACHED_PATHS:
            _cached_paths.clear()
        paths = _cached_paths[key] = tuple(dotted(structure))
    return paths


def origins_of(variables: Sequence[Variable]) -> list[Origin]:
    """Return the origins of all these variables, the most recently differentiated first."""
    histories = filter(None, [_histories.get(id(x)) for x in variables])
    origins = {origin for history in histories for origin in list(history.origins.values())}
    return sorted(origins, key=lambda origin: -origin.time)


def is_latest_gradient(gradient: object, variable: Variable) -> bool:
    """Return whether this is the very tensor that was last made as the variable's gradient."""
    history = _histories.get(id(variable))
    if history is None or history.latest_gradient is None:
        return False
    return history.latest_gradient() is gradient


def is_never_used(variable: Variable) -> bool:
    """Return whether the variable's gradient has been asked for, and no loss has ever used it."""
    history = _histories.get(id(variable))
    return history is not None and history.ever_idle and not history.ever_used


def is_used_since_step(variable: Variable) -> bool:
    """Return whether a loss has been seen to use the variable since its last step."""
    history = _histories.get(id(variable))
    return history is not None and history.used_since_step


def record_step(variable: Variable, gradient: object) -> bool:
    """Record that an optimizer has received this gradient, and return whether it may be idle.

    A marked gradient may be idle, but NumPy and most ops drop the mark. So for a plain gradient,
    the notes since the last step decide. There are none if a compiled function made the gradient.
    It may then be idle if this variable's mark was dropped before, or no loss has ever used it.
    """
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
    """Return the variable's history, which is made on first use and goes when the variable does."""
    key = id(variable)
    if key not in _histories:
        forget = _histories.pop  # bound now, since the global may be gone when Python exits
        _histories[key] = _History(weakref.ref(variable, lambda _: forget(key, None)), origins={})
    return _histories[key]


def _add_origin(key: Hashable, origin: Origin, histories: Sequence[_History]) -> None:
    """Add a new origin to the histories of its variables, and of any that they have replaced.

    A variable counts as replaced if it is in an earlier origin with the same paths. Its optimizer
    can then see that another variable has taken its place.
    """
    earlier = {x for history in histories for x in list(history.origins.values())}
    alike = [old for old in earlier if old.paths == origin.paths]
    replaced = [reference() for old in alike for reference in old.variables.values()]
    for history in {*histories, *[_history(x) for x in replaced if x is not None]}:
        history.origins[key] = origin
        if len(history.origins) > _MAX_ORIGINS:
            times = {old_key: old.time for old_key, old in list(history.origins.items())}
            history.origins.pop(min(times, key=times.__getitem__), None)
