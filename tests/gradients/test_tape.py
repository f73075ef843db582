"""Tests the gradient tape, and the reverse-mode transforms that are built on it."""

import contextlib
import copy
import functools
import logging
import math
import pickle
import tracemalloc

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import GradientError, TracedValueError
from unified_api.testing import assert_close

X = np.array([0.0, 1.0, 4.0])


def directly(f):
    return f


WRAPPERS = pytest.mark.parametrize("wrap", [directly, ua.function])


@pytest.fixture(params=["eager tape", "traced tape"])
def run(request):
    """Runs a function whose inner `ua.function`s are real in either case."""
    return lambda f, *args: (f if request.param == "eager tape" else ua.function(f))(
        *map(ua.asarray, args)
    )


def test_broadcasting_and_reuse(ua_mode):
    f = ua.grad(lambda a, row, s: ua.sum(a * row + row * row * s), (0, 1, 2))
    found = ua_mode.run(f, np.ones((3, 4), "f4"), np.full((1, 4), 2.0), np.float32(1))
    expected = np.full((3, 4), 2, "f4"), np.full((1, 4), 15.0), np.float32(48)
    assert_close(found, expected, check_dtype=True)


@WRAPPERS
def test_third_order(run, wrap):
    f = wrap(lambda x: ua.sin(x) * x)
    assert_close(run(ua.grad(ua.grad(ua.grad(f))), 0.7), -3 * np.sin(0.7) - 0.7 * np.cos(0.7))


def test_a_persistent_tape_differentiates_itself():
    f, x = ua.function(lambda x: ua.exp(ua.stop_gradient(x) * x) * x), ua.asarray(1.0)
    with ua.GradientTape(persistent=True) as tape:
        tape.watch(x)
        first = tape.gradient(f(x), x)
    assert_close((first, tape.gradient(first, x)), (2 * np.e, 3 * np.e))


def test_captures_are_differentiated(run):
    assert_close(run(ua.grad(lambda w: ua.sum(ua.function(lambda x: x * w)(X))), 2.0), 5)


def test_each_argument_has_its_own_identity(ua_mode):
    def model(x):
        return ua.grad(lambda a, b: a * b * x, (0, 1))(x, x), ua.grad(
            lambda a: a * ua.grad(lambda b: a + b)(a)
        )(x)

    assert_close(ua_mode.run(model, np.float64(3)), ((9, 9), 1))


def test_choosing_a_backend_keeps_the_tape():
    def model(x):
        with ua.ImmediateContext("jax"):
            y = x * x
        return ua.function(ua.sin, backend="jax")(y)

    assert_close(ua.grad(model)(2.0), 4 * np.cos(4))


def test_a_traced_function_is_one_entry_on_the_tape():
    x = ua.asarray(X)
    with ua.GradientTape() as tape:
        tape.watch(x)
        y, constant = ua.function(lambda x, c: (ua.exp(ua.sin(x)), c + 1))(x, X)
        assert_close(np.asarray(constant), X + 1)
    assert len(tape._entries) == 1
    assert_close(tape.gradient(y, x), np.exp(np.sin(X)) * np.cos(X))


@pytest.mark.parametrize("inner", [directly, ua.function])
@pytest.mark.parametrize("outer", [directly, ua.function])
def test_the_unselected_branch_adds_nothing(run, inner, outer):
    choose = outer(lambda x, y: ua.where(x > 0, y, 2 * x))
    f = lambda x: ua.sum(choose(x, inner(lambda x: x * ua.log(x) + ua.sqrt(x))(x)))
    assert_close(run(ua.grad(f), X), [2, 1.5, np.log(4) + 1.25])
    assert_close(run(ua.grad(lambda x: ua.sum(ua.grad(f)(x))), X), [0, 0.75, 0.25 - 1 / 32])
    assert_close(run(lambda x: ua.jvp(f, (x,), (np.ones(3),))[1], X), 4.75 + np.log(4))


