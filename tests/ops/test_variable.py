"""Tests that variables behave alike in every mode."""

import copy
import pickle

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close


def test_assign_and_read(ua_mode):
    v = ua.Variable(0.0, dtype=ua.float32)

    def model():
        v.assign(12.0)
        return v.value

    assert_close([ua_mode.run(model), v.value], [np.float32(12)] * 2, check_dtype=True)


def test_a_later_assignment_is_seen(ua_mode):
    v = ua.Variable([1.0, 2.0])
    scaled = ua.function(lambda x: x * v)
    assert_close(scaled(np.float64(2)), [2, 4])
    v.assign([5, 6])
    assert_close(scaled(np.float64(2)), [10, 12])
    assert scaled.trace_count == ua_mode.traced


def test_program_order(ua_mode):
    v = ua.Variable(1.0)
    bump = ua.function(lambda: v.assign_add(10))

    @ua.function
    def model(same):
        first = v.value
        bump()
        second = same * 2
        same.assign_sub(second)
        return first, second, v.value

    assert_close(model(v), (1, 22, -11))
    assert_close(model(v), (-11, -2, 1))


def test_a_whole_training_step(ua_mode):
    x, y = np.array([1.0, 2.0, 3.0]), np.array([2.0, 4.0, 6.0])
    w, expected = ua.Variable(0.0), 0.0

    @ua.function
    def step(x, y):
        with ua.GradientTape() as tape:
            loss = ua.mean((w * x - y) ** 2)
        w.assign_sub(0.1 * tape.gradient(loss, w))

    for _ in range(3):
        step(x, y)
        expected -= 0.1 * np.mean(2 * (expected * x - y) * x)
        assert_close(w.value, expected)


def test_an_assignment_stops_gradients(ua_mode):
    v = ua.Variable(2.0)

    def model(x, of_x):
        with ua.GradientTape() as tape:
            tape.watch(x)
            y = v * v
            ua.function(lambda: v.assign(3 * x))()
            y = y + 5 * v
        return tape.gradient(y, x if of_x else v)

    assert ua_mode.run(model, np.float64(1), False) == 9
    with pytest.raises(ua.errors.GradientError, match="through an assignment"):
        ua_mode.run(model, np.float64(1), True)


@pytest.mark.parametrize("method", ["assign", "assign_add", "assign_sub"])
def test_bad_assignments(ua_mode, method):
    v, count = ua.Variable(np.ones(2, np.float32)), ua.Variable(np.ones(2, np.int8))
    for variable, value, error in [
        (v, np.ones(3, np.float32), ua.errors.ShapeError),
        (v, np.ones(1, np.float32), ua.errors.ShapeError),
        (v, np.ones(2), ua.errors.DTypeError),
        (v, [np.float64(1), np.float64(2)], ua.errors.DTypeError),
        (count, [0.5, 1], ua.errors.DTypeError),
        (count, 0.5, ua.errors.DTypeError),
        (count, [1, 300], ua.errors.ArgumentError),
    ]:
        with pytest.raises(error):
            ua_mode.run(getattr(variable, method), value)
    assert_close([v, count], [[1, 1], [1, 1]])


def test_python_numbers_take_the_dtype():
    v = ua.Variable(np.zeros(2, np.int8))
    v.assign([1, 2])
    v.assign_add(1)
    assert_close(v, np.int8([2, 3]), check_dtype=True)


def test_arrays_are_copied(ua_mode):
    array = np.ones(2)
    made, assigned = ua.Variable(array), ua.Variable(np.zeros(2))
    ua_mode.run(assigned.assign, array)
    array[:] = 7
    assert_close([made, assigned], [[1, 1], [1, 1]])


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_a_compiled_call_that_fails_changes_nothing(backend):
    v, generator = ua.Variable(0.0), ua.random.Generator(0)

    @ua.function(backend=backend)
    def model(x, i):
        v.assign_add(1 + generator.uniform())
        return x[i]

    with pytest.raises(IndexError):
        model(np.ones(3), np.int64(7))
    assert v.item() == 0
    assert_close(generator.uniform(), ua.random.Generator(0).uniform())


def test_one_made_in_a_call_lives_for_that_call(ua_mode):
    @ua.function
    def model(xs):
        total = ua.Variable(1.0)
        ua.scan(lambda _, x: (None, total.assign_add(x)), None, xs)
        return total.value

    assert [model(np.ones(3)).item() for _ in range(2)] == [4, 4]


@pytest.mark.parametrize("make", [ua.Variable, ua.random.Generator])
def test_one_made_in_a_trace_cannot_be_kept(make):
    kept = []
    with pytest.raises(ua.errors.TraceError, match=r"test_variable\.py.*Create it outside"):
        ua.function(lambda: kept.append(make(1)))()


def test_copies_are_independent():
    v = ua.Variable([1.0, 2.0])
    copies = [copy.deepcopy(v), pickle.loads(pickle.dumps(v))]
    v.assign([0, 0])
    assert_close(copies, [[1, 2], [1, 2]])
