"""NumPy's kernel for `top_k`, which gives the indices of the `k` largest elements along an axis.

It avoids sorting everything. It first finds a lower bound on each row's `k`-th largest element, and
then sorts only the *candidates*, the elements that reach that bound. NaN counts as the largest
value, and ties go to the lower index.
"""

import functools
import math

import numpy as np

from unified_api.backends.numpy.kernels import planner
from unified_api.core import Array, Kernel, TensorSpec, dtypes

# Rows up to this length, and arrays up to this size, are quicker to sort whole than to filter.
_SHORT_ROW = 8
_SMALL_ARRAY = 512
# From this many elements on, the bound is taken from the maxima of groups of a row's elements. That
# bound is looser than the exact one, but saves more time than it costs.
_MIN_SIZE_FOR_GROUPS = 1 << 15
_GROUPS_PER_RESULT = 16  # with fewer than `16 * k` groups, too many elements become candidates
_MIN_GROUPS = 128  # NumPy's inner loop runs across the groups, and is slow if it is short


@planner
def top_k(x: TensorSpec, k: int, axis: int) -> Kernel | None:
    result_shape = (*x.dims[:axis], k, *x.dims[axis + 1 :])
    if x.dtype in dtypes.HALF or 0 in result_shape:
        return None
    if k == 1:
        return lambda array: array.argmax(axis, keepdims=True)
    if x.rank == 1:
        return functools.partial(_top_k_of_vector, k)
    row_length = x.dims[axis]
    is_small = row_length <= max(k, _SHORT_ROW) or math.prod(x.dims) <= _SMALL_ARRAY
    search = _top_k_by_sorting if is_small else _top_k_by_filtering

    def run(array: Array) -> Array:
        axis_last = np.ascontiguousarray(array.swapaxes(axis, -1))
        indices = search(k, axis_last.reshape(-1, row_length))
        return indices.reshape(*axis_last.shape[:-1], k).swapaxes(axis, -1)

    return run


def _top_k_by_sorting(k: int, rows: Array) -> Array:
    """Return the indices of each row's `k` largest elements, largest first, by a full sort."""
    # Reversing before and after a stable ascending sort puts NaN first, and keeps ties in order.
    reversed_indices = rows[:, ::-1].argsort(stable=True)[:, : -k - 1 : -1]
    return rows.shape[1] - 1 - reversed_indices


def _find_candidates(k: int, x: Array) -> Array:
    """Return sorted flat indices that cover at least the `k` largest elements of each row."""
    groups = max(_GROUPS_PER_RESULT * k, _MIN_GROUPS)
    group_size = x.shape[-1] // groups
    if x.size >= _MIN_SIZE_FOR_GROUPS and group_size > 1:
        grouped = x[..., : group_size * groups].reshape(*x.shape[:-1], group_size, groups)
        sample = grouped.max(-2)
    else:
        sample = x.copy()
    sample.partition(-k)
    is_below_bound = x < sample[..., -k, None]  # false for NaN, so NaN stays a candidate
    return (~is_below_bound).ravel().nonzero()[0]


def _top_k_of_vector(k: int, x: Array) -> Array:
    candidates = _find_candidates(k, x)[::-1]  # reversed twice, as in `_top_k_by_sorting`
    return candidates[x[candidates].argsort(stable=True)[: -k - 1 : -1]]


def _top_k_by_filtering(k: int, rows: Array) -> Array:
    """Gather each row's candidates into one row of a narrow matrix, and sort that matrix."""
    row_count, row_length = rows.shape
    candidates = _find_candidates(k, rows)
    values = rows.take(candidates)
    if len(candidates) == row_count * k:
        row_starts = np.arange(0, len(candidates), k)
        matrix = values.reshape(row_count, k)
    else:
        row_starts = candidates.searchsorted(np.arange(0, rows.size, row_length))
        counts = np.diff(row_starts, append=len(candidates))[:, None]
        # A short row is padded with copies of its smallest candidate, which lose every tie.
        matrix = np.fmin.reduceat(values, row_starts)[:, None].repeat(counts.max(), 1)
        matrix[np.arange(matrix.shape[1]) < counts] = values
    return candidates[row_starts[:, None] + _top_k_by_sorting(k, matrix)] % row_length
