"""Tests `fixed_point` and its derivatives against closed forms."""

import mpmath
import numpy as np
import pytest

import unified_api as ua
from tests.gradients.test_forward import peak_bytes, slope
from unified_api import errors
from unified_api.testing import assert_close

RNG = np.random.default_rng(0)


def kepler(mean):
    return ua.fixed_point(lambda x: mean + 0.3 * ua.sin(x), 0.0)


@pytest.mark.parametrize("path", ["", "r", "f", "rr", "fr", "rf", "ff", "rrr", "frf"])
def test_derivatives_of_any_order(ua_mode, path):
    f = kepler
    for direction in path:
        f = ua.grad(f) if direction == "r" else slope(f)
    exact = lambda mean: mpmath.findroot(lambda x: mean + 0.3 * mpmath.sin(x) - x, 1)
    expected = float(mpmath.diff(exact, 1, len(path)))
    assert ua_mode.run(f, np.float64(1)).item() == pytest.approx(expected, rel=1e-10)


def test_gradients_reach_what_is_captured_and_not_the_start(ua_mode):
    a, b = ua.Variable(RNG.normal(size=(3, 3)) / 5), RNG.normal(size=3) + 1j

    def loss(solve):
        return lambda a, b, start: ua.sum(ua.abs(solve(a, b, start)) ** 2)

    iterated = lambda a, b, x: ua.fixed_point(lambda s: {"x": a @ s["x"] + b}, {"x": x})["x"]
    direct = lambda a, b, x: ua.linalg.solve(ua.eye(3) - a, b)
    found = ua_mode.run(lambda b: ua.grad(loss(iterated), (0, 1, 2))(a, b, b), b)
    assert_close(found, ua.grad(loss(direct), (0, 1, 2))(a, b, b), rtol=1e-9, atol=0)


def test_a_start_at_the_solution_has_the_right_gradient(ua_mode):
    f = lambda a: ua.fixed_point(lambda x: 0.9 * x + a, 10.0, max_steps=1)
    assert ua_mode.run(ua.grad(f), np.float64(1)).item() == pytest.approx(10, rel=1e-9)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_accuracy_does_not_depend_on_scale(scale):
    f = lambda a: ua.fixed_point(lambda x: x / 2 + a, 0.0) * scale
    found = [x.item() for x in ua.value_and_grad(f)(scale)]
    assert found == pytest.approx([2 * scale**2, 2 * scale], rel=1e-11, abs=0)


def test_mapped_examples_converge_each_by_itself(ua_mode):
    rates, weights = np.array([0.1, 0.9]), np.array([1e20, 1.0])
    f = lambda rate: ua.fixed_point(lambda x: rate * x + 1, 0.0)
    total = ua.grad(lambda rates: ua.sum(ua.vmap(f)(rates) * weights))
    found = ua_mode.run(lambda r: (ua.vmap(ua.grad(f))(r), total(r) / weights), rates)
    assert_close(found, (1 / (1 - rates) ** 2,) * 2, rtol=1e-9, atol=0)


@pytest.mark.parametrize("f", [lambda x: x + 1, lambda x: x * x + 1, lambda x: -x, ua.log])
def test_it_raises_unless_it_converges(ua_mode, f):
    with pytest.raises(errors.NumericsError, match="did not converge"):
        ua_mode.run(lambda x: ua.fixed_point(f, x, max_steps=50), np.float64(0.5))


def test_a_point_that_repels_has_no_gradient():
    with pytest.raises(errors.NumericsError, match="the derivative did not converge"):
        ua.grad(lambda a: ua.fixed_point(lambda x: 2 * x - a, a))(1.0)


def test_bad_input(ua_mode):
    generator = ua.random.Generator(0)
    for error, f, x0, options in [
        (errors.DTypeError, ua.cos, 1, {}),
        (errors.ShapeError, ua.sum, np.ones(2), {}),
        (errors.ArgumentError, ua.cos, 1.0, {"tol": -1}),
        (errors.TraceError, lambda x: generator.uniform(), 1.0, {}),
    ]:
        with pytest.raises(error, match="fixed_point"):
            ua_mode.run(lambda f=f, x0=x0, options=options: ua.fixed_point(f, x0, **options))


def test_no_step_is_kept():
    f = lambda a: ua.sum(ua.fixed_point(lambda x: 0.9 * ua.sin(x) + a, ua.zeros_like(a)))
    a = np.full(20_000, 0.01)
    assert peak_bytes(ua.grad(f), a) < 30 * a.nbytes


def test_python_may_branch_on_values():
    f = lambda a: ua.fixed_point(lambda x: x / 2 + a if x > 1 else x + 1, 0.0)
    assert ua.grad(f)(3.0).item() == pytest.approx(2)


