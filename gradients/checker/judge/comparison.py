"""Compares claimed directional derivatives with measured ones, as intervals.

The *measured* interval is a finite-difference estimate with its error bar, and comes from f alone.
The *claimed* interval is what the rule under test gives, widened by the rule's own rounding error.
That error is found by *rerunning* the rule a few ulps (units in the last place) away. A claim is
*off* if the two intervals do not meet. Neither width depends on the gap between them, so a mistake
cannot widen its own tolerance.

Where f is a staircase, it has two measured derivatives: the *local* slope of one plateau, and the
*trend* across many. A claim may match either. A *dense* direction moves many input entries at once.

Unless a docstring says otherwise, arrays have the axes (cotangent, direction), and a parameter
named `indices` selects some of a comparison's directions.

The outputs of f are reduced to a short vector of real *components*, each of which has its own
measured derivative.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.judge.point import Point
from unified_api.gradients.checker.measure import derivatives
from unified_api.gradients.checker.measure.directions import Direction
from unified_api.gradients.checker.measure.noise import Measurement
from unified_api.gradients.checker.measure.perturbations import perturbed
from unified_api.gradients.checker.measure.richardson import DerivativeEstimates

PLOTTED_COTANGENTS = 3  # central differences are kept for this many cotangents, for the plot

# How often the rule is rerun, in pairs with one run to either side of the point.
_RERUN_PAIRS = 6
_RERUN_PAIRS_AT_TIES = 12  # a tie can be broken in many ways
_RERUN_PAIRS_IF_COSTLY = 2
_RERUN_PAIRS_IF_NOISY = 32
_NOISY_GAP_RATIO = 64  # a gap below this many times the reruns' spread may be a rare rounding error
# Reruns rescale the cotangents by up to this fraction. That changes the rounding even in bfloat16,
# yet adds little spread if the backward is wrongly nonlinear.
_MAX_RESCALING = 1 / 16

# Margins in the tolerance.
_SPREAD_MARGIN = 3  # the rounding error at the point itself can lie outside the range of the reruns
# One wrong entry is a small part of a dense direction, so the allowance there is divided by this.
_DENSE_TIGHTENING = 16
_TERMS_MARGIN = 4  # independent errors in terms add up to at most this many times their norm
_LOSS_MARGIN = 4  # a backward may lose this many times as much to rounding as f does

_SURELY_FINITE = 0.03  # a derivative that is measured to this relative error is not infinite
_OVERFLOW_MARGIN = 16  # within this factor of the dtype's largest value, a backward may overflow
_MAX_KINK_OFFSET = 0.03  # times x: a kink that may be farther away is not known to be at x


class Assessment(NamedTuple):
    """How claimed derivatives compare with measured ones, by cotangent and direction.

    Attributes:
        measured: The measured derivative of the outputs' sum, weighted by the cotangent.
        error: The error bar of `measured`.
        kink: Any claim within this distance of `measured` is a subgradient. It adds up the kinks
            of the single outputs.
        net_kink: The kink of the weighted sum itself, in which the outputs' kinks may cancel.
        scale: The norm of the terms that were summed to `measured`.
        tolerance: The largest `excess` that errors of measurement and of rounding can explain.
        excess: The distance of the claim from `measured`, less `kink`.
    """

    measured: Array
    error: Array
    kink: Array
    net_kink: Array
    scale: Array
    tolerance: Array
    excess: Array

    @property
    def is_off(self) -> Array:
        return self.excess > self.tolerance

    def where(self, condition: Array, other: "Assessment") -> "Assessment":
        """Return this assessment where `condition` holds, and `other` elsewhere."""
        return Assessment(*(np.where(condition, a, b) for a, b in zip(self, other)))


class Comparison:
    """The claimed and the measured derivatives along some directions at one point.

    The claims are computed at once. The measurements start as unknown, and `measure` takes them.

    Args:
        point: Where the comparison is made.
        directions: The directions.
        in_own_dtype: Whether to keep f and its rule in their own dtype, and never use float64.

    Attributes:
        all_indices: The indices of all the directions.
        f: The function whose derivatives are measured.
        claimed: What the rule gives in its own dtype.
        formula: What the rule gives in float64, if it runs so, and otherwise `claimed`. It tells a
            wrong formula from the rounding of a narrow dtype.
        rerun_f: The function around whose inputs the rule is rerun, in the dtype of `formula`.
        spread: The width of the range of the reruns. It is 0 until there are any.
        nearby_claim: The middle of that range.
        local: The measured derivatives, with the axes (direction, output component).
        trend: The same, but across any jumps of f that may be due to rounding.
        curves: For each measured direction, its step sizes and central differences.
        is_undecided: For each direction, whether a claim was off but could not be shown wrong.
        measured_in_double: With `in_own_dtype`, what was measured before in float64.
    """

    def __init__(
        self, point: Point, directions: Sequence[Direction], in_own_dtype: bool = False
    ) -> None:
        self.point = point
        self.directions = directions
        self.in_own_dtype = in_own_dtype
        self.all_indices = np.arange(len(directions))
        # A derivative sums products that may cancel, so its rounding is relative to their norm.
        self.claimed, self._term_norms = point.claim.along(directions)
        self.f = point.f if in_own_dtype else point.accurate_f
        wide_claim = None if in_own_dtype else point.wide_claim
        self._has_wide_claim = wide_claim is not None
        self.rerun_f = self.f if wide_claim else point.f
        formula = self.claimed
        if wide_claim:
            formula, _ = wide_claim.along(directions)
        self.formula = np.where(np.isfinite(formula + self.claimed), formula, self.claimed)
        self._reruns: list[Array] = []
        self.spread = np.zeros_like(self.claimed)
        self.nearby_claim = self.formula

        self.local = DerivativeEstimates.unknown(len(directions), point.components.count)
        self.trend = DerivativeEstimates.unknown(len(directions), point.components.count)
        self.curves: dict[int, tuple[Array, Array]] = {}
        self.is_undecided = np.zeros(len(directions), bool)
        self.measured_in_double: Array | None = None

        self._is_dense = np.array([direction.is_dense for direction in directions])
        self._relative_allowance = np.full(len(directions), point.precision.rounding)
        if wide_claim and not point.precision.is_half:
            self._relative_allowance[self._is_dense] /= _DENSE_TIGHTENING
        # Directions that move the same inputs share a group number.
        _, self._groups = np.unique([each.name for each in directions], return_inverse=True)

    # Measuring f.

    def measure(self, indices: Array | None = None, target_error: float = 0) -> Self:
        """Measure these directions, or all, to the point's target error as far as f allows.

        A larger `target_error` replaces the point's.
        """
        indices = self.all_indices if indices is None else indices
        target_error = max(target_error, self.point.target_error)
        self.quick_estimate(indices)
        assessment = self.assess()
        scale = np.fmax(assessment.scale, np.where(assessment.is_off, 0, self._term_norms))
        is_accurate = (assessment.error < target_error * scale)[self.point.is_dense_cotangent]
        to_sweep = []
        swept_inputs = set()
        for index in indices.tolist():
            direction = self.directions[index]
            if is_accurate[:, index].all():
                continue
            if direction.is_dense:
                # One accurate dense direction covers an input, and each sweep is costly.
                if direction.name in swept_inputs:
                    continue
                swept_inputs.add(direction.name)
            to_sweep.append(index)
        self.sweep(np.array(to_sweep, int), target_error)
        return self

    def quick_estimate(self, indices: Array, step: float | None = None) -> None:
        """Measure these directions at three step sizes, from `step` upwards if it is given."""
        method = functools.partial(derivatives.quick_estimate, step=step)
        self._measure_with(method, indices, derivatives.QUICK_ESTIMATE_CALLS)

    def sweep(self, indices: Array, target_error: float) -> None:
        """Measure these directions at all useful step sizes, which are drawn afresh."""
        method = functools.partial(derivatives.sweep, target_error=target_error)
        self._measure_with(method, indices, derivatives.SWEEP_CALLS)

    def _measure_with(
        self, method: Callable[..., Measurement], indices: Array, calls_each: int
    ) -> None:
        """Measure the derivatives along the directions at `indices` by `method`, and store them.

        `calls_each` is the expected number of calls of f for each direction.
        """
        point = self.point
        point.subject.budget.expect(calls_each * len(indices))
        # Directions that are measured together share their relative steps, and so their precision.
        step_eps = np.array([self.f.step_eps(self.directions[index]) for index in indices])
        for eps in set(step_eps):
            for batch in derivatives.batches(indices[step_eps == eps], point.components.count):
                found = method(self.f, [self.directions[index] for index in batch], point.random)
                # A probe's huge or tiny values make intended plateaus as narrow as rounding's.
                self.local.put(batch, found.on_plateau if point.is_probe else found.local)
                self.trend.put(batch, found.trend)
                central = found.table.central @ point.weights[:PLOTTED_COTANGENTS].T
                for column, index in enumerate(batch):
                    self.curves[index] = found.table.steps[:, column, 0], central[:, column]

    # Rerunning the rule under test.

    def estimate_spread(self) -> None:
        """Find the rule's rounding error even if no claim is off.

        A claim that was off would have been allowed that error, so a mistake of that size could go
        unseen. The resolution that a pass states must include it.
        """
        if self._reruns or (self._has_wide_claim and not self.point.has_ties):
            return
        self._rerun(pairs=1)
        scale = self._max_per_input(np.nan_to_num(self._term_norms).max(axis=0, keepdims=True))
        possible_spread = _DENSE_TIGHTENING * _SPREAD_MARGIN * self.spread
        if (possible_spread > self._relative_allowance * scale).any():
            self._rerun()

    def claimed_at(self, arrays: Sequence[Array] | None, directions: Sequence[Direction]) -> Array:
        """Return what the rule gives at other inputs, with a randomly rescaled cotangent.

        The result is NaN if `arrays` is None, or if the rule fails there.
        """
        factor = 1 + self.point.random.uniform(-_MAX_RESCALING, _MAX_RESCALING)
        claim = self.point.claim_at(arrays, self._has_wide_claim, factor) if arrays else None
        if claim is None:
            return np.full((len(self.claimed), len(directions)), np.nan)
        claimed, _ = claim.along(directions)
        return claimed

    def _rerun(self, pairs: int | None = None) -> None:
        """Rerun the rule a few ulps away until there are this many pairs, and update `spread`.

        The spread is the rule's rounding error. It also spans the subgradients that no single
        direction reveals, as in a median of ties. The point itself is not among the samples, so a
        backward that is wrong only there gains nothing.
        """
        point, f = self.point, self.rerun_f
        pairs = pairs or self._usual_rerun_pairs()
        if len(self._reruns) >= 2 * pairs:
            return
        for pair in range(len(self._reruns) // 2, pairs):
            distance = f.precision.few_ulps
            if pair > 0:  # equal distances could all be one period of a fast oscillation
                distance *= point.random.uniform(0.7, 1.4)
            factors = point.perturbation_factors(in_order=pair == 0)
            for signed_distance in distance, -distance:
                arrays = perturbed(f.arrays, point.leaves, signed_distance, factors)
                self._reruns.append(self.claimed_at(arrays, self.directions))
        samples = np.where(np.isfinite(self._reruns), self._reruns, np.nan)
        lowest = np.fmin.reduce(samples)
        highest = np.fmax.reduce(samples)
        self.nearby_claim = (highest + lowest) / 2
        self.spread = np.nan_to_num(highest - lowest)

    def _usual_rerun_pairs(self) -> int:
        if self.point.has_ties:
            return _RERUN_PAIRS_AT_TIES
        return _RERUN_PAIRS_IF_COSTLY if self.point.is_costly else _RERUN_PAIRS

    # Comparing.

    def assess(self, claimed: Array | None = None) -> Assessment:
        """Compare each claim with the local derivative, or with the trend if only that fits.

        By default the claim is whichever of `self.claimed` and `self.formula` is closer.
        """
        local = self._assess_against(self.local, claimed)
        if not local.is_off.any():
            return local
        trend = self._assess_against(self.trend, claimed)
        return trend.where(local.is_off & ~trend.is_off, local)

    def mismatches(self, indices: Array) -> Array:
        """Return the directions among `indices` that are off and not undecided, worst first.

        If any claim is off, the rule is first rerun, so that its own rounding is allowed for.
        """
        indices = indices[~self.is_undecided[indices]]
        is_costly = self.point.is_costly
        assessment = self.assess()
        # In float64 the rounding is seldom enough to matter, so a costly check saves the calls.
        skips_reruns = self._has_wide_claim and is_costly
        if assessment.is_off[:, indices].any() and not skips_reruns:
            self._rerun()
            assessment = self.assess()
            # A rounding error that one entry shows may just not have struck yet in another.
            largest_spread = self._max_per_input(self.spread).max(axis=0)
            may_be_noise = assessment.excess < _NOISY_GAP_RATIO * largest_spread
            if (assessment.is_off & may_be_noise)[:, indices].any() and not is_costly:
                self._rerun(_RERUN_PAIRS_IF_NOISY)
                assessment = self.assess()
        gaps = np.where(assessment.is_off, assessment.excess, 0)[:, indices]
        order = np.lexsort(-gaps[::-1])  # by the gap under the first cotangent, then the second
        mismatches: Array = indices[order][gaps[:, order].any(axis=0)]
        return mismatches

    def matching_estimates(self) -> DerivativeEstimates:
        """Return the local derivatives, or the trend along directions where the formula is off."""
        is_off = self._assess_against(self.local, self.formula).is_off
        return self.trend.where(np.asarray(is_off.any(axis=0))[:, None], self.local)

    def is_excused_by_vague_trend(self) -> Array:
        """Return where a claim misses the local derivative, and the trend cannot tell them apart.

        More exactly, the trend's tolerance is wide enough to cover the local derivative too.
        """
        local = self._assess_against(self.local)
        trend = self._assess_against(self.trend)
        is_consistent = np.abs(trend.measured - local.measured) <= trend.tolerance
        is_excused: Array = local.is_off & is_consistent
        return is_excused

    def undetectable_error(self, spare_error_bars: float = 0, *, strict: bool = False) -> Array:
        """Return the largest error in `formula` that would not be off, plus some error bars.

        With `strict`, the allowance for the rule's rounding is left out. The result then bounds
        the error that the formula has, instead of the error that would be let through.
        """

        def undetectable(assessment: Assessment) -> Array:
            error = assessment.tolerance + np.maximum(assessment.excess, 0)
            error = error + spare_error_bars * np.nan_to_num(assessment.error)
            if strict:
                error -= self._rounding_allowance(assessment.scale)
            return np.asarray(error)

        local = self._assess_against(self.local, self.formula)
        trend = self._assess_against(self.trend, self.formula)
        if_local = np.where(local.is_off, 0, undetectable(local))
        if_trend = np.where(trend.is_off, 0, undetectable(trend))
        matches_neither = local.is_off & trend.is_off
        if_either = np.maximum(if_local, if_trend)
        error: Array = np.where(matches_neither, undetectable(local), if_either)
        # Any subgradient is right at a kink. But if f is too noisy to place the kink at x, only one
        # of the two one-sided derivatives may be right.
        kink = self.local.kink
        scales = np.array([[direction.scale] for direction in self.directions])
        may_be_elsewhere = self.local.error * self.local.step > _MAX_KINK_OFFSET * scales * kink
        error += 2 * np.abs(self.point.weights) @ np.where(may_be_elsewhere, kink, 0).T
        return np.nan_to_num(error, nan=np.inf, posinf=np.inf)

    def spread_beyond_kink(self, kink: Array, net_kink: Array) -> Array:
        """Return how much more the reruns vary than the kink along each direction explains.

        That happens when f has pieces that no direction reaches. In a sort of three tied entries,
        the entry that is moved comes first or last, and never in the middle.
        """
        explained = 2 * (net_kink if self.point.has_ties else kink)
        unexplained: Array = np.maximum(self.spread - explained, 0)
        return unexplained

    def right_only_in_double(self, indices: Array) -> tuple[Array, Array]:
        """Return the directions whose claim is off in the rule's own dtype.

        Call this once `formula`, the claim in float64, is known to match. The second result has the
        directions along which the rule also loses more to rounding than f does.
        """
        point = self.point
        assessment = self.assess(self.claimed)
        allowed = point.precision.rounding * np.fmax(assessment.scale, self._term_norms)
        # 1 - tanh(x)² is 0 in float32 at x = 10, and so is every finite difference of tanh there.
        error_of_f = np.abs(point.weights) @ np.abs(point.f.values - self.f.values)
        unit_steps = np.minimum([direction.scale for direction in self.directions], 1)
        allowed += _LOSS_MARGIN * np.outer(error_of_f, 1 / unit_steps)
        # Terms as large as the input's largest derivative may have cancelled within the backward.
        largest = self._max_per_input(self._finite_term_norms().max(axis=0, keepdims=True))
        allowed += _LOSS_MARGIN * point.precision.eps * largest
        loses_more = assessment.excess > assessment.tolerance + allowed
        indices = indices[~self.is_undecided[indices] & self._has_wide_claim]
        off = indices[assessment.is_off[:, indices].any(axis=0)]
        return off, indices[loses_more[:, indices].any(axis=0)]

    def _assess_against(
        self, estimates: DerivativeEstimates, claimed: Array | None = None
    ) -> Assessment:
        """Weight the derivatives of the output components by each cotangent, and compare."""
        point, weights = self.point, self.point.weights
        measured = weights @ estimates.value.T
        kink = np.abs(weights) @ estimates.kink.T
        net_kink = np.abs(weights @ estimates.signed_kink.T)
        is_unknown = np.isinf(estimates.error)
        error = _error_of_weighted_sum(weights, np.where(is_unknown, 0, estimates.error))
        error[(weights != 0) @ is_unknown.T] = np.inf
        scale = np.maximum(_norm_of_terms(weights, estimates.value), kink)

        tolerance = error + self._rounding_allowance(scale)
        tolerance += point.precision.underflow + point.negligible_error
        # The spread across a measured kink is allowed for already, in `excess`.
        rerun_allowance = _SPREAD_MARGIN * (self.spread - 2 * kink)
        tolerance += np.maximum(rerun_allowance, self.spread_beyond_kink(kink, net_kink))
        if self.measured_in_double is not None:  # the rule may lose as much as f does in this dtype
            tolerance += np.abs(measured - self.measured_in_double)
        if point.options.tolerance:
            tolerance += point.options.tolerance * self._gradient_size(measured, scale)

        if claimed is None:
            claimed = self.claimed
            distance = np.minimum(np.abs(claimed - measured), np.abs(self.formula - measured))
        else:
            distance = np.abs(claimed - measured)
        excess = distance - kink

        is_not_finite = ~np.isfinite(claimed)
        if is_not_finite.any():
            excess[is_not_finite] = np.inf
            # Such a claim is fair if the derivative may be infinite, or too large for the dtype.
            must_be_finite = error <= np.maximum(_SURELY_FINITE * scale, point.precision.eps**0.5)
            must_be_finite &= np.abs(measured) + kink < point.precision.largest / _OVERFLOW_MARGIN
            # A zero weight gives 0 * inf, which says nothing that the dense cotangents do not.
            must_be_finite &= point.is_dense_cotangent[:, None]
            tolerance[is_not_finite & ~must_be_finite] = np.inf
        return Assessment(
            measured=measured,
            error=error,
            kink=kink,
            net_kink=net_kink,
            scale=scale,
            tolerance=tolerance,
            excess=excess,
        )

    def _gradient_size(self, measured: Array, scale: Array) -> Array:
        """Return the size of each direction's gradient, which the user's tolerance refers to."""
        terms = np.where(self._is_dense, _TERMS_MARGIN * self._finite_term_norms(), scale)
        sizes = np.fmax(np.abs(measured), terms)
        return self._max_per_input(sizes.max(axis=0, keepdims=True))

    def _rounding_allowance(self, scale: Array) -> Array:
        """Return the rounding error that a correct rule may have in its own dtype."""
        allowance: Array = self._relative_allowance * np.fmax(scale, self._finite_term_norms())
        return allowance

    def _finite_term_norms(self) -> Array:
        return np.nan_to_num(self._term_norms, posinf=0)

    def _max_per_input(self, values: Array) -> Array:
        """Replace each value by the largest among the directions that move the same inputs."""
        maxima = np.zeros((self._groups.max() + 1, len(values)))
        np.maximum.at(maxima, self._groups, values.T)
        return maxima[self._groups].T


def _norm_of_terms(weights: Array, values: Array) -> Array:
    """Return the norm of the products that `weights @ values.T` sums, without overflow."""
    largest = np.abs(values).max(axis=1, keepdims=True)
    squares = np.square(values / np.where(largest > 0, largest, 1))
    norm: Array = np.sqrt(np.square(weights) @ squares.T) * largest.T
    is_one_hot = np.count_nonzero(weights, axis=1) == 1
    norm[is_one_hot] = np.abs(weights[is_one_hot] @ values.T)  # the square may have underflowed
    return norm


def _error_of_weighted_sum(weights: Array, errors: Array) -> Array:
    """Return the error bar of `weights @ values.T`, given the `errors` of the values.

    Errors add in quadrature under weights of random sign. Under one sign they may all add up.
    """
    has_one_sign = (weights >= 0).all(axis=1, keepdims=True)
    has_one_sign |= (weights <= 0).all(axis=1, keepdims=True)
    return np.where(has_one_sign, np.abs(weights) @ errors.T, _norm_of_terms(weights, errors))
