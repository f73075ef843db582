"""Membership, and the functions whose results have sizes that depend on values.

`nonzero` and the `unique_*` functions find their indices with NumPy. A graph's shapes cannot depend
on values, so under a trace these functions take only constants. `isin` has no such limit.
"""

from typing import Any, NamedTuple

import numpy as np

from unified_api.core import Data, Tensor, current, dtypes
from unified_api.errors import ShapeError
from unified_api.ops import reductions
from unified_api.ops.elementwise import equal, logical_not, minimum
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.manipulation import expand_dims, reshape
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.sorting import searchsorted, sort
from unified_api.ops.tensor.conversion import promote, to_tensor
from unified_api.ops.tensor.extraction import sizing_values

# If `x2` has at most this many elements, `isin` compares with each, which is faster than sorting.
_MAX_COMPARED = 16


class UniqueAll(NamedTuple):
    """The result of `unique_all`. See that function for the fields."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The result of `unique_counts`. See that function for the fields."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The result of `unique_inverse`. See that function for the fields."""

    values: Tensor
    inverse_indices: Tensor


@deferrable
def isin(x1: Data, x2: Data, /, *, invert: bool = False) -> Tensor:
    """Return whether each element of `x1` equals some element of `x2`. NaN equals nothing.

    Args:
        x1: The values to look for.
        x2: The values to look among, in any shape. Both are promoted to a common dtype.
        invert: Whether to return the opposite: true for each element that is not found.

    Returns:
        A boolean tensor with the shape of `x1`.

    Example:
        >>> ua.isin([1, 2, 3], [3, 1])
        Tensor([ True, False,  True], dtype=bool)
    """
    wanted, table = promote("isin", x1, x2)
    table = reshape(table, -1)
    (count,) = table.spec.dims
    if count <= _MAX_COMPARED or table.dtype in dtypes.COMPLEX:  # complex numbers have no order
        found = reductions.any(equal(expand_dims(wanted, -1), table), -1)
    else:
        table = sort(table)
        nearest = minimum(searchsorted(table, wanted), count - 1)
        found = equal(gather_op(table, nearest), wanted)
    return logical_not(found) if invert else found


def nonzero(x: Data, /) -> tuple[Tensor, ...]:
    """Return the indices of the nonzero elements, in row-major order.

    Args:
        x: A tensor with at least one axis. NaN counts as nonzero.

    Returns:
        An int64 vector for each axis, as in NumPy, so that `x[nonzero(x)]` gives those elements.

    Raises:
        TracedValueError: If `x` is traced, since the size of the result depends on its values.
            Under a trace, keep the mask `x != 0` and use `where`.
        ShapeError: If `x` is 0-d.

    Example:
        >>> ua.nonzero([[0, 7], [8, 0]])
        (Tensor([0, 1], dtype=int64), Tensor([1, 0], dtype=int64))
    """
    array = sizing_values(x, "nonzero", "keep the mask x != 0, and use it with ua.where")
    if array.ndim == 0:
        raise ShapeError("nonzero: a 0-d tensor has no indices; reshape it to (1,)")
    return tuple(map(_int64_tensor, np.nonzero(array != 0)))


def unique_all(x: Data, /) -> UniqueAll:
    """Return the distinct elements in increasing order, with their indices and counts.

    Each NaN counts as distinct. The gradient of a value goes to its first occurrence.

    Args:
        x: A tensor of any shape and dtype.

    Returns:
        A named tuple of the vector `values` and three int64 tensors. `indices` says where each
        value first occurs in the flattened `x`. `inverse_indices` has the shape of `x`, and
        `values[inverse_indices]` equals `x`. `counts` says how often each value occurs.

    Raises:
        TracedValueError: If `x` is traced, since the size of the result depends on its values.
    """
    values, first, inverse, counts = _unique("unique_all", x)
    return UniqueAll(
        values=values,
        indices=_int64_tensor(first),
        inverse_indices=_int64_tensor(inverse),
        counts=_int64_tensor(counts),
    )


def unique_counts(x: Data, /) -> UniqueCounts:
    """Return the distinct elements in increasing order, and how often each occurs.

    Each NaN counts as distinct. The gradient of a value goes to its first occurrence.

    Args:
        x: A tensor of any shape and dtype.

    Returns:
        A named tuple of two vectors: `values`, in the dtype of `x`, and the int64 `counts`.

    Raises:
        TracedValueError: If `x` is traced, since the size of the result depends on its values.

    Example:
        >>> values, counts = ua.unique_counts([3, 1, 3])
        >>> values.tolist(), counts.tolist()
        ([1, 3], [1, 2])
    """
    values, _, _, counts = _unique("unique_counts", x)
    return UniqueCounts(values, _int64_tensor(counts))


def unique_inverse(x: Data, /) -> UniqueInverse:
    """Return the distinct elements in increasing order, and the indices that rebuild `x`.

    Each NaN counts as distinct. The gradient of a value goes to its first occurrence.

    Args:
        x: A tensor of any shape and dtype.

    Returns:
        A named tuple of the vector `values` and the int64 `inverse_indices`, which has the shape of
        `x`. `values[inverse_indices]` equals `x`.

    Raises:
        TracedValueError: If `x` is traced, since the size of the result depends on its values.
    """
    values, _, inverse, _ = _unique("unique_inverse", x)
    return UniqueInverse(values, _int64_tensor(inverse))


def unique_values(x: Data, /) -> Tensor:
    """Return the distinct elements in increasing order, like NumPy's `unique`.

    Each NaN counts as distinct. The gradient of a value goes to its first occurrence.

    Args:
        x: A tensor of any shape and dtype.

    Returns:
        A vector of the dtype of `x`.

    Raises:
        TracedValueError: If `x` is traced, since the size of the result depends on its values.
    """
    values, _, _, _ = _unique("unique_values", x)
    return values


def _unique(name: str, x: Any) -> tuple[Tensor, np.ndarray, np.ndarray, np.ndarray]:
    """Return the four fields of `UniqueAll`, of which the last three are still NumPy arrays."""
    tensor = to_tensor(x)
    array = sizing_values(
        tensor, name, "use ua.sort, and mask the elements that equal the one before"
    )
    flat = array.ravel()
    if flat.dtype in dtypes.HALF:
        flat = flat.astype(np.float32)
    _, first, inverse, counts = np.unique(
        flat, return_index=True, return_inverse=True, return_counts=True, equal_nan=False
    )
    # The values are gathered from the tensor, and not taken from NumPy, so they have a gradient.
    values = gather_op(reshape(tensor, -1), _int64_tensor(first))
    return values, first, inverse.reshape(array.shape), counts


def _int64_tensor(array: np.ndarray) -> Tensor:
    return current().constant(np.asarray(array, np.int64))
