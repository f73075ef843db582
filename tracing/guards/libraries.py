"""What the guards assume about the state in libraries' objects.

A guard checks that a piece of Python state which a traced function read is unchanged. To find that
state, an analysis reads the function's code. It does not read the *trusted* packages, which are
Python's standard library and the array libraries, and it cannot read compiled code. When a traced
function uses a library's object, the predicates here say which state that object may have:
attributes, array contents, a random generator's position, or state that no guard can check.

A *library* is a trusted package, or another installed package that is not the user's own code.
"""

import array
import dataclasses
import io
import operator
import random
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, MappingView
from typing import Any, NamedTuple

import numpy as np

from unified_api.core.backend import owner
from unified_api.core.static import cell_contents
from unified_api.core.trees import is_registered
from unified_api.tracing.guards.external import is_handle
from unified_api.tracing.guards.lookups import CONTAINER_TYPES, PLAIN_TYPES, STATELESS_TYPES
from unified_api.tracing.guards.packages import (
    has_type,
    is_cython_function,
    is_library,
    is_trusted,
    module_of,
    package_of,
    user_defines,
)

# The attributes in which wrappers, descriptors and collections keep what they were given.
WRAPPER_ATTRIBUTES = frozenset(
    """__wrapped__ __func__ __self__ func args keywords fget registry dispatcher default_factory
    data maps parent""".split()  # noqa: SIM905
)
# Settings that change what a trusted package computes, and that only its compiled code reads.
# Each is an expression in which `{parent}` is the package.
HIDDEN_SETTINGS = {"torch": "{parent}.get_default_dtype()", "decimal": "{parent}.getcontext().prec"}

