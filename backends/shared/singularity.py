"""The tests by which `solve` with `strict` finds a matrix singular although no pivot is zero.

Rounding turns most zero pivots into tiny ones. So a strict solve adds a right side of its own, the
*probe*, and looks at the probe's solution. If the matrix is nearly singular, that solution is huge
and is nearly a null vector. One more solve, with the transpose, then gives a left null vector.

The two vectors show how far the entries would have to change, each relative to itself, to make the
matrix singular. That measure ignores the scales of rows and columns, and it accepts a triangular
matrix however large its inverse is.

These functions work on any library's arrays. A vector is a matrix of one column, leading axes are a
stack, and `magnitudes` is `abs(a)`.
"""

import functools

import numpy as np

from unified_api.core import Array

# A matrix counts as singular if a relative change this small in its entries would make it so.
SINGULAR_DISTANCE = 16 * float(np.finfo(np.float64).eps)
# The second solve is made only if the probe's solution has an entry this large. A singular matrix
# gives about 1e16, unless the probe happens to lie almost in its range.
SUSPICIOUS_SIZE = 1e8
# Partial pivoting can double the entries at each step, which does little harm up to this many rows.
MAX_ROWS_WITHOUT_GROWTH = 24
# A relative residual above this shows that elimination made the entries grow too much.
MAX_RESIDUAL = 1e-8


@functools.lru_cache(maxsize=64)
def probe_weights(size: int) -> np.ndarray:
    """Return a column of numbers with no pattern that a matrix is likely to share.

    The probe is this column times the matrix's largest magnitude, so its solution has no units.
    """
    return np.sin(np.arange(1.0, size + 1) ** 2)[:, None]


def transposed_probe(largest: Array, right: Array) -> Array:
    """Return the right side of the second solve.

    `right` is the probe's solution divided by its largest magnitude, and `largest` is each
    matrix's largest magnitude.
    """
    return right.conj() * largest[..., None, None]


def is_singular(a: Array, largest: Array, left: Array, right: Array) -> Array:
    """Return for each matrix whether it is within rounding of a singular matrix.

    `left` is the solution of `a.mT @ left = transposed_probe(largest, right)`. So the terms of
    `left.mT @ a @ right` should add up to a known total, and in a singular matrix they cancel.
    """
    terms = left * a * right.mT
    expected = (abs(right) ** 2).sum((-2, -1)) * largest
    rounding = abs(terms).sum((-2, -1)) * SINGULAR_DISTANCE
    # If the zeros of `a` alone make it singular, no large terms cancel, but the total is wrong.
    error = abs(terms.sum((-2, -1)) - expected)
    return expected < rounding + 2 * error


def has_lost_digits(a: Array, magnitudes: Array, probe: Array, solution: Array) -> Array:
    """Return for each matrix whether the probe's residual shows that elimination went wrong."""
    residual = abs(a @ solution - probe).sum((-2, -1))
    return residual > (magnitudes @ abs(solution)).sum((-2, -1)) * MAX_RESIDUAL
