"""Reading parts of a tensor. An index out of range raises, on every backend."""

from typing import Any

import numpy as np

from unified_api.core import Data, Tensor, broadcast_shape, current, dtypes
from unified_api.core.types import Index
from unified_api.errors import ArgumentError, IndexingError, ShapeError
from unified_api.ops.elementwise import maximum, minimum, remainder
from unified_api.ops.indexing import subscripts
from unified_api.ops.indexing.declarations import check_index_op, gather_op, slice_op
from unified_api.ops.indexing.subscripts import Parts, Selection, as_parts, select
from unified_api.ops.manipulation import moveaxis, permute_op, reshape, reshape_op
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.shapes import as_axis
from unified_api.ops.tensor.conversion import cast, to_tensor
from unified_api.ops.tensor.extraction import sizing_values


def checked_index(name: str, index: Any, size: int, *, negative: bool = True) -> Tensor:
    """An integer tensor made ready for `gather`. Negative indices count from the end."""
    tensor: Tensor = index
    if type(index) is not Tensor or index.spec.dtype is not dtypes.int64:
        tensor = _integers(name, index)
        negative = negative and tensor.dtype in dtypes.SIGNED
        tensor = cast(tensor, dtypes.int64)
    attrs = {"size": size, "lowest": -size if negative else 0, "name": name}
    current().execute(check_index_op, (tensor,), attrs)
    return tensor


def _integers(name: str, index: Any) -> Tensor:
    tensor = index if type(index) is Tensor else subscripts.as_index_array(name, index)
    if tensor.dtype not in dtypes.INTEGRAL:
        raise IndexingError(f"{name}: indices must be integers, got {tensor.dtype}")
    return tensor


