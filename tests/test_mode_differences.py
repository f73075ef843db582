"""Tests each way in which the manual says that modes can differ, and its remedy.

XLA's arithmetic depends on its version and on the processor. So a test of that arithmetic accepts
either NumPy's answer or the one different answer that the page describes.
"""

import math
from fractions import Fraction

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

X = np.array([0.0, 4.0])


def both(model, *args, other="numpy-traced"):
    """Return the results of the model in numpy-eager and in the other mode."""
    return [ua.run(model, *args, mode=mode) for mode in ("numpy-eager", other)]


def test_the_order_of_a_sum():
    x = np.array([1e16, *[1.0] * 100, -1e16])
    for total in both(ua.sum, x, other="jax-eager"):
        assert 0 <= total.item() <= 200  # each 1 that meets 1e16 is rounded to 0 or to 2
    assert_close(both(ua.sum, x[1:-1], other="jax-eager"), [100, 100], rtol=0)


def test_the_last_bits_of_a_function():
    results = both(ua.sin, np.linspace(0, 3, 100, dtype=np.float32), other="jax-eager")
    np.testing.assert_array_max_ulp(*map(np.asarray, results), maxulp=4)


@pytest.mark.parametrize(
    ("model", "x", "as_written", "rewritten"),
    [
        (lambda x: x * 1.5, 1e-310, 1e-310 * 1.5, 0.0),
        (lambda x: x * x - 0.01, 0.1, 0.1 * 0.1 - 0.01, float(Fraction(0.1) ** 2 - Fraction(0.01))),
        (lambda x: 1 / (x + 0), -0.0, math.inf, -math.inf),
    ],
    ids=["denormal", "fused", "zero"],
)
def test_xla_arithmetic(model, x, as_written, rewritten):
    eager, compiled = both(model, np.full(2, x), other="jax-traced")
    assert eager[0].item() == ua.run(model, np.full(2, x), mode="numpy-traced")[0].item()
    assert eager[0].item() == as_written != rewritten
    assert compiled[0].item() in (as_written, rewritten)


def test_the_parts_of_a_complex_infinity():
    eager, compiled = both(lambda z: z * 1, np.complex128(np.inf), other="jax-traced")
    assert math.isnan(eager.item().imag)
    assert compiled.item().real == math.inf and not abs(compiled.item().imag) > 0


def test_a_power_of_a_complex_infinity():
    eager, compiled = both(ua.pow, np.complex128(np.inf), np.complex128(-1), other="native-traced")
    assert np.isnan(eager.item()) and compiled.item() == 0


def test_how_far_an_infinity_in_a_transform_spreads():
    results = both(ua.fft.rfft, np.array([1, np.inf, 0, 0]), other="native-traced")
    eager, compiled = (np.asarray(z).view(np.float64) for z in results)
    assert not np.isnan(eager).any() and np.isnan(compiled).any()


def test_how_far_a_nan_in_a_filter_spreads():
    filters = np.float32([np.nan, 1]).reshape(1, 2, 1, 1)
    model = ua.grad(lambda x: ua.sum(ua.nn.conv2d(x, filters)))
    eager, compiled = both(model, np.ones((1, 1, 3, 1), np.float32), other="jax-traced")
    assert_close(eager.reshape(3), [np.nan, np.nan, 1])
    assert np.isnan(compiled[0, 0, :2]).all() and not abs(compiled[0, 0, 2].item() - 1) > 0


def test_python_side_effects():
    log, count = [], ua.Variable(0)
    model = ua.function(lambda: (log.append("ran"), count.assign_add(1)))
    model(), model()
    assert (len(log), count.item()) == (1, 2)


def test_a_static_error_comes_first():
    for mode, error in [("numpy-eager", IndexError), ("numpy-traced", ua.errors.ShapeError)]:
        with pytest.raises(error):
            ua.run(lambda x, i: (x[i], x + np.ones(3)), X, np.int64(7), mode=mode)


def test_none_against_zeros():
    v = ua.Variable(1.0)

    def model(x, unconnected):
        with ua.GradientTape() as tape:
            y = ua.cond(x[1] > 0, lambda: x, lambda: x * v)
        return tape.gradient(y, v, unconnected=unconnected)

    assert_close(both(model, X, "none"), [None, 0])
    assert_close(both(model, X, "zeros"), [0, 0])


def test_a_backward_pass_runs_a_branch_again():
    calls = []
    noted = ua.custom_op(lambda x: calls.append(x) or x, vjp=lambda g, x: (g,))
    model = ua.grad(lambda x: ua.cond(x[0] < 9, lambda: ua.sum(noted(x) ** 2), x.sum) ** 2)
    for mode, expected in [("numpy-eager", 1), ("numpy-traced", 2)]:
        calls.clear()
        assert_close(ua.run(model, X, mode=mode), 4 * X * (X @ X))
        assert len(calls) == expected


@pytest.mark.parametrize("construct", ["cond", "while_loop", "remat"])
def test_a_second_derivative_through_a_backward_that_clips(construct):
    clipped = ua.custom_op(lambda x: x, backward=lambda g, x: (ua.clip(g, -1, 1),))
    body = lambda x: ua.sin(clipped(x)) * x
    run_once = {
        "cond": lambda x: ua.cond(x > 0, body, ua.negative, x),
        "while_loop": lambda x: ua.while_loop(
            lambda state: state[0] < 1, lambda state: (state[0] + 1, body(state[1])), (0, x)
        )[1],
        "remat": ua.remat(body),
    }[construct]
    scan_once = lambda x: ua.scan(lambda x, _: (body(x), None), x, length=1)[0]
    second = lambda f: ua.grad(ua.grad(lambda x: 3 * f(x) ** 2))
    x = np.float64(0.6)

    eager, traced = both(second(run_once), x)
    assert abs(traced.item() - eager.item()) > 0.1
    assert_close(both(second(body), x), [eager, eager])
    assert_close(both(second(scan_once), x), [eager, eager])


def test_assignments_before_a_failure():
    for mode, expected in [("numpy-eager", 1), ("numpy-traced", 0)]:
        v = ua.Variable(0)
        with pytest.raises(IndexError):
            ua.run(lambda v, x, i: (v.assign(1), x[i]), v, X, np.int64(7), mode=mode)
        assert v.item() == expected


def test_a_variable_that_is_made_lazily():
    class Layer:
        w = None

        @ua.function
        def __call__(self, x):
            if self.w is None:
                self.w = ua.Variable(ua.ones_like(x))
            return self.w * x

    with pytest.raises(ua.errors.TraceError, match="outlives"):
        Layer()(X)
    layer = Layer()
    with ua.eager():
        layer(X)
    assert_close(layer(X), X)


@pytest.mark.parametrize(
    "model",
    [lambda n: 2 * n, lambda n: n + n, lambda n: -n - n - n, lambda n: n**2, lambda n: n << 1],
)
def test_a_dynamic_number(model):
    function = ua.function(model, dynamic="n")
    with ua.eager():
        assert function(2**62) == model(2**62)
    assert_close(function(2**30), np.int64(model(2**30)), check_dtype=True)
    with pytest.raises(ua.errors.ArgumentError, match="64 bits"):
        function(2**62)


def test_a_dynamic_divisor():
    function = ua.function(lambda n: (7 // n, 7 % n, n // 2, 1 << n), dynamic="n")
    assert_close(function(2), (3, 1, 1, 4))
    with pytest.raises(ua.errors.ArgumentError, match="divided by 0"):
        function(0)
