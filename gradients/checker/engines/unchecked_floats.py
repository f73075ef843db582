"""The floats that f may depend on and that a check does not move, so that it can name them."""

from collections.abc import Sequence
from typing import Any

from unified_api.gradients.checker.engines.checked_call import Call
from unified_api.gradients.checker.engines.subject_under_test import Input


def unmoved(call: Call, inputs: Sequence[Input]) -> list[str]:
    """Their names, with those of arrays before those of Python's numbers."""
    moved = {place for place, each in zip(call.values, inputs) if each.checked}
    found = [pair for place, pair in enumerate(zip(call.names, call.leaves)) if place not in moved]
    for name, tree in call.kwargs.items():
        opened = call.engine.open(tree, name)
        found += zip(opened.names, opened.leaves)
    known = {id(leaf) for leaf in call.leaves}
    found += call.constants()
    boxes = {call.names[place].rpartition(".")[0] for place in moved}  # as Flax's variables are
    found += [(name, x) for name, x in call.reachable if id(x) not in known and name not in boxes]
    floats: dict[Any, tuple[str, Any]] = {}
    for name, x in found:
        if _is_float(x):
            floats.setdefault(name if isinstance(x, float) else id(x), (name, x))
    ordered = sorted(floats.values(), key=lambda pair: isinstance(pair[1], float))
    rows = [f"{x.name}[{row}]" for x in inputs if x.checked for row in x.fixed_rows]
    return list(dict.fromkeys([*rows, *(name for name, _ in ordered)]))


def immovable(call: Call, argnums: Any) -> list[str]:
    """A reason for each leaf that should be checked and cannot be moved."""
    chosen = call.chosen(argnums)
    return [
        f"{name} {call.obstacle(leaf)}, or leave it out with `argnums`."
        for place, (name, leaf) in enumerate(zip(call.names, call.leaves))
        if _is_float(leaf) and place not in call.values and hasattr(leaf, "dtype")
        if call.argnums[place] in chosen and call.is_wanted(place)
    ]


def _is_float(x: Any) -> bool:
    """Whether it is a float or a complex number, or any library's array of them."""
    if isinstance(x, float | complex):
        return True
    dtype = "" if isinstance(x, type) else str(getattr(x, "dtype", ""))
    return hasattr(x, "shape") and ("float" in dtype or "complex" in dtype)
