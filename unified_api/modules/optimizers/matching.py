"""Finding the gradient of each of an optimizer's variables in the tree that `step` is given.

A *reading* of that tree says which variable each path stands for. One comes from each form in which
the optimizer was given its variables, and one from each differentiated tree that has those paths.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from unified_api.core import Tree, trees
from unified_api.errors import ArgumentError
from unified_api.gradients.origins import is_latest_gradient, origins_of, paths_of
from unified_api.modules.optimizers.parameters import Form, Parameters, is_trained, replaced_error
from unified_api.ops.variable import Variable

Named: TypeAlias = dict[str, Variable]
Places: TypeAlias = tuple[str, ...]  # a path in the gradients for each wanted variable


def gradients_of(owner: str, parameters: Parameters, tree: Tree) -> dict[str, Any]:
    """What `tree` has for each trainable parameter. A tied one's is read from its first path."""
    wanted = parameters.in_training(owner)
    leaves, structure = trees.flatten_above(tree, lambda x: x is None)
    if not wanted or (all(x is None for x in leaves) and len(leaves) >= len(wanted)):
        return {}
    given = dict(zip(paths_of(structure), leaves))
    recorded = _recorded_readings(wanted, given, parameters.time)
    readings = [x for x in recorded if _places(x, wanted)]
    # In the gradient of a larger model, our own paths may stand for other layers.
    if all(len(set(x.values())) <= len(parameters.named) for x in readings):
        fitting = [form.names for form in parameters.forms if _fits(form, wanted, given)]
        readings += [{path: parameters.named[x[path]] for path in x} for x in fitting]
    if not readings:
        raise _missing(owner, wanted, given)

    places = _places(_agreed(readings), wanted) or _chosen(owner, readings, wanted, given)
    if recorded and not _places(recorded[0], wanted):
        for variable, path in zip(wanted.values(), places):
            latest = recorded[0].get(path, variable)
            if not is_trained(latest) and not is_latest_gradient(given[path], variable):
                raise replaced_error(owner, f"the gradient at {path!r} is that of another variable")
    return {name: given[path] for name, path in zip(wanted, places)}


def _recorded_readings(wanted: Named, given: dict[str, Any], start: int) -> list[Named]:
    """The readings by differentiated trees, and by their subtrees, the latest first.

    Trees from before the optimizer's `start` count only if no later one has all its variables.
    """
    present = tuple([path for path, x in given.items() if x is not None])
    readings: list[Named] = []
    for origin in origins_of(list(wanted.values())):
        if origin.time < start and any(_places(x, wanted) for x in readings):
            break
        for inner in _subtrees(origin.paths, present):
            found = {inner[path]: x() for path, x in origin.variables.items() if path in inner}
            if found and found.keys() <= given.keys():
                readings.append({path: x for path, x in found.items() if x is not None})
    return readings


def _agreed(readings: Sequence[Named]) -> Named:
    """The paths at which all the readings have the same variable."""
    first, *others = readings
    return {path: x for path, x in first.items() if all(each.get(path) is x for each in others)}


def _chosen(owner: str, readings: Sequence[Named], wanted: Named, given: dict[str, Any]) -> Places:
    """Among readings that disagree, the only one that the gradients themselves bear out."""
    choices = sorted({_places(x, wanted) for x in readings})
    choices = [x for x in choices if _have_shapes(x, wanted, given)] or choices[:1]
    choices = [x for x in choices if _are_as_made(x, wanted, given)] or choices
    if len(choices) > 1:
        raise _ambiguous(owner, wanted, choices)
    return choices[0]


@functools.lru_cache(maxsize=256)
def _subtrees(paths: tuple[str, ...], present: tuple[str, ...]) -> list[dict[str, str]]:
    """For each subtree that has all the `present` paths, where in it each of its leaves is."""
    first = present[0] if present else ""
    roots = [path.removesuffix(first) for path in paths if f".{path}".endswith(f".{first}")]
    subtrees = [{x: x.removeprefix(root) for x in paths if x.startswith(root)} for root in roots]
    return [inner for inner in subtrees if set(present) <= set(inner.values())]


def _places(reading: Named, wanted: Named) -> Places:
    """The first path of each wanted variable, or nothing unless it has them all."""
    paths = {x: path for path, x in reversed(reading.items())}
    places = tuple([paths[x] for x in wanted.values() if x in paths])
    return places if len(places) == len(wanted) else ()


def _fits(form: Form, wanted: Named, given: dict[str, Any]) -> bool:
    """Whether the gradients have this form. They may have more names, but no more positions."""
    if not wanted.keys() <= {name for path, name in form.names.items() if path in given}:
        return False
    for path in given.keys() - form.names.keys():
        for root, positions in form.positions.items() if given[path] is not None else ():
            step = path.removeprefix(root).partition(".")[0]
            if path.startswith(root) and step.isdigit() and step not in positions:
                return False
    return True


def _have_shapes(places: Places, wanted: Named, given: dict[str, Any]) -> bool:
    pairs = zip(wanted.values(), map(given.get, places))
    return all(g is None or np.shape(g) == x.shape for x, g in pairs)


def _are_as_made(places: Places, wanted: Named, given: dict[str, Any]) -> bool:
    """Whether each place holds the very tensor that `grad` made for its variable."""
    pairs = zip(wanted.values(), map(given.get, places))
    return all(g is None or is_latest_gradient(g, x) for x, g in pairs)


def _ambiguous(owner: str, wanted: Named, choices: Sequence[Places]) -> ArgumentError:
    name, one, other = next(x for x in zip(wanted, *choices[:2]) if x[1] != x[2])
    return ArgumentError(
        f"{owner}: the gradient for {name!r} may be at {one!r} or at {other!r}, since the "
        "variables have been listed in more than one order; give grad and the optimizer the same "
        "order, or use dicts"
    )


def _missing(owner: str, wanted: Named, given: dict[str, Any]) -> ArgumentError:
    absent = [name for name in wanted if name not in given]
    fault = f"there is no gradient for {absent[0]!r}, only" if absent else "there are too many,"
    return ArgumentError(
        f"{owner}: {fault} for {[*given][:4]}...; pass the gradient of a tree that holds all the "
        "optimizer's variables, with None for what to skip. If a layer has been replaced, make a "
        "new optimizer"
    )
