"""Gradients of indexing. Reading and writing are each other's transposes."""

import math

from unified_api.core import Tensor, dtypes
from unified_api.gradients.table import define
from unified_api.ops.creation import arange, zeros, zeros_like
from unified_api.ops.elementwise import equal, where
from unified_api.ops.indexing import (
    gather_op,
    scatter_add_op,
    scatter_set_op,
    set_slice_op,
    slice_op,
    unslice_op,
)
from unified_api.ops.manipulation import reshape


def _winning_updates(g: Tensor, y: Tensor, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """An update that a later one overwrote has no effect. Scattering their numbers shows which."""
    rest = x.ndim - len(indices)
    shape = updates.shape[: updates.ndim - rest]
    numbers = reshape(arange(math.prod(shape)), shape)
    written = scatter_set_op(zeros(x.shape[: len(indices)], dtypes.int64), numbers, *indices)
    won = equal(gather_op(written, *indices), numbers)
    return where(reshape(won, shape + (1,) * rest), gather_op(g, *indices), 0)


define("slice", lambda g, y, x, window: unslice_op(g, window=window, shape=x.shape))
define("unslice", lambda g, y, x, window, shape: slice_op(g, window=window))
define("gather", lambda g, y, x, *indices: scatter_add_op(zeros_like(x), g, *indices))
define(
    "scatter_add",
    lambda g, y, x, updates, *indices: g,
    lambda g, y, x, updates, *indices: gather_op(g, *indices),
)
define(
    "set_slice",
    lambda g, y, x, part, window: set_slice_op(g, zeros_like(part), window=window),
    lambda g, y, x, part, window: slice_op(g, window=window),
)
define(
    "scatter_set",
    lambda g, y, x, updates, *indices: scatter_set_op(g, zeros_like(updates), *indices),
    _winning_updates,
)
