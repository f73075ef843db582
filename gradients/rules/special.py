"""The VJPs of special functions. `g` is the cotangent of the output `y`.

Where the textbook's formula would cancel or overflow, as `digamma(a) - digamma(a + b)` does for
`betaln`, the derivative is an op of its own. An op with an attribute `n` is an `n`th derivative.
In an op's name, "slope" means derivative. The word stays because saved graphs use those names.
"""

import math

from unified_api.core import Tensor
from unified_api.gradients.analysis.traits import SATURATES
from unified_api.gradients.rules.elementwise import define_growing
from unified_api.gradients.table import define
from unified_api.ops import special
from unified_api.ops.elementwise import exp, log, square, where
from unified_api.ops.random.quantiles import gamma_quantile_slope_op
from unified_api.ops.special import betaln_slope_op, log_ndtr_slope_op, xdivy_op

_ERF_DERIVATIVE_AT_0 = 2 / math.sqrt(math.pi)
_ROOT_TAU = math.sqrt(math.tau)
_GAUSSIAN_CUTOFF = 40.0  # beyond this, `exp(-x**2 / 2)` is 0, even in float64


def _gaussian(x: Tensor, rate: float) -> Tensor:
    """Return `exp(-rate * x**2)`, cut off so that its derivative at infinity is 0 and not NaN."""
    return where(abs(x) > _GAUSSIAN_CUTOFF, 0, exp(square(x) * -rate))


# `define_growing` takes just the derivative, for an op whose derivative is infinite at infinity.
define_growing("gammaln", lambda y, x: special.digamma_op(x))
define("digamma", lambda g, y, x: g * special.polygamma_op(x, n=1))
define("polygamma", lambda g, y, x, n: g * special.polygamma_op(x, n=n + 1))
define(
    "betaln",
    lambda g, y, a, b: g * betaln_slope_op(a, b),
    lambda g, y, a, b: g * betaln_slope_op(b, a),
)
# `u` is a uniform random draw, and needs no gradient.
define("gamma_quantile", lambda g, y, a, u: g * gamma_quantile_slope_op(a, y))

define("erf", lambda g, y, x: g * (_gaussian(x, 1) * _ERF_DERIVATIVE_AT_0), traits=SATURATES)
define("erfc", lambda g, y, x: g * (_gaussian(x, 1) * -_ERF_DERIVATIVE_AT_0), traits=SATURATES)
define("erfinv", lambda g, y, x: g * (exp(square(y)) / _ERF_DERIVATIVE_AT_0))
define("ndtr", lambda g, y, x: g * (_gaussian(x, 0.5) / _ROOT_TAU), traits=SATURATES)
define("ndtri", lambda g, y, p: g * (exp(square(y) / 2) * _ROOT_TAU))
define("log_ndtr", lambda g, y, x: g * log_ndtr_slope_op(x))
define("log_ndtr_inverse", lambda g, y, log_p: g / log_ndtr_slope_op(y))

define("i0e", lambda g, y, x: g * special.i0e_derivative_op(x, n=1), traits=SATURATES)
define("i1e", lambda g, y, x: g * special.i1e_derivative_op(x, n=1), traits=SATURATES)
define("i0e_derivative", lambda g, y, x, n: g * special.i0e_derivative_op(x, n=n + 1))
define("i1e_derivative", lambda g, y, x, n: g * special.i1e_derivative_op(x, n=n + 1))
define("sinc", lambda g, y, x, n: g * special.sinc_op(x, n=n + 1), traits=SATURATES)

define("logit", lambda g, y, p: g / (p * (1 - p)))
# `xdivy(a, b)` is `a / b`, but 0 where `a` is 0, even if `b` is 0 too.
define("xlogy", lambda g, y, a, b: g * log(b), lambda g, y, a, b: g * xdivy_op(a, b))
define("xdivy", lambda g, y, a, b: g / b, lambda g, y, a, b: g * -xdivy_op(y, b))
