"""Working out what the key in `x[key]` selects, by NumPy's rules. Reads and updates share this.

`as_parts` puts a key in a canonical form, which needs no shape. Given a shape, `select` then splits
the key into the two steps that NumPy calls basic and advanced indexing. The integers and slices
choose a *window* of the tensor, and then the integer arrays and masks index that window.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unified_api.core import Operand, Placeholder, Tensor, TensorSpec, current, dtypes, shapes_agree
from unified_api.errors import ArgumentError, Error, IndexingError, TracedValueError
from unified_api.ops.shapes import as_int
from unified_api.ops.tensor.conversion import holds_tensors, is_array, to_numpy, to_tensor
from unified_api.ops.tensor.extraction import values

# For each leading axis, an index that drops the axis, or the `(start, count, step)` of the entries
# to keep. Later axes are kept whole.
Window: TypeAlias = tuple[int | tuple[int, int, int], ...]

# A key in canonical form. Each part is an int, `None`, the string "..." for the ellipsis, a slice
# as the tuple `(start, stop, step)`, or a tensor of integers or booleans. Unlike a key with slice
# objects in it, this is a tree, so a deferred call can hold it and a saved graph can store it.
Parts: TypeAlias = tuple[Any, ...]

UNKNOWN_BOUNDS = ()  # the part for a slice whose bounds depend on a size that is not known yet
_WHOLE_AXIS = (None, None, None)  # the part for `:`
_PLAIN_TYPES = frozenset({int, type(None)})


class Selection(NamedTuple):
    """What a key selects: a window of the tensor, and then the arrays that index that window.

    Attributes:
        window: What the key's integers and slices select.
        shape: The shape of the window, with an axis of size 1 for each `None` and each 0-d mask.
        arrays: The key's integer tensors and masks, in order.
        axes: The axes of `shape` that the arrays index. A mask of rank `n` indexes `n` axes.
        result_axis: The arrays broadcast to one shape, whose axes start at this axis of the result.
        new_axes: The axes of `shape` that a `None` adds.
    """

    window: Window
    shape: tuple[int, ...]
    arrays: tuple[Tensor, ...]
    axes: tuple[int, ...]
    result_axis: int
    new_axes: tuple[int, ...]


def as_parts(key: Any) -> Parts:
    """Return a user's key in canonical form, after the checks that need no shape."""
    return tuple(map(_as_part, key)) if isinstance(key, tuple) else (_as_part(key),)


def _as_part(part: Any) -> Any:
    """Return one part of an index key in its stored form, in which a slice is a tuple."""
    if type(part) is slice:
        return (part.start, part.stop, part.step)
    if type(part) in _PLAIN_TYPES:
        return part
    if type(part) is Tensor and part.spec.dtype in dtypes.INTEGRAL:
        return part
    if part is ...:
        return "..."
    if isinstance(part, list | tuple | range | bool | Operand) or is_array(part):
        return int(part) if isinstance(part, np.integer) else as_index_array("index", part)
    if hasattr(part, "__index__"):
        return as_int("index", "an index", part)
    raise IndexingError(
        "index: a key may hold only integers, slices, None, an ellipsis, and arrays of integers or "
        f"booleans; got {part!r}"
    )


def as_index_array(name: str, index: Any) -> Tensor:
    """Return a sequence or array of integers or booleans as a tensor. Errors start with `name`."""
    if isinstance(index, list | tuple | range) and not holds_tensors(index):
        try:
            array = to_numpy(index)
        except Error as error:
            raise IndexingError(f"{name}: {error}") from None
        index = array if array.size else array.astype(np.int64)  # NumPy makes `[]` float64
    tensor = to_tensor(index)
    if tensor.dtype not in dtypes.BITS:
        raise IndexingError(f"{name}: indices must be integers or booleans, got {tensor.dtype}")
    if tensor.dtype is dtypes.bool and current().tracing:
        # A captured tensor would become a hidden input of the graph. A mask decides the shape of
        # the result, so the graph must hold its values as a constant instead.
        is_captured = tensor._data is not None and not isinstance(tensor._data, Placeholder)
        if is_captured:
            return current().constant(values(tensor, name))
    return tensor


def select(dims: tuple[Any, ...], parts: Parts) -> Selection:
    """Return what a key selects from a tensor of the shape `dims`.

    A size in `dims` may be `None` for unknown, and then so is the size that a slice takes from it.
    """
    select_by_specs: Callable[..., Selection] = _cached_select_by_specs
    arrays = []
    for part in parts:
        if type(part) is Tensor:
            arrays.append(part)
        elif type(part) is tuple and not _PLAIN_TYPES.issuperset(map(type, part)):
            # The cache compares keys with `==`, so it would take the invalid `x[1.0:]` for `x[1:]`.
            select_by_specs = _select_by_specs
    if not arrays:
        return select_by_specs(dims, parts)
    specs = tuple([part.spec if type(part) is Tensor else part for part in parts])
    window, shape, _, axes, result_axis, new_axes = select_by_specs(dims, specs)
    return Selection(window, shape, tuple(arrays), axes, result_axis, new_axes)


