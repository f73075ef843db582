"""Functional updates such as `x.at[key].set(value)`, which return a changed copy of a tensor.

An update mirrors a read. It slices out the *window* that the key's integers and slices choose,
scatters into that window if the key has arrays too, and writes the window back. Under a trace, a
small update is instead one scatter into the whole tensor, as `reads.py` explains.
"""

from collections.abc import Callable
from typing import Any, final

from unified_api.core import Ints, Op, Operand, Tensor, dtypes
from unified_api.core.spec import broadcasts_to
from unified_api.core.types import Data, Index
from unified_api.errors import DTypeError, ShapeError
from unified_api.ops.elementwise import add, maximum, minimum, multiply, where
from unified_api.ops.indexing import declarations
from unified_api.ops.indexing.declarations import gather_op, set_slice_op, slice_op
from unified_api.ops.indexing.reads import (
    DirectIndices,
    direct_indices,
    indexed_axes_first,
    integer_indices,
)
from unified_api.ops.indexing.subscripts import Parts, Selection, as_parts, select
from unified_api.ops.inference import demand
from unified_api.ops.manipulation import broadcast_to, moveaxis, reshape
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import widened
from unified_api.ops.tensor.conversion import cast, numbers, scalar_type, to_tensor
from unified_api.ops.tensor.extraction import sizing_values

# For each kind of update, the function that combines old elements with new values, and the scatter
# op that does the same at indices that may repeat. Below, `how` is always a key of this table.
_UPDATES: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], Op]] = {
    "set": (lambda old, new: new, declarations.scatter_set_op),
    "add": (add, declarations.scatter_add_op),
    "multiply": (multiply, declarations.scatter_multiply_op),
    "max": (maximum, declarations.scatter_max_op),
    "min": (minimum, declarations.scatter_min_op),
}


@final
class AtIndexer:
    """The way to change a part of a tensor: `x.at[key].set(value)` returns a changed copy of `x`.

    Tensors are immutable, so this takes the place of `x[key] = value`. The key is anything that
    `x[key]` accepts. The methods of `x.at[key]` are `set`, `add`, `multiply`, `max` and `min`. An
    index out of range raises `IndexingError`, whereas JAX would skip that update.

    Example:
        >>> x = ua.zeros(3)
        >>> x.at[1:].set(5.0).at[[0, 0, 1]].add(1.0)
        Tensor([2., 6., 5.], dtype=float64)
    """

    __slots__ = ("_x",)

    def __init__(self, x: Operand) -> None:
        self._x = x

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "AtUpdater":
        return AtUpdater(to_tensor(self._x), as_parts(key))

    __iter__ = None  # otherwise Python would iterate for ever, by calling `__getitem__`


