"""Tests reverse mode through a `while_loop` with no bound on its steps, against the eager tape."""

import math
import tracemalloc

import numpy as np
import pytest

import unified_api as ua
from unified_api.backends.shared.passes import rewinds
from unified_api.testing import assert_close
from unified_api.tracing.nested import rewinding
from unified_api.tracing.nested.subgraphs import traced_while

X = np.array([0.3, -0.8])


def set_slots(monkeypatch, block, checkpoints):
    """Set the sizes both for the op's definition and for the pass that replaces the op."""
    monkeypatch.setattr(rewinding, "_LONGEST_BLOCK", block)
    monkeypatch.setattr(rewinding, "_MOST_CHECKPOINTS", checkpoints)
    monkeypatch.setattr(rewinds, "_RING_BYTES", 0)
    monkeypatch.setattr(rewinds, "_SHORTEST_BLOCK", block)
    monkeypatch.setattr(rewinds, "_CHECKPOINTS", checkpoints - 1)


@pytest.fixture
def few_slots(monkeypatch):
    """Blocks of two steps and two checkpoints, so that a short loop meets every case."""
    set_slots(monkeypatch, block=2, checkpoints=2)


def repeated(f, x, steps, max_steps=None):
    step = lambda s: (s[0] + 1, f(s[1]))
    return ua.while_loop(lambda s: s[0] < steps, step, (0, x), max_steps)[1]


def swing(w, steps, max_steps=None):
    """A pendulum, whose derivatives neither vanish nor repeat, so a misplaced step shows."""
    f = lambda s: (s[0] + 0.3 * s[1], s[1] - 0.3 * w * ua.sin(s[0]), s[2])
    angle, speed, scale = repeated(f, (w * 2, ua.cos(w), w[0]), steps, max_steps)
    return ua.sum(angle * speed) * scale


def by_grad(f):
    return lambda w, *args: ua.sum(ua.grad(f)(w, *args) * [1.0, 0.7])


def by_jvp(f):
    return lambda w, *args: ua.jvp(lambda w: f(w, *args), (w,), (X,))[1]


