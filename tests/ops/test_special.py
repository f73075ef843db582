"""Tests special functions and their derivatives against mpmath, in tails and at singular points."""

import functools

import mpmath as mp
import numpy as np
import pytest
from numpy import inf, nan

import unified_api as ua
from tests.ops.test_definitions import on_primitives
from unified_api import special

DIGITS = 130  # enough for differences over a step of 1e-25, and for what cancels in the references


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def ndtri(p):
    start = -mp.sqrt(-2 * mp.log(p)) if p < 0.01 else mp.sqrt(2) * mp.erfinv(2 * p - 1)
    return mp.findroot(lambda x: log_ndtr(x) - mp.log(p), start)


def betaln(a, b):
    return (mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)).real


def bessel(order):
    return lambda x: mp.besseli(order, x) * mp.exp(-abs(x))


def first_of(b):
    return lambda a: special.betaln(a, b), lambda a: betaln(a, b)


def polygamma(n):
    return functools.partial(special.polygamma, n), functools.partial(mp.psi, n)


GAMMA = [1e-9, 0.3, 0.6, 1.25, 1.4616321449683622, 2.5, 9.7, 10, 1e3, 1e9, -1e-9, -0.75, -30.001]
UNIT = [1e-150, 1e-15, 0.01, 0.24, 0.26, 0.5 + 2**-22, 0.7, 0.9, 1 - 2**-24, 1 - 2**-53]
BESSEL = [1e-9, -0.5, 3, 8.5, -21.9, 22.1, 1e3, -1e9]
BETA = [1e-9, 0.4, 3, 9.9, 10.1, 500, 1e9, 1e15, -2.25]

CASES = {
    "gammaln": (special.gammaln, lambda x: mp.loggamma(x).real, [*GAMMA, 1e30]),
    "digamma": (special.digamma, mp.digamma, GAMMA),
    "polygamma 1": (*polygamma(1), [*GAMMA, -10.5]),
    "polygamma 12": (*polygamma(12), [0.1, 3, 12, 50, -0.5, -3.3]),
    "betaln tiny": (*first_of(2**-40), BETA[:-1]),
    "betaln small": (*first_of(1.5), BETA),
    "betaln huge": (*first_of(2.0**40), BETA),
    "erf": (special.erf, mp.erf, [1e-20, -0.5, 3, 8]),
    "erfc": (special.erfc, mp.erfc, [-5, 1e-9, 0.5, 9, 26]),
    "erfinv": (special.erfinv, mp.erfinv, [*UNIT[1:], -0.49, -0.51, -1 + 2**-30]),
    "ndtr": (special.ndtr, mp.ncdf, [-37, -12, -1, 0.1, 8]),
    "log_ndtr": (special.log_ndtr, log_ndtr, [-1e15, -1e4, -39, -6.1, -5.9, 0, 1, 12, 37]),
    "ndtri": (special.ndtri, ndtri, UNIT),
    "logit": (special.logit, lambda p: mp.log(p / (1 - p)), UNIT),
    "xlogy": (lambda x: special.xlogy(x, x), lambda x: x * mp.log(x), [1e-30, 0.5, 1e30]),
    "i0e": (special.i0e, bessel(0), BESSEL),
    "i1e": (special.i1e, bessel(1), BESSEL),
    "sinc": (ua.sinc, mp.sincpi, [0, 1e-9, -0.01, 0.47, 0.48, 1, -2.5, 1e6 + 0.25, 1e15]),
}
# For the value and each derivative. Far out, `exp(-x**2)` turns the rounding of `x**2` into 1e-13.
TOLERANCES = {"float64": [5e-13, 5e-13, 2e-12], "float32": [3e-7, 4e-6, 4e-6]}


def with_derivatives(f, order=2):
    def all_of(x):
        functions = [f]
        for _ in range(order):
            functions.append(ua.grad(lambda x, last=functions[-1]: ua.sum(last(x))))
        return [function(x) for function in functions]

    return all_of


@functools.cache
def expected(name, dtype):
    """The points that the dtype can hold, and the value and two derivatives at each."""
    _, reference, points = CASES[name]
    cast = np.dtype(dtype).type
    points = np.array([x for x in points if float(cast(x)) == x or abs(cast(x)) not in (0, 1)])
    rows = []
    with mp.workdps(DIGITS):
        for x in map(mp.mpf, points.astype(dtype).tolist()):
            h = 1e-25 * (min(abs(x), 1) or 1) * (1 - x if 0.9 < x < 1 else 1)
            below, at, above = (reference(x + step) for step in (-h, 0, h))
            rows.append([at, (above - below) / 2 / h, (above - 2 * at + below) / h**2])
    with np.errstate(over="ignore"):
        return points.astype(dtype), np.array(rows, float).T.astype(dtype)


