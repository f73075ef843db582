"""`x[key]` for the commonest keys. On a small tensor the general rules would take most of the time.

Each shortcut gives what `reads.getitem` would, or declines with `None`.
"""

from typing import Any

import numpy as np

from unified_api.core import Data, Ints, Tensor, current, dtypes, make_spec
from unified_api.core.immediate import ImmediateContext
from unified_api.core.types import Index
from unified_api.ops.indexing import reads
from unified_api.ops.indexing.declarations import gather_op, slice_op
from unified_api.ops.indexing.reads import checked_index
from unified_api.ops.indexing.subscripts import position
from unified_api.ops.manipulation import permute_op
from unified_api.ops.tensor.conversion import to_tensor

_FEW = 256  # elements, which are copied about as soon as a view of them is made
_INT = frozenset({int})
_POSITION = make_spec((), dtypes.int64)


def getitem(x: Data, key: Index | tuple[Index, ...]) -> Tensor:
    """`x[key]`, as in NumPy."""
    tensor, found = to_tensor(x), None
    if tensor.spec.static and (dims := tensor.shape):
        if type(key) is int:
            return _at_integers(tensor, dims, (key,))
        if type(key) is slice:
            found = _short_slice(tensor, dims, key)
        elif _is_index(key):
            return gather_op(tensor, checked_index("index", key, dims[0]))
        elif type(key) is tuple and 0 < len(key) <= len(dims):
            if _INT.issuperset(map(type, key)):
                return _at_integers(tensor, dims, key)
            found = _at_tensors(tensor, dims, key) if _is_index(key[-1]) else None
    return reads.getitem(tensor, key) if found is None else found


def _is_index(part: object) -> bool:
    return type(part) is Tensor and part.spec.static and part.spec.dtype in dtypes.INTEGRAL


def _prefers_gather(x: Tensor) -> bool:
    """A window is an attribute, so a loop would plan a kernel for each. Gathers share one.

    A graph or a tape does better with the window all the same, and JAX shares its kernels anyway.
    """
    return type(current()) is ImmediateContext and type(x._data) is np.ndarray


def _at_integers(x: Tensor, dims: Ints, key: Any) -> Tensor:
    """`x[3]` and `x[3, 4]`."""
    if not _prefers_gather(x):
        return slice_op(x, window=tuple(map(position, key, dims)))
    operands = [x]
    for place in map(position, key, dims):
        operands.append(Tensor(np.int64(place), _POSITION))
    return gather_op(*operands)


def _short_slice(x: Tensor, dims: Ints, key: slice) -> Tensor | None:
    """`x[i : i + 2]`."""
    if not (type(key.start) is type(key.stop) is int and key.step is None and _prefers_gather(x)):
        return None
    start, stop, _ = key.indices(dims[0])
    if not 0 < (stop - start) * x.size <= _FEW * dims[0]:
        return None
    rows = np.arange(start, stop, dtype=np.int64)
    return gather_op(x, Tensor(rows, make_spec(rows.shape, dtypes.int64)))


def _at_tensors(x: Tensor, dims: Ints, key: Any) -> Tensor | None:
    """`x[rows, columns]` and, for a matrix, `x[:, columns]`."""
    first, last = key[0], key[-1]
    if len(key) != 2 or not last.size or current().tracing:
        return None
    if type(first) is Tensor and first.spec is last.spec:
        rows = checked_index("index", first, dims[0])
        return gather_op(x, rows, checked_index("index", last, dims[1]))
    is_whole = type(first) is slice and first.start is first.stop is first.step is None
    if not (is_whole and len(dims) == 2 and last.ndim == 1):
        return None
    columns = checked_index("index", last, dims[1])
    return permute_op(gather_op(permute_op(x, axes=(1, 0)), columns), axes=(1, 0))
