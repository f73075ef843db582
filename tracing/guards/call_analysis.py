"""The half of the guards' analysis that follows calls, to find all the state that a call may read.

Each function's bytecode is summarized as the access paths that it uses, such as `self.rate`. Here
the roots of those paths are resolved to the function's live globals, closure and arguments, and
`ObjectAnalysis` follows them from there.

A call of one of the user's functions binds its parameters, and the analysis goes on inside it. The
arguments of any other call *escape*: all that can be read from them counts as read. So state is
left out only where the code provably does not read it.
"""

import collections
import contextlib
import functools
import getpass
import importlib.util
import os
import random
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple, final

import numpy as np

from unified_api.tracing.guards import libraries
from unified_api.tracing.guards.bytecode import (
    ANY_ATTRIBUTE,
    Access,
    AccessPath,
    CallSite,
    summarize,
)
from unified_api.tracing.guards.external import is_compiled_reader
from unified_api.tracing.guards.lookups import CONTAINER_TYPES, MISSING, Role, TrackedValue
from unified_api.tracing.guards.object_analysis import (
    BoundMethod,
    ObjectAnalysis,
    Resolved,
    ResolvedArgs,
    ResolvedKwargs,
)
from unified_api.tracing.guards.observer import CallObserver
from unified_api.tracing.guards.packages import has_type, is_library, is_trusted, user_defines
from unified_api.tracing.guards.snapshot import (
    MAPPING_TYPES,
    StateSnapshot,
    can_read_item,
    classes_of,
)

_GET_METHODS = (dict.get, Mapping.get, types.MappingProxyType.get)
# These read nothing from their container. So a log that the body only adds to needs no guard, and
# like a `print`, the addition happens only while the body is traced.
_ADD_METHODS = (list.append, list.extend, set.add, collections.deque.append)


class _FunctionScope(NamedTuple):
    """Where the variables of one function's code are found.

    `function` holds the closure. It is `None` when only a running frame is known.
    """

    code: types.CodeType
    function: TrackedValue | None
    globals: TrackedValue
    builtins: dict[str, Any]
    parameters: dict[str, Resolved]


