"""The definitions of the ops that move elements: stacking, writing a slice, and scattering.

A *window* says what a slice covers. For each leading axis, it has either an index that drops the
axis or the `(start, count, step)` of the entries that are kept.
"""

from functools import partial

import numpy as np

from unified_api.core import Ints, Tensor
from unified_api.core.context import define
from unified_api.ops.creation import zeros
from unified_api.ops.elementwise import maximum, minimum, multiply
from unified_api.ops.indexing.declarations import gather_op, scatter_set_op, set_slice_op
from unified_api.ops.indexing.subscripts import Window
from unified_api.ops.manipulation import concat, reshape
from unified_api.ops.scatter_segments import Combine, segment_scan, sort_into_segments
from unified_api.ops.tensor.conversion import to_tensor


def _set_slice(x: Tensor, part: Tensor, window: Window) -> Tensor:
    """Write `part` with a scatter, whose indices broadcast to the grid that the window covers."""
    if not window:
        return part
    ranges = [entry for entry in window if isinstance(entry, tuple)]
    grid = iter(np.ix_(*[start + step * np.arange(count) for start, count, step in ranges]))
    indices = [to_tensor(next(grid) if isinstance(entry, tuple) else entry) for entry in window]
    return scatter_set_op(x, part, *indices)


def _unslice(part: Tensor, window: Window, shape: Ints) -> Tensor:
    return set_slice_op(zeros(shape, part.dtype), part, window=window)


def _scatter_combining(combine: Combine, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """Combine each element of `x` with all the updates at its index.

    The updates are sorted by the position that they go to, and get a running total within each
    position. A position's last total includes all its updates, and `scatter_set` keeps the last.
    """
    if updates.size == 0:
        return x
    flat = reshape(x, (-1, *x.shape[len(indices) :]))
    values, positions, _ = sort_into_segments(x, updates, indices)
    totals = combine(gather_op(flat, positions), segment_scan(combine, values, positions))
    return reshape(scatter_set_op(flat, totals, positions), x.shape)


define("stack", lambda *xs: concat([x[None] for x in xs]))
define("unstack", lambda x: [x[i] for i in range(len(x))])
define("set_slice", _set_slice)
define("unslice", _unslice)
define("scatter_max", partial(_scatter_combining, maximum))
define("scatter_min", partial(_scatter_combining, minimum))
define("scatter_multiply", partial(_scatter_combining, multiply))
