"""Compiling a trace's lookups into one Python function, which checks them all before each call.

A lookup is one recorded read of Python state, such as an attribute of an object. For a body that
reads `config.rate`, the generated function has lines like these:

    value3 = value2.__dict__
    if value3[key4] is not expected4 and not is_same(value3[key4], expected4): return label4

It finds each object anew from the roots, and holds what it compares with by a weak reference where
it can, so that it keeps no model alive. Its source has only names that are made here. The user's
keys and values reach it as global objects, and never as text.
"""

import types
import weakref
from collections.abc import Sequence
from typing import Any, final

from unified_api.tracing.guards.arrays import ArrayContents
from unified_api.tracing.guards.lookups import (
    CELL_CONTENTS,
    CONTAINER_TYPES,
    DICT_ITEM,
    MISSING,
    PLAIN_TYPES,
    READ_ONLY_BYTES,
    READ_ONLY_FLAG,
    STATELESS_TYPES,
    Lookup,
    TrackedValue,
    define_function,
    evaluate,
    is_traced,
)

_HELD_STRONGLY = (*STATELESS_TYPES, types.CodeType, types.ModuleType)


@final
class Guards:
    """The conditions under which one graph is right.

    Args:
        lookups: The reads to repeat. The lookup that gives an object must come before the lookups
            in that object, which is their *parent*.

    Attributes:
        array_sizes: The label and the number of bytes of each writable array that is compared.
    """

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        lookups = _without_unused(lookups)
        self.array_sizes = {
            lookup.label: len(lookup.result.value)
            for lookup in lookups
            if type(lookup.result.value) is ArrayContents
        }
        self._read_only_arrays = [
            (weakref.ref(lookup.parent.value), lookup.expression, lookup.result.value)
            for lookup in lookups
            if lookup.parent and lookup.expression in (READ_ONLY_BYTES, READ_ONLY_FLAG)
        ]
        writer = _GuardWriter(lookups)
        self._source = writer.source()
        self._globals = writer.globals

    def first_failure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Return the label of the first piece of state that has changed, or `None` if none has."""
        # The generated function replaces this method. It is compiled only now, since a function
        # that is called once never needs it.
        check = define_function(self._source, self._globals)
        vars(self)["first_failure"] = check
        return check(args, kwargs)  # type: ignore[no-any-return]

    def has_stale_read_only_array(self) -> bool:
        """Return whether an array that was read-only at the trace has changed or become writable.

        A graph shares such an array and has no copy of it, so its constants are then unreliable.
        """
        for reference, expression, expected in self._read_only_arrays:
            array = reference()
            if array is not None and evaluate(expression, array) != expected:
                return True
        return False


@final
class _GuardWriter:
    """Writes the source of the checking function, and collects the `globals` that it names."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        self.globals: dict[str, Any] = {}
        self._lines: list[str] = []
        self._parents = {lookup.parent for lookup in lookups}
        self._variables: dict[TrackedValue, str] = {}  # the local variable that holds each parent
        for number, lookup in enumerate(lookups):
            if lookup.parent is None or lookup.parent in self._variables:
                self._write(lookup, number)

    def source(self) -> str:
        """Return the source of a function that gives the failed guard's label, or else None."""
        return "\n".join(
            [
                "def generated(args, kwargs):",
                "  try:",
                *(f"    {line}" for line in self._lines),
                "    return None",
                "  except Exception:",
                "    return 'the layout of some state'",
            ]
        )

    def _write(self, lookup: Lookup, number: int) -> None:
        """Write the lines for one lookup. Its `number` makes the names in them unique."""
        result = lookup.result
        key, label, expected = f"key{number}", f"label{number}", f"expected{number}"
        self.globals[key] = lookup.key
        self.globals[label] = lookup.label
        parent = lookup.parent and self._variables[lookup.parent]
        current = lookup.expression.format(parent=parent, key=key)
        if lookup.expression == CELL_CONTENTS and result.value is not MISSING:
            # This saves a call. It raises if the cell has been emptied, which fails the guards too.
            current = f"{parent}.__closure__[{key}].cell_contents"

        was_reached_before = result in self._variables
        is_parent = result in self._parents
        if is_parent and not was_reached_before:
            variable = self._variables[result] = f"value{number}"
            self._lines.append(f"{variable} = {current}")
            current = variable

        if lookup.role == "unchecked":
            return
        if result.value is MISSING and lookup.expression == DICT_ITEM:
            has_changed = f"{key} in {parent}"  # three times quicker than `dict.get`
        elif type(result.value) is ArrayContents:
            self.globals[expected] = result.value
            has_changed = f"{expected}.is_changed_in({parent})"
        elif was_reached_before:  # the two routes must still lead to one object
            has_changed = f"{current} is not {self._variables[result]}"
        else:
            template, self.globals[expected] = _change_test(lookup, is_parent)
            has_changed = template.format(current=current, expected=expected)
        self._lines.append(f"if {has_changed}: return {label}")


def _change_test(lookup: Lookup, is_parent: bool) -> tuple[str, Any]:
    """Return an expression that is true if the result has changed, and its `{expected}` object."""
    value = lookup.result.value
    if lookup.role == "equal":
        return "{current} != {expected}", value
    if isinstance(value, PLAIN_TYPES):
        return "{current} is not {expected} and not is_same({current}, {expected})", value
    if issubclass(type(value), CONTAINER_TYPES):  # the items that are read have their own lookups
        return "type({current}) is not {expected}", type(value)
    if is_traced(value):  # a trace left it there, and it is of no use to any other trace
        return "not is_traced({current})", None
    if isinstance(value, _HELD_STRONGLY) or not type(value).__weakrefoffset__:
        return "{current} is not {expected}", value
    # A dead reference gives `None`, which must not match a value that has become `None`. A parent
    # needs no such test, since the lookups in it would then fail.
    if is_parent:
        return "{current} is not {expected}()", weakref.ref(value)
    return "(x := {current}) is not {expected}() or x is None", weakref.ref(value)


def _without_unused(lookups: Sequence[Lookup]) -> list[Lookup]:
    """Drop the lookups that are not checked themselves, and lead to no lookup that is checked."""
    used: set[TrackedValue | None] = set()
    while True:
        needed = [x for x in lookups if x.role != "unchecked" or x.result in used]
        reached = {value for lookup in needed for value in (lookup.parent, lookup.result)}
        if reached <= used:
            return needed
        used = reached
