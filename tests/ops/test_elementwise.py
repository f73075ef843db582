"""Tests elementwise ops at values where NumPy, XLA and the array API standard disagree."""

import math

import numpy as np
import pytest
from numpy import inf, nan

import unified_api as ua
from tests.ops.table import elementwise, reductions

HALVES = pytest.mark.parametrize("dtype", [ua.float16, ua.bfloat16], ids=str)
FLOATS = pytest.mark.parametrize("dtype", [ua.float16, ua.bfloat16, ua.float64], ids=str)


def assert_same(actual, expected):
    """Equal, down to the sign of a zero."""
    assert repr(actual.tolist()) == repr(expected)


@FLOATS
def test_signed_zeros_and_infinities(dtype, ua_mode):
    cases = [
        (ua.sign, [[-0.0, nan, -inf]], [0.0, nan, -1.0]),
        (ua.round, [[-0.25, 0.5, 1.5, 2.5]], [-0.0, 0.0, 2.0, 2.0]),
        (ua.maximum, [[nan, 1], [1, nan]], [nan, nan]),
        (ua.clip, [[nan, 1, 1], [0, nan, 0], [2, 2, nan]], [nan, nan, nan]),
        (ua.nextafter, [[0.0, -0.0], [-0.0, 0.0]], [-0.0, 0.0]),
        (ua.floor_divide, [[-0.0, inf, 1, 1, 0], [2, 2, -inf, 0, 0]], [-0.0, inf, -0.0, inf, nan]),
        (ua.remainder, [[4, -4, 1, 1, 1], [-2, 2, inf, -inf, 0]], [-0.0, 0.0, 1.0, -inf, nan]),
        (ua.pow, [[-0.0, -inf, 4], 0.5], [0.0, inf, 2.0]),
        (lambda x: x**0.5, [[-0.0, -inf, -1]], [0.0, inf, nan]),
        (lambda x: x**-0.5, [[-0.0, -inf, 4]], [inf, 0.0, 0.5]),
        (lambda x, y: (x**y)[0], [[[-0.0, -inf]], [[0.5], [1]]], [0.0, inf]),
        (lambda x: x**-3, [[-0.0, 0.0, -inf]], [-inf, inf, -0.0]),
        (lambda x: x**0, [[nan, 0, inf]], [1.0, 1.0, 1.0]),
        (lambda x: x**inf, [[-1, 0.5, -2]], [1.0, 0.0, inf]),
    ]
    inputs = [[np.array(x, dtype) for x in arrays] for _, arrays, _ in cases]
    results = ua_mode.run(lambda inputs: [c[0](*xs) for c, xs in zip(cases, inputs)], inputs)
    for result, (_, _, expected) in zip(results, cases):
        assert_same(result, expected)


@FLOATS
def test_floats_saturate_as_integers(dtype, ua_mode):
    targets = ua.int8, ua.uint8, ua.int64, ua.uint64
    x = np.array([nan, inf, -inf, 320, -320, -1.5, 1.5], dtype)
    results = ua_mode.run(lambda x: [(x.astype(t), x[0].astype(t)) for t in targets], x)
    for target, (result, scalar) in zip(targets, results):
        low, high = ua.iinfo(target).min, ua.iinfo(target).max
        assert_same(result, [min(max(n, low), high) for n in (0, high, low, 320, -320, -1, 1)])
        assert_same(scalar, 0)


def test_the_first_float_beyond_an_integer_dtype(ua_mode):
    x = np.array([2.0**63, 2.0**63 - 1024, -(2.0**63)])
    assert_same(ua_mode.run(ua.astype, x, ua.int64), [2**63 - 1, 2**63 - 1024, -(2**63)])


def test_integer_powers_wrap_around(ua_mode):
    base, exponent = np.array([3, 2, 0], np.uint64), np.array([2**40 + 1, 64, 0], np.uint64)
    assert_same(ua_mode.run(ua.pow, base, exponent), [pow(3, 2**40 + 1, 2**64), 0, 1])
    assert_same(ua_mode.run(lambda x: x**70, base), [pow(3, 70, 2**64), 0, 0])


