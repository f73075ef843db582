"""Tests that native code gives NumPy's bits in float16 and bfloat16."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.backends.native.codegen import half_conversions, jit

HALVES = pytest.mark.parametrize("dtype", [ua.float16, ua.bfloat16], ids=str)


def assert_same_bits(actual, expected):
    for ours, theirs in zip(ua.tree.leaves(actual), ua.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert ours.dtype == theirs.dtype
        with np.errstate(invalid="ignore"):
            ours, theirs = ours.astype(float), theirs.astype(float)
        np.testing.assert_array_equal(ours, theirs)
        np.testing.assert_array_equal(*[np.signbit(x[~np.isnan(x)]) for x in (ours, theirs)])


def check(f, *arrays):
    native = ua.function(f, backend="native")
    assert_same_bits(native(*arrays), ua.function(f, backend="numpy")(*arrays))
    assert " 0 on NumPy" in ua.debug.fusion_report(native.trace(*arrays))


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def check_conversions(dtype):
    """Check every value widened, and the numbers at and beside every tie rounded."""
    x = every_value(dtype)
    with np.errstate(all="ignore"):
        wide = x.astype(float)
        assert_same_bits(ua.function(lambda x: x.astype(float), backend="native")(x), wide)
        finite = np.isfinite(wide)
        low, high = x[finite], np.roll(x, -1)[finite]  # past the largest number comes infinity
        gaps = np.where(np.isinf(high), wide[finite] - np.roll(wide, 1)[finite], 0)
        ties = np.where(
            np.isinf(high), wide[finite] + gaps / 2, (wide + np.roll(wide, -1))[finite] / 2
        )
    even = np.where(low.view(np.uint16) % 2, high, low)
    for source in (np.float32, np.float64):
        tie = ties.astype(source)
        inputs = np.stack([np.nextafter(tie, 0), tie, np.nextafter(tie, tie * np.inf)])
        rounded = ua.function(lambda x: x.astype(dtype), backend="native")
        assert_same_bits(rounded(inputs), np.stack([low, even, high]))
        assert_same_bits(ua.astype(inputs, dtype), np.stack([low, even, high]))
        extremes = np.array([np.inf, -np.inf, np.nan, np.finfo(source).max, 1e-45], source)
        assert_same_bits(rounded(extremes), np.array([np.inf, -np.inf, np.nan, np.inf, 0], dtype))


@HALVES
def test_conversions_round_once_to_even(dtype):
    check_conversions(dtype)


def test_conversions_on_a_processor_that_has_no_instructions_for_them(monkeypatch):
    monkeypatch.setattr(half_conversions, "converts_float16", lambda: False)
    monkeypatch.setattr(jit, "_compiled", {})
    check_conversions(ua.float16)


@HALVES
def test_each_op_rounds(dtype):
    a = every_value(dtype)
    b = np.random.default_rng(0).permutation(a)
    arithmetic = lambda a, b: [a * b + a, a / b - b, ua.sqrt(a), a // b, a % b, ua.round(a)]
    others = lambda a, b: [
        ua.nextafter(a, b),
        ua.where(a < b, a, -b),
        ua.sign(a),
        a.astype(ua.int8),
    ]
    check(lambda a, b: arithmetic(a, b) + others(a, b), a, b)
    check(lambda a: [a.astype(to) for to in (ua.float16, ua.bfloat16, ua.bool)], a)


@HALVES
def test_sums_and_products_accumulate_in_float32(dtype):
    x = np.ones((3, 4100), dtype)
    index = np.zeros(4100, int)
    check(lambda x, i: (x.sum(1), x @ x.T, x[0, :2].at[i].add(x[0]), x.max(), x.argmax()), x, index)


@HALVES
def test_a_loop_updates_a_part_without_converting_the_rest(dtype):
    def f(x):
        def step(x, i):
            return x.at[0, i + 1].add(x[1, i] * 0.3).at[:, i].multiply(0.7), x[0, i]

        return ua.scan(step, x, ua.arange(99))

    x = np.linspace(0, 1, 1000).astype(dtype).reshape(2, 500)
    check(f, x)
    assert "1000: astype" not in ua.debug.fusion_report(ua.function(f).trace(x))


def test_constant_indices_that_repeat_still_accumulate():
    check(lambda x: x.at[np.array([1, -2, 1])].add(x), np.array([1, 2048, 1], np.float16))
