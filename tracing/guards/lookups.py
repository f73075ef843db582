"""Lookups: the single reads of Python state that a trace depends on.

A lookup is one step from a parent object to a value, such as taking an attribute or an item. It is
written as a Python expression in `{parent}` and `{key}`, for example `"{parent}[{key}]"`. So one
description serves both to evaluate the lookup now, and to generate the source of a fast guard that
repeats it before each call. The expressions may use the helpers in `_EXPRESSION_HELPERS`.
"""

import collections
import functools
import gc
import operator
import pickle
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, final

import numpy as np

from unified_api.core import Operand, Placeholder, Tensor
from unified_api.core.equality import static_key
from unified_api.core.static import cell_contents
from unified_api.tracing.guards.arrays import ArrayContents


@final
class _MissingValue:
    """The class of `MISSING`, the result of a lookup that finds nothing or that raises."""


MISSING = _MissingValue()
# Immutable values, which are compared by value and not by identity.
PLAIN_TYPES = (int, float, complex, str, bytes, range, type(None), np.generic, np.dtype)
# Values with no Python state inside. A graph reads the values of a tensor or variable as it runs.
STATELESS_TYPES = (*PLAIN_TYPES, _MissingValue, Operand)
CONTAINER_TYPES = (tuple, list, dict, set, frozenset, collections.deque)

# The expressions that more than one file needs to know.
LENGTH = "len({parent})"
CELL_CONTENTS = "cell_contents({parent}.__closure__[{key}], MISSING)"
DICT_ITEM = "dict.get({parent}, {key}, MISSING)"
RANDOM_STATE = "random_state({parent})"
READ_ONLY_BYTES = "{parent}.tobytes()"
READ_ONLY_FLAG = "{parent}.flags.writeable"

# What the trace needs of a lookup's result.
Role: TypeAlias = Literal[
    "read",  # It must stay the same object, or an equal plain value.
    "equal",  # It is built anew each time, as a length is, and must stay equal under `==`.
    "unchecked",  # It needs no guard, and is there only as the parent of other lookups.
    "assigned",  # The function may set it, but does not read it.
    "random",  # It is the state of a random generator, which the trace must not advance.
]


@dataclass(eq=False, slots=True)
class TrackedValue:
    """A live value that the analysis has reached.

    Attributes:
        value: The object itself.
        label: How the user's code names it, for messages.
        in_cache_key: Whether it is a container in an argument's tree. The cache's key covers the
            structure and leaves of that tree, so lookups in it need no guards.
        is_constant: Whether it is a string or an integer that the code or the cache's key fixes, so
            that it selects the same item or attribute at every call.
    """

    value: Any
    label: str
    in_cache_key: bool = False
    is_constant: bool = False


@dataclass(eq=False, slots=True)
class Lookup:
    """One read of Python state, and the `result` that it gave before the trace.

    A lookup with no `parent` is a root: the call's arguments, or an object that is held directly.
    """

    parent: TrackedValue | None
    expression: str
    key: Any
    result: TrackedValue
    label: str
    role: Role

    def current_value(self) -> Any:
        """Repeat the lookup on the same parent."""
        return evaluate(self.expression, self.parent and self.parent.value, self.key)

    def matches(self, value: Any) -> bool:
        """Return whether the value counts as the same as the recorded result."""
        if self.role in ("equal", "random"):
            return bool(value == self.result.value)
        return is_same(value, self.result.value)


def evaluate(expression: str, parent: Any, key: Any = None) -> Any:
    """Return the value of a lookup's expression, or `MISSING` if it raises."""
    try:
        return _evaluator(expression)(parent, key)
    except Exception:
        return MISSING


def is_same(a: Any, b: Any) -> bool:
    """Return whether these are one object, or plain values that a trace could not tell apart."""
    return a is b or (isinstance(a, PLAIN_TYPES) and static_key(a) == static_key(b))


def is_traced(x: Any) -> bool:
    """Return whether `x` is a tensor of a trace, which has no values."""
    return isinstance(x, Tensor) and isinstance(x._data, Placeholder)


def _random_state(generator: Any) -> bytes:
    if type(generator).__module__.startswith("torch"):  # its pickles hold a memory address
        return pickle.dumps(generator.get_state().numpy())
    return pickle.dumps(generator)


def _attribute_names(namespace: dict[str, Any] | type) -> list[str]:
    """Return the names in a dict or a class, except `__special__` names, which Python may add."""
    names = namespace if isinstance(namespace, dict) else vars(namespace)
    return [name for name in names if name[:2] != "__"]


@final
class _AllItems:
    """All the items of a container, so that one guard can compare them with `is_same`."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = tuple(items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: Any) -> bool:
        a, b = self._items, other._items
        if len(a) != len(b):
            return False
        return all(map(operator.is_, a, b)) or all(map(is_same, a, b))  # `is_` is much quicker


_EXPRESSION_HELPERS = {
    "MISSING": MISSING,
    "AllItems": _AllItems,
    "ArrayContents": ArrayContents,
    "attribute_names": _attribute_names,
    "cell_contents": cell_contents,
    "is_same": is_same,
    "is_traced": is_traced,
    "random_state": _random_state,
    "referents": gc.get_referents,
}


def define_function(source: str, objects: dict[str, Any]) -> Callable[..., Any]:
    """Return the function `generated` that the source defines, with `objects` as its globals."""
    namespace = _EXPRESSION_HELPERS | objects
    exec(_compiled(source), namespace)
    # Popped, since a function that its own globals hold is freed only by the garbage collector.
    return namespace.pop("generated")  # type: ignore[return-value]


@functools.cache
def _evaluator(expression: str) -> Callable[..., Any]:
    body = expression.format(parent="parent", key="key")
    return define_function(f"def generated(parent, key): return {body}", {})


@functools.lru_cache(maxsize=32)  # the guards of a retrace nearly always have the same source
def _compiled(source: str) -> types.CodeType:
    return compile(source, "<unified_api guards>", "exec")
