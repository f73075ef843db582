"""Tests linear algebra on singular matrices, repeated values and extreme scales."""

import itertools

import mpmath
import numpy as np
import pytest
import scipy.linalg
from scipy.linalg import hilbert

import unified_api as ua
from tests.ops.table.row import normal
from unified_api.ops.linalg.solving import solve_op
from unified_api.testing import assert_close

linalg = ua.linalg


def minor(x, rows, columns):
    return np.linalg.det(np.delete(np.delete(x, rows, 0), columns, 1))


def of_each_rank(dtype):
    left, right = normal(3, 3, dtype=dtype), normal(3, 3, dtype=dtype, seed=1)
    products = [left[:, :rank] @ right[:rank] for rank in range(4)]
    return np.stack([*products, np.ones((3, 3)), np.diag([2, 3, 0])])


def test_det_of_zero_has_slope_one(ua_mode):
    assert_close(ua_mode.run(ua.value_and_grad(linalg.det), np.zeros((1, 1))), (0.0, [[1.0]]))


@pytest.mark.parametrize("dtype", [float, complex])
def test_derivatives_of_det_are_minors_at_every_rank(ua_mode, dtype):
    x = of_each_rank(dtype)
    first, second = np.zeros_like(x), np.zeros_like(x)
    for n, i, j in np.ndindex(x.shape):
        first[n, i, j] = (-1) ** (i + j) * minor(x[n], i, j)
        if i and j:
            second[n, i, j] = (-1) ** (i + j) * minor(x[n], [0, i], [0, j])

    gradient = ua.grad(lambda x: ua.sum(ua.real(linalg.det(x))))
    of_corner = ua.grad(lambda x: ua.sum(ua.real(gradient(x)[:, 0, 0])))
    found = ua_mode.run(lambda x: (gradient(x), of_corner(x)), x)
    assert_close(found, (first.conj(), second.conj()))


def test_det_has_a_slope_where_it_underflows(ua_mode):
    found = ua_mode.run(ua.grad(linalg.det), np.eye(2) * 1e-200)
    assert_close(found, np.eye(2) * 1e-200)


def test_third_derivative_of_det():
    ua.check_gradients(ua.grad(linalg.det), normal(3, 3), order=2)


def test_singular_matrices_raise_though_rounding_hides_the_zero_pivot(ua_mode):
    rng = np.random.default_rng(0)
    for _ in range(10):
        singular = rng.integers(-5, 6, (4, 3)) @ rng.integers(-5, 6, (3, 4))
        with pytest.raises(ua.errors.LinAlgError, match="inv: a matrix is singular"):
            ua_mode.run(linalg.inv, singular)


def are_invertible(a):
    """Return the flag for each matrix on which `solve` and `inv` base their error."""
    return solve_op.apply(a, a[..., :1], strict=True)[1]


@pytest.mark.parametrize("size", [3, 8, 30])
def test_no_rank_deficient_matrix_passes_as_regular(ua_mode, size):
    rng, count = np.random.default_rng(size), 6000 // size
    left, right = rng.integers(-5, 6, (2, count, size, size - 1))
    # In these the null vector has three entries, so most rows do not meet it.
    sparse = rng.integers(-9, 10, (count, size, size)) * (rng.random((count, size, size)) < 0.2)
    sparse += 10 * np.eye(size, dtype=int)
    sparse[..., 0] = 3 * sparse[..., 1] + 7 * sparse[..., 2]
    a = np.concatenate([left @ right.mT, sparse, sparse.mT]).astype(float)
    rows, columns = 2.0 ** rng.integers(-60, 60, (2, len(a), size, 1))
    assert not np.any(ua_mode.run(are_invertible, np.concatenate([a, a * rows * columns.mT])))


@pytest.mark.parametrize("size", [20, 100])
def test_a_recurrence_that_grows_is_not_singular(ua_mode, size):
    a = np.eye(size) - 16 * np.eye(size, k=1)
    found = ua_mode.run(linalg.solve, a, np.eye(size)[-1])
    assert_close(found, 16.0 ** np.arange(size)[::-1])


