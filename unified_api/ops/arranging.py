"""Flipping, rolling, repeating, padding and splitting.

None of these functions has an op of its own. They are written with slices, gathers, broadcasts and
concatenation, and get their gradients from those ops.
"""

import itertools
from typing import Any

import numpy as np

from unified_api.core import Axes, Data, Sizes, Tensor, current, dtypes
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.ops.indexing.declarations import slice_op, unslice_op
from unified_api.ops.indexing.reads import gather_axis, slice_axis
from unified_api.ops.indexing.updates import as_element
from unified_api.ops.manipulation import broadcast_to, concat, reshape
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.shapes import as_axes, as_axis, as_int, as_sizes
from unified_api.ops.tensor.conversion import scalar_type, to_tensor
from unified_api.ops.tensor.extraction import sizing_values

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


@deferrable
def flip(x: Data, /, axis: Axes = None) -> Tensor:
    """Return `x` with the order of its elements reversed along the given axes.

    Args:
        x: The tensor to reverse.
        axis: The axis or axes to reverse. By default, all of them.

    Raises:
        ShapeError: If an axis is out of range or repeated.
    """
    tensor = to_tensor(x)
    dims = tensor.spec.dims
    axes = as_axes("flip", axis, len(dims))
    # A window has a (start, count, step) for each axis.
    window = [(n - 1, n, -1) if i in axes and n > 1 else (0, n, 1) for i, n in enumerate(dims)]
    return slice_op(tensor, window=tuple(window))


@deferrable
def roll(x: Data, /, shift: Sizes, axis: Axes = None) -> Tensor:
    """Shift the elements along axes, so that those that leave one end come back in at the other.

    Args:
        x: The tensor to roll.
        shift: How many places to shift toward higher indices: one number, or one for each axis.
        axis: The axis or axes to shift along. By default, the flattened `x` is rolled.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        ShapeError: If an axis is out of range, or the shifts and the axes cannot be paired.

    Example:
        >>> ua.roll([1, 2, 3, 4], 1)
        Tensor([4, 1, 2, 3], dtype=int64)
    """
    tensor = to_tensor(x)
    dims = tensor.spec.dims
    if axis is None:
        return reshape(roll(reshape(tensor, -1), shift, 0), dims)
    shifts = as_sizes("roll", shift)
    axes = [as_axis("roll", i, len(dims)) for i in as_sizes("roll", axis)]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll: give a shift for each of the axes {tuple(axes)}, got {shifts}")
    # A single shift serves every axis, and a single axis takes every shift.
    pairs = zip(shifts, axes) if len(shifts) == len(axes) else itertools.product(shifts, axes)
    for steps, i in pairs:
        cut = -steps % max(dims[i], 1)  # the index of the element that moves to the front
        if cut != 0:
            head = slice_axis(tensor, i, cut, dims[i])
            tail = slice_axis(tensor, i, 0, cut)
            tensor = concat([head, tail], i)
    return tensor


@deferrable
def tile(x: Data, repetitions: Sizes, /) -> Tensor:
    """Lay copies of the whole of `x` side by side. PyTorch's `Tensor.repeat` does this too.

    Args:
        x: The tensor to copy.
        repetitions: The number of copies along each axis. If this and the shape of `x` differ in
            length, the shorter gets leading 1s.

    Returns:
        A tensor of the dtype of `x`, in which each size is multiplied by its number of copies.

    Raises:
        ArgumentError: If a number of copies is negative.

    Example:
        >>> ua.tile([1, 2], 2)
        Tensor([1, 2, 1, 2], dtype=int64)
    """
    tensor = to_tensor(x)
    counts = as_sizes("tile", repetitions)
    if min(counts, default=0) < 0:
        raise ArgumentError(f"tile: repetitions cannot be negative, got {counts}")
    sizes = tensor.spec.dims
    rank = max(len(counts), len(sizes))
    counts = (1,) * (rank - len(counts)) + counts
    sizes = (1,) * (rank - len(sizes)) + sizes
    # Put a new axis before each axis, broadcast it to the count, and merge the two.
    spaced = reshape(tensor, [n for size in sizes for n in (1, size)])
    copies = broadcast_to(spaced, [n for pair in zip(counts, sizes) for n in pair])
    return reshape(copies, [count * size for count, size in zip(counts, sizes)])


