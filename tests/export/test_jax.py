"""Tests the export of graphs with `to_jax` and `to_stablehlo`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

import unified_api as ua
from unified_api.export import to_jax, to_jax_array, to_stablehlo
from unified_api.testing import assert_close

X = np.array([[0.5, -1.0, 2.0], [0.25, 3.0, -0.5]])
SCALE = ua.asarray(1 / 3)
ROWS = ua.TensorSpec((None, 3), ua.float64)


def traced(f, *args):
    return ua.function(f).trace(*args)


def model(x):
    picked = ua.take_along_axis(x, ua.argmax(x, axis=1, keepdims=True), axis=1)
    step = lambda c, row: (ua.cond(c > 0, ua.sin, ua.cos, c) + row[0], None)
    return ua.scan(step, ua.mean(picked**2) * ua.astype(SCALE, x.dtype), ua.tanh(x))[0]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_under_jit_vmap_and_grad(dtype, x64):
    x = X.astype(dtype)
    f = to_jax(traced(model, ROWS.with_dtype(dtype)))
    expected = [ua.value_and_grad(model)(each) for each in (x, -x)]
    with jax.enable_x64(x64):
        both = jax.jit(jax.value_and_grad(f))
        batched = jax.vmap(both)(np.stack([x, -x]))
        assert_close(f(x[:1]), model(ua.asarray(x[:1])))
    assert batched[0].dtype == (dtype if x64 else np.float32)
    assert_close([(batched[0][i], batched[1][i]) for i in range(2)], expected)


@ua.custom_gradient
def clipped(x):
    return x, lambda g: ua.minimum(g, 1.0)


cube = ua.custom_op(lambda x: x**3, vjp=lambda g, x: (3 * g * x**2,), name="cube")


@pytest.mark.parametrize(
    ("f", "at", "slope"),
    [
        (lambda x: 5 * clipped(x), 2.0, 1.0),
        (lambda x: x * ua.stop_gradient(x), 3.0, 3.0),
        (ua.abs, 0.0, 0.0),
        (lambda p: ua.where(p > 0, p * ua.log(p), 0), 0.0, 0.0),
        (lambda x: (x, ua.sqrt(x)), 0.0, 1.0),  # the unused result has an infinite slope
        (cube, 2.0, 12.0),
    ],
)
def test_the_gradients_are_ours(f, at, slope):
    exported = to_jax(traced(f, np.float32(at)))
    assert jax.jit(jax.grad(lambda x: jax.tree.leaves(exported(x))[0]))(at) == slope


def test_second_order_and_complex():
    f = to_jax(traced(lambda x: x**3, np.float32(0)))
    assert jax.grad(jax.grad(f))(2.0) == 12
    g = to_jax(traced(lambda z: ua.real(ua.exp(z)), np.complex64(0)))
    assert_close(jax.grad(g)(1j), jax.grad(lambda z: jnp.exp(z).real)(1j))


def test_only_the_wanted_arguments_need_gradients():
    opaque = ua.custom_op(np.negative)
    f = to_jax(traced(lambda x, y, n: x * opaque(y) * n, np.float32(0), np.float32(0), np.int32(0)))
    assert jax.grad(f)(1.0, 2.0, 3) == -6
    with pytest.raises(ua.errors.GradientError, match="negative"):
        jax.grad(f, 1)(1.0, 2.0, 3)


def test_trees_and_wrong_arguments():
    x = np.float32([1, 2])
    f = to_jax(traced(lambda p: {"z": p["b"] - p["a"], "tag": None}, {"b": x, "a": x}))
    assert_close(
        jax.jit(f)({"a": x, "b": ua.export.to_jax_array(3 * x)}), {"z": 2 * x, "tag": None}
    )
    with pytest.raises(ua.errors.ShapeError):
        f({"a": x, "b": x[:1]})
    with pytest.raises(ua.errors.DTypeError):
        f({"a": x, "b": np.int32([1, 2])})


def test_a_failed_check_of_floats_raises_or_under_jit_gives_nan():
    f = to_jax(traced(lambda x, i: x[i], X, np.int64(0)))
    slope = jax.grad(lambda x, i: f(x, i).sum())
    assert_close(jax.jit(f)(X, 1), X[1])
    for g in (f, slope):
        assert np.isnan(jax.jit(g)(X, 7)).all()
        with pytest.raises(ua.errors.IndexingError, match="7"):
            g(X, 7)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("table", [np.int32([4, 5, 6]), np.array([False, True, True])], ids=str)
def test_a_failed_check_of_other_results_always_raises(table, x64):
    f = to_jax(traced(lambda i: ua.asarray(table)[i], np.int32(0)))
    good, bad = np.int32([2, 0]), np.int32([2, 7])
    with jax.enable_x64(x64):
        for g in (jax.vmap(f), jax.jit(jax.vmap(f)), lambda i: jax.lax.map(f, i)):
            assert g(good).tolist() == table[good].tolist()
            with pytest.raises((IndexError, jax.errors.JaxRuntimeError, ValueError), match="7 is"):
                g(bad).block_until_ready()


def test_a_serialized_module_cannot_raise_so_it_marks_its_integers():
    f = to_jax(traced(lambda i: ua.arange(3, dtype=ua.int32)[i], np.int32(0)))
    call = jax.export.export(jax.jit(f))(np.int32(0)).call
    assert [call(np.int32(i)) for i in (2, 7)] == [2, np.iinfo(np.int32).min]


def test_a_value_that_does_not_fit_in_32_bits():
    big, f = 5_000_000_000, to_jax(traced(lambda n: n * n, np.int64(0)))
    for argument in (big, np.int64(big), ua.asarray(big), 100_000):
        with pytest.raises(ua.errors.ArgumentError, match="enable_x64"):
            f(argument)
    assert jax.jit(f)(-1000) == 10**6
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="enable_x64"):
        jax.jit(f)(100_000).block_until_ready()
    with pytest.raises(ua.errors.ArgumentError, match="enable_x64"):
        to_jax(traced(ua.log, np.float64(0)))(1e300)
    with jax.enable_x64(True):
        assert f(100_000) == 10**10


@pytest.mark.parametrize(("dtype", "number"), [(np.int8, 300), (np.uint32, -1)])
def test_a_traced_python_integer_must_fit_its_parameter(dtype, number):
    f = jax.jit(to_jax(traced(lambda n: n * 1.0, dtype(0))))
    assert f(100) == 100 and np.isnan(f(number))


def test_variables_are_frozen_or_explicit():
    w, rng = ua.Variable(2.0), ua.random.Generator(0)
    frozen = to_jax(traced(lambda x: w * x, np.float64(0)))
    w.assign(5.0)
    assert frozen(1.0) == 2
    graph = traced(lambda x: w * x + rng.uniform(()), np.float64(0))
    with pytest.raises(ValueError, match="stateful=True"):
        to_jax(graph)
    f, state = to_jax(graph, stateful=True), list(map(to_jax_array, graph.variables))
    with pytest.raises(ValueError, match="enable_x64"):
        f(state, 1.0)
    with jax.enable_x64(True):
        first, state = f(state, 1.0)
        second, _ = f(state, 1.0)
        assert jax.grad(lambda w: f((w, state[1]), 3.0)[0])(state[0]) == 3
    assert_close([first, second], [graph(1.0), graph(1.0)])


def parsed(text):
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        assert module.operation.verify()
        return str(ir.SymbolTable(module.operation)["main"].type)


def test_stablehlo_parses_and_runs():
    weights = np.linspace(0, 1, 3 * 500).reshape(3, 500)  # large constants must be in the text
    graph = traced(lambda x, unused: model(x) + ua.sum(x @ weights), ROWS, np.int8(0))
    text = to_stablehlo(graph, X, ua.TensorSpec((), ua.int8))
    assert parsed(text) == "(tensor<2x3xf64>, tensor<i8>) -> tensor<f64>"
    device = jax.devices()[0]
    with jax.enable_x64(True):
        executable = device.client.compile_and_load(text, [device])
        (y,) = executable.execute([jnp.asarray(X), jnp.int8(0)])
    assert_close(y, graph(X, 0))


def test_what_stablehlo_cannot_hold():
    with pytest.raises(ua.errors.ShapeError, match="every size is needed"):
        to_stablehlo(traced(model, ROWS))
    with pytest.raises(ua.errors.BackendError, match="'cube' is Python code"):
        to_stablehlo(traced(lambda x: ua.cond(x[0, 0] > 0, cube, ua.exp, x), X))
    native = ua.custom_op(np.sin, jax=jnp.sin)
    assert "stablehlo.sine" in to_stablehlo(traced(native, X))


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
def test_forward_mode_and_its_mixtures_with_reverse(jit, x64):
    x = np.float32([0.5, -1.0])
    write = lambda xp: lambda x: xp.sum(xp.sin(x) * x[::-1] ** 2)
    ours, theirs = to_jax(traced(write(ua), x)), write(jnp)
    transforms = [
        lambda f: lambda x: jax.jvp(f, (x,), (x + 1,)),
        lambda f: lambda x: jax.linearize(f, x)[1](x + 1),
        jax.hessian,
        lambda f: jax.jacrev(jax.jacfwd(f)),
        lambda f: jax.jacfwd(jax.jacfwd(f)),
        lambda f: jax.grad(lambda x: jax.vmap(f, 1)(jnp.outer(x, x)).sum()),
        lambda f: jax.grad(
            lambda x: jax.lax.scan(lambda c, _: (c * f(c), f(c)), x, length=2)[1][1]
        ),
        lambda f: jax.grad(jax.checkpoint(f)),
    ]
    with jax.enable_x64(x64):
        for transform in transforms:
            assert_close(jit(transform(ours))(x), transform(theirs)(x))


def test_the_forward_derivatives_are_ours():
    twice = ua.custom_op(np.square, jvp=lambda ts, x: 4 * x * ts[0])
    f = to_jax(
        traced(lambda x, n: (twice(x) * ua.stop_gradient(x), n + 1), *map(np.asarray, (0.0, 0)))
    )
    _, (slope, none) = jax.jvp(lambda x: f(x, 2), (3.0,), (1.0,))
    assert (slope, none.dtype) == (36, jax.dtypes.float0)
    with pytest.raises(ua.errors.GradientError, match="cube"):
        jax.jvp(to_jax(traced(cube, np.float32(0))), (1.0,), (1.0,))
