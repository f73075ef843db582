"""Tests the distributions and gradients of the draws that are made by quantile functions."""

import mpmath as mp
import numpy as np
import pytest
from numpy import inf
from scipy import special, stats

import unified_api as ua
from tests.ops.test_definitions import on_primitives
from tests.ops.test_special import log_ndtr, with_derivatives
from unified_api.ops.random.quantiles import gamma_quantile_op, truncated_normal_quantile
from unified_api.random import Generator
from unified_api.testing import assert_close

N = 10_000
# From the least uniform that a generator gives to the greatest.
LEVELS = np.array([2**-53, 1e-9, 1e-3, 0.3, 0.55, 0.9, 0.999, 1 - 1e-9, 1 - 2**-53])


def fits(draws, distribution):
    return stats.kstest(np.asarray(draws, float), distribution.cdf).pvalue > 0.001


def gamma_quantile(a, u):
    return gamma_quantile_op(ua.asarray(a), ua.asarray(u))


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda g: g.gamma(0.02, N), stats.gamma(0.02)),
        (lambda g: g.gamma(3, N, ua.float32, scale=2), stats.gamma(3, scale=2)),
        (lambda g: g.gamma(1e20, N), stats.norm(1e20, 1e10)),
        (lambda g: g.beta(0.05, 2, N), stats.beta(0.05, 2)),
        (lambda g: g.beta(300, 5, N, ua.float32), stats.beta(300, 5)),
        (lambda g: g.dirichlet([0.2, 1, 5], N)[:, 1], stats.beta(1, 5.2)),
        (lambda g: g.standard_t(0.3, N), stats.t(0.3)),
        (lambda g: g.standard_t(4, N, ua.float32), stats.t(4)),
        (lambda g: g.standard_t(1e300, N), stats.norm()),
        (lambda g: g.truncated_normal(-1, 7, N, mean=1, std=2), stats.truncnorm(-1, 3, 1, 2)),
        (lambda g: g.truncated_normal(-inf, inf, N, ua.float32), stats.norm()),
        (lambda g: g.truncated_normal(-50.01, -50, N), stats.truncnorm(-50.01, -50)),
        (lambda g: g.truncated_normal(1e5, inf, N), stats.expon(1e5, 1e-5)),
        (lambda g: g.truncated_normal(1e-30, 2e-30, N), stats.uniform(1e-30, 1e-30)),
    ],
)
def test_distributions(draw, distribution):
    assert fits(draw(Generator(1)), distribution)


def test_shapes_so_tiny_that_every_gamma_draw_rounds_to_zero():
    generator, alpha = Generator(2), np.array([1e-30, 3e-30])
    for x in (generator.beta(*alpha, N), generator.dirichlet(alpha, N)[:, 0]):
        assert np.unique(x).tolist() == [0, 1] and abs(x.mean().item() - 0.25) < 0.02
    assert ua.value_and_grad(generator.gamma)(1e-30) == (0, 0)


def test_the_gamma_quantile_is_scipys():
    a, u = np.geomspace(1e-15, 1e5, 200)[:, None], np.r_[LEVELS, np.linspace(0.02, 0.98, 25)]
    expected = np.where(u < 0.5, special.gammaincinv(a, u), special.gammainccinv(a, 1 - u))
    np.testing.assert_allclose(a * np.exp(gamma_quantile(a, u)), expected, 1e-12, 1e-290)


@pytest.mark.parametrize("a", [1e12, 1e40, 1e200])
def test_huge_shapes_follow_the_expansion_of_cornish_and_fisher(a):
    z = special.ndtri(LEVELS)
    found = with_derivatives(lambda a: gamma_quantile(a, LEVELS), 1)(np.full(z.shape, a))
    first, second = z / a**0.5, -(z * z + 2) / (6 * a)
    np.testing.assert_allclose(found, [first + second, -(first / 2 + second) / a], 1e-11)


def implicit_derivatives(level, a, r):
    """The first two in `a` of the `r` that holds `level(a, r)` still."""
    partial = lambda *orders: mp.diff(level, (a, r), orders, h=mp.mpf(1e-20))
    slope = -partial(1, 0) / partial(0, 1)
    bend = partial(2, 0) + 2 * partial(1, 1) * slope + partial(0, 2) * slope**2
    return slope, -bend / partial(0, 1)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("a", [1e-8, 0.05, 1, 2.3, 40])
def test_the_gamma_gradient_is_the_implicit_one(a):
    def log_tail(a, r):
        ends = (0, a * mp.exp(r)) if r < 0 else (a * mp.exp(r), mp.inf)
        return mp.log(mp.gammainc(a, *ends, regularized=True))

    rs, *found = with_derivatives(lambda a: gamma_quantile(a, LEVELS))(
        np.full(LEVELS.shape, 1.0 * a)
    )
    with mp.workdps(30):
        expected = [implicit_derivatives(log_tail, mp.mpf(a), mp.mpf(r)) for r in rs.tolist()]
    np.testing.assert_allclose(found, np.array(expected, float).T, 1e-11)


