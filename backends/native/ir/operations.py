"""The scalar operations that a loop nest can compute, with their dtypes and costs.

Most are named after the op that they implement. These are not ops:

- `clamp(index, size)` wraps a negative index and then keeps it within an axis.
- `tanh_derivative(x)` is `1 - tanh(x) ** 2`, computed without cancellation.
- `log_hypot(x, y)` is `log(hypot(x, y))`, likewise.
- `product_error(a, b)` is exactly what rounding leaves out of `a * b`.
- `step_bits(grows, x)` is the float next to `x`: further from 0 if `grows`, and else nearer to 0.
- `integer_power(x, n)` takes an `n` that is not negative, and `unsigned_power(x, y)` such an `x`.
- `log_high(x) + log_low(x)` is `log(x)` in twice the precision, and `exp_of_product(y, high, low)`
  is `exp(y * (high + low))`. Together they are `unsigned_power`.

Only `astype`, `where` and `step_bits` take half precision, and no operation takes complex numbers.
A new operation needs an entry here, and code in `codegen/elementwise.py` or
`codegen/elementary_functions.py` unless the C library has it.
"""

import math
from typing import NamedTuple

import numpy as np

from unified_api.core import DType


class Operation(NamedTuple):
    """What the scheduler knows about one operation."""

    kinds: str  # NumPy's letters for the kinds of dtype that it takes
    cycles: int  # its rough cost for one vector


def _operations(names: str, kinds: str, cycles: int) -> dict[str, Operation]:
    return dict.fromkeys(names.split(), Operation(kinds, cycles))


OPERATIONS = {
    **_operations("astype where equal not_equal less less_equal maximum minimum", "biuf", cycles=1),
    **_operations("add subtract multiply negative abs clamp", "iuf", cycles=1),
    **_operations("bitwise_and bitwise_or bitwise_xor bitwise_invert", "biu", cycles=1),
    **_operations("bitwise_left_shift bitwise_right_shift", "iu", cycles=2),
    **_operations("floor ceil trunc round copysign signbit step_bits product_error", "f", cycles=1),
    **_operations("divide sqrt", "f", cycles=5),
    **_operations("exp expm1 log log1p log2 log10 hypot exp_of_product", "f", cycles=16),
    **_operations("tanh tanh_derivative sin cos erf ndtr", "f", cycles=28),
    **_operations("sinh cosh asin acos atan atan2 log_hypot log_high log_low", "f", cycles=28),
    **_operations("tan asinh acosh atanh unsigned_power", "f", cycles=44),
    **_operations("integer_power", "iu", cycles=40),
    **_operations("floor_divide remainder", "iuf", cycles=40),
    **_operations("erfc", "f", cycles=200),  # a call of the C library for each lane of a vector
}
# The cycles of everything that an expression can hold.
CYCLES = {name: found.cycles for name, found in OPERATIONS.items()}
CYCLES |= {"literal": 0, "likely": 0, "index": 1, "in_range": 1, "piecewise": 1}
CYCLES |= {"load": 1, "masked_load": 2}


def reduction_identity(combine: str, dtype: DType) -> float:
    """Return the result of reducing no elements with the operation `combine`."""
    if combine not in ("maximum", "minimum"):
        return 1 if combine == "multiply" else 0
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return int(limits.min if combine == "maximum" else limits.max)
    lowest, highest = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    return lowest if combine == "maximum" else highest
