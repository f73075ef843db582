"""Tests native elementary functions against mpmath, and arithmetic against NumPy bit for bit."""

import itertools
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import unified_api as ua
from unified_api.backends.native.codegen import (
    coefficients,
    elementary_functions,
    elementwise,
    fit_coefficients,
)
from unified_api.backends.native.ir.operations import OPERATIONS

FLOATS = [np.float32, np.float64]
INVERSES = ["log2", "log10", "asinh", "acosh", "atanh", "asin", "acos", "atan"]
CIRCULAR = ["sin", "cos", "tan"]
NAMES = [*INVERSES, "exp", "expm1", "log", "log1p", "sinh", "cosh", "tanh", *CIRCULAR, "erf"]
EXACT = {"log2": lambda x: mp.log(x, 2)}
COUNTS = [600, pytest.param(8_000, marks=pytest.mark.slow)]


def native(f, *arrays):
    return ua.tree.map(np.asarray, ua.function(f, backend="native")(*arrays))


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 2, 3, 1e10, info.max, np.inf]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def arguments(dtype, count):
    """Return floats of every exponent, and more near 0, 1, `exp`'s limits and quarter turns."""
    rng, info = np.random.default_rng(count), np.finfo(dtype)
    uniform = lambda size: rng.uniform(-size, size, count)
    limit = np.log(float(info.max))
    groups = [
        *(uniform(1.3), uniform(7), uniform(1.06 * limit), uniform(2e6), 1 + uniform(1) ** 9),
        np.exp(rng.uniform(np.log(float(info.smallest_subnormal)), limit, count))
        * np.sign(uniform(1)),
        np.round(uniform(1) ** 5 * 6e5) * (np.pi / 2),
    ]
    return np.concatenate(groups).astype(dtype)


def ulps(found, exact):
    """Return the error in units of the spacing of the floats around the exact value."""
    info = np.finfo(found.dtype)
    if not isinstance(exact, mp.mpf):
        return 0 if np.isnan(found) else np.inf
    if abs(exact) > float(info.max) or not np.isfinite(found):
        return 0 if abs(exact) > float(info.max) and found == mp.sign(exact) * np.inf else np.inf
    exponent = max(mp.frexp(exact)[1] - 1, info.minexp) if exact else info.minexp
    return float(abs(mp.mpf(float(found)) - exact) / mp.ldexp(1, exponent - info.nmant))


def worst(ours, exact, *arrays):
    """Return the largest error in ulps, and the arguments that give it."""
    with mp.workprec(120):
        points = zip(native(ours, *arrays), *[x.tolist() for x in arrays])
        return max((ulps(y, exact(*map(mp.mpf, xs))), xs) for y, *xs in points)


@pytest.mark.parametrize("count", [150, COUNTS[1]])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", NAMES)
def test_functions_are_within_two_ulp(name, dtype, count):
    x = arguments(dtype, count)
    if name in ("exp", "expm1", "sinh", "cosh", "tanh", "erf"):
        x = np.clip(x, -1e4, 1e4)  # for mpmath's sake
    ours = ua.special.erf if name == "erf" else getattr(ua, name)
    assert worst(ours, EXACT.get(name) or getattr(mp, name), x)[0] <= 2


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_are_within_two_ulp(dtype, count):
    x, rng = abs(arguments(dtype, count)), np.random.default_rng(0)
    x = x[(x > 0) & (x != 1)]
    exponents = rng.uniform(-1.05, 1.05, len(x)) ** rng.choice([1, 9], len(x))
    y = (exponents * np.log(float(np.finfo(dtype).max)) / np.log(x.astype(float))).astype(dtype)
    assert worst(ua.pow, mp.power, x, y)[0] <= 2


