"""How large an error in a leaf's gradient could have gone unseen, given the final tolerances."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.judge.comparison import Comparison
from unified_api.gradients.checker.measure.lines import Leaf

Witness: TypeAlias = tuple[Comparison, Array]  # some of its lines, which all move one leaf

_LUCK = 3  # a random cotangent shows at least a third of an error three times in four
_SPARE = 8  # error bars: noise is estimated from few samples, and a second look may find more
_QUIETEST = 1e-11  # the relative noise of a long computation in float64


class Resolution(NamedTuple):
    relative: float  # to `size`, whether the error is in one entry or in all alike
    absolute: float  # in one entry
    size: float


def resolution(leaf: Leaf, witnesses: Sequence[Witness], *, stated: bool = False) -> Resolution:
    """That of the formula. The `stated` one adds the backward's own rounding, and a margin."""
    first, its_numbers = witnesses[0]
    point = first.point
    unseen = np.full(leaf.size, np.inf)  # the error in each entry alone
    of_all = np.inf  # the relative error in all alike
    size = 0.0
    for comparison, numbers in witnesses:
        blind = comparison.blind_spot(_SPARE if stated else 0)[:, numbers]
        claimed = comparison.formula[:, numbers]
        if stated:
            blind = blind + np.abs(comparison.claimed[:, numbers] - claimed)
        of_all = min(of_all, np.nan_to_num(blind / np.abs(claimed), nan=np.inf).min())
        bars, slopes = point.over_outputs(blind, _LUCK), point.over_outputs(claimed)
        for number, bar, slope in zip(numbers, bars, slopes):
            ((_, support, direction),) = comparison.lines[number].moves
            np.fmin(unseen[support], bar / np.abs(direction), out=unseen[support])
            if direction.size == 1 or not point.claim.has(leaf):
                size = max(size, slope / np.abs(direction).max())
    if first.lines[its_numbers[-1]].entry is None and point.claim.has(leaf):
        gradients = (point.wide_claim or point.claim).gradients[leaf.slot]
        size = float(point.over_outputs(np.array([_length(row) for row in gradients])))
    absolute = float(unseen.max())
    return Resolution(max(absolute / size if size else np.inf, of_all), absolute, size)


def all_but_vanishes(comparison: Comparison, numbers: Array) -> bool:
    """Whether f is free of all noise but rounding, and an unseen slope would hardly move it."""
    if comparison.lines[numbers[0]].entry is None:
        numbers = numbers[:1]  # the direction that moves every entry
    limit = _LUCK * max(comparison.point.precision.eps, _QUIETEST) ** 0.5
    local, size = comparison.local, comparison.surface.sizes.max()
    reach = np.array([[max(comparison.lines[number].scale, 1)] for number in numbers])
    blur = local.error[numbers] * np.maximum(local.step[numbers], reach)
    blind = comparison.blind_spot()[:, numbers]
    claimed = np.abs(comparison.formula[:, numbers])
    slight = blind * reach.T <= limit * max(min(size, reach.max()), 1)
    scales = np.array([comparison.lines[number].scale for number in numbers])
    slight |= (claimed <= comparison.spread[:, numbers]) & (blind * scales <= limit * max(size, 1))
    return bool((blur <= limit * np.maximum(size, reach)).all() and slight.all())


def _length(vector: Array) -> float:
    peak = float(np.abs(vector).max())
    return peak * float(np.linalg.norm(np.divide(vector, peak, dtype=np.float64))) if peak else 0.0
