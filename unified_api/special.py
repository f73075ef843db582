"""Special functions, by SciPy's names. Values and derivatives are accurate in the tails."""

from unified_api.ops.elementwise import erf
from unified_api.ops.special import (
    betaln, digamma, erfc, erfinv, gammaln, i0e, i1e, log_ndtr, logit, ndtr, ndtri, polygamma,
    xlogy,
)  # fmt: skip

__all__ = [
    "betaln", "digamma", "erf", "erfc", "erfinv", "gammaln", "i0e", "i1e", "log_ndtr", "logit",
    "ndtr", "ndtri", "polygamma", "xlogy",
]  # fmt: skip
