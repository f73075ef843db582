"""The test by which a pass learns that a scatter is just a read, an elementwise op and a write."""

from collections.abc import Sequence

import numpy as np

from unified_api.core import Tensor


def has_distinct_indices(x: Tensor, indices: Sequence[Tensor]) -> bool:
    """Return whether indices that a `Rewriter` records are sure to pick no entry of `x` twice."""
    varying = [(index._data.known, n) for index, n in zip(indices, x.shape) if index.size != 1]
    if any(values is None or not size for values, size in varying):
        return False
    flat = np.zeros((), np.int64)
    for values, size in varying:
        flat = flat * size + values % size
    return np.unique(flat).size == np.size(flat)
