"""Tests that calls, branches and loops share one linearization of each program."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.gradients.engine.linearize import Linearization
from unified_api.testing import assert_close
from unified_api.tracing.builder import Builder


def scan(f, x, w, n):
    return ua.scan(lambda c, _: (f(c, w, n), None), x, length=n)[0]


def masked_scan(f, x, w, n):
    step = lambda c, _: ((ua.where(c[0] > 0, f(c[0], w, n), c[1]), c[0]), c[1])
    return ua.scan(step, (x, w), length=n)[0][0]


def loop(f, x, w, n):
    return ua.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, f(s[1], w, n)), (0, x), n)[1]


def branch(f, x, w, n):
    return ua.cond(x > 0, lambda: f(x, w, n), lambda: x * w)


def call(f, x, w, n):
    return scan(lambda x, w, n: ua.function(f)(x, w, n), x, w, n)


def nested(kinds, depth, n):
    f = lambda x, w, n: ua.sin(x * w) + 1
    for kind in (kinds * depth)[:depth]:
        f = lambda x, w, n, f=f, kind=kind: ua.tanh(kind(f, x, w, n)) * w
    return lambda x, w: f(x, w, n)


KINDS = [[scan], [masked_scan], [loop], [branch], [call], [scan, branch, loop, masked_scan]]
each_kind = pytest.mark.parametrize("kinds", KINDS, ids=lambda kinds: kinds[-1].__name__)
POINT = np.float64(0.7), np.float64(1.3)


@each_kind
def test_nested_gradients(kinds, ua_mode):
    first = ua.grad(nested(kinds, 4, 2), (0, 1))
    second = ua.grad(lambda x, w: sum(first(x, w)), (0, 1))
    ua.check_gradients(nested(kinds, 4, 2), *POINT, mode=ua_mode)
    assert_close(ua_mode.run(second, *POINT), ua.run(second, *POINT, mode="numpy-eager"))


@pytest.mark.sampled(5)
@each_kind
@pytest.mark.parametrize("size", [(), None], ids=["static", "partial"])
def test_the_work_does_not_multiply_with_depth(kinds, size, monkeypatch):
    count, execute = [0], Builder.execute

    def counted(*args):
        count[0] += 1
        return execute(*args)

    def ops_traced(depth):
        count[0] = 0
        model = lambda x, w: nested(kinds, depth, 1)(ua.sum(x), w)
        graph = ua.function(ua.grad(model, (0, 1))).trace(ua.TensorSpec(size, ua.float64), POINT[1])
        assert_close(graph(*POINT), ua.grad(model, (0, 1))(*POINT))
        return count[0]

    monkeypatch.setattr(Builder, "execute", counted)
    assert ops_traced(16) < 4 * ops_traced(8)  # no worse than quadratic


def test_a_function_is_linearized_once(monkeypatch):
    made, initialize = [], Linearization.__init__
    monkeypatch.setattr(Linearization, "__init__", lambda *a: made.append(0) or initialize(*a))
    f = ua.function(lambda x: ua.sum(ua.exp(ua.sin(x))))
    for x in np.ones((3, 2)) * [[1], [2], [3]]:
        assert_close(ua.grad(lambda x: f(x) + f(x))(x), 2 * np.exp(np.sin(x)) * np.cos(x))
    assert len(made) == 1


def test_a_call_keeps_what_its_backward_needs():
    calls = []
    noted = ua.custom_op(lambda x: calls.append(x) or 2 * x, vjp=lambda g, x: (2 * g,))
    f = ua.function(lambda a, b: ua.sin(noted(a)) * b)
    a, b = ua.asarray(0.5), ua.asarray(3.0)
    with ua.GradientTape(persistent=True) as tape:
        tape.watch(a, b)
        y = f(a, b)
    assert_close([tape.gradient(y, a), tape.gradient(y, b)], [6 * np.cos(1), np.sin(1)])
    assert len(calls) == 1


def test_a_composite_has_the_same_value_under_a_tape(ua_mode):
    f = lambda x: ua.sum(ua.linalg.svdvals(x))
    x = np.random.default_rng(0).normal(size=(30, 30))
    assert_close(ua_mode.run(ua.value_and_grad(f), x)[0], ua_mode.run(f, x), rtol=0)


def test_a_backward_that_uses_a_global_tensor_at_unknown_sizes():
    holder = type("Holder", (), {"slope": ua.asarray(5.0)})
    f = ua.custom_gradient(lambda x: (x, lambda g: g * holder.slope))
    graph = ua.function(ua.grad(lambda x: ua.sum(f(x)))).trace(ua.TensorSpec((None,), ua.float64))
    assert_close(graph(np.ones(2)), [5, 5])
