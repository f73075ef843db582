"""Gradients of indexing. Reading and writing are each other's transposes."""

from unified_api.gradients.backward import define
from unified_api.ops.creation import zeros_like
from unified_api.ops.indexing import gather_op, scatter_add_op, slice_op, unslice_op

define("slice", lambda g, y, x, window: unslice_op(g, window=window, shape=x.shape))
define("unslice", lambda g, y, x, window, shape: slice_op(g, window=window))
define("gather", lambda g, y, x, *indices: scatter_add_op(zeros_like(x), g, *indices))
define(
    "scatter_add",
    lambda g, y, x, updates, *indices: g,
    lambda g, y, x, updates, *indices: gather_op(g, *indices),
)
