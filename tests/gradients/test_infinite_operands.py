"""Tests that an infinite bound adds nothing to a derivative if a later function saturates it."""

import mpmath
import numpy as np
import pytest

import unified_api as ua
from tests.gradients.test_forward import slope
from unified_api.special import ndtr
from unified_api.testing import assert_close

PATHS = ["r", "f", "rr", "fr", "rf", "ff"]


def derivative(f, path):
    for direction in path:
        f = ua.grad(f) if direction == "r" else slope(f)
    return f


def test_a_truncated_normal(ua_mode):
    f = lambda s: ua.log(ndtr(np.inf / s) - ndtr(1 / s))
    found = ua_mode.run(lambda s: [derivative(f, path)(s) for path in PATHS], np.float64(2))
    exact = lambda s: mpmath.log(1 - mpmath.ncdf(1 / s))
    assert_close(found, [float(mpmath.diff(exact, 2, len(path))) for path in PATHS])
    assert round(found[0].item(), 5) == 0.28527


def scanned(s, c):
    return ua.scan(lambda total, bound: (total + ua.tanh(bound * s), None), s, c[None])[0]


# Functions of `s` and an infinite `c`. Each is `s`, but for a constant.
SATURATED = {
    "erf": lambda s, c: s * ua.erf((c - s) / s),
    "a product with a scale": lambda s, c: s * ndtr((c - s) * ua.exp(-s)),
    "sigmoid": lambda s, c: s * (ua.nn.sigmoid(s * (c - s)) - ua.nn.sigmoid(s * (-c - s))),
    "exp": lambda s, c: s + ua.exp(-c * s),
    "tanh": lambda s, c: s * ua.tanh(c * s),
    "a density": lambda s, c: s + ua.exp(-(((c - s) / s) ** 2) / 2),
    "powers": lambda s, c: s + sum(ua.exp(-((c / s) ** p)) for p in (s, 1.5, 3)),
    "an exponent": lambda s, c: s + (1 / s) ** (c * s),
    "reciprocals": lambda s, c: s + 1 / (1 + c * s) + (1 + c / s) ** -2,
    "a temperature": lambda s, c: s * ua.nn.softmax(ua.stack([s, s - c]) / s)[0],
    "cutpoints": lambda s, c: s * ua.nn.sigmoid(ua.stack([-c, s, c]) * s)[2],
    "a function": lambda s, c: s * ndtr(ua.function(ua.multiply)(s, c)),
    "a scan": scanned,
}


@pytest.mark.parametrize("name", SATURATED)
def test_an_infinite_argument(ua_mode, name):
    each = lambda s, c: [derivative(SATURATED[name], path)(s, c) for path in ("r", "rr")]
    assert_close(ua_mode.run(each, np.float64(2), np.float64(np.inf)), [1.0, 0.0])


@pytest.mark.parametrize("name", list(SATURATED)[:-2])
def test_an_infinite_constant(ua_mode, name):
    f = lambda s: SATURATED[name](s, ua.asarray(np.inf))
    found = ua_mode.run(lambda s: [derivative(f, path)(s) for path in PATHS], np.float64(2))
    assert_close(found, [1.0, 1.0, 0.0, 0.0, 0.0, 0.0])


# The same, where the infinity passes through other ops before a function saturates it.
SATURATED_LATER = {
    "exp": lambda s, c: s + 1 / (1 + ua.exp(c * s)),
    "exp and a product": lambda s, c: s * ua.tanh(ua.exp(c + s) * s),
    "cosh": lambda s, c: s + 1 / ua.cosh(c * s) + 1 / ua.sinh(c * s) + 1 / ua.expm1(c * s),
    "softplus": lambda s, c: s * ua.tanh(ua.nn.softplus(c * s) * s),
    "a sum": lambda s, c: s * ua.tanh(ua.sum(ua.stack([c, s]) * s)),
    "a sum of squares": lambda s, c: s + ua.exp(-ua.sum(((ua.stack([c, s]) - s) / s) ** 2)),
    "exp and a sum": lambda s, c: s * ua.tanh(ua.sum(ua.exp(ua.stack([c, s]) * s) * s)),
    "a constant matrix": lambda s, c: s * ua.tanh(ua.stack([c, c]) @ ua.stack([s, s])),
    "two matrices": lambda s, c: s * ua.tanh(s * (ua.stack([c * s, s]) @ ua.stack([s, s]))),
    "a convolution": lambda s, c: s * ua.tanh(ua.nn.conv2d(c * ONE, s * ONE))[0, 0, 0, 0],
}
ONE = np.ones((1, 1, 1, 1))