@pytest.mark.parametrize(("dtype", "number"), [("i1", 128), ("u1", -1), ("u8", -1), ("i4", 2**31)])
def test_a_python_integer_must_fit_even_when_it_is_traced(dtype, number, ua_mode):
    add, x = ua.function(lambda x, n: x + n, dynamic="n"), np.zeros(1, dtype)
    assert_same(ua_mode.run(add, x, 127), [127])
    for f in (add, ua.add):
        with pytest.raises(ua.errors.ArgumentError, match=f"{number} does not fit in"):
            ua_mode.run(f, x, number)


@pytest.mark.parametrize("dtype", [ua.bfloat16, ua.float32, ua.complex64], ids=str)
def test_a_huge_python_number_beside_floats(dtype, ua_mode):
    results = ua_mode.run(lambda x: [ua.real(x + n) for n in (2**70, 1e300)], np.zeros((), dtype))
    assert [y.item() for y in results] == [2.0**70, inf]
    with pytest.raises(ua.errors.ArgumentError, match="does not fit in"):
        ua_mode.run(lambda x: x + 10**400, np.zeros((), dtype))


def test_complex_cuts_and_special_values(ua_mode):
    cases = [
        (ua.sqrt, complex(-4, -0.0), complex(0, -2)),
        (ua.sqrt, complex(nan, inf), complex(inf, inf)),
        (ua.acosh, complex(0, -0.0), complex(0, -math.pi / 2)),
        (ua.exp, complex(inf, nan), complex(inf, nan)),
        (ua.expm1, complex(inf, 0), complex(inf, 0)),
        (ua.log1p, complex(1e-30, 1e-30), complex(1e-30, 1e-30)),
        (ua.abs, complex(nan, -inf), inf),
        (lambda z: z ** (1 + 1j), 0j, 0j),
    ]
    points = [np.array(z) for _, z, _ in cases]
    results = ua_mode.run(lambda points: [c[0](z) for c, z in zip(cases, points)], points)
    for result, (_, _, expected) in zip(results, cases):
        assert_same(result, expected)


def test_clip_keeps_the_dtype_against_wider_bounds(ua_mode):
    assert ua_mode.run(ua.clip, np.ones(2, "f4"), np.zeros(2), np.float64(2)).dtype is ua.float32


@pytest.mark.parametrize("spread", [ua.var, ua.std])
def test_a_spread_without_degrees_of_freedom_is_nan(spread, ua_mode):
    results = ua_mode.run(
        lambda x: [spread(x[:0]), spread(x[:1], correction=1), spread(x, correction=2.5)],
        np.array([1.0, 2.0]),
    )
    assert_same(ua.stack(results), [nan] * 3)


@HALVES
@pytest.mark.parametrize("family", [elementwise, reductions], ids=["elementwise", "reductions"])
@pytest.mark.parametrize("ua_mode", [m for m in ua.modes() if m != "jax-eager"], indirect=True)
def test_half_precision_follows_float64(family, dtype, ua_mode):
    # Not eagerly on JAX, which would compile the same kernels again, one at a time.
    rows = [row for row in family.ROWS if row.differentiable and row.name != "nextafter"]

    def convert(samples, dtype):
        floats = lambda x: hasattr(x, "dtype") and ua.isdtype(x.dtype, "real floating")
        return ua.tree.map(lambda x: x.astype(dtype) if floats(x) else x, samples)

    def evaluate(samples):
        pulled = [ua.vjp(row.function, *sample) for row, sample in zip(rows, samples)]
        return {row.name: (y, back(y)) for row, (y, back) in zip(rows, pulled)}

    samples = convert([row.samples[0] for row in rows], dtype)
    with ua.ImmediateContext("numpy"):
        expected = convert(evaluate(convert(samples, ua.float64)), dtype)
    ua.testing.assert_close(ua_mode.run(evaluate, samples), expected, check_dtype=True)


def test_a_complex_power_of_nan(ua_mode):
    bases, exponents = np.complex64([[1], [0], [2j]]), np.complex64([np.nan, complex(1, np.nan)])
    result = ua_mode.run(ua.pow, bases, exponents)
    with np.errstate(invalid="ignore"):
        ua.testing.assert_close(result, bases**exponents, check_dtype=True)
