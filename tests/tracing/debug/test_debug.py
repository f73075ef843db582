"""Tests `debug.print`, `debug.dump` and `debug.check_numerics`."""

import contextlib
import inspect

import numpy as np
import pytest

import unified_api as ua
from unified_api.core import OPS
from unified_api.debug import check_numerics
from unified_api.errors import NumericsError
from unified_api.testing import assert_close

X = np.array([1.0, 2.0, 3.0])


def test_the_gradient_of_a_composite_is_named_for_it(ua_mode):
    magnify = ua.Op("test_magnify", lambda x: x, definition=lambda x: x * 1e10)

    def model(x):
        with ua.debug.check_numerics():
            return ua.grad(lambda x: 1e300 * ua.sum(magnify(x)))(x)

    try:
        with pytest.raises(ua.errors.NumericsError, match="the gradient of test_magnify made"):
            ua_mode.run(model, np.zeros(8))
    finally:
        del OPS["test_magnify"]


def test_print_runs_at_every_call_in_order(ua_mode, capsys):
    @ua.function
    def report(x):
        ua.cond(x > 1, lambda: ua.debug.print("large", x), lambda: ua.debug.print("small"))

    @ua.function
    def model(xs):
        ua.debug.print("start")
        ua.debug.print("start")
        ua.scan(lambda _, x: (None, report(x)), None, xs[:2])
        ua.while_loop(lambda i: i < 2, lambda i: ua.debug.print(i=i) or i + 1, 0)
        last = xs[2]
        report(last)
        report(last)

    model(X)
    model(X)
    once = ["start", "start", "small", "large 2.0", "i=0", "i=1", "large 3.0", "large 3.0"]
    assert capsys.readouterr().out.splitlines() == once * 2


@pytest.mark.parametrize("outside", [False, True])
def test_a_backward_pass_prints_nothing_again(ua_mode, capsys, outside):
    def step(total, x):
        ua.debug.print(x)
        return ua.cond(x > 0, lambda: ua.debug.print("yes") or total * x * x, lambda: total), None

    def loss(xs):
        return ua.scan(step, 1.0, xs)[0]

    def second(f):
        return ua.grad(lambda xs: ua.sum(ua.grad(f)(xs)))

    model = second(ua.function(loss)) if outside else ua.function(second(loss))
    assert_close(model(X[:2]), [16, 10])
    assert capsys.readouterr().out.split() == ["1.0", "yes", "2.0", "yes"]


def test_nothing_is_printed_after_a_failure(ua_mode, capsys):
    def model(x, i):
        ua.debug.print("before")
        ua.debug.print("after", x[i])

    with pytest.raises(IndexError):
        ua_mode.run(model, X, np.int64(7))
    assert capsys.readouterr().out == "before\n"


def test_what_print_shows(capsys):
    @ua.function
    def model(x):
        ua.debug.print({"x": x, "n": [2, None]}, ua.float32, ua.Variable(1))
        ua.debug.print("{} and {mean:.1f}, {:.2f}", "text", x, mean=x.mean())
        ua.debug.print("{}")
        ua.debug.print("{0.real}", x)
        ua.debug.print()

    model(X)
    assert capsys.readouterr().out.splitlines() == [
        "{'x': [1. 2. 3.], 'n': [2, None]} float32 1",
        "text and 2.0, [1.00 2.00 3.00]",
        "{}",
        "{0.real} [1. 2. 3.]",
        "",
    ]
    with pytest.raises(ua.errors.ArgumentError, match="cannot fill"):
        ua.debug.print("{} {}", X)


def test_dump(ua_mode, tmp_path):
    folder = tmp_path / "new"

    @ua.function
    def model(xs):
        ua.debug.dump(folder, xs / 3, state={"../w": xs.astype(ua.bfloat16)})
        ua.scan(lambda _, x: (None, ua.debug.dump(folder, x=x)), None, xs[:2])

    model(X)
    model(X + 1)
    files = sorted(folder.iterdir())
    assert [file.name for file in files[:5]] == [
        *("000000_0.npy", "000000_state_w.npy", "000001_x.npy", "000002_x.npy", "000003_0.npy")
    ]
    expected = [y for x in (X, X + 1) for y in (x / 3, x.astype(np.float32), x[0], x[1])]
    assert_close(list(map(np.load, files)), expected, check_dtype=True)


