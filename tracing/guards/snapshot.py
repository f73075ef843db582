"""The snapshot of the Python state that a trace may read.

The guards' analysis reads live objects only through `StateSnapshot`. Each method looks something up
as Python would, but without running the user's code, and records a `Lookup`: the parent, the
expression and the result. After the trace, those lookups show what the trace has changed, and they
become its guards.

The containers among a call's arguments need no guards, because the key of the graph cache already
describes them. Such a container is marked as `in_cache_key`.
"""

import collections
import os
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, final

import numpy as np

from unified_api.core import Cell
from unified_api.ops.tensor.conversion import is_array
from unified_api.tracing.guards.libraries import is_stateless
from unified_api.tracing.guards.lookups import (
    CELL_CONTENTS,
    CONTAINER_TYPES,
    DICT_ITEM,
    LENGTH,
    MISSING,
    PLAIN_TYPES,
    READ_ONLY_BYTES,
    READ_ONLY_FLAG,
    Lookup,
    Role,
    TrackedValue,
    evaluate,
    is_same,
)
from unified_api.tracing.guards.packages import has_type, is_library, is_trusted

# The analysis gives up here, since so many guards would take about a millisecond at each call.
MAX_LOOKUPS = 20_000
# The items of a longer container share one lookup if they can, which is quicker to check.
_MAX_SEPARATE_ITEMS = 64
# Comparing this many bytes takes about as long as reading an array's flags twice.
_SMALL_ARRAY_BYTES = 4096
_MAX_KEY_LABEL_LENGTH = 40

MAPPING_TYPES = (dict, types.MappingProxyType, type(os.environ))
_NAMED_TUPLE_FIELD = type(collections.namedtuple("_", "x").x)  # type: ignore[attr-defined]
_FIELD_DESCRIPTORS = (types.MemberDescriptorType, _NAMED_TUPLE_FIELD)

_ATTRIBUTE = "getattr({parent}, {key}, MISSING)"
_ARRAY_CONTENTS = "ArrayContents({parent})"


class TooMuchState(Exception):
    """The snapshot has grown past `MAX_LOOKUPS`."""


