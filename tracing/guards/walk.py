"""Finding all the state that a call may read, leaving out only what it provably does not.

A chain from a known root, such as `self.optimizer.step`, reads just the slots along it, and a call
of a known function binds its parameters. Any other chain is *loose*: its root may be any object
that has escaped, so it is followed from each of those.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import importlib.util
import os
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, final

import numpy as np

from unified_api.ops.variable import differentiated
from unified_api.tracing.guards import libraries
from unified_api.tracing.guards.bytecode import ANY_ATTRIBUTE, Call, Chain, Step, uses_of
from unified_api.tracing.guards.heap import MAPPINGS, Bound, Heap, is_indexed, is_stored
from unified_api.tracing.guards.libraries import is_library
from unified_api.tracing.guards.slots import ATOMS, CONTAINERS, MISSING, Place

Found: TypeAlias = Place | Bound | None  # `None` is a value that is not known
Steps: TypeAlias = tuple[Step, ...]
Named: TypeAlias = tuple[tuple[str, Found], ...]
Scope: TypeAlias = Callable[..., Found]

_LIFE_CYCLE = frozenset(  # the special methods that no model calls on an object that exists
    """__init__ __new__ __post_init__ __init_subclass__ __del__ __repr__ __str__ __reduce__
    __reduce_ex__ __getstate__ __setstate__""".split()  # noqa: SIM905
)
_GETS = (dict.get, Mapping.get, types.MappingProxyType.get)
_ADDS = (list.append, list.extend, set.add, collections.deque.append)


@final
class Walk:
    """Reads into the heap all that a call may. `unwatched` gets what no slot can stand for."""

    def __init__(self, heap: Heap, strings: set[str]) -> None:
        self.unwatched: list[Place] = []
        self._heap, self._strings = heap, strings
        self._tasks: collections.deque[tuple[Any, ...]] = collections.deque()
        self._done: set[tuple[Any, ...]] = set()
        self._escaped: dict[Place, frozenset[str]] = {}  # each object, and its attributes
        self._loose: dict[str, list[Steps]] = {}  # by their first attribute
        self._optional = {ANY_ATTRIBUTE[1]}  # the attributes whose absence may matter
        self._searched: dict[Place, None] = {}  # for attributes whose names are computed
        self._assigned: set[Any] = set()
        self._tails: dict[Any, dict[Steps, None]] = collections.defaultdict(dict)  # after each name

    def run(self, f: Place, args: tuple[Found, ...], kwargs: Named) -> None:
        self._later(self._call, f, args, kwargs)
        try:
            self._finish()
        finally:  # tasks refer to the walk, which would keep all that it saw until a collection
            self._tasks.clear()
            self._done.clear()

    def _finish(self) -> None:
        while self._tasks:
            while self._tasks:
                task, *arguments = self._tasks.popleft()
                task(*arguments)
            for name in list(filter(self._may_hold_anything, self._tails)):
                for steps in self._tails.pop(name):
                    self._later(self._loosen, steps)
            for place in self._searched:
                self._search(place)

    def _may_hold_anything(self, name: Any) -> bool:
        """Whether the call may put a value under this name, in an old object or a new one."""
        if name in self._assigned or name not in self._loose:
            return name in self._assigned
        holders = [place.value for place, names in self._escaped.items() if name in names]
        known = holders and not any(isinstance(x, type) for x in holders)
        return not known or name in libraries.INSIDES or any(name in x for x in self._strings)

    def _later(self, *task: Any) -> None:
        if task not in self._done:
            self._done.add(task)
            self._tasks.append(task)

    # Code

    def _enter(self, f: Place, args: tuple[Found, ...], kwargs: Named, complete: bool) -> None:
        """Follow what a Python function does. Unless `complete`, it may get more arguments."""
        heap, function = self._heap, f.value
        code, bound = heap.part(f, "__code__").value, self._parameters(f, args, kwargs, complete)
        namespace = heap.given(function.__globals__, "")
        heap.spend(1)

        def scope(chain: Chain, role: str = "read") -> Found:
            root, name, _ = chain
            if root == "cell":
                read = "cell_contents({h}.__closure__[{k}], missing)"
                return heap.read(f, read, code.co_freevars.index(name), name, role)
            if root == "global":
                found = heap.item(namespace, name, name, role)
                builtin = found.value is MISSING and name in function.__builtins__
                return heap.given(function.__builtins__[name], name) if builtin else found
            return heap.given(name, "") if root == "constant" else bound.get(name)

        uses = uses_of(code)
        self._strings |= uses.strings
        for chain in uses.escaped:
            self._escape(self._resolve(scope, chain))
        for chain in uses.looked_at:
            self._resolve(scope, chain)
        for chain in uses.assigned:
            self._assign(scope, chain)
        for call in uses.calls:
            self._call_in(scope, call)
        for name, level in uses.imports:
            self._import("." * level + name, function.__globals__.get("__package__"))

    def _parameters(
        self, f: Place, args: tuple[Found, ...], kwargs: Named, complete: bool
    ) -> dict[str, Found]:
        code = f.value.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        by_name = {name: x for name, x in kwargs if name in names[code.co_posonlyargcount :]}
        bound = dict(zip(names[: code.co_argcount], args)) | by_name
        self._escape(*args[code.co_argcount :], *[x for name, x in kwargs if name not in by_name])
        for name, default in self._heap.defaults(f, names[: code.co_argcount]):
            if complete:
                bound.setdefault(name, default)
            elif name not in bound:
                self._escape(default)
        for name, x in bound.items():
            if type(x) is Place and not x.label:
                x.label = name
        return bound

    def _assign(self, scope: Scope, chain: Chain) -> None:
        if not chain.steps:
            self._assigned.add(chain.name)
            scope(chain, "assigned")
            return
        kind, key = chain.steps[-1]
        self._assigned.add(key)
        holder = self._resolve(scope, chain._replace(steps=chain.steps[:-1]))
        if type(holder) is not Place or isinstance(holder.value, ATOMS):
            return
        if kind == "[]" and _has_item(holder.value, key):
            self._heap.item(holder, key, role="assigned")
        elif kind == "[]" or _user_defines(holder.value, "__setattr__"):
            self._escape(holder)
        else:
            self._heap.own(holder, key, "assigned")
            for cls in holder.value.__class__.__mro__:
                if isinstance(found := vars(cls).get(key), property):
                    self._later(self._call, self._heap.given(found.fset, key), (holder, None), ())

    def _import(self, name: str, package: str | None) -> None:
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, package)
        for each in (name.partition(".")[0], name):
            if not libraries.is_library_name(each):
                self._escape(self._heap.item(self._heap.given(sys.modules, ""), each, each))
            elif each in sys.modules:
                self._escape(self._heap.given(sys.modules[each], each))

    # Calls

    def _call_in(self, scope: Scope, call: Call) -> None:
        callee, args = self._resolve(scope, call.callee), call.args
        function = callee.value if type(callee) is Place and args else None
        if (function is getattr or function is hasattr) and args[1:]:
            step: Step = (".", str(args[1].name)) if args[1].root == "constant" else ANY_ATTRIBUTE
            self._later(self._may_lack, step[1])
            callee, args = None, (args[0].then(step), *args[1:])
        elif function is vars or function is isinstance or function is type:
            taken = args[0].then((".", "__dict__" if function is vars else "__class__"))
            found = self._resolve(scope, taken)
            self._escape(None if function is isinstance else found)
            callee, args = None, args[1:]
        kwargs = tuple([(name, self._resolve(scope, x)) for name, x in call.kwargs])
        self._later(self._call, callee, tuple([self._resolve(scope, x) for x in args]), kwargs)

    def _call(
        self, f: Found, args: tuple[Found, ...], kwargs: Named, complete: bool = True
    ) -> None:
        heap, value = self._heap, f.value if type(f) is Place else None
        if type(f) is Bound:
            if not self._uses_one_item(f, args):
                return self._later(self._call, f.function, (f.instance, *args), kwargs, complete)
        elif type(f) is not Place:
            pass
        elif isinstance(value, types.FunctionType) and not is_library(value):
            named = tuple([(name, self._with_state(x)) for name, x in kwargs])
            return self._later(self._enter, f, tuple(map(self._with_state, args)), named, complete)
        elif isinstance(value, types.MethodType):
            method = Bound(heap.part(f, "__func__"), heap.part(f, "__self__"))
            return self._call(method, args, kwargs, complete)
        elif value is os.getenv:
            method = Bound(heap.given(Mapping.get, ""), heap.given(os.environ, "os.environ"))
            return self._call(method, args, kwargs)
        elif type(value) is functools.partial:
            self._escape(heap.part(f, "keywords"))
            args = (*heap.items(heap.part(f, "args")), *args)
            return self._later(self._call, heap.part(f, "func"), args, kwargs, False)
        elif _user_defines(value, "__call__") and not isinstance(value, type):
            return self._call(
                self._bind(next(heap.inherited(f, "__call__")), f), args, kwargs, complete
            )
        elif _wraps(value):
            self._open_library(f)
            given = [x for x in (*args, *dict(kwargs).values()) if type(x) is Place]
            self._escape(*[x for x in given if _is_tree(x.value)])  # a transform takes them apart
            return self._later(self._call, heap.part(f, "__wrapped__"), args, kwargs, False)
        else:
            if complete and not (args or kwargs) and libraries.makes_a_generator(value):
                self.unwatched.append(f)  # it has no seed
            self._escape(f)
        return self._escape(*args, *dict(kwargs).values())

    def _uses_one_item(self, method: Bound, args: Sequence[Found]) -> bool:
        """Whether it is a built-in container's `get` of a known key, or only adds to one."""
        function, container = method.function.value, method.instance
        key = args[0].value if args and type(args[0]) is Place else None
        if function in _GETS and type(key) is str and _has_item(container.value, key):
            self._escape(self._heap.item(container, key))
            return True
        return function in _ADDS

    def _with_state(self, x: Found) -> Found:
        """Calls that differ only in numbers, strings and tensors are followed once."""
        if type(x) is Place and isinstance(x.value, ATOMS):
            self._escape(x)
            return None
        return x

    # Chains

    def _resolve(self, scope: Scope, chain: Chain) -> Found:
        if chain.root in ("global", "cell") and chain.steps:
            self._tails[chain.name][chain.steps] = None
        return self._follow(scope(chain), chain.steps)

    def _follow(self, found: Found, steps: Steps) -> Found:
        for index, (kind, key) in enumerate(steps):
            if type(found) is not Place:
                self._escape(found)
                self._later(self._loosen, steps[index:])
                return None
            if rest := steps[index + 1 :]:
                self._tails[key][rest] = None
            if isinstance(found.value, ATOMS):
                return self._with_state(found)
            found = self._attribute(found, key) if kind == "." else self._item(found, key)
        return found

    def _item(self, holder: Place, key: Any) -> Found:
        found = self._heap.item(holder, key) if _has_item(holder.value, key) else None
        if found is None or (found.value is MISSING and hasattr(holder.value, "__missing__")):
            self._escape(holder)
            return None
        return found

    def _attribute(self, holder: Place, name: str) -> Found:
        heap, value, label = self._heap, holder.value, f"{holder.label}.{name}"
        if isinstance(value, types.ModuleType | type) and is_library(value):
            found = getattr(value, name, None) if name == "random" else vars(value).get(name)
            leads_on = callable(found) or isinstance(found, types.ModuleType) or found is os.environ
            return heap.given(found if leads_on else None, label)
        if name == "__class__":
            return heap.class_of(holder)
        if isinstance(value, np.ndarray) and name in ("shape", "ndim", "size", "dtype"):
            heap.read(holder, "getattr({h}, {k})", name, label, "equal")
            return None
        if name == ANY_ATTRIBUTE[1]:
            self._searched[holder] = None
        elif is_stored(value, name):
            return heap.own(holder, name)
        elif not (libraries.is_any_array(value) or _user_defines(value, "__getattribute__")):
            inherited = next(heap.inherited(holder, name), None)
            kind = type(inherited and inherited.value)
            # The copy that is made of an argument's tree has none of its cached properties.
            hidden = hasattr(kind, "__get__" if holder.in_key else "__set__")
            own = None if hidden or isinstance(value, type) else heap.own(holder, name)
            if own and own.value is not MISSING:
                return own
            if inherited:
                return self._bind(inherited, holder)
            if not hasattr(type(value), "__getattr__"):
                return None
            self._later(self._loosen, ((".", name),))  # it may be passed on to another object
        self._escape(holder)
        return None

    def _bind(self, definition: Place, holder: Place) -> Found:
        """What an attribute that a class defines is, when it is taken from the holder."""
        heap, value = self._heap, definition.value
        if isinstance(value, staticmethod):
            return heap.part(definition, "__func__")
        if isinstance(value, classmethod):
            return Bound(heap.part(definition, "__func__"), heap.class_of(holder))
        built_in = is_library(type(value))
        if not hasattr(type(value), "__get__") or (built_in and isinstance(holder.value, type)):
            return definition
        if built_in and callable(value):
            return Bound(definition, holder)
        if isinstance(value, property | functools.cached_property):
            getter = heap.part(definition, "fget" if isinstance(value, property) else "func")
            self._later(self._call, getter, (holder,), ())
        else:
            self._escape(definition, holder)
        return None

    # What escapes

    def _escape(self, *values: Found) -> None:
        for x in values:
            if type(x) is Bound:
                self._later(self._call, x, (), (), False)
            elif type(x) is Place and isinstance(x.value, str):
                self._strings.add(x.value)
            elif type(x) is Place and not isinstance(x.value, ATOMS):
                self._later(self._open, x)

    def _open(self, place: Place) -> None:
        """Anything may be done with this value."""
        heap, value = self._heap, place.value
        self._open_library(place)
        if libraries.is_plain_function(value) or libraries.is_any_array(value):
            return
        if isinstance(value, (*CONTAINERS, *MAPPINGS)):
            self._escape(*heap.items(place))
            self._strings.update(x for x in value if type(x) is str)
            if type(value) in CONTAINERS:
                return
        elif isinstance(value, types.FunctionType) and not is_library(value):
            self._later(self._call, place, (), (), False)
        classes, own = heap.classes(place), heap.namespace(place)
        inherited = () if isinstance(value, types.FunctionType) else map(vars, classes)
        names = self._escaped[place] = frozenset(own.value if own else ()).union(*inherited)
        for name in _special_methods(classes) - (set() if isinstance(value, type) else _LIFE_CYCLE):
            self._escape(*[self._bind(method, place) for method in heap.inherited(place, name)])
        if _is_tree(value) and dataclasses.is_dataclass(value):
            self._escape(own, *[heap.own(place, field.name) for field in dataclasses.fields(value)])
        hooks = [cls for cls in classes if "__getattr__" in vars(cls) and is_library(cls)]
        if hooks or _user_defines(value, "__getattribute__"):
            self._escape(own)
        if any(map(is_library, classes[:-1])) and not isinstance(value, types.ModuleType | type):
            self._escape(*[heap.own(place, name) for name in sorted(names & libraries.INSIDES)])
        for name in sorted((names | self._optional) & self._loose.keys()):
            for steps in self._loose[name]:
                self._later(self._try, place, steps)

    def _open_library(self, place: Place) -> None:
        """The state that a library's object may have, other than in its attributes."""
        heap, value, label = self._heap, place.value, place.label
        compared = libraries.is_any_array(value) and libraries.is_compared(value)
        if compared:
            heap.read(place, "contents({h})", None, label, "equal")
        elif compared is None or libraries.is_inscrutable(value):
            self.unwatched.append(place)
        elif libraries.is_generator(value):
            heap.read(place, "dumps({h})", None, label, "random")
        elif type(value) is contextvars.ContextVar:
            self._escape(heap.read(place, "{h}.get(missing)", None, label))
        elif type(value) is weakref.ref:
            self._escape(heap.read(place, "{h}()", None, label))
        elif libraries.finds_attributes(value):
            self._strings.add(repr(value))  # in which a getter shows its names
            self._later(self._loosen, (ANY_ATTRIBUTE,))
        elif libraries.differentiates(value):
            around = heap.given(differentiated, "")
            heap.read(around, "{h}.get()", None, "the gradient around it", "equal")

    def _loosen(self, steps: Steps) -> None:
        """Follow a chain from every object that has escaped, or will."""
        while steps and steps[0][0] == "[]":  # the items of what has escaped have escaped
            steps = steps[1:]
        if steps:
            self._loose.setdefault(name := steps[0][1], []).append(steps)
            self._tails[name][steps[1:]] = None
            for place, names in self._escaped.items():
                if name in names or name in self._optional:
                    self._later(self._try, place, steps)

    def _may_lack(self, name: str) -> None:
        self._optional.add(name)
        for steps in self._loose.pop(name, ()):
            self._loosen(steps)

    def _try(self, place: Place, steps: Steps) -> None:
        self._escape(self._follow(place, steps))
        for hidden in list(self._heap.inherited(place, steps[0][1]))[1:]:  # which `super` finds
            self._escape(self._follow(self._bind(hidden, place), steps[1:]))

    def _search(self, place: Place) -> None:
        """A computed name is made of strings that the code can reach, as `f"layer{i}"` is."""
        heap = self._heap
        for holder in filter(None, [heap.namespace(place), *heap.user_classes(place)]):
            heap.read(holder, "names({h})", None, f"the attributes of {holder.label}", "equal")
        parts = [part.lower() for part in self._strings if part.strip("_")]
        for name in sorted(self._escaped.get(place, ())):
            lower = name.lower()
            if not name.startswith("__") and any(x in lower or lower in x for x in parts):
                self._later(self._try, place, ((".", name),))


def _has_item(container: Any, key: Any) -> bool:
    """Whether looking the key up runs no code of the user's."""
    if isinstance(container, MAPPINGS):
        return not _user_defines(container, "__getitem__")
    return is_indexed(container) and type(key) is int


def _user_defines(instance: Any, name: str) -> bool:
    return any(name in vars(cls) and not is_library(cls) for cls in instance.__class__.__mro__)


def _special_methods(classes: Sequence[type]) -> set[str]:
    members = [item for cls in classes if not is_library(cls) for item in vars(cls).items()]
    return {name for name, x in members if name.startswith("__") and callable(x)}


def _wraps(f: Any) -> bool:
    """Whether it is a library's wrapper around one function of the user's."""
    own = getattr(f, "__dict__", ()) if is_library(type(f)) else ()
    return "__wrapped__" in own and "registry" not in own and not libraries.is_plain_function(f)


def _is_tree(x: Any) -> bool:
    is_record = dataclasses.is_dataclass(type(x)) and not is_library(type(x))
    return is_record or isinstance(x, CONTAINERS)
