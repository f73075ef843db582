"""Following chains through objects, and all that may be read of an object that has escaped.

A chain from a known root, such as `self.optimizer.step`, reads just the slots along it. Any other
is *loose*: its root may be any object that has escaped, so it is followed from each of those.
"""

import collections
import contextvars
import functools
import importlib.util
import io
import string
import sys
import types
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from unified_api.core.trees import is_registered
from unified_api.ops.variable import Variable
from unified_api.tracing.guards import libraries
from unified_api.tracing.guards.arrays import MOST_BYTES, as_array, distinct_items
from unified_api.tracing.guards.bytecode import ANY_ATTRIBUTE, Step
from unified_api.tracing.guards.libraries import is_atom
from unified_api.tracing.guards.lookups import CONTAINERS, MISSING, Place
from unified_api.tracing.guards.observer import Observer, is_compiled_reader, is_handle
from unified_api.tracing.guards.packages import (
    is_a,
    is_library,
    is_trusted,
    package_of,
    user_defines,
)
from unified_api.tracing.guards.snapshot import MAPPINGS, Bound, Heap, has_item, is_stored

Found: TypeAlias = Place | Bound | None  # `None` is a value that is not known
Steps: TypeAlias = tuple[Step, ...]
Named: TypeAlias = tuple[tuple[str, Found], ...]

_LIFE_CYCLE = frozenset(  # the special methods that no model calls on an object that exists
    """__init__ __new__ __post_init__ __init_subclass__ __del__ __repr__ __reduce__ __reduce_ex__
    __getstate__ __setstate__""".split()  # noqa: SIM905
)


