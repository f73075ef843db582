"""Tests `expm` and `matrix_function` on hard matrices, against high-precision results."""

import mpmath
import numpy as np
import pytest
import scipy.linalg

import unified_api as ua
from tests.ops.table.row import normal
from unified_api.testing import assert_close

expm, matrix_function = ua.linalg.expm, ua.linalg.matrix_function


def precisely(f, *matrices):
    with mpmath.workdps(120):
        return np.array(f(*(mpmath.matrix(x.tolist()) for x in matrices)).tolist(), complex)


def hermitian(x):
    return (x + x.conj().mT) / 2


def with_eigenvalues(values, dtype=float):
    q, _ = np.linalg.qr(normal(len(values), len(values), dtype=dtype))
    return hermitian(q * values @ q.conj().T)


SCALES = np.array([1e-9, 1, 1e9])
# Every entry of these exponentials is well determined, however small it is.
HARD = np.array(
    [
        [[1, 1e8, 0], [0, -1, 0], [0, 0, 0]],
        [[-1e12, 1e12, 0], [0, -1, 1], [0, 0, -1e-3]],
        [[-1e6, 1e6, 0], [1, -2, 1], [0, 0.5, -50]],
        np.diag([-1e200, 1, -600]),
        [[-49, 24, 0], [-64, 31, 0], [0, 0, 700]],
        normal(3, 3) * SCALES / SCALES[:, None],
        normal(3, 3) * 1e-30,
        np.eye(3, k=1) * 1e50,
        [[0, 20, 0], [-20, 0, 0], [0, 0, 0]],
    ]
)


def test_expm_of_stiff_and_badly_scaled_matrices(ua_mode):
    expected = [precisely(mpmath.expm, x).real for x in HARD]
    assert_close(ua_mode.run(expm, HARD), np.stack(expected), rtol=1e-12, atol=0)


def test_expm_spoils_only_what_is_out_of_range(ua_mode):
    x = np.stack([np.diag([value, 1]) for value in (0, np.nan, np.inf, -1e300)])
    found = np.asarray(ua_mode.run(expm, x))
    assert_close(found[0], np.diag([1, np.e]))
    assert np.isnan(found[1:]).all()


def test_the_derivative_of_expm_along_a_direction_of_any_size(ua_mode):
    a, direction = normal(3, 3, dtype=complex) * 4, normal(3, 3, dtype=complex, seed=1)
    expected = scipy.linalg.expm_frechet(a, direction, compute_expm=False)
    sizes = np.array([1e-290, 1, 1e295])[:, None, None]
    slope = lambda a, direction: ua.jvp(expm, (a,), (direction,))[1]
    found = ua_mode.run(slope, np.stack([a] * 3), direction * sizes)
    assert_close(found, expected * sizes, rtol=1e-12, atol=0)


def test_the_derivative_of_expm_of_a_large_matrix(ua_mode):
    a, direction = normal(24, 24) / 4, normal(24, 24, seed=1)
    found = ua_mode.run(lambda a, direction: ua.jvp(expm, (a,), (direction,)), a, direction)
    assert_close(found, scipy.linalg.expm_frechet(a, direction))


def test_third_derivative_of_expm():
    ua.check_gradients(ua.grad(lambda a: expm(a)[0, 1]), normal(2, 2) * 2, order=2)


def derivatives(f):
    """Of a matrix function, along a direction."""

    def both(a, direction):
        slope = lambda a: ua.jvp(lambda a: matrix_function(a, f), (a,), (direction,))[1]
        return ua.jvp(slope, (a,), (direction,))

    return both


def precise_derivatives(f, a, direction):
    def at(a):
        values, vectors = mpmath.eigh(a)
        return vectors * mpmath.diag([f(x) for x in values]) * vectors.H

    h = mpmath.mpf(2) ** -90
    first = lambda a, e: (at(a + h * e) - at(a - h * e)) / (2 * h)
    second = lambda a, e: (at(a + h * e) - 2 * at(a) + at(a - h * e)) / h**2
    return precisely(first, a, direction), precisely(second, a, direction)


