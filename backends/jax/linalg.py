"""The linear algebra kernels that branch on values, or that `jax.numpy` lacks."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from unified_api.backends.jax.kernels import kernel
from unified_api.backends.shared import linalg
from unified_api.core import Array


def _eliminate(xp: Any, a: Array, b: Array) -> tuple[Array, Array]:
    lu, _, permutation = lax.linalg.lu(a)
    invertible = (jnp.diagonal(lu, 0, -2, -1) != 0).all(-1)
    x = jnp.take_along_axis(b, permutation[..., None], -2)
    x = lax.linalg.triangular_solve(lu, x, left_side=True, lower=True, unit_diagonal=True)
    x = lax.linalg.triangular_solve(lu, x, left_side=True, lower=False)
    return jnp.where(invertible[..., None, None], linalg.unless_nan(jnp, a, x), jnp.nan), invertible


def solve(xp: Any, a: Array, b: Array, strict: bool) -> tuple[Array, Array]:
    return linalg.solve_unless_singular(xp, a, b, _eliminate) if strict else _eliminate(xp, a, b)


def solve_triangular(xp: Any, a: Array, b: Array, lower: bool) -> Array:
    invertible = (jnp.diagonal(a, 0, -2, -1) != 0).all(-1)
    x = lax.linalg.triangular_solve(a, b, left_side=True, lower=lower)
    return jnp.where(invertible[..., None, None], x, jnp.nan)


def cofactors(xp: Any, x: Array) -> Array:
    result, worked = linalg.cofactors_by_inverse(xp, x, _eliminate)
    by_svd = lambda: jnp.where(worked, result, linalg.cofactors_by_svd(xp, x))
    return lax.cond(worked.all(), lambda: result, by_svd)


for _function in (solve, solve_triangular, cofactors):
    kernel[_function.__name__] = functools.partial(linalg.in_double(_function), jnp)
