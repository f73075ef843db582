"""Loading the checkpoints that an earlier release saved, whose keys differ from today's."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import optree

from unified_api.core import Tree
from unified_api.core.trees import Structure, flatten
from unified_api.core.trees.registry import ALL_FIELDS_NAMESPACE

T = TypeVar("T")

# The end of the key of an optimizer's learning rate, for any parameter group but the first.
_LATER_GROUP_RATE = re.compile(r"_later_groups\.\d+\._rate$")


def flatten_with_former_leaves(tree: Tree) -> tuple[list[Any], Structure]:
    """Flatten a tree into every leaf for which a checkpoint of any release may have a key.

    In version 0.1.0 a dataclass's static fields were leaves too, so its checkpoints hold them.
    """
    flatten(tree)  # which registers the tree's dataclasses with optree
    leaves, structure = optree.tree_flatten(tree, namespace=ALL_FIELDS_NAMESPACE)
    return leaves, structure


def rates_of_later_groups(saved: Mapping[str, T], wanted: Iterable[str]) -> dict[str, T]:
    """Return the learning rates that a checkpoint lacks for an optimizer's later parameter groups.

    Version 0.2.0 saved a single rate for a whole optimizer, and that rate applies to every group.
    `saved` is the checkpoint's contents by key, and `wanted` has the keys of the tree to load into.
    """
    rates = {}
    for key in wanted:
        single_rate = _LATER_GROUP_RATE.sub("_rate", key)
        if key not in saved and single_rate in saved:
            rates[key] = saved[single_rate]
    return rates