@deferrable
def repeat(x: Data, repeats: Data, /, axis: int | None = None) -> Tensor:
    """Repeat each slice along an axis several times in a row, like PyTorch's `repeat_interleave`.

    Args:
        x: The tensor whose slices are repeated.
        repeats: How many times: one count for all the slices, or a vector with a count for each.
        axis: The axis to repeat along. By default, `x` is flattened first.

    Returns:
        A tensor of the dtype of `x`, whose size on the axis is the total of the counts.

    Raises:
        ShapeError: If the axis is out of range, or there is not a count for each slice.
        ArgumentError: If a count is negative.
        DTypeError: If the counts are not integers.
        TracedValueError: If the counts are traced, since the size of the result depends on them.

    Example:
        >>> ua.repeat([1, 2], [2, 3])
        Tensor([1, 1, 2, 2, 2], dtype=int64)
    """
    tensor = reshape(x, -1) if axis is None else to_tensor(x)
    dims = tensor.spec.dims
    axis = as_axis("repeat", 0 if axis is None else axis, len(dims))
    before, size, after = dims[:axis], dims[axis], dims[axis + 1 :]
    counts = sizing_values(repeats, "repeat", "pass the counts as Python integers")
    if counts.size and counts.dtype not in dtypes.INTEGRAL:
        raise DTypeError(f"repeat: the counts must be integers, got {counts.dtype}")
    if counts.shape not in ((), (1,), (size,)):
        raise ShapeError(f"repeat: give one count or {size} of them, not shape {counts.shape}")
    if (counts < 0).any():
        raise ArgumentError(f"repeat: a count cannot be negative, got {counts.min()}")
    if counts.size != 1:
        index = np.repeat(np.arange(size, dtype=np.int64), counts.astype(np.int64))
        return gather_axis(tensor, axis, current().constant(index))
    # With one count, a broadcast does the work, and is cheaper than a gather.
    count = counts.item()
    spaced = reshape(tensor, (*before, size, 1, *after))
    copies = broadcast_to(spaced, (*before, size, count, *after))
    return reshape(copies, (*before, size * count, *after))


@deferrable
def pad(
    x: Data, /, pad_width: Data, mode: str = "constant", *, constant_values: Data = 0
) -> Tensor:
    """Add elements before and after each axis, with NumPy's arguments.

    Args:
        x: The tensor to pad.
        pad_width: How many elements to add: one number, one (before, after) pair, or a pair for
            each axis, starting from the first.
        mode: What to add. "constant" adds `constant_values`, and "edge" repeats the element at the
            edge. "reflect" mirrors the elements without repeating the edge, and "symmetric" does
            repeat the edge. "wrap" continues from the other end.
        constant_values: The values for mode "constant", in any of the forms of `pad_width`.

    Returns:
        A tensor of the dtype of `x`, in which each size has grown by its two widths.

    Raises:
        ArgumentError: If a width is negative, the mode is unknown, or `constant_values` is given
            for another mode.
        ShapeError: If the widths or values are in none of those forms, or if a mode that copies
            elements pads an axis of size 0.
        DTypeError: If a value is a float and `x` holds integers, or is complex and `x` is not.

    Example:
        >>> ua.pad(ua.asarray([1, 2, 3]), (2, 1), mode="reflect")
        Tensor([3, 2, 1, 2, 3, 2], dtype=int64)
    """
    if mode not in _PAD_MODES:
        raise ArgumentError(f"pad: mode must be one of {_PAD_MODES}, not {mode!r}")
    tensor = to_tensor(x)
    dims = tensor.spec.dims
    widths = [as_sizes("pad", pair) for pair in pad_pairs("pad_width", pad_width, len(dims))]
    if any(width < 0 for pair in widths for width in pair):
        raise ArgumentError(f"pad: widths cannot be negative, got {widths}; crop with a slice")
    fills_with_zeros = type(constant_values) in (int, bool) and constant_values == 0
    if mode != "constant" and not fills_with_zeros:
        raise ArgumentError(f"pad: constant_values is for mode 'constant', not {mode!r}")
    if mode == "constant" and fills_with_zeros:
        # One op places `x` among zeros, in a window with a (start, count, step) for each axis.
        window = tuple([(before, n, 1) for n, (before, _) in zip(dims, widths)])
        shape = tuple([n + sum(pair) for n, pair in zip(dims, widths)])
        return unslice_op(tensor, window=window, shape=shape)
    fills = pad_pairs("constant_values", constant_values, len(dims))
    for axis, (size, (before, after)) in enumerate(zip(dims, widths)):
        if before == after == 0:
            continue
        if mode == "constant":
            fill_before, fill_after = fills[axis]
            head = _border(tensor, axis, before, fill_before)
            tail = _border(tensor, axis, after, fill_after)
            tensor = concat([head, tensor, tail], axis)
        elif size == 0:
            raise ShapeError(f"pad: axis {axis} of shape {dims} has no elements for mode {mode!r}")
        elif mode == "edge" or max(before, after) < size:
            head, tail = _copied_borders(tensor, axis, before, after, mode)
            tensor = concat([head, tensor, tail], axis)
        else:
            # Padding the indices in the same mode tells which element goes where.
            positions = np.arange(size, dtype=np.int64)
            index = np.pad(positions, (before, after), mode)  # type: ignore[call-overload]
            tensor = gather_axis(tensor, axis, current().constant(index))
    return tensor


