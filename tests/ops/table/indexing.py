"""The rows of the table of ops for indexed reads and updates, sorting and searching."""

from functools import partial

import numpy as np

import unified_api as ua
from tests.ops.table.row import BLOCK, DEEP, LONG, WIDE, Row, normal

V, M, EMPTY = normal(3), normal(2, 3), normal(0, 2)
COMPLEX = normal(3, dtype=np.complex128)
REPEATED, SEVEN, NOTHING = np.array([2, 0, -1]), np.array([0, 7]), np.zeros(0, np.int64)
MASK = np.array([True, False, True])
ALL = slice(None)
# These three are samples of `(x, key, value)` for the updates.
WITH_NAN = np.array([np.nan, 0, 1]), np.array([0, 1, 2, 1]), np.array([2, np.inf, np.nan, -1])
INTEGERS = np.int8([3, -2, 5]), REPEATED, np.int8([100, -7, -3])
FLAGS = MASK, np.array([0, 0, 1, 1]), np.array([True, False, True, False])


def read(x, key):
    return x[key]


def numpy_set(x, key, value):
    result = x.copy()
    result[key] = value
    return result


def numpy_at(ufunc, x, key, value):
    result = x.copy()
    ufunc.at(result, key, value)
    return result


def numpy_top_k(x, k, axis=-1):
    indices = np.lexsort((-x, ~np.isnan(x)), axis).take(np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def updates(how, reference, ordered=False, edges=()):
    """Return the rows for `x.at[key].<how>(value)`, with index arrays and with slices or masks.

    `ordered` says that the update compares values, and so refuses complex numbers.
    """

    def update(x, key, value):
        return getattr(x.at[key], how)(value)

    bad_dtypes = [(TypeError, COMPLEX, 0, 0.5)] if ordered else []
    return [
        Row(
            f"at_{how}",
            update,
            reference,
            [
                (V, REPEATED, normal(3, seed=1)),
                (M, (ALL, REPEATED), normal(3, seed=1)),
                (V if ordered else COMPLEX, np.array(1), normal()),
                (EMPTY, NOTHING, 1.0),
            ],
            edges=edges,
            bad=[
                (IndexError, V, SEVEN, 0.0),
                (IndexError, V, 7, 0.0),
                (ValueError, V, REPEATED, normal(2)),
                (TypeError, REPEATED, 0, 0.5),
                *bad_dtypes,
            ],
            large=lambda draw: [
                (draw(*LONG), draw.integers(-4099, 4099, 20_000), draw(20_000)),
                (draw(*WIDE), (ALL, draw.integers(0, 131, 140)), draw(130, 140)),
                (draw(*DEEP), (..., draw.integers(0, 8, 5), ALL, ALL), draw(8, 8)),
            ],
        ),
        Row(
            f"at_{how}_slice_or_mask",
            update,
            reference,
            [
                (M, (ALL, slice(None, None, -2)), normal(2)),
                (M, (ALL, MASK), normal(2, 1)),
                (normal(dtype=np.float32), ..., 2.0),
            ],
            bad=[(IndexError, M, MASK, 0.0)],
            large=lambda draw: [
                (draw(*WIDE), (ALL, slice(None, None, -2)), draw(130, 66)),
                (draw(*DEEP), draw.flags(*DEEP[:6]), draw(8, 8)),
            ],
        ),
    ]


def sorts(name):
    """Return the row for `sort` or `argsort`."""

    def reference(x, axis=-1, descending=False):
        # NaN is the largest, so it comes first in a descending order.
        order = np.lexsort((-x, ~np.isnan(x)) if descending else (x,), axis)
        return order if name == "argsort" else np.take_along_axis(x, order, axis)

    return Row(
        name,
        lambda x, axis=-1, descending=False: getattr(ua, name)(x, axis, descending=descending),
        reference,
        [(M,), (M, 0, True), (np.array([1, 0, 1, 0]), 0, True), (EMPTY, 0), (V.astype("f4"),)],
        bad=[(TypeError, COMPLEX), (ValueError, normal())],
        differentiable=name == "sort",
        large=lambda draw: [(draw(*LONG),), (draw(*WIDE), 0, True), (draw(*DEEP), 5)],
    )


ROWS = [
    Row(
        "index",
        read,
        read,
        [
            (M, (ALL, slice(None, None, -2))),
            (M, (-1, None, ...)),
            (normal(), ()),
            (EMPTY, (..., 1)),
        ],
        bad=[
            (IndexError, V, 7),
            (IndexError, V, (0, 0)),
            (IndexError, V, (..., ...)),
            (IndexError, V, 1.0),
            (IndexError, V, "..."),
            (TypeError, V, slice(1.0)),
            (ValueError, V, slice(0, 1, 0)),
        ],
        large=lambda draw: [
            (draw(*WIDE), (slice(1, None), slice(None, None, -2))),
            (draw(*DEEP), (-1, ..., None, slice(1, 8, 3), ALL)),
        ],
    ),
    Row(
        "index_with_arrays",
        read,
        read,
        [
            (M, (ALL, REPEATED)),
            (M, (np.array([[1], [0]], np.uint8), [0, 0])),
            (COMPLEX, np.array(-1)),
            (V, [True, False, True]),
            (EMPTY, []),
        ],
        bad=[
            (IndexError, V, SEVEN),
            (IndexError, V, np.array(-4)),
            (IndexError, V, np.array([2**64 - 1], np.uint64)),
            (IndexError, EMPTY, [0]),
            (IndexError, V, V),
            (IndexError, V, [True]),
            (IndexError, M, ([0, 1], REPEATED)),
        ],
        large=lambda draw: [
            (draw(*LONG), draw.integers(-4099, 4099, *WIDE)),
            (draw(*BLOCK), (draw.integers(0, 17, 200), ALL, draw.integers(0, 31, 200))),
            (draw(*DEEP), (..., draw.integers(0, 8, 9), ALL)),
        ],
    ),
    *updates("set", numpy_set),
    *updates("add", partial(numpy_at, np.add)),
    *updates("multiply", partial(numpy_at, np.multiply), edges=[WITH_NAN, INTEGERS]),
    *updates("max", partial(numpy_at, np.maximum), ordered=True, edges=[WITH_NAN, INTEGERS, FLAGS]),
    *updates("min", partial(numpy_at, np.minimum), ordered=True, edges=[WITH_NAN, INTEGERS, FLAGS]),
    Row(
        "take",
        lambda x, index, axis=None, mode="raise": ua.take(x, index, axis, mode=mode),
        lambda x, index, axis=None, mode="raise": np.take(x, index, axis, mode=mode),
        [
            (M, REPEATED, 1),
            (M, np.array([[9, -1]], np.int8), None, "clip"),
            (COMPLEX, np.array([7, -5]), 0, "wrap"),
            (EMPTY, NOTHING, 0),
        ],
        bad=[
            (IndexError, V, SEVEN),
            (IndexError, V, MASK),
            (IndexError, EMPTY, SEVEN, 0, "clip"),
            (ValueError, V, SEVEN, 0, "fill"),
        ],
        large=lambda draw: [
            (draw(*WIDE), draw.integers(-99, 20_000, *LONG), None, "clip"),
            (draw(*DEEP), draw.integers(-20, 20, 9), 5, "wrap"),
        ],
    ),
    Row(
        "take_along_axis",
        ua.take_along_axis,
        np.take_along_axis,
        [(M, np.array([[0, 0], [-1, 1]]), 1), (M, np.array([[1]]), 0), (V, NOTHING, 0)],
        bad=[(IndexError, V, SEVEN), (ValueError, M, SEVEN), (IndexError, M, REPEATED[:, None])],
        large=lambda draw: [
            (draw(*WIDE), draw.integers(0, 130, *WIDE), 0),
            (draw(*DEEP), draw.integers(-8, 8, *DEEP), 6),
        ],
    ),
    sorts("sort"),
    sorts("argsort"),
    Row(
        "top_k",
        ua.top_k,
        numpy_top_k,
        [(M, 2), (M, 1, 0), (normal(20, dtype=np.float32), 2), (V, 0), (EMPTY, 2)],
        edges=[(np.array([1, np.nan, -0.0, 1, 0, np.nan]), 5), (np.int8([1, 0, 1, 0]), 3)],
        bad=[(ValueError, V, 4), (ValueError, V, -1), (TypeError, V, 1.0), (TypeError, COMPLEX, 1)],
        large=lambda draw: [(draw(*WIDE), 7, 0), (draw(*LONG), 100), (draw(*DEEP), 3, 5)],
    ),
    Row(
        "searchsorted",
        lambda x, y, side="left", sorter=None: ua.searchsorted(x, y, side, sorter=sorter),
        np.searchsorted,
        [
            (np.sort(V), M),
            (np.array([0.0, 1, 1, np.nan]), np.array([1, np.nan, -0.0]), "right"),
            (V, 0.0, "left", np.argsort(V)),
            (NOTHING, SEVEN),
        ],
        bad=[(ValueError, M, V), (ValueError, V, V, "up"), (IndexError, V[:2], V, "left", SEVEN)],
        differentiable=False,
        large=lambda draw: [
            (np.sort(draw(20_000)), draw(*LONG), "right"),
            (np.sort(draw(*LONG)), draw(*DEEP)),
        ],
    ),
    Row(
        "isin",
        lambda x, y, invert=False: ua.isin(x, y, invert=invert),
        lambda x, y, invert=False: np.isin(x, y, invert=invert),
        [
            (REPEATED, SEVEN),
            (np.array([[4.0, 5, 99, np.nan]]), np.r_[np.nan, 40:0:-2], True),
            (COMPLEX, COMPLEX[:1]),
            (7, SEVEN),
            (SEVEN, NOTHING),
        ],
        differentiable=False,
        large=lambda draw: [(draw(*DEEP), draw(9)), (draw(*WIDE), draw(*LONG) + 4, True)],
    ),
]
