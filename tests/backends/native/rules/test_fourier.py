"""Tests the native Fourier transforms against NumPy's, across their layouts and algorithms."""

import gc
import weakref

import numpy as np
import pytest

import unified_api as ua
from unified_api.backends.native.schedule import fourier_planning

RNG = np.random.default_rng(0)


def native(f, *arrays):
    graph = ua.function(f).trace(*arrays)
    assert "0 on NumPy" in ua.debug.fusion_report(graph)
    return ua.tree.map(np.array, ua.run(f, *arrays, mode="native-traced"))


def assert_accurate(found, exact, dtype):
    """Check the error as a whole, against what a good transform loses in this precision."""
    assert found.shape == exact.shape and np.finfo(found.dtype).eps == np.finfo(dtype).eps
    assert np.linalg.norm(found - exact) <= 5 * np.finfo(dtype).eps * np.linalg.norm(exact)


def check_all_transforms(shape, axis, dtype, norm="backward"):
    n = shape[axis]
    x, y = RNG.normal(size=(2, *shape)).astype(dtype)

    def transforms(fft, x, z):
        return (
            fft.fft(z, n, axis, norm),
            fft.ifft(z * 2, n, axis, norm),  # computed, so that its parts are apart in memory
            fft.rfft(x, n, axis, norm),
            fft.irfft(z, n, axis, norm),
        )

    found = native(lambda x, z: transforms(ua.fft, x, z), x, x + 1j * y)
    wide = x.astype(np.float64)
    for result, exact in zip(found, transforms(np.fft, wide, wide + 1j * y)):
        assert_accurate(result, exact, dtype)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "norm"),
    [
        ((3, 1), 1, np.float64, "backward"),
        ((128,), 0, np.float64, "ortho"),  # split into a matrix
        ((9, 30), 1, np.float32, "forward"),
        ((2, 77, 5), 1, np.float64, "backward"),  # across lines, with a radix that is not unrolled
        ((101,), 0, np.float64, "backward"),  # Bluestein's algorithm
    ],
)
def test_transforms_against_numpy(shape, axis, dtype, norm):
    check_all_transforms(shape, axis, dtype, norm)


@pytest.mark.slow
@pytest.mark.parametrize("n", [2, 3, 4, 6, 16, 37, 64, 97, 143, 206, 1000, 2310, 20011, 1 << 16])
@pytest.mark.parametrize(("before", "after"), [(1, 1), (3, 1), (19, 1), (2, 3), (1, 9)])
def test_transforms_of_many_lengths(n, before, after):
    check_all_transforms((before, n, after), 1, np.float32 if (n + before) % 3 else np.float64)


def test_views_with_unusual_strides():
    x = RNG.normal(size=(6, 24))
    views = lambda x: (x[::-1, ::-1].T, x[:, ::2], x[:1] + 0 * x)
    found = native(lambda x: [ua.fft.rfftn(view) for view in views(x)], x)
    for result, view in zip(found, views(x)):
        assert_accurate(result, np.fft.rfftn(view), np.float64)


def test_the_real_terms_of_a_half_spectrum():
    spectrum = native(ua.fft.rfft, -np.arange(16.0))
    assert np.angle(spectrum[0]) == np.pi and spectrum[-1].imag == 0
    spectrum.imag[[0, -1]] = np.nan
    assert_accurate(native(ua.fft.irfft, spectrum), -np.arange(16.0), np.float64)


def test_an_invariant_transform_leaves_its_loop():
    def smooth(x, kernel):
        return ua.scan(lambda x, _: (x * ua.fft.rfft(kernel).real, None), x, length=9)[0]

    report = ua.debug.fusion_report(ua.function(smooth).trace(np.ones(5), np.ones(8)))
    before_loop, loop = report.split("9 times:")
    assert "Fourier" in before_loop and "Fourier" not in loop


def test_tables_are_freed_with_their_function():
    f = ua.function(ua.fft.fft, backend="native")
    f(np.ones((8, 12), complex))
    table = weakref.ref(fourier_planning.twiddle_table(12, ua.float64))
    assert table() is not None
    del f
    gc.collect()
    assert table() is None