def test_masks_combine(ua_mode):
    def model(x):
        y = ua.sqrt(x)
        rows = np.array([[False, True, False], [False, False, False]])
        return ua.sum(ua.where(rows, y, 0)) + ua.sum(ua.where(x > 2, y, 0))

    assert_close(ua_mode.run(ua.grad(model), X), [0, 0.5, 0.25])


def test_complex_gradient_is_steepest_ascent(ua_mode):
    z = np.complex128(3 + 4j)
    assert_close(ua_mode.run(ua.grad(lambda z: ua.abs(z) ** 2), z), 2 * z)
    pulled = ua_mode.run(lambda z: ua.vjp(ua.exp, z)[1](1.0)[0], np.complex128(1j))
    assert_close(pulled, np.exp(-1j))
    assert_close(ua_mode.run(lambda z: ua.jvp(ua.exp, (z,), (1j,))[1], z), 1j * np.exp(z))


def test_transforms(ua_mode):
    f = lambda p: {"y": p["a"] * p["b"], "n": ua.argmax(p["a"])}
    point = {"a": X, "b": np.float64(2)}
    expected = {"y": {"a": 2 * np.eye(3), "b": X}, "n": None}
    assert_close(ua_mode.run(ua.jacobian(f), point), expected)
    assert_close(ua_mode.run(ua.hessian(lambda x: ua.sum(x) ** 2), X), np.full((3, 3), 2))
    tangent = ua_mode.run(lambda: ua.jvp(ua.pow, (2.0, 3.0), (0.0, 1.0))[1])
    assert_close(tangent, 8 * np.log(2))
    with_aux = ua.grad(lambda x, y: (ua.sum(x), "aux"), (0, 1), has_aux=True)
    assert_close(ua_mode.run(with_aux, X, X), ((np.ones(3), np.zeros(3)), "aux"))


def test_python_floats_stay_weak():
    y, pullback = ua.vjp(ua.multiply, np.float32(2), 0.5)
    assert y.dtype == ua.float32
    assert_close(pullback(1.0), (0.5, 2))


def test_a_gradient_is_never_cut_silently():
    x = ua.asarray(2.0)
    with ua.GradientTape() as tape:
        tape.watch(x)
        y = x * x
        with pytest.raises(ValueError, match="stop_gradient"):
            np.sin(y)
        with pytest.raises(ValueError, match="stop_gradient"):
            ua.function(lambda: np.sin(y))()
        with pytest.raises(ua.errors.GradientError, match="stop_gradient"):
            float(y)
        assert y.item() == np.asarray(ua.stop_gradient(y)) == 4 and y > 0 and "4" in repr(y)
    assert np.asarray(y) == 4


def stored(x, dtype=float):
    u = np.zeros(2, dtype)
    u[0] = x**2
    return u[0]


def filled(x):
    u = np.zeros(2)
    u.fill(x)
    return u[0]


def in_forward_mode(f):
    return lambda x: ua.jvp(f, (x,), (1.0,))[1]


