"""Tests forward mode, and the Jacobians that are built on forward and reverse mode."""

import concurrent.futures
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import unified_api as ua
from unified_api import errors
from unified_api.gradients import jacobians
from unified_api.testing import assert_close

RNG = np.random.default_rng(0)
METHODS = ["auto", "forward", "reverse"]


def slope(f):
    return lambda x: ua.jvp(f, (x,), (ua.ones_like(x),))[1]


def peak_bytes(function, *args):
    tracemalloc.start()
    function(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_memory_does_not_grow_along_a_chain():
    def chain(x):
        for _ in range(200):
            x = ua.sin(x) * 1.01
        return x

    x = np.ones(20_000)
    assert peak_bytes(slope(chain), x) < 12 * x.nbytes


def test_a_loop_needs_no_bound(ua_mode):
    def root(a):
        unsettled = lambda x: ua.abs(x * x - a) > 1e-14
        return ua.while_loop(unsettled, lambda x: (x + a / x) / 2, 1.0)

    derivatives = lambda a: (slope(root)(a), slope(slope(root))(a), ua.jacobian(root)(a))
    assert_close(ua_mode.run(derivatives, np.float64(4)), (0.25, -1 / 32, 0.25))


@pytest.mark.parametrize("outer", [slope, ua.grad])
@pytest.mark.parametrize("inner", [slope, ua.grad])
def test_nested_derivatives_are_not_confused(ua_mode, outer, inner):
    # Siskind and Pearlmutter's example: d/dx [x * d/dy (x + y)] is 1, and confusion gives 2.
    f = lambda x: x * inner(lambda y: x + y)(x)
    g = lambda x: inner(lambda y: x * y * y)(x)
    assert_close(ua_mode.run(lambda x: (outer(f)(x), outer(g)(x)), np.float64(3)), (1.0, 12.0))


def model(xp, scan, cond, w, xs):
    def step(carry, x):
        h = xp.tanh(carry[0] @ w + x)
        h = cond(x[0] > 0, lambda: h * carry[1], lambda: xp.cos(x))
        return (h, carry[1] + h[0]), h * x

    (h, total), ys = scan(step, (xp.zeros(2), xp.ones(())), xs)
    return ys[1:] * total + h


@pytest.mark.slow
def test_control_flow_against_jax(ua_mode):
    args, ts = ([RNG.normal(size=(2, 2)), RNG.normal(size=(4, 2))] for _ in range(2))
    ours = lambda *args: model(ua, ua.scan, ua.cond, *args)
    theirs = lambda *args: model(jnp, jax.lax.scan, jax.lax.cond, *args)
    with jax.enable_x64(True):
        expected = jax.tree.map(np.asarray, jax.jvp(theirs, args, ts))
        hessian = np.asarray(jax.hessian(lambda *args: theirs(*args).sum())(*args))
    for f in (ours, ua.function(ours)):
        assert_close(ua_mode.run(lambda args, ts, f=f: ua.jvp(f, args, ts), args, ts), expected)
    for method in ("forward", "reverse"):
        found = ua_mode.run(ua.hessian(lambda *args: ours(*args).sum(), method=method), *args)
        assert_close(found, hessian)


def test_python_still_sees_the_values():
    def f(x):
        return x * x.item() if x > 0 else x

    assert slope(f)(ua.asarray(3.0)).item() == 3
    with pytest.raises(errors.GradientError, match="cut its gradient"):
        slope(np.asarray)(ua.ones(2))


def test_what_has_no_derivative_matters_only_if_it_reaches_a_result(ua_mode):
    opaque = ua.custom_op(np.cbrt)
    step = lambda carry, _: ((carry[0] * 2, opaque(carry[0])), None)
    last = lambda x: ua.scan(step, (x, x), length=2)[0]
    f = lambda x: ua.stop_gradient(opaque(x)) * last(x)[0]
    assert_close(ua_mode.run(slope(f), np.float64(8)), 8.0)
    with pytest.raises(errors.GradientError, match="cbrt"):
        ua_mode.run(slope(lambda x: ua.sin(last(x)[1])), np.float64(8))


def test_no_derivative_is_cut_in_silence(ua_mode):
    v = ua.Variable(0.0)
    through = lambda x: (v.assign(x), v * x)[1]
    for f in (through, ua.function(through)):
        with pytest.raises(errors.GradientError, match="assignment"):
            ua_mode.run(slope(f), np.float64(2))


def test_another_thread_is_noticed():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        f = lambda x: pool.submit(ua.sin, x).result() + x
        with pytest.raises(errors.GradientError, match="another thread"):
            slope(f)(ua.asarray(1.0))


def test_variables_as_arguments(ua_mode):
    v = ua.Variable([1.0, 2.0])
    f = lambda x: ua.jvp(lambda v, x, n: (v * v * x, n), (v, x, 3), (np.ones(2), 1.0, None))[1]
    assert_close(ua_mode.run(f, np.float64(3)), (np.array([7.0, 16.0]), None))


BACKWARDS = {
    "square": lambda g: g * g,
    "clip": lambda g: ua.clip(g, -1, 1),
    "guided": lambda g: ua.where(g > 0, g, 0),
    "normalized": lambda g: g / ua.abs(g),
    "offset": lambda g: g + 1,
    "cut": lambda g: ua.stop_gradient(g),
    "branch": lambda g: ua.cond(g > 0, ua.positive, ua.negative, g),
    "opaque": ua.custom_op(np.tanh, vjp=lambda g, x: g / np.cosh(x) ** 2),
    "compiled": ua.function(lambda g: ua.tanh(g)),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_a_backward_that_is_not_linear_has_no_forward_derivative(ua_mode, name):
    f = ua.custom_gradient(lambda x: (x * 2, BACKWARDS[name]))
    with pytest.raises(errors.GradientError, match="not linear"):
        ua_mode.run(slope(f), np.float64(1))
    assert_close(ua_mode.run(ua.jacobian(f), np.float64(1)), ua.grad(f)(1.0))


def test_a_linear_backward_serves_both_directions(ua_mode):
    @ua.custom_gradient
    def solve(a, b):
        x = ua.linalg.solve(ua.stop_gradient(a), ua.stop_gradient(b))
        back = lambda g: ua.linalg.solve(a.T, g) / 2 * 2
        return x, lambda g: (-ua.linalg.outer(back(g), x), back(g))

    args, ts = ((RNG.normal(size=(3, 3)), RNG.normal(size=3)) for _ in range(2))
    found = ua_mode.run(lambda args: ua.jvp(solve, args, ts), args)
    assert_close(found, ua.jvp(ua.linalg.solve, args, ts))


@pytest.mark.parametrize("solve", [ua.linalg.solve_triangular, lambda *xs: ua.linalg.lstsq(*xs)[0]])
def test_other_solves_are_linear_in_their_right_side(solve):
    a = np.array([[2.0, 1.0], [0.0, 4.0]])
    f = ua.custom_gradient(lambda x: (x @ np.linalg.inv(a), lambda g: solve(a, g)))
    assert_close(ua.jacobian(f, method="forward")(np.ones(2)), np.linalg.inv(a).T)


def test_unknown_sizes(tmp_path):
    f = lambda x: ua.scan(lambda c, x: (c * ua.sin(x), c), 1.0, ua.sort(x) / ua.mean(x))[1]
    x = RNG.normal(size=4)
    for g in (slope(f), ua.jacobian(f, method="forward"), ua.hessian(lambda x: ua.sum(f(x)))):
        ua.save(ua.function(g).trace(ua.TensorSpec((None,), ua.float64)), tmp_path / "g")
        assert_close(ua.load(tmp_path / "g")(x), g(x))


@pytest.mark.parametrize("method", METHODS)
def test_jacobians_of_trees_against_jax(ua_mode, method):
    f = lambda xp: lambda p, x: {"y": xp.tanh(p["w"] @ x) * p["b"], "z": [xp.sum(x * x), p["w"][0]]}
    args = {"b": np.float64(0.5), "w": RNG.normal(size=(4, 3))}, RNG.normal(size=3)
    with jax.enable_x64(True):
        expected = jax.tree.map(np.asarray, jax.jacrev(f(jnp), (0, 1))(*args))
    assert_close(ua_mode.run(ua.jacobian(f(ua), (0, 1), method), *args), expected)


def test_both_directions_agree_on_complex_and_mixed_dtypes():
    f = lambda z, x: (z * ua.conj(z) * z * x, ua.abs(z) * x, ua.astype(x, ua.float64), x > 0)
    args = RNG.normal(size=2) + 1j * RNG.normal(size=2), RNG.normal(size=2).astype(np.float32)
    forward, reverse = (ua.jacobian(f, (0, 1), method)(*args) for method in METHODS[1:])
    assert_close(forward, reverse, check_dtype=True)


@pytest.mark.parametrize("method", METHODS)
def test_an_infinite_slope_stays_in_its_own_entry(ua_mode, method):
    f = lambda x: ua.concat([ua.sqrt(x), ua.sum(ua.sqrt(x), keepdims=True)])
    found = ua_mode.run(ua.jacobian(f, method=method), np.array([0.0, 4.0]))
    assert found.tolist() == [[np.inf, 0], [0, 0.25], [np.inf, 0.25]]


@pytest.mark.parametrize("method", METHODS[1:])
def test_chunks_share_one_run(ua_mode, method, monkeypatch, capsys):
    monkeypatch.setattr(jacobians, "_CHUNK_BYTES", 3 * 7 * 8)
    generator = ua.random.Generator(0)
    f = lambda x: (ua.debug.print("ran"), ua.sin(x) * generator.normal(7))[1]
    x = RNG.normal(size=7)
    found = ua_mode.run(ua.jacobian(f, method=method), x)
    assert_close(found, np.diag(np.cos(x) * np.asarray(ua.random.Generator(0).normal(7))))
    assert capsys.readouterr().out == "ran\n"


@pytest.mark.parametrize("method", METHODS[1:])
def test_memory_is_bounded(method):
    f = lambda x: ua.sum(ua.sin(x[:, None] * x), 1)  # all rows at once would take 216 MB a tensor
    assert peak_bytes(ua.jacobian(f, method=method), np.ones(300)) < 100e6


def test_auto_goes_by_size_where_both_rules_exist():
    used = []
    backward = lambda g, x: (used.append("reverse"), g * 2)[1]
    jvp = lambda ts, x: (used.append("forward"), ts[0] * 2)[1]
    both = ua.custom_op(lambda x: x * 2, backward=backward, jvp=jvp)
    one = ua.custom_op(lambda x: x * 2, backward=backward)
    ua.jacobian(lambda x: ua.tile(both(x), 2))(np.ones(3))
    ua.jacobian(lambda x: both(x)[:2])(np.ones(3))
    ua.jacobian(lambda x: ua.tile(one(x), 2))(np.ones(3))
    assert used == ["forward", "reverse", "reverse"]
    with pytest.raises(errors.ArgumentError, match="'forward'"):
        ua.jacobian(both, method="fwd")


def test_a_backward_that_cannot_be_mapped_loops():
    f = ua.custom_gradient(lambda x: (x * 2, lambda g: np.asarray(g) * 2))
    assert_close(ua.jacobian(f)(np.ones(3)), 2 * np.eye(3))


def gamma_ops(rule):
    """`gammaln` as a custom op, whose rules call more of them."""

    def polygamma(n):
        kernel = lambda x: scipy.special.polygamma(n, x) if n >= 0 else scipy.special.gammaln(x)
        rules = {
            "backward": lambda g, x: g * polygamma(n + 1)(x),
            "jvp": lambda ts, x: ts[0] * polygamma(n + 1)(x),
        }
        return ua.custom_op(kernel, **{rule: rules[rule]})

    return polygamma(-1)


@pytest.mark.parametrize("rule", ["backward", "jvp"])
def test_one_rule_in_our_ops_gives_a_custom_op_every_derivative(ua_mode, rule):
    gammaln, x = gamma_ops(rule), np.array([0.5, 3.0])
    derivatives = [
        ua.grad(gammaln),
        slope(gammaln),
        slope(ua.grad(gammaln)),
        ua.grad(ua.grad(gammaln)),
    ]
    found = ua_mode.run(lambda x: [ua.vmap(f)(x) for f in derivatives], x)
    assert_close(found, [scipy.special.polygamma(n, x) for n in (0, 0, 1, 1)])


def test_rules_get_options_outputs_and_tuples(ua_mode):
    def backward(gs, z, w, *, power, outputs):
        return gs[0] * ua.conj(power * outputs[0] / z) + gs[1] * w, ua.real(gs[1] * ua.conj(z))

    infer = lambda z, w, power: (z, z)
    op = ua.custom_op(lambda z, w, power: (z**power, z * w), infer=infer, backward=backward)
    args = np.array([1 + 2j, 0.5j]), np.array([2.0, 3.0])
    f = lambda z, w: op(z, w, power=3)
    assert ua.check_gradients(f, *args, mode=ua_mode, order=2, forward=True).verdict == "pass"


def test_a_backward_compiles():
    op = ua.custom_op(np.sinh, jax=jnp.sinh, backward=lambda g, x: g * ua.cosh(x))
    assert "callback" not in ua.export.to_stablehlo(ua.function(ua.grad(op)).trace(np.float32(1)))
    opaque = ua.custom_op(np.sinh, jax=jnp.sinh, vjp=lambda g, x: g * np.cosh(x))
    with pytest.raises(errors.BackendError, match="backward="):
        ua.export.to_stablehlo(ua.function(ua.grad(opaque)).trace(np.float32(1)))


@pytest.mark.parametrize(
    ("rules", "error", "text"),
    [
        ({"backward": lambda g, x: (g, g)}, errors.GradientError, "2 values for 1 argument"),
        ({"backward": lambda g, x: g[:1]}, errors.ShapeError, r"shape \(1,\) for argument 0"),
        ({"jvp": lambda ts, x: ts[0] ** 2}, errors.GradientError, "not linear"),
        ({"backward": np.add, "vjp": np.add}, errors.ArgumentError, "pass only one"),
    ],
)
def test_bad_rules(rules, error, text):
    with pytest.raises(error, match=text):
        ua.grad(lambda x: ua.sum(ua.custom_op(np.sin, **rules)(x)))(np.ones(2))