def test_dump_needs_a_folder_and_tensors(tmp_path):
    for arguments in [(X,), (tmp_path, "text")]:
        with pytest.raises(ua.errors.ArgumentTypeError, match="dump"):
            ua.debug.dump(*arguments)


def checked(place, mode, model, *args):
    def inside(*args):
        with check_numerics():
            return model(*args)

    if place == "inside":
        return mode.run(inside, *args)
    with check_numerics():
        return mode.run(model, *args)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


def looped(xs):
    def step(total, x):
        shifted = x - 2
        root = ua.cond(x < 9, lambda: ua.sqrt(shifted), lambda: x)
        return total + root, None

    return ua.scan(step, 0.0, xs)[0]


@pytest.mark.parametrize("place", ["inside", "around"])
def test_check_numerics_names_the_op_and_line(ua_mode, place):
    at = rf".*\n.*test_debug\.py:{line_of(looped, 'sqrt')}$"
    with pytest.raises(NumericsError, match="^sqrt made a NaN" + at):
        checked(place, ua_mode, looped, X)
    with pytest.raises(NumericsError, match="^the gradient of sqrt made an infinity" + at):
        checked(place, ua_mode, ua.grad(looped), X + 1)


def test_check_numerics_with_a_tape_and_a_graph_compiled_earlier(ua_mode):
    model = ua.function(lambda x: ua.sum(ua.sqrt(x - 1)))
    assert np.isinf(ua.grad(model)(X)[0].item())
    with check_numerics(), pytest.raises(NumericsError, match="gradient of sqrt"):
        ua.grad(model)(X)
    assert np.isnan(model(-X).item())


@pytest.mark.parametrize("place", ["inside", "around"])
def test_check_numerics_raises_no_false_alarm(ua_mode, place):
    def loss(x):
        masked = ua.where(x > 0, x, -np.inf) + 1
        return ua.logsumexp(masked) + ua.sum(ua.where(x > 0, ua.sqrt(x), 0) + x**2.5)

    with ua.ImmediateContext("numpy"):
        expected = ua.grad(loss)(X - 1)
    assert_close(checked(place, ua_mode, ua.grad(loss), X - 1), expected)


def test_an_old_infinity_does_not_hide_a_new_one():
    with pytest.raises(NumericsError, match="divide made an infinity"), check_numerics():
        1 / ua.asarray([np.inf, 0.0])
    with pytest.raises(NumericsError, match="sum made a NaN"), check_numerics():
        ua.sum(np.array([np.inf, -np.inf]))


def test_check_numerics_names_a_custom_op():
    spoil = ua.custom_op(lambda x: x * np.nan, name="spoil")
    with pytest.raises(NumericsError, match="spoil made a NaN"), check_numerics():
        spoil(X)


@pytest.mark.parametrize("traced", [False, True])
def test_a_bad_gradient_reaches_no_variable(traced):
    w = ua.Variable(0.0)

    def step():
        w.assign(ua.grad(ua.sqrt)(w))

    with contextlib.suppress(NumericsError), check_numerics():
        (ua.function(step) if traced else step)()
    assert w.item() == 0


def test_partial_shapes(capsys):
    def model(x):
        with check_numerics():
            ua.debug.print(x)
            return ua.grad(lambda x: ua.sum(ua.sqrt(x)))(x)

    graph = ua.function(model).trace(ua.TensorSpec((None,), ua.float64))
    assert_close(graph(X), 0.5 / np.sqrt(X))
    assert capsys.readouterr().out == "[1. 2. 3.]\n"
    with pytest.raises(NumericsError, match="gradient"):
        graph(X - 1)
