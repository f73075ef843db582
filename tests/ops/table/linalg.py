"""The rows of the table of ops for the solves, factorizations and norms of `ua.linalg`."""

import numpy as np
import scipy.linalg

import unified_api as ua
from tests.ops.table.row import BLOCK, DEEP, FINITE, NO_INFINITY, WIDE, Row, normal

C, F = np.complex128, np.float32
FLOATS = ("0.5", "inf", "-inf")  # orders of norms, as text so that they are not differentiated
SQUARE = [(normal(2, 3, 3),), (normal(3, 3, dtype=C),), (normal(2, 2, dtype=F),), (normal(0, 0),)]
EMPTY_STACK = (normal(0, 2, 2),)
ANY_SHAPE = [
    (normal(2, 3, 2),),
    (normal(2, 3, dtype=C),),
    (normal(2, 2, dtype=F),),
    (normal(2, 0),),
]
NOT_SQUARE = [(ValueError, normal(2, 3)), (ValueError, normal(2))]
NOT_A_MATRIX = [(ValueError, normal(2))]
SINGULAR = np.stack([np.eye(2), [[1.0, 2.0], [2.0, 4.0]]])


def row(name, samples, bad, reference=None, keywords=(), **options):
    """Return the row for a function of `ua.linalg`. Samples end with the `keywords`' values."""

    def call(f):
        def with_keywords(*args):
            split = len(args) - len(keywords)
            named = dict(zip(keywords, args[split:]))
            if named.get("ord") in FLOATS:
                named["ord"] = float(named["ord"])
            result = f(*args[:split], **named)
            return tuple(result) if isinstance(result, tuple) else result

        return with_keywords

    reference = reference or getattr(np.linalg, name)
    return Row(name, call(getattr(ua.linalg, name)), call(reference), samples, bad, **options)


def hermitian(x):
    return (x + x.conj().mT) / 2


def positive_definite(*shape, dtype=np.float64):
    """Return matrices whose Hermitian part is positive definite."""
    return normal(*shape, dtype=dtype) + 5 * np.eye(shape[-1], dtype=dtype)


def separated(draw, *shape):
    """Return matrices whose eigenvalues and singular values lie apart, so their vectors are stable.

    The values are around 1, so that a determinant neither overflows nor underflows.
    """
    size = min(shape[-2:])
    diagonal = np.eye(*shape[-2:]) * np.geomspace(2, 0.5, size).take(range(shape[-1]), mode="clip")
    return diagonal.astype(draw.dtype) + draw(*shape) / (16 * size)


def stacks(*rest, columns=4):
    """Return a `large` of many small matrices at rank 8. `rest` are the other arguments."""
    return lambda draw: [(separated(draw, 3, 3, 1, 2, 8, 8, 4, columns), *rest)]


def matrices(*rest, columns=4):
    """Return a `large` that has the samples of `stacks`, and also one large matrix."""
    large = lambda draw: (separated(draw, 130, 126 + columns), *rest)
    return lambda draw: [*stacks(*rest, columns=columns)(draw), large(draw)]


def phases(columns):
    """Return the unit factors that give each column the sign, or phase, that our ops choose."""
    fixed = 2 + np.sin(np.arange(1, columns.shape[-2] + 1) ** 2)
    return np.sign(fixed[None] @ columns).conj().astype(columns.dtype)


def slogdet(x):
    """Follow NumPy, but give a sign of NaN where the logarithm is NaN."""
    sign, logarithm = np.linalg.slogdet(x)
    return np.where(np.isnan(logarithm), np.nan, sign), logarithm


def eigh(x):
    """Follow NumPy, on the Hermitian part and with our choice of phases."""
    values, vectors = np.linalg.eigh(hermitian(x))
    return values, vectors * phases(vectors)


def eig(x):
    """Follow NumPy, with complex results, sorted eigenvalues and our choice of phases."""
    values, vectors = (y.astype(np.promote_types(x.dtype, "F")) for y in np.linalg.eig(x))
    vectors = np.take_along_axis(vectors, np.argsort(values)[..., None, :], -1)
    return np.sort(values), vectors * phases(vectors)


def qr(x, mode):
    """Follow NumPy, with a positive diagonal in R and our choice of phases."""
    q, r = np.linalg.qr(x, mode)
    signs = phases(q).mT
    k = min(x.shape[-2:])
    signs[..., :k, 0] = np.sign(np.linalg.diagonal(r))
    return q * signs.mT, r * signs


def svd(x, full_matrices):
    """Follow NumPy, with our choice of phases."""
    u, s, vh = np.linalg.svd(x, full_matrices)
    left = phases(u)
    right = phases(vh.conj().mT)
    k = s.shape[-1]
    right[..., :k] = left[..., :k]
    return u * left, s, vh * right.conj().mT


def expm(x):
    """Follow SciPy, computing in double precision."""
    return scipy.linalg.expm(x.astype(np.promote_types(x.dtype, "d"))).astype(x.dtype)


def triangle(x, lower):
    return np.tril(x) if lower else np.triu(x)


