"""The ops that read and write parts of a tensor, and the rules that infer their output specs.

There are two families. The slice ops take a *window*, which is an attribute and so is fixed in a
graph: for each leading axis, either an index that drops the axis or the `(start, count, step)` of
the entries to keep. The gather and scatter ops take their indices as int64 tensors, in which a
negative index counts from the end. They do not check that an index is in range, so `check_index`
must see a user's indices first.
"""

from unified_api.core import Ints, Op, TensorSpec, broadcast_shape, dtypes
from unified_api.errors import ShapeError
from unified_api.ops.indexing.subscripts import Window, out_of_range
from unified_api.ops.inference import declare_check, demand, transposed, typed


def _fits_axis(entry: int | tuple[int, int, int], size: int) -> bool:
    """Return whether one entry of a window stays inside an axis of this size."""
    start, count, step = (entry, 1, 1) if isinstance(entry, int) else entry
    if step == 0:
        return False
    last = start + (count - 1) * step
    return count == 0 or (0 <= start < size and 0 <= last < size)


def _infer_slice(x: TensorSpec, window: Window) -> TensorSpec:
    if len(window) > x.rank or not all(map(_fits_axis, window, x.dims)):
        raise ShapeError(f"the window {window} and the shape {x.shape} do not fit together")
    ranges = [entry for entry in window if isinstance(entry, tuple)]
    counts = [count for _, count, _ in ranges]
    return x.with_shape((*counts, *x.dims[len(window) :]))


def _infer_unslice(part: TensorSpec, window: Window, shape: Ints) -> TensorSpec:
    return transposed(part, shape, lambda x: _infer_slice(x, window))


def _infer_set_slice(x: TensorSpec, part: TensorSpec, window: Window) -> TensorSpec:
    return _infer_unslice(typed(part, x), window, x.dims)


def _infer_gather(x: TensorSpec, *indices: TensorSpec) -> TensorSpec:
    demand(0 < len(indices) <= x.rank, f"shape {x.shape} cannot take {len(indices)} indices")
    typed(*indices, among=[dtypes.int64])
    index_shape = broadcast_shape(*[index.dims for index in indices]) or ()
    return x.with_shape((*index_shape, *x.dims[len(indices) :]))


def _infer_scatter(x: TensorSpec, updates: TensorSpec, *indices: TensorSpec) -> TensorSpec:
    """Return the spec of `x`, after checking that the updates have the spec of `x[indices]`."""
    return transposed(typed(updates, x), x.dims, lambda x: _infer_gather(x, *indices))


def _infer_scatter_extremum(x: TensorSpec, *updates_and_indices: TensorSpec) -> TensorSpec:
    return _infer_scatter(typed(x, among=dtypes.ORDERED), *updates_and_indices)


def _infer_scatter_multiply(x: TensorSpec, *updates_and_indices: TensorSpec) -> TensorSpec:
    return _infer_scatter(typed(x, among=dtypes.NUMERIC), *updates_and_indices)


def _check_index_dtype(index: TensorSpec, size: int, lowest: int, name: str) -> None:
    typed(index, among=[dtypes.int64])


# `slice(x)` is the part of `x` in the window.
slice_op = Op("slice", _infer_slice, attrs={"window": Window}, linear=True)
# `unslice(part)` is zeros of the given shape, with `part` in the window. It transposes `slice`.
unslice_op = Op("unslice", _infer_unslice, attrs={"window": Window, "shape": Ints}, linear=True)
# `set_slice(x, part)` is `x` with `part`, which has the window's shape, in the window.
set_slice_op = Op("set_slice", _infer_set_slice, attrs={"window": Window}, linear=True)

# `gather(x, *indices)` is `x[indices]`. The indices broadcast together, and index the leading axes.
gather_op = Op("gather", _infer_gather, linear=True)
# `scatter_add(x, updates, *indices)` is `x` with every update added at its index, even where an
# index is repeated. It transposes `gather`. The other scatters take the same inputs.
scatter_add_op = Op("scatter_add", _infer_scatter, linear=True)
# This scatter replaces elements. At a repeated index, the last update in row-major order wins.
scatter_set_op = Op("scatter_set", _infer_scatter, linear=True)
# In these two scatters a NaN wins, as it does in `maximum` and `minimum`.
scatter_max_op = Op("scatter_max", _infer_scatter_extremum)
scatter_min_op = Op("scatter_min", _infer_scatter_extremum)
scatter_multiply_op = Op("scatter_multiply", _infer_scatter_multiply)

# The ops that return their first input with a part changed.
UPDATE_OPS = frozenset(
    {
        set_slice_op,
        scatter_add_op,
        scatter_set_op,
        scatter_max_op,
        scatter_min_op,
        scatter_multiply_op,
    }
)

# `check_index(index)` raises unless `lowest <= index < size`. The message starts with `name`.
check_index_op = declare_check(
    "check_index", _check_index_dtype, out_of_range, size=int, lowest=int, name=str
)

# For each op that takes indices, the position of the first index among its inputs.
FIRST_INDEX = {check_index_op: 0, gather_op: 1} | dict.fromkeys(UPDATE_OPS - {set_slice_op}, 2)
