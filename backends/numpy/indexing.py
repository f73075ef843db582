"""NumPy's kernels for updates and sorting."""

import functools

import numpy as np

from unified_api.backends.numpy.kernels import planner
from unified_api.backends.shared.structural import as_key
from unified_api.core import Array, Kernel, TensorSpec, dtypes
from unified_api.ops.keys import Window


@planner
def set_slice(x: TensorSpec, part: TensorSpec, window: Window) -> Kernel:
    key = as_key(window)

    def run(whole: Array, part: Array) -> Array:
        result = np.array(whole)
        result[key] = part
        return result

    return run


@planner
def scatter_set(x: TensorSpec, updates: TensorSpec, *indices: TensorSpec) -> Kernel:
    leading, rest = x.dims[: len(indices)], x.dims[len(indices) :]

    def run(whole: Array, updates: Array, *indices: Array) -> Array:
        result = np.array(whole, order="C")
        if updates.size:
            # NumPy writes in order, so that the last wins, only if there is one flat index.
            flat = np.ravel(np.ravel_multi_index(indices, leading, mode="wrap"))
            result.reshape(-1, *rest)[flat] = updates.reshape(-1, *rest)
        return result

    return run


@planner
def sort(x: TensorSpec, axis: int) -> Kernel:
    # The unstable sort is many times faster, and differs only in the order of 0.0 and -0.0.
    if x.dtype in dtypes.FLOATING:
        return lambda array: np.sort(array, axis, stable=not array.all())
    return functools.partial(np.sort, axis=axis)
