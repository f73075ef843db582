"""Finds the floats that f may depend on and that a check does not perturb.

A pass says nothing about their gradients, so the report lists them as "not moved".
"""

from collections.abc import Sequence
from typing import Any

from unified_api.gradients.checker.engines.checked_call import CheckedCall
from unified_api.gradients.checker.engines.subject_under_test import Input


def unmoved_names(call: CheckedCall, inputs: Sequence[Input]) -> list[str]:
    """Return the names for `report.unmoved`: constant rows, then arrays, then Python floats."""
    rows = [f"{x.name}[{row}]" for x in inputs if x.checked for row in x.fixed_rows]
    # An array is listed once, however many names it has. Equal Python floats may be one object by
    # chance, so they are told apart by name.
    array_names: dict[int, str] = {}
    float_names: list[str] = []
    for name, value in _unchecked_values(call, inputs):
        if isinstance(value, float):
            float_names.append(name)
        elif _holds_floats(value):
            array_names.setdefault(id(value), name)
    return list(dict.fromkeys([*rows, *array_names.values(), *float_names]))


def _unchecked_values(call: CheckedCall, inputs: Sequence[Input]) -> list[tuple[str, Any]]:
    """Return `(name, value)` for everything that f may read, other than the checked inputs."""
    checked = {place for place, each in zip(call.input_values, inputs) if each.checked}
    named_leaves = zip(call.names, call.leaves)
    found = [pair for place, pair in enumerate(named_leaves) if place not in checked]
    for name, tree in call.kwargs.items():
        keyword = call.engine.flatten(tree, name)
        found += zip(keyword.names, keyword.leaves)
    found += call.constant_floats()

    leaf_ids = {id(leaf) for leaf in call.leaves}
    # An object that wraps a checked array, as a Flax variable does, looks like an array itself.
    wrapper_names = {call.names[place].rpartition(".")[0] for place in checked}
    for name, value in call.reachable_values:
        if id(value) not in leaf_ids and name not in wrapper_names:
            found.append((name, value))
    return found


def reasons_not_perturbable(call: CheckedCall, argnums: Any) -> list[str]:
    """Return a sentence for each float array that should be checked but cannot be perturbed."""
    checked_argnums = call.checked_argnums(argnums)
    reasons = []
    for place, (name, leaf) in enumerate(zip(call.names, call.leaves)):
        is_float_array = _holds_floats(leaf) and hasattr(leaf, "dtype")
        if not is_float_array or place in call.input_values:
            continue
        if call.argnums[place] in checked_argnums and call.is_checked_by_default(place):
            why = call.why_not_perturbable(leaf)
            reasons.append(f"{name} {why}, or leave it out with `argnums`.")
    return reasons


def _holds_floats(value: Any) -> bool:
    """Return whether this is a float or a complex number, or any library's array of them."""
    if isinstance(value, float | complex):
        return True
    if isinstance(value, type):  # an array class has the attributes `dtype` and `shape` too
        return False
    dtype = str(getattr(value, "dtype", ""))
    return hasattr(value, "shape") and ("float" in dtype or "complex" in dtype)
