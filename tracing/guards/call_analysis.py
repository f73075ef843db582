"""Finding all the state that a call may read, leaving out only what it provably does not.

A call of a known function binds its parameters. The arguments of any other escape.
"""

import collections
import contextlib
import functools
import getpass
import importlib.util
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, final

import numpy as np

from unified_api.tracing.guards import libraries
from unified_api.tracing.guards.bytecode import ANY_ATTRIBUTE, Call, Chain, Step, uses_of
from unified_api.tracing.guards.libraries import is_atom
from unified_api.tracing.guards.lookups import CONTAINERS, MISSING, Place
from unified_api.tracing.guards.object_analysis import Found, Named, Objects
from unified_api.tracing.guards.observer import Observer, is_compiled_reader
from unified_api.tracing.guards.packages import is_a, is_library, is_trusted, user_defines
from unified_api.tracing.guards.snapshot import MAPPINGS, Bound, Heap, has_item

Scope: TypeAlias = Callable[..., Found]

_GETS = (dict.get, Mapping.get, types.MappingProxyType.get)
_ADDS = (list.append, list.extend, set.add, collections.deque.append)


@final
class CallAnalysis(Objects):
    """Goes through the code that a call may run."""

    def __init__(self, heap: Heap, strings: set[str], observer: Observer) -> None:
        super().__init__(heap, strings, observer)
        self._compares_identity = False
        self._installed: dict[types.CodeType, list[Place]] = collections.defaultdict(list)
        self._has_run: set[types.CodeType] = set()  # of installed packages

    def run(self, f: Place, args: tuple[Found, ...], kwargs: Named) -> None:
        """Follow a call of `f`, before it is made."""
        self._later(self._call, f, args, kwargs)
        self._finish()
        if self._clock_word and self._parses_dates:
            self.unwatched.append(self._clock_word)
        if self._compares_identity:
            self._heap.identify_containers()

    def enter_running(self, frame: types.FrameType) -> None:
        """Follow an installed package's function that is starting. Its arguments have escaped."""
        code, self._in_installed_code = frame.f_code, True
        self._has_run.add(code)
        for f in self._installed[code]:
            self._later(self._enter, f, (), (), False)
        if not self._installed[code]:
            self._read_code(code, frame.f_globals, frame.f_builtins, {}, None)
        self._finish()

    def close(self) -> None:
        """Tasks refer to the walk, which would keep all that it saw until a collection."""
        self._tasks.clear()
        self._done.clear()

    def _meet_installed(self, f: Place) -> None:
        self._installed[f.value.__code__].append(f)
        if f.value.__code__ in self._has_run:
            self._later(self._enter, f, (), (), False)

    def _enter(self, f: Place, args: tuple[Found, ...], kwargs: Named, complete: bool) -> None:
        code = self._heap.part(f, "__code__").value
        bound = self._parameters(f, args, kwargs, complete)
        self._read_code(code, f.value.__globals__, f.value.__builtins__, bound, f)

    def _read_code(
        self,
        code: types.CodeType,
        globals_: dict[str, Any],
        builtins: dict[str, Any],
        bound: dict[str, Found],
        f: Place | None,
    ) -> None:
        """Follow all that the code names. Without its function `f`, its cells are not known."""
        heap = self._heap
        namespace = heap.given(globals_, "")
        heap.spend(1)

        def scope(chain: Chain, role: str = "read") -> Found:
            root, name, _ = chain
            if root == "cell":
                return f and heap.cell(f, code.co_freevars.index(name), name, role)
            if root == "global":
                found = heap.item(namespace, name, name, role)
                builtin = found.value is MISSING and name in builtins
                return heap.given(builtins[name], name) if builtin else found
            return heap.given(name, "") if root == "constant" else bound.get(name)

        uses = uses_of(code)
        self._strings |= uses.strings
        self._compares_identity |= uses.compares_identity
        for chain in uses.escaped:
            self._escape(self._resolve(scope, chain))
        for chain in uses.looked_at:
            self._resolve(scope, chain)
        for chain in uses.shared:
            self._pass_on(self._resolve(scope, chain))
        for chain in uses.assigned:
            self._assign(scope, chain)
        for call in uses.calls:
            self._call_in(scope, call)
        for name, level in uses.imports:
            self._import("." * level + name, globals_.get("__package__"))

    def _parameters(
        self, f: Place, args: tuple[Found, ...], kwargs: Named, complete: bool
    ) -> dict[str, Found]:
        code = f.value.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        by_name = {name: x for name, x in kwargs if name in names[code.co_posonlyargcount :]}
        bound = dict(zip(names[: code.co_argcount], args)) | by_name
        starred = [*args[code.co_argcount :], *[x for name, x in kwargs if name not in by_name]]
        if "__wrapped__" in vars(f.value) and not code.co_argcount:  # a decorator hands them on
            self._later(self._call, self._heap.own(f, "__wrapped__"), args, kwargs, False)
            self._pass_on(*starred)
        else:
            self._escape(*starred)
        for name, default in self._heap.defaults(f, names[: code.co_argcount]):
            if complete:
                bound.setdefault(name, default)
            elif name not in bound:
                self._escape(default)
        for name, x in bound.items():
            if type(x) is Place and not x.label:
                x.label = name
        return bound

    def _pass_on(self, *values: Found) -> None:
        """Escape to the user's own code, which takes no dataclass apart without naming a field."""
        for x in values:
            if type(x) is Place and libraries.is_record(x.value):
                self._later(self._share, x)
            else:
                self._escape(x)

    def _resolve(self, scope: Scope, chain: Chain) -> Found:
        steps = tuple([self._settled(scope, step) for step in chain.steps])
        if chain.root in ("global", "cell") and steps:
            self._tails[chain.name][steps] = None
        return self._follow(scope(chain), steps)

    def _settled(self, scope: Scope, step: Step) -> Step:
        """A step whose key is a chain, with the constant that the key is, or else with no key."""
        kind, key = step
        if type(key) is not Chain:
            return step
        self._escape(found := self._resolve(scope, key))
        if type(found) is Place and found.is_constant and (kind != "." or type(found.value) is str):
            return kind, found.value
        return ANY_ATTRIBUTE if kind == "." else ("[]", MISSING)

    def _assign(self, scope: Scope, chain: Chain) -> None:
        if not chain.steps:
            self._assigned.add(chain.name)
            scope(chain, "assigned")
            return
        kind, key = self._settled(scope, chain.steps[-1])
        self._assigned.add(key)
        holder = self._resolve(scope, chain._replace(steps=chain.steps[:-1]))
        if type(holder) is not Place or is_atom(holder.value):
            return
        if kind == "[]" and has_item(holder.value, key):
            self._heap.item(holder, key, role="assigned")
        elif kind == "[]" or user_defines(holder.value, "__setattr__"):
            self._escape(holder)
        else:
            self._heap.own(holder, key, "assigned")
            for cls in self._heap.classes(holder):
                if isinstance(found := vars(cls).get(key), property):
                    self._later(self._call, self._heap.given(found.fset, key), (holder, None), ())

    def _import(self, name: str, package: str | None) -> None:
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, package)
        for each in (name.partition(".")[0], name):
            if each in sys.modules and is_library(sys.modules[each]):
                self._escape(self._heap.given(sys.modules[each], each))
            else:
                self._escape(self._heap.item(self._heap.given(sys.modules, ""), each, each))

    def _call_in(self, scope: Scope, call: Call) -> None:
        """The built-in functions that only look into their first argument are followed here."""
        callee, args = self._resolve(scope, call.callee), call.args
        function = callee.value if type(callee) is Place and args else None
        if (function is getattr or function is hasattr) and args[1:]:
            step = self._settled(scope, (".", args[1]))
            self._later(self._may_lack, step[1])
            callee, args = None, (args[0].then(step), *args[2:])
        elif function is vars or function is type:
            step = (".", "__dict__" if function is vars else "__class__")
            callee, args = None, (args[0].then(step), *args[1:])
        elif function is isinstance:
            self._resolve(scope, args[0].then((".", "__class__")))
            callee, args = None, args[1:]
        elif function is len and type(x := self._resolve(scope, args[0])) is Place:
            built_in = is_library(type(x.value))
            if built_in and is_a(x.value, (*CONTAINERS, *MAPPINGS, np.ndarray)):
                self._heap.length(x)
                return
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
        elif type(value) is types.FunctionType and not is_library(value):
            named = tuple([(name, self._telling(x)) for name, x in kwargs])
            return self._later(self._enter, f, tuple(map(self._telling, args)), named, complete)
        elif type(value) is types.MethodType:
            method = Bound(heap.part(f, "__func__"), heap.part(f, "__self__"))
            return self._call(method, args, kwargs, complete)
        elif type(value) is functools.partial:
            self._escape(heap.part(f, "keywords"))
            args = (*heap.items(heap.part(f, "args")), *args)
            return self._later(self._call, heap.part(f, "func"), args, kwargs, False)
        elif user_defines(value, "__call__") and not is_a(value, type):
            bound = self._bind(next(heap.inherited(f, "__call__")), f)
            return self._call(bound, args, kwargs, complete)
        elif libraries.is_frozen(value):
            return None
        elif libraries.wraps(value):
            self._open_library(f)
            given = [x for x in (*args, *dict(kwargs).values()) if type(x) is Place]
            trees = [x for x in given if is_a(x.value, CONTAINERS) or libraries.is_record(x.value)]
            self._escape(*trees)  # which a transform takes apart
            return self._later(self._call, heap.part(f, "__wrapped__"), args, kwargs, False)
        else:
            if complete and libraries.is_unseeded(value, [*args, *dict(kwargs).values()]):
                self.unwatched.append(f)
            elif complete and not (args or kwargs) and _is_trusted_function(value):
                self._follow_getter(f)
            if complete and is_compiled_reader(value):
                self._observer.meet(value)
            else:
                self._escape(f)
        return self._escape(*args, *dict(kwargs).values())

    def _follow_getter(self, f: Place) -> None:
        """A trusted function that is given nothing can only return some state.

        If it is safe to call and gives the same each time, the guards call it too.
        """
        is_safe = f.value.__name__.startswith(("get", "is_")) and f.value is not getpass.getpass
        if is_safe and not is_compiled_reader(f.value):
            result = self._heap.computed(f, "{h}()", None, f"{f.label}()")
            if result is not None:
                return self._escape(result)
        self._observer.meet_getter(f.value, f.label)

    def _uses_one_item(self, method: Bound, args: Sequence[Found]) -> bool:
        """Whether it is a built-in container's `get` of a known key, or only adds to one."""
        function, container = method.function.value, method.instance
        first = args[0] if args else None
        key: Any = first.value if type(first) is Place and first.is_constant else MISSING
        if any(function is get for get in _GETS) and has_item(container.value, key):
            self._escape(self._heap.item(container, key))
            return True
        return any(function is add for add in _ADDS)

    def _telling(self, x: Found) -> Found:
        """Calls that differ only in numbers and tensors are followed once."""
        if type(x) is Place and is_atom(x.value):
            self._escape(x)
            return x if x.is_constant and type(x.value) is str else None
        return x


def _is_trusted_function(f: Any) -> bool:
    if type(f) is types.BuiltinFunctionType:
        return is_a(f.__self__, types.ModuleType | None) and is_trusted(f)
    return type(f) is types.FunctionType and is_trusted(f)