def _select_by_specs(dims: tuple[Any, ...], parts: Parts) -> Selection:
    """Return a selection without its `arrays`. In `parts`, specs stand in for the tensors."""
    indexed_count = sum(map(_count_indexed_axes, parts))
    if indexed_count > len(dims):
        raise IndexingError(f"index: {indexed_count} indices are too many for shape {dims}")
    ellipses = [part for part in parts if type(part) is str]
    if len(ellipses) > 1:
        raise IndexingError("index: a key can have only one ellipsis")
    window: list[int | tuple[int, int, int]] = []
    shape: list[int] = []
    axes: list[int] = []
    new_axes: list[int] = []

    def slice_next_axes(bounds: tuple[Any, ...], axis_count: int) -> None:
        for size in dims[len(window) : len(window) + axis_count]:
            start, count, step = _resolve_slice(bounds, size)
            window.append((start, count, step))
            shape.append(count)

    # For each array, by its position in the key, the axis of `shape` at which it stands. Integers
    # are listed too, since NumPy counts them as arrays when it arranges the axes of the result.
    advanced_axes = {}
    for position, part in enumerate(parts):
        if part is None:
            new_axes.append(len(shape))
            shape.append(1)
        elif type(part) is str:
            slice_next_axes(_WHOLE_AXIS, len(dims) - indexed_count)
        elif type(part) is tuple:
            slice_next_axes(part, 1)
        elif type(part) is int:
            advanced_axes[position] = len(shape)
            size = dims[len(window)]
            window.append(part if size is None else index_from_front(part, size))
        else:
            first_axis = len(shape)
            advanced_axes[position] = first_axis
            slice_next_axes(_WHOLE_AXIS, _count_indexed_axes(part))
            indexed_sizes = tuple(shape[first_axis:])
            if part.dtype is dtypes.bool and not shapes_agree(part.dims, indexed_sizes):
                raise IndexingError(
                    f"index: a mask of shape {part.shape} must match the axes that it indexes, "
                    f"which are {indexed_sizes} of {dims}"
                )
            if not indexed_sizes:  # a 0-d mask indexes a new axis of size 1
                shape.append(1)
            axes.extend(range(first_axis, len(shape)))
    shape += dims[len(window) :]
    # Whole axes at the end are implied, so a key that slices nothing has an empty window.
    while window and window[-1] == (0, dims[len(window) - 1], 1):
        window.pop()
    return Selection(
        window=tuple(window),
        shape=tuple(shape),
        arrays=(),
        axes=tuple(axes),
        result_axis=_result_axis(advanced_axes) if axes else 0,
        new_axes=tuple(new_axes),
    )


_cached_select_by_specs = functools.lru_cache(maxsize=4096)(_select_by_specs)


def _result_axis(advanced_axes: dict[int, int]) -> int:
    """Return the axis of the result at which the broadcast arrays' axes start.

    `advanced_axes` maps the position in the key of each array or integer to its axis in the window.
    NumPy leaves those axes in place if the positions are neighbours, and otherwise puts them first.
    """
    first, last = min(advanced_axes), max(advanced_axes)
    are_neighbours = last - first + 1 == len(advanced_axes)
    return advanced_axes[first] if are_neighbours else 0


def _count_indexed_axes(part: Any) -> int:
    """Return how many of the tensor's axes a part indexes. The ellipsis counts as none."""
    if part is None or type(part) is str:
        return 0
    is_mask = isinstance(part, TensorSpec) and part.dtype is dtypes.bool
    return part.rank if is_mask else 1


def index_from_front(index: int, size: int) -> int:
    """Return an index as a number from 0 to `size - 1`, after checking that it is in range."""
    if not -size <= index < size:
        raise out_of_range(index, size, -size, "index")
    return index % size


def out_of_range(index: int, size: int, lowest: int, name: str) -> Exception:
    """Return the error for an index that is not from `lowest` to `size - 1`."""
    problem = f"index {index} is out of range for an axis of size {size}"
    rule = f"it must be from {lowest} to {size - 1}" if size else "an empty axis has no index"
    return IndexingError(f"{name}: {problem}; {rule}")


def _resolve_slice(bounds: tuple[Any, ...], size: int | None) -> tuple[int, Any, int]:
    """Return the `(start, count, step)` of a slice. The count is `None` if it is not known yet."""
    if size is None or bounds is UNKNOWN_BOUNDS:
        return 0, None, 1
    try:
        start, stop, step = [
            None if bound is None else as_int("index", "a slice bound", bound) for bound in bounds
        ]
    except TracedValueError as error:
        raise TracedValueError(
            "index: a traced slice bound would make the shape depend on values; for n elements "
            f"from a traced start, write x[start + ua.arange(n)]. In general, {error}"
        ) from None
    if step == 0:
        raise ArgumentError("index: a slice's step must not be 0")
    kept = range(size)[start:stop:step]
    # A start or a step that makes no difference is reset, so that equal slices give equal windows.
    start = kept.start if kept else 0
    step = kept.step if len(kept) > 1 else 1
    return start, len(kept), step