def cho_solve(c, b, lower):
    factor = np.tril(c) if lower else np.triu(c).conj().mT
    return np.linalg.solve(factor @ factor.conj().mT, b)


def lstsq(a, b, rtol):
    x = np.linalg.pinv(a, rtol=rtol) @ b
    axis = -min(b.ndim, 2)
    misfit = (np.matvec(a, x) if b.ndim == 1 else a @ x) - b
    # NumPy 2.3 cannot take the rank of an empty matrix.
    rank = np.linalg.matrix_rank(a, rtol=rtol) if a.size else np.zeros(a.shape[:-2], int)
    residuals = (abs(misfit) ** 2).sum(axis) * (rank < a.shape[-2]).all()
    return x, residuals, rank, np.linalg.svdvals(a)


# The fields that the rows of the two triangular solves share.
TRIANGULAR = {
    "samples": [
        (positive_definite(3, 3), normal(2, 3, 2), True),
        (positive_definite(2, 2, 2, dtype=C), normal(2, dtype=C), False),
        (positive_definite(3, 3, dtype=C), normal(3, 2), True),
        (positive_definite(2, 1, 2, 2, dtype=F), normal(2, 2, 1, dtype=F), False),
        (normal(0, 0), normal(0), True),
        (normal(2, 2), normal(0, 2, 1), False),
    ],
    "bad": [
        (ua.errors.LinAlgError, np.diag([1.0, 0.0]), np.zeros(2), True),
        (ValueError, normal(2, 2), normal(3), True),
        (ValueError, normal(2, 3), normal(2), False),
    ],
    "large": lambda draw: [
        (separated(draw, 130, 130), draw(*WIDE), True),
        (separated(draw, 2, 40, 40) * (1 + 1j), draw.complex(40, 3), False),
        (separated(draw, *DEEP), draw(8, 2), False),
    ],
    "plantings": FINITE,
}

