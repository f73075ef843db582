"""Where a walk stops, and what it must know of the state that libraries' objects have."""

import array
import functools
import io
import operator
import os
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from unified_api.core.backend import owner
from unified_api.tracing.guards.slots import as_array

COMPARED_BYTES = 1 << 20  # comparing so much takes about as long as a small model's step

# Their code is not read, and their own state is taken to have no bearing on a model.
_LIBRARIES = frozenset(
    """unified_api numpy scipy ml_dtypes jax jaxlib torch numba pandas einops matplotlib tqdm
    pytest _pytest hypothesis absl IPython""".split()  # noqa: SIM905
)
# Where their wrappers, descriptors and collections keep what they were given.
INSIDES = frozenset(
    """__wrapped__ __func__ __self__ func args keywords fget registry dispatcher default_factory
    data maps""".split()  # noqa: SIM905
)
_GENERATORS = ("Random", "RandomState", "Generator", "default_rng")
_IMMUTABLE_TYPE = 1 << 8  # in `__flags__`


def is_library(x: Any) -> bool:
    """Whether a module, a class or a function is Python's, an array library's or ours."""
    if isinstance(x, types.ModuleType | types.FunctionType):
        names = x.__globals__ if isinstance(x, types.FunctionType) else vars(x)
        return is_library_name(names.get("__name__"))
    if x.__flags__ & _IMMUTABLE_TYPE or not isinstance(x.__module__, str):  # it is written in C
        return True
    if x.__module__ in ("builtins", "types", "abc"):
        return x.__name__ in vars(sys.modules[x.__module__])  # they also make classes for users
    return is_library_name(x.__module__)


@functools.cache
def is_library_name(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:  # unless a file of the user's has taken the name
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(os.path.dirname(os.__file__))
    return package in _LIBRARIES


def is_plain_function(x: Any) -> bool:
    """Whether it is a library's function or class that holds nothing of the user's."""
    if isinstance(x, types.FunctionType):
        wrapped = vars(x).get("__wrapped__")
        return is_library(x) and (wrapped is None or is_plain_function(wrapped))
    if isinstance(x, types.BuiltinFunctionType):
        return isinstance(x.__self__, types.ModuleType | None)
    return is_library(x) if isinstance(x, type) else isinstance(x, _BUILT_IN)


_BUILT_IN = (np.ufunc, types.MethodDescriptorType, types.WrapperDescriptorType)


def is_any_array(x: Any) -> bool:
    mro = type(x).__mro__
    of_a_library = any("__array__" in vars(cls) and is_library(cls) for cls in mro)
    return of_a_library or isinstance(x, bytearray | memoryview | array.array)


def is_compared(x: Any) -> bool | None:
    """Whether an array's contents are compared at each call; `None` if they should be."""
    if owner(x):  # it is immutable
        return False
    try:
        values = as_array(x)
    except (TypeError, ValueError, RuntimeError):
        return None
    if values.nbytes <= COMPARED_BYTES:
        return True
    return False if isinstance(x, np.ndarray) and not x.flags.writeable else None


def is_generator(x: Any) -> bool:
    """Whether it holds the state of Python's or NumPy's random numbers."""
    if isinstance(x, random.Random):
        return not isinstance(x, random.SystemRandom)
    return type(x).__name__ in _GENERATORS and type(x).__module__.startswith("numpy.random")


def makes_a_generator(x: Any) -> bool:
    of_a_library = str(getattr(x, "__module__", "")).startswith(("numpy.random", "random"))
    return of_a_library and getattr(x, "__name__", None) in _GENERATORS


def global_generators() -> Iterator[tuple[str, Any]]:
    yield "random", random.random.__self__  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        yield "np.random", np.random.random.__self__  # type: ignore[attr-defined]


def is_inscrutable(x: Any) -> bool:
    """Whether using it may give something new each time, with no state to show that."""
    if isinstance(x, Iterator):
        return is_library(type(x)) and not isinstance(x, io.IOBase)
    return isinstance(x, random.SystemRandom) or any(x is f for f in (eval, exec, globals, locals))


def finds_attributes(x: Any) -> bool:
    """Whether code that has it may read attributes that it does not name, or note their absence."""
    getters = (operator.attrgetter, operator.methodcaller)
    return type(x) in getters or any(x is f for f in (*getters, getattr, hasattr, AttributeError))


def differentiates(x: Any) -> bool:
    """Whether it is `ua.grad` or one of its kin, or what they return."""
    maker = x if isinstance(x, types.FunctionType) else type(x)
    return maker.__module__ == "unified_api.gradients.transforms"
