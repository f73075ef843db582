"""Tests that long native sums stay accurate, however their loops are ordered and split."""

import math

import numpy as np
import pytest

import unified_api as ua


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((4_000_003,), 0),
        ((3, 700_001), 1),
        ((700_001, 3), 0),
        ((60_001, 64), 0),
        ((900, 2, 900), (0, 2)),
    ],
)
def test_long_sums_are_as_accurate_as_pairwise_ones(shape, axis, dtype):
    x = np.full(shape, 0.1, dtype)  # whose rounding errors all lean one way
    found = np.asarray(ua.function(lambda x: ua.sum(x, axis), backend="native")(x))
    exact = math.fsum([float(x.flat[0])] * (x.size // found.size))
    assert abs(found.astype(float) / exact - 1).max() <= 4 * np.finfo(dtype).eps


def test_a_long_sum_keeps_its_infinities():
    x = np.ones((4, 50_000))
    x[1, 77], x[2, 77], x[2, -1], x[3] = np.inf, np.inf, -np.inf, 1e308
    found = ua.function(lambda x: ua.sum(x, 1), backend="native")(x)
    np.testing.assert_array_equal(found, [50_000, np.inf, np.nan, np.inf])


@pytest.mark.parametrize("size", [3, 5, 7, 17, 23, 131])
def test_a_hot_loop_is_right_for_any_remainder_of_lanes(size):
    def step(y, a):
        return y * 0.5 + (a @ y) / size, (y * y).sum()

    y, a = np.ones(size), np.random.default_rng(0).random((size, size))
    run = ua.function(
        lambda y, a: ua.scan(lambda y, _: step(y, a), y, length=3000), backend="native"
    )
    found, _ = run(y, a)
    for _ in range(3000):
        y, _ = step(y, a)
    np.testing.assert_allclose(found, y, rtol=1e-11)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(256, 256), (3, 131, 512), (512, 72)])
def test_a_transposition_with_rows_that_crowd_the_cache(shape, dtype):
    x = np.random.default_rng(0).random(shape).astype(dtype)
    found = ua.function(lambda x: ua.roll(x.mT, 1, -1) * 2, backend="native")(x)
    np.testing.assert_array_equal(found, np.roll(x.mT, 1, -1) * 2)
