"""The entry point of `x[key]`, with fast paths for the commonest keys.

On a small tensor, the general rules of `reads.getitem` would take most of the time. Each fast path
gives the same values, errors and gradients as those rules, or returns `None` to leave the key to
them. This is hot code, so it tests exact types and builds tensors directly.
"""

from typing import Any

import numpy as np

from unified_api.core import Data, Ints, Tensor, current, dtypes, make_spec
from unified_api.core.immediate import ImmediateContext
from unified_api.core.types import Index
from unified_api.ops.indexing import reads
from unified_api.ops.indexing.declarations import gather_op, slice_op
from unified_api.ops.indexing.reads import checked_index
from unified_api.ops.indexing.subscripts import index_from_front
from unified_api.ops.manipulation import permute_op
from unified_api.ops.tensor.conversion import to_tensor

_MAX_ELEMENTS_TO_COPY = 256  # copying this many takes about as long as making a view of them
_INT_TYPE = frozenset({int})
_SCALAR_INDEX_SPEC = make_spec((), dtypes.int64)


def getitem(x: Data, key: Index | tuple[Index, ...]) -> Tensor:
    """Return `x[key]`, by NumPy's rules. An index out of range raises `IndexingError`."""
    tensor = to_tensor(x)
    dims = tensor.shape if tensor.spec.static else ()
    result = None
    if dims:
        if type(key) is int:
            return _index_by_ints(tensor, dims, (key,))
        if type(key) is slice:
            result = _short_slice(tensor, dims, key)
        elif _is_index_tensor(key):
            return gather_op(tensor, checked_index("index", key, dims[0]))
        elif type(key) is tuple and 0 < len(key) <= len(dims):
            if _INT_TYPE.issuperset(map(type, key)):
                return _index_by_ints(tensor, dims, key)
            if len(key) == 2 and _is_index_tensor(key[1]):
                result = _index_by_pair(tensor, dims, *key)
    return reads.getitem(tensor, key) if result is None else result


def _is_index_tensor(part: object) -> bool:
    """Return whether a part of a key is an integer tensor whose sizes are all known."""
    return type(part) is Tensor and part.spec.static and part.spec.dtype in dtypes.INTEGRAL


def _prefers_gather(x: Tensor) -> bool:
    """Return whether a small read of `x` is quicker as a gather than as a slice.

    A slice's bounds are an attribute of the op, so an eager loop over `x[i]` would prepare a new
    kernel for every `i`, whereas gathers share one kernel. This matters only for eager code on
    NumPy's arrays: a trace or a tape does better with a slice, and JAX shares its slicing kernels.
    """
    return type(current()) is ImmediateContext and type(x._data) is np.ndarray


def _index_by_ints(x: Tensor, dims: Ints, key: Any) -> Tensor:
    """Return a read such as `x[3]` or `x[3, 4]`. The key is a tuple of Python integers."""
    if not _prefers_gather(x):
        return slice_op(x, window=tuple(map(index_from_front, key, dims)))
    operands = [x]
    for index in map(index_from_front, key, dims):
        operands.append(Tensor(np.int64(index), _SCALAR_INDEX_SPEC))
    return gather_op(*operands)


def _short_slice(x: Tensor, dims: Ints, key: slice) -> Tensor | None:
    """Return a read such as `x[i : i + 2]` as a gather, if it selects only a few elements."""
    has_plain_bounds = type(key.start) is int and type(key.stop) is int and key.step is None
    if not (has_plain_bounds and _prefers_gather(x)):
        return None
    start, stop, _ = key.indices(dims[0])
    # A row has `x.size / dims[0]` elements. The test avoids that division, as `dims[0]` may be 0.
    if not 0 < (stop - start) * x.size <= _MAX_ELEMENTS_TO_COPY * dims[0]:
        return None
    rows = np.arange(start, stop, dtype=np.int64)
    return gather_op(x, Tensor(rows, make_spec(rows.shape, dtypes.int64)))


def _index_by_pair(x: Tensor, dims: Ints, rows: Any, columns: Any) -> Tensor | None:
    """Return `x[rows, columns]` for two tensors of one spec, or `x[:, columns]` for a matrix."""
    # The general rules know that NumPy does not check the bounds of an index that selects nothing.
    # A trace runs only once, so it needs no fast path.
    if not columns.size or current().tracing:
        return None
    if type(rows) is Tensor and rows.spec is columns.spec:
        rows = checked_index("index", rows, dims[0])
        return gather_op(x, rows, checked_index("index", columns, dims[1]))
    takes_all_rows = type(rows) is slice and rows.start is rows.stop is rows.step is None
    if not (takes_all_rows and len(dims) == 2 and columns.ndim == 1):
        return None
    columns = checked_index("index", columns, dims[1])
    return permute_op(gather_op(permute_op(x, axes=(1, 0)), columns), axes=(1, 0))
