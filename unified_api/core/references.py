"""The objects that a static value refers to, through closures, attributes and containers."""

import enum
import gc
import logging
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_MOST_OBJECTS = 4096  # that one search visits, nearest first
_LONGEST = 1024  # a longer container is data, and is not searched
_CONTAINERS = (list, tuple, dict, set, frozenset)
_CAN_HOLD_OBJECTS = 1 << 14  # Py_TPFLAGS_HAVE_GC
# These belong to the whole program, as a global name does, and not to the value that names them.
_GLOBAL = (type, types.ModuleType, types.FrameType, logging.Logger, enum.Enum)


def is_ours(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] == "unified_api"


def is_opaque(cls: type) -> bool:
    """Whether a search ends at its instances, as it does at numbers, tensors and loggers."""
    if is_ours(cls):
        is_callable = any("__call__" in vars(base) for base in cls.__mro__)
        return not (is_callable or issubclass(cls, tuple))
    is_data = not cls.__flags__ & _CAN_HOLD_OBJECTS or cls is slice or hasattr(cls, "__dlpack__")
    return is_data or issubclass(cls, _GLOBAL)


def is_plain_function(x: Any) -> bool:
    """Whether it is a function that holds none of the user's objects, as an activation is."""
    if type(x) is not types.FunctionType:
        return False
    holds_objects = x.__closure__ or x.__defaults__ or x.__kwdefaults__
    return not holds_objects or x.__globals__.get("__name__", "").startswith("unified_api.ops.")


def reachable(start: Any, stop: Callable[[Any], bool]) -> Iterator[Any]:
    """The object and those that it refers to, without looking inside any that `stop` picks."""
    queue, seen = [start], {id(start)}
    for x in queue:
        yield x
        if len(queue) < _MOST_OBJECTS and not stop(x):
            for each in filter(gc.is_tracked, _referents(x)):
                if id(each) not in seen:
                    seen.add(id(each))
                    queue.append(each)


def _referents(x: Any) -> Iterable[Any]:
    kind = type(x)
    if kind is types.FunctionType:
        held = (x.__closure__, x.__defaults__, x.__kwdefaults__, x.__dict__)
        return () if is_plain_function(x) else held
    if issubclass(kind, weakref.ref):
        return [x()]
    if kind in weakref.ProxyTypes:
        try:
            return [x.__init__.__self__]
        except (ReferenceError, AttributeError):
            return ()
    if is_opaque(kind) or (issubclass(kind, _CONTAINERS) and len(x) > _LONGEST):
        return ()
    return gc.get_referents(x)
