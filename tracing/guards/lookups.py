"""Slots of Python state, and the generated function that checks them all before each call.

That function finds every slot anew from the roots, so it need keep no object alive. Its source
holds only names that are made here. Keys and values reach it as objects.
"""

import collections
import functools
import gc
import operator
import pickle
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, final

import numpy as np

from unified_api.core import Operand, Placeholder, Tensor
from unified_api.core.equality import static_key
from unified_api.core.static import cell_contents
from unified_api.tracing.guards.arrays import Contents

Check: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], str | None]


@final
class _Missing:
    """The value of a slot that is not there."""


MISSING = _Missing()
PLAIN = (int, float, complex, str, bytes, range, type(None), np.generic, np.dtype)
ATOMS = (*PLAIN, _Missing, Operand)  # with no Python state inside
_LASTING = (types.CodeType, types.ModuleType)  # which need not be held weakly
CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque)


@dataclass(eq=False, slots=True)
class Place:
    """A value that a walk has come to. One that is `in_key` is part of an argument's tree."""

    value: Any
    label: str
    in_key: bool = False
    is_constant: bool = False  # a string or an integer that the code or the key fixes


@dataclass(eq=False, slots=True)
class Slot:
    """Where a value was found: `read` is an expression in the holder, `{h}`, and the key, `{k}`."""

    holder: Place | None
    read: str
    key: Any
    place: Place
    label: str
    role: Literal[
        "read",  # the trace holds only while the value stays
        "equal",  # the same, but it is made anew at each look, and compared with `==`
        "given",  # it cannot differ, and only leads to other slots
        "assigned",  # the function may set it, but does not read it
        "random",  # the state of a generator, from which the function may draw
    ]

    def now(self) -> Any:
        return look(self.read, self.holder, self.key)

    def holds(self, value: Any) -> bool:
        then = self.place.value
        return bool(value == then) if self.role in ("equal", "random") else same(value, then)


def look(read: str, holder: Place | None, key: Any) -> Any:
    try:
        return _reader(read)(holder and holder.value, key)
    except Exception:  # as the generated check does
        return MISSING


def is_traced(x: Any) -> bool:
    return isinstance(x, Tensor) and isinstance(x._data, Placeholder)


@final
class Guards:
    """`broken(args, kwargs)` names the first of the slots that has changed, if any has.

    `arrays` has the name and the bytes of each array whose contents that compares.
    """

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._objects: dict[str, Any] = {}
        self._names: dict[Place, str] = {}
        slots = _needed(slots)
        self.arrays = {
            x.label: len(x.place.value) for x in slots if type(x.place.value) is Contents
        }
        self._read_only = [
            (weakref.ref(x.holder.value), x.read, x.place.value)
            for x in slots
            if x.holder and x.read in ("{h}.tobytes()", "{h}.flags.writeable")
        ]
        holders = {slot.holder for slot in slots}
        self._lines = [
            line
            for number, slot in enumerate(slots)
            if slot.holder is None or slot.holder in self._names
            for line in self._test(slot, number, slot.place in holders)
        ]
        del self._names

    def has_reopened_array(self) -> bool:
        for reference, read, then in self._read_only:
            if (array := reference()) is not None and _reader(read)(array, None) != then:
                return True
        return False

    def broken(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """This compiles what takes its place, which a function that is called once never needs."""
        lines = [f"    {line}" for line in self._lines]
        source = ["def check(args, kwargs):", "  try:", *lines, "    return None"]
        source += ["  except Exception:", "    return 'the layout of some state'"]
        check: Check = _defined("\n".join(source), self._objects)
        vars(self)["broken"] = check
        return check(args, kwargs)

    def _test(self, slot: Slot, n: int, is_holder: bool) -> Iterable[str]:
        place, then = slot.place, slot.place.value
        holder = slot.holder and self._names[slot.holder]
        now = slot.read.format(h=holder, k=f"k{n}")
        self._objects |= {f"k{n}": slot.key, f"label{n}": slot.label}
        if then is MISSING and slot.role != "given" and slot.read.startswith("dict.get"):
            test = f"k{n} in {holder}"  # the same, in a third of the time
        elif place in self._names:
            test = f"{now} is not {self._names[place]}" if slot.role != "given" else ""
        else:
            if is_holder:
                self._names[place] = f"v{n}"
                yield f"v{n} = {now}"
            test, self._objects[f"then{n}"] = _comparison(slot, then, is_holder)
            test = test.format(now=f"v{n}" if is_holder else now, then=f"then{n}")
        if test:
            yield f"if {test}: return label{n}"


def _comparison(slot: Slot, then: Any, is_holder: bool) -> tuple[str, Any]:
    """An expression that is true if the value has changed, and what it compares with."""
    if slot.role == "given":
        return "", None
    if slot.role == "equal":
        return "{now} != {then}", then
    if isinstance(then, PLAIN):
        return "{now} is not {then} and not same({now}, {then})", then
    if issubclass(type(then), CONTAINERS):  # what is read of it has slots of its own
        return "type({now}) is not {then}", type(then)
    if is_traced(then):  # left there by a trace, and of no use to any other
        return "not is_traced({now})", None
    if isinstance(then, (*ATOMS, *_LASTING)) or not type(then).__weakrefoffset__:
        return "{now} is not {then}", then
    # A dead reference gives `None`, which fails the slots of a holder in any case.
    test = "{now} is not {then}()" if is_holder else "(x := {now}) is not {then}() or x is None"
    return test, weakref.ref(then)


def _needed(slots: Sequence[Slot]) -> list[Slot]:
    """Without those that are given and lead to no other."""
    wanted: set[Place | None] = set()
    while True:
        needed = [slot for slot in slots if slot.role != "given" or slot.place in wanted]
        reached = {place for slot in needed for place in (slot.holder, slot.place)}
        if reached <= wanted:
            return needed
        wanted = reached


def same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, PLAIN) and static_key(a) == static_key(b))


def _random_state(generator: Any) -> bytes:
    is_torchs = type(generator).__module__.startswith("torch")  # whose pickles hold an address
    return pickle.dumps(generator.get_state().numpy() if is_torchs else generator)


def _names(namespace: dict[str, Any] | type) -> list[str]:
    """Without the special ones, which Python adds to a class as it pleases."""
    names = namespace if isinstance(namespace, dict) else vars(namespace)
    return [name for name in names if name[:2] != "__"]


class Items:
    """The items of a long container, which equal others only if they are the same objects."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = tuple(items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: Any) -> bool:
        a, b = self._items, other._items
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))


_HELPERS = {
    "missing": MISSING,
    "same": same,
    "is_traced": is_traced,
    "Contents": Contents,
    "referents": gc.get_referents,
    "cell_contents": cell_contents,
    "dumps": _random_state,
    "Items": Items,
    "names": _names,
}


@functools.cache
def _reader(read: str) -> Callable[..., Any]:
    return _defined(f"def check(h, k): return {read.format(h='h', k='k')}", {})


def _defined(source: str, objects: dict[str, Any]) -> Callable[..., Any]:
    namespace = _HELPERS | objects
    exec(_code(source), namespace)
    return namespace.pop("check")  # type: ignore[return-value]


@functools.lru_cache(maxsize=32)  # a retrace nearly always has the same source
def _code(source: str) -> Any:
    return compile(source, "<unified_api guards>", "exec")