_COMPILED_FUNCTION_TYPES = (
    np.ufunc,
    type(np.sum),
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
_DATE_DTYPE_NAME = re.compile("[<>=]?(datetime64|M8)")
_DATE_FUNCTIONS = (np.datetime64, np.busday_count, np.busday_offset, np.is_busday)
_MAX_SETTINGS_DEPTH = 3  # containers that are nested more deeply are not taken for settings


# Kinds of object


def is_stateless(x: Any) -> bool:
    """Return whether `x` has no Python state inside, as a number or a tensor has none.

    An instance of a user's subclass of such a type may have attributes, so it is not stateless.
    """
    if type(x) in (np.void, np.record):  # one record of a structured array is a view of the array
        return False
    return has_type(x, STATELESS_TYPES) and (type(x) in STATELESS_TYPES or is_library(type(x)))


def is_tree_object(x: Any) -> bool:
    """Return whether `x` is an instance of a user's dataclass, or of a registered tree class."""
    return is_registered(type(x)) or (dataclasses.is_dataclass(type(x)) and not is_library(type(x)))


def is_library_mapping(x: Any) -> bool:
    """Return whether `x` is a mapping whose `[]` a library defines."""
    return has_type(x, Mapping) and not user_defines(x, "__getitem__")


def is_view(x: Any) -> bool:
    """Return whether `x` only refers to other objects, as the result of `dict.values()` does."""
    return has_type(x, MappingView | slice)


def is_mock(x: Any) -> bool:
    """Return whether `x` is a mock, which makes an attribute whenever one is looked up."""
    return type(x).__module__ == "unittest.mock"


def is_plain_data(x: Any, depth: int = _MAX_SETTINGS_DEPTH) -> bool:
    """Return whether `x` is a number, a string or the like, or shallow containers of those."""
    if type(x) not in CONTAINER_TYPES or not depth:
        return has_type(x, PLAIN_TYPES)
    items = x.values() if type(x) is dict else x
    return all(is_plain_data(item, depth - 1) for item in items)


# Attributes


def declared_fields(x: Any) -> list[str]:
    """Return the names of the dataclass fields and `__slots__`, which `__dict__` may not hold."""
    members = [member for cls in type(x).__mro__ for member in vars(cls).items()]
    slots = [name for name, value in members if type(value) is types.MemberDescriptorType]
    fields = dataclasses.fields(x) if dataclasses.is_dataclass(x) else ()
    return list(dict.fromkeys([*(field.name for field in fields), *slots]))


def has_library_getattr(x: Any) -> bool:
    """Return whether `x` has a `__getattr__` that a library defines, as PyTorch's modules do."""
    if not hasattr(type(x), "__getattr__") or has_type(x, type):
        return False
    return not user_defines(x, "__getattr__") and not is_mock(x)


def state_attributes(x: Any) -> list[str]:
    """Return the names of the attributes that a library's methods are assumed to read from `x`.

    These attributes hold the object's settings, arrays and sublayers, and what it wraps. Its other
    attributes are often caches and loggers, whose changes would only cause needless retraces.
    """
    slots = [name for cls in type(x).__mro__ for name in vars(cls).get("__slots__", ())]
    # A subclass may hide a slot behind a property that computes, as mpmath's constants do.
    slots = [name for name in slots if type(getattr(type(x), name, None)) is not property]
    attributes: dict[str, Any] = {name: getattr(x, name, None) for name in slots}
    attributes |= getattr(x, "__dict__", {})
    names = set(WRAPPER_ATTRIBUTES & {*attributes, *dir(type(x))})
    package = package_of(type(x))
    if package == "unified_api":  # our classes list the user's functions that a trace may run
        names.update(getattr(type(x), "_run_by_traces", ()))
    elif is_library(type(x)) and not is_mock(x):
        names.update(name for name, value in attributes.items() if _is_state(name, value, package))
    return sorted(names)


def _is_state(name: str, value: Any, package: str) -> bool:
    """Return whether an attribute of one of `package`'s objects may affect the object's results."""
    if name.startswith("__"):
        return False
    if has_type(value, PLAIN_TYPES) or _is_users_callable(value):
        return True
    if is_plain_data(value) and value and "cache" not in name:
        return True
    items: Iterable[Any] = [value]
    if type(value) is dict:
        items = value.values()
    elif type(value) in (list, tuple):
        items = value
    return any(_is_component(item, package) for item in items)


def _is_component(x: Any, package: str) -> bool:
    """Return whether `x` is an array, a random generator, or a network layer from `package`."""
    if is_random_generator(x):
        # Each SciPy distribution holds NumPy's global generator. `TraceMonitor` checks the global
        # generators separately, since other threads draw from them too.
        return all(x is not shared.generator for shared in global_generators())
    is_sublayer = callable(x) and package_of(type(x)) == package
    return (is_sublayer and package not in sys.stdlib_module_names) or is_any_array(x)


def reads_attributes_by_name(x: Any) -> bool:
    """Return whether code that has `x` can read, or test for, attributes that it does not name."""
    getters = (operator.attrgetter, operator.methodcaller)
    return type(x) in getters or any(x is f for f in (*getters, getattr, hasattr, AttributeError))


# Functions


def is_pure_library_code(x: Any) -> bool:
    """Return whether `x` is a library's function or class that wraps nothing of the user's."""
    if has_type(x, types.FunctionType):
        wrapped = vars(x).get("__wrapped__")
        return is_library(x) and (wrapped is None or is_pure_library_code(wrapped))
    if has_type(x, types.BuiltinFunctionType):
        return has_type(x.__self__, types.ModuleType | None)  # a method's object may have state
    if has_type(x, type):
        return is_library(x)
    return has_type(x, _COMPILED_FUNCTION_TYPES)


def wraps_users_function(f: Any) -> bool:
    """Return whether `f` is a library's wrapper around one function, as `ua.grad(loss)` is."""
    if not is_library(type(f)):
        return False
    attributes = getattr(f, "__dict__", ())
    dispatches = "registry" in attributes  # `functools.singledispatch` wraps several functions
    return "__wrapped__" in attributes and not dispatches and not is_pure_library_code(f)


def cells_with_users_functions(f: types.FunctionType) -> list[int]:
    """Return the indices of the cells in a library's closure that hold the user's functions."""
    if "__wrapped__" in vars(f):  # the analysis follows that attribute instead
        return []
    cells = f.__closure__ or ()
    return [index for index, cell in enumerate(cells) if _is_users_callable(cell_contents(cell))]


def _is_users_callable(x: Any) -> bool:
    """Return whether `x` is a function, method, class or callable object that the user defined."""
    if type(x) is types.MethodType:
        x = x.__func__
    definition = x if has_type(x, types.FunctionType | type) else type(x)
    return callable(x) and not is_library(definition)


def is_frozen(f: Any) -> bool:
    """Return whether `f` is a `ua.function` with `freeze=True`, whose body is not analyzed."""
    return package_of(type(f)) == "unified_api" and getattr(f, "__dict__", {}).get("_freeze", False)


# Arrays


def is_any_array(x: Any) -> bool:
    """Return whether `x` is an array of any library, or a buffer such as a `bytearray`."""
    classes = type(x).__mro__
    is_library_array = any("__array__" in vars(cls) and is_library(cls) for cls in classes)
    is_ctypes_data = any(cls.__module__ == "_ctypes" for cls in classes) and not callable(x)
    return is_library_array or is_ctypes_data or has_type(x, bytearray | memoryview | array.array)


def is_writable(x: Any) -> bool:
    """Return whether an array's memory can be written to, through it or through its base."""
    backend = None if has_type(x, np.ndarray) else owner(x)
    if backend:
        return backend._mutable
    while has_type(x, np.ndarray) and not x.flags.writeable:
        x = x.base
    return not has_type(x, bytes | None)


# Random numbers


class GlobalGenerator(NamedTuple):
    """The generator that a package's functions draw from when they are given none."""

    package: str
    label: str
    generator: Any


def global_generators() -> Iterator[GlobalGenerator]:
    """Yield Python's global generator, and NumPy's and PyTorch's if those are loaded."""
    yield GlobalGenerator("random", "random", random.random.__self__)  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        yield GlobalGenerator("numpy", "np.random", np.random.random.__self__)  # type: ignore[attr-defined]
    if "torch" in sys.modules:
        generator = sys.modules["torch"].default_generator
        yield GlobalGenerator("torch", "torch.default_generator", generator)


def is_random_generator(x: Any) -> bool:
    """Return whether `x` holds a state of Python's, NumPy's or PyTorch's random numbers."""
    if has_type(x, random.Random):
        return not has_type(x, random.SystemRandom)
    if module_of(type(x)).startswith("numpy.random"):
        return True
    return type(x).__name__ == "Generator" and package_of(type(x)) == "torch"


# State that no guard can check


def is_unguardable(x: Any) -> bool:
    """Return whether using `x` may give a new value each time, in a way that cannot be detected.

    Such a use changes no state that a guard can read, and makes no call that a profiler sees.
    """
    if has_type(x, io.IOBase):
        return x is not sys.stdout and x is not sys.stderr and not x.closed and x.readable()
    if is_handle(x):
        return True
    if has_type(x, Iterator):
        return is_library(type(x))
    if is_mock(x):
        return getattr(x, "side_effect", None) is not None
    if has_type(x, types.FunctionType):  # our code is not profiled, so its file reads go unseen
        return package_of(x) == "unified_api" and x.__name__ in ("load", "load_state")
    if is_cython_function(x):
        return not is_trusted(x)
    return callable(x) and package_of(type(x)) in ("ctypes", "_cffi_backend")


def advances_when_used(x: Any) -> bool:
    """Return whether an unguardable object gives a new value at every use, as an iterator does."""
    return has_type(x, Iterator) or is_mock(x) or x is random.Random


def is_clock_word(x: Any) -> bool:
    """Return whether NumPy would read the clock if it converted the string `x` to a date."""
    return type(x) is str and x.lower() in ("now", "today")


def can_parse_dates(x: Any) -> bool:
    """Return whether code that has `x` can make NumPy turn a string into a date."""
    if type(x) is str:
        return _DATE_DTYPE_NAME.match(x) is not None
    if has_type(x, (np.ndarray, np.generic)):
        x = x.dtype
    if has_type(x, np.dtype):
        return x.type is np.datetime64
    return any(x is f for f in _DATE_FUNCTIONS)
