"""`top_k` without sorting everything: only the elements that reach a bound are sorted."""

import functools
import math

import numpy as np

from unified_api.backends.numpy.kernels import planner
from unified_api.core import Array, Kernel, TensorSpec, dtypes

_SHORT = 8  # rows of this length are sooner sorted than sifted
_FEW = 512  # and so is a matrix of this many elements
_MANY = 1 << 15  # from this many elements on, a rough bound saves more time than it costs
_GROUPS = 16  # for each element that is wanted; with fewer, a bound lets too many others through
_RUN = 128  # NumPy's inner loop should be at least this long


@planner
def top_k(x: TensorSpec, k: int, axis: int) -> Kernel | None:
    shape, size = (*x.dims[:axis], k, *x.dims[axis + 1 :]), x.dims[axis]
    if x.dtype in dtypes.HALF or 0 in shape:
        return None
    if k == 1:
        return lambda array: array.argmax(axis, keepdims=True)
    if x.rank == 1:
        return functools.partial(_in_vector, k)
    search = _sorted if size <= max(k, _SHORT) or math.prod(x.dims) <= _FEW else _in_rows

    def run(array: Array) -> Array:
        moved = np.ascontiguousarray(array.swapaxes(axis, -1))
        found = search(k, moved.reshape(-1, size))
        return found.reshape(*moved.shape[:-1], k).swapaxes(axis, -1)

    return run


def _sorted(k: int, rows: Array) -> Array:
    """Reversing before and after an ascending sort puts NaN first, and keeps ties in order."""
    return rows.shape[1] - 1 - rows[:, ::-1].argsort(stable=True)[:, : -k - 1 : -1]


def _candidates(k: int, x: Array) -> Array:
    """The flat positions of at least `k` elements of each row, with its largest among them."""
    groups = max(_GROUPS * k, _RUN)
    if x.size >= _MANY and (depth := x.shape[-1] // groups) > 1:
        peaks = x[..., : depth * groups].reshape(*x.shape[:-1], depth, groups).max(-2)
    else:
        peaks = x.copy()
    peaks.partition(-k)
    below = x < peaks[..., -k, None]  # which no NaN is
    return (~below).ravel().nonzero()[0]


def _in_vector(k: int, x: Array) -> Array:
    found = _candidates(k, x)[::-1]
    return found[x[found].argsort(stable=True)[: -k - 1 : -1]]


def _in_rows(k: int, rows: Array) -> Array:
    count, size = rows.shape
    found = _candidates(k, rows)
    values = rows.take(found)
    if len(found) == count * k:
        starts, matrix = np.arange(0, len(found), k), values.reshape(count, k)
    else:  # short rows are filled with their smallest candidate, whose copies lose every tie
        starts = found.searchsorted(np.arange(0, rows.size, size))
        lengths = np.diff(starts, append=len(found))[:, None]
        matrix = np.fmin.reduceat(values, starts)[:, None].repeat(lengths.max(), 1)
        matrix[np.arange(matrix.shape[1]) < lengths] = values
    return found[starts[:, None] + _sorted(k, matrix)] % size
