"""The `constraints` option: inputs that must stay positive or symmetric when they are perturbed."""

import dataclasses

import numpy as np

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.engines.precision import Array, precision_of, widen
from unified_api.gradients.checker.engines.subject_under_test import Input

CONSTRAINTS = ("positive", "symmetric")


def with_constraint(source: Input, constraint: str | None) -> Input:
    """Return the input marked with the constraint, after checking that its value satisfies it."""
    if constraint is None or not source.checked:
        return source
    value = source.value
    if constraint == "symmetric":
        value = _symmetrized(source.name, value)
    elif value.dtype.kind == "c" or not (value > 0).all():
        raise ArgumentError(f"{source.name} is constrained to be positive, but is not")
    return dataclasses.replace(source, value=value, constraint=constraint)


def _symmetrized(name: str, matrices: Array) -> Array:
    """Make matrices exactly symmetric or Hermitian. Raise if they are off by more than rounding."""
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise ArgumentError(
            f"{name} is constrained to be symmetric, but has shape {matrices.shape}"
        )
    wide = widen(matrices)
    adjoint = np.swapaxes(wide, -1, -2).conj()
    allowed = precision_of(matrices.dtype).rounding * np.abs(adjoint).max(initial=0)
    if (np.abs(wide - adjoint) > allowed).any():
        raise ArgumentError(f"{name} is constrained to be symmetric, but is not")
    symmetric: Array = ((wide + adjoint) / 2).astype(matrices.dtype)
    return symmetric
