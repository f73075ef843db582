"""Tests that a gradient's work and memory grow no faster than its input.

Work is counted, and never timed.
"""

import tracemalloc

import numpy as np
import pytest

import unified_api as ua
from unified_api.core import Layer
from unified_api.core.lowering import Rewriter
from unified_api.testing import assert_close

TABLE = np.random.default_rng(0).normal(size=(3000, 4))


def peak_bytes(f, *args):
    tracemalloc.start()
    try:
        f(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_unrolled_gradient_keeps_few_large_terms():
    def model(w, h):
        for _ in range(40):
            h = ua.tanh(h @ w)
        return ua.sum(h)

    w, h = np.eye(512), np.ones((1, 512))
    assert peak_bytes(ua.function(ua.grad(model)), w, h) < 12 * w.nbytes


class Elements(Layer):
    """Counts the elements that ops give."""

    count = 0

    def execute(self, op, inputs, attrs):
        outputs = self.parent.execute(op, inputs, attrs)
        self.count += sum(y.size for y in outputs)
        return outputs


KEYS = [
    lambda i: i,
    lambda i: ua.asarray(-i),
    lambda i: (slice(i, i + 3), slice(None, None, -2)),
    lambda i: (np.array([[i], [i]]), np.array([0, 3])),
    lambda i: [i, ua.asarray([i, 0]), (i, 1), slice(i, i)][i % 4],
]


@pytest.mark.parametrize("key", KEYS)
def test_many_small_reads(key, ua_mode):
    def loss(table, count):
        return sum(ua.sum(table[key(i)] ** 2) for i in range(count)) + ua.sum(table)

    expected, count = np.ones_like(TABLE), 12 if ua_mode.backend == "jax" else 200
    for i in range(count):
        at = ua.tree.map(lambda x: np.asarray(x) if isinstance(x, ua.Tensor) else x, key(i))
        np.add.at(expected, at, 2 * TABLE[at])
    with Elements() as elements:
        assert_close(ua_mode.run(ua.grad(loss), TABLE, count), expected)
    assert elements.count < 12 * TABLE.size


@pytest.mark.parametrize(
    "keys",
    [
        [np.s_[:, 4:], np.s_[:, :1], np.s_[:, 1:4]],
        [np.s_[:, 0], np.s_[:, 1:]],
        [np.s_[0], np.s_[2], np.s_[1]],
        [np.s_[:, :2], np.s_[:, 3:]],  # a gap
        [np.s_[:, :4], np.s_[:, 3:]],  # an overlap
        [np.s_[:, 2::-1], np.s_[:, 3:]],
        [np.s_[:, :3], np.s_[:2, 3:]],
    ],
)
def test_reads_that_may_make_up_the_whole(keys, ua_mode):
    def loss(x):
        root = ua.sqrt(x)
        return sum(ua.sum(root[key] ** 3) * n for n, key in enumerate(keys, 1))

    x = np.arange(1.0, 19).reshape(3, 6)
    expected = np.zeros_like(x)
    for n, key in enumerate(keys, 1):
        expected[key] += 1.5 * n * np.sqrt(x[key])
    assert_close(ua_mode.run(ua.grad(loss), x), expected)


def by_scan(table, count):
    step = lambda total, i: (total + ua.sum(table[i] * table[i // 2]), None)
    return ua.scan(step, 0.0, ua.arange(count))[0]


def by_while(table, count):
    step = lambda s: (s[0] + 1, s[1] + ua.sum(table[s[0]] * table[s[0] // 2]))
    return ua.while_loop(lambda s: s[0] < count, step, (0, 0.0), 200)[1]


def by_branches(table, count):
    def step(total, i):
        term = lambda: ua.sum(table[i] * table[i // 2])
        inner = lambda: ua.cond(i < count, term, lambda: total * 0)
        return total + ua.cond(i % 2 == 0, inner, lambda: ua.sum(table[i // 2] * table[i])), None

    return ua.scan(step, 0.0, ua.arange(count))[0]


@pytest.mark.parametrize("loss", [by_scan, by_while, by_branches])
def test_a_gather_in_a_loop(loss, ua_mode):
    expected, i = np.zeros_like(TABLE), np.arange(9)
    np.add.at(expected, np.r_[i, i // 2], TABLE[np.r_[i // 2, i]])
    assert_close(ua_mode.run(ua.grad(loss), TABLE, 9), expected)


@pytest.mark.parametrize("loss", [by_scan, by_while, by_branches])
def test_that_gather_adds_in_place(loss, monkeypatch):
    gradient, copies, array = ua.function(ua.grad(loss)), [], np.array
    gradient(TABLE, 100)
    monkeypatch.setattr(np, "array", lambda x, *a, **k: copies.append(k) or array(x, *a, **k))
    gradient(TABLE, 100)
    assert copies.count({"copy": None}) == 200 and {"copy": True} not in copies


def by_cases(table, cases):
    """A chain of `cond`s, as `if` and `elif` would be, in which each case reads another row."""

    def from_case(k, i, total):
        if k == cases:
            return total * 0
        read = lambda: ua.sum(table[i + k] ** 2)
        return ua.cond(i == k, read, lambda: from_case(k + 1, i, total))

    return ua.scan(lambda total, i: (total + from_case(0, i, total), None), 0.0, ua.arange(25))[0]


def test_a_gather_in_nested_branches(ua_mode):
    expected = np.zeros_like(TABLE)
    expected[:40:2] = 2 * TABLE[:40:2]
    assert_close(ua_mode.run(ua.grad(by_cases), TABLE, 20), expected)


def test_compiling_nested_branches_takes_linear_work(monkeypatch):
    inputs, execute = [], Rewriter.execute
    monkeypatch.setattr(Rewriter, "execute", lambda *a: inputs.extend(a[2]) or execute(*a))

    def work(cases):
        inputs.clear()
        ua.run(ua.grad(by_cases), TABLE, cases, mode="numpy-traced")
        return len(inputs)

    assert work(10) < 2.2 * work(5)


@pytest.mark.parametrize(
    "step",
    [
        lambda c, i: (c.at[i].set(c[i - 1] * 2), c[i]),
        lambda c, i: (c.at[i].add(1.0).at[0].set(c[0] + 1), c[0]),
        lambda c, i: (d := c.at[i].set(0.0), ua.sum(c) + ua.sum(d[:2])),
        lambda c, i: (c.at[i].set(0.0), c[i] + 1),
        lambda c, i: (c.at[:1].set(c[1:2]).at[1:2].set(c[:1]), None),
        lambda c, i: (c.at[i].set(7.0), c),
    ],
)
def test_a_carry_that_is_updated_in_place_is_seen_as_it_was(step):
    table = ua.asarray(TABLE) + 0
    model = lambda table: (ua.scan(step, table, ua.arange(3)), table)
    expected = ua.run(model, TABLE, mode="numpy-eager")
    assert_close(ua.run(model, table, mode="numpy-traced"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("max_steps", [3, 300, 10**6, 2**63, None])
def test_a_while_loop_pays_for_the_steps_that_it_takes(max_steps):
    def model(x):
        return ua.sum(ua.while_loop(lambda s: s[0] < 9, lambda s: s * x, x, max_steps))

    x = np.full(100, 2.0)
    gradient = ua.function(ua.grad(model))
    assert_close(gradient(x), np.full(100, 32.0))
    assert peak_bytes(gradient, x) < 4000 * x.nbytes


@pytest.mark.parametrize(("max_steps", "limit"), [(257, 257), (300, 290), (300, 0), (0, 0)])
def test_a_while_loop_may_take_any_number_of_its_steps(max_steps, limit, ua_mode):
    def model(x):
        step = lambda s: (s[0] + 1, s[1] * x)
        return ua.while_loop(lambda s: s[0] < limit, step, (0, x), max_steps)[1]

    n, x = limit, np.float64(1.001)
    assert_close(ua_mode.run(ua.grad(model), x), (n + 1) * x**n)
    assert_close(ua_mode.run(ua.grad(ua.grad(model)), x), (n + 1) * n * x ** (n - 1))


def test_a_loop_of_no_steps_adds_no_nan(ua_mode):
    def model(x):
        root = ua.sqrt(x)
        return ua.while_loop(lambda s: s > 1, lambda s: s * root, x, 5)

    assert ua_mode.run(ua.grad(model), np.float64(0)) == 1


def test_small_updates_of_one_place_are_not_swallowed(ua_mode):
    def model(total, rows, columns):
        step = lambda c, _: (c + ua.zeros_like(c).at[rows, columns].add(1.0), None)
        return ua.scan(step, total, length=2)[0]

    total, rows = np.full((200, 100), 2.0**24, np.float32), np.array([[0], [-200], [5]])
    gained = np.asarray(ua_mode.run(model, total, rows, np.array([1, -99] * 10))) - total
    assert (gained[0, 1], gained[5, 1], gained.sum()) == (80, 40, 120)
