"""Sorting code into three kinds by its package, which decides when the guards analyze it.

- The *user's* code is analyzed before a trace, on every branch.
- An *installed* package is too large for that, so each of its functions is analyzed when the trace
  calls it.
- Python's standard library and the array libraries are *trusted*. Their code is never analyzed, and
  is taken to depend only on its arguments, the environment and what it reads from outside Python.

A *library* is an installed or a trusted package.
"""

import functools
import inspect
import os
import re
import sys
import types
from typing import Any, Literal, TypeAlias

PackageKind: TypeAlias = Literal["user", "installed", "trusted"]

_ARRAY_LIBRARIES = frozenset(
    {"unified_api", "numpy", "scipy", "jax", "jaxlib", "torch", "einops", "ml_dtypes", "optree"}
)
# Bits of a class's `__flags__`.
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9  # the class was made at run time
# Stands for the module of a compiled class that names none, as many that are written in Rust do.
_UNNAMED_EXTENSION = "<extension>"
_FUNCTIONS_AND_CLASSES = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
)

_known_kinds: dict[str, PackageKind] = {_UNNAMED_EXTENSION: "installed"}


def has_type(x: Any, classes: Any) -> bool:
    """Return `isinstance(x, classes)`, but ignore the `__class__` that a mock or a proxy claims."""
    return issubclass(type(x), classes)


def is_library(x: Any) -> bool:
    """Return whether a module, a class or a function belongs to an installed or trusted package."""
    return _kind_of(x) != "user"


def is_trusted(x: Any) -> bool:
    """Return whether a module, a class or a function belongs to a trusted package."""
    return _kind_of(x) == "trusted"


def user_defines(instance: Any, name: str) -> bool:
    """Return whether the user's code defines `name` in the instance's class or in a base class."""
    return any(name in vars(cls) and not is_library(cls) for cls in type(instance).__mro__)


def _kind_of(x: Any) -> PackageKind:
    if has_type(x, type):
        is_compiled = x.__flags__ & _IMMUTABLE_TYPE or not isinstance(x.__module__, str)
        if is_compiled:
            return "trusted"
        if x.__module__ in ("builtins", "types", "abc"):  # these modules also make users' classes
            return "trusted" if x.__name__ in vars(sys.modules[x.__module__]) else "user"
    return kind_of_package(package_of(x))


def package_of(x: Any) -> str:
    """Return the name of the top-level package of a module, a class or a function."""
    return module_of(x).partition(".")[0]


def module_of(x: Any) -> str:
    """Return the name of a module, or of the module that defines a class or any function."""
    if has_type(x, types.ModuleType):
        return str(vars(x).get("__name__"))
    if has_type(x, types.FunctionType):
        return str(x.__globals__.get("__name__"))
    if has_type(x, types.MethodDescriptorType | types.ClassMethodDescriptorType):
        return module_of(x.__objclass__)
    if has_type(x, types.BuiltinFunctionType) and x.__module__ is None:  # a bound method
        owner = x.__self__ if has_type(x.__self__, type) else type(x.__self__)
        defining_classes = [cls for cls in owner.__mro__ if x.__name__ in vars(cls)]
        return module_of(defining_classes[-1]) if defining_classes else "builtins"
    if has_type(x, type) and x.__module__ == "builtins" and _is_extension_class(x):
        return _UNNAMED_EXTENSION
    return str(x.__module__)


def _is_extension_class(cls: type) -> bool:
    """Return whether a class has compiled methods but, unlike a built-in, was made at run time."""
    has_compiled_methods = any(type(x) is types.MethodDescriptorType for x in vars(cls).values())
    return has_compiled_methods and bool(cls.__flags__ & _HEAP_TYPE)


def definitions_of(x: Any) -> tuple[Any, ...]:
    """Return what defines the code that `x` can run: a function or class itself, or its classes."""
    if has_type(x, _FUNCTIONS_AND_CLASSES) or is_cython_function(x):
        return (x,)
    return type(x).__mro__


def is_cython_function(x: Any) -> bool:
    # Each version of Cython has a class of its own for functions, so only the name can be tested.
    return "cython_function" in type(x).__name__


def treat_as_users(f: Any) -> None:
    """Count the package of a function that is being traced as the user's, even if installed."""
    f = inspect.unwrap(f.func if type(f) is functools.partial else f)
    package = package_of(f if has_type(f, types.FunctionType | types.MethodType) else type(f))
    if package not in _ARRAY_LIBRARIES and package not in sys.stdlib_module_names:
        _known_kinds[package] = "user"


def kind_of_package(package: str) -> PackageKind:
    """Return the kind of the top-level package with this name."""
    if package not in _known_kinds:
        _known_kinds[package] = _classify(package)
    return _known_kinds[package]


def _classify(package: str) -> PackageKind:
    """Decide a package's kind from where its files are.

    An installed package that imports this library holds models, so it counts as the user's.
    """
    if package in _ARRAY_LIBRARIES:
        return "trusted"
    module = sys.modules.get(package)
    path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    if package in sys.stdlib_module_names:  # a file of the user's may have taken the name
        is_standard = path is None or path.startswith(os.path.dirname(os.__file__))
        return "trusted" if is_standard else "user"
    is_installed = re.search("(site|dist)-packages", path or "")
    return "installed" if is_installed and not _imports_unified_api(package) else "user"


def _imports_unified_api(package: str) -> bool:
    """Return whether a loaded module of the package holds one of our modules or definitions."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] != package:
            continue
        for x in list(getattr(module, "__dict__", {}).values()):
            has_a_package = type(x) in (types.ModuleType, type, types.FunctionType)
            if has_a_package and package_of(x) == "unified_api":
                return True
    return False
