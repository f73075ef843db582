"""Tests native complex functions against NumPy at special values, and against mpmath elsewhere."""

import mpmath as mp
import numpy as np
import pytest

import unified_api as ua

DTYPES = [np.complex128, pytest.param(np.complex64, marks=pytest.mark.slow)]
EXACT = {
    **{name: getattr(mp, name) for name in ("sqrt", "exp", "expm1", "log", "log1p", "log10")},
    **{name: getattr(mp, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "sign")},
    **{name: getattr(mp, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "abs": abs,
    "log2": lambda z: mp.log(z, 2),
    "reciprocal": lambda z: 1 / z,
}
# C99 leaves the sign of a zero or an infinity open if the angle of these functions is not finite.
CIRCULAR = ("sin", "cos", "tan")
HYPERBOLIC = ("exp", "expm1", "sinh", "cosh", "tanh")


def run(backend, f, *arrays):
    return ua.tree.map(np.asarray, ua.function(f, backend=backend)(*arrays))


def grid(sizes, dtype):
    """Return every complex number whose parts are NaN, or one of the sizes with either sign."""
    parts = np.array([*sizes, *np.negative(sizes), np.nan])
    z = np.empty((len(parts), len(parts)), dtype)
    z.real, z.imag = parts[:, None], parts
    return z.ravel()


def assert_same_parts(actual, expected, has_signs, name):
    """Check both parts of each number, and their signs where `has_signs` is true."""
    assert actual.dtype == expected.dtype
    for ours, theirs in ((actual.real, expected.real), (actual.imag, expected.imag)):
        signed = has_signs & ~np.isnan(theirs)
        tolerance = 16 * np.finfo(ours.dtype).eps
        np.testing.assert_allclose(abs(ours), abs(theirs), tolerance, err_msg=name)
        np.testing.assert_array_equal(np.signbit(ours[signed]), np.signbit(theirs[signed]), name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_infinities_nan_and_branch_cuts(dtype):
    z = grid([0.0, 0.25, 1.0, 2.5, np.inf], dtype)
    names = [*EXACT, "square", "conj", "negative", "round"]
    every = lambda z: [getattr(ua, name)(z) for name in names]
    for name, ours, theirs in zip(names, run("native", every, z), run("numpy", every, z)):
        angle = z.real if name in CIRCULAR else z.imag
        is_open = np.isnan(z) | (np.isinf(angle) & (name in CIRCULAR + HYPERBOLIC))
        assert_same_parts(ours, theirs, ~is_open, name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_binary_ops_at_special_values(dtype):
    z = grid([0.0, 1.0, 2.5, np.inf], dtype)
    a, b = (x.ravel() for x in np.meshgrid(z, z))
    every = lambda a, b: [a + b, a - b, a * b, a / b, a.real * b, a * 2, -1 * a, a / 2, 1j * a]
    for i, pair in enumerate(zip(run("native", every, a, b), run("numpy", every, a, b))):
        assert_same_parts(*pair, True, f"result {i}")
    tests = lambda a, b: [a == b, a != b, ua.isnan(a), ua.isinf(a), ua.isfinite(a), a.astype(bool)]
    np.testing.assert_equal(run("native", tests, a, b), run("numpy", tests, a, b))


@pytest.mark.parametrize("dtype", DTYPES)
def test_powers(dtype):
    bases = grid([0.0, 1.0, 1.5, np.inf], dtype)[:, None]
    exponents = np.array([0, 1, 2, 3, -1, -2, 7, 64, -99, 0.5, -0.5, 1j, 2 - 1j, np.nan], dtype)
    ours, theirs = (run(backend, ua.pow, bases, exponents) for backend in ("native", "numpy"))
    is_compared = np.isfinite(bases) | (exponents.real >= 0)  # NumPy's `inf ** -1` is NaN
    ours, theirs = (np.where(np.isfinite(x), x, np.nan)[is_compared] for x in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, 200 * np.finfo(dtype).eps)
    quarter_turns = run("native", ua.pow, dtype(1j), np.arange(8).astype(dtype))
    assert quarter_turns.tolist() == [1, 1j, -1, -1j] * 2


def test_constant_exponents():
    z = np.array([0, 1j, -1.01 + 0.1j])[:, None]
    powers = lambda z: [z**n for n in (np.arange(6), np.zeros(1), np.arange(-1, 2), 0.5j, 120)]
    ua.testing.assert_close(run("native", powers, z), run("numpy", powers, z))


def arguments(dtype, count):
    """Return numbers of every size, and more near 1, the unit circle and overflow."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    signs = lambda: rng.choice([-1, 1], count)
    between = lambda low, high: np.exp(rng.uniform(np.log(low), np.log(high), count)) * signs()
    anything = lambda: between(float(info.smallest_subnormal), float(info.max))
    huge = lambda: between(float(info.max) / 2, float(info.max))
    denormal = lambda: between(float(info.smallest_subnormal), float(info.tiny))
    overflowing = lambda: (np.log(float(info.max)) + rng.uniform(-1, 3, count)) * signs()
    pairs = [
        (between(0.01, 10), between(0.01, 10)),
        (between(1e-9, 1e9), between(1e-9, 1e9)),
        (anything(), anything()),
        (huge(), huge()),
        (denormal(), denormal()),
        (signs() + between(1e-18, 0.1), between(float(info.tiny), 0.1)),
        (overflowing(), between(1e-3, 10)),
    ]
    z = np.concatenate([x + 1j * y for x, y in pairs] + [np.exp(1j * between(0.01, 4))])
    return np.concatenate([z, 1j * z.conj()]).astype(dtype)


def error(found, exact, dtype):
    """Return the error of a complex number in units of `eps`, relative to its magnitude."""
    info = np.finfo(dtype)
    if max(abs(exact.real), abs(exact.imag)) > float(info.max):
        return 0 if np.isinf(found) else np.inf
    if not np.isfinite(found):
        return np.inf
    size = max(abs(exact), float(info.tiny))
    return float(abs(mp.mpc(complex(found)) - exact) / size / float(info.eps))


@pytest.mark.parametrize("count", [1, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_are_accurate_and_overflow_only_with_their_results(dtype, count):
    z = arguments(dtype, count)
    names = list(EXACT)
    results = run("native", lambda z: [getattr(ua, name)(z) for name in names], z)
    with mp.workprec(2400):  # enough to add the smallest double to the largest
        for (name, exact), found in zip(EXACT.items(), results):
            is_periodic = name in CIRCULAR + HYPERBOLIC
            kept = np.maximum(abs(z.real), abs(z.imag)) < (1e4 if is_periodic else np.inf)
            points = zip(found[kept], z[kept].tolist())
            worst = max((error(y, exact(mp.mpc(x)), dtype), str(x)) for y, x in points)
            assert worst[0] <= 4, (name, worst)


@pytest.mark.parametrize("dtype", DTYPES)
def test_division_is_accurate_and_overflows_only_with_its_result(dtype):
    z = arguments(dtype, 2)
    a, b = (x.ravel() for x in np.meshgrid(z, z))
    with mp.workprec(120):
        for found, x, y in zip(run("native", ua.divide, a, b), a.tolist(), b.tolist()):
            exact = mp.mpc(x) / y
            if abs(exact) < float(np.finfo(dtype).max) / 2:
                assert error(found, exact, dtype) <= 4, (x, y)


def test_the_logarithm_keeps_its_real_part_on_the_unit_circle():
    z = np.exp(1j * np.linspace(0.1, 6, 50))
    with mp.workprec(200):
        expected = [float(mp.log(mp.mpc(x)).real) for x in z]
    np.testing.assert_allclose(run("native", ua.log, z).real, expected, rtol=1e-12)
