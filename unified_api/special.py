"""Special functions of real numbers, under the names that `scipy.special` gives them.

Each works elementwise and has derivatives, which stay accurate far into the tails. Most compute in
float64, and round the result to the dtype of their input.
"""

from unified_api.ops.elementwise import erf
from unified_api.ops.special import (
    betaln, digamma, erfc, erfinv, gammaln, i0e, i1e, log_ndtr, logit, ndtr, ndtri, polygamma,
    xlogy,
)  # fmt: skip

__all__ = [
    "betaln", "digamma", "erf", "erfc", "erfinv", "gammaln", "i0e", "i1e", "log_ndtr", "logit",
    "ndtr", "ndtri", "polygamma", "xlogy",
]  # fmt: skip