@pytest.mark.parametrize("count", [150, pytest.param(8_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["hypot", "atan2"])
def test_functions_of_a_point_are_within_two_ulp(name, dtype, count):
    x, rng = arguments(dtype, count), np.random.default_rng(0)
    x = x[x != 0]  # mpmath has no signed zero
    nearby = (x * rng.uniform(-1, 1, len(x))).astype(dtype)
    a, b = np.concatenate([x, x, nearby]), np.concatenate([rng.permutation(x), nearby, x])
    assert worst(getattr(ua, name), getattr(mp, name), a[a != 0], b[a != 0])[0] <= 2


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_normal_tail_and_the_derivative_of_tanh_keep_their_relative_accuracy(dtype):
    x = np.linspace(-40, 9, 3001).astype(dtype)
    assert worst(ua.special.ndtr, mp.ncdf, x)[0] <= 6
    assert worst(ua.nn.gelu, lambda x: x * mp.ncdf(x), x[x > -12])[0] <= 6
    assert worst(ua.grad(lambda x: ua.tanh(x).sum()), lambda x: mp.sech(x) ** 2, x)[0] <= 6


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_that_are_exact_come_out_so(dtype):
    x, y = np.meshgrid(np.arange(1, 16, dtype=dtype), np.arange(7, dtype=dtype))
    np.testing.assert_array_equal(native(ua.pow, x, y), x**y)
    np.testing.assert_array_equal(native(ua.pow, x**4, np.full_like(x, 0.25)), x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_logarithms_of_whole_powers_are_exact(dtype):
    n = np.arange(-120, 120, dtype=dtype)
    np.testing.assert_array_equal(native(ua.log2, np.ldexp(dtype(1), n.astype(int))), n)
    tens = np.array([float(f"1e{n}") for n in range(-37, 38)], dtype)
    np.testing.assert_array_equal(native(ua.log10, tens), range(-37, 38))


def assert_same(actual, expected, rtol=0):
    np.testing.assert_allclose(actual, expected, rtol=rtol, strict=True)
    np.testing.assert_array_equal(*[np.signbit(x[~np.isnan(x)]) for x in (actual, expected)])


@pytest.mark.parametrize("dtype", FLOATS)
def test_infinities_zeros_and_nan(dtype):
    x, eps = edges(dtype), np.finfo(dtype).eps
    with np.errstate(all="ignore"):
        for name in NAMES:
            ours, theirs = (ua.special, special) if name == "erf" else (ua, np)
            assert_same(native(getattr(ours, name), x), getattr(theirs, name)(x), 4 * eps)
        a, b = np.meshgrid(x, x)
        for name in ("pow", "hypot", "atan2"):
            assert_same(native(getattr(ua, name), a, b), getattr(np, name)(a, b), 4 * eps)
        assert_same(native(ua.floor_divide, a, b), np.asarray(ua.floor_divide(a, b)))
        assert_same(native(lambda x: x**0.5, x), np.power(x, np.full_like(x, 0.5)), 4 * eps)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_value_does_not_depend_on_where_it_stands(dtype):
    x = np.resize(arguments(dtype, 5), 35 * 300)
    every = lambda x: [getattr(ua, name)(x) for name in NAMES[:-1]] + [abs(x) ** 1.7]
    one_by_one = native(lambda xs: ua.scan(lambda _, x: (None, every(x)), None, xs)[1], x[:35])
    for long, short in zip(native(every, x), one_by_one, strict=True):
        assert_same(long, np.resize(short, len(x)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_has_the_bits_of_numpy(dtype):
    rng, x = np.random.default_rng(0), np.concatenate([edges(dtype), arguments(dtype, 20)])
    a, b = np.meshgrid(x, x)
    c = rng.normal(size=a.shape).astype(dtype)
    every = lambda xp, a, b, c: [
        *(a * b + c, a - b * c, a / b, a / 3, xp.sqrt(a), a + 0, a * 0, a - a, a % b, xp.round(a)),
        xp.nextafter(a, b),
        *(xp.where(test, c, -c) for test in (a < b, a <= b, a == b, a != b, a > b, a >= b)),
    ]
    with np.errstate(all="ignore"):
        for pair in zip(native(lambda *xs: every(ua, *xs), a, b, c), every(np, a, b, c)):
            assert_same(*pair)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_no_integer_traps(dtype):
    info = np.iinfo(dtype)
    x = np.array(
        [
            info.min,
            info.min + 1,
            info.max,
            *(n for n in (-9, -1, 0, 1, 7, 8, 32, 64) if n >= info.min),
        ],
        dtype,
    )
    a, b = np.array(list(itertools.product(x, x))).T
    every = lambda a, b: [a // b, a % b, a << b, a >> b, a * b, abs(a), -a]
    with np.errstate(all="ignore"):
        np.testing.assert_equal(native(every, a, b), every(a, b))


def test_every_operation_has_code_or_is_the_c_librarys():
    own = {*elementwise.SIMPLE_OPERATIONS, *elementary_functions.ELEMENTARY_FUNCTIONS, "astype"}
    assert own == {name for name, (_, cycles) in OPERATIONS.items() if cycles < 200}


@pytest.mark.slow
def test_the_coefficients_are_those_of_the_script():
    assert Path(coefficients.__file__).read_text() == fit_coefficients.source()
