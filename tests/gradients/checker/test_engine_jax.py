"""`engine="jax"`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import unified_api as ua

X = np.array([0.5, -1.0, 2.0])


def sine(backward):
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (f(x), x), lambda x, g: (backward(g, x),))
    return f


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_custom_vjp(convert):
    right, wrong = sine(lambda g, x: g * jnp.cos(x)), sine(lambda g, x: 1.001 * g * jnp.cos(x))
    assert ua.gradient_report(right, convert(X), engine="jax", order=2)
    assert "1.001 times" in str(ua.gradient_report(wrong, convert(X), engine="jax"))
    assert not jax.config.jax_enable_x64


def test_float64_stays_float64():
    wrong = sine(lambda g, x: (1 + 1e-7) * g * jnp.cos(x))
    assert ua.gradient_report(wrong, X, engine="jax").verdict == "fail"


def test_complex_values_keys_and_integers():
    @jax.jit
    def f(z, index, key):
        return jnp.exp(z)[index] * jax.random.normal(key, dtype=jnp.float32), index + 1

    arguments = X + 1j * X[::-1], np.array([0, 0, 2]), jax.random.key(0)
    assert ua.gradient_report(f, *arguments, engine="jax", order=2)


def test_second_order():
    frozen = sine(lambda g, x: g * jax.lax.stop_gradient(jnp.cos(x)))
    report = ua.gradient_report(frozen, X, engine="jax", order=2)
    assert [each.order for each in report.findings] == [2]
    looped = lambda x: jax.lax.while_loop(lambda s: s[1] < 1, lambda s: (jnp.cos(s[0]), 1), (x, 0))
    report = ua.gradient_report(sine(lambda g, x: g * looped(x)[0]), X, engine="jax", order=2)
    assert "cannot be differentiated" in report.reasons[0]


def test_a_wrong_shape_fails():
    assert ua.gradient_report(sine(lambda g, x: g[:1]), X, engine="jax").verdict == "fail"


def test_a_probe_finds_the_nan_of_a_norm_at_zero():
    report = ua.gradient_report(jnp.linalg.norm, X, engine="jax", probe=True)
    assert report.findings[0].probe == "all zeros in x"
