"""NumPy's own kernels. Each is chosen once for a signature, so it can suit the shapes."""

import contextvars
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from unified_api.backends.shared import find_kernel
from unified_api.backends.shared.structural import Axes, as_key
from unified_api.core import dtypes
from unified_api.core.backend import Kernel
from unified_api.core.op import Attrs, Op
from unified_api.core.spec import TensorSpec
from unified_api.core.tensor import Array
from unified_api.ops.indexing import Window

F = TypeVar("F", bound=Callable[..., Any])

PLANNERS: dict[str, Callable[..., Kernel | None]] = {}

# XLA makes NaN and infinity silently, so NumPy must too. It keeps its error state in a context
# variable, and copying a context that has it set is many times cheaper than `np.errstate`.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")


def quietly(kernel: Kernel) -> Kernel:
    """The kernel, without NumPy's floating-point warnings."""
    copy = _quiet.copy
    return lambda *arrays: copy().run(kernel, *arrays)


def fills(kernel: F) -> F:
    """Mark a kernel that takes an optional `out` to write into, and otherwise gives a new array."""
    kernel.fills = True  # type: ignore[attr-defined]
    return kernel


def takes_out(kernel: Kernel) -> bool:
    return isinstance(kernel, np.ufunc) or hasattr(kernel, "fills")


def planner(function: F) -> F:
    """Register `function(*specs, **attrs)`, which gives a kernel, or `None` for the shared one."""
    PLANNERS[function.__name__.strip("_")] = function
    return function


def select(op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
    """The kernel for one signature of an op."""
    if (host := op.host) is not None:
        return lambda *arrays: host(*map(np.asarray, arrays), **attrs)
    plan = PLANNERS.get(op.name)
    kernel = (plan and plan(*specs, **attrs)) or find_kernel(np, "scipy.special", op, attrs)
    if op.error is not None:
        return _raising(kernel, functools.partial(op.error, **attrs))
    if not op.multiple and any(spec.dtype in dtypes.HALF for spec in specs):
        # Much of NumPy and SciPy has no half-precision loop, and answers in a wider dtype.
        dtype = op.output_specs(specs, attrs)[0].dtype
        return lambda *arrays: kernel(*arrays).astype(dtype, copy=False)
    return kernel


def _raising(check: Kernel, error: Callable[[int], Exception]) -> Kernel:
    def run(*arrays: Array) -> tuple[()]:
        failed, detail = check(*arrays)
        if failed:
            raise error(int(detail))
        return ()

    return run


@planner
def reshape(x: TensorSpec, shape: Axes) -> Kernel:
    return operator.methodcaller("reshape", shape)


@planner
def slice_(x: TensorSpec, window: Window) -> Kernel:
    return operator.itemgetter(as_key(window))


@planner
def unslice(x: TensorSpec, window: Window, shape: Axes) -> Kernel:
    key = as_key(window)

    def run(part: Array) -> Array:
        whole = np.zeros(shape, x.dtype)
        whole[key] = part
        return whole

    return run


@planner
def scatter_add(whole: TensorSpec, *_: TensorSpec) -> Kernel:
    wide = dtypes.float32 if whole.dtype in dtypes.HALF else whole.dtype  # or many repeats stall

    def run(x: Array, updates: Array, *indices: Array) -> Array:
        result = np.array(x, wide)
        np.add.at(result, indices, updates.astype(wide, copy=False))
        return result

    return run
