"""Tests our ops inside a user's own JAX code, and under the user's JAX settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import unified_api as ua
from unified_api.export import to_jax, to_jax_array, to_stablehlo
from unified_api.testing import assert_close

X = np.float32([1, 2, 3])


def stopped(x):
    return ua.sum(ua.stop_gradient(x) * x)


@pytest.mark.parametrize("ours", [stopped, ua.function(stopped)])
@pytest.mark.parametrize("around", [lambda f: f, jax.jit])
def test_jax_does_not_differentiate_our_ops(ours, around):
    with ua.ImmediateContext("jax"):
        f = around(lambda x: to_jax_array(ours(x)))
        assert f(jnp.asarray(X)) == 14
        with pytest.raises(ua.errors.GradientError, match="to_jax"):
            jax.grad(f)(X)


def test_no_tracer_is_cached():
    table = np.ones(2001, np.float32)
    compiled = ua.function(lambda x: ua.sum(x[0] * table))
    model = lambda x: ua.sum(ua.asarray(x)[2:] * 1.625) + compiled(x)
    with ua.ImmediateContext(type(ua.ImmediateContext("jax").backend)()):
        assert jax.jit(lambda x: to_jax_array(model(x)))(X) == model(X).item() == 2005.875


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("setting", "size"),
    [
        (lambda: jax.numpy_rank_promotion("raise"), 4099),
        (lambda: jax.numpy_dtype_promotion("strict"), 4100),
        (jax.disable_jit, 4101),
    ],
)
def test_a_users_settings(setting, size):
    def model(x):
        nothing = ua.scan(lambda c, e: (c + e, None), 0.0, ua.zeros(0))[0]
        return ua.max(x + np.zeros((1, 1, size))), ua.sqrt(x[0, :2] + 1j), nothing

    x = np.ones((1, size))
    x[0, 9] = np.nan
    with setting():
        results = [ua.run(model, x, mode=mode) for mode in ("jax-eager", "jax-traced")]
        with jax.enable_x64(True):
            results.append(to_jax(ua.function(model).trace(x))(x))
    assert_close(results, [model(x)] * 3)


@pytest.mark.slow
def test_an_export_for_another_platform():
    graph = ua.function(lambda x: stopped(x) + ua.linalg.det(x * ua.eye(3))).trace(X)
    gradient = jax.jit(jax.grad(to_jax(graph)))
    assert jax.export.export(gradient, platforms=["cuda"])(X).platforms == ("cuda",)
    assert_close(gradient(X), X + 6 / X)


def test_stablehlo_names_no_file():
    text = to_stablehlo(ua.function(stopped).trace(X))
    assert "stablehlo.multiply" in text and ".py" not in text


def test_a_check_inside_the_users_jit_names_the_way_out():
    pick = ua.function(lambda x, i: x[i], backend="jax")
    with pytest.raises(ua.errors.BackendError, match="to_jax"):
        jax.jit(lambda i: to_jax_array(pick(X, i)))(np.int32(1))