def test_poor_scaling_is_not_singularity(ua_mode):
    scales = np.array([1e-30, 1, 1e30])
    x = np.stack([np.diag(scales), normal(3, 3) * scales, normal(3, 3) * scales[:, None]])
    found = ua_mode.run(lambda *xs: [linalg.inv(x) for x in xs], x, hilbert(10))
    assert_close(found[0], np.linalg.inv(x), atol=0)
    assert_close(found[1], np.linalg.inv(hilbert(10)), rtol=1e-3)  # its condition number is 2e13


def badly_scaled(size):
    """Well-conditioned matrices with some tiny entries, and scales for their rows or columns."""
    rng = np.random.default_rng(size)
    count = 20  # two such stacks of 30 rows would deadlock jaxlib 0.10.2, if it got them whole
    tiny = rng.random((count, size, size)) < 0.5
    matrices = rng.normal(size=tiny.shape) * np.where(tiny, 1e-18, 1)
    matrices += [np.eye(size)[rng.permutation(size)] * 3 * size**0.5 for _ in matrices]
    return matrices, 1e20 ** rng.integers(-1, 2, (count, size, 1))


def test_a_large_row_does_not_swamp_the_others(ua_mode):
    def f(a, b):
        _, pull_back = ua.vjp(lambda b: linalg.solve(a.T, b), b)
        return linalg.solve(a, b), pull_back(b)[0], linalg.inv(a) @ b, linalg.det(a)

    a = np.array([[2, 1e20, 1e20], [1, 1, 2], [1, 3, 1]])
    assert_close(ua_mode.run(f, a, a @ [1, 2, 3]), (*[np.arange(1.0, 4)] * 3, 3e20))


@pytest.mark.parametrize(("size", "unit"), [(4, 1), (4, 1j), (30, 1)])
def test_the_scales_of_rows_or_columns_do_not_matter(ua_mode, size, unit):
    a, scales = badly_scaled(size)
    a, b = a * unit, normal(len(a), size, 2)

    def f(rows, columns):
        logarithms = [linalg.slogdet(x) for x in (rows, columns)]
        return linalg.solve(rows, b * scales), linalg.solve(columns, b) * scales, logarithms

    *solutions, logarithms = ua_mode.run(f, a * scales, a * scales.mT)
    assert_close(solutions, [np.linalg.solve(a, b)] * 2)
    sign, logarithm = np.linalg.slogdet(a)
    expected = sign, logarithm + np.log(scales).sum((1, 2))
    assert_close(list(map(tuple, logarithms)), [expected] * 2)


@pytest.mark.parametrize(("size", "unit"), [(4, 1), (4, 1j), (8, 1), (30, 1)])
def test_rows_and_columns_may_both_be_badly_scaled(ua_mode, size, unit):
    a, _ = badly_scaled(size)
    a, b = a * unit, normal(len(a), size, 2)
    rows, columns = 2.0 ** np.random.default_rng(0).integers(-100, 100, (2, len(a), size, 1))

    def f(scaled):
        solution = linalg.solve(scaled, b * rows) * columns
        inverse = linalg.inv(scaled) * columns * rows.mT
        return solution, inverse, tuple(linalg.slogdet(scaled))

    sign, logarithm = np.linalg.slogdet(a)
    determinant = sign, logarithm + np.log(rows * columns).sum((1, 2))
    expected = np.linalg.solve(a, b), np.linalg.inv(a), determinant
    assert_close(ua_mode.run(f, a * rows * columns.mT), expected)


def test_large_entries_in_one_row_and_one_column_do_not_swamp_the_rest(ua_mode):
    # Every row and column already has a largest entry of 1, so dividing by it would not help.
    a = np.array([[2, 1, 1], [1, 1e-20, 2e-20], [1, 3e-20, 1e-20]])
    with mpmath.workdps(80):
        exact = mpmath.matrix(a.tolist())
        expected = np.array((exact**-1).tolist(), float), float(mpmath.det(exact))
    found = ua_mode.run(lambda a: (linalg.inv(a), linalg.det(a)), a)
    assert_close(found, expected, atol=0)


