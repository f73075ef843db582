"""Tests that SciPy's optimizers accept our derivative functions as they are."""

import numpy as np
import pytest
from scipy import optimize

import unified_api as ua


def rosenbrock(x, steepness):
    return ua.sum(steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("wrap", [lambda f: f, ua.function], ids=["plain", "function"])
@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "Newton-CG", "trust-exact"])
def test_minimize(method, backend, wrap):
    start = np.array([1.3, 0.7, 0.8])
    hessian = wrap(ua.hessian(rosenbrock)) if method in ("Newton-CG", "trust-exact") else None
    with ua.ImmediateContext(backend):
        result = optimize.minimize(
            wrap(ua.value_and_grad(rosenbrock)), start, (100.0,), method, jac=True, hess=hessian
        )
    assert result.success
    np.testing.assert_allclose(result.x, 1, atol=1e-3)
    assert float(result.fun) == pytest.approx(optimize.rosen(result.x), abs=1e-15)
