"""The table of shared kernels."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from unified_api.core.backend import Kernel
from unified_api.core.op import Attrs, Op
from unified_api.errors import BackendError

F = TypeVar("F", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}


def kernel(function: F) -> F:
    """Register `function(xp, *arrays, **attrs)` for the op of its name, less any underscores."""
    KERNELS[function.__name__.strip("_")] = function
    return function


def find_kernel(xp: Any, special: str, op: Op, attrs: Attrs) -> Kernel:
    """The op's entry in the table or, for an elementwise op, the library's function of its name.

    `special` names the module of special functions, which is imported only if it is needed.
    """
    if op.name in KERNELS:
        return functools.partial(KERNELS[op.name], xp, **attrs)
    if op.elementwise and not attrs:
        found: Kernel | None = getattr(xp, op.name, None)
        found = found or getattr(importlib.import_module(special), op.name, None)
        if found is not None:
            return found
    raise BackendError(f"{op.name}: there is no kernel for this op on {xp.__name__}")