def test_files_and_unknown_sizes(tmp_path):
    f = lambda a: ua.sum(ua.fixed_point(lambda x: ua.cos(x) * ua.mean(a) + a, a))
    a = np.array([0.1, 0.2, 0.3])
    for shape in ((3,), (None,)):
        ua.save(ua.function(f).trace(ua.TensorSpec(shape, ua.float64)), tmp_path / "g")
        assert_close(ua.hessian(ua.load(tmp_path / "g"))(a), ua.hessian(f)(a))


def test_a_size_that_is_unknown_may_be_zero():
    halves = lambda a: ua.fixed_point(lambda x: (x + a) / 2, ua.zeros_like(a))
    graph = ua.function(halves).trace(ua.TensorSpec((None,), ua.float64))
    assert graph(np.zeros(0)).shape == (0,)
    ua.testing.assert_close(graph(np.array([1.0, 3.0])), [1.0, 3.0])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_tiny_root_from_a_large_start(ua_mode, dtype):
    root = lambda a: ua.fixed_point(lambda x: (x + a / x) / 2, dtype(1))
    found = ua_mode.run(ua.value_and_grad(root), dtype(1e-30))
    assert_close(found, (1e-15, 5e14), rtol=4 * np.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("rate", [0.9, -0.9, 0.9j])
def test_each_entry_converges_relative_to_its_own_size(ua_mode, rate):
    step = lambda b: lambda s: {"p": s["p"] / 2 + 5e4, "x": rate * s["x"] + b}
    f = lambda b: ua.fixed_point(step(b), {"p": 1e5, "x": 0 * rate})
    found = ua_mode.run(f, np.float64(1e-8))
    assert_close(found, {"p": 1e5, "x": 1e-8 / (1 - rate)}, rtol=2e-12, atol=0)


def test_so_does_each_entry_of_a_derivative(ua_mode):
    rates, weights = np.array([0.0, 0.9]), np.array([1e5, 1e-8])
    f = lambda b: ua.fixed_point(lambda x: rates * x + b, np.zeros(2))
    both = lambda b: (ua.vjp(f, b)[1](weights)[0], ua.jvp(f, (b,), (weights,))[1])
    assert_close(ua_mode.run(both, np.ones(2)), (np.array([1e5, 1e-7]),) * 2, rtol=2e-12, atol=0)


@pytest.mark.parametrize("start", [0.0, 0.999])
def test_a_small_step_is_not_a_small_error(start):
    found = ua.fixed_point(lambda x: 0.99 * x + 0.01, start, tol=1e-4, max_steps=2000)
    assert abs(found - 1) <= 1e-4


def test_a_fast_rate_does_not_hide_a_slow_one():
    f = lambda x: ua.where(x > 2, 1.001, 0.99 * x + 0.01)
    assert abs(ua.fixed_point(f, 1e6, tol=1e-4) - 1) <= 1e-4


def test_a_tiny_entry_may_be_growing():
    found = ua.fixed_point(lambda s: (s[0], 2 * s[1] * (1 - s[1])), (1e5, 1e-30))
    assert_close(found, (1e5, 0.5))


@pytest.mark.parametrize("f", [lambda x: x + 1e-20, lambda x: -x, lambda x: 0.999 * x + 1e-10])
def test_a_large_entry_does_not_excuse_a_small_one(f):
    with pytest.raises(errors.NumericsError, match="did not converge"):
        ua.fixed_point(lambda s: (s[0], f(s[1])), (1e5, 1e-8), max_steps=100)


@pytest.mark.parametrize("rate", [0.5, -0.5])
def test_an_entry_may_shrink_to_zero(ua_mode, rate):
    f = lambda steps: lambda x: ua.fixed_point(lambda x: rate * x, x, max_steps=steps)
    assert abs(ua_mode.run(f(50), np.float64(1))) < 1e-15
    with pytest.raises(errors.NumericsError, match="did not converge"):
        ua_mode.run(f(30), np.float64(1))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_entries_that_stall_at_rounding_noise_have_converged(dtype):
    rng = np.random.default_rng(0)
    a, solution = rng.normal(size=(40, 40)) / 12, rng.normal(size=40) * (np.arange(40) % 2)
    a, b, steps = a.astype(dtype), (solution - a @ solution).astype(dtype), []
    found = ua.fixed_point(lambda x: steps.append(0) or a @ x + b, 0 * b)
    assert_close(found, solution, rtol=0, atol=20 * np.finfo(dtype).eps)
    assert len(steps) < 200


def test_an_unknown_rank():
    roots = ua.function(lambda a: ua.fixed_point(lambda x: (x + a / x) / 2, a))
    squares = np.array([[4.0, 9.0]])
    assert_close(roots.trace(ua.TensorSpec(None, ua.float64))(squares), np.sqrt(squares))
