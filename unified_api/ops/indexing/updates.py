"""`x.at[key].set(value)` and its kin: a new tensor in which a part has changed."""

from collections.abc import Callable
from typing import Any, final

from unified_api.core import Op, Operand, Tensor, dtypes
from unified_api.core.spec import broadcasts_to
from unified_api.core.types import Data, Index
from unified_api.errors import DTypeError, ShapeError
from unified_api.ops.elementwise import add, maximum, minimum, multiply, where
from unified_api.ops.indexing import declarations, reads
from unified_api.ops.indexing.declarations import set_slice_op, slice_op
from unified_api.ops.indexing.subscripts import Parts, Selection, as_parts, select
from unified_api.ops.inference import demand
from unified_api.ops.manipulation import broadcast_to, moveaxis, reshape
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import widened
from unified_api.ops.tensor.conversion import cast, numbers, scalar_type, to_tensor
from unified_api.ops.tensor.extraction import sizing_values

# How each update combines the old elements with the new, and its op for indices that may repeat.
_UPDATES: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], Op]] = {
    "set": (lambda old, new: new, declarations.scatter_set_op),
    "add": (add, declarations.scatter_add_op),
    "multiply": (multiply, declarations.scatter_multiply_op),
    "max": (maximum, declarations.scatter_max_op),
    "min": (minimum, declarations.scatter_min_op),
}


@final
class AtIndexer:
    """Updates a part of a tensor, and gives the result as a new one.

    >>> x = ua.zeros(3)
    >>> x.at[1:].set(5.0).at[[0, 0, 1]].add(1.0)
    Tensor([2., 6., 5.], dtype=float64)
    """

    __slots__ = ("_x",)

    def __init__(self, x: Operand) -> None:
        self._x = x

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "AtUpdater":
        return AtUpdater(to_tensor(self._x), as_parts(key))

    __iter__ = None  # or Python would iterate for ever, through `__getitem__`


@final
class AtUpdater:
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

    def multiply(self, value: Data, /) -> Tensor:
        """The tensor times `value` here, once for each repeat. Its gradient is right at zeros."""
        numbers("at.multiply", self._x)
        return self._combined("multiply", value)

    def max(self, value: Data, /) -> Tensor:
        """The tensor with the largest of an element and its values. Ties share the gradient.

        >>> ua.zeros(3).at[[0, 0, 2]].max([1.0, 4.0, -1.0])
        Tensor([4., 0., 0.], dtype=float64)
        """
        return self._extremum("max", value)

    def min(self, value: Data, /) -> Tensor:
        """The tensor with the smallest of an element and its values. Ties share the gradient."""
        return self._extremum("min", value)

    def _extremum(self, how: str, value: Data) -> Tensor:
        if self._x.dtype not in dtypes.ORDERED:
            raise DTypeError(f"at.{how}: {self._x.dtype} values have no order; use real or abs")
        return self._combined(how, value)

    def _combined(self, how: str, value: Data) -> Tensor:
        return combine_at(self._x, self._parts, as_element(f"at.{how}", value, self._x), how)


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
    return _update(x, parts, value, how)


# A name of its own for files, since the first release would read an unknown `how` as "add".
@deferrable
def combine_at(x: Tensor, parts: Parts, value: Tensor, how: str) -> Tensor:
    return _update(x, parts, value, how)


def _update(x: Tensor, parts: Parts, value: Tensor, how: str) -> Tensor:
    demand(how in _UPDATES, f"at: there is no update {how!r:.60}")
    selection = select(x.spec.dims, parts)
    window, shape, arrays, axes, _ = selection
    if arrays:
        part = _update_leading(reads.indexed_axes_first(x, selection), selection, value, how)
        part = moveaxis(part, range(len(axes)), axes)
    else:
        part = _fitted(value, shape, how)
        if how != "set":
            part = _UPDATES[how][0](reshape(slice_op(x, window=window), shape), part)
    kept = slice_op.output_specs([x.spec], {"window": window})[0].dims
    return set_slice_op(x, reshape(part, kept), window=window) if window else reshape(part, kept)


def _update_leading(x: Tensor, selection: Selection, value: Tensor, how: str) -> Tensor:
    """Update `x`, whose leading axes are those that the selection's arrays index."""
    _, _, (first, *others), axes, start = selection
    rest = x.spec.dims[len(axes) :]
    combine, scatter = _UPDATES[how]
    if first.dtype is dtypes.bool and not others:
        # If every chosen element gets the same value, how many there are does not matter.
        axis = start - len(rest) - 1
        if value.spec.rank < -axis or value.spec.dims[axis] == 1:
            value = reshape(_fitted(value, (*rest[:start], 1, *rest[start:]), how), rest)
            mask = reshape(first, x.shape[: len(axes)] + (1,) * len(rest))
            return where(mask, combine(x, value), x)
    for mask in selection.arrays:
        if mask.dtype is dtypes.bool:
            instead = "use one mask and one value for all that it selects, or ua.where"
            sizing_values(mask, f"x.at[mask].{how}(values)", instead)
    indices, shape = reads.integer_indices(selection)
    value = _fitted(value, (*rest[:start], *shape, *rest[start:]), how)
    value = moveaxis(value, range(start, start + len(shape)), range(len(shape)))
    if scatter.linear:
        return scatter(x, value, *indices)
    # In half precision a long product would lose its digits, and a count of ties would stall.
    return cast(scatter(widened(x), widened(value), *indices), x.dtype)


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
