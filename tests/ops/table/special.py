"""The rows of the table of ops for the functions of `ua.special`."""

import functools

import numpy as np
from scipy import special

import unified_api as ua
from tests.ops.table.elementwise import COMPLEX, MISMATCHED, SPECIAL, pairs, singles, within
from tests.ops.table.row import Row, uniform

ENDS = np.array([-1.0, 0.5, 1.0, 2.0])  # at and beyond the ends of some functions' domains


def in_dtype(reference):
    """Wrap SciPy's function so that its result has the inputs' dtype, and is not widened."""

    def narrowed(*xs):
        dtype = np.result_type(*xs, 1.0)
        return np.asarray(reference(*[np.asarray(x, float) for x in xs])).astype(dtype)

    return narrowed


def unary(name, domain, function=None, reference=None, *, more=()):
    """Return the row for a function of one argument, whose inputs are drawn from `domain`."""
    samples = [uniform(*domain, 3), uniform(*domain), uniform(*domain, 0, 2), *more]
    samples += [uniform(*domain, 3, dtype=np.float32)]
    return Row(
        name,
        function or getattr(ua.special, name),
        in_dtype(reference or getattr(special, name)),
        [(x,) for x in samples],
        [(TypeError, COMPLEX)],
        edges=[(SPECIAL,), (ENDS,), (SPECIAL.astype(np.float16),), (np.arange(3),)],
        large=lambda draw: singles(within(draw, domain)),
    )


def polygamma(n):
    functions = [functools.partial(module.polygamma, n) for module in (ua.special, special)]
    return unary(f"polygamma {n}", (0.5, 12), *functions, more=[uniform(-1.8, -1.2, 3)])


def binary(name, domain, edges, **fields):
    """Return the row for a function of two arguments. `edges` is one sample of edge cases."""
    samples = [
        (uniform(*domain, 3), uniform(*domain, 3, seed=1)),
        (uniform(*domain, 2, 1), uniform(*domain, 3)),
        (uniform(*domain), uniform(*domain, 0, 2)),
        (uniform(*domain, 3, dtype=np.float32), 0.7),
    ]
    functions = getattr(ua.special, name), in_dtype(getattr(special, name))
    bad = [MISMATCHED, (TypeError, COMPLEX, COMPLEX)]
    large = lambda draw: pairs(within(draw, domain))
    return Row(name, *functions, samples, bad, edges=[edges], large=large, **fields)


POLES = np.array([-2.0, -1.5, -1.0, 0.0, 1.0, 1.5, 3.0, 20.0])

ROWS = [
    *[unary(name, (0.2, 14), more=[uniform(-2.9, -2.1, 3)]) for name in ("gammaln", "digamma")],
    *map(polygamma, (0, 1, 4)),
    # SciPy has its own conventions where an argument is infinite.
    binary("betaln", (0.3, 25), (POLES[:, None], POLES), plantings=("finite", "one NaN")),
    *[unary(name, (-3, 3)) for name in ("erfc", "ndtr")],
    unary("log_ndtr", (-9, 3)),
    unary("erfinv", (-0.95, 0.95)),
    *[unary(name, (0.03, 0.97)) for name in ("ndtri", "logit")],
    binary("xlogy", (0.3, 3), (SPECIAL[:, None], SPECIAL)),
    *[unary(name, (-30, 30)) for name in ("i0e", "i1e")],
    unary("sinc", (-2, 2), ua.sinc, np.sinc, more=[np.zeros(1)]),
]
