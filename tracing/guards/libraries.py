"""Where a walk stops, and what it must know of the state that libraries' objects have."""

import array
import dataclasses
import functools
import inspect
import io
import operator
import os
import random
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from unified_api.core.backend import owner
from unified_api.core.static import cell_contents
from unified_api.core.trees import is_registered
from unified_api.tracing.guards.slots import CONTAINERS, PLAIN, as_array

COMPARED_BYTES = 1 << 20  # comparing so much takes about as long as a small model's step

# Where wrappers, descriptors and collections keep what they were given.
INSIDES = frozenset(
    """__wrapped__ __func__ __self__ func args keywords fget registry dispatcher default_factory
    data maps""".split()  # noqa: SIM905
)
_ARRAY_LIBRARIES = ("unified_api", "numpy", "scipy", "jax", "jaxlib", "torch", "einops")
_GENERATORS = ("Random", "RandomState", "Generator", "default_rng")
_DRAWING = ("numpy.random", "torch")
_IMMUTABLE_TYPE = 1 << 8  # in `__flags__`
_BUILT_IN = (np.ufunc, types.MethodDescriptorType, types.WrapperDescriptorType)

_verdicts: dict[str, bool] = {}  # whether each package is a library


def is_a(x: Any, kinds: Any) -> bool:
    """`isinstance`, which a mock or a proxy cannot talk round."""
    return issubclass(type(x), kinds)


def is_library(x: Any) -> bool:
    """Whether a module, a class or a function is none of the user's, so its code is not read."""
    if is_a(x, types.ModuleType | types.FunctionType):
        names = x.__globals__ if is_a(x, types.FunctionType) else vars(x)
        return _is_library(str(names.get("__name__")).partition(".")[0])
    if x.__flags__ & _IMMUTABLE_TYPE or not isinstance(x.__module__, str):  # it is written in C
        return True
    if x.__module__ in ("builtins", "types", "abc"):
        return x.__name__ in vars(sys.modules[x.__module__])  # they also make classes for users
    return _is_library(_package_of(x))


def adopt(f: Any) -> None:
    """Take the package of a function that is being traced for the user's, wherever it lies."""
    f = inspect.unwrap(f.func if type(f) is functools.partial else f)
    package = _package_of(f if is_a(f, types.FunctionType | types.MethodType) else type(f))
    if package not in _ARRAY_LIBRARIES and package not in sys.stdlib_module_names:
        _verdicts[package] = False


def _package_of(x: Any) -> str:
    return str(x.__module__).partition(".")[0]


def _is_library(package: str) -> bool:
    if package not in _verdicts:
        _verdicts[package] = package in _ARRAY_LIBRARIES or _is_installed_apart(package)
    return _verdicts[package]


def _is_installed_apart(package: str) -> bool:
    """Whether it is Python's own, or an installed package that is not itself built on ours."""
    module = sys.modules.get(package)
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    if package in sys.stdlib_module_names:  # unless a file of the user's has taken the name
        return file is None or file.startswith(os.path.dirname(os.__file__))
    if not re.search("(site|dist)-packages", file or ""):
        return False
    modules = [x for name, x in list(sys.modules.items()) if name.partition(".")[0] == package]
    return not any(
        _is_ours(x) for each in modules for x in [*getattr(each, "__dict__", {}).values()]
    )


def _is_ours(x: Any) -> bool:
    if type(x) is types.ModuleType:
        return x.__name__.partition(".")[0] == "unified_api"
    return type(x) in (type, types.FunctionType) and _package_of(x) == "unified_api"


def user_defines(instance: Any, name: str) -> bool:
    return any(name in vars(cls) and not is_library(cls) for cls in type(instance).__mro__)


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
    package = _package_of(type(x))
    named = INSIDES & {*own, *dir(type(x))}
    if makes_attributes(x) or package == "unified_api" or not is_library(type(x)):
        return sorted(named)

    def is_part(y: Any) -> bool:
        is_layer = callable(y) and _package_of(type(y)) == package not in sys.stdlib_module_names
        return is_layer or is_any_array(y)

    def is_table(y: Any, depth: int = 3) -> bool:
        if type(y) not in CONTAINERS or not depth:
            return is_a(y, PLAIN)
        return all(is_table(z, depth - 1) for z in (y.values() if type(y) is dict else y))

    parts = []
    for name, y in own.items():
        items = y.values() if type(y) is dict else y if type(y) in (list, tuple) else [y]
        is_data = is_a(y, PLAIN) or (is_table(y) and y and "cache" not in name)
        parts += [name] if is_data or _is_users(y) or any(map(is_part, items)) else []
    return sorted(named.union(name for name in parts if name[:2] != "__"))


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
    return of_a_library or is_a(x, bytearray | memoryview | array.array)


def is_compared(x: Any) -> bool | None:
    """Whether an array's contents are compared at each call; `None` if they should be."""
    if (backend := owner(x)) and not backend._mutable:
        return False
    try:
        values = as_array(x)
    except (TypeError, ValueError, RuntimeError):
        return None
    if values.nbytes <= COMPARED_BYTES:
        return True
    while is_a(x, np.ndarray) and not x.flags.writeable:
        if not is_a(x := x.base, np.ndarray):
            return False
    return None


def is_generator(x: Any) -> bool:
    """Whether it holds the state of Python's, NumPy's or PyTorch's random numbers."""
    if is_a(x, random.Random):
        return not is_a(x, random.SystemRandom)
    return type(x).__name__ in _GENERATORS and type(x).__module__.startswith(_DRAWING)


def makes_a_generator(x: Any) -> bool:
    of_a_library = str(getattr(x, "__module__", "")).startswith(("numpy.random", "random"))
    return of_a_library and getattr(x, "__name__", None) in _GENERATORS


def global_generators() -> Iterator[tuple[str, Any]]:
    yield "random", random.random.__self__  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        yield "np.random", np.random.random.__self__  # type: ignore[attr-defined]
    if "torch" in sys.modules:
        yield "torch.default_generator", sys.modules["torch"].default_generator


def is_inscrutable(x: Any) -> bool:
    """Whether using it may give something new each time, with no state to show that."""
    if is_a(x, Iterator):
        return is_library(type(x)) and not is_a(x, io.IOBase)
    return is_a(x, random.SystemRandom) or any(x is f for f in (eval, exec, globals, locals))


def finds_attributes(x: Any) -> bool:
    """Whether code that has it may read attributes that it does not name, or note their absence."""
    getters = (operator.attrgetter, operator.methodcaller)
    return type(x) in getters or any(x is f for f in (*getters, getattr, hasattr, AttributeError))


def differentiates(x: Any) -> bool:
    """Whether it is `ua.grad` or one of its kin, or what they return."""
    maker = x if is_a(x, types.FunctionType) else type(x)
    return maker.__module__ == "unified_api.gradients.transforms"
