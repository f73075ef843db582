"""Tests the native linear systems, determinants and Cholesky factors against LAPACK."""

import numpy as np
import pytest
import scipy.linalg

import unified_api as ua
from tests.ops.table.row import normal
from unified_api.backends.native.rules import linalg as rules
from unified_api.ops.linalg.solving import solve_op
from unified_api.testing import assert_close

linalg = ua.linalg
SHAPES = [(1, 1, 1), (5, 2, 17), (6, 8, 16), (300, 9, 3), (1, 64, 64)]


def compiled(f, *args):
    """Return the results of native code, and the report, in which nothing may be left to NumPy."""
    function = ua.function(f, backend="native")
    report = ua.debug.fusion_report(function.trace(*args))
    assert " 0 on NumPy" in report
    return function(*args), report


def check_against_lapack(count, size, columns, dtype):
    a = normal(count, size, size, dtype=dtype)
    b = normal(count, size, columns, dtype=dtype, seed=1)
    identity = np.eye(size, dtype=dtype)
    positive = a @ a.conj().mT + size * identity
    a += 2 * size * identity[np.random.default_rng(0).permutation(size)]

    def every(a, b, c):
        x, pull_back = ua.vjp(lambda b: linalg.solve(a, b), b)
        triangular = linalg.solve_triangular(c, b), linalg.solve_triangular(c.mT, b, lower=True)
        return x, pull_back(b)[0], tuple(linalg.slogdet(a)), linalg.cholesky(c), triangular

    solve, upper = np.linalg.solve, np.triu(positive)
    expected = (
        solve(a, b),
        solve(a.conj().mT, b),
        tuple(np.linalg.slogdet(a)),
        np.linalg.cholesky(positive),
        (solve(upper, b), solve(upper.mT, b)),
    )
    found, report = compiled(every, a, b, positive)
    assert_close(found, expected)
    return report


@pytest.mark.parametrize(
    ("count", "size", "columns", "dtype"),
    [
        (301, 3, 2, np.float32),
        (3, 25, 70, np.float64),
        (2, 101, 1, np.complex128),
        *(
            pytest.param(count, size, columns, dtype, marks=pytest.mark.slow)
            for count, size, columns in SHAPES
            for dtype in (np.float64, np.complex64)
        ),
    ],
)
def test_against_lapack(count, size, columns, dtype):
    assert "LAPACK" not in check_against_lapack(count, size, columns, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_large_blocks_are_multiplied_by_blas(monkeypatch, dtype):
    monkeypatch.setattr(rules, "_MIN_BLAS_ROWS", 200)
    check_against_lapack(2, 203, 21, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 11])
def test_complex_matrices_are_singular_whatever_their_scales(size):
    rng = np.random.default_rng(0)
    left, right = rng.integers(-5, 6, (2, 50, size, size, 2)) @ [1, 1j]
    singular = left[..., 1:] @ right[:, 1:]
    rows, columns = 2.0 ** rng.integers(-60, 60, (2, 100, size, 1))
    a = np.concatenate([singular, singular + 0.5 * np.eye(size)]) * rows * columns.mT
    invertible, _ = compiled(lambda a: solve_op.apply(a, a[..., :1], strict=True)[1], a)
    assert np.asarray(invertible).tolist() == [False] * 50 + [True] * 50


def test_one_factorization_serves_a_whole_loop_and_its_gradient():
    a, x = normal(9, 9) + 4 * np.eye(9), normal(9)

    def loss(x, a):
        return ua.sum(ua.scan(lambda x, _: (linalg.solve(a, x), None), x, length=3)[0])

    found, report = compiled(ua.value_and_grad(loss), x, a)
    power = np.linalg.matrix_power(a, -3)
    assert_close(found, ((power @ x).sum(), power.sum(0)))
    assert [line for line in report.splitlines() if "lu 9x9" in line] == ["lu 9x9"]


def test_a_matrix_that_a_loop_changes_is_factored_again():
    a = normal(9, 9) + 4 * np.eye(9)

    def step(a, _):
        changed = a.at[0, 1].add(1)
        return changed, (linalg.inv(a), linalg.inv(changed, check=False))

    found, _ = compiled(lambda a: ua.scan(step, a, length=2)[1], a)
    inverses = np.linalg.inv([a + np.pad([[0, n]], ((0, 8), (0, 7))) for n in range(3)])
    assert_close(found, (inverses[:2], inverses[1:]))


@pytest.mark.slow
def test_a_triangle_that_blas_cannot_read_in_place(monkeypatch):
    monkeypatch.setattr(rules, "_MIN_BLAS_ROWS", 100)
    row, b = 1 + normal(100) / 100, normal(100, 9)
    f = lambda row, b: linalg.solve_triangular(ua.broadcast_to(row, (100, 100)), b)
    assert_close(compiled(f, row, b)[0], scipy.linalg.solve_triangular(np.tile(row, (100, 1)), b))


@pytest.mark.slow_in("jax-eager", "jax-traced")
def test_a_matrix_that_holds_a_nan_has_no_finite_solution(ua_mode):
    stack = np.tile(np.eye(4) + 1, (16, 1, 1))
    stack.reshape(16, 16)[range(16), range(16)] = np.nan
    assert np.isnan(ua_mode.run(ua.linalg.inv, stack)).all()
