"""What a walk must know of the state that libraries' objects have."""

import array
import dataclasses
import io
import operator
import random
import re
import sys
import types
from collections.abc import Iterator, Mapping, MappingView
from typing import Any

import numpy as np

from unified_api.core.backend import owner
from unified_api.core.static import cell_contents
from unified_api.core.trees import is_registered
from unified_api.tracing.guards.lookups import ATOMS, CONTAINERS, PLAIN, Place
from unified_api.tracing.guards.packages import (
    is_a,
    is_cython,
    is_library,
    is_trusted,
    module_of,
    package_of,
    user_defines,
)

# Where wrappers, descriptors and collections keep what they were given.
INSIDES = frozenset(
    """__wrapped__ __func__ __self__ func args keywords fget registry dispatcher default_factory
    data maps parent""".split()  # noqa: SIM905
)
# The settings that change what a trusted package computes, which only its compiled code reads.
HIDDEN_SETTINGS = {"torch": "{h}.get_default_dtype()", "decimal": "{h}.getcontext().prec"}
_BUILT_IN = (np.ufunc, type(np.sum), types.MethodDescriptorType, types.WrapperDescriptorType)


def is_atom(x: Any) -> bool:
    """Whether it has no Python state inside, as an instance of a user's subclass may have."""
    if type(x) in (np.void, np.record):  # one record of an array, which is a view of it
        return False
    return is_a(x, ATOMS) and (type(x) in ATOMS or is_library(type(x)))


def is_record(x: Any) -> bool:
    """Whether it is a dataclass of the user's, a module or a registered class, and so a tree."""
    return is_registered(type(x)) or (dataclasses.is_dataclass(type(x)) and not is_library(type(x)))


def fields_of(x: Any) -> list[str]:
    """Those attributes of a record that its `__dict__` need not hold."""
    members = [item for cls in type(x).__mro__ for item in vars(cls).items()]
    slots = [name for name, member in members if type(member) is types.MemberDescriptorType]
    fields = dataclasses.fields(x) if dataclasses.is_dataclass(x) else ()
    return list(dict.fromkeys([*(field.name for field in fields), *slots]))


def is_mapping(x: Any) -> bool:
    return is_a(x, Mapping) and not user_defines(x, "__getitem__")


def has_hook(x: Any) -> bool:
    """Whether a library computes attributes for it, as for flags, or a module's parameters."""
    computes = hasattr(type(x), "__getattr__") and not is_a(x, type)
    return computes and not (user_defines(x, "__getattr__") or makes_attributes(x))


def makes_attributes(x: Any) -> bool:
    """Whether it is a mock, which looking at would change."""
    return type(x).__module__ == "unittest.mock"


def wraps(f: Any) -> bool:
    """Whether it is a library's wrapper around one function of the user's."""
    own = getattr(f, "__dict__", ()) if is_library(type(f)) else ()
    return "__wrapped__" in own and "registry" not in own and not is_plain_function(f)


def insides(x: Any) -> list[str]:
    """The attributes of a library's object that its methods are taken to read.

    Those are its numbers, arrays, tables and sublayers. The rest may well be caches and loggers.
    """
    slots = [name for cls in type(x).__mro__ for name in vars(cls).get("__slots__", ())]
    own: dict[str, Any] = {name: getattr(x, name, None) for name in slots}
    own |= getattr(x, "__dict__", {})
    package = package_of(type(x))
    named = INSIDES & {*own, *dir(type(x))}
    if package == "unified_api":
        return sorted(named.union(getattr(type(x), "_run_by_traces", ())))
    if makes_attributes(x) or not is_library(type(x)):
        return sorted(named)

    def is_part(y: Any) -> bool:
        is_layer = callable(y) and package_of(type(y)) == package not in sys.stdlib_module_names
        is_own_generator = is_generator(y) and all(y is not x for *_, x in global_generators())
        return is_layer or is_any_array(y) or is_own_generator

    parts = []
    for name, y in own.items():
        items = y.values() if type(y) is dict else y if type(y) in (list, tuple) else [y]
        is_setting = is_a(y, PLAIN) or (is_data(y) and y and "cache" not in name)
        parts += [name] if is_setting or _is_users(y) or any(map(is_part, items)) else []
    return sorted(named.union(name for name in parts if name[:2] != "__"))


def is_data(x: Any, depth: int = 3) -> bool:
    """Whether it is a number, a string or the like, or a table of those that is not too deep."""
    if type(x) not in CONTAINERS or not depth:
        return is_a(x, PLAIN)
    return all(is_data(y, depth - 1) for y in (x.values() if type(x) is dict else x))


