"""Tests that NumPy and PyTorch update large arrays in place, and only when nothing can tell."""

import numpy as np
import pytest

import unified_api as ua
from tests.gradients.test_loop_updates import FEW_ENTRIES, columns, loop, loss_of
from unified_api.backends.numpy.compiler import NumPyCompiler
from unified_api.testing import assert_close

# Even a mask of this shape is large enough to be updated in place.
TABLE = np.random.default_rng(0).uniform(size=(256, 256))


def count_copies(monkeypatch):
    """Return a list that will say, for each call that may copy, whether it copied a table."""
    array, copy, copies = np.array, NumPyCompiler.copy, []

    def counted(function):
        def run(*args, **options):
            result = function(*args, **options)
            is_new = not any(result is x for x in args)
            copies.append(is_new and result.size >= TABLE.size)
            return result

        return run

    monkeypatch.setattr(NumPyCompiler, "copy", counted(copy))
    monkeypatch.setattr(np, "array", counted(array))
    return copies


@pytest.mark.parametrize("model", [*FEW_ENTRIES, columns], ids=lambda model: model.__name__)
def test_a_loop_and_its_gradient_copy_only_before_they_start(model, monkeypatch):
    gradient = ua.function(ua.grad(loss_of(model)))
    copies = count_copies(monkeypatch)
    gradient(TABLE)
    assert len(copies) > 100 or model is columns
    assert 0 < sum(copies) < 10


def old_rows_as_a_carry(x):
    step = lambda s, i: (s[0].at[i].set(s[1] * 2).at[i + 1].add(1.0), s[0][i + 1])
    return loop(step, (x, x[0]), 4)


def new_row_as_a_carry(x):
    def step(state, i):
        c = state[0].at[0].add(1.0)
        return c, c[0], state[2] + state[1]

    return loop(step, (x, x[0], x[1]), 4)


def view_of_a_view(x):
    y = x * 2
    row = y.T[3][::2]
    return y.at[:, 3].set(0.0), row


def overlapping_copy(x):
    return (y := x + x).at[1:5].set(y[:4])


def one_array_in_two_carries(x):
    step = lambda s, i: (s[0].at[i].set(0.0), s[1].at[i + 1].add(s[0][i + 1]))
    return loop(step, (y := x * x, y), 3)


def carries_that_become_one(x):
    return loop(lambda s, i: (c := s[0].at[i].add(s[1][i]), c), (x, x * 2), 3)


def rotating_carries(x):
    return loop(lambda s, i: (s[1], s[2], s[0].at[i].add(1.0)), (x, x[::-1], x.T), 5)


def snapshot_for_an_inner_loop(x):
    return loop(lambda c, i: loop(lambda d, j: d.at[j].add(c[j - 1]), c, 3), x, 2)


def branch_that_returns_another_array(x):
    step = lambda c, i: ua.cond(i == 1, lambda: x, lambda: c).at[i].set(0.0)
    return loop(step, x * 2, 3)


def branch_that_returns_a_view(x):
    def step(state, i):
        c, total = state
        c, row = ua.cond(i > 0, lambda: (c, c[0]), lambda: (c.at[1].set(0.0), c[1]))
        return c.at[0].add(1.0), total + row

    return loop(step, (x, x[0]), 3)


def old_array_after_a_branch(x):
    y = x * 2
    return ua.cond(x[0, 0] > 0, lambda: y.at[0].set(0.0), lambda: y) - y


def loop_that_passes_an_input_on(x):
    kept, _ = loop(lambda s, i: (s[0], s[1].at[i].set(s[0][i])), (x, x * 2), 2)
    return kept.at[0].set(0.0)


def long_chain_before_an_update(x):
    y = x * 2
    chain = ua.tanh(y * y + y) * y - y
    return y.at[0].set(0.0) * (chain * chain + chain)


def broadcast_carry(x):
    return loop(lambda c, i: ua.broadcast_to(c.at[i].add(1.0)[i], c.shape) * 2, x, 2)


ALIASING = [
    *(old_rows_as_a_carry, new_row_as_a_carry, view_of_a_view, overlapping_copy),
    *(one_array_in_two_carries, carries_that_become_one, rotating_carries),
    *(snapshot_for_an_inner_loop, branch_that_returns_another_array, branch_that_returns_a_view),
    *(old_array_after_a_branch, loop_that_passes_an_input_on, long_chain_before_an_update),
    broadcast_carry,
]


@pytest.mark.parametrize("model", ALIASING, ids=lambda model: model.__name__)
def test_no_value_sees_a_later_update(model, ua_mode):
    x = ua.asarray(TABLE) + 0
    expected = ua.run(model, TABLE, mode="numpy-eager")
    assert_close(ua_mode.run(lambda x: (model(x), x), x), (expected, TABLE))


def test_a_saved_read_of_the_new_array_is_no_view_of_it(monkeypatch):
    def loss(a):
        def step(state):
            i, c, x = state
            c = c.at[i, 0].set(x * x)
            return i + 1, c, x * c[i + 1, 0] * c[i, 0]

        _, c, x = ua.while_loop(lambda state: state[0] < 20, step, (0, a, a[0, 0]))
        return ua.sum(c) + x

    expected = ua.grad(loss)(TABLE)
    gradient = ua.function(ua.grad(loss), backend="numpy")
    copies = count_copies(monkeypatch)
    found = gradient(TABLE)
    assert sum(copies) < 10
    assert_close(found, expected)
