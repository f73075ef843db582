"""Calling a function on copies of the caller's trees, without losing a change to one."""

from collections.abc import Callable, Sequence
from typing import Any

from unified_api.core.trees import flatten, flatten_above, paths
from unified_api.core.types import R
from unified_api.errors import TraceError
from unified_api.ops.conversion import is_array
from unified_api.tracing.callables import name_of, positional_names


def call_on_copies(f: Callable[..., R], args: Sequence[Any], kwargs: dict[str, Any]) -> R:
    """Call `f`, and raise if it changes one of the trees and does not return that tree."""
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    trees = {key: x for key, x in given.items() if not is_array(x)}
    before = {key: flatten(x) for key, x in trees.items()}
    result = f(*args, **kwargs)
    for key, tree in trees.items():
        (old, structure), (new, now) = before[key], flatten(tree)
        changed = [i for i, (a, b) in enumerate(zip(old, new)) if a is not b]
        if (changed or now != structure) and not _is_within(tree, result):
            root = _parameter(f, key)
            label = paths(tree, root)[changed[0]] if now == structure else root
            raise TraceError(
                f"{name_of(f)!r} changes `{label}` in its own copy of that argument, so the "
                "caller sees no change. Return the new value, or keep it in a ua.Variable."
            )
    return result


def _is_within(tree: Any, result: Any) -> bool:
    return any(x is tree for x in flatten_above(result, lambda x: x is tree)[0])


def _parameter(f: Any, key: int | str) -> str:
    names = positional_names(f)
    return key if isinstance(key, str) else names[key] if key < len(names) else f"args[{key}]"