class Objects(ABC):
    """Reads into the heap what may be read. `unwatched` gets what no slot can stand for."""

    def __init__(self, heap: Heap, strings: set[str], observer: Observer) -> None:
        self.unwatched: list[Place] = []
        self._heap, self._strings, self._observer = heap, strings, observer
        self._tasks: collections.deque[tuple[Any, ...]] = collections.deque()
        self._done: set[tuple[Any, ...]] = set()
        self._escaped: dict[Place, frozenset[str]] = {}  # each object, and its attributes
        self._loose: dict[str, list[Steps]] = {}  # by their first attribute
        self._optional = {ANY_ATTRIBUTE[1]}  # the attributes whose absence may matter
        self._searched: dict[Place, None] = {}  # for attributes whose names are computed
        self._in_installed_code = False  # as it is once the trace has begun
        self._assigned: set[Any] = set()
        self._clock_word: Place | None = None
        self._parses_dates = False
        self._tails: dict[Any, dict[Steps, None]] = collections.defaultdict(dict)  # after each name

    @abstractmethod
    def _call(
        self, f: Found, args: tuple[Found, ...], kwargs: Named, complete: bool = True
    ) -> None:
        """Follow a call. Unless `complete`, it may have more arguments."""

    @abstractmethod
    def _meet_installed(self, f: Place) -> None:
        """Note a function of an installed package, whose code is read if the trace calls it."""

    def _later(self, *task: Any) -> None:
        if task not in self._done:
            self._done.add(task)
            self._tasks.append(task)

    def _finish(self) -> None:
        while self._tasks:
            while self._tasks:
                task, *arguments = self._tasks.popleft()
                task(*arguments)
            for name in list(filter(self._may_hold_anything, self._tails)):
                for steps in self._tails.pop(name):
                    self._later(self._follow_unrooted, steps)
            for place in () if self._in_installed_code else self._searched:
                self._search(place)

    def _follow(self, found: Found, steps: Steps) -> Found:
        for index, (kind, key) in enumerate(steps):
            if type(found) is not Place:
                self._escape(found)
                self._later(self._follow_unrooted, steps[index:])
                return None
            if rest := steps[index + 1 :]:
                self._tails[key][rest] = None
            if is_atom(found.value):
                self._escape(found)
                return None
            found = self._attribute(found, key) if kind == "." else self._item(found, kind, key)
        return found

    def _item(self, holder: Place, kind: str, key: Any) -> Found:
        heap, value = self._heap, holder.value
        if has_item(value, key) and (kind == "[]" or type(value) in MAPPINGS):
            found = heap.item(holder, key)
            if found.value is not MISSING or not hasattr(type(value), "__missing__"):
                return found
        elif kind == "[]" and type(key) is str and libraries.is_mapping(value):
            label = f"{holder.label}[{key!r}]"
            if computed := heap.computed(holder, "{h}[{k}]", key, label):
                return computed
        self._escape(holder)
        return None

    def _attribute(self, holder: Place, name: str) -> Found:
        heap, value, label = self._heap, holder.value, f"{holder.label}.{name}"
        if is_a(value, types.ModuleType | type) and is_trusted(value):
            return self._trusted_attribute(holder, name, label)
        if name == "__class__":
            return heap.class_of(holder)
        if is_a(value, np.ndarray) and name in ("shape", "ndim", "size", "dtype"):
            heap.read(holder, "getattr({h}, {k})", name, label, "equal")
            self._parses_dates |= name == "dtype" and libraries.parses_dates(value)
            return None
        if name == ANY_ATTRIBUTE[1] or (name == "__dict__" and is_a(value, type)):
            if self._in_installed_code:
                self._later(self._read_data, holder)
            else:
                self._searched[holder] = None
        elif is_stored(value, name):
            return heap.own(holder, name)
        elif not user_defines(value, "__getattribute__"):
            inherited = next(heap.inherited(holder, name), None)
            kind = type(inherited and inherited.value)
            # The copy that is made of an argument's tree has none of its cached properties.
            hidden = hasattr(kind, "__get__" if holder.in_key else "__set__")
            own = None if hidden or is_a(value, type) else heap.own(holder, name)
            if own and own.value is not MISSING:
                return own
            if inherited and not (
                kind is property and libraries.is_plain_function(inherited.value.fget)
            ):
                return self._bind(inherited, holder)
            return self._computed(holder, name, label, lacking=inherited is None)
        self._escape(holder)
        return None

    def _trusted_attribute(self, holder: Place, name: str, label: str) -> Found:
        """Of a trusted module or class. Only a module's may change, and ours do not."""
        heap, value = self._heap, holder.value
        if is_a(value, type):
            definitions = [vars(cls)[name] for cls in value.__mro__ if name in vars(cls)]
            found: Any = definitions[0] if definitions else None
            found = found.__func__ if is_a(found, classmethod) else found
            return heap.given(found if callable(found) else None, label)
        if package_of(value) == "unified_api":
            return heap.given(getattr(value, name, None), label)
        if value is sys and name in ("stdout", "stderr"):  # what they count or buffer is no input
            heap.own(holder, name)
            return None
        if name not in vars(value) and _is_a_submodule(value, name):
            getattr(value, name, None)  # which imports it, as for `np.random`
        return heap.own(holder, name)

    def _computed(self, holder: Place, name: str, label: str, lacking: bool) -> Found:
        """What `__getattr__`, a metaclass or a library's property makes of an attribute."""
        heap, value = self._heap, holder.value
        hook = next(heap.inherited(holder, "__getattr__"), None) if lacking else None
        if is_a(value, type):
            self._escape(None if is_library(type(value)) else holder)
            self._later(self._follow_unrooted, ((".", name),))
        elif hook and is_a(hook.value, types.FunctionType) and not is_library(hook.value):
            self._later(self._call, hook, (holder, heap.given(name, "")), ())
        elif hook or not lacking or is_a(value, types.ModuleType):
            opaque = libraries.is_any_array(value) or libraries.makes_attributes(value)
            if not opaque and (found := heap.computed(holder, "getattr({h}, {k})", name, label)):
                return found
            self._escape(holder)
        return None

    def _bind(self, definition: Place, holder: Place) -> Found:
        """What an attribute that a class defines is, when it is taken from the holder."""
        heap, value = self._heap, definition.value
        if is_a(value, staticmethod):
            return heap.part(definition, "__func__")
        if is_a(value, classmethod):
            return Bound(heap.part(definition, "__func__"), heap.class_of(holder))
        built_in = is_library(type(value))
        if not hasattr(type(value), "__get__") or (built_in and is_a(holder.value, type)):
            return definition
        if built_in and callable(value):
            return Bound(definition, holder)
        if is_a(value, property | functools.cached_property):
            getter = heap.part(definition, "fget" if is_a(value, property) else "func")
            self._later(self._call, getter, (holder,), ())
        else:
            self._escape(definition, holder)
        return None

    def _escape(self, *values: Found) -> None:
        for x in values:
            if type(x) is Place:
                self._parses_dates |= libraries.parses_dates(x.value)
                if libraries.is_clock_word(x.value):
                    self._clock_word = Place(x.value, repr(x.value))
            if type(x) is Bound:
                self._later(self._call, x, (), (), False)
            elif type(x) is Place and type(x.value) is str:
                self._strings.add(x.value)
            elif type(x) is Place and is_a(x.value, Variable) and x.value.spec.inexact:
                variable = self._heap.given(x.value, x.label)
                self._heap.read(variable, "{h}.trainable", None, f"{x.label}.trainable", "equal")
            if type(x) is Place and is_compiled_reader(x.value):
                self.unwatched.append(x)  # compiled code such as `map` may call it, unobserved
            elif type(x) is Place and not is_atom(x.value):
                self._later(self._open, x)

    def _open(self, place: Place) -> None:
        """Anything may be done with this value, by a library too."""
        heap, value = self._heap, place.value
        if value is sys.modules or libraries.is_frozen(value):
            return
        self._open_library(place)
        if type(value) is np.ndarray or is_a(value, io.IOBase):
            return
        if libraries.is_plain_function(value) and (not is_a(value, type) or is_trusted(value)):
            return
        if is_a(value, (*CONTAINERS, *MAPPINGS)):
            self._escape(*heap.items(place))
            names = dict.keys(value) if is_a(value, dict) else value
            self._strings.update(x for x in names if type(x) is str)
            if type(value) in CONTAINERS:
                return
        elif is_a(value, types.FunctionType) and not is_library(value):
            self._later(self._call, place, (), (), False)
        self._later(self._share, place)
        classes = heap.classes(place)
        for name in _called_unasked(classes) - (set() if is_a(value, type) else _LIFE_CYCLE):
            self._escape(*[self._bind(method, place) for method in heap.inherited(place, name)])
        if is_a(value, type):
            self._escape(None if is_library(type(value)) else heap.part(place, "__class__"))
        elif libraries.is_record(value):
            self._escape(*[heap.own(place, name) for name in libraries.fields_of(value)])
        if libraries.is_record(value) or user_defines(value, "__getattribute__"):
            self._escape(heap.namespace(place))
        elif any(map(is_library, classes[:-1])) and not is_a(value, types.ModuleType | type):
            self._escape(*[heap.own(place, name) for name in libraries.insides(value)])

    def _share(self, place: Place) -> None:
        """The user's code may take any attribute of this value."""
        own = self._heap.namespace(place)
        is_plain = is_a(place.value, types.FunctionType | types.ModuleType)
        inherited = () if is_plain else map(vars, self._heap.classes(place))
        names = self._escaped[place] = frozenset(own.value if own else ()).union(*inherited)
        wanted = self._loose.keys() if libraries.has_hook(place.value) else names | self._optional
        for name in sorted(wanted & self._loose.keys()):
            for steps in self._loose[name]:
                self._later(self._try, place, steps)

    def _open_library(self, place: Place) -> None:
        """The state that a library's object may have, other than in its attributes."""
        heap, value, label = self._heap, place.value, place.label
        for package in self._observer.meet(value) & libraries.HIDDEN_SETTINGS.keys():
            module = heap.given(sys.modules[package], package)
            heap.read(module, libraries.HIDDEN_SETTINGS[package], None, f"{package}'s settings")
        if libraries.is_any_array(value):
            self._open_array(place)
        elif libraries.is_inscrutable(value) or (is_handle(value) and not is_a(value, io.IOBase)):
            self.unwatched.append(place)
        elif libraries.is_view(value):
            self._escape(*heap.listed(place, "referents({h})"))
        elif libraries.makes_attributes(value):
            result = heap.read(place, "{h}.return_value", None, f"{label}.return_value")
            self._escape(None if libraries.makes_attributes(result.value) else result)
        elif value is chr:
            self._strings.update(string.ascii_lowercase)
        elif libraries.is_generator(value):
            heap.read(place, "dumps({h})", None, label, "random")
        elif type(value) is contextvars.ContextVar:
            self._escape(heap.read(place, "{h}.get(missing)", None, label))
        elif is_a(value, weakref.ref):
            self._escape(heap.read(place, "{h}()", None, label))
        elif value is vars:
            self._later(self._follow_unrooted, ((".", "__dict__"),))
        elif libraries.finds_attributes(value):
            self._strings.add(repr(value))  # in which a getter shows its names
            self._later(self._follow_unrooted, (ANY_ATTRIBUTE,))
        elif is_a(value, types.FunctionType) and is_library(value):
            self._escape(*[heap.cell(place, i, label) for i in libraries.cells_of_users(value)])
            if not is_trusted(value):
                self._meet_installed(place)

    def _open_array(self, place: Place) -> None:
        heap, value = self._heap, place.value
        try:
            array = distinct_items(as_array(value))
        except (TypeError, ValueError, RuntimeError):
            self.unwatched.append(place)
            return
        if array.dtype == object and is_a(value, np.ndarray):
            self._escape(*heap.listed(place, "{h}.flat"))
        elif array.dtype.names and array.dtype.hasobject:
            self.unwatched.append(place)
        if not libraries.can_change(value):
            if is_a(value, np.ndarray):
                heap.read_only_array(place)
        elif array.nbytes > MOST_BYTES:
            self.unwatched.append(place)
        else:
            heap.contents(place)

    def _follow_unrooted(self, steps: Steps) -> None:
        """Follow a chain from every object that has escaped, or will."""
        while steps and steps[0][0] != ".":  # the items of what has escaped have escaped
            steps = steps[1:]
        if steps:
            self._loose.setdefault(name := steps[0][1], []).append(steps)
            self._tails[name][steps[1:]] = None
            for place, names in self._escaped.items():
                if name in names or name in self._optional or libraries.has_hook(place.value):
                    self._later(self._try, place, steps)

    def _may_lack(self, name: str) -> None:
        self._optional.add(name)
        for steps in self._loose.pop(name, ()):
            self._follow_unrooted(steps)

    def _may_hold_anything(self, name: Any) -> bool:
        """Whether the call may put a value under this name, in an old object or a new one."""
        if name in self._assigned or name not in self._loose:
            return name in self._assigned
        holders = [place.value for place, names in self._escaped.items() if name in names]
        known = holders and not any(is_a(x, type) for x in holders)
        return not known or name in libraries.INSIDES or any(name in x for x in self._strings)

    def _try(self, place: Place, steps: Steps) -> None:
        self._escape(self._follow(place, steps))
        for hidden in list(self._heap.inherited(place, steps[0][1]))[1:]:  # which `super` finds
            self._escape(self._follow(self._bind(hidden, place), steps[1:]))

    def _read_data(self, place: Place) -> None:
        """An installed package that computes an attribute's name may be reading any setting."""
        own = getattr(place.value, "__dict__", {})
        names = [name for name, x in own.items() if name[:2] != "__" and libraries.is_data(x)]
        self._escape(*[self._heap.own(place, name) for name in names])

    def _search(self, place: Place) -> None:
        """A computed name is made of strings that the code can reach, as `f"layer{i}"` is."""
        heap = self._heap
        for holder in filter(None, [heap.namespace(place), *heap.user_classes(place)]):
            heap.read(holder, "names({h})", None, f"the attributes of {holder.label}", "equal")
        parts = [part.lower() for part in self._strings if part.strip("_")]
        for name in sorted(self._escaped.get(place, ())):
            lower = name.lower()
            fits = name.isdigit() or any(x in lower or lower in x for x in parts)
            if fits and not name.startswith("__"):
                self._later(self._try, place, ((".", name),))


def _is_a_submodule(module: types.ModuleType, name: str) -> bool:
    is_a_package = "__path__" in vars(module)
    return is_a_package and importlib.util.find_spec(f"{module.__name__}.{name}") is not None


def _called_unasked(classes: Sequence[type]) -> set[str]:
    """The user's methods that no code need name: special ones, and overrides of a library's."""
    overridden = {name for cls in classes if is_library(cls) for name in vars(cls)}
    members = [item for cls in classes if not is_library(cls) for item in vars(cls).items()]
    found = {key for key, x in members if callable(x) and (key[:2] == "__" or key in overridden)}
    if sum(is_library(cls) and is_registered(cls) for cls in classes) > 1:  # more than `Module`
        found |= {key for key, x in members if is_a(x, property)}  # which may be a layer's weight
    return found