@final
class AtUpdater:
    """The value of `x.at[key]`. Each method returns a new tensor with the shape and dtype of `x`.

    Args:
        x: The tensor to update.
        parts: The key, in canonical form.
    """

    __slots__ = ("_parts", "_x")

    def __init__(self, x: Tensor, parts: Parts) -> None:
        self._x = x
        self._parts = parts

    def set(self, value: Data, /) -> Tensor:
        """Return a copy of `x` in which `x[key]` is replaced by `value`.

        If an index is repeated, its last value wins and gets the gradient, on every backend.

        Args:
            value: The new elements. They must broadcast to the shape of `x[key]`, and are cast to
                the dtype of `x`.

        Raises:
            IndexingError: The key does not fit `x`. A graph checks index arrays when it runs.
            ShapeError: `value` does not broadcast to the shape of `x[key]`.
            DTypeError: The cast would drop a fraction or an imaginary part. NumPy allows that.
            TracedValueError: The key has a traced mask, so the shape of `x[key]` is unknown. Such a
                mask does work if it is the key's only array, and all it selects gets one value.

        Example:
            >>> x = ua.asarray([1.0, -2.0, 3.0])
            >>> x.at[x < 0].set(0.0)
            Tensor([1., 0., 3.], dtype=float64)
        """
        return update(self._x, self._parts, as_element("at.set", value, self._x), "set")

    def add(self, value: Data, /) -> Tensor:
        """Return a copy of `x` in which `value` is added to `x[key]`.

        Every value of a repeated index is added, as in `np.add.at` and unlike `x[key] += value`.

        Args:
            value: The terms to add. They must broadcast to the shape of `x[key]`, and are cast to
                the dtype of `x`.

        Raises:
            IndexingError: The key does not fit `x`. A graph checks index arrays when it runs.
            ShapeError: `value` does not broadcast to the shape of `x[key]`.
            DTypeError: `x` is boolean, or the cast would drop a fraction or an imaginary part.
            TracedValueError: The key has a traced mask, except in the case that `set` allows.

        Example:
            >>> ua.zeros(3).at[[0, 0, 2]].add(1.0)
            Tensor([2., 0., 1.], dtype=float64)
        """
        numbers("at.add", self._x)  # refuses booleans
        return update(self._x, self._parts, as_element("at.add", value, self._x), "add")

    def multiply(self, value: Data, /) -> Tensor:
        """Return a copy of `x` in which `x[key]` is multiplied by `value`.

        Every value of a repeated index is a factor. The gradient is right where factors are 0 too.

        Args:
            value: The factors. They must broadcast to the shape of `x[key]`, and are cast to the
                dtype of `x`.

        Raises:
            IndexingError: The key does not fit `x`. A graph checks index arrays when it runs.
            ShapeError: `value` does not broadcast to the shape of `x[key]`.
            DTypeError: `x` is boolean, or the cast would drop a fraction or an imaginary part.
            TracedValueError: The key has a traced mask, except in the case that `set` allows.
        """
        numbers("at.multiply", self._x)  # refuses booleans
        return self._combine("multiply", value)

    def max(self, value: Data, /) -> Tensor:
        """Return a copy of `x` in which each element of `x[key]` becomes at least `value`.

        Every value of a repeated index takes part. A NaN wins, and ties share the gradient.

        Args:
            value: The values to compare with. They must broadcast to the shape of `x[key]`, and
                are cast to the dtype of `x`.

        Raises:
            IndexingError: The key does not fit `x`. A graph checks index arrays when it runs.
            ShapeError: `value` does not broadcast to the shape of `x[key]`.
            DTypeError: `x` is complex, or the cast would drop a fraction or an imaginary part.
            TracedValueError: The key has a traced mask, except in the case that `set` allows.

        Example:
            >>> ua.zeros(3).at[[0, 0, 2]].max([1.0, 4.0, -1.0])
            Tensor([4., 0., 0.], dtype=float64)
        """
        return self._extremum("max", value)

    def min(self, value: Data, /) -> Tensor:
        """Return a copy of `x` in which each element of `x[key]` becomes at most `value`.

        Every value of a repeated index takes part. A NaN wins, and ties share the gradient.

        Args:
            value: The values to compare with. They must broadcast to the shape of `x[key]`, and
                are cast to the dtype of `x`.

        Raises:
            IndexingError: The key does not fit `x`. A graph checks index arrays when it runs.
            ShapeError: `value` does not broadcast to the shape of `x[key]`.
            DTypeError: `x` is complex, or the cast would drop a fraction or an imaginary part.
            TracedValueError: The key has a traced mask, except in the case that `set` allows.
        """
        return self._extremum("min", value)

    def _extremum(self, how: str, value: Data) -> Tensor:
        if self._x.dtype not in dtypes.ORDERED:
            raise DTypeError(f"at.{how}: {self._x.dtype} values have no order; use real or abs")
        return self._combine(how, value)

    def _combine(self, how: str, value: Data) -> Tensor:
        return combine_at(self._x, self._parts, as_element(f"at.{how}", value, self._x), how)


def as_element(name: str, value: Any, x: Tensor) -> Tensor:
    """Return `value` in the dtype of `x`, unless the cast could drop a fraction or imaginary part.

    The dtypes decide that, and not the values. Errors start with `name`.
    """
    python_type = scalar_type(value)
    if python_type:
        dtype = dtypes.DEFAULTS[python_type]
    else:
        value = to_tensor(value)
        dtype = value.dtype
    drops_fraction = dtype in dtypes.INEXACT and x.dtype not in dtypes.INEXACT
    drops_imaginary_part = dtype in dtypes.COMPLEX and x.dtype not in dtypes.COMPLEX
    if drops_fraction or drops_imaginary_part:
        raise DTypeError(f"{name}: {dtype} values do not fit in {x.dtype}; convert with astype")
    return cast(value, x.dtype)


@deferrable
def update(x: Tensor, parts: Parts, value: Tensor, how: str) -> Tensor:
    """Return `x` after a "set" or an "add" of `value` at the key `parts`."""
    return _apply_update(x, parts, value, how)


@deferrable
def combine_at(x: Tensor, parts: Parts, value: Tensor, how: str) -> Tensor:
    """Return `x` after a "multiply", a "max" or a "min" with `value` at the key `parts`.

    A saved graph names its deferred calls. This call needs another name than `update`, because
    release 0.1.0 would run an `update` whose `how` it does not know as an "add".
    """
    return _apply_update(x, parts, value, how)


