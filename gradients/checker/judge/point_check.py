"""Checks the derivatives at one point, and reaches a verdict on each input array, or *leaf*.

A small leaf is differentiated along each of its coordinates, and a large one along a few *dense*
directions, which move all of its entries at once. A leaf fails if a claimed derivative is confirmed
to differ from the measured one. It passes if the check's *resolution*, the largest error that could
have gone unseen, is fine enough. Otherwise it is undecided.

A parameter named `indices` selects some of the directions of a comparison.
"""

from collections.abc import Iterator

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.judge.comparison import Comparison
from unified_api.gradients.checker.judge.confirmation import confirmed_mismatch
from unified_api.gradients.checker.judge.outcome import (
    Fault,
    Outcome,
    UndecidedDerivatives,
    WrongDerivative,
    describe_entries,
)
from unified_api.gradients.checker.judge.point import COSTLY_INPUT, GROSS_ERROR, Point
from unified_api.gradients.checker.judge.resolution import (
    COARSEST_PASS,
    LeafDirections,
    Resolution,
    is_limited_by_rounding,
    nearly_vanishes,
    resolution,
)
from unified_api.gradients.checker.measure.derivatives import QUICK_ESTIMATE_CALLS, SWEEP_CALLS
from unified_api.gradients.checker.measure.directions import (
    RANDOM_LABEL,
    Direction,
    coordinate_directions,
    dense_direction,
    signed_weights,
    tie_preserving_directions,
)
from unified_api.gradients.checker.measure.leaves import CheckedLeaf
from unified_api.gradients.checker.measure.perturbations import perturbed

_MAX_NONFINITE_SAMPLES = 4  # entries with a NaN or infinite claim that are measured, to bound calls
# With its margins, a good resolution is up to this many times the error that was aimed for.
_RESOLUTION_RATIO = 16
_ZERO_GRADIENT_ULPS = 64  # of the largest derivative: what rounding leaves of a gradient of zero


