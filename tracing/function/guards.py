"""Guards: noticing that something a traced function read has since been rebound.

The function's bytecode says which globals, closure cells and arguments it loads, and which
attributes it then takes from them. Each such link is remembered, and looked up again at each call.
Functions that it calls are not followed.
"""

import dis
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from unified_api.core import Operand, Placeholder, Tensor, flatten, leaves
from unified_api.core.static import cell_contents, static_key

_Seen = set[tuple[int, int]]
_MISSING = object()
_PLAIN = (int, float, complex, str, bytes, np.generic)
_LIBRARIES = ("unified_api", "numpy", "math", "jax", "scipy")
_CONTENTS_LIMIT = 1000


class Guard(NamedTuple):
    """`lookup(holder, name, missing)` gave `value` when the function was traced."""

    label: str
    lookup: Callable[[Any, Any, Any], Any]
    holder: Any
    name: Any
    value: Any


def first_broken(guards: tuple[Guard, ...]) -> Guard | None:
    """The first guard whose value is no longer what it was."""
    for guard in guards:
        _, lookup, holder, name, value = guard
        now = lookup(holder, name, _MISSING)
        if now is not value and not (
            isinstance(now, _PLAIN) and static_key(now) == static_key(value)
        ):
            return guard
    return None


def find_guards(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Guard]:
    """Guards for all that this call's own body reads from outside."""
    found = {(id(g.holder), g.name): g for g in _of_callable(function, args, kwargs, set())}
    return list(found.values())


def settled(before: list[Guard], after: list[Guard]) -> list[Guard]:
    """The guards to keep, given those from before and after a trace.

    Counters and logs that the body itself updates are let go. But where it has stored a traced
    tensor in a place that it reads, the old guard stays, broken. The next call then meets that
    tensor and raises, and does not silently start from the first value again.
    """
    changed = {(id(g.holder), g.name): g for g in before if first_broken((g,))}
    guards = []
    for guard in after:
        old = changed.get((id(guard.holder), guard.name))
        if old is None:
            guards.append(guard)
        elif guard.lookup is not _contents and not isinstance(guard.value, _PLAIN):
            guards.append(old if any(map(_is_traced, leaves(guard.value))) else guard)
        elif guard.lookup is _contents and _replaced_a_tensor(old.name, guard.name):
            guards.append(old)
    return guards


def _is_traced(x: Any) -> bool:
    return isinstance(x, Tensor) and isinstance(x._data, Placeholder)


def _replaced_a_tensor(old: "_Contents", new: "_Contents") -> bool:
    same_places = old.structure == new.structure
    return same_places and any(a is not b and _is_traced(b) for a, b in zip(old.leaves, new.leaves))


def _of_callable(
    function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], seen: _Seen
) -> Iterator[Guard]:
    visit = (id(function), id(args[0]) if args else 0)
    if visit in seen:
        return
    seen.add(visit)
    if isinstance(function, types.MethodType):
        yield from _of_callable(function.__func__, (function.__self__, *args), kwargs, seen)
    elif isinstance(function, functools.partial):
        merged = {**function.keywords, **kwargs}
        yield from _of_callable(function.func, (*function.args, *args), merged, seen)
    elif isinstance(function, types.FunctionType):
        if not _is_library(function.__globals__.get("__name__", "")):
            yield from _of_function(function, args, kwargs, seen)
    elif isinstance(call := inspect.getattr_static(function, "__call__", None), types.FunctionType):
        yield from _of_callable(call, (function, *args), kwargs, seen)
    if not isinstance(function, types.MethodType) and hasattr(function, "__wrapped__"):
        yield from _of_callable(function.__wrapped__, args, kwargs, seen)


def _of_function(
    function: types.FunctionType, args: tuple[Any, ...], kwargs: Mapping[str, Any], seen: _Seen
) -> Iterator[Guard]:
    code = function.__code__
    names, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    # Only objects can be static arguments with attributes; trees are part of the key.
    arguments = {
        **dict(zip(names[::-1], defaults[::-1])),
        **(function.__kwdefaults__ or {}),
        **{name: x for name, x in (*zip(names, args), *kwargs.items()) if _is_leaf(x)},
    }
    cells = dict(zip(code.co_freevars, function.__closure__ or ()))
    for is_global, name, path in _reads(code):
        if is_global:
            root = _guard(name, dict.get, function.__globals__, name)
        elif name in cells:
            root = _guard(name, cell_contents, cells[name], name)
        else:
            yield from _follow(name, arguments.get(name), path, seen)
            continue
        yield root
        yield from _follow(name, root.value, path, seen)