@pytest.mark.parametrize(
    "bounds", [(-1, 2), (0, inf), (-inf, inf), (-inf, -40), (9, 9.1), (300, 300.01), (1e8, inf)]
)
def test_the_truncated_normal_and_its_gradient(bounds):
    def model(low, high, mean, std):
        return truncated_normal_quantile(ua.asarray(LEVELS), low, high, mean, std)

    x, pullback = ua.vjp(model, *[np.full(LEVELS.shape, float(p)) for p in (*bounds, 0, 1)])
    expected = []
    with mp.workdps(60):
        sign = -1 if bounds[0] > 0 else 1  # so that no probability rounds to 1
        for u, start in zip(map(mp.mpf, LEVELS), x.tolist()):
            weights = 1 - u, u
            level = mp.log(sum(w * mp.ncdf(sign * b) for w, b in zip(weights, bounds)))
            miss = lambda x, level=level: log_ndtr(sign * x) - level
            root = mp.findroot(miss, (start, start + mp.mpf(1e-20)))
            slopes = [w * mp.npdf(b) / mp.npdf(root) for w, b in zip(weights, bounds)]
            pull = sum(slope * b for slope, b in zip(slopes, bounds) if slope)
            expected.append([root, *slopes, 1 - sum(slopes), root - pull])
    values, *slopes = np.array(expected, float).T
    assert bounds[0] <= ua.min(x) and ua.max(x) <= bounds[1]
    np.testing.assert_allclose(x, values, 2e-15, 1e-16)
    # The slopes in the mean and in `std` are what is left of terms as large as 1 and as `x`.
    for found, wanted, size in zip(pullback(ua.ones_like(x)), slopes, [0, 0, 1, abs(values).max()]):
        np.testing.assert_allclose(found, wanted, 1e-10, 1e-14 * size)


def draws(a, b, seed=3):
    g = Generator(seed)
    return [
        g.gamma(a, scale=b),
        g.beta(a, b),
        g.dirichlet(a, 2),
        g.standard_t(a),
        g.truncated_normal(a, a + b, mean=b, std=a),
    ]


PARAMETERS = np.array([0.1, 1.5, 30.0]), np.array(0.7)


def test_every_mode_has_the_same_draws_and_gradients(ua_mode):
    def model(a, b):
        ys, pullback = ua.vjp(draws, a, b)
        return ys, pullback(ys)

    assert_close(ua_mode.run(model, *PARAMETERS), on_primitives(model, *PARAMETERS), rtol=1e-11)


@pytest.mark.slow
def test_xla_has_the_same_gamma_draws():
    model = lambda a: Generator(4).gamma(a)
    a = np.geomspace(1e-2, 1e30, 5000)
    assert_close(*(ua.run(model, a, mode=m) for m in ("jax-traced", "numpy-eager")), rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("which", range(5))
def test_the_checker_confirms_the_gradients(which):
    ua.check_gradients(lambda a, b: draws(a, b)[which], *PARAMETERS, order=2, mode="numpy-traced")


def test_an_infinite_bound_leaves_second_derivatives_right():
    model = lambda p: Generator(5).truncated_normal(p[0], inf, 6, mean=p[1], std=p[2])
    ua.check_gradients(model, np.array([-0.5, 0.2, 1.5]), order=2, mode="numpy-traced")


def test_partial_shapes():
    specs = ua.TensorSpec((None,), ua.float64), ua.TensorSpec((), ua.float64)
    graph = ua.function(draws).trace(*specs)
    assert [y.shape for y in graph.outputs] == [(None,), (None,), (2, None), (None,), (None,)]
    assert_close(graph(*PARAMETERS), draws(*PARAMETERS))


@pytest.mark.parametrize(
    ("error", "draw"),
    [
        (ValueError, lambda g: g.gamma(0)),
        (ValueError, lambda g: g.gamma(np.array([1, np.nan]))),
        (ValueError, lambda g: g.gamma(1, scale=-1)),
        (ValueError, lambda g: g.gamma(np.ones(3), 2)),
        (TypeError, lambda g: g.gamma(1, dtype=ua.int32)),
        (ValueError, lambda g: g.beta(1, np.array(inf))),
        (ValueError, lambda g: g.dirichlet(1.0)),
        (ValueError, lambda g: g.dirichlet(np.ones((2, 0)))),
        (TypeError, lambda g: g.standard_t(1j)),
        (ValueError, lambda g: g.truncated_normal(1, 1)),
        (ValueError, lambda g: g.truncated_normal(0, 1, std=0)),
        (ValueError, lambda g: g.truncated_normal(0, 1, mean=inf)),
    ],
)
def test_bad_input_draws_nothing(error, draw):
    generator = Generator(0)
    for function in (draw, ua.function(draw)):
        with pytest.raises(error) as caught:
            function(generator)
        assert isinstance(caught.value, ua.errors.Error)
    assert_close(generator.uniform(), Generator(0).uniform())
