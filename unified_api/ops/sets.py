"""Membership, and the functions whose result has a size that depends on values.

Those find their indices on the host, so they cannot take a traced tensor.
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

_COMPARE_ALL = 16  # with so few candidates, comparing with each is faster than a search


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@deferrable
def isin(x1: Data, x2: Data, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`."""
    wanted, table = promote("isin", x1, x2)
    table = reshape(table, -1)
    (count,) = table.spec.dims
    if count <= _COMPARE_ALL or table.dtype in dtypes.COMPLEX:
        found = reductions.any(equal(expand_dims(wanted, -1), table), -1)
    else:
        table = sort(table)
        nearest = minimum(searchsorted(table, wanted), count - 1)
        found = equal(gather_op(table, nearest), wanted)
    return logical_not(found) if invert else found


def nonzero(x: Data, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the nonzero elements, in row-major order."""
    array = sizing_values(x, "nonzero", "keep the mask x != 0, and use it with ua.where")
    if not array.ndim:
        raise ShapeError("nonzero: a 0-d tensor has no indices; reshape it to (1,)")
    return tuple(map(_indices, np.nonzero(array != 0)))


def unique_all(x: Data, /) -> UniqueAll:
    """The distinct elements in order, where each first is, which each element is, and how many.

    Each NaN is distinct. A value's gradient goes to its first occurrence.
    """
    values, *rest = _unique("unique_all", x)
    return UniqueAll(values, *map(_indices, rest))


def unique_counts(x: Data, /) -> UniqueCounts:
    """The distinct elements in order, and how often each occurs."""
    values, _, _, counts = _unique("unique_counts", x)
    return UniqueCounts(values, _indices(counts))


def unique_inverse(x: Data, /) -> UniqueInverse:
    """The distinct elements in order, and the indices into them that rebuild `x`."""
    values, _, inverse, _ = _unique("unique_inverse", x)
    return UniqueInverse(values, _indices(inverse))


def unique_values(x: Data, /) -> Tensor:
    """The distinct elements in order."""
    return _unique("unique_values", x)[0]


def _unique(name: str, x: Any) -> tuple[Tensor, np.ndarray, np.ndarray, np.ndarray]:
    tensor = to_tensor(x)
    array = sizing_values(tensor, name, "use ua.sort, and mask the elements that equal the last")
    flat = array.ravel().astype(np.float32) if array.dtype in dtypes.HALF else array.ravel()
    _, first, inverse, counts = np.unique(flat, True, True, True, equal_nan=False)
    values = gather_op(reshape(tensor, -1), _indices(first))
    return values, first, inverse.reshape(array.shape), counts


def _indices(array: np.ndarray) -> Tensor:
    return current().constant(np.asarray(array, np.int64))
