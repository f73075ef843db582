"""Reading parts of a tensor: `x[key]` in general, `take` and `take_along_axis`.

A read first slices out the *window* that the key's integers and slices choose, and then gathers
from that window with the key's arrays. The gather op does not check its indices, so a user's
indices go through `checked_index`, which makes an index out of range raise on every backend.

Under a trace, a small read is instead one gather from the whole tensor, with constant indices for
the key's integers and slices. A window may be nearly as large as the tensor, and the gradient of a
read or an update that goes through the window would cost as much as all of it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from unified_api.core import (
    Data,
    Ints,
    Node,
    Program,
    Tensor,
    TensorSpec,
    broadcast_shape,
    current,
    dtypes,
)
from unified_api.core.types import Index
from unified_api.errors import ArgumentError, IndexingError, ShapeError
from unified_api.ops.elementwise import maximum, minimum, remainder
from unified_api.ops.indexing.declarations import check_index_op, gather_op, slice_op
from unified_api.ops.indexing.subscripts import Parts, Selection, as_index_array, as_parts, select
from unified_api.ops.manipulation import moveaxis, permute_op, reshape, reshape_op
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.shapes import as_axis
from unified_api.ops.tensor.conversion import cast, to_tensor
from unified_api.ops.tensor.extraction import sizing_values

# A part is small if the tensor has this many times its elements. For a larger part, moving whole
# axes costs little more than the part itself, and lets a library copy whole rows.
_SMALL_PART_RATIO = 4
# A tensor with fewer elements has no small parts, since all of it fits in a few vector registers.
_MIN_WHOLE_SIZE = 32


def small_part_size(whole: TensorSpec) -> int:
    """Return how many elements a small part of a tensor has at most, which is 0 if it has none."""
    size = whole.size or 0
    return size // _SMALL_PART_RATIO if size >= _MIN_WHOLE_SIZE else 0


def is_small_read(program: Program, node: Node) -> bool:
    """Return whether a node is a gather or a slice of a small part of a tensor."""
    if node.op is not gather_op and node.op is not slice_op:
        return False
    whole, part = program.specs[node.inputs[0]], program.specs[node.outputs[0]]
    return 0 < (part.size or 0) <= small_part_size(whole)


def checked_index(name: str, index: Any, size: int, *, negative: bool = True) -> Tensor:
    """Return indices as an int64 tensor, after checking that they fit an axis of this size.

    Under a trace, the check becomes a node of the graph. Errors start with `name`. With `negative`,
    an index may count from the end. Such an index stays negative, since the gather op accepts that.
    """
    tensor: Tensor = index
    if type(index) is not Tensor or index.spec.dtype is not dtypes.int64:
        tensor = _as_integer_tensor(name, index)
        # The cast makes a huge uint64 negative, and that must not pass for an index from the end.
        negative = negative and tensor.dtype in dtypes.SIGNED
        tensor = cast(tensor, dtypes.int64)
    attrs = {"size": size, "lowest": -size if negative else 0, "name": name}
    current().execute(check_index_op, (tensor,), attrs)
    return tensor


def _as_integer_tensor(name: str, index: Any) -> Tensor:
    tensor = index if type(index) is Tensor else as_index_array(name, index)
    if tensor.dtype not in dtypes.INTEGRAL:
        raise IndexingError(f"{name}: indices must be integers, got {tensor.dtype}")
    return tensor


def slice_axis(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """Return `x[start:stop]` along an axis, for bounds that are in range and in order."""
    whole_axes = [(0, size, 1) for size in x.spec.dims[:axis]]
    return slice_op(x, window=(*whole_axes, (start, stop - start, 1)))


def gather_axis(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Return `take(x, index, axis)`, for int64 indices that are known to be in range."""
    if axis == 0:
        return gather_op(x, index)
    if current().tracing and x.spec.static and index.spec.static:
        whole_axes = [(None, None, None)] * axis
        selection = select(x.spec.dims, (*whole_axes, index))
        direct = direct_indices(x, selection, [index], index.shape)
        if direct:
            return direct.read(x)
    rank = index.spec.rank
    gathered = gather_op(moveaxis(x, axis, 0), index)
    return moveaxis(gathered, range(rank), range(axis, axis + rank))


