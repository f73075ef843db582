"""NumPy's own kernels. Each is chosen once for a signature, so it can suit the shapes."""

import contextvars
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from unified_api.backends.shared.kernels import as_key
from unified_api.backends.shared.registry import Registry
from unified_api.core import Array, Ints, Kernel, TensorSpec, dtypes
from unified_api.ops.indexing.subscripts import Window

F = TypeVar("F", bound=Callable[..., Any])

registry = Registry(np, "scipy.special")
planner, kernel = registry.planner, registry.kernel

# XLA makes NaN and infinity silently, so NumPy must too. It keeps its error state in a context
# variable, and copying a context that has it set is many times cheaper than `np.errstate`.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")


def quietly(kernel: Kernel, inputs: int = 0) -> Kernel:
    """The kernel, without NumPy's floating-point warnings. Naming its inputs makes it quicker."""
    copy = _quiet.copy
    if inputs == 1:
        return lambda x: copy().run(kernel, x)
    if inputs == 2:
        return lambda a, b: copy().run(kernel, a, b)
    return lambda *arrays: copy().run(kernel, *arrays)


def fills(kernel: F) -> F:
    """Mark a kernel that takes an optional `out` to write into, and otherwise gives a new array."""
    kernel.fills = True  # type: ignore[attr-defined]
    return kernel


kernel["fail"] = lambda failed, detail, **_: (failed, detail)
kernel["require"] = lambda ok, **_: (not ok.all(), 0)


@kernel
def check_index(index: Array, size: int, lowest: int, name: str) -> tuple[bool, int]:
    if not index.size:
        return False, 0
    low, high = index.item(index.argmin()), index.item(index.argmax())  # `min` is slow to start
    return low < lowest or high >= size, high if high >= size else low


@planner
def reshape(x: TensorSpec, shape: Ints) -> Kernel:
    return operator.methodcaller("reshape", shape)


@planner
def slice_(x: TensorSpec, window: Window) -> Kernel:
    return operator.itemgetter(as_key(window))


@planner
def unslice(x: TensorSpec, window: Window, shape: Ints) -> Kernel:
    key = as_key(window)

    def run(part: Array) -> Array:
        whole = np.zeros(shape, x.dtype)
        whole[key] = part
        return whole

    return run


def _scatter(combine: np.ufunc, whole: TensorSpec, *_: TensorSpec) -> Kernel:
    wide = dtypes.float32 if whole.dtype in dtypes.HALF else whole.dtype  # or many repeats stall

    def run(x: Array, updates: Array, *indices: Array, copy: bool | None = True) -> Array:
        result = np.array(x, wide, copy=copy)
        combine.at(result, indices, updates.astype(wide, copy=False))
        return result

    return run


planner.update(
    scatter_add=functools.partial(_scatter, np.add),
    scatter_multiply=functools.partial(_scatter, np.multiply),
    scatter_max=functools.partial(_scatter, np.maximum),
    scatter_min=functools.partial(_scatter, np.minimum),
)


@planner
def set_slice(x: TensorSpec, part: TensorSpec, window: Window) -> Kernel:
    key = as_key(window)

    def run(whole: Array, part: Array, copy: bool | None = True) -> Array:
        result = np.array(whole, copy=copy)
        result[key] = part
        return result

    return run


@planner
def scatter_set(x: TensorSpec, updates: TensorSpec, *indices: TensorSpec) -> Kernel:
    leading, rest = x.dims[: len(indices)], x.dims[len(indices) :]

    def run(whole: Array, updates: Array, *indices: Array, copy: bool | None = True) -> Array:
        result = np.array(whole, order="C", copy=copy)
        if updates.size:
            # NumPy writes in order, so that the last wins, only if there is one flat index.
            flat = np.ravel(np.ravel_multi_index(indices, leading, mode="wrap"))
            result.reshape(-1, *rest)[flat] = updates.reshape(-1, *rest)
        return result

    def run_at_one_place(
        whole: Array, updates: Array, *indices: Array, copy: bool | None = True
    ) -> Array:
        result = np.array(whole, order="C", copy=copy)
        result[indices] = updates
        return result

    return run if any(index.ndim for index in indices) else run_at_one_place


@planner
def sort(x: TensorSpec, axis: int) -> Kernel:
    # The unstable sort is many times faster, and differs only in the order of 0.0 and -0.0.
    if x.dtype in dtypes.FLOATING:
        return lambda array: np.sort(array, axis, stable=not array.all())
    return functools.partial(np.sort, axis=axis)
