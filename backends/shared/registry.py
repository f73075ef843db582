"""The tables in which a backend over a NumPy-like library registers its kernels and finds them.

A kernel is registered under its op's name, in one of three forms:

- A *planner*, `function(*specs, **attrs)`, is called once for each combination of input specs and
  attributes. It returns a kernel that suits them, or `None` to leave them to the next form.
- A plain kernel, `function(*arrays, **attrs)`, serves all specs.
- A shared kernel, `function(xp, *arrays, **attrs)`, serves all libraries. `xp` is the module.

An elementwise op that has none of these may use the library's function of the same name.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, final

from unified_api.core import Attrs, Kernel, Op, TensorSpec
from unified_api.errors import BackendError

F = TypeVar("F", bound=Callable[..., Any])

# The composites that the Array API standard specifies, so that a library's function of the same
# name computes the same thing. For any other name, such as a user's `exp2`, that is not certain.
_STANDARD_COMPOSITES = frozenset(
    """abs bitwise_invert ceil copysign cosh greater greater_equal hypot isfinite isinf isnan
    less_equal log10 log2 logaddexp logical_and logical_not logical_or logical_xor maximum minimum
    not_equal positive reciprocal round sign sinh square subtract tan trunc
    """.split()  # noqa: SIM905
)


@final
class OpTable(dict[str, Callable[..., Any]]):
    """A dict from op names to functions, and a decorator that adds a function under its own name.

    Underscores around the name are dropped, so `sum_` is registered for the op `sum`.
    """

    def __call__(self, function: F) -> F:
        self[function.__name__.strip("_")] = function
        return function


shared = OpTable()


@final
class Registry:
    """The kernels of one backend.

    Args:
        xp: The library's NumPy-like module, such as `jax.numpy`.
        special: The name of its module of special functions, such as `"scipy.special"`. That
            module is imported only for a primitive that `xp` lacks, since importing it is slow.

    Attributes:
        planner: The backend's planners.
        kernel: The backend's plain kernels.
    """

    def __init__(self, xp: Any, special: str) -> None:
        self._xp = xp
        self._special = special
        self.planner = OpTable()
        self.kernel = OpTable()

    def supports(self, op: Op) -> bool:
        """Return whether the op is registered in some form, or is a function of `xp`."""
        is_registered = any(op.name in table for table in (self.planner, self.kernel, shared))
        return is_registered or (_is_found_by_name(op) and hasattr(self._xp, op.name))

    def find(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel | None:
        """Return the op's kernel for these input specs, or `None` for a composite that has none.

        Raises:
            BackendError: If the op is a primitive and has no kernel.
        """
        name = op.name
        found: Kernel | None = self.planner[name](*specs, **attrs) if name in self.planner else None
        if found is None and name in self.kernel:
            found = partial(self.kernel[name], **attrs)
        if found is None and name in shared:
            found = partial(shared[name], self._xp, **attrs)
        if found is None and _is_found_by_name(op):
            found = getattr(self._xp, name, None)
            if found is None and op.definition is None:
                found = getattr(importlib.import_module(self._special), name, None)
        if found is None and op.definition is None:
            raise BackendError(
                f"{name}: there is no kernel for this op on {self._xp.__name__}; "
                "give the op a `definition`, or use a backend that has a kernel for it"
            )
        return found


def _is_found_by_name(op: Op) -> bool:
    """Return whether the library's function of the op's name may serve as its kernel."""
    if not op.elementwise or op.attrs:
        return False
    return op.definition is None or op.name in _STANDARD_COMPOSITES