def gather_along(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Return `take_along_axis(x, index, axis)`, for int64 indices that are known to be in range."""
    return gather_op(x, *indices_along_axis(x.spec.dims, axis, index))


def indices_along_axis(dims: tuple[int, ...], axis: int, index: Tensor) -> list[Tensor]:
    """Return an index for every axis: `index` for `axis`, and all the positions for the others."""
    return [index if i == axis else _all_positions(dims, i) for i in range(len(dims))]


def _all_positions(dims: tuple[int, ...], axis: int) -> Tensor:
    """Return the `arange` of an axis, shaped to broadcast along that axis of `dims`."""
    shape = (dims[axis],) + (1,) * (len(dims) - axis - 1)
    return current().constant(np.arange(dims[axis], dtype=np.int64).reshape(shape))


def getitem(x: Data, key: Index | tuple[Index, ...]) -> Tensor:
    """Return `x[key]` for any key, by NumPy's rules."""
    tensor = to_tensor(x)
    parts = as_parts(key)
    if not tensor.spec.static:
        # The call will be deferred, and tried at made-up sizes. Refuse a traced mask before that,
        # so that the error is about the mask and not about those sizes.
        for part in parts:
            if type(part) is Tensor and part.dtype is dtypes.bool:
                _mask_values(part)
    return subscript(tensor, parts)


@deferrable
def subscript(x: Tensor, parts: Parts) -> Tensor:
    """Return `x[key]`, for a key in the canonical form that `as_parts` gives."""
    selection = select(x.spec.dims, parts)
    if not selection.arrays:
        window = _read_window(x, selection)
        # Even a key that selects everything gives a new tensor.
        return slice_op(x, window=()) if window is x else window
    indices, index_shape = integer_indices(selection)
    direct = direct_indices(x, selection, indices, index_shape)
    if direct:
        return direct.read(x)
    gathered = gather_op(indexed_axes_first(x, selection), *indices)
    if selection.result_axis == 0 or not index_shape:
        return gathered
    # The gather put the indices' axes first. Move them to where NumPy has them.
    index_axes = range(len(index_shape))
    axes_before = range(index_axes.stop, index_axes.stop + selection.result_axis)
    axes_after = range(axes_before.stop, gathered.spec.rank)
    return permute_op(gathered, axes=(*axes_before, *index_axes, *axes_after))


class DirectIndices(NamedTuple):
    """The indices with which one gather or scatter on the whole tensor reaches `x[key]`.

    Attributes:
        indices: An index for each leading axis of the tensor.
        part_shape: The shape of what the indices select.
        shape: The shape of `x[key]`, which also has the axes that `None` adds.
    """

    indices: list[Tensor]
    part_shape: Ints
    shape: Ints

    def read(self, x: Tensor) -> Tensor:
        """Return `x[key]`."""
        return reshape(gather_op(x, *self.indices), self.shape)


def direct_indices(
    x: Tensor, selection: Selection, indices: list[Tensor], index_shape: Ints
) -> DirectIndices | None:
    """Return the direct indices of a selection, if it is small and a trace is being recorded.

    `indices` and `index_shape` are the results of `integer_indices`.
    """
    if not current().tracing:
        return None
    if any(array.dtype is dtypes.bool and not array.ndim for array in selection.arrays):
        return None  # such a mask indexes an axis that `x` does not have
    # For each axis of `x[key]`, the axis of the window that it is, or `None` if the arrays give it.
    result_axes: list[int | None] = [
        axis for axis in range(len(selection.shape)) if axis not in selection.axes
    ]
    result_axes[selection.result_axis : selection.result_axis] = [None] * len(index_shape)
    index_sizes = iter(index_shape)
    shape = tuple([next(index_sizes) if i is None else selection.shape[i] for i in result_axes])
    if not 0 < math.prod(shape) <= small_part_size(x.spec):
        return None
    part_axes = [axis for axis in result_axes if axis not in selection.new_axes]
    part_shape = tuple([n for n, axis in zip(shape, result_axes) if axis not in selection.new_axes])
    leading = _index_for_each_axis(x.spec.dims, selection, indices, part_axes)
    return DirectIndices(leading, part_shape, shape)


def _index_for_each_axis(
    dims: Ints, selection: Selection, indices: list[Tensor], part_axes: list[int | None]
) -> list[Tensor]:
    """Return an index for each axis of `dims`, but for the last axes that are taken whole.

    The indices broadcast so that a gather gives its axes in the order of `part_axes`, which names
    each axis of the result by the window's axis, or by `None` if the key's arrays give it.
    """
    whole_axes = [(0, size, 1) for size in dims[len(selection.window) :]]
    window = [*selection.window, *whole_axes]
    # For each axis of `x` that no integer drops, the axis of the window that it becomes.
    kept = [axis for axis, entry in enumerate(window) if isinstance(entry, tuple)]
    old_axes = [axis for axis in range(len(selection.shape)) if axis not in selection.new_axes]
    window_axes = dict(zip(kept, old_axes))
    by_window_axis = dict(zip(selection.axes, indices))
    last_indexed = max(axis for axis in kept if window_axes[axis] in by_window_axis)
    index_count = max(len(selection.window), last_indexed + 1)
    leading_axes = part_axes[: len(part_axes) - len(dims[index_count:])]

    def placed(shape: Ints, axis: int | None) -> Ints:
        """Return the shape in which an index ends at the last of the part's axes called `axis`."""
        return (*shape, *[1] * leading_axes[::-1].index(axis)) if shape else shape

    direct = []
    for axis, entry in enumerate(window[:index_count]):
        if isinstance(entry, int):
            index = current().scalar(entry, dtypes.int64)
        elif window_axes[axis] in by_window_axis:
            index = by_window_axis[window_axes[axis]]
            index = reshape(index, placed(index.shape, None))
        else:
            start, count, step = entry
            positions = start + step * np.arange(count, dtype=np.int64)
            index = current().constant(positions.reshape(placed((count,), window_axes[axis])))
        direct.append(index)
    return direct


def _read_window(x: Tensor, selection: Selection) -> Tensor:
    """Return the selection's window of `x`, with the new axes that `None` adds."""
    y = slice_op(x, window=selection.window) if selection.window else x
    return y if y.spec.shape == selection.shape else reshape_op(y, shape=selection.shape)


def indexed_axes_first(x: Tensor, selection: Selection) -> Tensor:
    """Return the selection's window of `x`, with the axes that its arrays index at the front."""
    window = _read_window(x, selection)
    axes = selection.axes
    are_first_already = axes[-1] == len(axes) - 1  # since the axes are in increasing order
    if are_first_already:
        return window
    other_axes = [i for i in range(window.spec.rank) if i not in axes]
    return permute_op(window, axes=(*axes, *other_axes))


def integer_indices(selection: Selection) -> tuple[list[Tensor], tuple[int, ...]]:
    """Return a checked int64 index for each of `selection.axes`, and their broadcast shape.

    A mask is replaced by the coordinates of its true entries, which need no check.
    """
    candidates: list[tuple[Tensor, bool]] = []  # each index, and whether it comes from a mask
    for array in selection.arrays:
        if array.dtype is dtypes.bool:
            for coordinates in np.nonzero(np.atleast_1d(_mask_values(array))):
                candidates.append((current().constant(coordinates.astype(np.int64)), True))
        else:
            candidates.append((array, False))
    shape = _broadcast_index_shape([index for index, _ in candidates])
    selects_nothing = 0 in shape
    indices = []
    for (index, is_from_mask), axis in zip(candidates, selection.axes):
        # If nothing is selected, NumPy checks the bounds of scalar indices alone.
        if is_from_mask or (selects_nothing and index.ndim > 0):
            indices.append(cast(index, dtypes.int64))
        else:
            indices.append(checked_index("index", index, selection.shape[axis]))
    return indices, shape


def _broadcast_index_shape(indices: list[Tensor]) -> tuple[int, ...]:
    shapes = [index.spec.dims for index in indices]
    if len(shapes) == 1:
        return shapes[0]
    try:
        return broadcast_shape(*shapes)  # type: ignore[return-value]
    except ShapeError as error:
        raise IndexingError(f"index: the indices' {error}") from None


def _mask_values(mask: Tensor) -> np.ndarray:
    """Return a mask's values, which decide the shape of a read. A traced mask raises."""
    instead = "keep the shape with ua.where(mask, x, 0), or x.at[mask].set(value) for one value"
    return sizing_values(mask, "x[mask]", instead)


@deferrable
def take(x: Data, indices: Data, /, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    """Return the slices of `x` at the given indices along an axis.

    Args:
        x: The tensor to read.
        indices: Integers, in any shape. Unlike NumPy, this function refuses booleans.
        axis: The axis to index. By default `x` is flattened first, as in NumPy.
        mode: What an index out of range does. "raise" raises, on every backend, and lets a
            negative index count from the end. "clip" clamps each index to the axis, so a negative
            index gives the first slice. "wrap" takes each index modulo the size of the axis.

    Returns:
        A tensor of shape `x.shape[:axis] + indices.shape + x.shape[axis + 1:]`.

    Raises:
        IndexingError: The indices are not integers, or an index is out of range under "raise", or
            the axis is empty and there are indices. A graph checks the range when it runs.
        ShapeError: `axis` is out of range.
        ArgumentError: `mode` is unknown.

    Example:
        >>> ua.take(ua.asarray([10, 20, 30]), [0, 7], mode="clip")
        Tensor([10, 30], dtype=int64)
    """
    if mode not in ("raise", "clip", "wrap"):
        raise ArgumentError(f"take: mode must be 'raise', 'clip' or 'wrap', got {mode!r}")
    tensor = reshape(x, -1) if axis is None else to_tensor(x)
    axis = as_axis("take", 0 if axis is None else axis, tensor.spec.rank)
    size = tensor.spec.dims[axis]
    index = _as_integer_tensor("take", indices)
    if mode == "raise" or size == 0:  # an empty axis has nothing to clip or wrap to
        return gather_axis(tensor, axis, checked_index("take", index, size))
    # A narrow dtype might not hold `size`. A uint64 stays unsigned until it is in range.
    index = cast(index, dtypes.uint64 if index.dtype is dtypes.uint64 else dtypes.int64)
    index = minimum(maximum(index, 0), size - 1) if mode == "clip" else remainder(index, size)
    return gather_axis(tensor, axis, cast(index, dtypes.int64))


@deferrable
def take_along_axis(x: Data, indices: Data, /, axis: int | None = -1) -> Tensor:
    """Return one element of `x` for each index, choosing along one axis only.

    For a matrix and `axis=1`, the result at `[i, j]` is `x[i, indices[i, j]]`. This suits the
    results of `argsort` and `top_k`. It is PyTorch's `gather`, except that the other axes
    broadcast and an index may be negative.

    Args:
        x: The tensor to read.
        indices: Integers, with the rank of `x`. On every axis but `axis`, their shape must
            broadcast with the shape of `x`. A negative index counts from the end.
        axis: The axis that the indices refer to. `None` flattens `x` first.

    Returns:
        A tensor with the size of `indices` on `axis`, and the broadcast size on every other axis.

    Raises:
        IndexingError: The indices are not integers, or do not broadcast with `x`, or an index is
            out of range. A graph checks the range when it runs.
        ShapeError: The ranks differ, or `axis` is out of range.

    Example:
        >>> ua.take_along_axis(np.array([[10, 20], [30, 40]]), np.array([[1], [0]]))
        Tensor([[20],
                [30]], dtype=int64)
    """
    name = "take_along_axis"
    tensor = reshape(x, -1) if axis is None else to_tensor(x)
    index = _as_integer_tensor(name, indices)
    dims = tensor.spec.dims
    axis = as_axis(name, 0 if axis is None else axis, len(dims))
    if index.spec.rank != len(dims):
        raise ShapeError(f"{name}: shapes {dims} and {index.shape} must have equal ranks")
    for i, (size, index_size) in enumerate(zip(dims, index.spec.dims)):
        broadcasts = size == index_size or 1 in (size, index_size)
        if i != axis and not broadcasts:
            raise IndexingError(
                f"{name}: shapes {dims} and {index.shape} must broadcast except on axis {axis}"
            )
    return gather_along(tensor, axis, checked_index(name, index, dims[axis]))
