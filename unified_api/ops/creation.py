"""Making tensors: filled shapes, ranges, identity and triangular matrices, and grids.

None of these functions has an op of its own. A filled tensor is one value, broadcast. A range is
computed by NumPy, and enters a graph as a constant.
"""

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

# A zero that takes the dtype of any tensor. The integer 0 would promote a boolean tensor to int64.
_ZERO = False


def full(
    shape: Sizes, fill_value: Data, dtype: DTypeLike = None, *, device: Device = None
) -> Tensor:
    """Return a tensor that is filled with one value.

    Args:
        shape: The sizes of the result, or one size for a vector.
        fill_value: A number, or a tensor that broadcasts to the shape. Gradients flow to it.
        dtype: The dtype of the result. By default, the dtype of `asarray(fill_value)`.
        device: The device to put the result on, as in `Tensor.to_device`.

    Raises:
        ShapeError: If a size is negative, or `fill_value` does not broadcast to the shape.
        ArgumentError: If `fill_value` is a Python integer that does not fit the dtype.

    Example:
        >>> ua.full(3, 7)
        Tensor([7, 7, 7], dtype=int64)
    """
    tensor = broadcast_to(asarray(fill_value, dtype=dtype), shape)
    return tensor if device is None else to_device(tensor, device)


def zeros(shape: Sizes, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """Return a tensor of zeros.

    Args:
        shape: The sizes of the result, or one size for a vector.
        dtype: The dtype of the result. By default, float64.
        device: The device to put the result on, as in `Tensor.to_device`.

    Raises:
        ShapeError: If a size is negative.

    Example:
        >>> ua.zeros((1, 2), ua.float32)
        Tensor([[0., 0.]], dtype=float32)
    """
    return full(shape, 0.0, dtype, device=device)


def ones(shape: Sizes, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """Return a tensor of ones.

    Args:
        shape: The sizes of the result, or one size for a vector.
        dtype: The dtype of the result. By default, float64.
        device: The device to put the result on, as in `Tensor.to_device`.

    Raises:
        ShapeError: If a size is negative.
    """
    return full(shape, 1.0, dtype, device=device)


def full_like(
    x: Data, /, fill_value: Data, dtype: DTypeLike = None, *, device: Device = None
) -> Tensor:
    """Return a tensor with the shape of `x` that is filled with one value.

    Args:
        x: The tensor whose shape to take. Its values are not used, and it gets no gradient.
        fill_value: A number, or a tensor that broadcasts to the shape. It is converted to the
            dtype, so 1.5 becomes 1 if `x` holds integers.
        dtype: The dtype of the result. By default, the dtype of `x`.
        device: The device to put the result on. By default, the device of `x`, if the current
            backend has it.
    """
    like = x if isinstance(x, Operand) else to_tensor(x)
    if dtype is None:
        dtype = like.dtype
    if device is None:
        device = device_beside(like)
    if like.spec.static:
        return full(like.shape, fill_value, dtype, device=device)
    filled = full(shape_of(like), fill_value, dtype, device=device)
    return ensure_shape(filled, like.shape)  # keeps the sizes that the trace does know


def zeros_like(x: Data, /, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """Return a tensor of zeros with the shape of `x`.

    Args:
        x: The tensor whose shape to take. Its values are not used, and it gets no gradient.
        dtype: The dtype of the result. By default, the dtype of `x`.
        device: The device to put the result on. By default, the device of `x`, if the current
            backend has it.
    """
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Data, /, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """Return a tensor of ones with the shape of `x`.

    Args:
        x: The tensor whose shape to take. Its values are not used, and it gets no gradient.
        dtype: The dtype of the result. By default, the dtype of `x`.
        device: The device to put the result on. By default, the device of `x`, if the current
            backend has it.
    """
    return full_like(x, 1, dtype, device=device)


def empty(shape: Sizes, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """Return a tensor of zeros. Unlike NumPy's array, it cannot be filled in later.

    Args:
        shape: The sizes of the result, or one size for a vector.
        dtype: The dtype of the result. By default, float64.
        device: The device to put the result on, as in `Tensor.to_device`.

    Raises:
        ShapeError: If a size is negative.
    """
    return zeros(shape, dtype, device=device)


def empty_like(x: Data, /, dtype: DTypeLike = None, *, device: Device = None) -> Tensor:
    """Return `zeros_like(x)`. Unlike NumPy's array, it cannot be filled in later.

    Args:
        x: The tensor whose shape to take. Its values are not used, and it gets no gradient.
        dtype: The dtype of the result. By default, the dtype of `x`.
        device: The device to put the result on. By default, the device of `x`, if the current
            backend has it.
    """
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
    """Return evenly spaced values from `start` up to, but not including, `stop`.

    With a fractional step, rounding can change the number of values, so prefer `linspace`.

    Args:
        start: The first value. If `stop` is not given, this is `stop`, and the range starts at 0.
        stop: The end of the range.
        step: The difference between neighbours, which may be negative.
        dtype: The dtype of the result. By default, int64 if all three numbers are integers, and
            otherwise float64.
        device: The device to put the result on, as in `Tensor.to_device`.

    Returns:
        A vector of `ceil((stop - start) / step)` values, or an empty one if that is not positive.

    Raises:
        ArgumentError: If the step is 0, if an argument is not one finite real number, or if a
            range of integers does not fit the dtype.
        TracedValueError: If an argument is traced, since the length depends on it. Write
            `i + arange(n)` for `arange(i, i + n)`.
        GradientError: If an argument is being differentiated. `linspace` has gradients.

    Example:
        >>> ua.arange(1, 10, 3)
        Tensor([1, 4, 7], dtype=int64)
    """
    if stop is None:
        start, stop = 0, start
    bounds = [n if type(n) is int else _range_argument(n) for n in (start, stop, step)]
    start, stop, step = bounds
    if step == 0:
        raise ArgumentError("arange: the step must not be 0")
    if all(type(n) is int for n in bounds):
        values = _integer_range(range(start, stop, step), dtype)  # type: ignore[arg-type]
    else:
        values = np.arange(start, stop, step, dtype=np.float64)
    return asarray(values, dtype=dtype, device=device)


def _range_argument(n: Any) -> int | float:
    """Return the start, stop or step of `arange` as a Python number, after checking it."""
    instead = "use ua.linspace, or add a traced start to a fixed range"
    array = np.asarray(n) if type(n) is float else sizing_values(n, "arange", instead)
    if array.ndim > 0 or array.dtype in dtypes.COMPLEX or not np.isfinite(array):
        raise ArgumentError(f"arange: start, stop and step must be finite real numbers, got {n!r}")
    if array.dtype in dtypes.BITS:
        return int(array)
    if isinstance(n, Operand):
        refuse_if_recorded(n, "arange")
    return float(array)


def _integer_range(numbers: range, dtype: Any) -> np.ndarray:
    """Return a range as an array. For an integer dtype, check first that its values fit.

    NumPy's `arange` finds the length in floats, and wraps around if the dtype is too narrow.
    """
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
    # Arithmetic modulo 2**64 is exact here, since every result is known to fit the dtype.
    start = np.uint64(numbers.start % 2**64)
    step = np.uint64(numbers.step % 2**64)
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
    """Return `num` evenly spaced values from `start` to `stop`. Gradients flow to both ends.

    Args:
        start: The first value, or a tensor of first values.
        stop: The last value, or a tensor that broadcasts with `start`.
        num: The number of values.
        dtype: The dtype of the result. By default, the common dtype of the ends, or float64 if
            they are integers. For an integer dtype the values are rounded down.
        device: The device to put the result on, as in `Tensor.to_device`.
        endpoint: Whether `stop` is included. If not, the values end one step before it.

    Returns:
        A tensor whose first axis has size `num`. Its other axes are those of the two ends.

    Raises:
        ArgumentError: If `num` is negative.
        DTypeError: If an end is complex and `dtype` is not.

    Example:
        >>> ua.linspace(0, 1, 5)
        Tensor([0.  , 0.25, 0.5 , 0.75, 1.  ], dtype=float64)
    """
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
    intervals = max(count - 1 if endpoint else count, 1)
    # The values are computed at half their size, since `last - first` can overflow.
    halves = first / 2 + steps * ((last / 2 - first / 2) / intervals)
    values = where(equal(steps, intervals), last, 2 * halves)  # the endpoint is exact
    if dtype in dtypes.INTEGRAL:
        values = floor_divide(values, 1)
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
    """Return a matrix with ones on one diagonal, and zeros elsewhere.

    Args:
        n_rows: The number of rows.
        n_cols: The number of columns. By default, the matrix is square.
        k: Which diagonal: 0 for the main one, positive above it, and negative below it.
        dtype: The dtype of the result. By default, float64.
        device: The device to put the result on, as in `Tensor.to_device`.

    Raises:
        ShapeError: If a size is negative.

    Example:
        >>> ua.eye(2, 3, k=1)
        Tensor([[0., 1., 0.],
                [0., 0., 1.]], dtype=float64)
    """
    shape = as_sizes("eye", (n_rows, n_rows if n_cols is None else n_cols))
    if min(shape) < 0:
        raise ShapeError(f"eye: sizes cannot be negative, got {shape}")
    dtype = dtypes.float64 if dtype is None else dtype
    diagonal, columns = _diagonal_and_columns("eye", shape, k)
    return astype(equal(diagonal, columns), dtype, copy=False, device=device)


@deferrable
def tril(x: Data, /, k: int = 0) -> Tensor:
    """Return the lower triangle: `x` with zeros above diagonal `k`.

    Args:
        x: A matrix, or a stack of matrices in the last two axes.
        k: Which diagonal: 0 for the main one, positive above it, and negative below it.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        ShapeError: If `x` has fewer than two axes.

    Example:
        >>> ua.tril([[1, 2], [3, 4]])
        Tensor([[1, 0],
                [3, 4]], dtype=int64)
    """
    tensor = to_tensor(x)
    diagonal, columns = _diagonal_and_columns("tril", tensor.spec.dims, k)
    return where(greater_equal(diagonal, columns), tensor, _ZERO)


@deferrable
def triu(x: Data, /, k: int = 0) -> Tensor:
    """Return the upper triangle: `x` with zeros below diagonal `k`.

    Args:
        x: A matrix, or a stack of matrices in the last two axes.
        k: Which diagonal: 0 for the main one, positive above it, and negative below it.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        ShapeError: If `x` has fewer than two axes.
    """
    tensor = to_tensor(x)
    diagonal, columns = _diagonal_and_columns("triu", tensor.spec.dims, k)
    return where(less_equal(diagonal, columns), tensor, _ZERO)


def _diagonal_and_columns(name: str, shape: tuple[int, ...], k: int) -> tuple[Tensor, Tensor]:
    """Return two tensors of column indices, whose comparison is a mask for the last two axes.

    The first has shape (rows, 1), and holds the column in which diagonal `k` crosses each row. The
    second is the vector of all columns.
    """
    if len(shape) < 2:
        raise ShapeError(f"{name}: a matrix or a stack of them is needed, got shape {shape}")
    rows, columns = shape[-2:]
    k = max(-rows, min(as_int(name, "k", k), columns))  # a larger `k` could overflow int64
    return current().constant(np.arange(k, rows + k)[:, None]), arange(columns)


@deferrable
def meshgrid(*arrays: Data, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Return the coordinates of every point of the grid that some vectors span.

    Args:
        *arrays: The coordinates along each axis of the grid. Each is flattened to a vector.
        indexing: With "ij", vector `i` runs along axis `i`. With "xy", as for images, the first
            vector runs along axis 1 and the second along axis 0. PyTorch's default is "ij".

    Returns:
        A tuple with a tensor for each vector. Each has the grid's shape, and its vector's dtype.

    Raises:
        ArgumentError: For any other `indexing`.

    Example:
        >>> x, y = ua.meshgrid([1, 2, 3], [8, 9])
        >>> x.tolist(), y.tolist()
        ([[1, 2, 3], [1, 2, 3]], [[8, 8, 8], [9, 9, 9]])
    """
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    vectors = [reshape(x, -1) for x in arrays]
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].spec.dims[0] for axis in axes]
    grids = []
    for vector, axis in zip(vectors, axes):
        along_its_axis = reshape(vector, [n if i == axis else 1 for i, n in enumerate(shape)])
        grids.append(broadcast_to(along_its_axis, shape))
    return tuple(grids)