def test_scaling_costs_an_ill_conditioned_matrix_no_digits(ua_mode):
    a, x = np.vander(np.linspace(0, 1, 15)), normal(15, 8)
    found = np.asarray(ua_mode.run(linalg.solve, a, a @ x))
    assert abs(found - x).max() < 2e-5  # without refinement the error is about 1e-3


def test_elimination_that_loses_its_digits_raises(ua_mode):
    wilkinson = np.eye(60) - np.tri(60, k=-1)
    wilkinson[:, -1] = 1
    with pytest.raises(ua.errors.LinAlgError, match="lost its digits"):
        ua_mode.run(linalg.solve, wilkinson, normal(60))


UNCHECKED = {
    "cholesky": linalg.cholesky,
    "inv": linalg.inv,
    "solve": lambda a, **check: linalg.solve(a, ua.ones_like(a[0]), **check),
    "matrix_power": lambda a, **check: linalg.matrix_power(a, -2, **check),
    "solve_triangular": lambda a, **check: linalg.solve_triangular(a, a, **check),
    "cho_solve": lambda a, **check: linalg.cho_solve((a, True), a, **check),
}


@pytest.mark.parametrize("size", [2, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", UNCHECKED)
def test_without_the_check_a_bad_matrix_gives_nan_and_spoils_no_other(ua_mode, name, size):
    good = np.eye(size) + 0.1
    stack = np.stack([good, np.diag(np.arange(size) > 0), np.diag(np.arange(size) < 1), good])

    def with_slope(**check):
        f = lambda a: UNCHECKED[name](a, **check)
        return lambda a: (f(a), ua.grad(lambda a: ua.sum(f(a)))(a))

    values, slopes = map(np.asarray, ua_mode.run(ua.vmap(with_slope(check=False)), stack))
    assert np.isnan(values[1:3]).all() and np.isnan(slopes[1:3, 0, 0]).all()
    assert_close([(values[i], slopes[i]) for i in (0, 3)], [with_slope()(good)] * 2)


def test_inverse_iteration(ua_mode):
    a = normal(5, 5) + normal(5, 5).T
    values, vectors = np.linalg.eigh(a)
    shifted = a - values[2] * np.eye(5)
    x = np.asarray(ua_mode.run(lambda a: linalg.solve(a, np.ones(5), check=False), shifted))
    assert_close(abs(x @ vectors[:, 2]), np.linalg.norm(x))
    with pytest.raises(ua.errors.LinAlgError, match="check=False"):
        ua_mode.run(linalg.solve, shifted, np.ones(5))


def test_a_line_search_rejects_a_nan(ua_mode):
    def search(a):
        fails = lambda t: ua.any(ua.isnan(linalg.cholesky(a - t * np.eye(2), check=False)))
        return ua.while_loop(fails, lambda t: t / 2, 8.0)

    assert ua_mode.run(search, np.diag([3.0, 5.0])) == 2


@pytest.mark.parametrize("shape", [(2, 2), (None, None)])
def test_a_saved_graph_stays_unchecked(tmp_path, shape):
    def f(a):
        vectors = linalg.eigh(a, check=False).eigenvectors
        return ua.sum(vectors), [each(a, check=False) for each in UNCHECKED.values()]

    ua.save(ua.function(f).trace(ua.TensorSpec(shape, ua.float64)), tmp_path / "graph")
    graph, zeros = ua.load(tmp_path / "graph"), np.zeros((2, 2))
    slope = ua.grad(lambda a: graph(a)[0])(zeros)
    assert all(np.isnan(y).all() for y in [slope, *graph(zeros)[1]])


def test_slogdet_of_a_singular_matrix(ua_mode):
    x = np.stack([np.ones((2, 2)), -np.eye(2)[::-1]])
    assert_close(tuple(ua_mode.run(linalg.slogdet, x)), ([0, -1], [-np.inf, 0]))


def test_slogdet_has_a_slope_wherever_it_is_finite(ua_mode):
    x = np.array([[1, 1], [1, 1 + 2.0**-52]])
    assert_close(ua_mode.run(ua.grad(lambda x: linalg.slogdet(x)[1]), x), np.linalg.inv(x))


def test_a_matrix_that_is_not_finite_spoils_only_its_own_factors(ua_mode):
    functions = [linalg.eigh, linalg.eig, linalg.qr, linalg.svd, linalg.svdvals, linalg.pinv]
    x = np.stack([normal(2, 2), [[np.inf, 0], [0, 1]], [[1, np.nan], [0, 1]]])
    for y in ua.tree.leaves(ua_mode.run(lambda x: [f(x) for f in functions], x)):
        assert np.isfinite(np.asarray(y)[0]).all() and np.isnan(np.asarray(y)[1:]).all()


def test_signs_are_steady_at_symmetric_inputs():
    ua.check_gradients(linalg.eigh, np.array([[2.0, 1.0], [1.0, 2.0]]))
    ua.check_gradients(linalg.svd, np.diag([3.0, 1.0]))
    ua.check_gradients(linalg.qr, np.eye(2))


@pytest.mark.parametrize(
    ("f", "x", "message"),
    [
        (lambda x: linalg.eig(x).eigenvectors, np.eye(2), "an eigenvalue is repeated"),
        (linalg.eigvals, np.eye(2) + np.eye(2, k=1), "defective"),
        (linalg.eigvals, np.eye(3, k=1), "defective"),
        (linalg.eigvals, np.array([[0.4, 0.1], [-0.9, 1.0]]), "defective"),
        (lambda x: linalg.eigh(x).eigenvectors, np.eye(2), "an eigenvalue is repeated"),
        (lambda x: linalg.svd(x).U, np.eye(2), "a singular value is repeated"),
        (lambda x: linalg.svd(x).U, np.zeros((2, 1)), "a singular value is 0"),
        (lambda x: linalg.qr(x, mode="complete").Q, np.ones((3, 1)), "arbitrary"),
        (lambda x: linalg.qr(x).Q, np.outer([1, 2, 3], [0.1, 0.3]), "dependent"),
    ],
)
def test_a_missing_derivative_is_an_error(ua_mode, f, x, message):
    with pytest.raises(ua.errors.GradientError, match=message):
        ua_mode.run(ua.grad(lambda x: ua.sum(ua.real(f(x)))), x)


@pytest.mark.parametrize(
    ("f", "bad"),
    [
        (lambda x, check: linalg.eig(x, check=check).eigenvectors, np.eye(2)),
        (lambda x, check: linalg.eigvals(x, check=check), np.eye(2) + np.eye(2, k=1)),
        (lambda x, check: linalg.eigh(x, check=check).eigenvectors, np.eye(2)),
        (lambda x, check: linalg.svd(x, check=check).U, np.eye(2)),
        (lambda x, check: linalg.qr(x, check=check).Q, np.outer([1, 2], [0.1, 0.3])),
        (lambda x, check: ua.grad(lambda x: linalg.eigvalsh(x, check=check)[0])(x), np.eye(2)),
        (lambda x, check: ua.grad(lambda x: linalg.svdvals(x, check=check)[0])(x), np.eye(2)),
    ],
)
def test_without_the_check_a_missing_derivative_is_nan(ua_mode, f, bad):
    good = np.array([[3.0, 1.0], [0.5, 1.0]])
    total = lambda xs, check: ua.sum(ua.real(ua.vmap(lambda x: f(x, check))(xs)))
    slopes = ua_mode.run(ua.grad(lambda xs: total(xs, False)), np.stack([good, bad]))
    assert np.isnan(slopes[1]).all()
    assert_close(slopes[:1], ua.grad(lambda xs: total(xs, True))(good[None]))


def test_arbitrary_vectors_do_no_harm_unless_they_are_used():
    ua.check_gradients(lambda x: linalg.eigh(x).eigenvectors[:, 2], np.diag([1.0, 1.0, 3.0]))
    ua.check_gradients(lambda x: linalg.svd(x).U[:, 0], np.outer([1.0, 2, 3, 4], [1, 2]))


def test_the_tangent_of_an_arbitrary_vector_is_nan():
    _, tangent = ua.jvp(linalg.eigh, (np.diag([1.0, 1.0, 3.0]),), (np.ones((3, 3)),))
    assert_close(tangent.eigenvectors, [[np.nan, np.nan, slope] for slope in (0.5, 0.5, 0)])


def test_eigenvalues_have_slopes_unless_the_matrix_is_defective():
    ua.check_gradients(lambda x: ua.sum(linalg.eigvals(x) ** 3), np.diag([2.0, 2.0, 1.0]))
    ua.check_gradients(lambda x: linalg.eig(x).eigenvectors[:, 0], np.diag([2.0, 2.0, 1.0]))
    found = ua.grad(lambda x: ua.real(linalg.eigvals(x)[0]))(np.array([[1, 1e12], [0, 2]]))
    assert_close(found, [[1, 0], [-1e12, 0]], atol=0)


@pytest.mark.parametrize("size", [4, 40])
@pytest.mark.parametrize("lower", [False, True])
def test_substitution_reads_one_triangle_and_does_not_pivot(ua_mode, size, lower):
    # With these signs nothing cancels, if the rows are taken in their own order.
    signs = 2 * np.eye(size) - np.tril(np.ones((size, size)))
    c = (signs * np.geomspace(1, 1e60, size)[:, None]).astype(complex)
    c, b = c * (1 + 2j) if lower else c.T, abs(normal(size, 2))
    spoiled = np.where(c == 0, np.nan, c)
    both = lambda c, b: (linalg.solve_triangular(c, b, lower), linalg.cho_solve((c, lower), b))
    expected = (
        scipy.linalg.solve_triangular(c, b, lower=lower),
        scipy.linalg.cho_solve((c, lower), b),
    )
    assert_close(ua_mode.run(both, spoiled, b), expected, atol=0)


def test_cho_solve_needs_to_know_the_triangle():
    with pytest.raises(TypeError, match=r"pass a pair \(c, lower\)"):
        linalg.cho_solve(np.eye(2), np.ones(2))


def test_lstsq_fits_closely_though_the_columns_are_nearly_dependent(ua_mode):
    a = np.vander(np.linspace(0, 1, 40), 17)  # its condition number is 8e11
    b = a @ np.ones(17)
    x, residual, rank, values = ua_mode.run(linalg.lstsq, a, b)
    assert float(residual) < 1e-26 and rank == 17
    assert_close(x, np.ones(17), rtol=1e-3)
    assert_close(values, scipy.linalg.lstsq(a, b)[3])


@pytest.mark.parametrize(
    ("end", "coefficients"), [(100, [2, 30]), (100, [0.5, 2, 30]), (1e5, [2, 3e4])]
)
def test_more_points_do_not_lower_the_rank_in_float32(ua_mode, end, coefficients):
    a = np.vander(np.linspace(0, end, 100_000), len(coefficients)).astype(np.float32)
    b = (a @ np.array(coefficients, float)).astype(np.float32)
    f = lambda a, b: (linalg.lstsq(a, b), linalg.pinv(a), linalg.matrix_rank(a.T))
    fit, inverse, rank = ua_mode.run(f, a, b)
    assert fit.rank == rank == len(coefficients)
    assert_close(
        [fit.solution, np.asarray(inverse, float) @ b], [np.array(coefficients)] * 2, rtol=1e-4
    )


@pytest.mark.parametrize("shape", [(3, 3), (100_000, 3), (60, 60)])
def test_columns_that_differ_by_float32_rounding_are_dependent(shape):
    m, n = shape
    a = normal(m, n - 1, dtype=np.float32) @ normal(n - 1, n, dtype=np.float32, seed=1)
    assert linalg.matrix_rank(a) == linalg.lstsq(a, a[:, 0]).rank == n - 1


YEARS, SECONDS = np.arange(1990.0, 2020), 1.7e9 + 3600 * np.arange(30.0)


def exact_fit(a, b):
    with mpmath.workdps(120):
        return np.array(mpmath.qr_solve(mpmath.matrix(a.tolist()), b.tolist())[0].tolist(), float)[
            :, 0
        ]


@pytest.mark.parametrize(
    "a",
    [np.vander(YEARS, 4), np.vander(SECONDS, 2), np.vander(SECONDS * 1e9, 2)],
    ids=["cubic in years", "seconds", "nanoseconds"],
)
def test_a_fit_to_raw_dates_keeps_every_term(ua_mode, a):
    b = np.sin(np.arange(30.0) / 5)
    fit, inverse = ua_mode.run(lambda a: (linalg.lstsq(a, b), linalg.pinv(a)), a)
    assert fit.rank == a.shape[1]
    assert_close([fit.solution, inverse @ b], [exact_fit(a, b)] * 2, rtol=1e-6, atol=0)


def test_the_gradient_of_a_fit_follows_the_scales_of_the_columns():
    a, b, scales = normal(6, 3), normal(6), np.array([1e18, 1e9, 1])
    for fit in (lambda a: linalg.lstsq(a, b).solution, lambda a: linalg.pinv(a) @ b):
        assert_close(
            ua.jacobian(lambda a, fit=fit: fit(a * scales) * scales)(a), ua.jacobian(fit)(a)
        )


def test_a_mapped_fit_scales_each_matrix_by_itself():
    stack, b = np.stack([normal(30, 2), np.vander(SECONDS, 2), np.ones((30, 2))]), normal(30)
    fit = lambda a: (linalg.lstsq(a, b).solution, linalg.pinv(a))
    expected = tuple(map(np.stack, zip(*map(fit, stack))))
    assert_close(ua.vmap(fit)(stack), expected, rtol=1e-8, atol=0)


def test_dependent_columns_beside_timestamps_share_their_term():
    a, b = np.vander(SECONDS * 1e3, 2), np.sin(np.arange(30.0) / 5)
    rate, constant = exact_fit(a, b)
    fit = linalg.lstsq(a[:, [0, 0, 1]] * [1, 3, 1], b)
    assert fit.rank == 2
    assert_close(fit.solution, [rate / 10, rate * 3 / 10, constant], rtol=1e-6, atol=0)
    fit = linalg.lstsq(a[:, [0, 1, 1]] * [1, 1, 3], b)
    assert_close(fit.solution, [rate, constant / 10, constant * 3 / 10], rtol=1e-6, atol=0)


def test_a_column_of_rounding_errors_gets_no_coefficient():
    a = normal(9, 3) * [1, 1e-17, 1e5]
    expected = np.linalg.lstsq(a, normal(9))[0]
    assert_close(linalg.lstsq(a, normal(9)).solution, expected)


def test_the_rounding_errors_of_an_ordinary_regression_get_no_coefficient():
    k, income = np.arange(50), 5e4 + 1e4 * normal(50)
    harmonics = np.stack([np.ones(50), np.sin(np.pi * k), np.cos(np.pi * k), k / 50], 1)
    features = np.stack([income, np.full(50, 50000.1), k / 50], 1)
    for a in (harmonics, features - features.mean(0)):
        b = normal(50, seed=1)
        expected, _, rank, _ = np.linalg.lstsq(a, b)
        assert linalg.lstsq(a, b).rank == rank == a.shape[1] - 1
        assert_close((linalg.lstsq(a, b).solution, linalg.pinv(a) @ b), (expected, expected))


def test_lstsq_gives_the_shortest_solution(ua_mode):
    a, b = normal(4, 2, dtype=complex) @ normal(2, 3), normal(4, 2)
    x, residuals, rank, _ = ua_mode.run(linalg.lstsq, a, b)
    expected = np.linalg.lstsq(a, b)[0]
    assert_close((x, residuals, rank), (expected, (abs(a @ expected - b) ** 2).sum(0), 2))


def test_lstsq_has_derivatives_at_constant_rank_and_at_repeated_singular_values():
    fit = lambda a, b: linalg.lstsq(a, b)[:2]
    ua.check_gradients(lambda u, v: fit(u @ v, normal(3)), normal(3, 1), normal(1, 2), order=2)
    ua.check_gradients(fit, np.eye(3, 2), normal(3), order=2)


def test_pinv_at_constant_rank():
    ua.check_gradients(lambda a, b: linalg.pinv(a @ b), normal(3, 1), normal(1, 3), order=2)
    ua.check_gradients(lambda x: linalg.pinv(x, rtol=0.1), np.outer([1.0, 2, 3], [1, 2]), order=2)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("d", 1e300), ("d", 1e-300), ("f", 1e30), ("f", 1e-30), ("e", 1e3)]
)
def test_norms_keep_their_range(ua_mode, dtype, scale):
    f = ua.value_and_grad(linalg.vector_norm)
    norm, slope = ua_mode.run(f, np.array([3 * scale, -4 * scale], dtype))
    assert_close(norm, np.array(5 * scale, dtype), check_dtype=True)
    assert_close(slope, np.array([0.6, -0.8], dtype), check_dtype=True)


