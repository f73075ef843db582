"""What XLA gets wrong at its default options. The numbers are those of the public reports."""

import math

import jax
import numpy as np
import pytest

import unified_api as ua
from unified_api.backends.jax import options
from unified_api.testing import assert_close


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sum_after_a_narrow_product(ua_mode, dtype):  # jax 39103
    points = np.zeros((20_000, 3), dtype)
    points[:, 0] = np.arange(20_000)
    found = ua_mode.run(lambda p: ua.sum((ua.eye(3, dtype=dtype) @ p.T) ** 2, axis=0), points)
    assert_close(found, points[:, 0] ** 2, rtol=0)


@pytest.mark.parametrize("size", [4096, 20_000])
@pytest.mark.parametrize("pick", [ua.max, ua.min])
def test_a_large_extremum_keeps_nan(ua_mode, pick, size):  # tensorflow 119990
    x = np.ones(size, np.float32)
    x[7] = np.nan
    assert math.isnan(ua_mode.run(pick, x).item())


def test_a_sum_of_products_at_rank_7(ua_mode):  # jax 40412
    x, y = np.random.default_rng(0).normal(size=(2, 3, 1, 2, 2, 8, 8, 8)).astype(np.float32)
    assert_close(ua_mode.run(lambda x, y: ua.sum(x * y, axis=3), x, y), (x * y).sum(3))


@pytest.mark.parametrize(
    ("model", "x", "expected"),
    [
        (lambda x: ua.log(x**x), -1.5, math.nan),  # tensorflow 57744
        (lambda x: ua.log(ua.exp(x)), np.float32(200), math.inf),
        (lambda x: x / 49, 49.0, 1),
        (lambda x: (x + 1e20) - 1e20, 1.0, 0),
        (lambda x: 1e200 / x / x, 1e200, 1e-200),
        (lambda x: x * 300 / 300, np.float16(1000), math.inf),
        (lambda x: (x + 1) - 1, ua.bfloat16.type(2**-10), 0),
    ],
    ids=["power", "inverse", "reciprocal", "constants", "quotient", "float16", "bfloat16"],
)
def test_a_formula_runs_as_it_is_written(ua_mode, model, x, expected):
    assert_close(ua_mode.run(model, np.full(2, x)), [expected] * 2, rtol=0)


def test_an_exported_function_has_the_options_too():
    x = np.full(2, -1.5, np.float32)
    exported = ua.export.to_jax(ua.function(lambda x: ua.log(x**x)).trace(x))
    assert np.isnan(exported(x)).all()


@pytest.mark.parametrize("wrap", [jax.jit, jax.vmap, lambda f: jax.jit(jax.vmap(f))])
def test_ops_still_run_inside_the_users_own_transform(wrap):
    def model(x):
        with ua.ImmediateContext("jax"):
            return ua.export.to_jax_array(ua.function(ua.exp)(ua.sin(x)))

    x = np.float32([0.5, 1.0])
    assert_close(wrap(model)(x), np.exp(np.sin(x)))


def test_an_option_that_xla_has_dropped_is_named(monkeypatch):
    expected = dict(options._ON_CPU)
    monkeypatch.setitem(options._ON_CPU, "xla_cpu_long_gone", True)
    with pytest.warns(UserWarning, match="no option xla_cpu_long_gone"):
        assert options._known_options.__wrapped__() == expected


@pytest.mark.parametrize(("sign", "angle"), [(1.0, 0.0), (-1.0, math.pi)])
def test_the_angle_of_two_constant_zeros(ua_mode, sign, angle):
    model = lambda x: ua.atan2(ua.imag(x), sign * ua.imag(x))
    assert_close(ua_mode.run(model, np.ones(2)), [angle] * 2)
