"""Random points near the inputs of f, the function whose gradient is being checked.

The checker reruns a backward a few ulps (units in the last place) away, to see how much it varies
through rounding. It also repeats a check a little way off when the inputs sit on a kink.

`arrays` holds all the inputs of f, and `leaves` describes the inputs whose gradients are checked. A
leaf's *numbers* are the real values in it that may move, so a complex entry has two.
"""

from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.measure.leaves import CheckedLeaf


def perturbed(
    arrays: Sequence[Array],
    leaves: Sequence[CheckedLeaf],
    distance: float,
    factors: Sequence[Array],
) -> list[Array]:
    """Return `arrays`, with each number in `leaves` moved by `distance * factor * magnitude`.

    `factors` has a vector for each leaf, with an entry for each of its numbers. `magnitude` is the
    number's absolute value, or the leaf's typical magnitude if the number is 0 or not finite.
    """
    moved = list(arrays)
    for leaf, factor in zip(leaves, factors):
        offsets = leaf.magnitudes()
        offsets *= factor
        offsets *= distance
        moved[leaf.position] = leaf.shifted(arrays[leaf.position], slice(None), offsets)
    return moved


def random_factors(leaves: Sequence[CheckedLeaf], random: np.random.Generator) -> list[Array]:
    """Return a factor for each number of each leaf: of either sign, from 0.6 to 1 in magnitude."""
    draws = (random.random(leaf.size, np.float32) - 0.5 for leaf in leaves)
    return [0.8 * draw + np.copysign(np.float32(0.6), draw) for draw in draws]


def tie_breaking_factors(
    leaves: Sequence[CheckedLeaf], random: np.random.Generator, *, in_order: bool
) -> list[Array]:
    """Return random factors that move numbers of equal magnitude so that none stay equal.

    With `in_order`, ties are broken by position, as argmax and a stable sort break them.
    """
    values = np.concatenate([leaf.values.astype(np.float64) for leaf in leaves])
    factors = np.concatenate(random_factors(leaves, random))
    _, groups, counts = np.unique(np.abs(values), return_inverse=True, return_counts=True)
    for group in np.flatnonzero(counts > 1):
        members = np.flatnonzero(groups == group)
        # Whole numbers are far enough apart that rounding cannot merge two of them again.
        ranks = np.arange(1, members.size + 1)
        shuffled = np.copysign(random.permutation(ranks), factors[members])
        factors[members] = ranks if in_order else shuffled
    return np.split(factors, np.cumsum([leaf.size for leaf in leaves])[:-1])
