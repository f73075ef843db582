"""Tests that where the chain rule fails, a derivative is right, NaN or an error."""

import contextlib

import mpmath
import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

linalg, norm = ua.linalg, ua.linalg.vector_norm
ZEROS, EYE, FLAT = np.zeros(2), np.eye(2), np.zeros((2, 2))
ORDERS = [(outer, inner) for inner in ("reverse", "forward") for outer in ("forward", "reverse")]


def hessians(f, orders=ORDERS):
    def each(x):
        return [ua.jacobian(ua.jacobian(f, method=b), method=a)(x) for a, b in orders]

    return each


def assert_right_or_not_finite(found, expected, rtol=1e-9):
    for each in map(np.asarray, ua.tree.leaves(found)):
        assert_close(np.where(np.isfinite(each), each, expected), expected, rtol=rtol, atol=0)


def huber_by_minimum(x):
    inner = ua.minimum(size := abs(x), 1.0)
    return ua.sum(inner**2 / 2 + (size - inner))


# Smooth functions that are written with a kink, and their Hessians at 0.
SMOOTH = {
    "abs": (lambda x: ua.sum(abs(x) ** 2), 2 * EYE),
    "two of abs": (lambda x: ua.sum(abs(x) * abs(x)), 2 * EYE),
    "complex abs": (lambda x: abs(x[0] + 1j * x[1]) ** 2, 2 * EYE),
    "copysign": (lambda x: ua.sum(ua.copysign(x, -1) ** 2), 2 * EYE),
    "hypot": (lambda x: ua.hypot(x[0], x[1]) ** 2, 2 * EYE),
    "norm": (lambda x: norm(x) ** 2, 2 * EYE),
    "complex norm": (lambda x: norm(x * 1j) ** 2, 2 * EYE),
    "norms of one element": (lambda x: ua.sum(norm(x[None], axis=0, ord=3) ** 2), 2 * EYE),
    "cosine of a norm": (lambda x: ua.cos(norm(x)), -EYE),
    "Matern kernel": (lambda x: (1 + (r := norm(x))) * ua.exp(-r), -EYE),
    "Frobenius": (lambda x: linalg.matrix_norm(x[None]) ** 2, 2 * EYE),
    "spectral": (lambda x: linalg.matrix_norm(x[None], ord=2) ** 2, 2 * EYE),
    "std": (lambda x: ua.std(x + 3) ** 2, EYE - 0.5),
    "Huber": (huber_by_minimum, EYE),
    "compiled": (lambda x: ua.function(norm)(x) ** 2, 2 * EYE),
    "mapped": (lambda x: ua.sum(ua.vmap(norm)(ua.stack([x, x])) ** 2), 4 * EYE),
    "scanned": (lambda x: ua.scan(lambda c, y: (c + abs(y) ** 2, None), 0.0, x)[0], 2 * EYE),
    "eigvalsh": (lambda x: ua.sum(linalg.eigvalsh(ua.stack([x, x[::-1]])) ** 2), 4 * EYE),
    "svdvals": (lambda x: ua.sum(linalg.svdvals(ua.stack([x, x[::-1]])) ** 2), 4 * EYE),
}


@pytest.mark.slow_in("numpy-traced")
@pytest.mark.parametrize("name", SMOOTH)
def test_a_kink_that_is_smoothed_has_no_wrong_curvature(ua_mode, name):
    f, expected = SMOOTH[name]
    slope, curvatures = ua_mode.run(lambda x: (ua.grad(f)(x), hessians(f)(x)), ZEROS)
    assert_close(slope, ZEROS)
    assert_right_or_not_finite(curvatures, expected)


def radial(x):
    points = np.array([[0.0], [1.0]]) * x[0]
    return ua.sum(ua.exp(-(norm(points[:, None] - points, axis=-1) ** 2)))


# Functions whose Hessians at a point with a kink are known all the same.
KNOWN = {
    "L1": (lambda x: ua.sum((x - 1) ** 2) + 0.1 * ua.sum(abs(x)), ZEROS, 2 * EYE),
    "norm": (lambda x: norm(x) + norm(x, ord=1) + ua.std(x) + ua.hypot(*x), ZEROS, FLAT),
    "Huber": (lambda x: ua.sum(ua.where(abs(x) < 1, x * x / 2, abs(x) - 0.5)), ZEROS, EYE),
    "left out": (lambda x: (abs(x) ** 2)[1], [0, 1], [[0, 0], [0, 2]]),
    "weight of 0": (lambda x: ua.sum(abs(x) * np.array([0.0, 1.0])), ZEROS, FLAT),
    "3-norm": (lambda x: norm(x, ord=3), [2, 0], FLAT),
    "distance to itself": (radial, [1, 0], [[4 / np.e, 0], [0, 0]]),
}


@pytest.mark.parametrize("name", KNOWN)
def test_other_kinks_keep_their_curvature(ua_mode, name):
    f, point, expected = KNOWN[name]
    orders = ORDERS[:2] if name in ("L1", "norm", "weight of 0") else ORDERS
    found = ua_mode.run(hessians(f, orders), np.array(point, float))
    assert_close(found, [np.array(expected, float)] * len(orders))


def test_the_hessian_in_a_weight_of_zero_too(ua_mode):
    assert_close(ua_mode.run(ua.hessian(lambda x: abs(x[0]) * x[1]), ZEROS), FLAT)


def test_a_backward_that_passes_a_kink_is_linear(ua_mode):
    f = ua.custom_gradient(lambda x: (norm(x), lambda g: ua.vjp(norm, x)[1](g)[0]))
    assert_close(ua_mode.run(ua.jacobian(f, method="forward"), np.array([3.0, 4.0])), [0.6, 0.8])


