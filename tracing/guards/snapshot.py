"""Looking things up as Python would, without running the user's code, and noting each slot."""

import collections
import os
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from unified_api.core import Cell
from unified_api.ops.tensor.conversion import is_array
from unified_api.tracing.guards.libraries import is_atom
from unified_api.tracing.guards.lookups import CONTAINERS, MISSING, PLAIN, Place, Slot, look, same
from unified_api.tracing.guards.packages import is_a, is_library, is_trusted

MOST_SLOTS = 20_000
_SMALL_ARRAY_BYTES = 4096
_FEW_ITEMS = 64  # up to this many, each item of a container has a slot of its own

MAPPINGS = (dict, types.MappingProxyType, type(os.environ))
_STORED = (types.MemberDescriptorType, type(collections.namedtuple("_", "x").x))  # type: ignore[attr-defined]


class Bound(NamedTuple):
    """A function, or another descriptor, that was found on the class of an instance."""

    function: Place
    instance: Place


class TooMuchState(Exception):
    """The walk has passed its bound."""


@final
class Heap:
    """The slots that have been read, in an order in which each comes after one for its holder."""

    def __init__(self, static_leaves: Collection[int]) -> None:
        self.slots: dict[tuple[Any, ...], Slot] = {}
        self._places: dict[tuple[int, bool], Place] = {}
        self._static_leaves, self._count = static_leaves, 0

    def read(self, holder: Place, read: str, key: Any, label: str, role: Any = "read") -> Place:
        slot = self.slots.get(identity := (holder, read, type(key), key))
        if slot is None:
            value = look(read, holder, key)
            is_leaf = id(value) in self._static_leaves or is_a(value, type)
            place = self._place(value, label, holder.in_key and not is_leaf, role != "equal")
            place.is_constant = holder.in_key and type(value) is str
            role = "given" if holder.in_key else role
            slot = self.slots[identity] = Slot(holder, read, key, place, label, role)
            self.spend(not holder.in_key)
        elif slot.role == "assigned":
            slot.role = role
        return slot.place

    def part(self, holder: Place, name: str) -> Place:
        """An attribute of a built-in object, such as a method's function."""
        return self.read(holder, "getattr({h}, {k}, missing)", name, holder.label)

    def cell(self, f: Place, index: int, name: str, role: str = "read") -> Place:
        return self.read(f, "cell_contents({h}.__closure__[{k}], missing)", index, name, role)

    def length(self, holder: Place) -> None:
        self.read(holder, "len({h})", None, f"len({holder.label})", "equal")

    def contents(self, holder: Place) -> None:
        """The values of an array."""
        if (holder, "Contents({h})", type(None), None) not in self.slots:
            self.read(holder, "Contents({h})", None, holder.label, "equal").value.kept()

    def read_only_array(self, array: Place) -> None:
        label = array.label
        if type(array.value) is np.ndarray and array.value.nbytes <= _SMALL_ARRAY_BYTES:
            self.read(array, "{h}.tobytes()", None, label, "equal")
            return
        while is_a(array.value.base, np.ndarray):
            array = self.read(array, "{h}.base", None, label, "given")
        self.read(array, "{h}.flags.writeable", None, label, "equal")

    def environment(self, environ: Any, key: Any) -> None:
        holder = self.given(environ, "os.environ")
        if key is None:
            self.read(holder, "tuple({h})", None, "the keys of os.environ", "equal")
        else:
            self.item(holder, key)

    def listed(self, holder: Place, read: str) -> Iterator[Place]:
        """The objects that an expression lists anew at each look."""
        self.read(holder, f"list(map(id, {read}))", None, holder.label, "equal")
        copy = self.read(holder, f"tuple({read})", None, holder.label, "given")
        if not self._at_once(copy, "{h}", copy.value):
            yield from (self.item(copy, i) for i in range(len(copy.value)))

    def computed(self, holder: Place, read: str, key: Any, label: str) -> Place | None:
        """What a library's code gives, if that is the same each time."""
        first, second = look(read, holder, key), look(read, holder, key)
        is_steady = first is not MISSING and same(first, second)
        return self.read(holder, read, key, label) if is_steady else None

    def identify_containers(self) -> None:
        """Otherwise one container may stand for another that holds the same."""
        for slot in list(self.slots.values()):
            if slot.role == "read" and is_a(slot.place.value, CONTAINERS):
                self.read(slot.place, "id({h})", None, slot.label, "equal")

    def given(self, value: Any, label: str, read: str = "{k}") -> Place:
        """A root: a constant, or with another `read`, the arguments of the call."""
        if (identity := (read, id(value))) not in self.slots:
            place = self._place(value, label, in_key=read != "{k}")
            place.is_constant = type(value) in (str, int)
            key = value if read == "{k}" else None
            self.slots[identity] = Slot(None, read, key, place, label, "given")
        return self.slots[identity].place

    def spend(self, slots: int) -> None:
        self._count += slots
        if self._count > MOST_SLOTS:
            raise TooMuchState

    def _place(self, value: Any, label: str, in_key: bool, shared: bool = True) -> Place:
        if in_key and is_array(value):  # the function gets a traced tensor
            return Place(None, label)
        if not shared or is_atom(value):
            return Place(value, label)
        return self._places.setdefault((id(value), in_key), Place(value, label, in_key))

    def item(self, holder: Place, key: Any, label: str | None = None, role: str = "read") -> Place:
        """Of a built-in container. A key that it lacks gives `MISSING`."""
        value, read = holder.value, "{h}[{k}]"
        if is_a(value, dict):
            if type(value) is not dict or key not in value:
                read = "dict.get({h}, {k}, missing)"
        elif is_a(value, MAPPINGS):
            read = "{h}.get({k}, missing)"
        elif not -len(value) <= key < len(value):
            self.length(holder)
            return self.given(MISSING, "")
        shown = repr(key)[:40] if isinstance(key, PLAIN) else "..."
        label = f"{holder.label}[{shown}]" if label is None else label
        return self.read(holder, read, key, label, role)

    def items(self, holder: Place) -> Iterator[Place]:
        """All that a built-in container holds, a mapping's keys included."""
        value, label = holder.value, holder.label
        self.spend(len(value) // 2 * (not holder.in_key))
        if is_a(value, MAPPINGS):
            # A subclass may iterate over anything, as SciPy's `dok_matrix` does over its rows.
            is_overridden = is_a(value, dict) and _is_python(type(value).__iter__)
            table = "dict(dict.items({h}))" if is_overridden else "{h}"
            keys = self.read(holder, f"tuple({table})", None, f"the keys of {label}", "equal")
            yield from (self.given(key, label) for key in keys.value if not isinstance(key, PLAIN))
            if not self._at_once(holder, f"{table}.values()", keys.value):
                yield from (self.item(holder, key) for key in keys.value)
        elif not self._at_once(holder, "{h}", value):
            self.length(holder)
            if is_indexed(value):
                yield from (self.item(holder, i) for i in range(len(value)))
            elif value:
                yield from self.listed(holder, "{h}")

    def _at_once(self, holder: Place, read: str, value: Any) -> bool:
        """One slot serves for a set or a long container of what has no state of its own."""
        if holder.in_key or (len(value) <= _FEW_ITEMS and not isinstance(value, set | frozenset)):
            return False
        if not all(is_atom(x) and not is_a(x, Cell) for x in look(read, holder, None)):
            return False
        self.read(holder, f"Items({read})", None, f"{holder.label}[...]", "equal")
        return True

    def namespace(self, holder: Place) -> Place | None:
        """The dict of an instance's or a module's own attributes."""
        if not isinstance(look("{h}.__dict__", holder, None), dict):
            return None
        return self.read(holder, "{h}.__dict__", None, holder.label, "given")

    def own(self, holder: Place, name: str, role: str = "read") -> Place:
        """An attribute that the object itself holds, or `MISSING`."""
        label, namespace = f"{holder.label}.{name}", self.namespace(holder)
        if is_a(holder.value, type):
            return self.read(holder, "{h}.__dict__.get({k}, missing)", name, label, role)
        if is_stored(holder.value, name):
            return self.read(holder, "getattr({h}, {k}, missing)", name, label, role)
        return self.item(namespace, name, label, role) if namespace else self.given(MISSING, "")

    def inherited(self, holder: Place, name: str) -> Iterator[Place]:
        """The definitions of an attribute in the holder's classes, nearest first."""
        for place in self._bases(holder):
            if not is_trusted(place.value):
                if (found := self.own(place, name)).value is not MISSING:
                    yield found
            elif name in vars(place.value):
                yield self.given(vars(place.value)[name], name)

    def user_classes(self, holder: Place) -> list[Place]:
        return [place for place in self._bases(holder) if not is_library(place.value)]

    def _bases(self, holder: Place) -> Iterator[Place]:
        yield (cls := self.class_of(holder))
        for index, base in enumerate(cls.value.__mro__[1:], 1):
            if is_trusted(base):
                yield self.given(base, base.__name__)
            else:
                yield self.read(cls, "{h}.__mro__[{k}]", index, base.__name__)

    def classes(self, holder: Place) -> tuple[type, ...]:
        value = holder.value
        return (value if is_a(value, type) else type(value)).__mro__

    def defaults(self, f: Place, positional: Sequence[str]) -> Iterator[tuple[str, Place]]:
        """The default of each of a function's parameters that has one."""
        for index, name in zip(range(len(f.value.__defaults__ or ())), positional[::-1]):
            yield name, self.item(self.part(f, "__defaults__"), -1 - index, name)
        for name in f.value.__kwdefaults__ or ():
            yield name, self.item(self.part(f, "__kwdefaults__"), name, name)

    def class_of(self, holder: Place) -> Place:
        if is_a(holder.value, type):
            return holder
        return self.read(holder, "type({h})", None, type(holder.value).__name__)


def is_stored(instance: Any, name: str) -> bool:
    """Whether it keeps that attribute outside its dict, as slots and named tuples do."""
    found = next((vars(c)[name] for c in type(instance).__mro__ if name in vars(c)), None)
    return isinstance(found, _STORED) or name in ("__dict__", "__self__")


def has_item(container: Any, key: Any) -> bool:
    """Whether the key is known, and looking it up runs no code."""
    if is_a(container, MAPPINGS):
        is_overridden = is_a(container, dict) and _is_python(type(container).__getitem__)
        return key is not MISSING and not is_overridden
    return is_indexed(container) and type(key) is int


def is_indexed(value: Any) -> bool:
    """Whether it is a built-in sequence, whose `[]` runs no code of the user's."""
    return getattr(type(value), "__getitem__", None) in (tuple.__getitem__, list.__getitem__)


def _is_python(method: Any) -> bool:
    return not isinstance(method, types.MethodDescriptorType | types.WrapperDescriptorType)
