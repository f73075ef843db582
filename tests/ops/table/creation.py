"""The rows of the table of ops for the ops that create tensors."""

import numpy as np

import unified_api as ua
from tests.ops.table.row import DEEP, LONG, WIDE, Row, normal

SHAPES = [((2, 3),), (0,), ((), np.float32), (2, np.bool_)]
LIKES = [(normal(2, 3),), (np.zeros(0, np.int8),), (normal(), np.complex64)]


def filled(name, reference):
    """Return the rows for a function such as `zeros`, and for its `_like` form."""
    bad = [(ValueError, (2, -1)), (TypeError, 2.5), (TypeError, 2, str)]
    return [
        Row(
            name,
            getattr(ua, name),
            reference,
            SHAPES,
            bad,
            differentiable=False,
            large=lambda draw: [(DEEP, draw.dtype)],
        ),
        Row(
            f"{name}_like",
            getattr(ua, f"{name}_like"),
            getattr(np, f"{reference.__name__}_like"),
            LIKES,
            differentiable=False,
            large=lambda draw: [(draw(*DEEP),)],
        ),
    ]


def triangle(name):
    """Return the row for `tril` or `triu`."""
    samples = [
        (normal(2, 3),),
        (normal(2, 2, 2, dtype=np.complex128), -1),
        (np.ones((2, 2), bool), 1),
        (normal(0, 2, dtype=np.float32), 9),
    ]
    bad = [(ValueError, normal(3))]
    large = lambda draw: [(draw(*WIDE), 3), (draw(*DEEP),)]
    return Row(name, getattr(ua, name), getattr(np, name), samples, bad, large=large)


ROWS = [
    *filled("zeros", np.zeros),
    *filled("ones", np.ones),
    *filled("empty", np.zeros),
    Row(
        "full",
        ua.full,
        np.full,
        [((2, 3), normal()), (0, True), ((), 2, np.float32), ((2, 2), normal(2))],
        bad=[(ValueError, 2, 300, np.int8), (ValueError, 3, normal(2))],
        large=lambda draw: [(DEEP, draw(8, 8))],
    ),
    Row(
        "full_like",
        ua.full_like,
        np.full_like,
        [(np.arange(2), normal(), np.float64), (np.arange(0), 7)],
        large=lambda draw: [(draw(*DEEP), draw(8))],
    ),
    Row(
        "asarray",
        lambda x, dtype=None: ua.asarray(x, dtype=dtype),
        np.asarray,
        [([normal(2), normal(2, seed=1)],), ([[1, 2.5]],), (True,), ([], np.int8)],
        bad=[(ValueError, [[1], [2, 3]]), (TypeError, "text"), (TypeError, [1j], np.float32)],
        large=lambda draw: [([draw(*LONG), draw(*LONG)],), (draw(*DEEP),)],
    ),
    Row(
        "astype",
        ua.astype,
        np.astype,
        [(normal(3), np.complex128), (np.arange(2), np.float32), (normal(0), np.float32)],
        bad=[(TypeError, normal(2, dtype=np.complex64), np.float32)],
        large=lambda draw: [
            (draw.uniform(-9, 9, *DEEP), np.float32),
            (draw(*LONG), np.float64),
            (draw(*WIDE), np.bool_),
        ],
    ),
    Row(
        "arange",
        ua.arange,
        np.arange,
        [(4,), (5, -2, -3), (0.5, 2, 0.4), (3, 1), (2**60, 2**60 + 3)],
        bad=[(ValueError, 0, 3, 0), (ValueError, np.inf), (ValueError, 1j)],
        differentiable=False,
        large=lambda draw: [(20_000,), (0, 1025, 0.25)],
    ),
    Row(
        "linspace",
        lambda a, b, n, options={}: ua.linspace(a, b, n, **options),
        lambda a, b, n, options={}: np.linspace(a, b, n, **options),
        [
            (normal(2), normal(), 3),
            (0, 1j, 2, {"endpoint": False}),
            (-4, 4, 4, {"dtype": np.int8}),
            (1, 2, 1),
            (1, 2, 0),
        ],
        bad=[(ValueError, 0, 1, -1), (TypeError, 0, 1, 2.0)],
        large=lambda draw: [(draw.finite(131), draw.finite(131), 129, {"dtype": draw.dtype})],
    ),
    Row(
        "eye",
        ua.eye,
        np.eye,
        [(2,), (2, 3, 1), (3, 2, -1), (0,), (2, 2, 99)],
        bad=[(ValueError, -1), (TypeError, 2.0)],
        differentiable=False,
        large=lambda draw: [(*WIDE, 2)],
    ),
    triangle("tril"),
    triangle("triu"),
    Row(
        "meshgrid",
        lambda indexing, *xs: ua.meshgrid(*xs, indexing=indexing),
        lambda indexing, *xs: np.meshgrid(*xs, indexing=indexing),
        [("xy", normal(2), normal(3)), ("ij", normal(2), np.arange(0)), ("xy", normal(2))],
        bad=[(ValueError, "yx", normal(2))],
        large=lambda draw: [("xy", draw(130), draw(131)), ("ij", *[draw(3) for _ in DEEP])],
    ),
]
