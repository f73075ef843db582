"""The ops that read and write parts of a tensor."""

from unified_api.core import Ints, Op, TensorSpec, broadcast_shape, dtypes
from unified_api.errors import ShapeError
from unified_api.ops.indexing.subscripts import Window, out_of_range
from unified_api.ops.inference import declare_check, demand, transposed, typed


def _infer_slice(x: TensorSpec, window: Window) -> TensorSpec:
    ranges = [(part, 1, 1) if isinstance(part, int) else part for part in window]
    inside = len(window) <= x.rank and all(
        step and (not count or (0 <= start < n and 0 <= start + (count - 1) * step < n))
        for (start, count, step), n in zip(ranges, x.dims)
    )
    if not inside:
        raise ShapeError(f"the window {window} and the shape {x.shape} do not fit together")
    kept = [part[1] for part in window if isinstance(part, tuple)]
    return x.with_shape((*kept, *x.dims[len(window) :]))


def _infer_unslice(part: TensorSpec, window: Window, shape: Ints) -> TensorSpec:
    return transposed(part, shape, lambda x: _infer_slice(x, window))


def _infer_set_slice(x: TensorSpec, part: TensorSpec, window: Window) -> TensorSpec:
    return _infer_unslice(typed(part, x), window, x.dims)


def _infer_gather(x: TensorSpec, *indices: TensorSpec) -> TensorSpec:
    demand(0 < len(indices) <= x.rank, f"shape {x.shape} cannot take {len(indices)} indices")
    typed(*indices, among=[dtypes.int64])
    shape = broadcast_shape(*[index.dims for index in indices]) or ()
    return x.with_shape((*shape, *x.dims[len(indices) :]))


def _infer_scatter(x: TensorSpec, updates: TensorSpec, *indices: TensorSpec) -> TensorSpec:
    return transposed(typed(updates, x), x.dims, lambda x: _infer_gather(x, *indices))


def _infer_extremum(x: TensorSpec, *others: TensorSpec) -> TensorSpec:
    return _infer_scatter(typed(x, among=dtypes.ORDERED), *others)


def _infer_product(x: TensorSpec, *others: TensorSpec) -> TensorSpec:
    return _infer_scatter(typed(x, among=dtypes.NUMERIC), *others)


def _accept_index(index: TensorSpec, size: int, lowest: int, name: str) -> None:
    typed(index, among=[dtypes.int64])


slice_op = Op("slice", _infer_slice, attrs={"window": Window}, linear=True)
# The transpose of `slice`: zeros of the given shape, with the input in the window.
unslice_op = Op("unslice", _infer_unslice, attrs={"window": Window, "shape": Ints}, linear=True)
# `x` with `part`, which has the window's shape, in the window.
set_slice_op = Op("set_slice", _infer_set_slice, attrs={"window": Window}, linear=True)
# `x[indices]` for tensors that broadcast together, index the leading axes and are in range.
gather_op = Op("gather", _infer_gather, linear=True)
# The transpose of `gather`: `x` with the updates added at the indices, repeated ones each time.
scatter_add_op = Op("scatter_add", _infer_scatter, linear=True)
# Like `scatter_add`, but it replaces. Among repeated indices the last, in row-major order, wins.
scatter_set_op = Op("scatter_set", _infer_scatter, linear=True)
# Like `scatter_add`, with another way to combine. A NaN wins, as in `maximum` and `minimum`.
scatter_max_op = Op("scatter_max", _infer_extremum)
scatter_min_op = Op("scatter_min", _infer_extremum)
scatter_multiply_op = Op("scatter_multiply", _infer_product)
check_index_op = declare_check(
    "check_index", _accept_index, out_of_range, size=int, lowest=int, name=str
)
