"""Tests the checker's options `jac`, `hess`, `reference` and `tolerance`."""

import numpy as np
import pytest
from scipy import optimize, sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import unified_api as ua

X = np.array([1.3, 0.7, 0.8, 1.9, 1.2])
FORMS = {
    "dense": np.asarray,
    "list": np.ndarray.tolist,
    "csr_array": sparse.csr_array,
    "lil_matrix": sparse.lil_matrix,
    "operator": aslinearoperator,
    "matvec only": lambda a: LinearOperator(a.shape, matvec=lambda v: a @ v, dtype=float),
}


def residuals(x, shift):
    return x[1:] * np.sin(x[:-1] + shift)


def jacobian(x, shift):
    rows = np.arange(x.size - 1)
    matrix = np.zeros((rows.size, x.size))
    matrix[rows, rows], matrix[rows, rows + 1] = (
        x[1:] * np.cos(x[:-1] + shift),
        np.sin(x[:-1] + shift),
    )
    return matrix


def spoiled(matrix, at):
    matrix[at] += 0.01
    return matrix


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_jacobian(form):
    report = ua.check_gradients(residuals, X, 0.5, jac=lambda x, s: form(jacobian(x, s)))
    assert report.unmoved == ("shift",)
    wrong = lambda x, s: form(spoiled(jacobian(x, s), (3, 1)))
    (finding,) = ua.gradient_report(residuals, X, 0.5, jac=wrong).findings
    assert finding.index == (3, 1) and "row 3, column 1" in finding.problem
    assert (finding.claimed, finding.measured) == pytest.approx((0.01, 0))


def test_one_entry_of_a_large_sparse_jacobian():
    x = np.linspace(1, 2, 1500)
    wrong = lambda x, s: sparse.csr_array(spoiled(jacobian(x, s), (1234, 77)))
    assert ua.gradient_report(residuals, x, 0, jac=wrong).findings[0].index == (1234, 77)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_hessian(form):
    check = lambda hess: ua.gradient_report(optimize.rosen, X, jac=optimize.rosen_der, hess=hess)
    assert check(lambda x: form(optimize.rosen_hess(x)))
    (finding,) = check(lambda x: form(spoiled(optimize.rosen_hess(x), (0, 4)))).findings
    assert (finding.index, finding.order) == ((0, 4), 2)


def test_the_calling_conventions_of_scipy():
    both = lambda factor: lambda x: (optimize.rosen(x), factor * optimize.rosen_der(x))
    assert ua.gradient_report(both(1), [1, 2, 3], jac=True, hess=optimize.rosen_hess)
    assert "sign is flipped" in str(ua.gradient_report(both(-1), X, jac=True))
    assert ua.gradient_report(np.sin, 0.5, jac=np.cos, hess=lambda x: -np.sin(x))
    transposed = ua.gradient_report(residuals, X, 0, jac=lambda x, s: jacobian(x, s).T)
    assert "shape (5, 4), where (4, 5) is due" in str(transposed)


def test_a_reference_checks_values_and_derivatives():
    x, vjp = X.astype(np.float32), lambda g, x: g * np.cos(x)
    assert ua.gradient_report(np.sin, x, vjp=vjp, reference=np.sin)
    assert "the reference gives" in str(ua.gradient_report(np.sin, x, vjp=vjp, reference=np.tanh))
    assert not ua.gradient_report(np.sin, x, vjp=lambda g, x: 1.01 * vjp(g, x), reference=np.sin)
    assert ua.gradient_report(
        lambda x: 2 * ua.sin(x) * ua.cos(x), x, reference=lambda x: ua.sin(2 * x)
    )


def test_a_reference_in_numpy_finds_an_overflow_at_a_probe(ua_mode):
    options = {"reference": lambda x: np.logaddexp(np.asarray(x), 0), "probe": True}
    assert ua.gradient_report(ua.nn.softplus, X, **options)
    report = ua.gradient_report(lambda x: ua.log1p(ua.exp(x)), X, **options)
    assert "no finite value" in report.findings[0].problem and "1000" in report.findings[0].probe


def test_a_reference_gives_derivatives_to_a_function_too_coarse_for_its_own():
    table = lambda x: np.round(np.sin(x), 1)
    options = {"vjp": lambda g, x: g * np.cos(x), "tolerance": 0.05}
    assert not ua.gradient_report(table, X, **options)
    assert ua.gradient_report(table, X, reference=np.sin, **options)


@pytest.mark.parametrize("x", [X, np.linspace(-3, 3, 5000)], ids=["small", "large"])
def test_a_tolerance_accepts_that_error_and_shows_in_the_resolution(x):
    off_by = lambda error: lambda g, x: (1 + error) * g * np.cos(x)
    assert not ua.gradient_report(np.sin, x, vjp=off_by(5e-4))
    report = ua.check_gradients(np.sin, x, vjp=off_by(5e-4), tolerance=1e-3)
    assert 1e-3 <= report.resolution < 0.1
    beyond = off_by(3 * report.resolution)
    assert ua.gradient_report(np.sin, x, vjp=beyond, tolerance=1e-3).verdict == "fail"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hess": np.cos}, "give jac too"),
        ({"jac": "2-point"}, "jac must be a function"),
        ({"jac": np.cos, "engine": "jax"}, "give one"),
        ({"jac": True}, "value and its gradient"),
        ({"jac": np.cos, "argnums": 1}, "no `argnums`"),
        ({"reference": 1}, "reference must be a function"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"forward": True, "jac": np.cos}, "needs a function with forward rules"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(ua.errors.Error, match=words):
        ua.gradient_report(np.sum, X, **options)
