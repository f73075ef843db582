"""The scalar operations that a loop nest can compute, with their dtypes and costs.

Most are named after the op that they implement. Two are not ops: `clamp(index, size)` wraps a
negative index and then keeps it within an axis, and `tanh_derivative(x)` is `1 - tanh(x) ** 2`
computed without cancellation. A new operation needs an entry here, and code in
`codegen/elementwise.py` or `codegen/elementary_functions.py` unless the C library has it.
"""

import math
from typing import NamedTuple

import numpy as np

from unified_api.core import DType, dtypes

# The dtypes that native code does arithmetic in. It can only move values of the other dtypes.
ARITHMETIC_DTYPES = dtypes.BITS | {dtypes.float32, dtypes.float64}


class Operation(NamedTuple):
    """What the scheduler knows about one operation."""

    kinds: str  # NumPy's letters for the kinds of dtype that it takes
    cycles: int  # its rough cost for one vector


def _operations(names: str, kinds: str, cycles: int) -> dict[str, Operation]:
    return dict.fromkeys(names.split(), Operation(kinds, cycles))


# The C library computes these, with one call for each lane of a vector.
_LIBM = "tan asin acos atan atan2 sinh cosh asinh acosh atanh log2 log10 hypot erfc nextafter"
OPERATIONS = {
    **_operations("astype where equal not_equal less less_equal maximum minimum", "biuf", cycles=1),
    **_operations("add subtract multiply negative abs clamp", "iuf", cycles=1),
    **_operations("bitwise_and bitwise_or bitwise_xor bitwise_invert", "biu", cycles=1),
    **_operations("bitwise_left_shift bitwise_right_shift", "iu", cycles=2),
    **_operations("floor ceil trunc round copysign signbit", "f", cycles=1),
    **_operations("divide sqrt", "f", cycles=5),
    **_operations("exp expm1 log log1p", "f", cycles=16),
    **_operations("tanh tanh_derivative sin cos erf ndtr pow", "f", cycles=28),
    **_operations("floor_divide", "iu", cycles=60),
    **_operations("remainder", "iuf", cycles=100),
    **_operations(_LIBM, "f", cycles=200),
}
# The cycles of everything that an expression can hold.
CYCLES = {"literal": 0, "load": 1} | {name: found.cycles for name, found in OPERATIONS.items()}


def reduction_identity(combine: str, dtype: DType) -> float:
    """Return the result of reducing no elements with the operation `combine`."""
    if combine not in ("maximum", "minimum"):
        return 1 if combine == "multiply" else 0
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return int(limits.min if combine == "maximum" else limits.max)
    lowest, highest = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    return lowest if combine == "maximum" else highest
