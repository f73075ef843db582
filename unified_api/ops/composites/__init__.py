"""Ops written in other ops. Importing this package gives each its definition.

An op that has none is a primitive, and the primitives are all that a backend or a transform needs.
A kernel or a gradient rule for any other op is an override, there to be faster or stabler.
"""

from unified_api.ops import cumulative  # noqa: F401
from unified_api.ops.linalg import least_squares  # noqa: F401
from unified_api.ops.random import quantiles  # noqa: F401
from unified_api.ops.composites import (  # noqa: F401
    elementwise, gamma, gamma_quantile, linalg, nn, normal, reductions, special, structural,
)  # fmt: skip
