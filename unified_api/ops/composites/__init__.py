"""The definitions of the composite ops. Importing this package attaches each to its op.

A *definition* writes an op in terms of other ops. An op that has a definition is a *composite*, and
an op that has none is a *primitive*. A backend or a transform has to know only the primitives: its
kernel or rule for a composite is an override, there to be faster or more stable.

A definition takes the op's inputs by position and its attributes by name. It sees static shapes but
no values, so it cannot branch on data: it computes every case, and chooses with `where`.

The order of the floating-point arithmetic in these files is deliberate. An expression that is equal
on paper may overflow or cancel.
"""

# These modules declare ops that are defined here, and an op must exist before it can be defined.
from unified_api.ops import cumulative  # noqa: F401
from unified_api.ops.linalg import least_squares  # noqa: F401
from unified_api.ops.random import quantiles  # noqa: F401
from unified_api.ops.composites import (  # noqa: F401
    checks, elementwise, fourier, gamma, gamma_quantile, linalg, nn, normal, random_bits,
    reductions, sorting, special, structural,
)  # fmt: skip