def cells_of_users(f: types.FunctionType) -> list[int]:
    """Which of the cells of a library's closure hold the user's functions."""
    cells = () if "__wrapped__" in vars(f) else f.__closure__ or ()
    return [i for i, cell in enumerate(cells) if _is_users(cell_contents(cell))]


def _is_users(x: Any) -> bool:
    x = x.__func__ if type(x) is types.MethodType else x
    return callable(x) and not is_library(x if is_a(x, types.FunctionType | type) else type(x))


def is_plain_function(x: Any) -> bool:
    """Whether it is a library's function or class that holds nothing of the user's."""
    if is_a(x, types.FunctionType):
        wrapped = vars(x).get("__wrapped__")
        return is_library(x) and (wrapped is None or is_plain_function(wrapped))
    if is_a(x, types.BuiltinFunctionType):
        return is_a(x.__self__, types.ModuleType | None)
    return is_library(x) if is_a(x, type) else is_a(x, _BUILT_IN)


def is_any_array(x: Any) -> bool:
    mro = type(x).__mro__
    of_a_library = any("__array__" in vars(cls) and is_library(cls) for cls in mro)
    is_of_ctypes = any(cls.__module__ == "_ctypes" for cls in mro) and not callable(x)
    return of_a_library or is_of_ctypes or is_a(x, bytearray | memoryview | array.array)


def is_frozen(f: Any) -> bool:
    """Whether it is a `function` that keeps the values which its body read when it was traced."""
    return package_of(type(f)) == "unified_api" and getattr(f, "__dict__", {}).get("_freeze", False)


def can_change(x: Any) -> bool:
    """Whether an array's contents may be written to. JAX's never are."""
    if not is_a(x, np.ndarray) and (backend := owner(x)):
        return backend._mutable
    while is_a(x, np.ndarray) and not x.flags.writeable:
        x = x.base
    return not is_a(x, bytes | None)


def is_view(x: Any) -> bool:
    """Whether it only refers to other objects, as `dict.values()` does."""
    return is_a(x, MappingView | slice)


def is_generator(x: Any) -> bool:
    """Whether it holds the state of Python's, NumPy's or PyTorch's random numbers."""
    if is_a(x, random.Random):
        return not is_a(x, random.SystemRandom)
    if module_of(type(x)).startswith("numpy.random"):
        return True
    return type(x).__name__ == "Generator" and package_of(type(x)) == "torch"


def is_unseeded(f: Any, arguments: list[Any]) -> bool:
    """Whether the call makes a generator of Python's with no seed, which no other call reveals."""
    return f is random.Random and all(type(x) is Place and x.value is None for x in arguments)


def global_generators() -> Iterator[tuple[str, str, Any]]:
    yield "random", "random", random.random.__self__  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        yield "numpy", "np.random", np.random.random.__self__  # type: ignore[attr-defined]
    if "torch" in sys.modules:
        yield "torch", "torch.default_generator", sys.modules["torch"].default_generator


def is_clock_word(x: Any) -> bool:
    return type(x) is str and x.lower() in ("now", "today")


def parses_dates(x: Any) -> bool:
    if type(x) is str:
        return bool(re.match("[<>=]?(datetime64|M8)", x))
    if is_a(x, np.ndarray | np.generic):
        return bool(x.dtype.kind == "M")
    if is_a(x, np.dtype):
        return bool(x.kind == "M")
    date_functions = (np.datetime64, np.busday_count, np.busday_offset, np.is_busday)
    return any(x is f for f in date_functions)


def is_inscrutable(x: Any) -> bool:
    """Whether using it may give something new each time, with no state or call to show that."""
    if is_a(x, io.IOBase):
        return x is not sys.stdout and x is not sys.stderr and not x.closed and x.readable()
    if is_a(x, Iterator):
        return is_library(type(x))
    if makes_attributes(x):
        return getattr(x, "side_effect", None) is not None
    if is_a(x, types.FunctionType):
        return package_of(x) == "unified_api" and x.__name__ in ("load", "load_state")
    if is_cython(x):
        return not is_trusted(x)
    return callable(x) and package_of(type(x)) in ("ctypes", "_cffi_backend")


def is_used_up(x: Any) -> bool:
    """Whether an inscrutable object is of a kind that gives something new at each use."""
    return is_a(x, Iterator) or makes_attributes(x) or x is random.Random


def finds_attributes(x: Any) -> bool:
    """Whether code that has it may read attributes that it does not name, or note their absence."""
    getters = (operator.attrgetter, operator.methodcaller)
    return type(x) in getters or any(x is f for f in (*getters, getattr, hasattr, AttributeError))
