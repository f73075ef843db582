"""What the key in `x[key]` means, by NumPy's rules. Reads and updates share it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unified_api.core import Operand, Placeholder, Tensor, TensorSpec, current, dtypes, shapes_agree
from unified_api.errors import ArgumentError, Error, IndexingError, TracedValueError
from unified_api.ops.shapes import as_int
from unified_api.ops.tensor.conversion import holds_tensors, is_array, to_numpy, to_tensor
from unified_api.ops.tensor.extraction import values

# For each axis from the front, an index that drops it or the (start, count, step) that is kept.
Window: TypeAlias = tuple[int | tuple[int, int, int], ...]

# A key as a tree that a deferred call can hold. Each part is an int, `None`, "..." for the
# ellipsis, a slice's (start, stop, step), or an array or tensor of integers or booleans.
Parts: TypeAlias = tuple[Any, ...]

UNKNOWN_BOUNDS = ()  # stands for a slice whose bounds are not known yet
_WHOLE = (None, None, None)
_PLAIN = frozenset({int, type(None)})


class Selection(NamedTuple):
    """A key in two steps: a window of the tensor, and then arrays that index that window."""

    window: Window
    shape: tuple[int, ...]  # the window's, with the axes that `None` adds
    arrays: tuple[Tensor, ...]  # integer tensors and masks
    axes: tuple[int, ...]  # the axes of `shape` that they index
    position: int  # where in the result the axes of the broadcast arrays go


def as_parts(key: Any) -> Parts:
    """A key as a user wrote it, checked as far as is possible without a shape."""
    return tuple(map(_as_part, key)) if isinstance(key, tuple) else (_as_part(key),)


def _as_part(part: Any) -> Any:
    if type(part) is slice:
        return (part.start, part.stop, part.step)
    if type(part) in _PLAIN:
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
        "index: a key holds integers, slices, None, an ellipsis, and arrays of integers or "
        f"booleans; got {part!r}"
    )


def as_index_array(name: str, index: Any) -> Tensor:
    """Integers or booleans, in any container, as a tensor."""
    if isinstance(index, list | tuple | range) and not holds_tensors(index):
        try:
            array = to_numpy(index)
        except Error as error:
            raise IndexingError(f"{name}: {error}") from None
        index = array if array.size else array.astype(np.int64)
    tensor = to_tensor(index)
    if tensor.dtype not in dtypes.BITS:
        raise IndexingError(f"{name}: indices must be integers or booleans, got {tensor.dtype}")
    if tensor.dtype is dtypes.bool and current().tracing:
        # A captured mask decides shapes, so the graph must hold its values.
        captured = tensor._data is not None and not isinstance(tensor._data, Placeholder)
        return current().constant(values(tensor, name)) if captured else tensor
    return tensor


def select(dims: tuple[Any, ...], parts: Parts) -> Selection:
    """What a key selects from a tensor of this shape. Where a size is `None`, so may others be."""
    find: Callable[..., Selection] = _select_plain
    arrays = []
    for part in parts:
        if type(part) is Tensor:
            arrays.append(part)
        elif type(part) is tuple and not _PLAIN.issuperset(map(type, part)):
            find = _select  # only plain bounds are cached, since 1 == 1.0 == True
    if not arrays:
        return find(dims, parts)
    specs = tuple([part.spec if type(part) is Tensor else part for part in parts])
    window, shape, _, axes, start = find(dims, specs)
    return Selection(window, shape, tuple(arrays), axes, start)


def _select(dims: tuple[Any, ...], parts: Parts) -> Selection:
    """All of a selection but its arrays, of which `parts` has just the specs."""
    spare = len(dims) - sum(map(_axes_taken, parts))
    if spare < 0:
        raise IndexingError(f"index: {len(dims) - spare} indices are too many for shape {dims}")
    if sum(type(part) is str for part in parts) > 1:
        raise IndexingError("index: a key can have only one ellipsis")
    window: list[int | tuple[int, int, int]] = []
    shape: list[int] = []
    axes: list[int] = []

    def keep(bounds: tuple[Any, ...], count: int = 1) -> None:
        for size in dims[len(window) : len(window) + count]:
            kept = _range(bounds, size)
            window.append(kept)
            shape.append(kept[1])

    starts = {}  # for each integer and array, the axis that it is at
    for number, part in enumerate(parts):
        if part is None:
            shape.append(1)
        elif type(part) is str:
            keep(_WHOLE, spare)
        elif type(part) is tuple:
            keep(part)
        elif type(part) is int:
            starts[number] = len(shape)
            size = dims[len(window)]
            window.append(part if size is None else position(part, size))
        else:
            starts[number] = start = len(shape)
            keep(_WHOLE, _axes_taken(part))
            if part.dtype is dtypes.bool and not shapes_agree(part.dims, (*shape[start:],)):
                raise IndexingError(
                    f"index: a mask of shape {part.shape} must match the axes that it indexes, "
                    f"which are {tuple(shape[start:])} of {dims}"
                )
            if len(shape) == start:  # a 0-d mask indexes an axis of its own
                shape.append(1)
            axes.extend(range(start, len(shape)))
    shape += dims[len(window) :]
    while window and window[-1] == (0, dims[len(window) - 1], 1):
        window.pop()
    adjacent = bool(axes) and max(starts) - min(starts) < len(starts)
    first = starts[min(starts)] if adjacent else 0
    return Selection(tuple(window), tuple(shape), (), tuple(axes), first)


_select_plain = functools.lru_cache(maxsize=4096)(_select)


def _axes_taken(part: Any) -> int:
    if isinstance(part, TensorSpec) and part.dtype is dtypes.bool:
        return part.rank
    return int(part is not None and type(part) is not str)


def position(index: int, size: int) -> int:
    """An index counted from the front."""
    if not -size <= index < size:
        raise out_of_range(index, size, -size, "index")
    return index % size


def out_of_range(index: int, size: int, lowest: int, name: str) -> Exception:
    rule = f"it must be from {lowest} to {size - 1}" if size else "an empty axis has no index"
    problem = f"index {index} is out of range for an axis of size {size}"
    return IndexingError(f"{name}: {problem}; {rule}")


def _range(bounds: tuple[Any, ...], size: int | None) -> tuple[int, Any, int]:
    if size is None or bounds is UNKNOWN_BOUNDS:
        return 0, None, 1
    try:
        numbers = [x if x is None else as_int("index", "a slice bound", x) for x in bounds]
    except TracedValueError as error:
        raise TracedValueError(
            "index: a traced slice bound would make the shape depend on values; for n elements "
            f"from a traced start, write x[start + ua.arange(n)]. In general, {error}"
        ) from None
    start, stop, step = numbers
    if step == 0:
        raise ArgumentError("index: a slice's step must not be 0")
    kept = range(size)[start:stop:step]
    return (kept.start if kept else 0, len(kept), kept.step if len(kept) > 1 else 1)