def _copied_borders(x: Tensor, axis: int, before: int, after: int, mode: str) -> list[Tensor]:
    """Return the two borders that a mode copies from `x`. Each must be one slice of it.

    Unlike a gather, slices fuse into the code that uses them.
    """
    size = x.shape[axis]
    if mode == "edge":
        edges = [(slice_axis(x, axis, 0, 1), before), (slice_axis(x, axis, size - 1, size), after)]
        return [broadcast_to(y, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for y, n in edges]
    if mode == "wrap":
        return [slice_axis(x, axis, size - before, size), slice_axis(x, axis, 0, after)]
    skipped = 1 if mode == "reflect" else 0  # "symmetric" repeats the edge itself
    head = slice_axis(x, axis, skipped, skipped + before)
    tail = slice_axis(x, axis, size - skipped - after, size - skipped)
    return [flip(head, axis), flip(tail, axis)]


def _border(x: Tensor, axis: int, width: int, value: Any) -> Tensor:
    """Return a block filled with `value`, in the shape of `x` but with size `width` on the axis."""
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    return broadcast_to(as_element("pad", value, x), shape)


def pad_pairs(what: str, given: Any, rank: int) -> list[list[Any]]:
    """Return an argument of `pad` as a [before, after] pair for each axis.

    `what` is the argument's name. The members of the pairs are numbers or 0-d tensors.
    """
    if what == "pad_width" and isinstance(given, Tensor):
        given = sizing_values(given, "pad", "pass the widths as Python integers").tolist()
    items = _items(given)
    is_nested = len(items) > 0 and _is_sequence(items[0])
    rows = [_items(row) for row in items] if is_nested else [items]
    pairs = [row * 2 if len(row) == 1 else row for row in rows]  # one number serves both sides
    if len(pairs) == 1:  # and one pair serves every axis
        pairs *= rank
    are_pairs = all(len(pair) == 2 and not any(map(_is_sequence, pair)) for pair in pairs)
    if len(pairs) != rank or not are_pairs:
        raise ShapeError(
            f"pad: {what} must be one number, one (before, after) pair, or a pair for each of "
            f"{rank} axes; got {given!r}"
        )
    return pairs


def _is_sequence(x: Any) -> bool:
    """Return whether `x` is a list, a tuple, or an array or tensor with at least one axis."""
    if isinstance(x, list | tuple):
        return True
    return not scalar_type(x) and getattr(x, "ndim", 0) != 0


def _items(x: Any) -> list[Any]:
    """Return the items of a sequence, or a list of just `x` if it is a single value."""
    return list(x) if _is_sequence(x) else [x]


@deferrable
def split(x: Data, indices_or_sections: Sizes, /, axis: int = 0) -> list[Tensor]:
    """Cut `x` into parts along an axis, as in NumPy.

    PyTorch's `split` takes the sizes of the parts, but this takes their number or their boundaries.

    Args:
        x: The tensor to cut.
        indices_or_sections: A number of equal parts, or a sequence of the indices to cut before.
            The indices act as the bounds of slices, so an index past the end gives an empty part.
        axis: The axis to cut along.

    Returns:
        A list of the parts, each with the rank and dtype of `x`.

    Raises:
        ShapeError: If the axis is out of range, or does not divide into that many equal parts.

    Example:
        >>> ua.split(ua.arange(5), [2])
        [Tensor([0, 1], dtype=int64), Tensor([2, 3, 4], dtype=int64)]
    """
    tensor = to_tensor(x)
    axis = as_axis("split", axis, tensor.spec.rank)
    size = tensor.spec.dims[axis]
    if _is_sequence(indices_or_sections) or isinstance(indices_or_sections, range):
        cuts = list(as_sizes("split", indices_or_sections))
    else:
        count = as_int("split", "the number of sections", indices_or_sections)
        if count <= 0 or size % count != 0:
            raise ShapeError(
                f"split: size {size} does not divide into {count} equal sections; "
                "give the indices to cut at"
            )
        cuts = [i * size // count for i in range(1, count)]
    # Slicing a `range` resolves negative and out-of-range indices as Python's slices do.
    parts = [range(size)[start:stop] for start, stop in itertools.pairwise([0, *cuts, size])]
    return [slice_axis(tensor, axis, part.start, part.start + len(part)) for part in parts]