def slice_axis(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """`x[start:stop]` along an axis, for bounds that are in range and in order."""
    whole = [(0, size, 1) for size in x.spec.dims[:axis]]
    return slice_op(x, window=(*whole, (start, stop - start, 1)))


def gather_axis(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`x[index]` along an axis, for an index that is in range."""
    if axis == 0:
        return gather_op(x, index)
    rank = index.spec.rank
    return moveaxis(gather_op(moveaxis(x, axis, 0), index), range(rank), range(axis, axis + rank))


def gather_along(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`take_along_axis` for an index that is in range."""
    return gather_op(x, *indices_along_axis(x.spec.dims, axis, index))


def indices_along_axis(dims: tuple[int, ...], axis: int, index: Tensor) -> list[Tensor]:
    """Indices for every axis: `index` on the given one, and each position on the others."""
    return [
        index if i == axis else _positions(size, len(dims) - i - 1) for i, size in enumerate(dims)
    ]


def _positions(size: int, later_axes: int) -> Tensor:
    return current().constant(np.arange(size, dtype=np.int64).reshape((size,) + (1,) * later_axes))


def getitem(x: Data, key: Index | tuple[Index, ...]) -> Tensor:
    """`x[key]` for any key, by NumPy's rules."""
    tensor = to_tensor(x)
    parts = as_parts(key)
    if not tensor.spec.static:  # so that a traced mask is refused now, and not by trial sizes
        for part in parts:
            if type(part) is Tensor and part.dtype is dtypes.bool:
                _mask_values(part)
    return subscript(tensor, parts)


@deferrable
def subscript(x: Tensor, parts: Parts) -> Tensor:
    selection = select(x.spec.dims, parts)
    if not selection.arrays:
        y = _windowed(x, selection)
        return slice_op(x, window=()) if y is x else y
    indices, shape = integer_indices(selection)
    y = gather_op(indexed_axes_first(x, selection), *indices)
    if not selection.position or not shape:
        return y
    count, end = len(shape), len(shape) + selection.position
    return permute_op(y, axes=(*range(count, end), *range(count), *range(end, y.spec.rank)))


def _windowed(x: Tensor, selection: Selection) -> Tensor:
    y = slice_op(x, window=selection.window) if selection.window else x
    return y if y.spec.shape == selection.shape else reshape_op(y, shape=selection.shape)


def indexed_axes_first(x: Tensor, selection: Selection) -> Tensor:
    """The selection's window of `x`, with the axes that its arrays index moved to the front."""
    y, axes = _windowed(x, selection), selection.axes
    if axes[-1] < len(axes):
        return y
    return permute_op(y, axes=(*axes, *[i for i in range(y.spec.rank) if i not in axes]))


def integer_indices(selection: Selection) -> tuple[list[Tensor], tuple[int, ...]]:
    """A checked index for each axis that the arrays index, and the shape that they broadcast to."""
    found: list[tuple[Tensor, bool]] = []
    for array in selection.arrays:
        if array.dtype is dtypes.bool:
            places = np.nonzero(np.atleast_1d(_mask_values(array)))
            found += [(current().constant(index.astype(np.int64)), True) for index in places]
        else:
            found.append((array, False))
    shape = _broadcast_indices("index", [index for index, _ in found])
    indices = [
        cast(index, dtypes.int64)
        if in_range or (0 in shape and index.ndim)  # like NumPy, skip what selects nothing
        else checked_index("index", index, selection.shape[axis])
        for (index, in_range), axis in zip(found, selection.axes)
    ]
    return indices, shape


def _broadcast_indices(name: str, indices: list[Tensor]) -> tuple[int, ...]:
    shapes = [index.spec.dims for index in indices]
    try:
        return shapes[0] if len(shapes) == 1 else broadcast_shape(*shapes)  # type: ignore[return-value]
    except ShapeError as error:
        raise IndexingError(f"{name}: the indices' {error}") from None


def _mask_values(mask: Tensor) -> np.ndarray:
    instead = "keep the shape with ua.where(mask, x, 0), or x.at[mask].set(value) for one value"
    return sizing_values(mask, "x[mask]", instead)


@deferrable
def take(x: Data, indices: Data, /, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    """The slices of `x` at the indices along an axis; by default, of the flattened `x`.

    An index out of range raises `IndexError`, unless `mode` is "clip", which clamps indices
    (negative ones to 0, as NumPy does), or "wrap".

    >>> ua.take(ua.asarray([10, 20, 30]), [0, 7], mode="clip")
    Tensor([10, 30], dtype=int64)
    """
    if mode not in ("raise", "clip", "wrap"):
        raise ArgumentError(f"take: mode is 'raise', 'clip' or 'wrap', not {mode!r}")
    tensor = reshape(x, -1) if axis is None else to_tensor(x)
    axis = as_axis("take", 0 if axis is None else axis, tensor.spec.rank)
    size, index = tensor.spec.dims[axis], _integers("take", indices)
    if mode == "raise" or size == 0:
        return gather_axis(tensor, axis, checked_index("take", index, size))
    index = cast(index, dtypes.uint64 if index.dtype is dtypes.uint64 else dtypes.int64)
    index = minimum(maximum(index, 0), size - 1) if mode == "clip" else remainder(index, size)
    return gather_axis(tensor, axis, cast(index, dtypes.int64))


@deferrable
def take_along_axis(x: Data, indices: Data, /, axis: int | None = -1) -> Tensor:
    """For each position of `indices`, the element of `x` with that index on the axis."""
    name = "take_along_axis"
    tensor = reshape(x, -1) if axis is None else to_tensor(x)
    index = _integers(name, indices)
    dims = tensor.spec.dims
    axis = as_axis(name, 0 if axis is None else axis, len(dims))
    if index.spec.rank != len(dims):
        raise ShapeError(f"{name}: shapes {dims} and {index.shape} must have equal ranks")
    pairs = enumerate(zip(dims, index.spec.dims))
    if any(i != axis and m != n and 1 not in (m, n) for i, (m, n) in pairs):
        raise IndexingError(
            f"{name}: shapes {dims} and {index.shape} must broadcast except on axis {axis}"
        )
    return gather_along(tensor, axis, checked_index(name, index, dims[axis]))