DEFICIENT = np.diag([3.0, 0.0, 0.0])


def from_svd(x, keep=slice(None)):
    u, s, vh = linalg.svd(x, full_matrices=False)
    return (u * s)[:, keep] @ vh[keep]


def from_eigh(x, keep=slice(None)):
    values, v = linalg.eigh(x)
    return (v * values)[:, keep] @ v.T[keep]


def from_eig(x):
    values, v = linalg.eig(x)
    return ua.real((v * values) @ linalg.inv(v))


def shrunk(x):
    u, s, vh = linalg.svd(x)
    return (u * ua.maximum(s - 1, 0)) @ vh


@pytest.mark.parametrize("method", ["reverse", "forward"])
@pytest.mark.parametrize(
    ("rebuild", "x"),
    [
        (from_svd, DEFICIENT),
        (from_svd, DEFICIENT[:, :2]),
        (from_svd, DEFICIENT[:2]),
        (from_svd, np.diag([3.0, 1.0, 0.0])),
        (ua.function(from_svd), DEFICIENT),
        (from_eigh, DEFICIENT),
        (lambda x: from_eigh(x + np.eye(3)) - np.eye(3), np.diag([3.0, -1.0, -1.0])),
        (from_eig, DEFICIENT),
    ],
)
def test_a_value_of_zero_does_not_hide_an_arbitrary_vector(ua_mode, rebuild, x, method):
    weights = (1 - np.eye(3))[: len(x), : len(x.T)]  # the values alone get no cotangent from these
    f = lambda x: ua.sum(rebuild(x) * weights)
    with contextlib.suppress(ua.errors.GradientError):
        assert_right_or_not_finite(ua_mode.run(ua.jacobian(f, method=method), x), weights)


@pytest.mark.slow_in("numpy-traced")
@pytest.mark.parametrize(
    "f",
    [
        lambda x: from_svd(x, slice(1)),
        lambda x: from_eigh(x, slice(2, 3)),
        shrunk,
        lambda x: ua.sum((found := linalg.eigh(x))[0] ** 2) + found[1][:, 2],
        lambda x: ua.sum((found := linalg.svd(x)).S ** 2) + found.U[:, 0] + found.Vh[0],
        lambda x: (v := linalg.eigh(x)[1]) * np.array([0, 0, 1]) @ v.T,
    ],
)
def test_the_well_defined_part_has_a_gradient(ua_mode, f):
    ua.check_gradients(f, DEFICIENT, mode=ua_mode)


def test_the_curvature_of_a_simple_eigenvalue_beside_a_tie(ua_mode):
    top = lambda x: linalg.eigvalsh(DEFICIENT + x[0] * (1 - np.eye(3)))[-1]
    found = ua_mode.run(hessians(top, [("reverse", "reverse"), ("reverse", "forward")]), ZEROS[:1])
    assert_close(found, [[[4 / 3]]] * 2)  # second-order perturbation: 2 * (1 + 1) / 3


@pytest.mark.parametrize("method", ["reverse", "forward"])
@pytest.mark.parametrize(
    "x", [[1e200, 1e200], [1e200, 1e200, 1e-200, 1e-300, 1e300], [1, 1e200, 1, 1e-100, 1e-300]]
)
def test_running_products_that_leave_the_range(ua_mode, x, method):
    expected = [float(mpmath.fprod(x[:i] + x[i + 1 :])) for i in range(len(x))]
    last = ua.jacobian(lambda x: ua.cumulative_prod(x)[-1], method=method)
    found = ua_mode.run(last, np.array(x))
    assert_right_or_not_finite(found, expected)
    assert_close(found[0], expected[0], atol=0)


HUGE, HALF_ROOT = 1.5e308, 0.5**0.5
OVERFLOWS = {
    "hypot": (ua.grad(lambda x: ua.hypot(*x)), [HUGE, HUGE], [HALF_ROOT] * 2),
    "hypot, forward": (ua.jacobian(lambda x: ua.hypot(x, HUGE)), HUGE, HALF_ROOT),
    "abs": (ua.grad(abs), HUGE + HUGE * 1j, HALF_ROOT + HALF_ROOT * 1j),
    "std": (ua.std, [1e308, -1e308], 1e308),
    "slope of std": (ua.grad(ua.std), [1e308, -1e308], [0.5, -0.5]),
    "slope of var": (ua.grad(ua.var), [1e308, -1e308], [1e308, -1e308]),
    "layer_norm": (ua.nn.layer_norm, np.float32([1e30, -1e30]), [1, -1]),
    "slope of layer_norm": (
        ua.grad(lambda x: ua.nn.layer_norm(x)[2]),
        np.float32([1e30, -1e30, 0]),
        np.array([-1, -1, 2]) / 6**0.5 * 1e-30,
    ),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_gives_no_wrong_number(ua_mode, name):
    f, point, expected = OVERFLOWS[name]
    assert_right_or_not_finite(ua_mode.run(f, np.array(point)), expected)


@pytest.mark.parametrize(
    ("f", "point", "expected"),
    [
        (lambda x: 1e300 / x, 1e160, 2e-180),
        (lambda x: 1e300 / x, 1e170, 2e-210),
        (lambda x: 1e-300 / x, 1e-160, 2e180),
        (ua.erf, np.inf, 0.0),
        (ua.special.erfc, -np.inf, 0.0),
    ],
)
def test_curvature_far_out(ua_mode, f, point, expected):
    assert_close(ua_mode.run(hessians(f), np.array(point)), [expected] * 4, atol=0)


def test_a_norm_of_zero_is_flat_against_any_slope(ua_mode):
    assert_close(ua_mode.run(ua.grad(lambda x: ua.sqrt(norm(x))), ZEROS), ZEROS)
