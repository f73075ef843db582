"""An input array of f, as a vector of the real numbers that the checker is free to move.

A leaf is one array in the tree of f's arguments. Its *free numbers* are the coordinates in which
the checker works. A real entry is one free number, and a complex entry is two. A symmetric or
Hermitian matrix has only the free numbers of its upper triangle. Rows that f declares to be
constant, such as an embedding's padding row, have none.
"""

from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import (
    Array,
    as_reals,
    from_reals,
    typical_size,
)
from unified_api.gradients.checker.engines.subject_under_test import Input

# Smaller magnitudes count as zero. The square of this bound is still a normal float64.
_SMALLEST_MAGNITUDE = 2.0**-500


class CheckedLeaf:
    """An input whose gradient is checked, at one particular value.

    Attributes:
        name: The path of the input, such as `params['w']`.
        array: Its value.
        position: Its index among all the inputs of f, checked or not.
        slot: Its index among the checked inputs, and so among the gradients.
        is_cotangent: Whether it is a cotangent, which is an input when a backward is under test.
        stays_positive: Whether the user has constrained it to be positive.
        values: Its free numbers.
        size: How many free numbers it has.
        typical_magnitude: The median magnitude of the free numbers that are finite and not zero.
    """

    def __init__(self, source: Input, array: Array, position: int, slot: int) -> None:
        self.name = source.name
        self.array = array
        self.position = position
        self.slot = slot
        self.is_cotangent = source.is_cotangent
        self.stays_positive = source.constraint == "positive"
        self.is_complex = array.dtype.kind == "c"
        self._is_symmetric = source.constraint == "symmetric"
        # The indices of the free numbers within `as_reals(array)`, or None if all are free.
        self._free: Array | None = None
        if self._is_symmetric:
            self._free = _upper_triangle_indices(array)
        elif source.fixed_rows:
            self._free = _indices_outside_rows(array, source.fixed_rows)
        self.values = self.free_numbers(array)
        self.size = self.values.size
        self.typical_magnitude = max(typical_size(self.values), _SMALLEST_MAGNITUDE)

    def free_numbers(self, array: Array) -> Array:
        """Return the free numbers of an array that has this leaf's shape."""
        return as_reals(array) if self._free is None else as_reals(array)[self._free]

    def with_free_numbers(self, values: Array, like: Array) -> Array:
        """Return the array whose free numbers are `values`.

        It takes its shape, its dtype and any constant rows from `like`.
        """
        if self._free is None:
            return from_reals(values, like)
        background = np.zeros_like(like) if self._is_symmetric else like
        reals = as_reals(background).astype(values.dtype)
        reals[self._free] = values
        array = from_reals(reals, like)
        return array + _adjoint(np.triu(array, 1)) if self._is_symmetric else array

    def shifted(self, array: Array, support: slice, offsets: Array) -> Array:
        """Return `array` with `offsets` added to its free numbers in the slice `support`.

        `array` is this input, in its own dtype or in a wider one.
        """
        values = self.free_numbers(array).copy()
        values[support] += offsets
        return self.with_free_numbers(values, array)

    def partial_derivatives(self, gradient: Array | None) -> Array:
        """Return a gradient as one derivative for each free number. None counts as zero."""
        if gradient is None:
            return np.zeros(self.size)
        if self.is_complex and gradient.dtype.kind != "c":
            gradient = gradient.astype(np.complex128)
        if self._is_symmetric:
            # Moving an entry above the diagonal moves its mirror image too.
            gradient = gradient + np.triu(_adjoint(gradient), 1)
        return self.free_numbers(gradient)

    def locate(self, entry: int) -> tuple[tuple[int, ...], str]:
        """Return the array index of free number `entry`, and "real", "imaginary" or ""."""
        offset = entry if self._free is None else int(self._free[entry])
        return locate_real_number(offset, self.array)

    def magnitudes(self, support: slice = slice(None)) -> Array:
        """Return the magnitudes of the free numbers in `support`, by which steps are scaled.

        A zero or a number that is not finite gets the leaf's typical magnitude.
        """
        magnitudes = np.abs(self.values[support]).astype(np.float64, copy=False)
        is_usable = (magnitudes > _SMALLEST_MAGNITUDE) & (magnitudes < np.inf)
        magnitudes[~is_usable] = self.typical_magnitude
        return magnitudes


def locate_real_number(offset: int, array: Array) -> tuple[tuple[int, ...], str]:
    """Return where `as_reals(array)[offset]` is in `array`, as an index and a part.

    The part is "real" or "imaginary" for a complex array, and "" for a real one.
    """
    part = ""
    if array.dtype.kind == "c":
        part = "imaginary" if offset % 2 else "real"
        offset //= 2
    return tuple(map(int, np.unravel_index(offset, array.shape))), part


def _adjoint(matrices: Array) -> Array:
    transposed = np.swapaxes(matrices, -1, -2)
    return transposed.conj() if matrices.dtype.kind == "c" else transposed


def _indices_outside_rows(table: Array, rows: Sequence[int]) -> Array:
    """Return the indices into `as_reals(table)` of the numbers that are in none of `rows`."""
    is_free = np.ones((len(table), as_reals(table).size // len(table)), bool)
    is_free[list(rows)] = False
    return np.flatnonzero(is_free)


def _upper_triangle_indices(matrices: Array) -> Array:
    """Return the indices into `as_reals(matrices)` of the numbers on and above the diagonal."""
    is_free = np.triu(np.ones(matrices.shape, bool))
    if matrices.dtype.kind == "c":  # the diagonal of a Hermitian matrix has no imaginary part
        is_free = np.stack([is_free, np.triu(is_free, 1)], axis=-1)
    return np.flatnonzero(is_free)
