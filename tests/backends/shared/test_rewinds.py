"""Tests the pass that joins a `while_loop` with its backward pass, against the eager tape."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.backends.native.ir.steps import CopyStep
from unified_api.backends.native.rules.programs import schedule_program
from unified_api.backends.shared.passes import rewinds
from unified_api.backends.shared.passes.step_residuals import total_bytes
from unified_api.core.lowering import lower
from unified_api.core.program import nodes_at_any_depth
from unified_api.testing import assert_close

X = np.array([0.3, -0.8])
on_both_backends = pytest.mark.parametrize("backend", ["numpy", "native"])


def repeated(step, x, steps, max_steps=None):
    body = lambda s: (s[0] + 1, step(s[1], s[0]))
    return ua.while_loop(lambda s: s[0] < steps, body, (0, x), max_steps)[1]


def nested(w, n):
    inner = lambda y, i: repeated(lambda z, _: ua.sin(z * w) + y / 2, y, i % 4)
    branching = lambda y, i: ua.cond(i % 3 == 0, ua.cos, lambda y: inner(y, i), y)
    return ua.sum(repeated(branching, w, n) ** 2)


def buffers_of(f, *args, budget=None):
    """Return the spec of each buffer that the pass makes."""
    program = rewinds.join_rewinds(ua.function(f).trace(*args)._program, budget)
    nodes = nodes_at_any_depth(program)
    return [node.attrs["spec"] for node in nodes if node.op is rewinds.new_buffer_op]


@on_both_backends
@pytest.mark.parametrize(
    "transform", [ua.value_and_grad, lambda f: ua.jacobian(f, method="reverse")]
)
def test_each_step_runs_once(backend, transform):
    runs = []
    counted = ua.custom_op(lambda x: runs.append(0) or x, backward=lambda g, x: (g,))
    f = lambda x, n: ua.sin(repeated(lambda y, _: counted(y) * x, x, n))
    compiled = ua.function(transform(f), backend=backend)
    compiled(np.float64(1), np.int64(1))
    runs.clear()
    compiled(np.float64(1), np.int64(700))
    assert len(runs) == 700


@on_both_backends
def test_nested_loops_that_outgrow_their_rings(backend, monkeypatch):
    monkeypatch.setattr(rewinds, "_RING_BYTES", 0)
    monkeypatch.setattr(rewinds, "_SHORTEST_BLOCK", 2)
    monkeypatch.setattr(rewinds, "_CHECKPOINTS", 2)
    compiled = ua.function(ua.value_and_grad(nested), backend=backend)
    for steps in map(np.int64, [0, 1, 2, 3, 8, 21]):
        assert_close(compiled(X, steps), ua.value_and_grad(nested)(X, steps))


def test_loops_that_only_look_alike_are_not_joined():
    def f(w, n):
        slow = repeated(lambda y, _: ua.sin(y) * w, w, n)
        others = [
            repeated(lambda y, _: ua.cos(y) * w, w, n),
            repeated(lambda y, _: ua.sin(y) * w, w, n + 1),
            repeated(lambda y, _: ua.sin(y) * w, w + 1, n),
            repeated(lambda y, i: ua.sin(y) * w[i % 2], w, n),
        ]
        return ua.sum(slow * ua.stop_gradient(sum(others)))

    compiled = ua.function(ua.grad(f), backend="numpy")
    assert_close(compiled(X, np.int64(4)), ua.grad(f)(X, np.int64(4)))


def test_a_step_prints_once_however_often_it_runs(monkeypatch, capsys):
    monkeypatch.setattr(rewinds, "_RING_BYTES", 0)
    step = lambda y, i: ua.debug.print("step", i) or ua.sin(y)
    ua.function(ua.value_and_grad(lambda x: repeated(step, x, 40)))(np.float64(1))
    assert capsys.readouterr().out.count("step") == 40


def test_nested_loops_share_one_budget():
    budget = 1 << 20
    sizes = [total_bytes([x]) for x in buffers_of(ua.grad(nested), X, np.int64(1), budget=budget)]
    assert budget / 4 < sum(sizes) < 1.01 * budget


def test_a_bounded_loop_needs_no_checkpoints():
    f = lambda x: repeated(lambda y, _: ua.sin(y), x, 50, max_steps=100)
    (ring,) = buffers_of(ua.grad(f), np.float64(1))
    assert 100 <= ring.size < 200


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.complex128])
def test_native_code_never_copies_a_ring(dtype):
    graph = ua.function(ua.grad(lambda w, n: abs(nested(w, n)))).trace(X.astype(dtype), np.int64(1))
    steps = [x for step in schedule_program(graph._program, {}).steps for x in step.walk()]
    assert max(x.source.size for x in steps if isinstance(x, CopyStep)) < 1000
    assert max(getattr(x, "cycles", 0) for x in steps) < 1000


def filled(a, n):
    """Each step touches a few entries of large arrays: directly, in a branch and in a scan."""

    def step(c, i):
        c = c.at[i + 2].set(ua.sin(c[i + 1]) * a[i] + c[i])
        c = ua.cond(i % 2 == 0, lambda: c.at[i].set(c[i + 2] * c[i] * a[i + 1]), lambda: c)
        return ua.scan(lambda c, j: (c.at[i + j].add(ua.cos(c[j])), None), c, ua.arange(2))[0]

    return a[1] ** 2 * ua.sum(ua.sin(repeated(step, ua.cos(a), n))) * a[2]


LARGE = np.linspace(0.5, 1, 5000)


def test_a_step_saves_only_what_it_reads_of_a_large_array():
    specs = buffers_of(ua.grad(filled), LARGE, np.int64(1))
    rings = [spec for spec in specs if spec.dims[0] > 1000]
    assert rings and all(ring.size <= 2 * ring.dims[0] for ring in rings)


@on_both_backends
def test_the_gradient_of_updates_of_a_large_array(backend, monkeypatch):
    monkeypatch.setattr(rewinds, "_RING_BYTES", 0)
    compiled = ua.function(ua.grad(filled), backend=backend)
    for steps in map(np.int64, [0, 5, 35]):
        assert_close(compiled(LARGE, steps), ua.grad(filled)(LARGE, steps))


def test_the_second_derivative_of_updates_of_a_large_array():
    second = ua.grad(lambda a, n: ua.grad(filled)(a, n) @ LARGE)
    compiled = ua.function(second, backend="numpy")
    assert_close(compiled(LARGE, np.int64(4)), second(LARGE, np.int64(4)))


@on_both_backends
def test_an_index_is_checked_before_a_value_is_saved(backend):
    scaled = lambda a, n: ua.sum(repeated(lambda c, i: c.at[i * 3000].multiply(c[7]), a, n))
    with pytest.raises(ua.errors.IndexingError, match="index 6000"):
        ua.function(ua.grad(scaled), backend=backend)(LARGE, np.int64(3))


@pytest.mark.sampled(3)
def test_a_large_carry_of_which_steps_read_little(ua_mode, monkeypatch):
    monkeypatch.setattr(rewinds, "_RING_BYTES", 0)  # so that the 40 steps outgrow the rings
    step = lambda c, i: c.at[i + 1].set(ua.sin(c[i]) * c[-i])
    gradient = ua.grad(lambda c, n: ua.sum(repeated(step, c, n) ** 2))
    args = np.linspace(1, 2, 2000), np.int64(40)
    assert_close(ua_mode.run(gradient, *args), ua.run(gradient, *args, mode="numpy-eager"))


@pytest.mark.parametrize(("size", "saves"), [(100, False), (2000, True)])
def test_rings_that_must_be_cleared_are_only_for_large_carries(size, saves):
    step = lambda c, i: c.at[i + 1].set(ua.sin(c[i]))
    gradient = ua.function(ua.grad(lambda c, n: ua.sum(repeated(step, c, n))))
    program = lower(gradient.trace(np.ones(size), np.int64(1))._program, lambda op: True)
    program = rewinds.with_cleared_rings(program, lambda op: True)
    names = {node.op.name for node in nodes_at_any_depth(program)}
    assert ("save_slot" in names) == saves
    assert "rewind" not in names