@pytest.mark.parametrize("derivative", [ua.grad, in_forward_mode, ua.jacobian, ua.hessian])
@pytest.mark.parametrize(
    "leave",
    [
        float,
        math.exp,
        stored,
        filled,
        np.float64,
        np.from_dlpack,
        lambda x: stored(x, np.float32),
        lambda x: complex(x).real,
        lambda x: math.fsum([x, x]),
        lambda x: np.array([x, x])[0],
        lambda x: np.fromiter([x], float)[0],
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_whatever_would_cut_a_gradient_raises(leave, derivative):
    for x in (1.0, np.float64(1)):
        with pytest.raises(GradientError, match="stop_gradient"):
            derivative(lambda x: x * leave(x))(x)
    with pytest.raises(GradientError, match="stop_gradient"):
        ua.grad(lambda x: x * leave(x))(ua.Variable(1.0))


def test_numpy_does_not_hide_that_a_value_is_traced():
    with pytest.raises(TracedValueError, match="traced tensor"):
        ua.function(stored).trace(np.float64(1))


@pytest.mark.parametrize("derivative", [ua.grad, in_forward_mode])
def test_looking_at_a_value_cuts_nothing(derivative, caplog):
    def f(x):
        logging.getLogger().warning("%.2f", x)
        shown = [f"{x:.2f}", "%.2f" % x, "%s %.2f" % ("", x), caplog.messages[-1]]  # noqa: UP031
        assert {text.strip() for text in shown} == {"1.50"}
        assert (int(x), math.floor(x), math.ceil(x), x.tolist()) == (1, 1, 2, 1.5)
        return x * x.item() * float(ua.stop_gradient(x))

    assert derivative(f)(1.5) == 2.25


def test_a_tape_that_has_given_its_gradient_holds_nothing_back():
    v = ua.Variable(2.0)
    with ua.GradientTape() as tape:
        v.assign_sub(tape.gradient(v * v, v))
        assert float(v) == -2


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_its_gradient(duplicate, ua_mode):
    x = ua.asarray(X.copy())  # in the user's memory
    with ua.GradientTape() as tape:
        tape.watch(x)
        y = x * duplicate(x)
    assert_close(tape.gradient(y, x), 2 * X)
    for derivative in (ua.grad, in_forward_mode):
        assert ua_mode.run(derivative(lambda x: x * duplicate(x)), np.array(3.0)) == 6


def test_the_gradient_of_an_outer_tape_inside_a_function():
    v = ua.Variable(2.0)
    closing_over = ua.function(lambda: tape.gradient(y, v), backend="numpy")
    for value in (2, 3):
        v.assign(value)
        with ua.GradientTape() as tape:
            y = v * v
        with pytest.raises(GradientError, match="cannot see into"):
            ua.function(lambda y: tape.gradient(y, v)).trace(y)
        with pytest.raises(GradientError, match="cannot see into"):
            ua.vmap(lambda y: tape.gradient(y, v))(y[None])
        assert closing_over() == 2 * value


def test_a_tape_that_is_used_on_both_sides_of_a_trace():
    x = ua.asarray(2.0)
    with ua.GradientTape() as tape, pytest.raises(GradientError, match="cannot see into"):
        ua.function(tape.watch).trace(x)

    def square(x):
        with tape:
            tape.watch(x)
            return x * x

    y = ua.function(square, freeze=True).trace(x)(x)
    with pytest.raises(GradientError, match="has finished"):
        tape.gradient(y, x)


def slope_of_product(a, b):
    with ua.GradientTape() as tape:
        tape.watch(a)
        y = a * b
    return tape.gradient(y, a)


@pytest.mark.parametrize(
    "model",
    [
        slope_of_product,
        lambda a, b: ua.function(slope_of_product)(a, b),
        lambda a, b: ua.remat(slope_of_product)(a, b),
        lambda a, b: ua.cond(a > 0, slope_of_product, lambda a, b: a, a, b),
    ],
)
def test_a_tape_follows_a_tensor_that_is_passed_twice(model, ua_mode):
    x, other = ua.asarray(2.0), ua.asarray(2.0)
    assert [ua_mode.run(model, x, y) for y in (x, other)] == [4, 2]
    assert [ua_mode.run(lambda a: model(a, x), y) for y in (x, other)] == [4, 2]
    assert [ua_mode.run(lambda b: model(x, b), y) for y in (x, other)] == [4, 2]
    assert ua_mode.run(ua.grad(lambda x: model(x, x)), x) == 2


def test_a_graph_holds_for_the_repeats_that_it_was_traced_with():
    x, other = ua.asarray(2.0), ua.asarray(2.0)
    graph = ua.function(slope_of_product).trace(x, x)
    assert graph(x, other) == 2
    with pytest.raises(ua.errors.TraceError, match="same tensor"):
        graph(x, x)
    without_a_tape = ua.function(ua.grad(ua.multiply), backend="numpy")
    assert [without_a_tape(x, y) for y in (x, other)] == [2, 2]
    assert without_a_tape.trace_count == 1


def test_each_carry_of_a_loop_is_a_tensor_of_its_own(ua_mode):
    def model(x):
        step = lambda pair, _: ((pair[0],) * 2, slope_of_product(pair[0], pair[1] * x))
        return ua.scan(step, (x, x), length=2)[1]

    assert_close(ua_mode.run(model, np.float64(2)), [4, 4])


def test_a_value_that_left_during_an_earlier_trace():
    w = ua.asarray(1.0)
    inner = ua.function(lambda x: x * math.exp(w))
    for f in (inner, ua.function(lambda x: inner(x))):
        assert_close(f(np.float64(1)), math.e)
        with ua.GradientTape() as tape, pytest.raises(GradientError, match="cut its gradient"):
            tape.watch(w)
            f(np.float64(1))


@pytest.mark.parametrize("wrap", [ua.function, ua.remat])
def test_a_source_that_is_a_result_of_a_call(wrap, ua_mode):
    def model(x):
        features = x * x
        return features, ua.sin(features)

    def slope(x, of_both):
        with ua.GradientTape() as tape:
            tape.watch(x)
            features, score = wrap(model)(x)
            y = 3 * features + (score if of_both else 0)
        return tape.gradient(y, features)

    x = ua.asarray(2.0)
    assert slope(x, False) == ua_mode.run(slope, x, False) == 3
    for call in (slope, functools.partial(ua_mode.run, slope)):
        with contextlib.suppress(GradientError) if ua_mode.traced else contextlib.nullcontext():
            assert_close(call(x, True), 3 + np.cos(4))


@pytest.mark.parametrize("size", [2, 100_000])
def test_watching_starts_where_it_is_asked_for(ua_mode, size):
    def model(x, late):
        with ua.GradientTape() as tape:
            tape.watch(x)
            y = x * late
            tape.watch(late)
            y = y + 5 * late
        return tape.gradient(y, late)

    assert_close(ua_mode.run(model, np.ones(size), np.ones(size)), np.full(size, 5))


@pytest.mark.parametrize("size", [2, None])
def test_watching_starts_at_the_same_place_whether_or_not_sizes_are_known(size):
    def model(x, late):
        with ua.GradientTape(persistent=True) as tape:
            tape.watch(x)
            before = x * late
            tape.watch(late)
            after = before * late
        assert tape.gradient(before, late) is None
        return tape.gradient(after, [x, late])

    spec, x, late = ua.TensorSpec((size,), ua.float64), np.array([10.0, 20]), np.array([1.0, 2])
    assert_close(ua.function(model).trace(spec, spec)(x, late), [late * late, x * late])
    outer = ua.grad(lambda x, late: ua.sum(model(x, late)[1]), argnums=1)
    assert_close(ua.function(outer).trace(spec, spec)(x, late), x)


def test_unconnected():
    x, z = ua.asarray(2.0), ua.asarray([1.0])
    with ua.GradientTape(persistent=True) as tape:
        tape.watch(x, z)
        y = x * x
    assert_close(tape.gradient(y, [x, z], unconnected="zeros"), [4, [0]])
    with pytest.raises(ValueError, match="after the tape's"):
        tape.gradient(y + 1, x, unconnected="error")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ua.grad(ua.exp)(X), ValueError, "scalar"),
        (lambda: ua.grad(ua.exp)(1), TypeError, "only floats"),
        (lambda: ua.grad(ua.exp, 1)(1.0), ValueError, "argnums"),
        (lambda: ua.grad(lambda x: (x, x))(1.0), TypeError, "has_aux"),
        (lambda: ua.vjp(ua.exp, X)[1](np.ones(2)), ValueError, "cotangent"),
        (lambda: ua.GradientTape().watch(X), TypeError, "asarray"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_tape_keeps_only_what_the_rules_read():
    def model(x):
        for _ in range(50):
            x = x * 0.5 + 1
        return ua.sum(x)

    x = np.ones(100_000)
    tracemalloc.start()
    gradient = ua.grad(model)(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * x.nbytes
    assert_close(gradient, np.full(x.shape, 0.5**50))


def test_a_function_is_traced_again_for_other_repeats(ua_mode):
    f, x, other = ua.function(slope_of_product), ua.asarray(2.0), ua.asarray(2.0)
    assert [f(x, y) for y in (x, other, x, other)] == [4, 2, 4, 2]
    assert f.trace_count == 2 * ua_mode.traced
