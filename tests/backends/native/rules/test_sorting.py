"""Tests native sorting and searching against NumPy, bit for bit."""

import numpy as np
import pytest

import unified_api as ua

RNG = np.random.default_rng(0)
SLOW_DTYPES = [np.float32, np.float16, np.int64, np.uint64, np.int32, np.uint16, np.int8, np.bool_]
DTYPES = [np.float64, np.uint8, *[pytest.param(x, marks=pytest.mark.slow) for x in SLOW_DTYPES]]


def native(f, *arrays):
    graph = ua.function(f).trace(*arrays)
    assert "0 on NumPy" in ua.debug.fusion_report(graph)
    return ua.tree.map(np.array, ua.run(f, *arrays, mode="native-traced"))


def awkward_lines(length, dtype):
    """Return lines that are random, tied, constant, sorted, reversed, and made of a few runs."""
    if np.dtype(dtype).kind == "f":
        spread = RNG.normal(size=length)
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0]
    else:
        spread = RNG.integers(0, 2**64, length, np.uint64).astype(dtype)
        special = [0, 1] if dtype is np.bool_ else [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    tied = RNG.choice(np.array(special, dtype), length)
    lines = [spread, tied, np.full(length, tied[0]), np.sort(spread), np.sort(tied)[::-1]]
    for runs in (2, 5, 16):
        parts = [np.sort(part) for part in np.array_split(spread, runs)]
        lines.append(np.concatenate([part[:: (-1) ** i] for i, part in enumerate(parts)]))
    lines.append(np.concatenate([np.sort(part) for part in np.array_split(tied, 3)]))
    return np.array(lines, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [3, 31, 700])
def test_sorts_are_stable_and_keep_every_bit(dtype, length):
    x = awkward_lines(length, dtype)
    values, order = native(lambda x: (ua.sort(x), ua.argsort(x.T, axis=0)), x)
    expected = np.argsort(x, stable=True)
    np.testing.assert_array_equal(order.T, expected)
    assert values.tobytes() == np.take_along_axis(x, expected, -1).tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("length", "k"), [(3, 3), (203, 1), (203, 5), (1500, 150)])
def test_top_k_is_the_start_of_a_descending_sort(dtype, length, k):
    x = awkward_lines(length, dtype)
    expected = length - 1 - np.argsort(x[:, ::-1], stable=True)[:, ::-1]
    np.testing.assert_array_equal(native(lambda x: ua.top_k(x, k)[1], x), expected[:, :k])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [2, 100])
def test_searchsorted(dtype, length):
    queries = awkward_lines(length, dtype)[:5]
    table = np.sort(queries[:2, ::2], axis=None)
    both_sides = lambda xp, a, b: [xp.searchsorted(a, b, side) for side in ("left", "right")]
    found = native(lambda a, b: both_sides(ua, a, b), table, queries)
    np.testing.assert_array_equal(found, both_sides(np, table, queries))


def test_a_search_of_an_unsorted_table_stays_inside_it():
    table, queries = awkward_lines(50, np.float64)[[1, 0]]
    found = native(ua.searchsorted, table, queries)
    assert found.min() >= 0 and found.max() <= 50


def test_a_sort_leaves_its_input_for_later_ops():
    x = RNG.normal(size=(4, 20))

    def f(xp, x):
        doubled = xp.exp(x)
        return xp.sort(doubled) - doubled

    np.testing.assert_allclose(native(lambda x: f(ua, x), x), f(np, x), atol=1e-14)