@pytest.mark.parametrize("name", SATURATED_LATER)
def test_an_infinite_constant_that_is_saturated_later(ua_mode, name):
    f = lambda s: SATURATED_LATER[name](s, ua.asarray(np.inf))
    found = ua_mode.run(lambda s: [derivative(f, path)(s) for path in PATHS], np.float64(2))
    assert_close(found, [1.0, 1.0, 0.0, 0.0, 0.0, 0.0])


def test_an_argument_says_where_the_infinities_are(ua_mode):
    f = lambda s, mask: s * ua.tanh(ua.sum(ua.where(mask, np.inf, 0) * s))
    assert ua_mode.run(ua.grad(f), np.float64(2), np.array([True, False])) == 1


@pytest.mark.parametrize("rows", [3, 10_000])  # of which a tape drops the values that it can
def test_one_row_of_a_matrix_is_infinite(ua_mode, rows):
    matrix, w = np.random.default_rng(0).normal(size=(rows, 8)), np.full(8, 0.1)
    offsets = np.zeros(rows)
    expected = matrix[2:].T @ np.cosh(2 * matrix[2:] @ w) ** -2 * 2
    matrix[0, 3], offsets[1] = np.inf, -np.inf
    loss = lambda w, s: ua.sum(ua.tanh((matrix @ w + offsets) * s))
    found = ua_mode.run(ua.grad(loss, (0, 1)), w, np.float64(2))
    assert_close(found, (expected, expected @ w / 2))
    unsaturated = ua_mode.run(ua.grad(lambda w: ua.sum(matrix @ w)), w)
    assert_close(unsaturated, matrix.sum(0))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize("method", ["reverse", "forward"])
def test_some_bounds_are_infinite(ua_mode, dtype, method):
    f = lambda rates: ua.exp(-ends * rates)
    ends, expected = np.array([np.inf, 0.5], dtype), np.diag([0, -0.5 / np.e]).astype(dtype)
    found = ua_mode.run(ua.jacobian(f, method=method), np.full(2, 2, dtype))
    assert_close(found, expected, check_dtype=True)


def test_the_bound_may_be_differentiated_too(ua_mode):
    f = ua.grad(lambda c, mean, s: s * ndtr((c - mean) / s), (0, 1, 2))
    assert_close(ua_mode.run(f, *np.array([np.inf, 1, 2])), (0.0, 0.0, 1.0))


def test_an_infinite_slope_that_matters_is_not_hidden(ua_mode):
    poles = [lambda x: (x**0.5) ** 2, lambda x: ua.exp(ua.log(x)), lambda x: 1 / (1 / x)]
    poles += [lambda x: 1 / x**-1, lambda x: ua.exp(ua.log(x) * (x + 1))]

    def each(x, c):
        cubed = lambda x: ((1 / x + c) ** 3) ** (-1 / 3)
        return [derivative(f, path)(x) for f in [*poles, cubed] for path in "rf"]

    assert np.isnan(ua_mode.run(each, np.zeros(()), np.ones(()))).all()
    for path in "rf":
        assert ua_mode.run(derivative(lambda s: s * np.inf, path), np.float64(2)) == np.inf
    assert np.isnan(ua_mode.run(ua.grad(SATURATED["tanh"]), np.float64(2), np.float64(np.nan)))


def test_a_backward_that_is_guarded_is_linear(ua_mode):
    def f(s, c):
        plain = lambda s: ua.tanh(c / s) ** 2
        return ua.custom_gradient(lambda s: (plain(s), lambda g: ua.vjp(plain, s)[1](g)[0]))(s)

    found = ua_mode.run(ua.jacobian(f, method="forward"), np.float64(2), np.array([np.inf, 2]))
    assert_close(found, [0, -np.tanh(1) / np.cosh(1) ** 2])


def test_a_product_that_needs_no_guard_has_none():
    def loss(w, x):
        return ua.sum(((x - ua.tanh(w * w)) / w) ** 2)

    program = ua.function(ua.grad(loss)).trace(np.ones(3), np.ones(3))._program
    assert "chain_product" not in [node.op.name for node in program.nodes]
