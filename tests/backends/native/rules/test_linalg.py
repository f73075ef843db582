"""Tests the native factorizations of small matrices against LAPACK."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("size", [1, 2, 5, 24, 25])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_matrices_against_lapack(size, dtype):
    a, b = RNG.normal(size=(2, 300, size, size)).astype(dtype)
    a, positive = (
        a + dtype(2 * size) * np.eye(size, dtype=dtype)[::-1],
        b @ b.mT + np.eye(size, dtype=dtype),
    )
    every = lambda xp, a, b, c: (xp.solve(a, b), tuple(xp.slogdet(a)), xp.cholesky(c))
    found = ua.run(lambda *xs: every(ua.linalg, *xs), a, b, positive, mode="native-traced")
    assert_close(found, every(np.linalg, a, b, positive))


@pytest.mark.slow_in("jax-eager", "jax-traced")
def test_a_matrix_that_holds_a_nan_has_no_finite_solution(ua_mode):
    stack = np.tile(np.eye(4) + 1, (16, 1, 1))
    stack.reshape(16, 16)[range(16), range(16)] = np.nan
    assert np.isnan(ua_mode.run(ua.linalg.inv, stack)).all()
