"""Tests the native running totals, `prod`, `argmax` and `argmin` against the NumPy backend."""

import numpy as np
import pytest

import unified_api as ua

RNG = np.random.default_rng(0)
# One long line, many short lines, a few neighbouring lines, a ragged block, and an unrolled fold.
CASES = [((1501,), 0), ((37, 9), 1), ((3, 20, 3), 1), ((2, 9, 2055), 1), ((4, 3), 1)]


def slow(*dtypes):
    return [pytest.param(dtype, marks=pytest.mark.slow) for dtype in dtypes]


def assert_same_as_numpy(f, x):
    assert "0 on NumPy" in ua.debug.fusion_report(ua.function(f).trace(x))
    expected = ua.run(f, x, mode="numpy-eager")
    for found, wanted in zip(ua.run(f, x, mode="native-traced"), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, *slow(np.float64, np.float16, np.int64, np.uint8)])
@pytest.mark.parametrize(("shape", "axis"), CASES)
def test_running_totals_round_as_numpy_does(dtype, shape, axis):
    x = RNG.uniform(0.9, 1.1 if np.dtype(dtype).kind == "f" else 9, shape).astype(dtype)
    totals = lambda x: (
        ua.cumulative_sum(x, axis, dtype=dtype),
        ua.cumulative_prod(ua.flip(x, axis), axis, dtype=dtype),
        ua.prod(x, axis, dtype=dtype),
    )
    assert_same_as_numpy(totals, x)


@pytest.mark.parametrize("shape", [(70,), (9, 13)])
def test_complex_running_totals(shape):
    z = np.exp(1j * RNG.normal(size=shape))
    totals = lambda xp, z: (xp.cumulative_sum(z, axis=0), xp.cumulative_prod(z, axis=0))
    found = ua.run(lambda z: totals(ua, z), z, mode="native-traced")
    np.testing.assert_allclose(found, totals(np, z), rtol=1e-13)


def test_a_product_stays_in_range_where_numpy_does():
    x = np.tile([1e-200, 1e-100, 1e200, 1e200, 1e-100], (4, 10))
    assert_same_as_numpy(lambda x: (ua.prod(x), ua.prod(x, 1), ua.prod(x[0, :5])), x)


@pytest.mark.parametrize("dtype", [np.float64, np.bool_, *slow(np.float32, np.int8, np.uint64)])
@pytest.mark.parametrize(("shape", "axis"), [*CASES, ((9, 21), 1), ((9, 21), None)])
def test_the_first_extreme_or_nan_is_found(dtype, shape, axis):
    x = RNG.integers(-9, 9, shape).astype(dtype)
    if x.dtype.kind == "f":
        x[RNG.random(shape) < 0.03] = np.nan
    assert_same_as_numpy(lambda x: (ua.argmax(x, axis), ua.argmin(x, axis)), x)
