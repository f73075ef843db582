"""Tests loops whose examples take different numbers of steps, against a Python loop over them."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import IndexingError, NumericsError
from unified_api.testing import assert_close

TABLE = np.linspace(1, 2, 6)


def in_turn(f):
    """Do as `vmap` does for the first argument, with no batching."""
    return lambda xs, *shared: ua.stack([f(x, *shared) for x in ua.unstack(xs)])


def mapped(f):
    return lambda xs, *shared: ua.vmap(lambda x: f(x, *shared))(xs)


def native(f, *args):
    return ua.function(f, backend="native")(*args)


def shrunk(x, w):
    """Past its last step, an example's logarithm would be NaN."""
    step = lambda s: (s[0] - 1, ua.sin(s[1] * w) + ua.log(s[0]))
    return ua.sum(ua.while_loop(lambda s: s[0] > 0, step, (x, x * ua.ones_like(w)))[1])


def guarded(x, w):
    """Past its last step, an example would fail each check, and never leave the inner loops."""

    def step(state):
        i, total = state
        count_down = lambda: ua.while_loop(lambda j: j != 0, lambda j: j - 1, i - 1, max_steps=9)
        total = total * w + ua.asarray(TABLE)[6 - i] + count_down()
        total = ua.cond(total > 3, lambda: ua.cos(total), lambda: total + x)
        total += ua.scan(lambda _, j: (None, ua.asarray(TABLE)[6 - i - j]), None, ua.arange(2))[1][
            1
        ]
        return i - 1, ua.cond(i % 2 == 0, lambda: total + count_down(), lambda: total)

    return ua.while_loop(lambda s: s[0] > 0, step, (ua.astype(x, ua.int64), x))[1]


def examples(count):
    return np.arange(count) * 1.7 % 5 - 0.55


@pytest.mark.parametrize(("count", "width"), [(1, 1), (3, 2), (64, 1), (67, 3), (5, 40)])
def test_any_number_and_size_of_examples(count, width):
    args = examples(count), np.linspace(0.5, 1, width)
    assert_close(native(mapped(shrunk), *args), in_turn(shrunk)(*args))


def test_an_example_that_has_ended_neither_raises_nor_hangs():
    args = examples(35), np.float64(0.7)
    for f in (guarded, ua.grad(guarded)):
        assert_close(native(mapped(f), *args), in_turn(f)(*args))


def test_an_example_that_is_still_going_raises():
    xs = np.append(examples(34), 13)
    with pytest.raises(IndexingError, match="index -7"):
        native(mapped(guarded), xs, np.float64(0.7))
    with pytest.raises(NumericsError, match="max_steps=9"):
        native(mapped(guarded), np.minimum(xs, 11), np.float64(0.7))


def gradient_of_sum(each):
    return ua.grad(lambda xs, w: ua.sum(each(shrunk)(xs, w)[1:] ** 2), (0, 1))


TRANSFORMED = {
    "grad of vmap": gradient_of_sum,
    "vmap of grad": lambda each: each(ua.grad(shrunk, 1)),
    "hessian": lambda each: ua.hessian(lambda xs, w: ua.sum(each(shrunk)(xs, w))),
    "forward": lambda each: ua.jacobian(each(shrunk), (0, 1), method="forward"),
    "two maps": lambda each: lambda xs, w: each(each(shrunk))(ua.stack([xs, xs + 1]), w),
    "crossed": lambda each: lambda xs, w: each(lambda v: each(shrunk)(xs, v))(w),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_a_transform_gives_another_mapped_loop(name):
    args = ua.asarray(examples(5)), ua.asarray([0.5, 0.9])
    expected = TRANSFORMED[name](in_turn)(*args)
    for backend in ("numpy", "native"):
        graph = ua.function(TRANSFORMED[name](mapped), backend=backend)
        assert_close(graph(*args), expected)
    ops = {node.op.name for node in graph.trace(*args).nodes}
    assert "mapped_loop" in ops and not ops & {"while_loop", "rewind"}


def test_the_gradient_of_a_large_shared_input(ua_mode):
    def f(x, w):
        step = lambda s: (s[0] - 1, ua.tanh(w @ s[1]))
        return ua.sum(ua.while_loop(lambda s: s[0] > 0, step, (x, w[0]))[1])

    args = examples(3), np.sin(np.arange(256)).reshape(16, 16)
    total = lambda each: ua.grad(lambda xs, w: ua.sum(each(f)(xs, w)), 1)
    assert_close(ua_mode.run(total(mapped), *args), total(in_turn)(*args))


def test_an_example_that_is_not_selected_adds_no_nan(ua_mode):
    roots = ua.vmap(lambda x: ua.while_loop(lambda y: (y > 2) | (y < 0), ua.sqrt, x))
    gradient = ua_mode.run(ua.grad(lambda xs: roots(xs)[0]), np.array([4.0, -1.0]))
    assert_close(gradient, [0.25, 0])


def test_a_backward_that_assigns_a_variable_runs_in_lock_step():
    visits = ua.Variable(0)
    counted = ua.custom_gradient(lambda x: (x, lambda g: visits.assign_add(1) or g))
    halved = lambda x: ua.while_loop(lambda y: y > 1, lambda y: counted(y / 2), x)
    gradient = ua.function(ua.grad(lambda xs: ua.sum(ua.vmap(halved)(xs))))
    assert_close(gradient(np.array([2.0, 8.0])), [1 / 2, 1 / 8])
    assert visits.item() == 3


def test_a_saved_loop_is_still_mapped(tmp_path):
    args = examples(5), np.array([0.5])
    ua.save(ua.function(mapped(shrunk)).trace(*args), tmp_path / "graph")
    loaded = ua.load(tmp_path / "graph")
    gradient = lambda f: ua.grad(lambda xs, w: ua.sum(f(xs, w)), (0, 1))
    assert_close(native(gradient(loaded), *args), gradient(in_turn(shrunk))(*args))


def test_python_kernels_run_only_for_the_steps_that_are_taken():
    calls = []
    counted = ua.custom_op(lambda x: calls.append(0) or x - 1)
    f = ua.function(ua.vmap(lambda x: ua.while_loop(lambda y: y > 0, counted, x)), backend="native")
    f(np.array([1.0, 50.0, 0.0, 2.0]))
    calls.clear()
    f(np.array([1.0, 50.0, 0.0, 2.0]))
    assert len(calls) == 53


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)])
def test_an_empty_batch(shape):
    f = ua.value_and_grad(lambda x: shrunk(x, TABLE))
    for _ in shape:
        f = ua.vmap(f)
    assert_close(native(f, np.zeros(shape)), (np.zeros(shape), np.zeros(shape)))