def test_other_norms_keep_their_range(ua_mode):
    found = ua_mode.run(lambda x: linalg.vector_norm(x, ord=3), np.full(2, 1e308))
    assert_close(found, 2 ** (1 / 3) * 1e308)


def test_norms_are_flat_at_zero(ua_mode):
    norms = [lambda x, p=p: linalg.vector_norm(x, ord=p) for p in (2, 1, 3, 0.5, -1, np.inf)]
    norms += [lambda x, p=p: linalg.matrix_norm(x, ord=p) for p in ("fro", "nuc", 2)]
    zeros = np.zeros((2, 2))
    found = ua_mode.run(lambda x: [ua.value_and_grad(f)(x) for f in norms], zeros)
    assert_close(found, [(0.0, zeros)] * len(norms))


def test_curvature_of_a_norm_at_a_zero_element():
    assert_close(ua.hessian(linalg.vector_norm)(np.array([2.0, 0.0])), [[0, 0], [0, 0.5]])


def test_random_einsums_agree_with_numpy():
    rng, sizes = np.random.default_rng(0), dict(zip("abcD", (2, 3, 1, 2)))
    for explicit, count, _ in itertools.product((False, True), (1, 2, 3, 4), range(15)):
        terms = ["".join(rng.choice(list(sizes), rng.integers(4))) for _ in range(count)]
        batches = [[(), (2,), (1,), (3, 1)][i] for i in rng.integers(4, size=count)]
        operands = [rng.normal(size=(*map(sizes.get, t), *b)) for t, b in zip(terms, batches)]
        letters = rng.permutation(sorted(set("".join(terms))))
        output = "->..." + "".join(letters[: rng.integers(4)]) if explicit else ""
        subscripts = ",".join(term + "..." for term in terms) + output
        assert_close(ua.einsum(subscripts, *operands), np.einsum(subscripts, *operands))


def test_einsum_keeps_its_products_small():
    matrix, vector = ua.TensorSpec((50, 50), ua.float64), ua.TensorSpec((50,), ua.float64)
    chain = ua.function(lambda a, b, v: ua.einsum("ij,jk,k", a, b, v))
    program = chain.trace(matrix, matrix, vector)._program
    products = [node.outputs[0] for node in program.nodes if node.op.name == "matmul"]
    assert [program.specs[value].size for value in products] == [50, 50]
