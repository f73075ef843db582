"""The dtype in which a scatter keeps its totals.

A scatter combines the updates of an element one by one, so its rounding error grows with their
number, and a total stops growing once an update is below its last digit. Which indices repeat is
known only at run time, so the dtype depends on the number of indices.
"""

import math

from unified_api.core import DType, Ints, dtypes

# With this many equal updates of one element, a float32 total is off by up to about 1 in 1,000, and
# by far less if the updates vary. A usual batch has fewer indices, and pays for no conversion.
_MAX_SINGLE_PRECISION_INDICES = 2**16


def scatter_add_dtype(dtype: DType, updates_shape: Ints, row_rank: int) -> DType:
    """Return the dtype in which to add up updates of `dtype`.

    The last `row_rank` axes of `updates_shape` belong to the row that each index selects.
    """
    count = math.prod(updates_shape[: len(updates_shape) - row_rank])
    if dtype in dtypes.INEXACT and count > _MAX_SINGLE_PRECISION_INDICES:
        return dtypes.complex128 if dtype in dtypes.COMPLEX else dtypes.float64
    return dtypes.float32 if dtype in dtypes.HALF else dtype
