"""Scales for the rows and columns of a square matrix, under which partial pivoting is accurate.

Partial pivoting takes the largest entry of a column. If rows and columns have very different
scales, that entry may be large only because its row is, and eliminating with it rounds away the
entries that determine the answer. Scaling each row and column to a largest entry of 1, as LAPACK's
expert drivers do, is not enough: the large entries may all lie in a few rows and columns.

Sinkhorn's iteration divides the rows and the columns of `abs(a)` by their sums in turn, until all
the sums are near 1. Its limit does not depend on the scales that the matrix came with, and there
every row has a large entry in a column of its own. The scales are then rounded to powers of 2, so
that applying them rounds nothing. The scales suit the matrix, but not every right side, so `solve`
with `strict` follows them with one step of iterative refinement.

The functions that take `xp`, a NumPy-like module, serve the other backends too. An array's leading
axes are a stack of matrices.
"""

from typing import Any, NamedTuple

import numpy as np

from unified_api.core import Array

# An entry is small if the largest is over this many times its size. A pivot that is not small
# costs at most 12 bits.
SMALL_RATIO = 4096.0
# Small entries are rare if at most one in this many nonzero entries is small. A dense matrix of
# random numbers has about one in a thousand.
RARE_RATIO = 256
# The iteration ends once the column sums' distances from 1 add up to at most this. While that total
# is below 1, no n rows can have all their large entries in fewer than n columns.
SUM_TOLERANCE = 0.25
# The scales of some sparse matrices diverge. Beyond this factor they could make a solution
# overflow or underflow.
MAX_SCALE = 2.0**500
# The limits on the iterations, between which they may read this many entries in all.
MIN_STEPS = 256
MAX_STEPS = 4096
STEP_BUDGET = 2**26
EXPONENT_BITS = 0x7FF << 52  # the mask of a float64's exponent


class Scales(NamedTuple):
    """A factor for each row and for each column of a stack of matrices."""

    rows: Array
    columns: Array

    def apply(self, a: Array) -> Array:
        """Return the matrices with their rows and columns multiplied by these factors."""
        return a * self.rows[..., :, None] * self.columns[..., None, :]

    def log_determinant(self, xp: Any) -> Array:
        """Return how much applying these factors adds to the logarithm of each determinant."""
        return (xp.log(self.rows) + xp.log(self.columns)).sum(-1)


def max_steps(size: int) -> int:
    """Return the most iterations to spend on a matrix with `size` rows.

    Scales that are 1e100 apart take a few hundred iterations. The limit is for matrices that never
    converge, and is lower for large matrices so that they cost well under a second.
    """
    return min(MAX_STEPS, max(MIN_STEPS, STEP_BUDGET // size**2))


def has_large_diagonal(magnitudes: Array, largest: Array) -> Array:
    """Return for each matrix whether no entry on its diagonal is small. NaN gives false.

    `magnitudes` is `abs(a)`, and `largest` is the maximum of each matrix in it.
    """
    return magnitudes.diagonal(0, -2, -1).min(-1) * SMALL_RATIO >= largest


def needs_scaling(xp: Any, magnitudes: Array, largest: Array) -> Array:
    """Return for each matrix whether partial pivoting could go wrong on it as it stands.

    A matrix is safe if its diagonal is large, if small entries other than 0 are rare in it, or if
    it is upper triangular, since that leaves no choice of pivot.
    """
    is_nonzero = magnitudes > 0
    is_small = magnitudes * SMALL_RATIO < largest[..., None, None]
    small_count = (is_nonzero & is_small).sum((-2, -1))
    has_small_entries = small_count * RARE_RATIO > is_nonzero.sum((-2, -1))
    has_lower_entries = xp.tril(is_nonzero, -1).any((-2, -1))
    return has_small_entries & has_lower_entries & ~has_large_diagonal(magnitudes, largest)


def sinkhorn_step(magnitudes: Array, columns: Array) -> tuple[Scales, Array]:
    """Return the next scales, given the last column scales, and which matrices need more steps.

    A matrix that is not finite, or has a row or column of zeros, gets NaN and stops.
    """
    rows = 1 / (magnitudes @ columns[..., :, None])[..., 0]
    column_sums = (rows[..., None, :] @ magnitudes)[..., 0, :]
    deviation = abs(column_sums * columns - 1).sum(-1)
    in_range = ((column_sums < MAX_SCALE) & (column_sums > 1 / MAX_SCALE)).all(-1)
    return Scales(rows, 1 / column_sums), (deviation > SUM_TOLERANCE) & in_range


def round_scales(xp: Any, scales: Scales) -> Scales:
    """Return the scales rounded down to powers of 2, with 1 for any that is 0 or not finite."""

    def rounded(x: Array) -> Array:
        power = (x.view(np.int64) & EXPONENT_BITS).view(np.float64)
        return xp.where((power > 0) & (power < np.inf), power, 1.0)

    return Scales(rounded(scales.rows), rounded(scales.columns))


def refined(xp: Any, x: Array, correction: Array) -> Array:
    """Return `x + correction`, except where the residual behind the correction has overflowed."""
    return xp.where(xp.isfinite(correction), x + correction, x)


def find_scales(magnitudes: np.ndarray) -> Scales | None:
    """Return the scales for a NumPy stack of `abs(a)`, or `None` if no matrix needs any."""
    size = magnitudes.shape[-1]
    stack = magnitudes.reshape(-1, size, size)
    active = np.flatnonzero(needs_scaling(np, stack, stack.max((-2, -1))))
    if not active.size:
        return None
    rows, columns = np.ones((2, len(stack), size))
    stack = stack[active]
    for _ in range(max_steps(size)):
        scales, continues = sinkhorn_step(stack, columns[active])
        rows[active], columns[active] = scales
        if not continues.all():
            active, stack = active[continues], stack[continues]
        if not active.size:
            break
    shape = magnitudes.shape[:-1]
    return round_scales(np, Scales(rows.reshape(shape), columns.reshape(shape)))
