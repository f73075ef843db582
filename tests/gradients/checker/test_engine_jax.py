"""Tests the checker on functions that are written in JAX."""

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


@pytest.mark.sampled(2)
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_custom_vjp(convert):
    right, wrong = sine(lambda g, x: g * jnp.cos(x)), sine(lambda g, x: 1.001 * g * jnp.cos(x))
    assert ua.gradient_report(right, convert(X), engine="jax", order=2)
    assert "1.001 times" in str(ua.gradient_report(wrong, convert(X), engine="jax"))
    assert not jax.config.jax_enable_x64


def test_float64_stays_float64():
    wrong = sine(lambda g, x: (1 + 1e-7) * g * jnp.cos(x))
    assert ua.gradient_report(wrong, X, engine="jax").verdict == "fail"


@pytest.mark.slow
def test_complex_values_keys_and_integers():
    @jax.jit
    def f(z, index, key):
        return jnp.exp(z)[index] * jax.random.normal(key, dtype=jnp.float32), index + 1

    arguments = X + 1j * X[::-1], np.array([0, 0, 2]), jax.random.key(0)
    assert ua.gradient_report(f, *arguments, engine="jax", order=2)


@pytest.mark.slow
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


def slow(*values):
    return [pytest.param(each, marks=pytest.mark.slow) for each in values]


def report_on(f, *args, **options):
    return ua.gradient_report(f, *args, engine="jax", **options)


@jax.tree_util.register_pytree_with_keys_class
class Layer:
    def __init__(self, w, f):
        self.w, self.f = w, f

    def __call__(self, x):
        return self.f(self.w) * x

    def tree_flatten_with_keys(self):
        return [(jax.tree_util.GetAttrKey("w"), self.w)], self.f

    @classmethod
    def tree_unflatten(cls, f, children):
        return cls(*children, f)


@pytest.mark.slow
def test_a_registered_class_is_opened():
    right, wrong = (
        Layer(jnp.asarray(X), sine(lambda g, x, s=s: s * g * jnp.cos(x))) for s in (1, -1)
    )
    apply = lambda layers, x: layers["a"](x)
    assert report_on(right, X) and report_on(apply, {"a": right}, X)
    assert [each.argument for each in report_on(wrong, X).findings] == ["self.w"]
    assert report_on(apply, {"a": wrong}, X).findings[0].argument == "layers['a'].w"
    assert report_on(wrong, X, argnums=0).unmoved == ("self.w",)
    assert report_on(lambda x: Layer(2 * x, None), X)


def test_a_model_that_is_closed_over_is_named():
    layer = Layer(jnp.asarray(X), jnp.sin)
    assert report_on(lambda x: layer(x), X).unmoved == ("layer.w",)


@jax.custom_vjp
def wrong_backward(x):
    return jnp.tanh(x)


wrong_backward.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g / jnp.cosh(x),))


@jax.custom_jvp
def wrong_forward(x):
    return jnp.tanh(x)


wrong_forward.defjvps(lambda t, y, x: t * (1 - y))

AROUND = {
    "plain": lambda op: op,
    "jit": jax.jit,
    "vmap": jax.vmap,
    "remat": jax.checkpoint,
    "scan": lambda op: lambda x: jax.lax.scan(lambda c, y: (op(c + y), c), x[0], x)[0],
    "cond": lambda op: lambda x: jax.lax.cond(x[0] > 0, op, jnp.cos, x),
}


@pytest.mark.parametrize("around", ["jit", *slow("plain", "vmap", "remat", "scan", "cond")])
@pytest.mark.parametrize("op", [wrong_backward, wrong_forward], ids=["vjp", "jvp"])
def test_the_custom_rule_at_fault_is_named(op, around):
    inner = jax.jit(AROUND[around](op))
    finding = report_on(lambda x: jax.nn.softplus(inner(2 * x)), X).findings[0]
    line = op.__wrapped__.__code__.co_firstlineno
    assert (finding.op, finding.location) == (op.__name__, f"{__file__}:{line}")


def test_the_op_is_unknown_in_a_function_that_cannot_be_traced():
    report = report_on(lambda x: wrong_backward(x) if x[0] > 0 else x, X)
    assert report.verdict == "fail" and "the op at fault is unknown" in str(report)


def test_forward_rules():
    assert report_on(jnp.tanh, X, forward=True)
    assert (
        "no forward rule"
        in report_on(sine(lambda g, x: g * jnp.cos(x)), X, forward=True).reasons[0]
    )


MATRIX = np.array([[2.0, 0.5, 0.1], [0.5, 3.0, -0.4], [0.1, -0.4, 1.5]])


@pytest.mark.slow
def test_a_function_with_only_a_forward_rule_is_checked_by_it():
    report = report_on(jax.jit(jax.scipy.linalg.polar), MATRIX + np.tri(3))
    assert report and "forward rule was checked" in report.notes[0]
    loop = lambda x: jax.lax.while_loop(lambda y: y.max() > 0.9, wrong_forward, x)
    assert report_on(loop, X).findings[0].forward


@pytest.mark.slow
def test_a_matrix_that_is_read_by_one_triangle_gets_a_hint():
    @jax.custom_jvp
    def square(a):
        return (jnp.tril(a) + jnp.tril(a, -1).T) ** 2

    square.defjvps(lambda tangent, _, a: 2 * a * tangent)
    assert "constraints='symmetric'" in str(report_on(square, MATRIX))
    assert report_on(square, MATRIX, constraints="symmetric")
    assert "constraints" not in str(report_on(wrong_backward, MATRIX))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("around", ["plain", "scan", "cond"])
def test_a_cast_within_f_sets_the_resolution(dtype, around):
    noise = lambda: jax.random.uniform(jax.random.key(0), dtype=dtype)
    narrowed = lambda op: lambda x: AROUND[around](op)(x.astype(dtype) + noise()).astype(x.dtype)
    report = report_on(narrowed(jnp.sin), X, forward=True)
    assert report and report.resolution > 1e-4, report
    assert report_on(narrowed(sine(lambda g, x: 2 * g * jnp.cos(x))), X).verdict == "fail"


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.sin(x.astype(jnp.float32)),
        lambda x: jnp.sin(x) * jax.random.normal(jax.random.key(0), x.shape),
        lambda x: jax.lax.mul(jnp.sin(x), np.ones(3, np.float32)),
    ],
    ids=["casts", "draws", "refuses"],
)
def test_float32_is_measured_in_float64_whatever_f_does_with_float64(f):
    report = report_on(f, X.astype(np.float32))
    assert report and report.resolution < 5e-5, report


def guarded_norm(guard):
    norm = jax.custom_jvp(lambda x: jnp.abs(x))
    primal = lambda x: jnp.where(x == 0, guard, jnp.abs(x))
    norm.defjvp(lambda xs, ts: (primal(xs[0]), jnp.sign(xs[0]) * ts[0]))
    return norm


@pytest.mark.slow
def test_a_probe_finds_a_rule_whose_value_differs_only_at_zeros():
    assert report_on(guarded_norm(1.0), X) and report_on(guarded_norm(0.0), X, probe=True)
    finding = report_on(guarded_norm(1.0), X, probe=True).findings[0]
    assert finding.probe == "one zero in x" and "other values" in finding.problem


@pytest.mark.slow
def test_the_value_of_a_forward_rule_is_checked():
    once = lambda op: (
        lambda x: jax.lax.while_loop(lambda s: s[1] < 1, lambda s: (op(s[0]), 1), (x, 0))
    )
    assert "other values" in str(report_on(jax.jit(once(guarded_norm(1.0))), X, probe=True))
