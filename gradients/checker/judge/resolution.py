"""Works out the *resolution* of a check: how large an error in a gradient could have gone unseen.

A claim that matches its measurement says little if the error bars are wide. So an input passes only
if its resolution is fine enough. The exception is a gradient that nearly vanishes, which has no
relative error to speak of. The last two functions recognise that case.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.judge.comparison import Comparison
from unified_api.gradients.checker.measure.leaves import CheckedLeaf

LeafDirections: TypeAlias = tuple[Comparison, Array]
"""A comparison, and the indices of some of its directions, which all move the same one input."""

COARSEST_PASS = 0.03  # the coarsest resolution that passes: a wrong formula is nearly always worse
_PROJECTION_MARGIN = 3  # a random cotangent shows at least a third of an error, three times in four
_SPARE_ERROR_BARS = 8  # noise is estimated from few samples, and a second look may find more
_ROUNDING_GAIN = 64  # from the rounding of an output to the error of a difference, with a margin
_DOUBLE_NOISE = 1e-11  # the relative noise of a long computation in float64
_SINGLE_EPS = 2.0**-23  # a derivative that only half precision hides does not count as vanishing


class Resolution(NamedTuple):
    """The largest error in one input's gradient that could have gone unseen.

    Attributes:
        relative: That error relative to `gradient_size`, whether it is in one entry or in all.
        absolute: That error in one entry.
        gradient_size: The norm of the input's Jacobian, or of its largest column if each entry
            was moved alone.
    """

    relative: float
    absolute: float
    gradient_size: float


def resolution(
    leaf: CheckedLeaf,
    compared: Sequence[LeafDirections],
    *,
    for_report: bool = False,
    strict: bool = False,
) -> Resolution:
    """Return the resolution that the directions in `compared` give together for the input `leaf`.

    By default, the result leaves out the rounding error that the rule has in its own dtype.

    Args:
        leaf: The input.
        compared: Its directions, with the main comparison first.
        for_report: Adds that rounding and a margin, so that the figure can be promised to a user.
        strict: Bounds the error that the rule has, in its own dtype too, instead of the error that
            would be let through. The bound is the rule's distance from the measurements, plus
            their error bars.
    """
    main_comparison, main_indices = compared[0]
    point = main_comparison.point
    has_gradient = point.claim.has_gradient(leaf)
    unseen_by_entry = np.full(leaf.size, np.inf)  # an error in that entry alone
    unseen_factor = np.inf  # a relative error that all entries share
    gradient_size = 0.0
    spare_error_bars = _SPARE_ERROR_BARS if for_report else 0
    for comparison, indices in compared:
        unseen = comparison.undetectable_error(spare_error_bars, strict=strict)[:, indices]
        formula = comparison.formula[:, indices]
        own_rounding = np.abs(comparison.claimed[:, indices] - formula)
        if for_report:  # that rounding could cancel an error
            unseen = unseen + own_rounding
        relative = np.nan_to_num(unseen / np.abs(formula), nan=np.inf)
        unseen_factor = min(unseen_factor, relative.min())

        unseen_norms = point.norm_over_outputs(unseen, _PROJECTION_MARGIN)
        if strict:
            unseen_norms = np.fmax(unseen_norms, point.norm_over_outputs(own_rounding))
        derivative_norms = point.norm_over_outputs(formula)
        for index, unseen_norm, derivative_norm in zip(indices, unseen_norms, derivative_norms):
            (part,) = comparison.directions[index].parts
            entries = unseen_by_entry[part.support]
            np.fmin(entries, unseen_norm / np.abs(part.vector), out=entries)
            if part.vector.size == 1 or not has_gradient:
                gradient_size = max(gradient_size, derivative_norm / np.abs(part.vector).max())

    if main_comparison.directions[main_indices[-1]].is_dense and has_gradient:
        norms = [_norm(row) for row in point.accurate_claim.gradients[leaf.slot]]
        gradient_size = float(point.norm_over_outputs(np.array(norms)))
    absolute = float(unseen_by_entry.max())
    in_one_entry = absolute / gradient_size if gradient_size else np.inf
    return Resolution(max(in_one_entry, unseen_factor), absolute, gradient_size)


def nearly_vanishes(comparison: Comparison, indices: Array) -> bool:
    """Return whether f has little noise, and an unseen derivative would hardly change it."""
    indices = _covering_directions(comparison, indices)
    eps = np.clip(comparison.point.precision.eps, _DOUBLE_NOISE, _SINGLE_EPS)
    negligible = _PROJECTION_MARGIN * eps**0.5  # a relative change in the lower half of f's digits
    output_size = comparison.f.magnitudes.max()
    scales = np.array([comparison.directions[index].scale for index in indices])
    long_steps = np.maximum(scales, 1)

    local = comparison.local
    noise = local.error[indices] * np.maximum(local.step[indices], long_steps[:, None])
    is_quiet = noise <= negligible * np.maximum(output_size, long_steps[:, None])

    unseen = comparison.undetectable_error()[:, indices]
    is_slight = unseen * long_steps <= negligible * max(min(output_size, long_steps.max()), 1)
    # A claim that is all rounding error is held only to steps of the input's own size.
    is_claim_noise = np.abs(comparison.formula[:, indices]) <= comparison.spread[:, indices]
    is_slight |= is_claim_noise & (unseen * scales <= negligible * max(output_size, 1))
    return bool(is_quiet.all() and is_slight.all())


def is_limited_by_rounding(comparison: Comparison, indices: Array) -> bool:
    """Return whether these error bars are due to rounding in f, and not to a solver's noise."""
    indices = _covering_directions(comparison, indices)
    f = comparison.f
    assessment = comparison.assess(comparison.formula)
    if comparison.point.precision.is_half:  # its tolerance lets a gap of several percent through
        scale = assessment.scale[:, indices].max()
        allowed_gap = assessment.error + COARSEST_PASS / _PROJECTION_MARGIN * scale
        if (assessment.excess > allowed_gap)[:, indices].any():
            return False
    if (np.abs(assessment.measured) > assessment.tolerance)[:, indices].any():
        rounding = _ROUNDING_GAIN * f.rounding.max()
    else:  # no derivative stands out, so terms as large as the inputs may have cancelled
        scales = [comparison.directions[index].scale for index in indices]
        term_size = max(1, f.magnitudes.max(), *scales)
        rounding = max(_ROUNDING_GAIN * f.precision.eps, _DOUBLE_NOISE) * term_size
    estimates = comparison.matching_estimates()
    error = estimates.error[indices]
    largest_derivative = np.abs(estimates.value[indices]).max()
    is_resolved = _SPARE_ERROR_BARS * error <= COARSEST_PASS * largest_derivative
    is_within_rounding = error * estimates.step[indices] <= rounding
    return bool((is_resolved | is_within_rounding).all())


def _covering_directions(comparison: Comparison, indices: Array) -> Array:
    """Return the fewest of an input's directions that move all of its entries."""
    return indices[:1] if comparison.directions[indices[0]].is_dense else indices


def _norm(vector: Array) -> float:
    """Return the Euclidean norm, without overflow or underflow."""
    largest = float(np.abs(vector).max())
    if not largest:
        return 0.0
    return largest * float(np.linalg.norm(np.divide(vector, largest, dtype=np.float64)))