@final
class CallAnalysis(ObjectAnalysis):
    """Records in a snapshot all the state that one call may read, through all that it calls."""

    def __init__(self, snapshot: StateSnapshot, strings: set[str], observer: CallObserver) -> None:
        super().__init__(snapshot, strings, observer)
        self._compares_identity = False
        # The functions of installed packages that have been reached, by their code.
        self._installed: dict[types.CodeType, list[TrackedValue]] = collections.defaultdict(list)
        self._installed_code_that_ran: set[types.CodeType] = set()

    def analyze_call(self, f: TrackedValue, args: ResolvedArgs, kwargs: ResolvedKwargs) -> None:
        """Analyze a call of `f`, before that call is made."""
        self._schedule(self._call, f, args, kwargs)
        self._run_queue()
        if self._compares_identity:
            self._snapshot.guard_identity_of_containers()

    def analyze_frame(self, frame: types.FrameType) -> None:
        """Analyze a function of an installed package, which the trace has just begun to run.

        Such a package is too large to analyze in advance. The function's arguments need no
        analysis, since they escaped when the user's code passed them to the package.
        """
        code = frame.f_code
        self._in_installed_code = True
        self._installed_code_that_ran.add(code)
        for f in self._installed[code]:
            self._schedule(self._enter, f, (), (), False)
        if not self._installed[code]:
            globals_ = self._snapshot.root(frame.f_globals)
            self._analyze_code(_FunctionScope(code, None, globals_, frame.f_builtins, {}))
        self._run_queue()

    def close(self) -> None:
        """Drop the tasks, whose reference cycles would keep the user's objects alive."""
        self._queue.clear()
        self._ever_queued.clear()

    def _expect_installed(self, f: TrackedValue) -> None:
        code = f.value.__code__
        self._installed[code].append(f)
        if code in self._installed_code_that_ran:
            self._schedule(self._enter, f, (), (), False)

    # Inside one function

    def _enter(
        self, f: TrackedValue, args: ResolvedArgs, kwargs: ResolvedKwargs, has_all_args: bool
    ) -> None:
        """Analyze the body of a Python function for these arguments."""
        code = self._snapshot.builtin_attribute(f, "__code__").value
        parameters = self._bind_parameters(f, args, kwargs, has_all_args)
        globals_ = self._snapshot.root(f.value.__globals__)
        self._analyze_code(_FunctionScope(code, f, globals_, f.value.__builtins__, parameters))

    def _bind_parameters(
        self, f: TrackedValue, args: ResolvedArgs, kwargs: ResolvedKwargs, has_all_args: bool
    ) -> dict[str, Resolved]:
        """Return the known value of each named parameter. Any `*args` or `**kwargs` escape."""
        code = f.value.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        positional_names = names[: code.co_argcount]
        by_keyword = {name: x for name, x in kwargs if name in names[code.co_posonlyargcount :]}
        parameters = dict(zip(positional_names, args)) | by_keyword

        starred = [*args[code.co_argcount :], *[x for name, x in kwargs if name not in by_keyword]]
        is_decorators_wrapper = "__wrapped__" in vars(f.value) and not positional_names
        if is_decorators_wrapper:  # it hands its arguments on to the function that it wraps
            wrapped = self._snapshot.own_attribute(f, "__wrapped__")
            self._schedule(self._call, wrapped, args, kwargs, False)
            self._escape_to_users_code(*starred)
        else:
            self._escape(*starred)

        for name, default in self._snapshot.defaults(f, positional_names):
            if has_all_args:
                parameters.setdefault(name, default)
            elif name not in parameters:
                self._escape(default)
        for name, x in parameters.items():
            if type(x) is TrackedValue and not x.label:
                x.label = name
        return parameters

    def _analyze_code(self, scope: _FunctionScope) -> None:
        """Follow every access path, assignment, call and import in a function's code."""
        self._snapshot.charge(1)
        summary = summarize(scope.code)
        self._strings |= summary.strings
        self._compares_identity |= summary.compares_identity
        for path in summary.escaped:
            self._escape(self._resolve(scope, path))
        for path in summary.compared:
            self._resolve(scope, path)
        for path in summary.passed_to_super:
            self._escape_to_users_code(self._resolve(scope, path))
        for path in summary.assigned:
            self._assign(scope, path)
        for call in summary.calls:
            self._analyze_call_site(scope, call)
        for name, level in summary.imports:
            self._import("." * level + name, scope.globals.value.get("__package__"))

    def _escape_to_users_code(self, *values: Resolved) -> None:
        """Let values escape to code that is analyzed too, and so names each field that it reads."""
        for x in values:
            if type(x) is TrackedValue and libraries.is_tree_object(x.value):
                self._schedule(self._offer_to_unrooted_paths, x)
            else:
                self._escape(x)

    def _resolve(self, scope: _FunctionScope, path: AccessPath) -> Resolved:
        """Return what an access path leads to, and record the lookups along it."""
        steps = tuple([self._resolve_key(scope, step) for step in path.steps])
        if path.root in ("global", "cell") and steps:
            self._steps_after[path.name][steps] = None
        return self._follow(self._resolve_root(scope, path), steps)

    def _resolve_root(
        self, scope: _FunctionScope, path: AccessPath, role: Role = "read"
    ) -> Resolved:
        """Return the value of the variable or constant that a path starts from, if it is known."""
        snapshot, name = self._snapshot, path.name
        if path.root == "cell":
            if scope.function is None:
                return None
            index = scope.code.co_freevars.index(name)
            return snapshot.closure_variable(scope.function, index, name, role)
        if path.root == "global":
            found = snapshot.item(scope.globals, name, label=name, role=role)
            if found.value is MISSING and name in scope.builtins:
                return snapshot.root(scope.builtins[name], name)
            return found
        if path.root == "constant":
            return snapshot.root(name)
        return scope.parameters.get(name)

    def _resolve_key(self, scope: _FunctionScope, step: Access) -> Access:
        """Replace a step's computed key by its value if that is constant, or else by "any key"."""
        kind, key = step
        if type(key) is not AccessPath:
            return step
        found = self._resolve(scope, key)
        self._escape(found)
        if type(found) is TrackedValue and found.is_constant:
            is_valid = kind != "." or type(found.value) is str
            if is_valid:
                return kind, found.value
        return ANY_ATTRIBUTE if kind == "." else ("[]", MISSING)

    def _assign(self, scope: _FunctionScope, target: AccessPath) -> None:
        """Record the target of an assignment, so that a change to it shows after the trace."""
        if not target.steps:
            self._assigned_names.add(target.name)
            self._resolve_root(scope, target, role="assigned")
            return
        kind, key = self._resolve_key(scope, target.steps[-1])
        self._assigned_names.add(key)
        parent = self._resolve(scope, target._replace(steps=target.steps[:-1]))
        if type(parent) is not TrackedValue or libraries.is_stateless(parent.value):
            return
        if kind == "[]" and can_read_item(parent.value, key):
            self._snapshot.item(parent, key, role="assigned")
        elif kind == "[]" or user_defines(parent.value, "__setattr__"):
            self._escape(parent)
        else:
            self._snapshot.own_attribute(parent, key, role="assigned")
            for cls in classes_of(parent.value):
                definition = vars(cls).get(key)
                if isinstance(definition, property):
                    setter = self._snapshot.root(definition.fset, key)
                    self._schedule(self._call, setter, (parent, None), ())

    def _import(self, name: str, package: str | None) -> None:
        """Mark as escaped each module that an `import` inside a function may bind."""
        snapshot = self._snapshot
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, package)
        top_level = name.partition(".")[0]
        for module in (top_level, name):
            if module in sys.modules and is_library(sys.modules[module]):
                self._escape(snapshot.root(sys.modules[module], module))
            else:  # it may be imported, or replaced, later
                self._escape(snapshot.item(snapshot.root(sys.modules), module, label=module))

    # From one function to another

    def _analyze_call_site(self, scope: _FunctionScope, call: CallSite) -> None:
        """Resolve a call's function and arguments, and queue the call.

        A few built-in functions, such as `getattr` and `len`, read only one part of their first
        argument. They are followed here, so that the whole argument does not escape.
        """
        callee, args = self._resolve(scope, call.callee), call.args
        function = callee.value if type(callee) is TrackedValue and args else None
        if (function is getattr or function is hasattr) and len(args) > 1:
            owner, name, *default = args
            step = self._resolve_key(scope, (".", name))
            self._schedule(self._make_optional, step[1])
            callee, args = None, (owner.then(step), *default)
        elif function is vars or function is type:
            step = (".", "__dict__" if function is vars else "__class__")
            callee, args = None, (args[0].then(step), *args[1:])
        elif function is isinstance:
            self._resolve(scope, args[0].then((".", "__class__")))
            callee, args = None, args[1:]
        elif function is len:
            container = self._resolve(scope, args[0])
            if type(container) is TrackedValue and _has_builtin_length(container.value):
                self._snapshot.length(container)
                return
        resolved_kwargs = tuple([(name, self._resolve(scope, x)) for name, x in call.kwargs])
        resolved_args = tuple([self._resolve(scope, x) for x in args])
        self._schedule(self._call, callee, resolved_args, resolved_kwargs)

    def _call(
        self, f: Resolved, args: ResolvedArgs, kwargs: ResolvedKwargs, has_all_args: bool = True
    ) -> None:
        """Analyze a call of `f`. If the call cannot be followed, its arguments escape."""
        if type(f) is TrackedValue:
            self._call_value(f, args, kwargs, has_all_args)
        elif type(f) is BoundMethod and not self._follow_container_method(f, args):
            self._schedule(self._call, f.function, (f.instance, *args), kwargs, has_all_args)
        else:
            self._escape(*_all_arguments(args, kwargs))

    def _call_value(
        self, f: TrackedValue, args: ResolvedArgs, kwargs: ResolvedKwargs, has_all_args: bool
    ) -> None:
        """Follow a call of a known object, through any wrappers, to the code that it runs."""
        snapshot, value = self._snapshot, f.value
        if type(value) is types.FunctionType and not is_library(value):
            kwargs = tuple([(name, self._generalize(x)) for name, x in kwargs])
            args = tuple(map(self._generalize, args))
            self._schedule(self._enter, f, args, kwargs, has_all_args)
        elif type(value) is types.MethodType:
            function = snapshot.builtin_attribute(f, "__func__")
            instance = snapshot.builtin_attribute(f, "__self__")
            self._call(BoundMethod(function, instance), args, kwargs, has_all_args)
        elif value is os.getenv and args:
            # The observer would see this read, but not in a gradient rule that is traced later.
            environ = snapshot.root(os.environ, "os.environ")
            self._call(BoundMethod(snapshot.root(Mapping.get), environ), args, kwargs)
        elif type(value) is functools.partial:
            self._escape(snapshot.builtin_attribute(f, "keywords"))
            args = (*snapshot.items(snapshot.builtin_attribute(f, "args")), *args)
            self._schedule(self._call, snapshot.builtin_attribute(f, "func"), args, kwargs, False)
        elif user_defines(value, "__call__") and not has_type(value, type):
            definition = next(snapshot.class_attributes(f, "__call__"))
            self._call(self._bind(definition, f), args, kwargs, has_all_args)
        elif libraries.is_frozen(value):
            pass  # the user has said that what it reads need not be checked
        elif libraries.wraps_users_function(value):
            self._read_library_state(f)
            # The wrapper may be a transform such as `grad`, which reads every leaf of a tree.
            self._escape(*filter(_is_tree, _all_arguments(args, kwargs)))
            wrapped = snapshot.builtin_attribute(f, "__wrapped__")
            self._schedule(self._call, wrapped, args, kwargs, False)
        else:
            self._call_library(f, _all_arguments(args, kwargs), has_all_args)

    def _call_library(self, f: TrackedValue, arguments: list[Resolved], has_all_args: bool) -> None:
        """Follow a call of a class, or of a library's function. Its arguments escape."""
        if has_all_args:
            if f.value is random.Random and all(map(_is_none, arguments)):
                self._unguardable.append(f)  # it seeds itself, with no call that can be observed
            elif not arguments and _is_trusted_function(f.value):
                self._follow_getter(f)
        if has_all_args and is_compiled_reader(f.value):
            self._observer.expect(f.value)  # a direct call is observed, so it counts only if made
        else:
            self._escape(f)
        self._escape(*arguments)

    def _follow_getter(self, f: TrackedValue) -> None:
        """Follow a call of a trusted function with no arguments, which can only report some state.

        If the function is safe to call and gives the same result each time, the guards call it too.
        Otherwise a call of it counts as an external read.
        """
        is_safe = f.value.__name__.startswith(("get", "is_")) and f.value is not getpass.getpass
        if is_safe and not is_compiled_reader(f.value):
            result = self._snapshot.read_if_repeatable(f, "{parent}()", f"{f.label}()")
            if result is not None:
                self._escape(result)
                return
        self._observer.expect_getter(f.value, f.label)

    def _follow_container_method(self, method: BoundMethod, args: ResolvedArgs) -> bool:
        """Follow a `get` of a known key, or an `append` or the like. Return false for other calls.

        These do not read the rest of their container, so the container need not escape.
        """
        function, container = method.function.value, method.instance
        first = args[0] if args else None
        key = first.value if type(first) is TrackedValue and first.is_constant else MISSING
        if any(function is get for get in _GET_METHODS) and can_read_item(container.value, key):
            self._escape(self._snapshot.item(container, key))
            return True
        return any(function is add for add in _ADD_METHODS)

    def _generalize(self, argument: Resolved) -> Resolved:
        """Replace a number or a tensor by "unknown", so that similar calls are analyzed once.

        A constant string is kept, since the function may use it as a key or an attribute's name.
        """
        if type(argument) is not TrackedValue or not libraries.is_stateless(argument.value):
            return argument
        self._escape(argument)
        return argument if argument.is_constant and type(argument.value) is str else None


def _all_arguments(args: ResolvedArgs, kwargs: ResolvedKwargs) -> list[Resolved]:
    return [*args, *dict(kwargs).values()]


def _is_none(x: Resolved) -> bool:
    """Return whether the value is known to be `None`, which differs from not being known."""
    return type(x) is TrackedValue and x.value is None


def _is_tree(x: Resolved) -> bool:
    if type(x) is not TrackedValue:
        return False
    return has_type(x.value, CONTAINER_TYPES) or libraries.is_tree_object(x.value)


def _has_builtin_length(x: Any) -> bool:
    return is_library(type(x)) and has_type(x, (*CONTAINER_TYPES, *MAPPING_TYPES, np.ndarray))


def _is_trusted_function(f: Any) -> bool:
    """Return whether `f` is a function of a trusted package, and not a method or a class."""
    if type(f) is types.BuiltinFunctionType:
        return has_type(f.__self__, types.ModuleType | None) and is_trusted(f)
    return type(f) is types.FunctionType and is_trusted(f)
