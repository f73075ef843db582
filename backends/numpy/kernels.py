"""The NumPy backend's registry, with its kernels for checks, indexing and sorting.

Most kernels come from a planner, which is called once for each combination of input specs and
attributes, and so can do in advance whatever depends only on the specs and attributes.

The kernels that update a part of an array take `copy`, as `np.array` does. The compiler passes
`None` when the array may be overwritten. A `window` says what a slice takes: for each leading axis,
an index or a tuple `(start, count, step)`.
"""

import contextvars
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from unified_api.backends.shared.accumulation import scatter_add_dtype
from unified_api.backends.shared.kernels import as_key
from unified_api.backends.shared.registry import Registry
from unified_api.core import Array, Ints, Kernel, TensorSpec, dtypes
from unified_api.ops.indexing.subscripts import Window

F = TypeVar("F", bound=Callable[..., Any])

_MIN_MERGED_INDICES = 2048  # for fewer, merging the indices takes longer than it saves

registry = Registry(np, "scipy.special")
planner, kernel = registry.planner, registry.kernel

# XLA makes NaN and infinity silently, so NumPy must too. It keeps its error state in a context
# variable, and copying a context that has it set is many times cheaper than `np.errstate`.
_quiet_context = contextvars.Context()
_quiet_context.run(np.seterr, all="ignore")


def without_warnings(kernel: Kernel, input_count: int | None = None) -> Kernel:
    """Return the kernel with NumPy's floating-point warnings turned off."""
    copy = _quiet_context.copy
    # Every eager op passes through here, and named parameters are quicker than `*arrays`.
    if input_count == 1:
        return lambda x: copy().run(kernel, x)
    if input_count == 2:
        return lambda a, b: copy().run(kernel, a, b)
    return lambda *arrays: copy().run(kernel, *arrays)


def takes_out(kernel: F) -> F:
    """Mark a kernel that writes into `out` if that is given, and otherwise returns a new array."""
    kernel.takes_out = True  # type: ignore[attr-defined]
    return kernel


# A check's kernel returns whether it failed, and an integer for the error's message.
kernel["fail"] = lambda failed, detail, **_: (failed, detail)
kernel["require"] = lambda ok, **_: (not ok.all(), 0)


@kernel
def check_index(index: Array, size: int, lowest: int, name: str) -> tuple[bool, int]:
    """Return whether any index is outside `range(lowest, size)`, and the index to report if so."""
    if not index.size:
        return False, 0
    # On small arrays this is quicker than `min` and `max`, which are slow to start.
    low, high = index.item(index.argmin()), index.item(index.argmax())
    if high >= size:
        return True, high
    return low < lowest, low


@planner
def reshape(x: TensorSpec, shape: Ints) -> Kernel:
    return operator.methodcaller("reshape", shape)


@planner
def slice_(x: TensorSpec, window: Window) -> Kernel:
    return operator.itemgetter(as_key(window))


@planner
def unslice(x: TensorSpec, window: Window, shape: Ints) -> Kernel:
    """Plan the transpose of `slice`, which gives zeros of this `shape` with `x` in the window."""
    key = as_key(window)

    def run(part: Array) -> Array:
        whole = np.zeros(shape, x.dtype)
        whole[key] = part
        return whole

    return run


def _flat_indexer(x: TensorSpec, indices: Sequence[TensorSpec]) -> Callable[..., Array] | None:
    """Return a function that merges indices into the leading axes of `x`, if that is quicker.

    NumPy has fast loops only for a single index. Merging costs little, as the indices are usually
    far smaller than the shape that they broadcast to.
    """
    count = math.prod(np.broadcast_shapes(*[index.dims for index in indices]))
    if len(indices) == 1 or count < _MIN_MERGED_INDICES or not x.size:
        return None
    sizes = x.dims[: len(indices)]
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]

    def merge(*indices: Array) -> Array:
        terms = [
            np.where(i < 0, i + n, i) * stride for i, n, stride in zip(indices, sizes, strides)
        ]
        return functools.reduce(np.add, terms)

    return merge


@planner
def gather(x: TensorSpec, *indices: TensorSpec) -> Kernel | None:
    merge = _flat_indexer(x, indices)
    if merge is None:
        return None
    rows_shape = (-1, *x.dims[len(indices) :])

    def run(whole: Array, *indices: Array) -> Array:
        if not whole.flags.c_contiguous:  # the reshape would copy all of it
            return whole[indices]
        return whole.reshape(rows_shape).take(merge(*indices), axis=0)

    return run


def _plan_scatter(
    combine: np.ufunc, whole: TensorSpec, updates: TensorSpec, *indices: TensorSpec
) -> Kernel:
    """Plan a scatter that combines each update with the element at its index."""
    # A half-precision total would lose its digits if one element had many updates.
    total_dtype = dtypes.float32 if whole.dtype in dtypes.HALF else whole.dtype
    if combine is np.add:
        total_dtype = scatter_add_dtype(whole.dtype, updates.dims, whole.rank - len(indices))
    narrows = total_dtype != whole.dtype
    merge = _flat_indexer(whole, indices)
    rows_shape = (-1, *whole.dims[len(indices) :])

    def run(x: Array, updates: Array, *indices: Array, copy: bool | None = True) -> Array:
        result = np.array(x, total_dtype, copy=copy)
        updates = updates.astype(total_dtype, copy=False)
        if merge and result.flags.c_contiguous:
            flat_index = merge(*indices).ravel()
            combine.at(result.reshape(rows_shape), flat_index, updates.reshape(rows_shape))
        else:
            combine.at(result, indices, updates)
        return result.astype(whole.dtype) if narrows else result

    return run


planner.update(
    scatter_add=functools.partial(_plan_scatter, np.add),
    scatter_multiply=functools.partial(_plan_scatter, np.multiply),
    scatter_max=functools.partial(_plan_scatter, np.maximum),
    scatter_min=functools.partial(_plan_scatter, np.minimum),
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
    """Plan `x[indices] = updates`, in which the last update wins if an index is repeated."""
    indexed_shape, row_shape = x.dims[: len(indices)], x.dims[len(indices) :]
    merge = _flat_indexer(x, indices) or (
        lambda *indices: np.ravel_multi_index(indices, indexed_shape, mode="wrap")
    )

    def set_rows(whole: Array, updates: Array, *indices: Array, copy: bool | None = True) -> Array:
        result = np.array(whole, order="C", copy=copy)
        if updates.size:
            # NumPy writes in order only if there is a single, flat index.
            flat_index = np.ravel(merge(*indices))
            result.reshape(-1, *row_shape)[flat_index] = updates.reshape(-1, *row_shape)
        return result

    def set_row(whole: Array, updates: Array, *indices: Array, copy: bool | None = True) -> Array:
        result = np.array(whole, order="C", copy=copy)
        result[indices] = updates
        return result

    return set_rows if any(index.ndim for index in indices) else set_row


@planner
def sort(x: TensorSpec, axis: int) -> Kernel:
    # The unstable sort is many times faster, and differs only in the order of 0.0 and -0.0.
    # So only floats that include a zero need the stable sort.
    if x.dtype in dtypes.FLOATING:
        return lambda array: np.sort(array, axis, stable=not array.all())
    return functools.partial(np.sort, axis=axis)
