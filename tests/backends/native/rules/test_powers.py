"""Tests native powers of integers, and of floats whose base or exponent is broadcast or known."""

import mpmath as mp
import numpy as np
import pytest

import unified_api as ua
from tests.backends.native.codegen.test_elementary_functions import (
    FLOATS,
    assert_same,
    edges,
    native,
    ulps,
    worst,
)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64, np.uint64])
def test_integer_powers_wrap_as_in_numpy(dtype):
    info = np.iinfo(dtype)
    bases = np.array([0, 1, 2, 3, 7, info.max, info.min, info.min + 1, info.min // 50], dtype)
    exponents = np.array([0, 1, 2, 5, 7, 8, 63, 64, 100, info.max], dtype)
    every = lambda x, n: [x[:, None] ** n, 2**n, 3**n, x**21, x[3] ** n[0], x[3] ** n[-1]]
    with np.errstate(all="ignore"):
        np.testing.assert_equal(native(every, bases, exponents), every(bases, exponents))


def test_a_negative_integer_exponent_raises():
    with pytest.raises(ua.errors.ArgumentError, match="negative powers"):
        native(ua.pow, np.array([2, 3]), np.array([1, -1]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_broadcast_base_gives_the_same_bits(dtype):
    x, n = np.linspace(-1.9, 1.7, 23, dtype=dtype)[:, None], np.arange(-3, 30, dtype=dtype)
    bases, exponents = (each.flatten() for each in np.broadcast_arrays(x, n))
    assert worst(ua.pow, mp.power, bases, exponents)[0] <= 2
    assert_same(native(ua.pow, x, n).ravel(), native(ua.pow, bases, exponents))


@pytest.mark.parametrize("exponents", [np.arange(-2, 128), np.arange(4), np.arange(1023, 0, -19)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_from_a_table(dtype, exponents):
    rng = np.random.default_rng(0)
    x = np.concatenate([edges(dtype), rng.uniform(-2.1, 2.1, 8192 // len(exponents))]).astype(dtype)
    powers = lambda x: x[:, None] ** exponents.astype(dtype)
    report = ua.debug.fusion_report(ua.function(powers).trace(x))
    assert "exp_of_product" not in report.splitlines()[-1]
    table, info = native(powers, x), np.finfo(dtype)
    with np.errstate(all="ignore"):
        expected = powers(x)
    np.testing.assert_allclose(table, expected, 3 * info.eps, 2 * info.smallest_subnormal)
    np.testing.assert_array_equal(*[np.signbit(y[~np.isnan(y)]) for y in (table, expected)])
    with mp.workprec(120):
        for i, j in zip(rng.integers(23, len(x), 500), rng.integers(len(exponents), size=500)):
            assert ulps(table[i, j], mp.mpf(float(x[i])) ** int(exponents[j])) <= 2


def test_derivatives_of_a_polynomial_at_zero():
    f = lambda x: (x[:, None] ** ua.arange(5)).sum()
    for expected in (1, 2, 6):
        derivative = ua.grad(f)
        assert native(derivative, np.zeros(2048)).tolist() == [expected] * 2048
        f = lambda x, derivative=derivative: derivative(x).sum()


@pytest.mark.parametrize("dtype", FLOATS)
def test_edges_of_broadcast_and_known_operands(dtype):
    x, tolerance = edges(dtype), 4 * np.finfo(dtype).eps
    numbers = [0.0, 1.0, -1.0, 10.0, -2.0, 1.5, 17.0, 18.0, -np.inf, np.nan]
    with np.errstate(all="ignore"):
        assert_same(native(ua.pow, x[:, None], x), np.power(x[:, None], x), tolerance)
        powers = native(lambda x: [(c**x, x ** dtype(c)) for c in numbers], x)
        for c, (of_number, to_number) in zip(numbers, powers):
            assert_same(of_number, np.power(np.full_like(x, c), x), tolerance)
            assert_same(to_number, np.power(x, np.full_like(x, c)), tolerance)


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_of_two_and_ten_are_exact(dtype):
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    np.testing.assert_array_equal(native(lambda n: 2**n, n.astype(dtype)), np.ldexp(dtype(1), n))
    tens = native(lambda n: 10**n, np.arange(11, dtype=dtype))
    assert tens.tolist() == [10**n for n in range(11)]
