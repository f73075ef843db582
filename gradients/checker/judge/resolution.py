"""How large an error in a leaf's gradient could have gone unseen, given the final tolerances."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.judge.comparison import Comparison
from unified_api.gradients.checker.measure.directions import Leaf

Witness: TypeAlias = tuple[Comparison, Array]  # some of its lines, which all move one leaf

COARSEST_PASS = 0.03  # mistakes in a formula are nearly always larger
_LUCK = 3  # a random cotangent shows at least a third of an error three times in four
_SPARE = 8  # error bars: noise is estimated from few samples, and a second look may find more
_ROUNDING_GAIN = 64  # from the rounding of an output to the error of a difference, with a margin
_QUIETEST = 1e-11  # the relative noise of a long computation in float64
_LOUDEST = 2.0**-23  # that of float32: a slope that only half precision hides does not vanish


class Resolution(NamedTuple):
    relative: float  # to `size`, whether the error is in one entry or in all alike
    absolute: float  # in one entry
    size: float


def resolution(
    leaf: Leaf, witnesses: Sequence[Witness], *, stated: bool = False, strict: bool = False
) -> Resolution:
    """That of the formula. The `stated` one adds the backward's own rounding, and a margin.

    The `strict` one is no tolerance, but a bound on the error that the backward has, in its own
    dtype too: its distance from the measured slopes, plus their error bars.
    """
    first, its_numbers = witnesses[0]
    point = first.point
    unseen = np.full(leaf.size, np.inf)  # the error in each entry alone
    of_all = np.inf  # the relative error in all alike
    size = 0.0
    for comparison, numbers in witnesses:
        blind = comparison.blind_spot(_SPARE if stated else 0, strict=strict)[:, numbers]
        claimed = comparison.formula[:, numbers]
        rounded_off = np.abs(comparison.claimed[:, numbers] - claimed)
        if stated:  # that rounding could cancel an error
            blind = blind + rounded_off
        of_all = min(of_all, np.nan_to_num(blind / np.abs(claimed), nan=np.inf).min())
        bars, slopes = point.over_outputs(blind, _LUCK), point.over_outputs(claimed)
        if strict:
            bars = np.fmax(bars, point.over_outputs(rounded_off))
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


def only_rounding_hides(comparison: Comparison, numbers: Array) -> bool:
    """Whether it is the rounding of f that blurs these slopes, and not the noise of a solver."""
    numbers = _covering(comparison, numbers)
    surface, found = comparison.surface, comparison.assess(comparison.formula)
    if comparison.point.precision.is_half:  # where a gap of several percent is not off
        slack = found.error + COARSEST_PASS / _LUCK * found.scale[:, numbers].max()
        if (found.excess > slack)[:, numbers].any():
            return False
    allowed = _ROUNDING_GAIN * surface.rounding.max()
    if not (np.abs(found.measured) > found.tolerance)[:, numbers].any():
        # No slope stands out, so terms as large as the inputs may have cancelled.
        reach = max(1, surface.sizes.max(), *(comparison.lines[n].scale for n in numbers))
        allowed = max(_ROUNDING_GAIN * surface.precision.eps, _QUIETEST) * reach
    slopes = comparison.matched()
    error, step = slopes.error[numbers], slopes.step[numbers]
    is_sharp = _SPARE * error <= COARSEST_PASS * np.abs(slopes.value[numbers]).max()
    return bool((is_sharp | (error * step <= allowed)).all())


def all_but_vanishes(comparison: Comparison, numbers: Array) -> bool:
    """Whether f has little noise, and an unseen slope would hardly move it."""
    numbers = _covering(comparison, numbers)
    limit = _LUCK * np.clip(comparison.point.precision.eps, _QUIETEST, _LOUDEST) ** 0.5
    local, size = comparison.local, comparison.surface.sizes.max()
    reach = np.array([[max(comparison.lines[number].scale, 1)] for number in numbers])
    blur = local.error[numbers] * np.maximum(local.step[numbers], reach)
    blind = comparison.blind_spot()[:, numbers]
    claimed = np.abs(comparison.formula[:, numbers])
    slight = blind * reach.T <= limit * max(min(size, reach.max()), 1)
    scales = np.array([comparison.lines[number].scale for number in numbers])
    slight |= (claimed <= comparison.spread[:, numbers]) & (blind * scales <= limit * max(size, 1))
    return bool((blur <= limit * np.maximum(size, reach)).all() and slight.all())


def _covering(comparison: Comparison, numbers: Array) -> Array:
    """All lines if they move single entries, and else the one that moves every entry."""
    return numbers[:1] if comparison.lines[numbers[0]].entry is None else numbers


def _length(vector: Array) -> float:
    peak = float(np.abs(vector).max())
    return peak * float(np.linalg.norm(np.divide(vector, peak, dtype=np.float64))) if peak else 0.0
