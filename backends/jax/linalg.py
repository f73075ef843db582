"""The linear algebra kernels that branch on values, or that `jax.numpy` lacks."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from unified_api.backends.jax.kernels import kernel
from unified_api.backends.shared import linalg
from unified_api.core import Array


def _reordered(a: Array, sizes: Array) -> tuple[Array, Array]:
    """Matrices with their columns in a safe order for partial pivoting, and where each one went.

    It reorders every matrix that is not balanced, without a trial.
    """
    own = lax.broadcasted_iota(jnp.int32, a.shape[:-1], a.ndim - 2)
    if not a.size:
        return a, own
    balanced = linalg.is_balanced(sizes)

    def by_pivots() -> tuple[Array, Array]:
        stays = balanced | ~jnp.isfinite(sizes).all(-1)
        pivots = jnp.vectorize(_pivot_columns, signature="(n,n)->(n)")(a)
        orders = jnp.where(stays[..., None], own, pivots)
        return linalg.reordered(jnp, a, orders), jnp.argsort(orders).astype(own.dtype)

    found: tuple[Array, Array] = lax.cond(balanced.all(), lambda: (a, own), by_pivots)
    return found


def _pivot_columns(a: Array) -> Array:
    """The columns in the order of complete pivoting. JAX has no pivoted QR for TPUs."""

    def eliminate(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        rest, is_left = state
        sizes = jnp.where(is_left, abs(rest), -1)
        column = sizes.max(0).argmax()
        row = sizes[:, column].argmax()
        pivot = rest[row, column]
        factors = rest[:, column] / jnp.where(pivot == 0, 1, pivot)
        rest = (rest - jnp.outer(factors, rest[row])).at[row].set(0)
        return (rest, is_left.at[column].set(False)), column.astype(jnp.int32)

    return lax.scan(eliminate, (a, jnp.ones(len(a), bool)), length=len(a))[1]


def _eliminate(xp: Any, a: Array, b: Array, sizes: Array = None) -> tuple[Array, Array]:
    reordered, places = _reordered(a, abs(a).sum(-1) if sizes is None else sizes)
    lu, _, permutation = lax.linalg.lu(reordered)
    invertible = (jnp.diagonal(lu, 0, -2, -1) != 0).all(-1)
    x = jnp.take_along_axis(b, permutation[..., None], -2)
    x = lax.linalg.triangular_solve(lu, x, left_side=True, lower=True, unit_diagonal=True)
    x = lax.linalg.triangular_solve(lu, x, left_side=True, lower=False)
    x = jnp.take_along_axis(x, places[..., None], -2, mode="promise_in_bounds")
    return jnp.where(invertible[..., None, None], linalg.unless_nan(jnp, a, x), jnp.nan), invertible


def solve(xp: Any, a: Array, b: Array, strict: bool) -> tuple[Array, Array]:
    return linalg.solve_unless_singular(xp, a, b, _eliminate) if strict else _eliminate(xp, a, b)


def solve_triangular(xp: Any, a: Array, b: Array, lower: bool) -> Array:
    invertible = (jnp.diagonal(a, 0, -2, -1) != 0).all(-1)
    x = lax.linalg.triangular_solve(a, b, left_side=True, lower=lower)
    return jnp.where(invertible[..., None, None], x, jnp.nan)


def slogdet(xp: Any, x: Array) -> tuple[Array, Array]:
    reordered, places = _reordered(x, abs(x).sum(-1))
    sign, logarithm = jnp.linalg.slogdet(reordered)
    return jnp.where(jnp.isnan(logarithm), jnp.nan, sign * linalg.parity(jnp, places)), logarithm


def cofactors(xp: Any, x: Array) -> Array:
    result, worked = linalg.cofactors_by_inverse(xp, x, _eliminate, slogdet)
    by_svd = lambda: jnp.where(worked, result, linalg.cofactors_by_svd(xp, x))
    return lax.cond(worked.all(), lambda: result, by_svd)


for _function in (solve, solve_triangular, slogdet, cofactors):
    kernel[_function.__name__] = functools.partial(linalg.in_double(_function), jnp)
