"""`x.at[key].set(value)` and `.add(value)`: a new tensor in which a part has changed."""

from typing import Any, final

from unified_api.core import Operand, Tensor, dtypes
from unified_api.core.spec import broadcasts_to
from unified_api.core.types import Data, Index
from unified_api.errors import DTypeError, ShapeError
from unified_api.ops import indexing
from unified_api.ops.conversion import cast, numbers, scalar_type, to_tensor
from unified_api.ops.deferred import deferrable
from unified_api.ops.elementwise import add, where
from unified_api.ops.escapes import sizing_values
from unified_api.ops.indexing import scatter_add_op, scatter_set_op, set_slice_op, slice_op
from unified_api.ops.keys import Parts, Selection, as_parts, select
from unified_api.ops.manipulation import broadcast_to, moveaxis, reshape


@final
class At:
    """Updates a part of a tensor, and gives the result as a new one.

    >>> x = ua.zeros(3)
    >>> x.at[1:].set(5.0).at[[0, 0, 1]].add(1.0)
    Tensor([2., 6., 5.], dtype=float64)
    """

    __slots__ = ("_x",)

    def __init__(self, x: Operand) -> None:
        self._x = x

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "Place":
        return Place(to_tensor(self._x), as_parts(key))

    __iter__ = None  # or Python would iterate for ever, through `__getitem__`


@final
class Place:
    """The part of a tensor that `x.at[key]` names."""

    __slots__ = ("_parts", "_x")

    def __init__(self, x: Tensor, parts: Parts) -> None:
        self._x, self._parts = x, parts

    def set(self, value: Data, /) -> Tensor:
        """The tensor with `value` here. If an index is repeated, its last value wins."""
        return update(self._x, self._parts, as_element("at.set", value, self._x), "set")

    def add(self, value: Data, /) -> Tensor:
        """The tensor with `value` added here, as many times as an index is repeated."""
        numbers("at.add", self._x)
        return update(self._x, self._parts, as_element("at.add", value, self._x), "add")


def as_element(name: str, value: Any, x: Tensor) -> Tensor:
    """`value` in the dtype of `x`, unless that would drop a fraction or an imaginary part."""
    kind = scalar_type(value)
    value = value if kind else to_tensor(value)
    dtype = dtypes.DEFAULTS[kind] if kind else value.dtype
    if any(dtype in wide and x.dtype not in wide for wide in (dtypes.INEXACT, dtypes.COMPLEX)):
        raise DTypeError(f"{name}: {dtype} values do not fit in {x.dtype}; convert with astype")
    return cast(value, x.dtype)


@deferrable
def update(x: Tensor, parts: Parts, value: Tensor, how: str) -> Tensor:
    selection = select(x.spec.dims, parts)
    window, shape, arrays, axes, _ = selection
    if arrays:
        part = _update_leading(indexing.indexed_axes_first(x, selection), selection, value, how)
        part = moveaxis(part, range(len(axes)), axes)
    else:
        part = _fitted(value, shape, how)
        part = part if how == "set" else add(reshape(slice_op(x, window=window), shape), part)
    kept = slice_op.output_specs([x.spec], {"window": window})[0].dims
    return set_slice_op(x, reshape(part, kept), window=window) if window else reshape(part, kept)


def _update_leading(x: Tensor, selection: Selection, value: Tensor, how: str) -> Tensor:
    """Update `x`, whose leading axes are those that the selection's arrays index."""
    _, _, (first, *others), axes, start = selection
    rest = x.spec.dims[len(axes) :]
    if first.dtype is dtypes.bool and not others:
        # If every chosen element gets the same value, how many there are does not matter.
        axis = start - len(rest) - 1
        if value.spec.rank < -axis or value.spec.dims[axis] == 1:
            value = reshape(_fitted(value, (*rest[:start], 1, *rest[start:]), how), rest)
            mask = reshape(first, x.shape[: len(axes)] + (1,) * len(rest))
            return where(mask, value if how == "set" else add(x, value), x)
    for mask in selection.arrays:
        if mask.dtype is dtypes.bool:
            instead = "use one mask and one value for all that it selects, or ua.where"
            sizing_values(mask, f"x.at[mask].{how}(values)", instead)
    indices, shape = indexing.integer_indices(selection)
    value = _fitted(value, (*rest[:start], *shape, *rest[start:]), how)
    value = moveaxis(value, range(start, start + len(shape)), range(len(shape)))
    return (scatter_set_op if how == "set" else scatter_add_op)(x, value, *indices)


def _fitted(value: Tensor, shape: tuple[int, ...], how: str) -> Tensor:
    dims = value.spec.dims
    while len(dims) > len(shape) and dims[0] == 1:  # NumPy lets leading axes of size 1 go
        dims = dims[1:]
    if not broadcasts_to(dims, shape):
        raise ShapeError(
            f"at.{how}: a value of shape {value.shape} does not broadcast to {shape}, "
            "the shape that the key selects"
        )
    return broadcast_to(reshape(value, dims), shape)