def check_derivatives(mode, f, precise, matrices):
    direction = hermitian(normal(3, 3, dtype=matrices[0].dtype, seed=1))
    found = mode.run(derivatives(f), np.stack(matrices), np.stack([direction] * len(matrices)))
    for a, first, second in zip(matrices, *map(np.asarray, found)):
        expected = precise_derivatives(precise, a, direction)
        for y, right, rtol in zip((first, second), expected, (1e-11, 1e-7)):
            assert_close(y + 0j, right, rtol=0, atol=rtol * abs(right).max())


GAPS = [0, 1e-15, 1e-12, 1e-8, 1e-6, 1e-4, 3e-4, 1e-3, 1e-2]


def test_derivatives_as_eigenvalues_meet(ua_mode):
    spectra = [[1, 1 + gap, last] for gap in GAPS for last in (3, 1 + 2 * gap)]
    matrices = [with_eigenvalues(values, complex) for values in spectra]
    check_derivatives(ua_mode, lambda x: ua.exp(1j * x), lambda x: mpmath.exp(1j * x), matrices)


@pytest.mark.parametrize(
    ("f", "precise", "matrices"),
    [
        (ua.log, mpmath.log, [with_eigenvalues([s, s + s * 1e-5, 2 * s]) for s in (1e-9, 1e9)]),
        (ua.sqrt, mpmath.sqrt, [np.diag([1e-20, 1e-17, 1]), np.eye(3)]),
        (ua.exp, mpmath.exp, [with_eigenvalues([0, 1e-10, 3e-10]), np.zeros((3, 3))]),
        (lambda x: ua.log(1 + x), mpmath.log1p, [with_eigenvalues([0, 0, 1])]),
        (lambda x: ua.cos(x) - 1, lambda x: mpmath.cos(x) - 1, [with_eigenvalues([0, 0, 1])]),
        (ua.sign, mpmath.sign, [np.diag([-1e-9, 1e-9, 1])]),
        (ua.nn.relu, lambda x: max(x, 0), [with_eigenvalues([-1e-7, 2e-7, 2e-7])]),
        (ua.cos, mpmath.cos, [with_eigenvalues([-1, 1, 1 + 2 * np.pi])]),
    ],
)
def test_derivatives_whatever_the_scale_and_shape_of_f(f, precise, matrices):
    check_derivatives(ua.Mode("numpy-eager"), f, precise, matrices)


def test_gradients_reach_what_f_captures(ua_mode):
    a, weights = with_eigenvalues([1, 1, 3]), normal(3, 3)

    def slopes(exponential, t):
        loss = lambda a, t: ua.sum(exponential(a, t) * weights)
        return ua.value_and_grad(ua.grad(loss, 1), (0, 1))(a, t)

    heat = lambda a, t: matrix_function(a, lambda x: ua.exp(t * x))
    for t in np.array([0.0, 0.7]):
        expected = slopes(lambda a, t: expm(t * (a + a.T) / 2), t)
        assert_close(ua_mode.run(lambda t: slopes(heat, t), t), expected)


def test_a_derivative_that_is_missing_is_not_finite():
    def along_identity(f):
        return lambda t: matrix_function(t * np.eye(2), f)[0, 0]

    assert not ua.isfinite(ua.grad(ua.grad(ua.grad(along_identity(ua.exp))))(1.0))
    assert not ua.isfinite(ua.grad(along_identity(ua.sqrt))(0.0))
    cube = ua.custom_op(lambda x: x**3, vjp=lambda g, x: (3 * g * x**2,))
    assert_close(ua.value_and_grad(along_identity(cube))(2.0), (8.0, 12.0))
    assert not ua.isfinite(ua.grad(ua.grad(along_identity(cube)))(2.0))
    assert_close(matrix_function(np.eye(2) * 4, ua.custom_op(np.sqrt)), np.eye(2) * 2)
    assert not ua.isfinite(ua.grad(along_identity(ua.custom_op(np.sqrt)))(4.0))


@pytest.mark.parametrize("f", [ua.nn.softmax, lambda x: x / ua.max(x), ua.sum])
def test_f_must_be_elementwise(ua_mode, f):
    with pytest.raises(ValueError, match="matrix_function: f must act"):
        ua_mode.run(lambda a: matrix_function(a, f), np.eye(2))
