"""Tests the gradients of nested loops in which an inner `while_loop` works on a large array.

The oracle is an eager tape, for which the loops are plain Python.
"""

import numpy as np
import pytest

import unified_api as ua
from unified_api.backends.shared.passes.rewinds import own_residuals
from unified_api.core.lowering import lower
from unified_api.core.program import nodes_at_any_depth
from unified_api.testing import assert_close

A, V = np.random.default_rng(0).uniform(size=(2, 64, 64))


def by_scan(step, state, stop):
    return ua.scan(lambda state, i: (step(state, i), None), state, ua.arange(stop))[0]


def by_while(step, state, stop, max_steps=None):
    body = lambda s: (s[0] + 1, step(s[1], s[0]))
    return ua.while_loop(lambda s: s[0] < stop, body, (0, state), max_steps=max_steps)[1]


def triangular(a):
    def row(c, i):
        entry = lambda c, j: c.at[i, j].set(ua.sin(c[i - 1, j]) * a[j, i] + c[i, j - 1])
        return by_while(entry, c, i)

    return by_scan(row, a, 4)


def insertion_sort(a):
    def insert(c, i):
        key = c[i]
        is_larger = lambda s: (s[0] > 0) & (s[1][s[0] - 1] > key)
        shift = lambda s: (s[0] - 1, s[1].at[s[0]].set(s[1][s[0] - 1]))
        j, c = ua.while_loop(is_larger, shift, (i, c))
        return c.at[j].set(key * key)

    return by_scan(insert, a.reshape(-1), 5).reshape(a.shape)


def three_deep(a):
    def row(c, i):
        def entry(c, j):
            total = by_while(lambda total, k: total - c[i, k] * c[j, k], c[i, j], j)
            return c.at[i, j].set(total / (1 + c[j, j] ** 2))

        return by_while(entry, c, i + 1, max_steps=10_000)

    return by_while(row, a, 3, max_steps=3)


def two_inner_loops_and_stacks(a):
    def step(state, x):
        c, scale = state
        i = ua.astype(x * 4, ua.int64)
        before = c[i, 0]
        c = by_while(lambda c, j: c.at[i, j].multiply(scale), c, i)
        c = by_while(lambda c, j: c.at[j, -i].add(c[i, j] * x), c, 3 - i)
        return (c, ua.cos(scale + before)), c[i, 1] * before

    (c, scale), stacked = ua.scan(step, (a, a[0, 0]), a[1, :5], reverse=True)
    return c * scale + ua.sum(stacked**2)


def scan_between_while_loops(a):
    def sweep(c, i):
        row = lambda c, j: by_while(lambda c, k: c.at[j, k].set(c[j, k] * c[i, k + 1]), c, i + j)
        return by_scan(row, c, 2)

    return by_while(sweep, a, 3)


each_model = pytest.mark.parametrize(
    "model",
    [triangular, insertion_sort, three_deep, two_inner_loops_and_stacks, scan_between_while_loops],
)


def loss_of(model):
    return lambda a: ua.sum(ua.sin(model(a)) * V)


@pytest.mark.sampled(3)
@each_model
def test_gradients(model, ua_mode):
    both = ua.value_and_grad(loss_of(model))
    assert_close(ua_mode.run(both, A), ua.run(both, A, mode="numpy-eager"))


@each_model
def test_no_array_is_stored_for_each_step(model):
    spec = ua.TensorSpec(A.shape, ua.float64)
    program = lower(ua.function(ua.grad(loss_of(model))).trace(spec)._program, lambda op: True)
    nodes = list(nodes_at_any_depth(program))
    (rewind,) = [node for node in nodes if node.op.name == "rewind"]
    assert sum(spec.size for spec in own_residuals(rewind)) < 100
    for scan in (node.attrs for node in nodes if node.op.name == "scan"):
        assert all(row.size < 100 for row in scan["body"].output_specs[scan["carries"] :])


def test_higher_and_mapped_derivatives():
    gradient = ua.grad(loss_of(triangular))
    forward = lambda a: ua.jvp(gradient, (a,), (V,))[1]
    reverse = ua.grad(lambda a: ua.sum(gradient(a) * V))
    expected = forward(A)
    assert_close(ua.function(forward)(A), expected)
    assert_close(ua.function(reverse)(A), expected)
    gradient = ua.grad(loss_of(insertion_sort))
    assert_close(
        ua.function(ua.vmap(gradient))(np.stack([A, V])), ua.stack([gradient(A), gradient(V)])
    )


def test_an_entry_that_is_overwritten_adds_nothing():
    def loss(a):
        row = lambda c, i: by_while(lambda c, j: c.at[i, j].set(ua.sqrt(c[i, j])), c, i)
        return ua.sum(by_scan(row, a, 4).at[2, 1].set(0.0))

    a = A.copy()
    a[2, 1] = 0
    assert_close(ua.function(ua.grad(loss))(a), ua.grad(loss)(a))


def test_a_saved_gradient(tmp_path):
    gradient = ua.grad(loss_of(two_inner_loops_and_stacks))
    ua.save(ua.function(gradient).trace(A), tmp_path / "gradient")
    assert_close(ua.load(tmp_path / "gradient")(A), gradient(A))
