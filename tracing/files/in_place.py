"""Putting loaded values into the model that they were loaded for.

`load_state` assigns a model's variables in place. Its other leaves, such as tables of constants and
counts of steps, must then change in place too, or the model would be only half restored.
"""

import copy
from collections.abc import Iterator
from typing import Any

import optree

from unified_api.core.trees import Structure, flatten_above, is_module, is_registered, leaves
from unified_api.ops.random.generator import Generator
from unified_api.ops.variable import Variable


def replace_leaves(tree: Any, structure: Structure, values: Iterator[Any]) -> Any:
    """Return `tree`, whose structure is `structure`, with the next `values` as its leaves.

    A module, or a container that holds a module, a variable or a generator, changes in place. Any
    other container is copied, as a tuple must be.
    """
    if structure.is_leaf():
        return next(values)
    if not structure.num_leaves:
        return tree
    names = _attribute_names(structure)
    if names:
        old = [getattr(tree, name) for name in names]
    else:
        old, top_level = flatten_above(tree, lambda part: part is not tree)
    new = [replace_leaves(child, below, values) for child, below in zip(old, structure.children())]
    changed = [i for i, child in enumerate(new) if child is not old[i]]
    if not changed:
        return tree

    in_place = _holds_state(tree)
    if names:
        target = tree if in_place else copy.copy(tree)
        for i in changed:
            object.__setattr__(target, names[i], new[i])  # a dataclass may be frozen
        return target
    rebuilt = top_level.unflatten(new)
    if not in_place or isinstance(tree, tuple):
        return rebuilt
    if is_registered(type(tree)):
        return _update_registered(tree, rebuilt, [new[i] for i in changed])
    keys = top_level.entries()
    for i in changed:
        tree[keys[i]] = new[i]
    return tree


def _attribute_names(structure: Structure) -> list[str]:
    """Return the names of the children of a module or a dataclass, and `[]` for any other tree."""
    path_to_first_child = structure.one_level().accessors()[0]
    return structure.entries() if isinstance(path_to_first_child[0], optree.GetAttrEntry) else []


def _holds_state(tree: Any) -> bool:
    """Return whether the tree is, or holds, a module, a variable or a generator."""
    parts = leaves(tree, is_leaf=is_module)
    return any(isinstance(x, Variable | Generator) or is_module(x) for x in parts)


def _update_registered(original: Any, rebuilt: Any, new_children: list[Any]) -> Any:
    """Give new children to an instance of a class from `tree.register`, and return the instance.

    Only the class knows where it keeps its children. So `rebuilt`, a new instance that has them,
    shows which attributes to copy. If it shows none, it is returned in place of the original.
    """
    new_ids = set(map(id, new_children))
    changed = {
        name: value
        for name, value in getattr(rebuilt, "__dict__", {}).items()
        if id(value) in new_ids or not new_ids.isdisjoint(map(id, leaves(value)))
    }
    if not changed:
        return rebuilt
    vars(original).update(changed)
    return original
