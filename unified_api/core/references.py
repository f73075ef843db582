"""Searches for the objects that a value refers to, through closures, attributes and containers.

A copy of a tree shares its static values with the original. `trees/` uses this search to learn
whether such a value refers back into the tree, in which case the copy would read the old leaves.
The search runs whenever such a tree is flattened, so it is bounded, and skips what is plainly data.
"""

import enum
import gc
import logging
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

MAX_CONTAINER_LENGTH = 1024  # a longer container is taken for data, and is not searched
_MAX_OBJECTS = 4096  # a search stops growing once it has found this many
_CONTAINERS = (list, tuple, dict, set, frozenset)
_CAN_HOLD_OBJECTS = 1 << 14  # CPython's flag Py_TPFLAGS_HAVE_GC
# Instances of these belong to the whole process, as a global name does, and not to one value.
_GLOBAL_TYPES = (type, types.ModuleType, types.FrameType, logging.Logger, enum.Enum)


def is_library_class(cls: type) -> bool:
    """Return whether this library defines the class."""
    return str(cls.__module__).partition(".")[0] == "unified_api"


def is_opaque(cls: type) -> bool:
    """Return whether a search stops at instances of the class, such as numbers and tensors."""
    if is_library_class(cls):
        # Among our own objects, only callables and tuples can hold a user's objects.
        is_callable = any("__call__" in vars(base) for base in cls.__mro__)
        return not (is_callable or issubclass(cls, tuple))
    is_data = not cls.__flags__ & _CAN_HOLD_OBJECTS or cls is slice or hasattr(cls, "__dlpack__")
    return is_data or issubclass(cls, _GLOBAL_TYPES)


def is_plain_function(x: Any) -> bool:
    """Return whether `x` is a function that holds none of the user's objects, such as `nn.relu`."""
    if type(x) is not types.FunctionType:
        return False
    holds_objects = x.__closure__ or x.__defaults__ or x.__kwdefaults__
    return not holds_objects or x.__globals__.get("__name__", "").startswith("unified_api.ops.")


def search(start: Any, neighbours: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Yield `start` and the objects that `neighbours` leads to, each once and the nearest first."""
    queue = [start]
    seen = {id(start)}
    for x in queue:
        yield x
        if len(queue) < _MAX_OBJECTS:
            for neighbour in neighbours(x):
                if id(neighbour) not in seen:
                    seen.add(id(neighbour))
                    queue.append(neighbour)


def reachable(start: Any, stop: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield `start` and the objects that it refers to, without entering those that `stop` picks.

    Objects that the garbage collector does not track, such as numbers and NumPy arrays, are left
    out.
    """
    return search(start, lambda x: () if stop(x) else filter(gc.is_tracked, _referents(x)))


def _referents(x: Any) -> Iterable[Any]:
    """Return the objects that `x` refers to directly. A function's globals do not count."""
    kind = type(x)
    if kind is types.FunctionType:
        held = (x.__closure__, x.__defaults__, x.__kwdefaults__, x.__dict__)
        return () if is_plain_function(x) else held
    if issubclass(kind, weakref.ref):
        return [x()]
    if kind in weakref.ProxyTypes:
        try:
            return [x.__init__.__self__]  # a bound method is the only way behind a proxy
        except (ReferenceError, AttributeError):
            return ()
    if is_opaque(kind) or (issubclass(kind, _CONTAINERS) and len(x) > MAX_CONTAINER_LENGTH):
        return ()
    return gc.get_referents(x)
