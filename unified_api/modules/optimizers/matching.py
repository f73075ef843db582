"""Finds the gradient of each of an optimizer's variables in the tree that `step` is given.

A tree of gradients has paths, but does not say which variable each gradient belongs to. A *reading*
is one possible answer: a dict from path to variable. Readings have two sources:

- the *origins*, which are the trees that `grad` or a tape has differentiated, as recorded by
  `gradients/origins.py`;
- the *layouts*, which describe the trees in which the optimizer was given its variables.

If the readings disagree, the gradients' shapes decide, and then whether each gradient is the very
tensor that `grad` made for its variable. If several readings still remain, `step` raises.

Throughout, `wanted` has the variables to update, by name, and `given` the gradients, by path.
`owner` is the optimizer's name, for error messages.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from unified_api.core import Tree, trees
from unified_api.errors import ArgumentError
from unified_api.gradients.origins import is_latest_gradient, origins_of, paths_of
from unified_api.modules.optimizers.parameters import (
    GradientLayout,
    Parameters,
    changed_model_error,
    has_optimizer,
)
from unified_api.ops.variable import Variable

Wanted: TypeAlias = dict[str, Variable]
Given: TypeAlias = dict[str, Any]
Reading: TypeAlias = dict[str, Variable]
Paths: TypeAlias = tuple[str, ...]  # the path of each wanted variable's gradient, in order


def gradients_of(owner: str, parameters: Parameters, tree: Tree) -> dict[str, Any]:
    """Return what `tree` holds for each variable to update, by the variable's name.

    If a variable is at several paths, its gradient is read from the first path.
    """
    wanted = parameters.to_update(owner)
    leaves, structure = trees.flatten_above(tree, lambda x: x is None)
    has_only_nones = all(x is None for x in leaves) and len(leaves) >= len(wanted)
    if not wanted or has_only_nones:
        return {}
    given = dict(zip(paths_of(structure), leaves))
    recorded = _recorded_readings(wanted, given, parameters.time)
    readings = [reading for reading in recorded if _paths_in(reading, wanted)]
    # In the gradient of a larger model, the optimizer's own paths may stand for other layers.
    is_of_larger_model = any(len(set(x.values())) > len(parameters.named) for x in readings)
    if not is_of_larger_model:
        for layout in parameters.forms:
            if _has_layout(layout, wanted, given):
                readings.append({p: parameters.named[name] for p, name in layout.names.items()})
    if not readings:
        raise _mismatch_error(owner, wanted, given)

    paths = _paths_in(_common_part(readings), wanted) or _decide(owner, readings, wanted, given)
    if recorded and not _paths_in(recorded[0], wanted):
        _check_not_replaced(owner, recorded[0], paths, wanted, given)
    return {name: given[path] for name, path in zip(wanted, paths)}


def _recorded_readings(wanted: Wanted, given: Given, optimizer_time: int) -> list[Reading]:
    """Return the readings from differentiated trees and their subtrees, the latest first.

    `optimizer_time` is when the optimizer's last group was added. A tree that was differentiated
    before then counts only if no later tree has all the wanted variables.
    """
    present = tuple([path for path, x in given.items() if x is not None])
    readings: list[Reading] = []
    for origin in origins_of(list(wanted.values())):
        if origin.time < optimizer_time and any(_paths_in(x, wanted) for x in readings):
            break
        for subtree in _subtrees_with(origin.paths, present):
            reading = {
                subtree[path]: x() for path, x in origin.variables.items() if path in subtree
            }
            if reading and reading.keys() <= given.keys():
                readings.append({path: x for path, x in reading.items() if x is not None})
    return readings


@functools.lru_cache(maxsize=256)
def _subtrees_with(tree_paths: tuple[str, ...], needed: tuple[str, ...]) -> list[dict[str, str]]:
    """Return the subtrees of a tree, the whole included, that have all the `needed` paths.

    Each is a dict from a leaf's path in the tree to its path in the subtree.
    """
    first = needed[0] if needed else ""
    prefixes = [x.removesuffix(first) for x in tree_paths if f".{x}".endswith(f".{first}")]
    subtrees = [
        {path: path.removeprefix(prefix) for path in tree_paths if path.startswith(prefix)}
        for prefix in prefixes
    ]
    return [subtree for subtree in subtrees if set(needed) <= set(subtree.values())]


def _has_layout(layout: GradientLayout, wanted: Wanted, given: Given) -> bool:
    """Return whether the gradients fit a layout.

    The gradients may have dict keys or attributes that the layout lacks. They may not have extra
    items in a sequence, since an extra item could have shifted the positions of the other items.
    """
    covered = {name for path, name in layout.names.items() if path in given}
    if not wanted.keys() <= covered:
        return False
    further_paths = [path for path in given.keys() - layout.names.keys() if given[path] is not None]
    for path in further_paths:
        for prefix, positions in layout.positions.items():
            key, _, _ = path.removeprefix(prefix).partition(".")
            if path.startswith(prefix) and key.isdigit() and key not in positions:
                return False
    return True


def _paths_in(reading: Reading, wanted: Wanted) -> Paths:
    """Return the first path of each wanted variable, or `()` unless the reading has them all."""
    first_paths = {x: path for path, x in reversed(reading.items())}
    paths = tuple([first_paths[x] for x in wanted.values() if x in first_paths])
    return paths if len(paths) == len(wanted) else ()


def _common_part(readings: Sequence[Reading]) -> Reading:
    """Return the entries on which all the readings agree."""
    first, *others = readings
    return {path: x for path, x in first.items() if all(other.get(path) is x for other in others)}


def _decide(owner: str, readings: Sequence[Reading], wanted: Wanted, given: Given) -> Paths:
    """Choose among readings that disagree, and return the path of each wanted gradient.

    This raises if the gradients fit more than one choice.
    """
    choices = sorted({_paths_in(reading, wanted) for reading in readings})
    # If no choice has the right shapes, any one will make the step raise its error about shapes.
    choices = [paths for paths in choices if _shapes_match(paths, wanted, given)] or choices[:1]
    choices = [paths for paths in choices if _are_unchanged(paths, wanted, given)] or choices
    if len(choices) > 1:
        raise _ambiguity_error(owner, wanted, choices[0], choices[1])
    return choices[0]


def _shapes_match(paths: Paths, wanted: Wanted, given: Given) -> bool:
    pairs = zip(wanted.values(), map(given.get, paths))
    return all(g is None or np.shape(g) == variable.shape for variable, g in pairs)


def _are_unchanged(paths: Paths, wanted: Wanted, given: Given) -> bool:
    """Return whether each path holds the very tensor that `grad` made for its variable."""
    pairs = zip(wanted.values(), map(given.get, paths))
    return all(g is None or is_latest_gradient(g, variable) for variable, g in pairs)


def _check_not_replaced(
    owner: str, latest: Reading, paths: Paths, wanted: Wanted, given: Given
) -> None:
    """Raise if a gradient seems to belong to a variable that has replaced a wanted variable.

    The sign is that `latest`, the reading from the last tree that was differentiated, has a
    variable with no optimizer at the wanted variable's path.
    """
    for variable, path in zip(wanted.values(), paths):
        occupant = latest.get(path, variable)
        if not has_optimizer(occupant) and not is_latest_gradient(given[path], variable):
            evidence = f"the gradient at {path!r} is that of another variable"
            raise changed_model_error(owner, evidence)


def _ambiguity_error(owner: str, wanted: Wanted, first: Paths, second: Paths) -> ArgumentError:
    differences = [(name, a, b) for name, a, b in zip(wanted, first, second) if a != b]
    name, one_path, other_path = differences[0]
    return ArgumentError(
        f"{owner}: the gradient for {name!r} may be at {one_path!r} or at {other_path!r}, since "
        "the variables have been listed in more than one order; give grad and the optimizer the "
        "same order, or use dicts"
    )


def _mismatch_error(owner: str, wanted: Wanted, given: Given) -> ArgumentError:
    absent = [name for name in wanted if name not in given]
    fault = f"there is no gradient for {absent[0]!r}" if absent else "there are too many gradients"
    return ArgumentError(
        f"{owner}: {fault}; the given paths begin with {[*given][:4]}. Pass the gradient of a tree "
        "that holds all the optimizer's variables, with None for what to skip. If a layer has been "
        "replaced, make a new optimizer"
    )