ROWS = [
    Row(
        "solve_triangular",
        ua.linalg.solve_triangular,
        lambda a, b, lower: np.linalg.solve(triangle(a, lower), b),
        **TRIANGULAR,
    ),
    Row(
        "cho_solve", lambda c, b, lower: ua.linalg.cho_solve((c, lower), b), cho_solve, **TRIANGULAR
    ),
    row(
        "lstsq",
        [
            (normal(2, 3, 2), normal(3, 2), None),
            (normal(2, 3, dtype=C), normal(2, dtype=C), None),
            (normal(3, 2, dtype=C), normal(2, 3, 1), None),
            (normal(3, 2, dtype=F), normal(3, dtype=F), None),
            (normal(3, 3, dtype=C), normal(3), 0.5),
            (normal(0, 2), normal(0), None),
            (normal(2, 0), normal(2, 1), None),
        ],
        [(ValueError, normal(3, 2), normal(2), None), (ValueError, normal(2), normal(2), None)],
        lstsq,
        keywords=["rtol"],
        large=lambda draw: [
            (separated(draw, 140, 130), draw(140, 3), None),
            (separated(draw, *DEEP[:-1], 4), draw(8), None),
        ],
        plantings=FINITE,
    ),
    row(
        "solve",
        [
            (normal(3, 3), normal(2, 3, 2)),
            (normal(2, 2, 2, dtype=C), normal(2, dtype=C)),
            (normal(2, 1, 2, 2, dtype=F), normal(2, 2, 1, dtype=F)),
            (normal(0, 0), normal(0)),
            (normal(2, 2), normal(0, 2, 1)),
        ],
        [
            (ua.errors.LinAlgError, SINGULAR, np.zeros(2)),
            (ValueError, normal(2, 2), normal(3)),
            (ValueError, normal(2, 2, 2), normal(3, 2, 1)),
        ],
        large=lambda draw: [
            (separated(draw, 130, 130), draw(*WIDE)),
            (separated(draw, *DEEP), draw(8, 2)),
        ],
        plantings=NO_INFINITY,
    ),
    row(
        "inv",
        [*SQUARE, EMPTY_STACK],
        [(ua.errors.LinAlgError, SINGULAR), *NOT_SQUARE],
        lambda x: np.where(np.isnan(x).any((-2, -1), keepdims=True), np.nan, np.linalg.inv(x)),
        large=matrices(),
        plantings=NO_INFINITY,
    ),
    row(
        "det",
        [*SQUARE, EMPTY_STACK, (SINGULAR,), (normal(1, 1),)],
        NOT_SQUARE,
        large=matrices(),
        plantings=NO_INFINITY,
    ),
    row("slogdet", SQUARE, NOT_SQUARE, slogdet, large=matrices(), plantings=NO_INFINITY),
    row(
        "matrix_power",
        [(normal(2, 2), -3), (normal(1, 2, 2, dtype=C), 6), (np.array([[1, 1], [1, 0]]), 0)],
        [(ua.errors.LinAlgError, SINGULAR, -1), (TypeError, normal(2, 2), 0.5)],
        large=matrices(3),
    ),
    row(
        "cholesky",
        [
            (positive_definite(2, 3, 3), False),
            (positive_definite(3, 3, dtype=C), True),
            (positive_definite(2, 2, dtype=F), False),
            (normal(0, 0), False),
        ],
        [(ua.errors.LinAlgError, x, False) for x in (SINGULAR, -SINGULAR, SINGULAR * np.nan)],
        lambda x, upper: np.linalg.cholesky(hermitian(x), upper=upper),
        keywords=["upper"],
        large=matrices(False),
        plantings=FINITE,
    ),
    row("eigh", [*SQUARE, EMPTY_STACK], NOT_SQUARE, eigh, large=stacks(), plantings=FINITE),
    Row(
        "eigh and the others, unchecked",
        lambda x: [
            tuple(f(x, check=False))
            for f in (ua.linalg.eigh, ua.linalg.eig, ua.linalg.qr, ua.linalg.svd)
        ],
        lambda x: [eigh(x), eig(x), qr(x, "reduced"), svd(x, True)],
        SQUARE[:2],
        NOT_SQUARE,
        options={"probe": False},  # at repeated values their gradient is NaN, as it should be
        large=stacks(),
        plantings=FINITE,
    ),
    row("eigvalsh", SQUARE, NOT_SQUARE, lambda x: eigh(x)[0], large=matrices(), plantings=FINITE),
    row("eig", SQUARE, NOT_SQUARE, eig, large=stacks(), plantings=FINITE),
    row("eigvals", SQUARE, NOT_SQUARE, lambda x: eig(x)[0], large=matrices(), plantings=FINITE),
    row("expm", [*SQUARE, EMPTY_STACK], NOT_SQUARE, expm, large=matrices(), plantings=FINITE),
    Row(
        "matrix_function",
        lambda x: ua.linalg.matrix_function(x, ua.exp),
        lambda x: expm(hermitian(x)),
        [*SQUARE, EMPTY_STACK, (np.diag([1.0, 1.0, 0.0]),)],
        NOT_SQUARE,
        large=matrices(),
        plantings=FINITE,
    ),
    row(
        "qr",
        [*[(x, "reduced") for (x,) in ANY_SHAPE], (normal(3, 2, dtype=C), "complete")],
        [(ValueError, normal(2), "reduced"), (ValueError, normal(2, 2), "raw")],
        qr,
        keywords=["mode"],
        large=matrices("reduced", columns=5),
        plantings=FINITE,
    ),
    row(
        "svd",
        [
            *[(x, False) for (x,) in ANY_SHAPE],
            (normal(3, 2, dtype=C), True),
            (normal(2, 3), True),
            (normal(0, 2, 3), True),
        ],
        [(ValueError, normal(2), True)],
        svd,
        keywords=["full_matrices"],
        large=stacks(False, columns=5),
        plantings=FINITE,
    ),
    row("svdvals", ANY_SHAPE, NOT_A_MATRIX, large=matrices(columns=5), plantings=FINITE),
    row(
        "pinv",
        [
            *[(x, None) for (x,) in ANY_SHAPE],
            (np.eye(2), 1e-6),
            (normal(2, 2, dtype=C), 0.9),
        ],
        [(ValueError, normal(2, 2, 2), np.ones(3))],
        edges=[(normal(2, 3, 3), np.array([0.5, 1.5]))],
        keywords=["rtol"],
        large=matrices(None, columns=5),
        plantings=FINITE,
    ),
    row(
        "matrix_rank",
        [(SINGULAR, None), (normal(2, 3, 3, dtype=C), np.array([0.5, 0])), (np.zeros((2, 3)), 0.1)],
        [(ValueError, normal(2), None)],
        keywords=["rtol"],
        differentiable=False,
        large=matrices(None),
        plantings=FINITE,
    ),
    row(
        "vector_norm",
        [
            (normal(2, 3), -1, False, 2),
            (normal(2, 1, 2, dtype=C), (0, 2), True, 2),
            (normal(), None, False, 2),
            (normal(0, 2, dtype=F), 0, False, 2),
            *[(normal(3), None, False, p) for p in (0, 1, 3, -1, *FLOATS)],
        ],
        [(ValueError, normal(2), 1, False, 2), (ValueError, normal(2), 0, False, "fro")],
        keywords=["axis", "keepdims", "ord"],
        large=lambda draw: [
            (draw(*BLOCK), None, False, 2),
            (draw(*BLOCK), 0, False, "inf"),
            (draw(*BLOCK), 1, True, 3),
            (draw(*DEEP), (3, 7), False, 1),
        ],
    ),
    row(
        "matrix_norm",
        [
            (normal(2, 2, 3), True, "fro"),
            (normal(2, 2, dtype=C), True, "nuc"),
            *[(normal(2, 3), False, p) for p in (1, -1, 2, -2, "inf", "-inf")],
        ],
        [(ValueError, normal(2), False, "fro"), (ValueError, normal(2, 2), False, 3)],
        keywords=["keepdims", "ord"],
        large=lambda draw: [
            (draw(*WIDE), False, "fro"),
            (draw(*WIDE), False, 1),
            (draw(*DEEP), True, "-inf"),
        ],
    ),
]
