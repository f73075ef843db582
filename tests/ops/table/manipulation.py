"""The rows of the table of ops for the ops that reshape, join, split and pad tensors."""

import numpy as np

import unified_api as ua
from tests.ops.table.row import BLOCK, DEEP, LONG, WIDE, Row, normal

M, CUBE, EMPTY, SCALAR = normal(2, 3), normal(2, 1, 3), normal(0, 2), normal()
SINGLE, COMPLEX = normal(2, dtype=np.float32), normal(2, dtype=np.complex128)


def like_numpy(name, samples, bad, large):
    """Return the row for a function whose reference is its namesake in NumPy."""
    return Row(name, getattr(ua, name), getattr(np, name), samples, bad, large=large)


ROWS = [
    like_numpy(
        "reshape",
        [(M, (3, -1)), (EMPTY, (2, 0, 5)), (SCALAR, 1), (COMPLEX, (2, 1))],
        [(ValueError, M, (4,)), (ValueError, M, (-1, -1)), (TypeError, M, (2.0, 3))],
        large=lambda draw: [(draw(*DEEP), (-1, 9)), (draw(144, 128), DEEP)],
    ),
    like_numpy(
        "expand_dims",
        [(M, -1), (SCALAR, (0, 1)), (EMPTY, 1)],
        [(IndexError, M, 3), (ValueError, M, (0, 0))],
        large=lambda draw: [(draw(*BLOCK), (0, 2, 3, 5, 7))],
    ),
    like_numpy(
        "squeeze",
        [(CUBE, 1), (CUBE,), (SCALAR,), (EMPTY,)],
        [(ValueError, M, 0)],
        large=lambda draw: [(draw(*DEEP), 2)],
    ),
    like_numpy(
        "permute_dims",
        [(CUBE, (2, 0, -2)), (SCALAR, ()), (EMPTY, (1, 0))],
        [(ValueError, M, (0,))],
        large=lambda draw: [(draw(*DEEP), (7, 0, 5, 2, 1, 6, 3, 4))],
    ),
    like_numpy(
        "transpose",
        [(M,), (CUBE, (1, 0, 2)), (SCALAR,)],
        [(ValueError, M, (0, 0))],
        large=lambda draw: [(draw(*WIDE),), (draw(*DEEP),)],
    ),
    like_numpy(
        "swapaxes",
        [(M, 0, -1), (EMPTY, 0, 1)],
        [(ValueError, M, 0, 2)],
        large=lambda draw: [(draw(*DEEP), 1, -2)],
    ),
    like_numpy(
        "moveaxis",
        [(CUBE, -1, 0), (CUBE, (0, 1), (2, 0))],
        [(ValueError, M, (0, 1), 0)],
        large=lambda draw: [(draw(*DEEP), (0, 6), (-1, 2))],
    ),
    like_numpy(
        "broadcast_to",
        [(CUBE, (2, 2, 3)), (SCALAR, (0, 2)), (COMPLEX, (2, 2))],
        [(ValueError, M, (3,)), (ValueError, M, (2, 4))],
        large=lambda draw: [(draw(*LONG), (5, *LONG)), (draw(3, 1, 2, 1, 8, 1, 8), DEEP)],
    ),
    like_numpy(
        "broadcast_arrays",
        [(M, normal(3)), (SCALAR, EMPTY), ()],
        [(ValueError, M, SINGLE)],
        large=lambda draw: [(draw(130, 1), draw(131)), (draw(*DEEP), draw(8, 1))],
    ),
    like_numpy(
        "concat",
        [([M, normal(2, 1)], -1), ([EMPTY, normal(1, 2)],), ([SCALAR, COMPLEX], None)],
        [(ValueError, []), (ValueError, [M, EMPTY]), (ValueError, [SCALAR]), (TypeError, 3)],
        large=lambda draw: [([draw(*LONG), draw(*WIDE)], None), ([draw(*DEEP), draw(*DEEP)], 4)],
    ),
    Row(
        "concatenate",
        ua.concatenate,
        np.concatenate,
        [([M, M],)],
        differentiable=False,
        large=lambda draw: [([draw(*WIDE), draw(3, 131)],)],
    ),
    like_numpy(
        "stack",
        [([normal(2), normal(2, seed=1)], 1), ([SCALAR, SCALAR],), ([EMPTY], -1)],
        [(ValueError, [M, CUBE]), (ValueError, [M], 3)],
        large=lambda draw: [
            ([draw(*LONG), draw(*LONG)], 1),
            ([draw(*DEEP[1:]) for _ in range(3)], 4),
        ],
    ),
    Row(
        "unstack",
        ua.unstack,
        lambda x, axis=0: np.unstack(x, axis=axis),
        [(M, 1), (SINGLE,), (EMPTY, 1)],
        [(ValueError, SCALAR)],
        large=lambda draw: [(draw(*DEEP), 3)],
    ),
    like_numpy(
        "flip",
        [(M, -1), (CUBE,), (SCALAR,), (EMPTY, (0, 1))],
        [(ValueError, M, 2)],
        large=lambda draw: [(draw(*LONG),), (draw(*DEEP), (1, 6))],
    ),
    like_numpy(
        "roll",
        [(M, 1, 1), (M, -8), (M, (1, 1, 1), (0, 1, 1)), (M, 1, (0, 1)), (EMPTY, 1), (SCALAR, 1)],
        [(ValueError, M, (1, 2), (0, 1, 1)), (TypeError, M, 0.5)],
        large=lambda draw: [(draw(*WIDE), 4097), (draw(*DEEP), (1, -3), (0, 6))],
    ),
    like_numpy(
        "tile",
        [(M, 2), (COMPLEX, (2, 1)), (SCALAR, ()), (SINGLE, 0)],
        [(ValueError, M, -1)],
        large=lambda draw: [(draw(*LONG), 5), (draw(*DEEP), (2, 1, 1))],
    ),
    like_numpy(
        "repeat",
        [(M, 2, 0), (M, [2, 0, 1], 1), (SCALAR, 2), (EMPTY, 3, 1), (SINGLE, 0)],
        [(ValueError, M, -1), (ValueError, M, [1, 2], 1), (TypeError, M, 1.5)],
        large=lambda draw: [(draw(*LONG), 5), (draw(*DEEP), [1, 2], 3)],
    ),
    like_numpy(
        "pad",
        [
            (M, ((0, 1), (2, 0))),
            (COMPLEX, (1, 2), "edge"),
            (normal(3), (5, 1), "reflect"),
            (SINGLE, 3, "symmetric"),
            (M, [(0, 0), (4, 1)], "wrap"),
            (EMPTY, 1),
        ],
        [
            (ValueError, M, -1),
            (ValueError, M, (1, 2, 3)),
            (ValueError, EMPTY, 1, "edge"),
            (ValueError, M, 1, "mean"),
            (TypeError, M, 0.5),
        ],
        large=lambda draw: [
            (draw(*WIDE), (2, 140), "reflect"),
            (draw(*LONG), 3, "edge"),
            (draw(*DEEP), (0, 1)),
        ],
    ),
    Row(
        "pad_with_values",
        lambda x, width, values: ua.pad(x, width, constant_values=values),
        lambda x, width, values: np.pad(x, width, constant_values=values),
        [(normal(2), (1, 2), SCALAR), (M, 1, ((1.0, 2.0), (3.0, 4.0)))],
        [(TypeError, np.arange(2), 1, 0.5)],
        large=lambda draw: [(draw(*BLOCK), (1, 2), draw.finite())],
    ),
    like_numpy(
        "split",
        [(M, [1], 1), (normal(4), 2), (normal(4), [3, -3, 9]), (EMPTY, 2)],
        [(ValueError, M, 2, 1), (ValueError, M, 0), (ValueError, SCALAR, 1)],
        large=lambda draw: [(draw(*WIDE), [1, 40], 1), (draw(*DEEP), 2, 5)],
    ),
]
