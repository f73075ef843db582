"""Tests that we get right what XLA gets wrong at its default options.

The numbers are taken from the public bug reports.
"""

import math

import jax
import numpy as np
import pytest

import unified_api as ua
from unified_api.backends.jax import options
from unified_api.export import to_jax_array
from unified_api.testing import assert_close


def in_the_users_jit(model, *args):
    exported = ua.export.to_jax(ua.function(model).trace(*args))
    with jax.enable_x64(any(x.dtype == np.float64 for x in args)):
        return np.asarray(jax.jit(exported)(*args))


def op_by_op_in_the_users_jit(model, *args):
    with ua.ImmediateContext("jax"), jax.enable_x64(True):
        return np.asarray(jax.jit(lambda *xs: to_jax_array(ua.run(model, *xs)))(*args))


@pytest.fixture(params=[*ua.modes(), in_the_users_jit, op_by_op_in_the_users_jit])
def run(request):
    return getattr(request.param, "run", request.param)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sum_after_a_narrow_product(run, dtype):  # jax 39103
    points = np.zeros((20_000, 3), dtype)
    points[:, 0] = np.arange(20_000)
    found = run(lambda p: ua.sum((ua.eye(3, dtype=dtype) @ p.T) ** 2, axis=0), points)
    assert_close(found, points[:, 0] ** 2, rtol=0)


@pytest.mark.parametrize("size", [4096, 20_000])
@pytest.mark.parametrize("pick", [ua.max, ua.min])
def test_a_large_extremum_keeps_nan(run, pick, size):  # tensorflow 119990
    x = np.ones(size, np.float32)
    x[7] = np.nan
    assert math.isnan(run(pick, x).item())


def test_a_sum_of_products_at_rank_7(run):  # jax 40412
    x, y = np.random.default_rng(0).normal(size=(2, 3, 1, 2, 2, 8, 8, 8)).astype(np.float32)
    assert_close(run(lambda x, y: ua.sum(x * y, axis=3), x, y), (x * y).sum(3))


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
def test_a_formula_runs_as_it_is_written(run, model, x, expected):
    assert_close(run(model, np.full(2, x)), [expected] * 2, rtol=0)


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


def test_options_that_xla_has_dropped_change_no_result(monkeypatch):
    monkeypatch.setattr(options, "_CPU_OPTIONS", {"xla_cpu_long_gone": True})
    monkeypatch.setattr(options, "_known_options", options._known_options.__wrapped__)
    x = np.full(20_000, 200, np.float32)
    x[7] = np.nan
    found = ua.run(lambda x: (ua.max(x), ua.log(ua.exp(x[0]))), x, mode="jax-traced")
    assert_close(found, (math.nan, math.inf))


def test_an_update_from_a_shifted_slice_of_itself(run):  # xla 49176
    def shift(x):
        b = x + 1
        return b.at[1:].set(b[:-1])[None]

    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    assert_close(run(shift, x), (x + 1)[None, [0, 0, 1, 2]])


def test_a_bridged_function_has_the_options(ua_mode):
    x = np.ones(20_000, np.float32)
    x[7] = np.nan
    assert math.isnan(ua_mode.run(ua.from_jax(jax.numpy.max), x).item())


def test_a_mapped_export_is_defensive_too():
    x = np.ones((2, 20_000), np.float32)
    x[1, 7] = np.nan
    exported = ua.export.to_jax(ua.function(ua.max).trace(x[0]))
    assert_close(jax.jit(jax.vmap(exported))(x), [1, math.nan])


@pytest.mark.parametrize(("sign", "angle"), [(1.0, 0.0), (-1.0, math.pi)])
def test_the_angle_of_two_constant_zeros(run, sign, angle):
    model = lambda x: ua.atan2(ua.imag(x), sign * ua.imag(x))
    assert_close(run(model, np.ones(2)), [angle] * 2)
