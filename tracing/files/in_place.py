"""Putting loaded values into the model that they were loaded for.

Its variables are assigned, so its other leaves must change too, or it would be half restored.
"""

import copy
from collections.abc import Iterator
from typing import Any

import optree

from unified_api.core.trees import Structure, flatten_above, is_registered, leaves
from unified_api.ops.random.generator import Generator
from unified_api.ops.variable import Variable


def is_module(cls: type) -> bool:
    """Whether it is an `nn.Module`, which is defined in a layer above this one."""
    return hasattr(cls, "_keeps_tables")


def updated(tree: Any, structure: Structure, values: Iterator[Any]) -> Any:
    """`tree` with the next `values` as its leaves.

    Modules, and containers that hold a module or a variable, change in place. Others are copied.
    """
    if structure.is_leaf():
        return next(values)
    if not structure.num_leaves:
        return tree
    names = _attribute_names(structure)
    if names:
        old = [getattr(tree, name) for name in names]
    else:
        old, level = flatten_above(tree, lambda part: part is not tree)
    new = [updated(child, below, values) for child, below in zip(old, structure.children())]
    changed = [i for i, child in enumerate(new) if child is not old[i]]
    if not changed:
        return tree
    is_state = _holds_state(tree)
    if names:
        target = tree if is_state else copy.copy(tree)
        for i in changed:
            object.__setattr__(target, names[i], new[i])
        return target
    rebuilt = level.unflatten(new)
    if not is_state or isinstance(tree, tuple):
        return rebuilt
    if is_registered(type(tree)):
        return _with_attributes_of(rebuilt, tree, [new[i] for i in changed])
    keys = level.entries()
    for i in changed:
        tree[keys[i]] = new[i]
    return tree


def _attribute_names(structure: Structure) -> list[str]:
    """The names of the children of a module or a dataclass. Other trees have none."""
    first_step = structure.one_level().accessors()[0][0]
    return structure.entries() if isinstance(first_step, optree.GetAttrEntry) else []


def _holds_state(tree: Any) -> bool:
    parts = leaves(tree, is_leaf=lambda part: is_module(type(part)))
    return any(isinstance(x, Variable | Generator) or is_module(type(x)) for x in parts)


def _with_attributes_of(rebuilt: Any, original: Any, children: list[Any]) -> Any:
    """Update an instance of a class from `tree.register`. Only a rebuilt one shows what changes."""
    wanted = set(map(id, children))
    attributes = getattr(rebuilt, "__dict__", {})
    holders = {
        name: value
        for name, value in attributes.items()
        if id(value) in wanted or not wanted.isdisjoint(map(id, leaves(value)))
    }
    if not holders:
        return rebuilt
    vars(original).update(holders)
    return original
