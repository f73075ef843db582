"""Flipping, rolling, repeating, padding and splitting, all made of slices and gathers."""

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
    """`x` reversed along the given axes; by default, along all."""
    tensor = to_tensor(x)
    dims = tensor.spec.dims
    axes = as_axes("flip", axis, len(dims))
    window = [(n - 1, n, -1) if i in axes and n > 1 else (0, n, 1) for i, n in enumerate(dims)]
    return slice_op(tensor, window=tuple(window))


@deferrable
def roll(x: Data, /, shift: Sizes, axis: Axes = None) -> Tensor:
    """`x` shifted along axes, with what leaves one end entering at the other.

    By default the flattened `x` is rolled, and its shape restored.
    """
    tensor = to_tensor(x)
    dims = tensor.spec.dims
    if axis is None:
        return reshape(roll(reshape(tensor, -1), shift, 0), dims)
    shifts = as_sizes("roll", shift)
    axes = [as_axis("roll", i, len(dims)) for i in as_sizes("roll", axis)]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll: shifts {shifts} and axes {tuple(axes)} must be equally many")
    pairs = zip(shifts, axes) if len(shifts) == len(axes) else itertools.product(shifts, axes)
    for steps, i in pairs:
        if cut := -steps % (dims[i] or 1):
            tensor = concat([slice_axis(tensor, i, cut, dims[i]), slice_axis(tensor, i, 0, cut)], i)
    return tensor


@deferrable
def tile(x: Data, repetitions: Sizes, /) -> Tensor:
    """Copies of `x` laid side by side, so many along each axis, counted from the last."""
    tensor, counts = to_tensor(x), as_sizes("tile", repetitions)
    if min(counts, default=0) < 0:
        raise ArgumentError(f"tile: repetitions cannot be negative, got {counts}")
    pairs = list(itertools.zip_longest(counts[::-1], tensor.spec.dims[::-1], fillvalue=1))[::-1]
    spaced = reshape(tensor, [n for _, size in pairs for n in (1, size)])
    copies = broadcast_to(spaced, [n for pair in pairs for n in pair])
    return reshape(copies, [count * size for count, size in pairs])


@deferrable
def repeat(x: Data, repeats: Data, /, axis: int | None = None) -> Tensor:
    """Each slice along an axis, so many times in a row; by default, of the flattened `x`.

    `repeats` is one count, or one for each slice. Under a trace it must not be a traced tensor.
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
    count = counts.item()
    spaced = reshape(tensor, (*before, size, 1, *after))
    copies = broadcast_to(spaced, (*before, size, count, *after))
    return reshape(copies, (*before, size * count, *after))


@deferrable
def pad(
    x: Data, /, pad_width: Data, mode: str = "constant", *, constant_values: Data = 0
) -> Tensor:
    """`x` with elements added before and after each axis, as in NumPy.

    `pad_width` and `constant_values` are one number, one (before, after) pair, or a pair for each
    axis. `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".

    >>> ua.pad(ua.asarray([1, 2, 3]), (2, 1), mode="reflect")
    Tensor([3, 2, 1, 2, 3, 2], dtype=int64)
    """
    if mode not in _PAD_MODES:
        raise ArgumentError(f"pad: mode is one of {_PAD_MODES}, not {mode!r}")
    tensor = to_tensor(x)
    dims = tensor.spec.dims
    widths = [as_sizes("pad", pair) for pair in pad_pairs("pad_width", pad_width, len(dims))]
    if any(width < 0 for pair in widths for width in pair):
        raise ArgumentError(f"pad: widths cannot be negative, got {widths}; crop with a slice")
    zeros = type(constant_values) in (int, bool) and not constant_values
    if mode != "constant" and not zeros:
        raise ArgumentError(f"pad: constant_values is for mode 'constant', not {mode!r}")
    if mode == "constant" and zeros:
        window = tuple([(before, n, 1) for n, (before, _) in zip(dims, widths)])
        shape = tuple([n + sum(pair) for n, pair in zip(dims, widths)])
        return unslice_op(tensor, window=window, shape=shape)
    fills = pad_pairs("constant_values", constant_values, len(dims))
    for axis, (size, pair) in enumerate(zip(dims, widths)):
        if not any(pair):
            continue
        if mode == "constant":
            before, after = (_border(tensor, axis, *side) for side in zip(pair, fills[axis]))
            tensor = concat([before, tensor, after], axis)
        elif size == 0:
            raise ShapeError(f"pad: axis {axis} of shape {dims} has no elements for mode {mode!r}")
        else:
            index = np.pad(np.arange(size, dtype=np.int64), pair, mode)  # type: ignore[call-overload]
            tensor = gather_axis(tensor, axis, current().constant(index))
    return tensor


def _border(x: Tensor, axis: int, width: int, value: Any) -> Tensor:
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    return broadcast_to(as_element("pad", value, x), shape)


def pad_pairs(what: str, given: Any, rank: int) -> list[list[Any]]:
    """Numbers or 0-d tensors, broadcast to a (before, after) pair for each axis."""
    if what == "pad_width" and isinstance(given, Tensor):
        given = sizing_values(given, "pad", "pass the widths as Python integers").tolist()
    rows = _items(given) if _items(given) and _is_sequence(_items(given)[0]) else [given]
    pairs = [_items(row) * 2 if len(_items(row)) == 1 else _items(row) for row in rows]
    pairs = pairs * rank if len(pairs) == 1 else pairs
    if len(pairs) != rank or any(len(p) != 2 or any(map(_is_sequence, p)) for p in pairs):
        raise ShapeError(
            f"pad: {what} must be one number, one (before, after) pair, or a pair for each of "
            f"{rank} axes; got {given!r}"
        )
    return pairs


def _is_sequence(x: Any) -> bool:
    return isinstance(x, list | tuple) or (not scalar_type(x) and getattr(x, "ndim", 0) != 0)


def _items(x: Any) -> list[Any]:
    return list(x) if _is_sequence(x) else [x]


@deferrable
def split(x: Data, indices_or_sections: Sizes, /, axis: int = 0) -> list[Tensor]:
    """`x` cut along an axis: into so many equal parts, or before each of the given indices.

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
        if count <= 0 or size % count:
            raise ShapeError(
                f"split: size {size} does not divide into {count} equal sections; "
                "give the indices to cut at"
            )
        cuts = [i * size // count for i in range(1, count)]
    parts = [range(size)[start:stop] for start, stop in itertools.pairwise([0, *cuts, size])]
    return [slice_axis(tensor, axis, part.start, part.start + len(part)) for part in parts]
