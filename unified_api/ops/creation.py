"""Tensors made from a shape or a range."""

from typing import Any

import numpy as np

from unified_api.core import Data, Device, DTypeLike, Operand, Size, Sizes, Tensor, current, dtypes
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.ops.elementwise import equal, floor_divide, greater_equal, less_equal, where
from unified_api.ops.manipulation import broadcast_to, reshape
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.shapes import as_int, as_sizes, ensure_shape
from unified_api.ops.shapes import shape as shape_of
from unified_api.ops.tensor.casting import asarray, astype
from unified_api.ops.tensor.conversion import cast, promote, to_tensor
from unified_api.ops.tensor.devices import device_beside, to_device
from unified_api.ops.tensor.extraction import refuse_if_recorded, sizing_values


def full(
    shape: Sizes, fill_value: Data, dtype: DTypeLike = None, *, device: Device = None
) -> Tensor:
    """A tensor with one value everywhere."""
    tensor = broadcast_to(asarray(fill_value, dtype=dtype), shape)
    return tensor if device is None else to_device(tensor, device)


def zeros(shape: Sizes, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """A tensor of zeros, float64 by default."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: Sizes, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """A tensor of ones, float64 by default."""
    return full(shape, 1.0, dtype, device=device)


def full_like(
    x: Data, /, fill_value: Data, dtype: DTypeLike = None, *, device: Device = None
) -> Tensor:
    """One value everywhere, in the shape and by default the dtype of `x`."""
    like = x if isinstance(x, Operand) else to_tensor(x)
    dtype = like.dtype if dtype is None else dtype
    device = device_beside(like) if device is None else device
    if like.spec.static:
        return full(like.shape, fill_value, dtype, device=device)
    return ensure_shape(full(shape_of(like), fill_value, dtype, device=device), like.shape)


def zeros_like(x: Data, /, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """Zeros in the shape and by default the dtype of `x`."""
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Data, /, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """Ones in the shape and by default the dtype of `x`."""
    return full_like(x, 1, dtype, device=device)


def empty(shape: Sizes, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """The same as `zeros`, since a tensor cannot be filled in later."""
    return zeros(shape, dtype, device=device)


def empty_like(x: Data, /, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """The same as `zeros_like`."""
    return zeros_like(x, dtype, device=device)


@deferrable
def arange(
    start: Data,
    /,
    stop: Data | None = None,
    step: Data = 1,
    *,
    dtype: DTypeLike = None,
    device: Device = None,
) -> Tensor:
    """Evenly spaced values from `start` up to but not including `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = bounds = [n if type(n) is int else _bound(n) for n in (start, stop, step)]
    if step == 0:
        raise ArgumentError("arange: the step must not be 0")
    if all(type(n) is int for n in bounds):
        values = _integer_range(range(start, stop, step), dtype)  # type: ignore[arg-type]
    else:
        values = np.arange(start, stop, step, dtype=np.float64)
    return asarray(values, dtype=dtype, device=device)


def _bound(n: Any) -> int | float:
    instead = "use ua.linspace, or add a traced start to a fixed range"
    array = np.asarray(n) if type(n) is float else sizing_values(n, "arange", instead)
    if array.ndim or array.dtype in dtypes.COMPLEX or not np.isfinite(array):
        raise ArgumentError(f"arange: start, stop and step must be finite real numbers, got {n!r}")
    if array.dtype in dtypes.BITS:
        return int(array)
    if isinstance(n, Operand):
        refuse_if_recorded(n, "arange")
    return float(array)


def _integer_range(numbers: range, dtype: Any) -> np.ndarray:
    """NumPy's own `arange` counts in floats, and wraps around where the dtype is too narrow."""
    dtype = dtypes.int64 if dtype is None else dtypes.as_dtype(dtype)
    if not numbers:
        return np.zeros(0, dtype)
    if dtype not in dtypes.INTEGRAL:
        return float(numbers.start) + float(numbers.step) * np.arange(len(numbers))
    limits = np.iinfo(dtype)
    if not all(limits.min <= n <= limits.max for n in (numbers[0], numbers[-1])):
        raise ArgumentError(f"arange: {numbers} does not fit in {dtype}; use a wider dtype")
    if numbers.start == 0 and numbers.step == 1:
        return np.arange(len(numbers), dtype=dtype)
    start, step = np.uint64(numbers.start % 2**64), np.uint64(numbers.step % 2**64)
    return (start + step * np.arange(len(numbers), dtype=np.uint64)).astype(dtype)


@deferrable
def linspace(
    start: Data,
    stop: Data,
    /,
    num: Size = 50,
    *,
    dtype: DTypeLike = None,
    device: Device = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values along a new first axis. `start` and `stop` may be tensors."""
    count = as_int("linspace", "num", num)
    if count < 0:
        raise ArgumentError(f"linspace: num cannot be negative, got {count}")
    first, last = promote("linspace", start, stop, inexact=True)
    dtype = first.dtype if dtype is None else dtypes.as_dtype(dtype)
    if first.dtype in dtypes.COMPLEX and dtype not in dtypes.COMPLEX:
        raise DTypeError(f"linspace: {first.dtype} values do not fit in {dtype}")
    wide = dtypes.promote_types(first.dtype, dtypes.float64)
    first, last = cast(first, wide), cast(last, wide)
    rank = max(first.spec.rank, last.spec.rank)
    steps = reshape(arange(count), (count,) + (1,) * rank)
    intervals = max(count - endpoint, 1)
    # Halves, since the distance between two floats can overflow.
    halves = first / 2 + steps * ((last / 2 - first / 2) / intervals)
    values = where(equal(steps, intervals), last, 2 * halves)
    values = floor_divide(values, 1) if dtype in dtypes.INTEGRAL else values
    return astype(values, dtype, copy=False, device=device)


@deferrable
def eye(
    n_rows: Size,
    n_cols: Size | None = None,
    /,
    k: int = 0,
    *,
    dtype: DTypeLike = None,
    device: Device = None,
) -> Tensor:
    """Ones on diagonal `k`, which is above the main one if `k` is positive, and zeros elsewhere."""
    shape = as_sizes("eye", (n_rows, n_rows if n_cols is None else n_cols))
    if min(shape) < 0:
        raise ShapeError(f"eye: sizes cannot be negative, got {shape}")
    dtype = dtypes.float64 if dtype is None else dtype
    return astype(equal(*_diagonal("eye", shape, k)), dtype, copy=False, device=device)


@deferrable
def tril(x: Data, /, k: int = 0) -> Tensor:
    """`x` with zeros above diagonal `k` of its last two axes."""
    tensor = to_tensor(x)
    return where(greater_equal(*_diagonal("tril", tensor.spec.dims, k)), tensor, False)


@deferrable
def triu(x: Data, /, k: int = 0) -> Tensor:
    """`x` with zeros below diagonal `k` of its last two axes."""
    tensor = to_tensor(x)
    return where(less_equal(*_diagonal("triu", tensor.spec.dims, k)), tensor, False)


def _diagonal(name: str, shape: tuple[int, ...], k: int) -> tuple[Tensor, Tensor]:
    """For each row, the column that diagonal `k` is in; and every column."""
    if len(shape) < 2:
        raise ShapeError(f"{name}: a matrix or a stack of them is needed, got shape {shape}")
    rows, columns = shape[-2:]
    k = max(-rows, min(as_int(name, "k", k), columns))
    return current().constant(np.arange(k, rows + k)[:, None]), arange(columns)


@deferrable
def meshgrid(*arrays: Data, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector spread over the grid of them all. With "xy", the first two axes are swapped."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"meshgrid: indexing is 'xy' or 'ij', not {indexing!r}")
    vectors = [reshape(x, -1) for x in arrays]
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].spec.dims[0] for axis in axes]
    spaced = [[n if i == axis else 1 for i, n in enumerate(shape)] for axis in axes]
    return tuple(broadcast_to(reshape(x, sizes), shape) for x, sizes in zip(vectors, spaced))
