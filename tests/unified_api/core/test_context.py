"""Contexts among threads, generators and Ctrl-C."""

import asyncio
import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unified_api as ua
from unified_api.core import current
from unified_api.errors import GradientError
from unified_api.testing import assert_close

X = np.array([1.0, 2.0])


def in_a_thread(f, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f, *args).result()


@pytest.mark.parametrize(
    "part",
    [
        lambda w: w * w,
        ua.function(lambda w: w * w),
        ua.function(lambda w: w * w, backend="jax"),
        ua.grad(lambda w: w**3),
    ],
)
@pytest.mark.parametrize("kind", [ua.asarray, ua.Variable])
def test_part_of_a_loss_in_another_thread(part, kind):
    with pytest.raises(GradientError, match="another thread"):
        ua.grad(lambda w: w + in_a_thread(part, w))(kind(2.0))


def test_values_cannot_leave_through_another_thread():
    with pytest.raises(GradientError, match="would cut its gradient"):
        ua.grad(lambda w: w + in_a_thread(lambda: np.asarray(w * w)))(2.0)


def test_a_thread_or_a_task_that_shares_the_context_is_recorded():
    square = lambda w: w * w
    assert ua.grad(lambda w: in_a_thread(contextvars.copy_context().run, square, w))(3.0) == 6
    assert ua.grad(lambda w: asyncio.run(asyncio.to_thread(square, w)))(3.0) == 6


def test_what_another_thread_only_looks_at_is_no_error():
    def loss(w):
        in_a_thread(lambda: (w * w).item())
        return w * in_a_thread(lambda: ua.stop_gradient(w) * 2)

    assert ua.grad(loss)(3.0) == 6


def test_threads_with_tapes_of_their_own_share_variables_and_tensors():
    v, x, barrier = ua.Variable(X), ua.asarray(X) + 0, threading.Barrier(4)

    def work(scale):
        with ua.GradientTape() as tape:
            tape.watch(x)
            barrier.wait()
            y = ua.sum(v * x * scale)
            barrier.wait()
        return [np.asarray(g) for g in tape.gradient(y, [v, x])]

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, range(4))), [[X * n, X * n] for n in range(4)])


def holding(context):
    with context:
        yield


@pytest.mark.parametrize("other", [ua.GradientTape, lambda: ua.ImmediateContext("jax")])
def test_blocks_that_overlap(other):
    outside, v = current(), ua.Variable(3.0)
    next(first := holding(other()))
    with ua.GradientTape() as tape:
        y = v * v
        first.close()
        y = y * v
        next(second := holding(other()))
        y = y * v
    second.close()
    assert current() is outside
    assert tape.gradient(y, v) == 108


def test_a_generator_that_is_resumed_without_its_tape():
    v, tape = ua.Variable(3.0), ua.GradientTape()

    def terms():
        with tape:
            yield v * v
            yield v * v

    each = terms()
    first, second = in_a_thread(next, each), next(each)
    with pytest.raises(GradientError, match="another thread, task or generator"):
        tape.gradient([first, second], v)
    each.close()


def model(x):
    return ua.sum(ua.cond(x[0] > 0, ua.sin, ua.cos, x))


@pytest.mark.parametrize(
    "call",
    [
        lambda: ua.grad(model)(X),
        lambda: ua.function(ua.grad(model))(X),
        lambda: ua.run(model, X, mode="numpy-traced"),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a finalizer
def test_ctrl_c_at_any_call(call):
    def interrupted_at(stop):
        calls = 0

        def trace(*_):
            nonlocal calls
            if (calls := calls + 1) == stop:
                raise KeyboardInterrupt

        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return calls

    outside, expected = current(), call()
    total = interrupted_at(0)
    for stop in range(1, total, total // 150 + 1):
        interrupted_at(stop)
        assert current() is outside
    assert_close(call(), expected)


def test_a_users_context_variable_outlives_the_call():
    note = contextvars.ContextVar("note")
    ua.function(ua.grad(lambda x: (note.set("seen"), x)[1]))(np.float64(1))
    assert note.get() == "seen"


def test_a_variable_that_another_thread_reads_for_a_trace():
    v = ua.Variable(2.0)
    with pytest.warns(ua.errors.TraceWarning, match="another thread"):
        ua.function(lambda x: x * in_a_thread(lambda: v * v))(X)
