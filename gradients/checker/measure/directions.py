"""The directions in input space along which the checker takes directional derivatives.

A *coordinate* direction moves one real number of one input, so it gives a partial derivative. A
*dense* direction moves many numbers at once, so a few of them can cover a large input.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unified_api.gradients.checker.engines.precision import Array, power_of_two, precision_of
from unified_api.gradients.checker.measure.leaves import CheckedLeaf

RANDOM_LABEL = "along a random direction"  # how a report describes such a direction

# The entries of a direction are stored in float32, and stay within this factor of 1 so as to fit.
_LARGEST_ENTRY = 2.0**100
# Random weights. None is near zero, so every entry counts, and they have few bits, so that
# products with them are exact.
_WEIGHTS = np.array([4, 5, 6, 7, -4, -5, -6, -7], np.float32) / 4
# The frequency of a sine that hashes magnitudes to weights. Equal magnitudes get the same weight,
# and magnitudes that are merely close get unrelated weights.
_HASH_FREQUENCY = 1e3


class DirectionPart(NamedTuple):
    """The part of a direction that lies in one input.

    Attributes:
        leaf: The input.
        support: Which of its real numbers move, as a slice of `leaf.values`.
        vector: How far each of those numbers moves for a step of 1.
    """

    leaf: CheckedLeaf
    support: slice
    vector: Array


@dataclasses.dataclass(frozen=True)
class Direction:
    """A vector v in input space, so that f can be evaluated at `x + step * v`.

    Attributes:
        parts: The vector, with a part for each input that it moves.
        scale: The step that would about double the numbers that move. Steps are relative to it.
        entry: For a coordinate direction, the index into `leaf.values` of the number that moves.
            None for a dense direction.
        label: How a report describes a dense direction.
        tests_kink: Whether it tests a kink, at which each entry alone is already known to fit.
    """

    parts: Sequence[DirectionPart]
    scale: float
    entry: int | None = None
    label: str = RANDOM_LABEL
    tests_kink: bool = False

    @property
    def is_dense(self) -> bool:
        return self.entry is None

    @property
    def leaf(self) -> CheckedLeaf:
        """The first input that moves. Most directions move no other."""
        return self.parts[0].leaf

    @functools.cached_property
    def name(self) -> str:
        """The names of the inputs that move."""
        return " and ".join(part.leaf.name for part in self.parts)

    def representable_steps(self, steps: Array, arrays: Sequence[Array]) -> Array:
        """Round `steps` so that `x + step` and `x - step` are exact in the dtypes of `arrays`."""
        dtypes = [arrays[part.leaf.position].real.dtype for part in self.parts]
        dtype = max(dtypes, key=lambda each: precision_of(each).eps)
        x = np.abs(np.asarray(self.scale, dtype))
        rounded: Array = (x + steps.astype(dtype)).astype(np.float64) - float(x)
        return rounded

    def project(self, gradients: Sequence[Array]) -> tuple[Array, Array]:
        """Return the directional derivatives that some gradients imply, and their term norms.

        `gradients` has a matrix for each checked input, with a row for each cotangent, and both
        results have an entry for each cotangent. A derivative is a sum of products that may
        cancel. The *term norm* is the norm of those products, which bounds the rounding error.
        """
        derivative: Any = 0.0
        term_norm: Any = 0.0
        for leaf, support, vector in self.parts:
            terms = np.multiply(gradients[leaf.slot][:, support], vector, dtype=np.float64)
            if self.is_dense:
                terms[:, vector == 0] = 0  # not NaN, if an entry that stays put has an infinity
            derivative = derivative + terms.sum(axis=1)
            term_norm = np.maximum(term_norm, np.sqrt(np.einsum("ij,ij->i", terms, terms)))
        return derivative, np.where(term_norm < np.inf, term_norm, np.abs(derivative))

    def tangents(self, arrays: Sequence[Array], factor: float) -> dict[int, Array]:
        """Return `factor` times this direction as tangents of `arrays`, keyed by position."""
        tangents = {}
        for leaf, support, vector in self.parts:
            values = np.zeros(leaf.size)
            values[support] = factor * vector
            zeros = np.zeros_like(arrays[leaf.position])
            tangents[leaf.position] = leaf.with_free_numbers(values, zeros)
        return tangents

    def restricted(self, start: int, stop: int) -> "Direction":
        """Return the piece of a one-leaf direction that moves the numbers `start` to `stop`."""
        (part,) = self.parts
        support = slice(start, stop)
        return Direction([DirectionPart(part.leaf, support, part.vector[support])], self.scale)


def coordinate_directions(leaf: CheckedLeaf, entries: Sequence[int]) -> list[Direction]:
    """Return a direction for each of `entries` that moves only that number of `leaf.values`."""
    unit = np.ones(1)
    directions = []
    for entry in entries:
        support = slice(entry, entry + 1)
        scale = float(leaf.magnitudes(support)[0])
        directions.append(Direction([DirectionPart(leaf, support, unit)], scale, entry))
    return directions


def dense_direction(
    leaf: CheckedLeaf,
    weights: Array,
    label: str,
    *,
    boost_small: bool = True,
    tests_kink: bool = False,
) -> Direction:
    """Return the direction that moves each number of `leaf` by its weight times its magnitude.

    With `boost_small`, small numbers move as far as typical ones. Otherwise their derivatives
    would hardly count in the sum.
    """
    scale = float(power_of_two(leaf.typical_magnitude))
    smallest = 1 if boost_small else 1 / _LARGEST_ENTRY
    # Single precision halves the memory that a large input's direction takes.
    relative = np.clip(leaf.magnitudes() / scale, smallest, _LARGEST_ENTRY).astype(np.float32)
    # Magnitudes are rounded down to powers of two, which keeps most steps exact.
    _, exponents = np.frexp(relative)
    vector = np.ldexp(weights, exponents - 1, dtype=np.float32)
    return Direction(
        [DirectionPart(leaf, slice(None), vector)], scale, label=label, tests_kink=tests_kink
    )


def whole_input_direction(leaves: Sequence[CheckedLeaf], vectors: Sequence[Array]) -> Direction:
    """Return the direction that moves all of `leaves` at once, each by its vector."""
    parts = [DirectionPart(leaf, slice(None), vector) for leaf, vector in zip(leaves, vectors)]
    return Direction(parts, scale=1.0)


def tie_preserving_directions(
    leaves: Sequence[CheckedLeaf], random: np.random.Generator
) -> list[Direction]:
    """Return up to two directions along which equal numbers stay equal, also across leaves.

    One moves the zeros, and the other moves all other numbers. They expose what coordinate
    directions cannot: at a tie of `max(a, b)`, each entry of the gradient [1, 1] lies between its
    one-sided derivatives, but moving a and b together shows that the entries must sum to 1.
    """
    scale = float(power_of_two(max(leaf.typical_magnitude for leaf in leaves)))
    phase = random.uniform(0, 2 * np.pi)
    nonzero_parts: list[DirectionPart] = []
    zero_parts: list[DirectionPart] = []
    for leaf in leaves:
        values = np.nan_to_num(leaf.values.astype(np.float64), nan=0, posinf=0, neginf=0)
        weights = 1 + np.sin(_HASH_FREQUENCY * np.log(leaf.magnitudes()) + phase) / 2
        vector = values / scale * weights
        if vector.any():
            nonzero_parts.append(DirectionPart(leaf, slice(None), vector))
        is_zero = leaf.values == 0
        if is_zero.any():
            zero_parts.append(DirectionPart(leaf, slice(None), is_zero.astype(np.float64)))
    label = "moving tied entries together"
    return [
        Direction(parts, scale, label=label, tests_kink=True)
        for parts in (nonzero_parts, zero_parts)
        if parts
    ]


def signed_weights(random: np.random.Generator, size: int) -> Array:
    """Return random weights of either sign, between 1 and 2 in magnitude and with few bits."""
    weights: Array = _WEIGHTS[random.integers(_WEIGHTS.size, size=size, dtype=np.uint8)]
    return weights
