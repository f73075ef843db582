"""Reading parts of a tensor. An index out of range raises, on every backend."""

from typing import Any, TypeAlias

from unified_api import dtypes
from unified_api.convert import to_tensor
from unified_api.errors import ArgumentError, IndexingError, ShapeError
from unified_api.op import Op
from unified_api.ops.casting import cast
from unified_api.ops.creation import arange
from unified_api.ops.deferred import deferrable
from unified_api.ops.manipulation import reshape
from unified_api.ops.shapes import as_axis, as_int
from unified_api.spec import TensorSpec, broadcast_shape
from unified_api.tensor import Tensor

# For each axis from the front, an index that drops it or the (start, count, step) that is kept.
Window: TypeAlias = tuple[int | tuple[int, int, int], ...]


def _infer_slice(x: TensorSpec, window: Window) -> TensorSpec:
    kept = [part[1] for part in window if isinstance(part, tuple)]
    return x.with_shape((*kept, *x.dims[len(window) :]))


def _infer_gather(x: TensorSpec, *indices: TensorSpec) -> TensorSpec:
    shape = broadcast_shape(*[index.dims for index in indices]) or ()
    return x.with_shape((*shape, *x.dims[len(indices) :]))


def _out_of_range(index: int, size: int, lowest: int, name: str) -> Exception:
    return IndexingError(
        f"{name}: index {index} is out of range for an axis of size {size}; "
        f"it must be from {lowest} to {size - 1}"
    )


slice_op = Op("slice", _infer_slice)

# The transpose of `slice`: zeros of the given shape, with the input in the window.
unslice_op = Op("unslice", lambda x, window, shape: x.with_shape(shape))

# `x[indices]` for int64 tensors that broadcast together, index the leading axes and are in range.
gather_op = Op("gather", _infer_gather)

# The transpose of `gather`: `x` with the updates added at the indices, repeated ones each time.
scatter_add_op = Op("scatter_add", lambda x, updates, *indices: x)

check_index_op = Op("check_index", lambda index, **_: (), multiple=True, error=_out_of_range)


def checked_index(name: str, index: Any, size: int, *, negative: bool = True) -> Tensor:
    """An integer tensor made ready for `gather`. Negative indices count from the end."""
    tensor = to_tensor(index)
    if tensor.dtype not in dtypes.INTEGRAL:
        raise IndexingError(f"{name}: indices must be integers, got {tensor.dtype}")
    lowest = -size if negative and tensor.dtype in dtypes.SIGNED else 0
    tensor = cast(tensor, dtypes.int64)
    check_index_op.apply(tensor, size=size, lowest=lowest, name=name)
    return tensor


def getitem(x: Any, key: Any) -> Tensor:
    """`x[key]`."""
    tensor = to_tensor(x)
    if type(key) is int and tensor.spec.static and tensor.spec.ndim:
        return slice_op(tensor, window=(_position(key, tensor.shape[0]),))
    # Slices become lists and the ellipsis a string, so that a deferred call can hold them.
    parts = [
        [p.start, p.stop, p.step] if isinstance(p, slice) else "..." if p is ... else p
        for p in (key if isinstance(key, tuple) else (key,))
    ]
    return _index(tensor, parts)


@deferrable
def _index(x: Tensor, parts: list[Any]) -> Tensor:
    dims = x.spec.dims
    ellipses = [i for i, part in enumerate(parts) if isinstance(part, str)]
    missing = len(dims) - sum(part is not None for part in parts) + len(ellipses)
    if missing < 0 or len(ellipses) > 1:
        raise IndexingError(f"index: too many indices for shape {dims}")
    at = ellipses[0] if ellipses else len(parts)
    parts = [*parts[:at], *[[None, None, None]] * missing, *parts[at + 1 :]]
    window: list[int | tuple[int, int, int]] = []
    shape = []
    for part in parts:
        if part is None:
            shape.append(1)
        elif isinstance(part, list):
            window.append(kept := _range(part, dims[len(window)]))
            shape.append(kept[1])
        else:
            window.append(_position(as_int("index", "an index", part), dims[len(window)]))
    return reshape(slice_op(x, window=tuple(window)), shape)


def _position(index: int, size: int) -> int:
    if not -size <= index < size:
        raise _out_of_range(index, size, -size, "index")
    return index % size


def _range(bounds: list[Any], size: int) -> tuple[int, int, int]:
    start, stop, step = (n if n is None else as_int("index", "a slice's bound", n) for n in bounds)
    if step == 0:
        raise ArgumentError("index: a slice's step must not be 0")
    kept = range(size)[start:stop:step]
    return (kept.start if kept else 0, len(kept), kept.step if len(kept) > 1 else 1)


@deferrable
def take_along_axis(x: Any, indices: Any, /, axis: int = -1) -> Tensor:
    """For each position of `indices`, the element of `x` with that index on the axis."""
    tensor, index = to_tensor(x), to_tensor(indices)
    dims = tensor.spec.dims
    axis = as_axis("take_along_axis", axis, len(dims))
    if index.spec.rank != len(dims):
        raise ShapeError(f"take_along_axis: shapes {dims} and {index.shape} must have equal ranks")
    grid = [reshape(arange(n), (n,) + (1,) * (len(dims) - i - 1)) for i, n in enumerate(dims)]
    grid[axis] = checked_index("take_along_axis", index, dims[axis])
    return gather_op(tensor, *grid)
