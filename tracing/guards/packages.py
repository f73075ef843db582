"""Whose code is whose, which decides when the walk reads it.

The user's code is read before a trace, on every path. Another installed package is too large for
that, so its functions are read as the trace calls them. Python's own library and the array
libraries are trusted: their code is never read, and only what it takes from outside is noticed.
"""

import functools
import inspect
import os
import re
import sys
import types
from typing import Any, Literal, TypeAlias

Kind: TypeAlias = Literal["user", "installed", "trusted"]

_ARRAY_LIBRARIES = frozenset(
    {"unified_api", "numpy", "scipy", "jax", "jaxlib", "torch", "einops", "ml_dtypes", "optree"}
)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # in `__flags__`
_UNNAMED = "<extension>"  # the module of a compiled class that names none, as many from Rust do
_DEFINITIONS = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
)

_kinds: dict[str, Kind] = {_UNNAMED: "installed"}


def is_a(x: Any, kinds: Any) -> bool:
    """`isinstance`, which a mock or a proxy cannot talk round."""
    return issubclass(type(x), kinds)


def is_library(x: Any) -> bool:
    """Whether a module, a class or a function is none of the user's."""
    return _kind_of(x) != "user"


def is_trusted(x: Any) -> bool:
    """Whether a module, a class or a function is taken to have no settings that change."""
    return _kind_of(x) == "trusted"


def _kind_of(x: Any) -> Kind:
    if not is_a(x, type):
        return kind_of_package(package_of(x))
    if x.__flags__ & _IMMUTABLE_TYPE or not isinstance(x.__module__, str):  # it is written in C
        return "trusted"
    if x.__module__ in ("builtins", "types", "abc"):  # these also make classes for users
        return "trusted" if x.__name__ in vars(sys.modules[x.__module__]) else "user"
    return kind_of_package(package_of(x))


def module_of(x: Any) -> str:
    """The name of a module, or of the module that defines a class or any kind of function."""
    if is_a(x, types.ModuleType):
        return str(vars(x).get("__name__"))
    if is_a(x, types.FunctionType):
        return str(x.__globals__.get("__name__"))
    if is_a(x, types.MethodDescriptorType | types.ClassMethodDescriptorType):
        return module_of(x.__objclass__)
    if is_a(x, types.BuiltinFunctionType) and x.__module__ is None:  # a bound method
        owner = x.__self__ if is_a(x.__self__, type) else type(x.__self__)
        classes = [cls for cls in owner.__mro__ if x.__name__ in vars(cls)]
        return module_of(classes[-1]) if classes else "builtins"
    if is_a(x, type) and x.__module__ == "builtins" and _is_an_extension(x):
        return _UNNAMED
    return str(x.__module__)


def _is_an_extension(cls: type) -> bool:
    """Whether it has compiled methods, and was made at run time as Python's own classes are not."""
    methods = [x for x in vars(cls).values() if type(x) is types.MethodDescriptorType]
    return bool(cls.__flags__ & _HEAP_TYPE and methods)


def definitions_of(x: Any) -> tuple[Any, ...]:
    """A function or a class itself, or else the classes whose code an instance runs."""
    return (x,) if is_a(x, _DEFINITIONS) or is_cython(x) else type(x).__mro__


def is_cython(x: Any) -> bool:
    """Whether it is one of Cython's functions, which have no class in common."""
    return "cython_function" in type(x).__name__


def package_of(x: Any) -> str:
    return module_of(x).partition(".")[0]


def adopt(f: Any) -> None:
    """Take the package of a function that is being traced for the user's, wherever it lies."""
    f = inspect.unwrap(f.func if type(f) is functools.partial else f)
    package = package_of(f if is_a(f, types.FunctionType | types.MethodType) else type(f))
    if package not in _ARRAY_LIBRARIES and package not in sys.stdlib_module_names:
        _kinds[package] = "user"


def kind_of_package(package: str) -> Kind:
    if package not in _kinds:
        _kinds[package] = "trusted" if package in _ARRAY_LIBRARIES else _kind_by_place(package)
    return _kinds[package]


def _kind_by_place(package: str) -> Kind:
    """An installed package that is itself built on ours counts as the user's."""
    module = sys.modules.get(package)
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    if package in sys.stdlib_module_names:  # unless a file of the user's has taken the name
        is_pythons = file is None or file.startswith(os.path.dirname(os.__file__))
        return "trusted" if is_pythons else "user"
    if not re.search("(site|dist)-packages", file or ""):
        return "user"
    modules = [x for name, x in list(sys.modules.items()) if name.partition(".")[0] == package]
    values = [x for each in modules for x in [*getattr(each, "__dict__", {}).values()]]
    return "user" if any(map(_is_ours, values)) else "installed"


def _is_ours(x: Any) -> bool:
    is_named = type(x) in (types.ModuleType, type, types.FunctionType)
    return is_named and package_of(x) == "unified_api"


def user_defines(instance: Any, name: str) -> bool:
    return any(name in vars(cls) and not is_library(cls) for cls in type(instance).__mro__)