def _apply_update(x: Tensor, parts: Parts, value: Tensor, how: str) -> Tensor:
    """Return `x` after the update `how` with `value` at the key `parts`."""
    demand(how in _UPDATES, f"at: there is no update named {how!r:.60}")  # a file may hold any text
    selection = select(x.spec.dims, parts)
    window = selection.window
    if selection.arrays:
        if _is_selection_by_mask(selection, value):
            new_part = _update_by_mask(indexed_axes_first(x, selection), selection, value, how)
        else:
            indices, index_shape = _update_indices(selection, how)
            direct = direct_indices(x, selection, indices, index_shape)
            if direct:
                return _update_directly(x, direct, selection, value, how)
            leading = indexed_axes_first(x, selection)
            value = _with_index_axes_first(value, selection, index_shape, how)
            new_part = _scatter(leading, value, indices, how)
        new_part = moveaxis(new_part, range(len(selection.axes)), selection.axes)
    else:
        new_part = _broadcast_value(value, selection.shape, how)
        if how != "set":
            combine, _ = _UPDATES[how]
            old_part = reshape(slice_op(x, window=window), selection.shape)
            new_part = combine(old_part, new_part)
    # Drop the axes that `None` added.
    (window_spec,) = slice_op.output_specs([x.spec], {"window": window})
    new_part = reshape(new_part, window_spec.dims)
    return set_slice_op(x, new_part, window=window) if window else new_part


def _other_sizes(selection: Selection) -> tuple[Ints, Ints]:
    """Return the sizes of the axes of `x[key]` before, and after, the axes of the key's arrays."""
    sizes = tuple([n for axis, n in enumerate(selection.shape) if axis not in selection.axes])
    return sizes[: selection.result_axis], sizes[selection.result_axis :]


def _is_selection_by_mask(selection: Selection, value: Tensor) -> bool:
    """Return whether the key's only array is a mask, and all that it selects gets one value.

    Such an update is a `where`. That does not depend on how many entries are true, so it works for
    a traced mask too.
    """
    if len(selection.arrays) > 1 or selection.arrays[0].dtype is not dtypes.bool:
        return False
    _, sizes_after = _other_sizes(selection)
    mask_axis = -len(sizes_after) - 1  # counted from the end, as `value` broadcasts
    return value.spec.rank < -mask_axis or value.spec.dims[mask_axis] == 1


def _update_by_mask(x: Tensor, selection: Selection, value: Tensor, how: str) -> Tensor:
    """Return `x` updated with one value where the selection's mask holds, on its leading axes."""
    combine, _ = _UPDATES[how]
    sizes_before, sizes_after = _other_sizes(selection)
    other_sizes = (*sizes_before, *sizes_after)
    value = reshape(_broadcast_value(value, (*sizes_before, 1, *sizes_after), how), other_sizes)
    mask = reshape(selection.arrays[0], x.shape[: len(selection.axes)] + (1,) * len(other_sizes))
    return where(mask, combine(x, value), x)


def _update_indices(selection: Selection, how: str) -> tuple[list[Tensor], Ints]:
    """Return the selection's `integer_indices`. A traced mask gets advice that suits an update."""
    for array in selection.arrays:
        if array.dtype is dtypes.bool:
            instead = "use one mask and one value for all that it selects, or ua.where"
            sizing_values(array, f"x.at[mask].{how}(values)", instead)
    return integer_indices(selection)


def _with_index_axes_first(
    value: Tensor, selection: Selection, index_shape: Ints, how: str
) -> Tensor:
    """Return the value broadcast to `x[key]`, with the axes of the key's arrays at the front."""
    sizes_before, sizes_after = _other_sizes(selection)
    value = _broadcast_value(value, (*sizes_before, *index_shape, *sizes_after), how)
    first, rank = len(sizes_before), len(index_shape)
    return moveaxis(value, range(first, first + rank), range(rank))


def _update_directly(
    x: Tensor, direct: DirectIndices, selection: Selection, value: Tensor, how: str
) -> Tensor:
    """Return `x` updated by one scatter."""
    combine, scatter_op = _UPDATES[how]
    value = reshape(_broadcast_value(value, direct.shape, how), direct.part_shape)
    is_one_index = all(array.size == 1 for array in selection.arrays)
    if is_one_index and not scatter_op.linear:
        # Nothing is repeated, so this needs no scatter whose gradient reads the whole tensor.
        return _scatter(x, combine(gather_op(x, *direct.indices), value), direct.indices, "set")
    return _scatter(x, value, direct.indices, how)


def _scatter(x: Tensor, value: Tensor, indices: list[Tensor], how: str) -> Tensor:
    """Return `x` updated with `value` at indices into its leading axes."""
    _, scatter_op = _UPDATES[how]
    if scatter_op.linear:
        return scatter_op(x, value, *indices)
    # In half precision a long product would lose its digits, and the count of ties that the
    # gradient of an extremum needs would stop growing.
    return cast(scatter_op(widened(x), widened(value), *indices), x.dtype)


def _broadcast_value(value: Tensor, shape: tuple[int, ...], how: str) -> Tensor:
    """Return an update's value broadcast to `shape`, which is the shape of `x[key]`."""
    dims = value.spec.dims
    while len(dims) > len(shape) and dims[0] == 1:  # NumPy allows extra leading axes of size 1
        dims = dims[1:]
    if not broadcasts_to(dims, shape):
        raise ShapeError(
            f"at.{how}: a value of shape {value.shape} does not broadcast to {shape}, "
            "the shape that the key selects"
        )
    return broadcast_to(reshape(value, dims), shape)