def summed(f):
    """Sum `f` over examples that take different numbers of steps."""
    mapped = ua.vmap(f)
    return lambda w, n: ua.sum(mapped(ua.stack([w, w / 2, -w]), ua.stack([n, n * 0, n // 2])))


def shared(f):
    """Sum `f` over examples that take the same steps."""
    return lambda w, n: ua.sum(ua.vmap(f, (0, None))(ua.stack([w, w / 2]), n))


def eagerly(f, *args):
    return ua.run(f, *args, mode="numpy-eager")


def ops_in(program):
    for node in program.nodes:
        yield node.op.name
        for inner in node.programs:
            yield from ops_in(inner)


def test_a_loop_of_several_blocks(ua_mode):
    gradient = ua.grad(lambda x, n: repeated(lambda y: y * x, x, n))
    assert_close(ua_mode.run(gradient, np.float64(1.001), np.int64(600)), 601 * 1.001**600)


@pytest.mark.parametrize("max_steps", [None, 41])
@pytest.mark.parametrize(("block", "checkpoints"), [(2, 1), (2, 2), (4, 3)])
@pytest.mark.parametrize("by_definition", [False, True])
def test_every_number_of_steps(by_definition, block, checkpoints, max_steps, monkeypatch):
    set_slots(monkeypatch, block, checkpoints)
    if by_definition:
        monkeypatch.setattr("unified_api.backends.numpy.compiler.LOOP_OPS", ())
    gradient = ua.function(ua.grad(swing), backend="numpy")
    for steps in map(np.int64, [*range(14), 24, 25, 41]):
        assert_close(gradient(X, steps, max_steps), eagerly(ua.grad(swing), X, steps))


@pytest.mark.parametrize(
    "chain",
    [
        [by_grad, by_grad],
        [by_grad, by_grad, by_grad],
        [by_grad, by_jvp, by_grad],
        [by_grad, summed, by_grad],
        [by_grad, shared, by_grad],
        [summed, by_grad, by_grad],
    ],
    ids=lambda chain: " then ".join(f.__name__ for f in chain),
)
def test_transforms_of_the_gradient(chain, ua_mode, few_slots):
    f = swing
    for transform in chain:
        f = transform(f)
    assert_close(ua_mode.run(f, X, np.int64(7)), eagerly(f, X, np.int64(7)))


@pytest.mark.slow
def test_no_order_differentiates_the_checkpoints():
    def f(w, n):
        step = lambda y: ua.cond(y[0] > 0, ua.nn.softmax, ua.tanh, ua.linalg.outer(w, y) @ y)[::-1]
        return ua.sum(repeated(lambda y: repeated(step, y, n), w, n) ** 2)

    for transform in (by_grad, summed, by_jvp, by_grad, by_grad):
        f = transform(f)
    graph = ua.function(f).trace(X, np.int64(2))
    assert "rewind" in set(ops_in(graph)) and "scatter_set" not in set(ops_in(graph))
    assert_close(graph(X, np.int64(2)), eagerly(f, X, np.int64(2)))


@pytest.mark.parametrize(
    ("backward", "block"), [(ua.tanh, 256), (ua.tanh, 2), (lambda g: ua.asinh(ua.sinh(g)), 2)]
)
def test_second_order_through_a_backward_with_curved_ops(backward, block, ua_mode, monkeypatch):
    monkeypatch.setattr(rewinding, "_LONGEST_BLOCK", block)
    squashed = ua.custom_gradient(lambda x: (x, backward))
    f = by_grad(by_grad(lambda w, n: ua.sum(repeated(lambda y: squashed(ua.sin(y) + w * y), w, n))))
    assert_close(ua_mode.run(f, X, np.int64(5)), eagerly(f, X, np.int64(5)))


def test_a_backward_may_assign_a_variable(ua_mode, few_slots):
    visits = ua.Variable(0)
    counted = ua.custom_gradient(lambda x: (x, lambda g: visits.assign_add(1) or g * visits))
    gradient = ua.grad(lambda x, n: repeated(counted, x, n))
    assert ua_mode.run(gradient, np.float64(1), np.int64(5)) == math.factorial(5)
    assert visits.item() == 5


def test_what_is_not_selected_adds_no_nan_at_second_order(ua_mode):
    def f(w, n):
        root, _ = repeated(lambda s: (ua.sqrt(s[0]), ua.log(s[0] - 9)), (w, w), n)
        return root[1]

    hessian = ua_mode.run(ua.hessian(f), np.array([0.0, 16.0]), np.int64(2))
    assert_close(hessian, [[0, 0], [0, -3 / 16 * 16**-1.75]])


@pytest.mark.parametrize("dtype", [ua.float16, ua.complex128])
def test_other_dtypes(dtype, ua_mode, few_slots):
    f = ua.grad(lambda x, n: abs(repeated(lambda y: y * x, x, n)))
    x = ua.asarray(0.5 + 0.75j if dtype is ua.complex128 else 0.5, dtype=dtype)
    assert_close(ua_mode.run(f, x, np.int64(5)), 6 * abs(x.item()) ** 4 * x.item())


def test_partial_shapes_and_files(tmp_path):
    specs = ua.TensorSpec((None,), ua.float64), ua.TensorSpec((), ua.int64)
    steps, expected = np.int64(5), eagerly(ua.grad(by_grad(swing)), X, np.int64(5))
    for arguments in (specs, (X, steps)):
        ua.save(ua.function(by_grad(swing)).trace(*arguments), tmp_path / "graph")
        assert_close(ua.grad(ua.load(tmp_path / "graph"))(X, steps), expected)


def test_each_step_runs_a_few_times(monkeypatch):
    set_slots(monkeypatch, block=256, checkpoints=17)
    runs = []
    counted = ua.custom_op(lambda x: runs.append(0) or x, vjp=lambda g, x: (g,))
    gradient = ua.function(ua.grad(lambda x, n: repeated(lambda y: counted(y * x), x, n)))
    for steps, most in [(5, 3), (256, 3), (5000, 5)]:  # with the loop's own run and the backward's
        runs.clear()
        assert gradient(np.float64(1), np.int64(steps)) == steps + 1
        assert steps <= len(runs) <= most * steps


@pytest.mark.slow
def test_a_million_steps():
    f, x, steps = lambda x, n: repeated(lambda y: y * x, x, n), np.float64(1 + 1e-6), 10**6
    for order in (1, 2, 3):
        f, expected = ua.grad(f), math.perm(steps + 1, order) * x ** (steps + 1 - order)
        assert_close(ua.run(f, x, np.int64(steps), mode="native-traced"), expected, rtol=1e-9)


def test_memory_does_not_square_with_the_order(monkeypatch):
    monkeypatch.setattr(rewinds, "_RING_BYTES", 0)
    x, steps = np.full(10_000, 1.01), np.int64(40)
    f = lambda x, n: ua.sum(repeated(lambda y: y * x, x, n))
    for order in (1, 2, 3):
        f = lambda x, n, f=f: ua.sum(ua.grad(f)(x, n))
        compiled = ua.function(f)
        compiled(x, steps)
        tracemalloc.start()
        try:
            assert_close(compiled(x, steps), x.size * math.perm(41, order) * 1.01 ** (41 - order))
            assert tracemalloc.get_traced_memory()[1] < 30 * 2**order * x.nbytes
        finally:
            tracemalloc.stop()


def test_the_op_still_stops_at_its_bound(ua_mode):
    """Graphs that were saved before `max_steps` raised hold just this op."""

    def capped(x):
        return traced_while(lambda s: [s[0] > 0, s[0] * x], x > 0, [x], 300)[0]

    graph = ua.function(capped).trace(np.float64(1))
    assert_close(ua_mode.run(ua.grad(graph), np.float64(1.001)), 301 * 1.001**300)