class PointCheck:
    """The check of every leaf at `point`. It adds what it finds to `outcome`.

    Attributes:
        needs_nearby_check: Whether a kink here leaves the claims so much room that the check
            should be repeated at a point beside the kink.
        undecided_at_kinks: The leaves that only that repeated check can decide.
    """

    def __init__(self, point: Point, outcome: Outcome) -> None:
        self.point = point
        self.outcome = outcome
        self.needs_nearby_check = False
        self.undecided_at_kinks: list[UndecidedDerivatives] = []
        self._leaves = [leaf for leaf in point.leaves if leaf.size]
        self._coarsest_pass = COARSEST_PASS + _RESOLUTION_RATIO * point.options.tolerance
        # For leaves whose gradient is zero: resolutions relative to the largest derivative.
        self._zero_gradient_resolutions: list[float] = []
        # The names of the leaves whose gradient loses digits in its own dtype, but no more than f.
        self._imprecise_leaves: list[str] = []

    def run(self) -> None:
        """Check each leaf. Then, at a kink or a tie, check that the claim is a subgradient."""
        point, outcome = self.point, self.outcome
        earlier_faults = len(outcome.faults)
        directions = [each for leaf in self._leaves for each in self._first_directions(leaf)]
        comparison = Comparison(point, directions)
        outcome.comparisons.append(comparison)
        self._check_leaves(comparison)
        self._record_zero_gradients(comparison)
        self._note_imprecise_leaves()
        has_kinks = comparison.local.kink.any()
        if has_kinks or not np.isfinite(comparison.local.error).all():
            outcome.is_smooth = False
        if len(outcome.faults) == earlier_faults and (has_kinks or point.has_ties):
            self._check_subgradients(comparison)

    def _first_directions(self, leaf: CheckedLeaf) -> list[Direction]:
        """Return each coordinate of a small leaf, or a few random directions in a large one."""
        point = self.point
        affords_entries = point.subject.budget.affords(SWEEP_CALLS * point.size)
        by_entry = point.is_small[leaf.slot] and affords_entries and not point.is_probe
        if leaf.size == 1 or by_entry:
            return coordinate_directions(leaf, range(leaf.size))
        # One infinity would swamp a dense direction, so such entries are left out and moved alone.
        nonfinite = np.flatnonzero(~np.isfinite(self._claimed_gradient(leaf)))
        stride = nonfinite.size // _MAX_NONFINITE_SAMPLES + 1
        directions = coordinate_directions(leaf, nonfinite[::stride].tolist())
        for boost_small in [True] if point.is_probe else [True, False]:
            weights = signed_weights(point.random, leaf.size)
            weights[nonfinite] = 0
            if not boost_small and leaf.values.any():
                # Kinks at 0 would blur the derivatives of the other entries.
                weights[leaf.values == 0] = 0
            directions.append(dense_direction(leaf, weights, RANDOM_LABEL, boost_small=boost_small))
        return directions

    def _claimed_gradient(self, leaf: CheckedLeaf) -> Array:
        """Return the leaf's claimed gradient under the first cotangent."""
        gradient: Array = self.point.claim.gradients[leaf.slot][0]
        return gradient

    def _check_leaves(self, comparison: Comparison) -> None:
        """Measure and judge each leaf. A very large check stops early once it has failed."""
        point, outcome = self.point, self.outcome
        earlier_faults = len(outcome.faults)
        if not point.is_costly:
            comparison.measure()
        # Huge leaves go last: moving one takes longer than f, and most faults spoil small ones too.
        ordered = sorted(self._leaves, key=lambda leaf: leaf.size > COSTLY_INPUT)
        for done, leaf in enumerate(ordered):
            if (len(outcome.faults) - earlier_faults) * point.size > COSTLY_INPUT:
                left = len(ordered) - done
                outcome.notes.append(
                    f"the inputs are very large, so the check stopped once it had failed, and "
                    f"left {left} of them unchecked"
                )
                break
            indices = np.flatnonzero([each.leaf is leaf for each in comparison.directions])
            if point.is_costly:
                comparison.measure(indices)
            if self._check_directions(comparison, indices) and not point.is_probe:
                self._check_resolution(leaf, comparison, indices)

    def _check_directions(self, comparison: Comparison, indices: Array) -> bool:
        """Return whether these claims are right, in their own dtype too. If not, record why."""
        wrong_index = confirmed_mismatch(comparison, indices)
        if wrong_index is not None:
            self.outcome.faults.append(Fault(WrongDerivative(comparison, indices, wrong_index)))
            return False
        imprecise, worse_than_f = comparison.right_only_in_double(indices)
        if worse_than_f.size:
            directions = [comparison.directions[index] for index in worse_than_f]
            narrow = Comparison(self.point, directions, in_own_dtype=True)
            narrow.measured_in_double = comparison.assess().measured[:, worse_than_f]
            if not self._check_directions(narrow.measure(), narrow.all_indices):
                return False
        undecided = indices[comparison.is_undecided[indices]]
        if undecided.size:
            self.outcome.undecided.append(UndecidedDerivatives(comparison, undecided))
            return False
        if imprecise.size:
            name = comparison.directions[imprecise[0]].name
            if name not in self._imprecise_leaves:
                self._imprecise_leaves.append(name)
        return True

    def _check_resolution(self, leaf: CheckedLeaf, comparison: Comparison, indices: Array) -> None:
        """Pass a leaf whose claims all match, provided that an error would have shown."""
        outcome = self.outcome
        comparison.estimate_spread()
        is_blurred_by_kinks = self._note_kinks(comparison, indices)
        self.needs_nearby_check |= is_blurred_by_kinks
        reached = self._best_resolution(leaf, comparison, indices)
        if reached is None:
            return
        undecided = UndecidedDerivatives(comparison, indices, reached.relative)
        if not np.isfinite(comparison.claimed[0, indices]).all():
            outcome.undecided.append(undecided)
        elif reached.relative <= self._coarsest_pass:
            outcome.resolutions.append(reached.relative)
        elif is_blurred_by_kinks:
            self.undecided_at_kinks.append(undecided)
        elif self._vanishes(reached, comparison, indices):
            outcome.notes.append(
                f"the gradient of {leaf.name} all but vanishes, and was checked to "
                f"±{reached.absolute:.0e}"
            )
            if self._is_zero(reached):
                relative = reached.absolute / self.point.largest_derivative
                self._zero_gradient_resolutions.append(relative)
            else:
                outcome.resolutions.append(np.inf)
        else:
            outcome.undecided.append(undecided)

    def _best_resolution(
        self, leaf: CheckedLeaf, comparison: Comparison, indices: Array
    ) -> Resolution | None:
        """Return the leaf's resolution, after trying further directions if it is poor.

        Returns None if one of those directions turns out to be wrong or undecided.
        """
        point = self.point
        good_enough = _RESOLUTION_RATIO * point.target_error + point.options.tolerance
        compared: list[LeafDirections] = [(comparison, indices)]
        reached = resolution(leaf, compared)
        for direction in self._further_directions(leaf, comparison, indices):
            if reached.relative <= good_enough or not reached.gradient_size:
                break
            further = Comparison(point, [direction]).measure()
            if not self._check_directions(further, further.all_indices):
                return None
            if comparison.directions[indices[-1]].is_dense:
                further.estimate_spread()
                compared.append((further, further.all_indices))
                reached = resolution(leaf, compared)
        reached = resolution(leaf, compared, for_report=True)
        if reached.relative > self._coarsest_pass:
            # Only a large error would have failed, so a pass must rule out a smaller one.
            error_bound = resolution(leaf, compared, strict=True).relative
            reached = reached._replace(relative=max(error_bound, self._coarsest_pass))
        return reached

    def _further_directions(
        self, leaf: CheckedLeaf, comparison: Comparison, indices: Array
    ) -> Iterator[Direction]:
        """Yield dense directions that may resolve a leaf better than its first directions did."""
        if leaf.size == 1:
            return
        assessment = comparison.assess()
        signal = np.maximum(abs(comparison.claimed), abs(assessment.measured))[0, indices]
        by_entry = not comparison.directions[indices[-1]].is_dense
        # Where noise drowns every single entry, a direction that seems smooth is so by chance.
        if by_entry and (assessment.tolerance[0, indices] > signal).all():
            return
        claimed = np.nan_to_num(self._claimed_gradient(leaf).astype(np.float32))
        weights = np.abs(signed_weights(self.point.random, leaf.size))
        # Along the claimed gradient, terms add up instead of cancelling, and rise above the noise.
        # At kinks the choices among subgradients would add up too, while the kinks might cancel.
        if not comparison.local.kink[indices].any():
            yield dense_direction(leaf, np.copysign(weights, claimed), "along the claimed gradient")
        # Towards the mean, entries on the edge of f's domain can all be moved at once.
        values = leaf.values.astype(np.float64)
        inwards = np.where(values > values.mean(), -weights, weights)
        yield dense_direction(leaf, inwards, "along a direction towards the mean")

    def _vanishes(self, reached: Resolution, comparison: Comparison, indices: Array) -> bool:
        """Return whether a gradient is too small for f to show, and not just lost in its noise."""
        if not nearly_vanishes(comparison, indices):
            return False
        return self._is_zero(reached) or is_limited_by_rounding(comparison, indices)

    def _is_zero(self, reached: Resolution) -> bool:
        """Return whether a gradient is mere rounding error beside the other leaves' gradients."""
        point = self.point
        eps = (point.accurate_f if point.wide_claim else point.f).precision.eps
        return reached.gradient_size < _ZERO_GRADIENT_ULPS * eps * point.largest_derivative

    def _record_zero_gradients(self, comparison: Comparison) -> None:
        """Record the resolutions of the leaves whose gradient is zero."""
        assessment = comparison.assess()
        # The largest derivative is no yardstick if it is itself only what rounding leaves of zero.
        has_yardstick = (np.abs(assessment.measured) > assessment.tolerance).any()
        for relative in self._zero_gradient_resolutions:
            is_meaningful = has_yardstick and relative <= self._coarsest_pass
            self.outcome.resolutions.append(relative if is_meaningful else np.inf)

    def _note_imprecise_leaves(self) -> None:
        """Add one note for all the leaves whose gradient is imprecise, as there may be dozens."""
        if not self._imprecise_leaves:
            return
        first, *others = self._imprecise_leaves
        like_others = f", like that of {len(others)} more," if others else ""
        self.outcome.notes.append(
            f"the gradient of {first}{like_others} is right in float64, and in its own dtype "
            "loses no more to rounding than f does"
        )

    def _note_kinks(self, comparison: Comparison, indices: Array) -> bool:
        """Add a note if f has kinks along these directions, and return whether they blur the check.

        They do if a dense direction sums many kinks, or if f has pieces that no direction reaches.
        """
        assessment = comparison.assess()
        has_kink = comparison.local.kink[indices].any(axis=1)
        unexplained = comparison.spread_beyond_kink(assessment.kink, assessment.net_kink)
        unexplained = (unexplained - assessment.error)[:, indices]
        scale = assessment.scale[:, indices].max(axis=1, keepdims=True)
        has_hidden_pieces = (unexplained > self.point.target_error * scale).any(axis=0)
        has_hidden_pieces &= self.point.has_ties or has_kink.any()
        kinked = indices[has_kink | has_hidden_pieces]
        if not kinked.size:
            return False
        entries = describe_entries(comparison, kinked)
        self.outcome.notes.append(f"f has a kink in {entries}; any subgradient is accepted there")
        return comparison.directions[kinked[-1]].is_dense or bool(has_hidden_pieces.any())

    def _check_subgradients(self, comparison: Comparison) -> None:
        """Check the claim at a kink or a tie along directions that move several entries together.

        A gradient can lie between the one-sided derivatives in each entry and be no subgradient.
        """
        point = self.point
        if not all(np.isfinite(self._claimed_gradient(leaf)).all() for leaf in point.leaves):
            return
        kinked = np.flatnonzero(comparison.local.kink.any(axis=1))
        kinked_names = {comparison.directions[index].name for index in kinked.tolist()}
        kinked_leaves = [leaf for leaf in self._leaves if leaf.name in kinked_names]
        directions = tie_preserving_directions(kinked_leaves or self._leaves, point.random)
        if kinked_leaves:
            directions += self._directions_of_claim(kinked_leaves)
        if directions and point.subject.budget.affords(QUICK_ESTIMATE_CALLS * len(directions)):
            together = Comparison(point, directions).measure(target_error=GROSS_ERROR)
            for index in together.all_indices:
                if not self._check_directions(together, np.array([index])):
                    break

    def _directions_of_claim(self, leaves: list[CheckedLeaf]) -> Iterator[Direction]:
        """Yield, for small leaves at a kink, the direction in which the claimed gradient points.

        A gradient whose norm is too large for a subgradient fails along that direction.
        """
        point = self.point
        factors = point.perturbation_factors()
        nearby_arrays = perturbed(point.arrays, point.leaves, point.precision.few_ulps, factors)
        nearby = point.claim_at(nearby_arrays, wide=False)
        for leaf in leaves:
            if not point.is_small[leaf.slot] or leaf.size == 1:
                continue
            gradient = self._claimed_gradient(leaf)
            norm = np.linalg.norm(gradient)
            nearby_norm = np.linalg.norm(nearby.gradients[leaf.slot][0]) if nearby else np.nan
            # A gradient with the same norm as the gradient nearby may belong to one smooth piece of
            # f. It is then right, although this direction need not lie in that piece.
            may_select_a_piece = abs(norm - nearby_norm) <= point.precision.rounding * norm
            if norm and not may_select_a_piece:
                signs = np.sign(gradient.astype(np.float32))
                yield dense_direction(
                    leaf, signs, "in the direction that it points", tests_kink=True
                )
