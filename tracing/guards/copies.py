"""Catching a change that a function makes to its copy of an argument.

A traced function, and a branch of `cond`, gets copies of the lists, dicts and modules that its
caller passed. A change to such a copy would never reach the caller, so it raises.

The eager transforms use `Arguments` instead, which makes its own copies, and can write a change
back to the caller's module. A trace cannot do so, since its Python does not run at later calls.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from unified_api.core.trees import flatten
from unified_api.core.types import R
from unified_api.ops.tensor.conversion import is_array
from unified_api.tracing.arguments import is_within, lost_change


def call_on_copies(f: Callable[..., R], args: Sequence[Any], kwargs: dict[str, Any]) -> R:
    """Call `f` on trees that are already copies. If it changes a tree, it must return that tree."""
    arguments: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    before = {key: flatten(x) for key, x in arguments.items() if not is_array(x)}
    result = f(*args, **kwargs)
    for key, (old_leaves, old_structure) in before.items():
        tree = arguments[key]
        leaves, structure = flatten(tree)
        is_unchanged = structure == old_structure and all(map(operator.is_, old_leaves, leaves))
        if not is_unchanged and not is_within(tree, result):
            raise lost_change(f, key, tree, old_structure, old_leaves)
    return result
