"""Where a backend over a NumPy-like module keeps its kernels, and finds those that are shared."""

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
    """Functions by op name. As a decorator it files one under its own, less any underscores."""

    def __call__(self, function: F) -> F:
        self[function.__name__.strip("_")] = function
        return function


shared = OpTable()  # of `function(xp, *arrays, **attrs)`


@final
class Registry:
    """One backend's kernels. `special` names its module of special functions."""

    def __init__(self, xp: Any, special: str) -> None:
        self._xp, self._special = xp, special
        self.planner = OpTable()  # of `function(*specs, **attrs)`, which gives a kernel or `None`
        self.kernel = OpTable()  # of `function(*arrays, **attrs)`

    def supports(self, op: Op) -> bool:
        filed = any(op.name in table for table in (self.planner, self.kernel, shared))
        return filed or (_goes_by_name(op) and hasattr(self._xp, op.name))

    def find(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel | None:
        """Its own kernel, the shared one, or the library's elementwise function of the op's name.

        Only a composite may have none.
        """
        name = op.name
        found: Kernel | None = self.planner[name](*specs, **attrs) if name in self.planner else None
        if found is None and name in self.kernel:
            found = partial(self.kernel[name], **attrs)
        if found is None and name in shared:
            found = partial(shared[name], self._xp, **attrs)
        if found is None and _goes_by_name(op):
            found = getattr(self._xp, name, None)
            if found is None and op.definition is None:  # that module is slow to import
                found = getattr(importlib.import_module(self._special), name, None)
        if found is None and op.definition is None:
            raise BackendError(f"{name}: there is no kernel for this op on {self._xp.__name__}")
        return found


def _goes_by_name(op: Op) -> bool:
    """Return whether the library's function of the op's name may serve as its kernel."""
    if not op.elementwise or op.attrs:
        return False
    return op.definition is None or op.name in _STANDARD_COMPOSITES