def check(name, dtype, run):
    points, truth = expected(name, dtype)
    found = run(with_derivatives(CASES[name][0]), points)
    for order, (y, wanted, rtol) in enumerate(zip(found, truth, TOLERANCES[dtype])):
        assert y.dtype == dtype
        atol = np.finfo(dtype).tiny
        np.testing.assert_allclose(y, wanted, rtol, atol, err_msg=f"derivative {order}")


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CASES)
def test_tails(name, dtype, ua_mode):
    check(name, dtype, ua_mode.run)


@pytest.mark.parametrize("name", CASES)
def test_tails_on_a_backend_that_has_only_the_primitives(name):
    check(name, "float64", on_primitives)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_singular_points(dtype, ua_mode):
    third = np.pi**2 / 3
    cases = [  # a function, its points, and the value and two derivatives at them
        (ua.erf, [inf, -inf, nan], [[1, -1, nan], [0, 0, nan], [0, 0, nan]]),
        (special.erfc, [inf, -inf, 3e38], [[0, 2, 0], [0, 0, 0], [0, 0, 0]]),
        (special.ndtr, [inf, -inf], [[1, 0], [0, 0], [0, 0]]),
        (special.log_ndtr, [inf, -inf, nan], [[0, -inf, nan], [0, inf, nan], [0, -1, nan]]),
        (special.ndtri, [0, 1, 2], [[-inf, inf, nan], [inf, inf, nan], [-inf, inf, nan]]),
        (special.erfinv, [-1, 0], [[-inf, 0], [inf, np.pi**0.5 / 2], [-inf, 0]]),
        (special.gammaln, [0, -1, inf], [[inf, inf, inf], [-inf, nan, inf], [inf, inf, 0]]),
        (special.i0e, [0, inf], [[1, 0], [0, 0], [1.5, 0]]),
        (special.i1e, [0, -inf], [[0, 0], [0.5, 0], [0, 0]]),
        (ua.sinc, [0], [[1], [0], [-third]]),
    ]
    points = [np.array(x, dtype) for _, x, _ in cases]
    found = ua_mode.run(lambda xs: [with_derivatives(c[0])(x) for c, x in zip(cases, xs)], points)
    for (f, _, wanted), ys in zip(cases, found):
        np.testing.assert_allclose(ys, wanted, 2 * np.finfo(dtype).eps, err_msg=f.__name__)


@pytest.mark.parametrize(
    ("point", "gradient", "hessian"),
    [
        ((0.0, 2.0), [np.log(2), 0], [[0, 0.5], [0.5, 0]]),
        ((0.0, 0.0), [-inf, 0], [[0, inf], [inf, 0]]),
    ],
)
def test_xlogy_where_x_is_zero(point, gradient, hessian, ua_mode):
    slopes = [ua.grad(special.xlogy, i) for i in range(2)]
    model = lambda *xs: ([f(*xs) for f in slopes], [list(ua.grad(f, (0, 1))(*xs)) for f in slopes])
    ua.testing.assert_close(ua_mode.run(model, *map(np.float64, point)), (gradient, hessian))


def test_high_derivatives_of_sinc():
    points = np.array([0, 0.3, 0.7, 1.2, 4.5])
    with mp.workdps(40):
        truth = np.array([list(mp.diffs(mp.sincpi, x, 6)) for x in points], float).T
    np.testing.assert_allclose(with_derivatives(ua.sinc, 6)(points), truth, 1e-13, 1e-30)


@pytest.mark.parametrize(("error", "n"), [(ValueError, -1), (ValueError, 101), (TypeError, 1.5)])
def test_the_order_of_polygamma(error, n):
    with pytest.raises(error, match="polygamma: n must be"):
        special.polygamma(n, 1.0)


@pytest.mark.slow
def test_they_compile_without_a_call_to_the_host():
    def model(x):
        return [with_derivatives(f, 1)(x) for f, _, _ in CASES.values()]

    graph = ua.function(model).trace(np.ones(2))
    assert "custom_call" not in str(ua.export.to_stablehlo(graph))
