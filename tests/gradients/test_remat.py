"""Tests that `remat` saves memory and changes nothing else."""

import numpy as np
import pytest

import unified_api as ua
from tests.gradients.test_forward import peak_bytes, slope
from unified_api import errors
from unified_api.backends.jax.options import exact_jit
from unified_api.testing import assert_close

X = np.random.default_rng(0).normal(size=(3, 4))


def network(wrap):
    generator, calls, w = ua.random.Generator(0), ua.Variable(0), ua.Variable(np.eye(4) + 0.1)
    twice = ua.custom_gradient(lambda x: (x * x, lambda g: 2 * g * x))

    @wrap
    def block(x, *, scale):
        calls.assign_add(1)
        ua.debug.print("ran")
        inner = wrap(lambda h: ua.cond(h[0, 0] > 0, twice, ua.function(ua.sin), h))
        return {"h": inner(ua.nn.dropout(ua.tanh(x @ w), 0.25, generator)) * scale, "kind": "block"}

    def loss(x):
        step = lambda h, _: (block(h, scale=x[0, 0])["h"] + x, None)
        return ua.sum(ua.scan(step, block(x, scale=2.0)["h"], length=2)[0] ** 2)

    return loss, calls, w


def with_tape(loss, w):
    def run(x):
        with ua.GradientTape() as tape:
            y = loss(x)
        return tape.gradient(y, w)

    return run


USES = {
    "value": lambda loss, w: loss,
    "grad": lambda loss, w: ua.value_and_grad(loss),
    "tape": with_tape,
    "compiled": lambda loss, w: ua.grad(ua.function(loss)),
    "second": lambda loss, w: ua.grad(lambda x: ua.sum(ua.grad(loss)(x) ** 2)),
    "forward": lambda loss, w: slope(ua.grad(loss)),
    "reverse of forward": lambda loss, w: ua.grad(slope(loss)),
    "hessian": lambda loss, w: ua.hessian(loss),
    "jacobian": lambda loss, w: ua.jacobian(loss, method="forward"),
    "vmap": lambda loss, w: lambda x: ua.vmap(ua.grad(loss))(ua.stack([x, -x])),
    "grad of vmap": lambda loss, w: ua.grad(lambda x: ua.vmap(loss)(ua.stack([x, -x])).sum()),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("use", USES)
def test_values_draws_and_effects_are_those_without_it(ua_mode, use, capsys):
    results = []
    for wrap in (ua.remat, lambda f: f):
        loss, calls, w = network(wrap)
        found = ua_mode.run(USES[use](loss, w), X)
        results.append((found, calls.value, capsys.readouterr().out))
    assert_close(*results)
    assert results[0][2] == "ran\n" * 3


def test_immediately_it_is_plain_python():
    sides = []

    @ua.remat
    def f(x):
        sides.append(ua.sin(x))
        return sides[0] ** 2 if sides[0] > 0 else x

    with ua.GradientTape(persistent=True) as tape:
        tape.watch(x := ua.asarray(1.0))
        y = f(x) + sides[0]
    assert_close(tape.gradient(y, [x, sides[0]]), [np.sin(2) + np.cos(1), 2 * np.sin(1) + 1])
    assert_close(tape.gradient(y, x), np.sin(2) + np.cos(1))
    assert len(sides) == 1
    with pytest.raises(errors.GradientError, match="cut its gradient"):
        ua.grad(ua.remat(lambda x: np.asarray(x + 1)))(1.0)


def chain(wrap, layer=ua.sin):
    def block(x):
        for _ in range(8):
            x = layer(x)
        return x

    def loss(x):
        for _ in range(8):
            x = wrap(block)(x)
        return ua.sum(x)

    return loss


@pytest.mark.parametrize(
    "how", [ua.grad, lambda f: ua.function(ua.grad(f)), lambda f: ua.grad(ua.function(f))]
)
def test_it_saves_memory_on_numpy(how):
    x, peaks = np.ones(100_000), []
    with ua.ImmediateContext("numpy"):
        for wrap in (ua.remat, lambda f: f):
            peaks.append(peak_bytes(how(chain(wrap)), x))
    assert peaks[0] < 0.4 * peaks[1]


@pytest.mark.slow
def test_it_saves_memory_on_xla():
    def temporary_bytes(wrap):
        x = np.ones((64, 64), np.float32)
        loss = chain(wrap, lambda h: ua.sin(h @ x))  # XLA would fuse sines alone, and keep nothing
        function = ua.export.to_jax(ua.function(ua.grad(loss)).trace(x))
        compiled = exact_jit(function).outermost.lower(x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(ua.remat) < 0.4 * temporary_bytes(lambda f: f)


def test_a_scan_keeps_costly_values_unless_its_step_is_under_remat():
    def calls(wrap):
        count = []
        op = ua.custom_op(lambda x: (count.append(1), x * 2)[1], backward=lambda g, x: g * 2)
        step = wrap(lambda c, _: (ua.sin(op(c)), None))
        ua.function(ua.value_and_grad(lambda x: ua.scan(step, x, length=5)[0]))(np.float64(1))
        return len(count)

    assert (calls(lambda f: f), calls(ua.remat)) == (5, 10)


def test_files_and_unknown_sizes(tmp_path):
    loss = lambda x: ua.sum(ua.remat(lambda x: ua.sin(ua.reshape(x, -1)) / ua.mean(x))(x) ** 2)
    for f, use in ((ua.grad(loss), lambda g: g), (loss, ua.grad)):
        ua.save(ua.function(f).trace(ua.TensorSpec((None, 4), ua.float64)), tmp_path / "g")
        assert_close(use(ua.load(tmp_path / "g"))(X), ua.grad(loss)(X))


def test_check_numerics_sees_inside(ua_mode):
    with pytest.raises(errors.NumericsError, match="gradient of sqrt"), ua.debug.check_numerics():
        ua_mode.run(ua.grad(ua.remat(lambda x: ua.sqrt(x) + 1)), np.float64(0))
    with pytest.raises(errors.NumericsError, match="log made"), ua.debug.check_numerics():
        ua_mode.run(ua.remat(lambda x: ua.log(x) + 1), np.float64(0))