@final
class StateSnapshot:
    """The lookups that the analysis has made. Each comes after a lookup that gives its parent.

    `static_leaf_ids` has the ids of the arguments' leaves that are not tensors. The cache's key
    covers the containers above those leaves, but nothing inside them.
    """

    def __init__(self, static_leaf_ids: Collection[int]) -> None:
        self.lookups: dict[tuple[Any, ...], Lookup] = {}
        self._tracked: dict[tuple[int, bool], TrackedValue] = {}  # by id and `in_cache_key`
        self._static_leaf_ids = static_leaf_ids
        self._cost = 0

    # Roots, and lookups in general

    def root(self, value: Any, label: str = "") -> TrackedValue:
        """Return an object that the guards hold directly, and so need not look up."""
        identity = ("root", id(value))
        if identity not in self.lookups:
            result = self._track(value, label, in_cache_key=False)
            result.is_constant = type(value) in (str, int)
            self.lookups[identity] = Lookup(None, "{key}", value, result, label, "unchecked")
        return self.lookups[identity].result

    def arguments(self, name: str, value: Any) -> TrackedValue:
        """Return the root "args" or "kwargs", which the guards receive anew at each call."""
        result = self._track(value, "", in_cache_key=True)
        self.lookups["arguments", name] = Lookup(None, name, None, result, "", "unchecked")
        return result

    def read(
        self,
        parent: TrackedValue,
        expression: str,
        label: str,
        *,
        key: Any = None,
        role: Role = "read",
    ) -> TrackedValue:
        """Evaluate an expression in `{parent}` and `{key}`, record it, and return its result."""
        identity = (parent, expression, type(key), key)
        lookup = self.lookups.get(identity)
        if lookup is not None:
            if lookup.role == "assigned":  # the weakest role, which any other replaces
                lookup.role = role
            return lookup.result

        value = evaluate(expression, parent.value, key)
        is_leaf = id(value) in self._static_leaf_ids or has_type(value, type)
        in_cache_key = parent.in_cache_key and not is_leaf
        result = self._track(value, label, in_cache_key, has_identity=role != "equal")
        result.is_constant = parent.in_cache_key and type(value) is str
        if parent.in_cache_key:
            role = "unchecked"
        self.lookups[identity] = Lookup(parent, expression, key, result, label, role)
        if not parent.in_cache_key:
            self.charge(1)
        return result

    def read_if_repeatable(
        self, parent: TrackedValue, expression: str, label: str, *, key: Any = None
    ) -> TrackedValue | None:
        """Read an expression that runs a library's code, unless it raises or its result varies."""
        first = evaluate(expression, parent.value, key)
        second = evaluate(expression, parent.value, key)
        if first is MISSING or not is_same(first, second):
            return None
        return self.read(parent, expression, label, key=key)

    def charge(self, lookup_count: int) -> None:
        """Count some work toward `MAX_LOOKUPS`, and raise `TooMuchState` past that limit."""
        self._cost += lookup_count
        if self._cost > MAX_LOOKUPS:
            raise TooMuchState

    def _track(
        self, value: Any, label: str, in_cache_key: bool, has_identity: bool = True
    ) -> TrackedValue:
        """Wrap a value. An object with state has just one wrapper, so that it is analyzed once."""
        if in_cache_key and is_array(value):  # the function gets a traced tensor in its place
            return TrackedValue(None, label)
        if not has_identity or is_stateless(value):
            return TrackedValue(value, label)
        tracked = TrackedValue(value, label, in_cache_key)
        return self._tracked.setdefault((id(value), in_cache_key), tracked)

    # Containers

    def length(self, container: TrackedValue) -> None:
        """Record the length of a container, so that a guard checks it."""
        self.read(container, LENGTH, f"len({container.label})", role="equal")

    def item(
        self, container: TrackedValue, key: Any, label: str | None = None, role: Role = "read"
    ) -> TrackedValue:
        """Return an item of a built-in container, which is `MISSING` if there is no such key."""
        value = container.value
        expression = "{parent}[{key}]"
        if has_type(value, dict):
            if type(value) is not dict or key not in value:
                expression = DICT_ITEM
        elif has_type(value, MAPPING_TYPES):
            expression = "{parent}.get({key}, MISSING)"
        elif not -len(value) <= key < len(value):
            self.length(container)
            return self.root(MISSING)
        if label is None:
            shown = repr(key)[:_MAX_KEY_LABEL_LENGTH] if isinstance(key, PLAIN_TYPES) else "..."
            label = f"{container.label}[{shown}]"
        return self.read(container, expression, label, key=key, role=role)

    def items(self, container: TrackedValue) -> Iterator[TrackedValue]:
        """Read all that a built-in container holds, and yield the parts that may have state."""
        value = container.value
        if not container.in_cache_key:
            self.charge(len(value) // 2)  # items take time to check even when they share a lookup
        if has_type(value, MAPPING_TYPES):
            yield from self._keys_and_values(container)
        elif not self._read_in_bulk(container, "{parent}", value):
            self.length(container)
            if _is_builtin_sequence(value):
                yield from (self.item(container, index) for index in range(len(value)))
            elif value:
                yield from self.iterate(container, "{parent}")

    def _keys_and_values(self, mapping: TrackedValue) -> Iterator[TrackedValue]:
        """Read all of a mapping, and yield the keys and the values that may have state."""
        table = "{parent}"
        # A subclass may iterate over anything, as SciPy's `dok_matrix` does over its rows.
        if _dict_overrides(mapping.value, "__iter__"):
            table = "dict(dict.items({parent}))"
        label = f"the keys of {mapping.label}"
        keys = self.read(mapping, f"tuple({table})", label, role="equal").value
        yield from (self.root(x, mapping.label) for x in keys if not isinstance(x, PLAIN_TYPES))
        if not self._read_in_bulk(mapping, f"{table}.values()", keys):
            yield from (self.item(mapping, key) for key in keys)

    def iterate(self, parent: TrackedValue, expression: str) -> Iterator[TrackedValue]:
        """Yield the items of an expression that can be iterated over but not indexed."""
        self.read(parent, f"list(map(id, {expression}))", parent.label, role="equal")
        copy = self.read(parent, f"tuple({expression})", parent.label, role="unchecked")
        if not self._read_in_bulk(copy, "{parent}", copy.value):
            yield from (self.item(copy, index) for index in range(len(copy.value)))

    def _read_in_bulk(self, parent: TrackedValue, expression: str, members: Any) -> bool:
        """Try to cover all the items that an expression gives with one lookup; say if that worked.

        It works for a set or a long container whose items have no state of their own. `members` is
        the container, or a mapping's keys.
        """
        is_short = len(members) <= _MAX_SEPARATE_ITEMS and not isinstance(members, set | frozenset)
        if parent.in_cache_key or is_short:
            return False
        items = evaluate(expression, parent.value)
        # Each variable needs a lookup of its own, for its `trainable` flag.
        if not all(is_stateless(x) and not has_type(x, Cell) for x in items):
            return False
        self.read(parent, f"AllItems({expression})", f"{parent.label}[...]", role="equal")
        return True

    def guard_identity_of_containers(self) -> None:
        """Require each container to stay the same object, where an equal one would otherwise do."""
        for lookup in list(self.lookups.values()):
            if lookup.role == "read" and has_type(lookup.result.value, CONTAINER_TYPES):
                self.read(lookup.result, "id({parent})", lookup.label, role="equal")

    def environment(self, environ: Any, name: Any) -> None:
        """Read one variable of `os.environ` or `os.environb`, or all the names if given `None`."""
        mapping = self.root(environ, "os.environ")
        if name is None:
            self.read(mapping, "tuple({parent})", "the keys of os.environ", role="equal")
        else:
            self.item(mapping, name)

    # Arrays

    def array_contents(self, array: TrackedValue) -> None:
        """Keep a copy of an array that may be written to, to compare with at each call."""
        if (array, _ARRAY_CONTENTS, type(None), None) not in self.lookups:
            self.read(array, _ARRAY_CONTENTS, array.label, role="equal").value.copy_bytes()

    def read_only_array(self, array: TrackedValue) -> None:
        """Guard a NumPy array whose memory is read-only, at a cost that does not grow with it.

        Its owner can make it writable, change it and make it read-only again, and only comparing
        the contents shows that. So a small array is compared, and a large array is trusted for as
        long as each call finds its memory read-only.
        """
        label = array.label
        if type(array.value) is np.ndarray and array.value.nbytes <= _SMALL_ARRAY_BYTES:
            self.read(array, READ_ONLY_BYTES, label, role="equal")
            return
        owner = array
        while has_type(owner.value.base, np.ndarray):
            owner = self.read(owner, "{parent}.base", label, role="unchecked")
        self.read(owner, READ_ONLY_FLAG, label, role="equal")

    # Attributes

    def builtin_attribute(self, parent: TrackedValue, name: str) -> TrackedValue:
        """Return an attribute of a built-in object, such as a method's `__func__`."""
        return self.read(parent, _ATTRIBUTE, parent.label, key=name)

    def instance_dict(self, parent: TrackedValue) -> TrackedValue | None:
        """Return the `__dict__` of an instance or a module, if it has one."""
        if not isinstance(evaluate("{parent}.__dict__", parent.value), dict):
            return None
        return self.read(parent, "{parent}.__dict__", parent.label, role="unchecked")

    def own_attribute(self, parent: TrackedValue, name: str, role: Role = "read") -> TrackedValue:
        """Return an attribute that the object holds itself and does not inherit, or `MISSING`."""
        label = f"{parent.label}.{name}"
        instance_dict = self.instance_dict(parent)
        if has_type(parent.value, type):
            expression = "{parent}.__dict__.get({key}, MISSING)"
            return self.read(parent, expression, label, key=name, role=role)
        if is_stored_outside_dict(parent.value, name):
            return self.read(parent, _ATTRIBUTE, label, key=name, role=role)
        if instance_dict is None:
            return self.root(MISSING)
        return self.item(instance_dict, name, label, role)

    def class_attributes(self, parent: TrackedValue, name: str) -> Iterator[TrackedValue]:
        """Yield each definition of an attribute in the object's classes, the nearest first."""
        for cls in self._classes(parent):
            if not is_trusted(cls.value):
                definition = self.own_attribute(cls, name)
                if definition.value is not MISSING:
                    yield definition
            elif name in vars(cls.value):
                yield self.root(vars(cls.value)[name], name)

    def class_of(self, parent: TrackedValue) -> TrackedValue:
        """Return the class of an instance. Given a class, return that class itself."""
        if has_type(parent.value, type):
            return parent
        return self.read(parent, "type({parent})", type(parent.value).__name__)

    def user_classes(self, parent: TrackedValue) -> list[TrackedValue]:
        """Return the object's class and base classes, without those that libraries define."""
        return [cls for cls in self._classes(parent) if not is_library(cls.value)]

    def _classes(self, parent: TrackedValue) -> Iterator[TrackedValue]:
        """Yield the object's class and its base classes, in the order of attribute lookup."""
        cls = self.class_of(parent)
        yield cls
        for index, base in enumerate(cls.value.__mro__[1:], 1):
            if is_trusted(base):
                yield self.root(base, base.__name__)
            else:
                yield self.read(cls, "{parent}.__mro__[{key}]", base.__name__, key=index)

    # Functions

    def closure_variable(
        self, function: TrackedValue, index: int, name: str, role: Role = "read"
    ) -> TrackedValue:
        """Return what the cell with this index in a function's closure holds."""
        return self.read(function, CELL_CONTENTS, name, key=index, role=role)

    def defaults(
        self, function: TrackedValue, positional_names: Sequence[str]
    ) -> Iterator[tuple[str, TrackedValue]]:
        """Yield the name and the default value of each parameter that has a default."""
        count = len(function.value.__defaults__ or ())
        for from_end, name in zip(range(1, count + 1), reversed(positional_names)):
            yield name, self.item(self.builtin_attribute(function, "__defaults__"), -from_end, name)
        for name in function.value.__kwdefaults__ or ():
            yield name, self.item(self.builtin_attribute(function, "__kwdefaults__"), name, name)


def classes_of(value: Any) -> tuple[type, ...]:
    """Return the classes in which the attributes of an instance, or of a class, are looked up."""
    return (value if has_type(value, type) else type(value)).__mro__


def is_stored_outside_dict(instance: Any, name: str) -> bool:
    """Return whether an attribute is a plain field, as in `__slots__` or a named tuple."""
    definition = next(
        (vars(cls)[name] for cls in type(instance).__mro__ if name in vars(cls)), None
    )
    return isinstance(definition, _FIELD_DESCRIPTORS) or name in ("__dict__", "__self__")


def can_read_item(container: Any, key: Any) -> bool:
    """Return whether the key is known, and `container[key]` would run none of the user's code."""
    if has_type(container, MAPPING_TYPES):
        return key is not MISSING and not _dict_overrides(container, "__getitem__")
    return _is_builtin_sequence(container) and type(key) is int


def _is_builtin_sequence(value: Any) -> bool:
    """Return whether the value is indexed by the code of `tuple` or `list`."""
    return getattr(type(value), "__getitem__", None) in (tuple.__getitem__, list.__getitem__)


def _dict_overrides(value: Any, method_name: str) -> bool:
    """Return whether the value is a dict whose class defines that method in Python."""
    if not has_type(value, dict):
        return False
    method = getattr(type(value), method_name)
    return not isinstance(method, types.MethodDescriptorType | types.WrapperDescriptorType)
