"""JAX's kernels for linear systems and determinants.

They follow the method of `shared/linalg.py`: scale the rows and columns of a badly scaled matrix,
eliminate with partial pivoting, and test whether the matrix was singular. The versions there branch
on values in Python, and so cannot be traced. Each kernel takes an unused `xp`, to have the
signature that the shared helpers expect.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from unified_api.backends.jax.kernels import kernel
from unified_api.backends.shared import equilibration, linalg, singularity
from unified_api.backends.shared.equilibration import Scales
from unified_api.backends.shared.registry import shared
from unified_api.core import Array

_MAX_UNROLLED_SWAPS = 8  # with more, the unrolled code costs more to compile than a loop
# jaxlib runs a stack on the calling thread up to this estimated cost. Its estimate is at most the
# other two numbers for each multiplication, in elimination and in the other factorizations.
_MAX_UNSHARED_COST = 200_000
_ELIMINATION_COST = 4
_ITERATION_COST = 128

_substitute = functools.partial(lax.linalg.triangular_solve, left_side=True)


class _Factors(NamedTuple):
    """The LU factorization of a stack of matrices `a`. `lu` holds both triangular factors."""

    lu: Array
    permutation: Array  # for each row of `lu`, the row of `a` that it came from

    def permute(self, x: Array) -> Array:
        """Return the rows of `x` in the order of the pivots."""
        return jnp.take_along_axis(x, self.permutation[..., None], -2, mode="promise_in_bounds")

    def solve(self, b: Array) -> Array:
        """Return the solution of `a @ x = b`."""
        halfway = _substitute(self.lu, self.permute(b), lower=True, unit_diagonal=True)
        return _substitute(self.lu, halfway, lower=False)

    def solve_transposed(self, b: Array) -> Array:
        """Return the solution of `self.permute(a).mT @ x = b`."""
        halfway = _substitute(self.lu, b, lower=False, transpose_a=True)
        return _substitute(self.lu, halfway, lower=True, transpose_a=True, unit_diagonal=True)


def _find_scales(a: Array) -> tuple[Scales, Array]:
    """Return the scales for the rows and columns, and whether any matrix needed scaling.

    A matrix that needs no scaling gets scales of 1.
    """
    magnitudes = abs(a)
    ones = jnp.ones(a.shape[:-1])

    def is_running(state: tuple[Scales, Array, Array]) -> Array:
        _, active, step = state
        return active.any() & (step < equilibration.max_steps(a.shape[-1]))

    def advance(state: tuple[Scales, Array, Array]) -> tuple[Scales, Array, Array]:
        old, active, step = state
        new, continues = equilibration.sinkhorn_step(magnitudes, old.columns)
        rows = jnp.where(active[..., None], new.rows, old.rows)
        columns = jnp.where(active[..., None], new.columns, old.columns)
        return Scales(rows, columns), active & continues, step + 1

    active = equilibration.needs_scaling(jnp, magnitudes, magnitudes.max((-2, -1)))
    start = Scales(ones, ones), active, jnp.int32(0)
    scales, _, steps = lax.while_loop(is_running, advance, start)
    return equilibration.round_scales(jnp, scales), steps > 0


def _factor(a: Array) -> _Factors:
    """Factor each matrix by partial pivoting."""
    lu, swaps, permutation = lax.linalg.lu(a)
    size = a.shape[-1]
    if size > _MAX_UNROLLED_SWAPS:
        return _Factors(lu, permutation)
    # JAX turns the swaps into a permutation by a loop, which costs more than the factorization of
    # a small matrix, both to compile and to run.
    rows = lax.broadcasted_iota(swaps.dtype, swaps.shape, swaps.ndim - 1)
    for k in reversed(range(size - 1)):
        other = swaps[..., k : k + 1]
        rows = jnp.where(rows == k, other, jnp.where(rows == other, k, rows))
    return _Factors(lu, rows)


def _solve_and_check(
    a: Array, b: Array, factors: _Factors, is_scaled: Array
) -> tuple[Array, Array]:
    """Return the solutions, and which matrices fail a test in `singularity.py`.

    The tests look at the solution for an extra right side, the probe. `is_scaled` says whether any
    matrix was scaled, in which case the solutions get a step of iterative refinement.
    """
    size, magnitudes = a.shape[-1], abs(a)
    largest = magnitudes.max((-2, -1))
    probe = singularity.probe_weights(size) * largest[..., None, None]
    solutions = factors.solve(jnp.concatenate([b, probe], -1))
    x, probed = solutions[..., :-1], solutions[..., -1:]
    peak = abs(probed).max((-2, -1))
    suspicious = peak > singularity.SUSPICIOUS_SIZE

    def refine_and_test() -> tuple[Array, Array]:
        # One branch holds both of the rare steps, since each branch is costly to compile.
        right = probed / peak[..., None, None]
        left = factors.solve_transposed(singularity.transposed_probe(largest, right))
        singular = singularity.is_singular(factors.permute(a), largest, left, right)
        return equilibration.refined(jnp, x, factors.solve(b - a @ x)), suspicious & singular

    x, refused = lax.cond(is_scaled | suspicious.any(), refine_and_test, lambda: (x, suspicious))
    if size > singularity.MAX_ROWS_WITHOUT_GROWTH:
        refused |= singularity.has_lost_digits(a, magnitudes, probe, probed)
    return x, refused


def solve(xp: Any, a: Array, b: Array, strict: bool) -> tuple[Array, Array]:
    """Return the solutions of `a @ x = b`, and whether each matrix is invertible.

    A matrix with a zero pivot gives NaN. If `strict`, so does one that is singular within rounding.
    """
    if not a.size:
        return b, jnp.ones(a.shape[:-2], bool)
    scales, is_scaled = _find_scales(a)
    a, b = scales.apply(a), b * scales.rows[..., None]
    factors = _factor(a)
    invertible = (jnp.diagonal(factors.lu, 0, -2, -1) != 0).all(-1)
    if strict:
        x, refused = _solve_and_check(a, b, factors, is_scaled)
        invertible &= ~refused
    else:
        x = factors.solve(b)
    x = linalg.propagate_nan(jnp, a, x * scales.columns[..., None])
    return jnp.where(invertible[..., None, None], x, jnp.nan), invertible


def solve_triangular(xp: Any, a: Array, b: Array, lower: bool) -> Array:
    invertible = (jnp.diagonal(a, 0, -2, -1) != 0).all(-1)
    return jnp.where(invertible[..., None, None], _substitute(a, b, lower=lower), jnp.nan)


def slogdet(xp: Any, x: Array) -> tuple[Array, Array]:
    if not x.size:
        return jnp.ones(x.shape[:-2], x.dtype), jnp.zeros(x.shape[:-2])
    scales, _ = _find_scales(x)
    sign, logarithm = jnp.linalg.slogdet(scales.apply(x))
    logarithm -= scales.log_determinant(jnp)
    return jnp.where(jnp.isnan(logarithm), jnp.nan, sign), logarithm


def cofactors(xp: Any, x: Array) -> Array:
    """Return the matrices of cofactors: from the inverse where that works, and else by an SVD."""
    result, worked = linalg.cofactors_by_inverse(jnp, x, solve, slogdet)
    with_svd = lambda: jnp.where(worked, result, linalg.cofactors_by_svd(jnp, x))
    return lax.cond(worked.all(), lambda: result, with_svd)


def _in_chunks(function: Callable[..., Any], cost_factor: int) -> Callable[..., Any]:
    """Wrap a kernel so that on a CPU it takes a large stack of matrices in chunks.

    jaxlib 0.10.2 shares a costly stack among XLA's threads, and holds one of those threads while it
    waits. So as many such calls at once as there are threads deadlock. Each chunk is cheap enough
    to run on the calling thread. `cost_factor` bounds jaxlib's estimate for each multiplication.
    """

    def run(*arrays: Array, **attrs: Any) -> Any:
        whole = functools.partial(function, jnp, **attrs)
        *batch, m, n = arrays[0].shape
        count = math.prod(batch)
        right_sides = sum(b.shape[-1] for b in arrays[1:])
        cost = cost_factor * m * n * (max(m, n) + right_sides)
        if count <= 1 or count * cost <= _MAX_UNSHARED_COST:
            return whole(*arrays)
        chunks = math.ceil(count / max(1, _MAX_UNSHARED_COST // cost))
        size = math.ceil(count / chunks)

        def split(x: Array) -> Array:
            stack = x.reshape(count, *x.shape[-2:])
            filled = jnp.pad(stack, ((0, chunks * size - count), (0, 0), (0, 0)), mode="edge")
            return filled.reshape(chunks, size, *x.shape[-2:])

        def join(y: Array) -> Array:
            return y.reshape(chunks * size, *y.shape[2:])[:count].reshape(*batch, *y.shape[2:])

        def by_chunks(*arrays: Array) -> Any:
            return jax.tree.map(join, lax.map(lambda xs: whole(*xs), tuple(map(split, arrays))))

        return lax.platform_dependent(*arrays, cpu=by_chunks, default=whole)

    return run


for _function in (solve, solve_triangular, slogdet):
    kernel[_function.__name__] = _in_chunks(linalg.in_double(_function), _ELIMINATION_COST)
kernel["cholesky"] = _in_chunks(shared["cholesky"], _ELIMINATION_COST)
kernel["cofactors"] = _in_chunks(linalg.in_double(cofactors), _ITERATION_COST)
for _name in ("eig", "eigh", "eigvals", "eigvalsh", "qr", "svd", "svdvals"):
    kernel[_name] = _in_chunks(shared[_name], _ITERATION_COST)
