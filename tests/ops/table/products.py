"""The rows of the table of ops for matrix products, and the other ops on pairs of axes."""

import numpy as np

import unified_api as ua
from tests.ops.table.row import BLOCK, DEEP, LONG, WIDE, Row, normal

C, F = np.complex128, np.float32
INTEGERS = np.arange(6, dtype=np.int8).reshape(2, 3)


def with_option(name, function, keyword, samples, bad, large):
    """Return a row whose samples end with the value of a keyword argument."""
    call = lambda f: lambda *args: f(*args[:-1], **{keyword: args[-1]})
    return Row(name, call(function), call(getattr(np.linalg, name)), samples, bad, large=large)


ROWS = [
    Row(
        "matmul",
        ua.matmul,
        np.matmul,
        [
            (normal(2, 3), normal(3, 2)),
            (normal(2, 1, 1, 2, dtype=C), normal(2, 2, 2, dtype=C)),
            (normal(2, 2, 3, dtype=F), normal(3, dtype=F)),
            (normal(2), normal(2, 2, 1)),
            (normal(2, 0), normal(0, 2)),
            (INTEGERS, INTEGERS.T),
        ],
        bad=[(ValueError, normal(2, 2), normal(3, 2)), (ValueError, normal(), normal(2))],
        large=lambda draw: [
            (draw(*WIDE), draw(131, 129)),
            (draw(3, 3), draw(3, 20_000)),
            (draw(5, *LONG), draw(*LONG)),
            (draw(*DEEP), draw(2, 1, 8, 8, 5)),
        ],
    ),
    Row(
        "matrix_transpose",
        ua.matrix_transpose,
        np.matrix_transpose,
        [(normal(2, 1, 3),), (normal(0, 2, dtype=C),)],
        bad=[(ValueError, normal(2))],
        large=lambda draw: [(draw(*WIDE),), (draw(*DEEP),)],
    ),
    Row(
        "tensordot",
        ua.tensordot,
        np.tensordot,
        [
            (normal(2, 3, 2), normal(2, 1, 3), ((1, -3), (2, 0))),
            (normal(2, 3, dtype=C), normal(2, 3, 2, dtype=F)),
            (normal(2), normal(), 0),
            (normal(2, 0), normal(0, 3), 1),
            (INTEGERS, INTEGERS, (0, 0)),
        ],
        bad=[(ValueError, normal(2, 3), normal(1, 3), 1), (ValueError, normal(2), normal(2))],
        large=lambda draw: [
            (draw(*BLOCK), draw(31, 9, 17), ((0, 2), (2, 0))),
            (draw(*DEEP), draw(8, 8, 3, 4)),
        ],
    ),
    Row(
        "einsum",
        ua.einsum,
        np.einsum,
        [
            ("bij,bkj,k->ib", normal(2, 2, 3), normal(2, 2, 3, seed=1), normal(2)),
            ("...ba, ...cb", normal(2, 1, 2, 1, dtype=C), normal(3, 1, 2, dtype=C)),
            ("iji,j->ji", normal(2, 3, 2, dtype=F), normal(1, dtype=F)),
            ("iii", normal(2, 2, 2)),
            (",i,j->ji", normal(), normal(2), normal(3)),
            ("ij,jk", normal(2, 0), normal(0, 2)),
            ("ij->i", INTEGERS),
        ],
        bad=[
            (ValueError, "ij,jk", normal(2, 3), normal(2, 3)),
            (ValueError, "ii", normal(1, 3)),
            (ValueError, "ij", normal(2)),
            (ValueError, "i,i", normal(2)),
            (ValueError, "i->ii", normal(2)),
            (ValueError, "i->j", normal(2)),
            (ValueError, "i.", normal(2, 2)),
            (TypeError, normal(2), [0]),
        ],
        large=lambda draw: [
            ("bij,bkj->bik", draw(*BLOCK), draw(*BLOCK)),
            ("ij,ij", draw(*WIDE), draw(*WIDE)),
            ("...ijkl,...ijkl->...jkl", draw(*DEEP), draw(*DEEP)),
        ],
    ),
    with_option(
        "vecdot",
        ua.vecdot,
        "axis",
        [
            (normal(2, 3), normal(3), -1),
            (normal(2, 1, dtype=C), normal(2, 2, 3, dtype=C), -2),
            (normal(0, dtype=F), normal(2, 0, dtype=F), -1),
            (INTEGERS, INTEGERS, 0),
        ],
        bad=[(ValueError, normal(3), normal(1), -1), (ValueError, normal(3), normal(2, 3), -2)],
        large=lambda draw: [
            (draw(*LONG), draw(*LONG), -1),
            (draw(*WIDE), draw(130, 1), -2),
            (draw(*DEEP), draw(*DEEP), -4),
        ],
    ),
    with_option(
        "cross",
        ua.linalg.cross,
        "axis",
        [(normal(2, 3), normal(3), -1), (normal(3, 1, dtype=C), normal(1, 3, 2), -2)],
        bad=[(ValueError, normal(2), normal(2), -1)],
        large=lambda draw: [(draw(*LONG, 3), draw(3), -1), (draw(*DEEP), draw(*DEEP), -7)],
    ),
    Row(
        "outer",
        ua.linalg.outer,
        np.linalg.outer,
        [(normal(2), normal(3)), (normal(2, dtype=C), normal(2, dtype=F)), (normal(0), normal(2))],
        bad=[(ValueError, normal(2, 2), normal(2))],
        large=lambda draw: [(draw(130), draw(131))],
    ),
    *[
        with_option(
            name,
            getattr(ua.linalg, name),
            "offset",
            [
                (normal(2, 2, 3), 1),
                (normal(4, 2, dtype=C), -1),
                (normal(4, 2, dtype=F), 0),
                (normal(3, 2), 2),
                (normal(2, 0), 0),
                (INTEGERS, 0),
            ],
            bad=[(ValueError, normal(2), 0)],
            large=lambda draw: [(draw(*WIDE), 1), (draw(*DEEP), -2)],
        )
        for name in ("diagonal", "trace")
    ],
]
