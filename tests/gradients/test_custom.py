"""Tests ops and gradients that users define with `custom_op` and `custom_gradient`."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import unified_api as ua
from unified_api.testing import assert_close

X = np.array([0.5, 1.5])


@ua.custom_gradient
def exp(x):
    y = ua.exp(x)
    return y, lambda g: g * y


@ua.custom_gradient
def recursive_exp(x):
    return ua.exp(x), lambda g: g * recursive_exp(x)


@pytest.mark.parametrize("f", [exp, recursive_exp])
@pytest.mark.parametrize("wrap", [lambda f: f, ua.function])
@pytest.mark.parametrize("outer", [lambda f: f, ua.function])
def test_higher_orders(f, wrap, outer):
    third = ua.grad(ua.grad(ua.grad(wrap(lambda x: f(2 * x)))))
    assert_close(outer(third)(np.float64(0.5)), 8 * np.e)


def test_the_backward_may_close_over_anything():
    calls = []

    def model(x, scale):
        @ua.custom_gradient
        def scaled(x):
            unused_by_forward = ua.cos(x)
            return x, lambda g: (calls.append(1), g * scale * unused_by_forward)[1]

        return ua.sum(scaled(x))

    fast = ua.function(model)
    fast(X, np.float64(3))
    assert not calls
    for scale in (3.0, 4.0):
        assert_close(ua.grad(fast)(X, np.float64(scale)), scale * np.cos(X))
        assert_close(ua.function(ua.grad(fast))(X, np.float64(scale)), scale * np.cos(X))


@pytest.mark.parametrize("wrap", [lambda f: f, ua.function])
def test_a_watched_capture_raises(ua_mode, wrap):
    def model(w, x):
        return ua.custom_gradient(lambda x: (x * w, lambda g: g * w))(x)

    assert ua_mode.run(ua.grad(wrap(model), 1), np.float64(2), np.float64(3)) == 2
    with pytest.raises(ValueError, match="captured"):
        ua_mode.run(ua.grad(wrap(model)), np.float64(2), np.float64(3))


def test_custom_gradient_over_trees(ua_mode):
    @ua.custom_gradient
    def f(p, n):
        return (p["a"] + p["b"], p["a"]), lambda g: ({"b": 3 * g[0], "a": g[0] + g[1]}, None)

    found = ua_mode.run(ua.grad(lambda p: ua.sum(f(p, 2)[0])), {"a": X, "b": np.float64(1)})
    assert_close(found, {"a": [1, 1], "b": 6})


@pytest.mark.parametrize(
    ("backward", "words"), [(lambda g: (g, g), "2 gradients for 1"), (lambda g: g[:1], "shape")]
)
def test_a_wrong_backward_is_named(ua_mode, backward, words):
    wrong = ua.custom_gradient(lambda x: (x, backward))
    with pytest.raises(ValueError, match=words):
        ua_mode.run(ua.grad(lambda x: ua.sum(wrong(x))), X)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_custom_op(ua_mode, dtype):
    product = ua.custom_op(np.multiply, vjp=lambda g, a, b: (g * b.conj(), g * a.conj()))
    a, b = (np.outer(X, X) / 3 * (1 + (1j if dtype == "c16" else 0))).astype(dtype), X.astype(dtype)
    both = lambda f: ua.value_and_grad(lambda a, b: ua.sum(ua.abs(f(f(a, b), 2.0))), (0, 1))
    assert_close(ua_mode.run(both(product), a, b), both(ua.multiply)(a, b), check_dtype=True)


def test_several_outputs_and_attributes(ua_mode):
    def vjp(g, x, *, powers, outputs):
        return (sum(c * p * y / x for c, p, y in zip(g, powers, outputs)),)

    op = ua.custom_op(
        lambda x, powers: tuple(x**p for p in powers), vjp, lambda x, powers: (x,) * len(powers)
    )
    f = lambda x: ua.sum(op(x, powers=[2, 3])[1] + op(x, powers=[4])[0])
    assert_close(ua_mode.run(ua.grad(f), X), 3 * X**2 + 4 * X**3)


def test_python_numbers_as_operands(ua_mode):
    pick = ua.custom_op(lambda x, i, k: x[i] * k, infer=lambda x, i, k: x.with_shape(()))
    found = ua_mode.run(lambda x: [pick(x, 1, 0.5), ua.custom_op(np.power)(x, 2)], np.float32(X))
    assert_close(found, [np.float32(0.75), np.float32(X**2)], check_dtype=True)


def test_a_native_kernel_is_used_under_jax(ua_mode):
    op = ua.custom_op(np.zeros_like, jax=jnp.ones_like)
    assert_close(ua_mode.run(op, X), np.full(2, ua_mode.backend == "jax", float))


def test_large_arrays_cross_a_callback(ua_mode):
    x = np.linspace(1, 2, 500_000)
    op = ua.custom_op(scipy.special.gammaln, lambda g, x: (g * scipy.special.digamma(x),))
    assert_close(
        ua_mode.run(ua.grad(lambda x: ua.sum(op(x * 2))), x), 2 * scipy.special.digamma(2 * x)
    )


def fail(x):
    raise KeyError("mine")


def scribble(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("kernel", "error", "words"),
    [
        (fail, KeyError, "mine"),
        (scribble, ValueError, "read-only"),
        (np.sum, ValueError, "infer"),
        (np.isnan, TypeError, "infer"),
    ],
)
def test_a_kernel_that_misbehaves(ua_mode, kernel, error, words):
    with pytest.raises(error, match=words):
        ua_mode.run(ua.custom_op(kernel), X)


def test_an_opaque_vjp_has_no_gradient(ua_mode):
    op = ua.custom_op(np.sin, lambda g, x: (g * np.cos(x),))
    with pytest.raises(ValueError, match="vjp of custom op 'sin'"):
        ua_mode.run(ua.grad(ua.grad(op)), np.float64(1))


def test_a_kernel_cannot_read_a_trained_variable_from_its_closure(ua_mode):
    w = ua.Variable(3.0)
    op = ua.custom_op(lambda x: x * np.asarray(w), vjp=lambda g, x: g * np.asarray(w))
    with pytest.raises(ua.errors.GradientError, match="Pass the variable to the op"):
        ua_mode.run(ua.grad(lambda w: op(ua.asarray(2.0)) + w), w)
    w.trainable = False
    assert ua_mode.run(ua.grad(op), np.float64(2)).item() == 3
