"""Tests PyTorch's kernels against NumPy's, in every dtype and at values where libraries differ."""

import inspect
import itertools

import ml_dtypes
import numpy as np
import pytest

import unified_api as ua
from unified_api.core import OPS, dtypes

DTYPES = list(dtypes.SHORT_NAMES)
FUNCTIONS = {
    name: f
    for module in (ua, ua.nn, ua.special)
    for name in module.__all__
    if name in OPS and OPS[name].elementwise and not OPS[name].attrs and not OPS[name].transparent
    if name != "where" and (f := getattr(module, name))
}
NORMAL_TAILS = ("ndtr", "log_ndtr", "gelu")


def edges(dtype):
    if dtype == dtypes.bool:
        return np.array([False, True])
    if dtype in dtypes.INTEGRAL:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [low, low + 1, -65, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 64, high - 1, high]
        return np.array([x for x in values if x >= low], dtype)
    if dtype in dtypes.COMPLEX:
        parts = [0.0, -0.0, 0.5, -2.0, np.inf, -np.inf, np.nan]
        return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, float(info.tiny), 1e-3, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 30, 89, 710, 1e4]
    sizes += [float(info.max) ** 0.5, float(info.max), np.inf]
    return np.array([*sizes, *(-float(x) for x in sizes), np.nan]).astype(dtype)


def assert_alike(f, *arrays, condition=1):
    """The same error, or the same dtype and values, each to its own last digits."""
    try:
        expected = np.asarray(ua.run(f, *arrays, mode="numpy-eager"))
    except ua.errors.Error as error:
        with pytest.raises(type(error)):
            ua.run(f, *arrays, mode="torch-eager")
        return
    actual = np.asarray(ua.run(f, *arrays, mode="torch-eager"))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype not in dtypes.INEXACT:
        wrong = actual != expected
    else:
        info, (a, b) = (
            ml_dtypes.finfo(actual.dtype),
            (x.astype(complex) for x in (actual, expected)),
        )
        with np.errstate(all="ignore"):
            close = abs(a - b) <= 16 * float(info.eps) * condition * abs(b) + float(info.tiny)
        both_lost = ~np.isfinite(a) & ~np.isfinite(b) & (actual.dtype.kind == "c")
        wrong = ~((close & np.isfinite(b)) | (a == b) | (np.isnan(a) & np.isnan(b)) | both_lost)
    shown = [x[wrong][:4] for x in (*arrays, actual, expected) if x.shape == wrong.shape]
    assert not wrong.any(), (arrays[0].dtype, *shown)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementwise_functions_at_their_edges(name):
    f = FUNCTIONS[name]
    count = sum(p.default is p.empty for p in inspect.signature(f).parameters.values())
    for dtype in DTYPES:
        arrays = [x.ravel() for x in np.meshgrid(*[edges(dtype)] * count)]
        if name == "pow" and dtype in dtypes.SIGNED:
            arrays[1] = np.maximum(arrays[1], 0)
        # The normal's tail turns the rounding of x / sqrt(2) into x**2 times as much, in SciPy too.
        size = np.minimum(abs(arrays[0].astype(complex)), 40) * (name in NORMAL_TAILS)
        condition = np.fmax(1, size**2 / 16)
        assert_alike(f, *arrays, condition=condition)  # in vector code
        strided = lambda *xs: f(*[x[::3] for x in xs])  # and in scalar code
        assert_alike(strided, *arrays, condition=condition[::3])


@pytest.mark.parametrize("f", [ua.sinh, ua.cosh, ua.tanh, ua.exp, ua.sqrt, ua.log])
def test_the_parts_of_complex_infinities(f):
    found, expected = (
        ua.run(f, edges(ua.complex128), mode=m) for m in ("torch-traced", "numpy-eager")
    )
    np.testing.assert_array_equal(*[np.asarray(y).view(float) for y in (found, expected)])


@pytest.mark.parametrize("exponent", [0.5, -0.5, 1.5, 3, -1, 40])
def test_powers_of_a_number(exponent):
    for dtype in DTYPES:
        assert_alike(lambda x: x**exponent, edges(dtype))


@pytest.mark.parametrize("target", DTYPES, ids=str)
def test_conversions(target):
    for dtype in DTYPES:
        assert_alike(lambda x: ua.astype(x, target), edges(dtype))


INDEX = np.array([1, -1, 0, 1, -2])
ALONG_AXES = {
    **{f.__name__: f for f in (ua.sum, ua.prod, ua.max, ua.min, ua.any, ua.all, ua.argmax)},
    **{f.__name__: f for f in (ua.argmin, ua.sort, ua.argsort, ua.flip, ua.fft.fft)},
    "sum over no axes": lambda x: ua.sum(x, axis=()),
    "argmax with dims": lambda x: ua.argmax(x, keepdims=True),
    "cumulative_sum": lambda x: ua.cumulative_sum(x, axis=0),
    "matmul": lambda x: x.mT @ x,
    "where": lambda x: ua.where(x == x[0], x, x[::-1]),
    "concat": lambda x: ua.concat([x, ua.stack(ua.unstack(x))]),
    "gather": lambda x: x[INDEX[:, None], INDEX],
    "set": lambda x: x.at[INDEX].set(x[:5]),
    "add": lambda x: x.at[INDEX, INDEX].add(x[:5, 0]),
    "set a reversed slice": lambda x: x.at[4::-2, 1].set(x[:3, 0]),
    "searchsorted": lambda x: ua.searchsorted(ua.sort(x[:, 0]), x),
}


@pytest.mark.parametrize("name", ALONG_AXES)
def test_other_ops_in_every_dtype(name):
    values = np.random.default_rng(0).integers(0, 3, (6, 4))
    for dtype, rows in itertools.product(DTYPES, (6, 0)):
        assert_alike(ALONG_AXES[name], values[:rows].astype(dtype))


@pytest.mark.parametrize("other", [0.0, -0.0, np.nan])
@pytest.mark.parametrize("dtype", [ua.bfloat16, ua.float16, ua.float32, ua.float64], ids=str)
def test_masking_a_large_array_keeps_every_bit(dtype, other):
    x = np.resize(edges(dtype), (300, 500))
    mask = np.random.default_rng(0).random(x.shape) < 0.5
    found = ua.run(lambda m, x: ua.where(m, x.T, other), mask.T, x, mode="torch-traced")
    assert np.asarray(found).tobytes() == np.where(mask.T, x.T, np.array(other, dtype)).tobytes()


@pytest.mark.parametrize("spoiled", [None, "filters", "cotangent"])
@pytest.mark.parametrize("padding", ["SAME", ((2, 2), (0, 0)), ((0, 1), (2, 0))], ids=str)
def test_a_nan_that_meets_only_the_padding(padding, spoiled):
    normal = lambda *shape: np.random.default_rng(0).normal(size=shape).astype(np.float32)
    conv = lambda x, w: ua.nn.conv2d(x, w, (1, 2), padding)
    x, w = normal(2, 7, 7, 16), normal(3, 3, 16, 16)
    g = normal(*conv(x, w).shape)
    if spoiled:
        {"filters": w, "cotangent": g}[spoiled][0, 0, 0, 0] = np.nan

    def model(x, w, g):
        y, pullback = ua.vjp(conv, x, w)
        return y, pullback(g)[1 if spoiled else slice(2)]

    found, expected = (ua.run(model, x, w, g, mode=f"{b}-eager") for b in ("torch", "numpy"))
    ua.testing.assert_close(found, expected)