def _follow(label: str, value: Any, path: tuple[str, ...], seen: _Seen) -> Iterator[Guard]:
    """Guard each attribute on the path, as far as looking it up runs no code."""
    for name in path:
        if isinstance(value, types.ModuleType) and _is_library(value.__name__):
            return
        if value is None or isinstance(value, (Operand, np.ndarray, *_PLAIN)):
            return
        found = inspect.getattr_static(value, name, _MISSING)
        if isinstance(found, property):
            yield from _of_callable(found.fget, (value,), {}, seen)
            return
        own = name in getattr(value, "__dict__", ()) and not isinstance(value, type)
        stored = own or isinstance(found, types.MemberDescriptorType) or isinstance(value, tuple)
        if found is _MISSING and hasattr(type(value), "__getattr__"):
            return
        if callable(found) and not own and hasattr(found, "__get__"):
            yield from _of_method(f"{label}.{name}", value, name, found)
            break  # it may be a list's or a dict's, such as `items`
        if not stored and hasattr(found, "__get__"):
            return
        guard = _guard(f"{label}.{name}", getattr, value, name)
        yield guard
        label, value = guard.label, guard.value
    if isinstance(value, list | dict) and len(value) <= _CONTENTS_LIMIT:
        yield Guard(f"{label}[...]", _contents, value, _Contents(value), True)


def _of_method(label: str, instance: Any, name: str, method: Any) -> Iterator[Guard]:
    """A method is bound anew at each look-up, so guard the places where it could be replaced."""
    owner = instance if isinstance(instance, type) else type(instance)
    if getattr(owner, name, None) is method and not isinstance(method, types.MethodDescriptorType):
        yield _guard(label, getattr, owner, name)
        if type(getattr(instance, "__dict__", None)) is dict:
            yield _guard(label, dict.get, vars(instance), name)


class _Contents:
    """The leaves that a list or dict held."""

    def __init__(self, container: Any) -> None:
        self.leaves, self.structure = flatten(container)

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Contents)  # one guard for each container


def _contents(container: Any, before: _Contents, _: Any) -> bool:
    now, structure = flatten(container)
    return structure == before.structure and all(map(operator.is_, now, before.leaves))


def _guard(label: str, lookup: Callable[..., Any], holder: Any, name: str) -> Guard:
    return Guard(label, lookup, holder, name, lookup(holder, name, _MISSING))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_leaf(x: Any) -> bool:
    found = leaves(x)
    return len(found) == 1 and found[0] is x


class _Read(NamedTuple):
    """A name that is loaded, and the attributes that are then taken from it."""

    is_global: bool
    name: str
    path: tuple[str, ...] = ()


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType) -> tuple[_Read, ...]:
    """What the code and its inner functions read, also through a local as in `c = self.config`."""
    reads: list[_Read] = []
    aliases: list[tuple[str, _Read]] = []
    chained = False
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        if kind in ("LOAD_ATTR", "LOAD_METHOD") and chained:
            reads[-1] = reads[-1]._replace(path=(*reads[-1].path, name))
        elif kind != "EXTENDED_ARG":
            # From Python 3.13, one instruction may load or store two names.
            names = name if isinstance(name, tuple) else (name,)
            if chained and kind.startswith(("STORE_FAST", "STORE_DEREF")):
                aliases.append((names[0], reads[-1]))
            chained = kind in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in kind
            if chained:
                reads += [_Read(kind == "LOAD_GLOBAL", each) for each in names]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            reads += [r for r in _reads(inner) if r.is_global or r.name in inner.co_freevars]
    reads = list(dict.fromkeys(reads))
    for local, source in reversed(dict.fromkeys(aliases)):
        through = [r for r in reads if r.name == local and r.path and not r.is_global]
        reads += [source._replace(path=source.path + r.path) for r in through]
    return tuple(dict.fromkeys(reads))
