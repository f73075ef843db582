"""Tests how contexts behave with threads, generators and Ctrl-C."""

import asyncio
import contextvars
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unified_api as ua
from unified_api.core import current
from unified_api.core.context import OPS
from unified_api.core.other_threads import open_followers
from unified_api.errors import GradientError
from unified_api.testing import assert_close
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.tracing_context import trace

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


@pytest.mark.parametrize("derivative", [ua.grad, lambda f: lambda x: ua.jvp(f, (x,), (1.0,))])
def test_a_variable_that_carries_a_value_between_threads(derivative):
    v = ua.Variable(0.0)
    for f in (
        lambda x: (in_a_thread(v.assign, x), 3 * v)[1],
        lambda x: 3 * in_a_thread(ua.Variable, x),
        lambda x: (v.assign(x), in_a_thread(lambda: 3 * v))[1],
    ):
        with pytest.raises(GradientError, match="another thread"):
            derivative(f)(2.0)


def test_values_cannot_leave_through_another_thread():
    with pytest.raises(GradientError, match="would cut its gradient"):
        ua.grad(lambda w: w + in_a_thread(lambda: np.asarray(w * w)))(2.0)


@pytest.mark.parametrize(
    "leak",
    [
        lambda x, v: in_a_thread(float, x),
        lambda x, v: in_a_thread(float, v.value),
        lambda x, v: in_a_thread(lambda y: float(y * 2), v * v),
    ],
)
def test_values_cannot_leave_through_another_thread_beside_a_variable(leak):
    with pytest.raises(GradientError, match="would cut its gradient"):
        ua.grad(lambda x, v: x * v + leak(x, v), (0, 1))(2.0, ua.Variable(3.0))


def test_another_thread_may_log_a_variable_while_a_tape_is_open():
    v, mean = ua.Variable(3.0), ua.Variable(0.0)
    with ua.GradientTape() as tape:
        y = v * v
        mean.assign(y)
        assert in_a_thread(lambda: (float(v * 2), float(mean * 2))) == (6, 18)
    assert tape.gradient(y, v) == 6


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
    with pytest.raises(ua.errors.TraceError, match="another thread"):
        ua.function(lambda x: x * in_a_thread(lambda: v * v))(X)


def inherited_from(block):
    """The context of a thread that was started inside the block, which has since ended."""
    contexts = []
    block(lambda x: (contexts.append(contextvars.copy_context()), ua.sum(x))[1])
    return contexts[-1]


def under(context, f):
    with context:
        f(X)


@pytest.mark.parametrize(
    "block",
    [
        lambda f: under(ua.GradientTape(persistent=True), f),
        lambda f: under(ua.GradientTape(), lambda x: under(ua.ImmediateContext("jax"), f)),
        lambda f: under(ua.GradientTape(), ua.remat(f)),
        lambda f: under(ua.debug.check_numerics(), f),
        lambda f: under(Sandbox(), f),
        lambda f: ua.hessian(f)(X),
        lambda f: ua.jvp(f, (X,), (X,)),
        lambda f: ua.vmap(f)(X),
        lambda f: ua.function(ua.grad(f), freeze=True).trace(X),
        lambda f: ua.fixed_point(lambda x: 0 * f(x), 0.0),
    ],
)
def test_a_thread_that_outlives_the_context_that_it_inherited(block):
    v, generator = ua.Variable(1.0), ua.random.Generator(0)

    def work():
        v.assign_add(1)
        square = v * v
        alive = weakref.ref(square)
        found = float(square), float(generator.uniform()), float(ua.log(0 * v))
        del square
        assert alive() is None
        assert ua.function(ua.grad(ua.remat(lambda v: v * v)))(v) == 4
        assert ua.cond(v > 0, lambda: 1.0, lambda: 1 / 0) == 1
        return found

    found = in_a_thread(inherited_from(block).run, work)
    assert found == (4, float(ua.random.Generator(0).uniform()), -np.inf)
    assert v.item() == 2


def test_a_task_that_outlives_a_tape_can_enter_it_again():
    v, tape = ua.Variable(3.0), ua.GradientTape()

    async def later():
        missed = v * v
        with tape:
            return missed + v * v

    async def main():
        with tape:
            task = asyncio.create_task(later())
        return await task

    assert tape.gradient(asyncio.run(main()), v) == 6


def test_a_transparent_op_returns_all_of_its_outputs_at_every_call():
    both = ua.Op("test_both", lambda x, y: (x, y), multiple=True, transparent=True)
    try:
        for _ in range(2):  # the second call finds whatever the first one cached
            outputs = both.apply(ua.asarray(X), ua.asarray(-X))
            assert [y.tolist() for y in outputs] == [[1.0, 2.0], [-1.0, -2.0]]
    finally:
        del OPS[both.name]


def test_a_failed_trace_stops_following_other_threads():
    followers_before = set(open_followers)
    with pytest.raises(ZeroDivisionError) as failure:
        trace(lambda: 1 / 0)
    assert failure.tb is not None  # the traceback keeps the trace's follower alive
    assert open_followers <= followers_before
