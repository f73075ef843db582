"""Tests gradients at zeros, ties and extremes, where a plain formula goes wrong.

The comparison is relative only, so a tiny derivative has to be right and a zero has to be exact.
"""

import itertools
import math

import numpy as np
import pytest
from numpy import inf

import unified_api as ua

LN2 = math.log(2)


def pair(f):
    return lambda x: f(x[0], x[1])


def sech2(x):
    return 4 * math.exp(-2 * x) / (1 + math.exp(-2 * x)) ** 2


NEAR_ONE = 1 - 2.0**-40
GAP = 2.0**-39 - 2.0**-80  # 1 - NEAR_ONE ** 2

# A function, a point, and the gradient there of the sum of its outputs.
SLOPES = {
    "prod with zeros": (lambda x: ua.prod(x, 1), [[0, 2, 3], [0, 0, 3]], [[6, 0, 0], [0, 0, 0]]),
    "prod that underflows": (ua.prod, [1e-200, 1e-200], [1e-200, 1e-200]),
    "cumulative_prod with zeros": (ua.cumulative_prod, [2, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
    "polynomial at 0": (lambda x: x ** np.arange(3), 0, 1),
    "number powers at 0": (lambda x: x**0 + x**1 + x**2 + x**3.0 + x**1.5 + x**40, 0, 1),
    "root at 0": (lambda x: x**0.5, 0, inf),
    "exponent of 0": (lambda b: 0.0**b, [0, 0.5, 2], [0, 0, 0]),
    "exponent of infinity": (lambda b: inf**b, -1, 0),
    "erf": (ua.erf, [0, 20, inf], 2 / math.pi**0.5 * np.exp([0, -400, -inf])),
    "abs at 0": (ua.abs, [0.0, -0.0], [0, 0]),
    "max of a tie": (ua.max, [1, 1], [0.5, 0.5]),
    "min of infinities": (ua.min, [-inf, -inf, 0], [0.5, 0.5, 0]),
    "maximum of a tie": (pair(ua.maximum), [[1, inf], [1, inf]], np.full((2, 2), 0.5)),
    "clip on its bounds": (lambda x: ua.clip(x, 0, 1), [-1, 0, 0.5, 1, inf], [0, 0.5, 1, 0.5, 0]),
    "unselected log2": (lambda x: ua.where(x > 2, ua.log2(x), 2 * x), 0, 2),
    "unselected sqrt": (lambda x: ua.where(x > 0, ua.sqrt(x), 3 * x), [0, -1], [3, 3]),
    "unselected power": (lambda x: ua.where(x > 0, x**-0.5 + x**-1, x), [0, -1], [1, 1]),
    "std of one element": (ua.std, [3], [0]),
    "std of equal elements": (ua.std, [0.1] * 3, [0] * 3),
    "std of extremes": (lambda x: ua.std(x, 1), [[0, 1e200], [0, 1e-200]], [[-0.5, 0.5]] * 2),
    "var far from 0": (ua.var, [1e15, 1e15 + 1, 1e15 + 1], [-4 / 9, 2 / 9, 2 / 9]),
    "broadcast row": (lambda row: np.ones((3, 4)) + row, np.ones((1, 4)), [[3] * 4]),
    "logsumexp with -inf": (ua.logsumexp, [0, -inf, 0], [0.5, 0, 0.5]),
    "logsumexp of only -inf": (ua.logsumexp, [-inf, -inf], [0, 0]),
    "logsumexp with inf": (ua.logsumexp, [inf, 1], [1, 0]),
    "logsumexp of a huge tie": (ua.logsumexp, [1e200, 1e200], [0.5, 0.5]),
    "logaddexp": (
        pair(ua.logaddexp),
        [[-inf, inf, inf, -inf, inf, 1e200, 0], [1, 1, -inf, -inf, inf, 1e200, -100]],
        [[0, 1, 1, 0.5, 0.5, 0.5, 1], [1, 0, 0, 0.5, 0.5, 0.5, math.exp(-100)]],
    ),
    "tanh": (ua.tanh, [20, -300, 1000, inf], [sech2(20), sech2(300), 0, 0]),
    "expm1": (ua.expm1, -40, math.exp(-40)),
    "log10": (ua.log10, 1e300, 1e-300 / math.log(10)),
    "atan": (ua.atan, [1e150, 1e200, -inf], [1e-300, 0, 0]),
    "asinh": (ua.asinh, [1e200, -1e200, inf], [1e-200, 1e-200, 0]),
    "acosh": (ua.acosh, [1e200, 1], [1e-200, inf]),
    "asin": (ua.asin, [NEAR_ONE, 1, -1], [GAP**-0.5, inf, inf]),
    "acos": (ua.acos, -NEAR_ONE, -(GAP**-0.5)),
    "atanh": (ua.atanh, NEAR_ONE, 1 / GAP),
    "atan2": (
        pair(ua.atan2),
        [[1, 1e200, 1e-200, 0, inf], [2, 1e200, 1e-200, 0, 1]],
        [[0.4, 5e-201, 5e199, 0, 0], [-0.2, -5e-201, -5e199, 0, 0]],
    ),
    "hypot": (
        pair(ua.hypot),
        [[3e200, 3e-200, 0, -inf], [4e200, 4e-200, 0, 1]],
        [[0.6, 0.6, 0, -1], [0.8, 0.8, 0, 0]],
    ),
    "divide": (pair(ua.divide), [[1e200, 1e-200]] * 2, [[1e-200, 1e200], [-1e-200, -1e200]]),
    "scaled reciprocal": (lambda x: 1e200 * ua.reciprocal(x), 1e200, -1e-200),
}

# A function, a point, and the second derivatives there of the sum of its outputs.
CURVATURES = {
    "prod with a zero": (ua.prod, [0, 2, 3], [[0, 3, 2], [3, 0, 0], [2, 0, 0]]),
    "prod with two zeros": (ua.prod, [0, 0, 3], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
    "cumulative_prod": (ua.cumulative_prod, [0, 0, 3], [[0, 4, 0], [4, 0, 0], [0, 0, 0]]),
    "polynomial at 0": (lambda x: x ** np.arange(4), 0, 2),
    "number powers at 0": (lambda x: x**0 + x**1 + x**2 + x**3 + x**2.5, 0, 2),
    "pow with exponent 0": (pair(ua.pow), [2, 0], [[0, 0.5], [0.5, LN2**2]]),
    "pow with base 0": (pair(ua.pow), [0, 2], [[2, 0], [0, 0]]),
    "std of equal elements": (ua.std, [0.1] * 3, np.zeros((3, 3))),
    "logsumexp": (ua.logsumexp, [0, 0, -inf], [[0.25, -0.25, 0], [-0.25, 0.25, 0], [0, 0, 0]]),
    "logsumexp of only -inf": (ua.logsumexp, [-inf], [[0]]),
    "logaddexp of a tie": (pair(ua.logaddexp), [1e200, 1e200], [[0.25, -0.25], [-0.25, 0.25]]),
    "logaddexp with -inf": (pair(ua.logaddexp), [0, -inf], np.zeros((2, 2))),
    "logaddexp in its tail": (lambda x: ua.logaddexp(x, 0), 50, math.exp(-50)),
    "tanh in its tail": (ua.tanh, 20, -2 * sech2(20)),
    "tanh near 0": (ua.tanh, 1e-20, -2e-20),
    "atan": (ua.atan, 1e100, -2e-300),
    "atan at infinity": (ua.atan, inf, 0),
    "asinh": (ua.asinh, 1e150, -1e-300),
    "acosh": (ua.acosh, 1e150, -1e-300),
    "log": (ua.log, 1e-150, -1e300),
    "sqrt": (ua.sqrt, 1e200, -0.25e-300),
    "divide": (lambda x: 1e200 / x, 1e150, 2e-250),
    "hypot": (pair(ua.hypot), [3e200, 4e200], np.array([[16, -12], [-12, 9]]) / 125e200),
    "unselected sqrt": (lambda x: ua.where(x > 0, ua.sqrt(x), x * x), 0, 2),
}


def total(f):
    return lambda x: ua.sum(f(x))


def assert_exact(actual, expected, rtol=1e-12):
    ua.testing.assert_close(actual, np.asarray(expected), rtol=rtol, atol=0)


@pytest.mark.parametrize(("f", "point", "expected"), SLOPES.values(), ids=SLOPES)
def test_slope(f, point, expected, ua_mode):
    assert_exact(ua_mode.run(ua.grad(total(f)), np.array(point, float)), expected)


@pytest.mark.parametrize(("f", "point", "expected"), CURVATURES.values(), ids=CURVATURES)
def test_curvature(f, point, expected, ua_mode):
    assert_exact(ua_mode.run(ua.hessian(total(f)), np.array(point, float)), expected)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8, 9, 17])
def test_cumulative_prod_at_lengths_around_a_power_of_two(size):
    x, g = np.random.default_rng(size).integers(-2, 3, (2, 6, size)).astype(float)
    expected = np.zeros_like(x)
    for i, j in itertools.combinations_with_replacement(range(size), 2):
        expected[:, i] += g[:, j] * np.prod(np.delete(x[:, : j + 1], i, 1), 1)
    assert_exact(ua.vjp(lambda x: ua.cumulative_prod(x, 1), x)[1](g)[0], expected)


@pytest.mark.parametrize(
    ("f", "point", "derivative"),
    [
        (ua.exp, 1j, math.cos(1) + 1j * math.sin(1)),
        (ua.tanh, -20 + 0j, sech2(20)),
        (ua.tan, 20j, sech2(20)),
        (ua.asinh, 1e200 + 0j, 1e-200),
        (ua.atan, 1e150j, -1e-300),
        (ua.asin, complex(2, 0.0), 1j / 3**0.5),
        (ua.asin, complex(2, -0.0), -1j / 3**0.5),
        (ua.acosh, complex(-2, 0.0), -(3**-0.5)),
        (ua.sqrt, complex(-4, -0.0), 0.25j),
    ],
)
def test_a_complex_gradient_is_the_conjugate_derivative(f, point, derivative, ua_mode):
    (gradient,) = ua_mode.run(lambda z: ua.vjp(f, z)[1](1.0), np.array(point))
    assert_exact(gradient, np.conj(complex(derivative)))


def test_forward_mode_in_the_exponent(ua_mode):
    points = np.array(2.0), np.array(3.0)
    _, slope = ua_mode.run(lambda a, b: ua.jvp(ua.pow, (a, b), (0.0, 1.0)), *points)
    assert_exact(slope, 8 * LN2)


@pytest.mark.parametrize("dtype", [ua.float16, ua.bfloat16], ids=str)
def test_counts_beyond_half_precision(dtype, ua_mode):
    count, scale = 2**17, 1024.0
    signs = np.resize([1.0, -1.0], count)
    cases = [  # a function, its value at `signs`, and its gradient there
        (ua.mean, 0, 1 / count),
        (ua.max, 1, (signs + 1) / count),
        (ua.var, 1, 2 * signs / count),
        (ua.std, 1, signs / count),
        (ua.logsumexp, math.log(count * math.cosh(1)), np.exp(signs) / (count * math.cosh(1))),
    ]

    def differentiate(x):
        return [(y, back(scale)[0]) for y, back in [ua.vjp(f, x) for f, _, _ in cases]]

    results = ua_mode.run(differentiate, signs.astype(dtype))
    for (y, gradient), (_, value, slope) in zip(results, cases):
        assert y.dtype is gradient.dtype is dtype
        assert_exact(y, value, ua.finfo(dtype).eps)
        assert_exact(gradient, np.broadcast_to(scale * slope, count), ua.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_long_sum_does_not_drift_on_any_axis(ua_mode, dtype):
    x = np.full((500_000, 2), 0.1, dtype)
    found = ua_mode.run(lambda x: [ua.sum(x, 0), ua.sum(x.T, 1), ua.mean(x.T) * 500_000], x)
    ua.testing.assert_close(found, [[50_000] * 2, [50_000] * 2, 50_000])


def test_the_gradient_of_a_product_overflows_no_sooner_than_the_product(ua_mode):
    x = np.array([1e200, 1e-200, 1e200, 1e-200])
    np.testing.assert_allclose(ua_mode.run(ua.grad(ua.prod), x), x[::-1], rtol=1e-12)


def test_a_long_running_sum_does_not_drift(ua_mode):
    x = np.full(200_000, 0.1, np.float32)
    expected = (np.arange(1, x.size + 1) * float(x[0])).astype(np.float32)
    ua.testing.assert_close(ua_mode.run(ua.cumulative_sum, x), expected, check_dtype=True)
