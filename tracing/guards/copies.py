"""Calling a function on copies of the caller's trees, without losing a change to one."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from unified_api.core.trees import flatten
from unified_api.core.types import R
from unified_api.ops.tensor.conversion import is_array
from unified_api.tracing.arguments import is_within, lost_change


def call_on_copies(f: Callable[..., R], args: Sequence[Any], kwargs: dict[str, Any]) -> R:
    """Call `f`, and raise if it changes one of the trees and does not return that tree."""
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    trees = {key: x for key, x in given.items() if not is_array(x)}
    before = {key: flatten(x) for key, x in trees.items()}
    result = f(*args, **kwargs)
    for key, tree in trees.items():
        (old, structure), (new, now) = before[key], flatten(tree)
        is_unchanged = now == structure and all(map(operator.is_, old, new))
        if not is_unchanged and not is_within(tree, result):
            raise lost_change(f, key, tree, structure, old)
    return result
