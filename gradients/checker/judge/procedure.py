"""The order of a whole check.

1. f must be finite, and must give the same result twice.
2. Its values must match the reference's, and its backward must keep the contract that any backward
   has, such as being linear in its cotangent.
3. The claimed derivatives must match the measured ones. If a kink leaves them too much room, they
   are also checked at a point beside it.
4. With `probe=True`, they are checked again at special inputs, called probes.
5. With `forward=True` the same is done for the forward-mode rule, and with `order=2` for the
   backward as a function of its own.

The `Subject` that is passed around is f as a function of flat lists of arrays, with its rules.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.interface import (
    BrokenContract,
    FlatFunction,
    MissingRule,
    NotDifferentiable,
)
from unified_api.gradients.checker.engines.precision import (
    Array,
    all_finite,
    coarsest,
    largest,
    widen,
)
from unified_api.gradients.checker.engines.subject_under_test import Subject
from unified_api.gradients.checker.judge.claimed import RULE_RAISES, Claim
from unified_api.gradients.checker.judge.contract import (
    check_contract,
    check_variations,
    other_layouts,
)
from unified_api.gradients.checker.judge.outcome import Fault, Outcome
from unified_api.gradients.checker.judge.point import CheckOptions, Point
from unified_api.gradients.checker.judge.point_check import PointCheck
from unified_api.gradients.checker.judge.values import (
    check_against_reference,
    check_values_of_claim,
    matches_outputs,
)
from unified_api.gradients.checker.measure.directions import signed_weights, whole_input_direction
from unified_api.gradients.checker.measure.outputs import random_like
from unified_api.gradients.checker.measure.perturbations import perturbed, random_factors
from unified_api.gradients.checker.measure.probes import probes
from unified_api.gradients.checker.report import Finding

_MAX_FAILED_PROBES = 3  # further probes would mostly show the same mistake again
_REPEAT_ULPS = 64  # units in the last place by which the order of sums can change f between calls
_REPEATS_AFTER_FAULT = 4  # two calls of a random f can agree by chance, so a fault takes more
_MAX_DISTANCE_FROM_KINK = 0.05  # times x: in half precision, the usual distance would be too far
_SCREENING_TOLERANCE = 1e-6  # the relative error that one central difference shows in float64
_UNMEASURED_MARGIN = 16  # over an estimate of rounding or truncation error that is not measured


class Procedure:
    """Runs one check. What it learns goes to `outcome`, even if it is cut short."""

    def __init__(self, options: CheckOptions) -> None:
        self.options = options
        self.outcome = Outcome()
        self.random = np.random.default_rng(options.seed)
        self._probe_start = self.random.random()  # where in an array the probes change entries
        self._nonsmooth_probes: set[str] = set()  # f has no second derivative at these

    def run(self, subject: Subject) -> None:
        """Check `subject` at its own inputs, in all the ways that the options ask for."""
        faults = self.outcome.faults
        outputs = subject.evaluate(subject.arrays)
        require_finite(subject.output_names, outputs)
        if not self._check_repeatable(subject, outputs, repeats=1):
            return
        forward = dataclasses.replace(subject, forward=True)
        if missing_rule := self._check_rule(subject, outputs):
            if subject.forward or self._check_rule(forward, outputs):
                self._record_missing_rule(subject, missing_rule)
            else:
                self.outcome.notes.append("f has no reverse rule, so its forward rule was checked")
        elif self.options.forward and not (faults or subject.forward):
            missing_rule = self._check_rule(forward, outputs)
            if missing_rule:
                self._record_missing_rule(forward, missing_rule)
        if self.options.order == 2 and not faults:
            self._check_second_order(subject, outputs)
        if faults and not self._check_repeatable(subject, outputs, _REPEATS_AFTER_FAULT):
            faults.clear()

    def looks_right(self, subject: Subject) -> bool:
        """Guess from a few calls whether `subject` would pass, for choosing what to check first."""
        with contextlib.suppress(BrokenContract, NotDifferentiable):
            outputs = _finite_outputs(subject.evaluate, subject.arrays)
            if not outputs:
                return True
            point = Point(subject, subject.arrays, outputs, self.random, self.options)
            return not _has_derivatives(point) or _passes_screening(point)
        return False

    def _check_repeatable(self, subject: Subject, outputs: Sequence[Array], repeats: int) -> bool:
        """Return whether f gives `outputs` again on each repeat. If not, the check is undecided."""
        relative = _REPEAT_ULPS * coarsest(outputs).eps

        def is_same(first: Array, again: Array) -> bool:
            if first.shape != again.shape:
                return False
            gap = np.abs(widen(first) - widen(again)).max(initial=0)
            return bool(gap <= relative * largest(widen(first)))

        for _ in range(repeats):
            if not all(map(is_same, outputs, subject.evaluate(subject.arrays))):
                self.outcome.undecided.append(
                    "f is random or keeps state: two calls with the same inputs gave different "
                    "results. Seed its generator inside f, or pass the random numbers in as an "
                    "argument."
                )
                return False
        return True

    def _check_second_order(self, subject: Subject, outputs: Sequence[Array]) -> None:
        """Check the backward as a function of the inputs and of random cotangents."""
        try:
            backward = subject.backward_as_subject(random_like(outputs, self.random))
        except NotDifferentiable as error:
            self._record_not_differentiable(subject.order + 1, error)
            return
        gradients = _finite_outputs(backward.evaluate, backward.arrays)
        if gradients is None:
            self.outcome.undecided.append("the gradient is not finite, so it has no slope to check")
        elif missing_rule := self._check_rule(backward, gradients):
            self._record_missing_rule(backward, missing_rule)

    def _check_rule(self, subject: Subject, outputs: Sequence[Array]) -> MissingRule | None:
        """Check the reverse or the forward-mode rule. If f has none, return that error."""
        outcome = self.outcome
        point = Point(subject, subject.arrays, outputs, self.random, self.options)
        try:
            if self._record(subject, check_against_reference(point)):
                return None
            if not subject.forward:
                self._record(subject, check_contract(point))
            if not _has_derivatives(point):
                outcome.notes.append("there are no slopes, so only the contract was checked")
                return None
            if subject.forward:
                self._record(subject, check_values_of_claim(point))
            check = PointCheck(point, outcome)
            check.run()
        except MissingRule as error:
            return error
        except BrokenContract as error:
            self._record(subject, [Finding(error.argument, str(error))])
            return None
        except NotDifferentiable as error:
            self._record_not_differentiable(subject.order, error)
            return None
        if check.needs_nearby_check and not outcome.faults:
            self._check_beside_kink(point)
        if self.options.probe and not outcome.faults:
            self._check_probes(point)
        return None

    def _check_beside_kink(self, point: Point) -> None:
        """Repeat the check at a random point nearby, since a kink made it too lenient here."""
        # Far enough that steps of the usual size, eps ** (1/3), stay on one side of the kink.
        distance = min(point.precision.eps ** (1 / 6), _MAX_DISTANCE_FROM_KINK)
        factors = random_factors(point.leaves, self.random)
        arrays = perturbed(point.arrays, point.leaves, distance, factors)
        there = self._check_elsewhere(point, "a point beside the kink", arrays, is_probe=False)
        if there is None:
            self.outcome.undecided.append(
                "f has a kink here, and f or its gradient cannot be computed at a point beside it"
            )
        else:
            self.outcome.undecided += there.undecided
            self.outcome.resolutions += there.resolutions

    def _check_probes(self, point: Point) -> None:
        """Check other ways of asking for the gradient at `point`, and then the special inputs."""
        outcome, subject = self.outcome, point.subject
        if not subject.forward and subject.order == 1:
            for label, finding in check_variations(point):
                self._record(subject, [finding], label, point.arrays)
            if subject.engine.randomness_follows_layout:
                # Its random numbers land elsewhere in each layout, which makes it another function.
                for label, other in other_layouts(point):
                    self._check_elsewhere(point, label, point.arrays, is_probe=True, subject=other)
        probed = 0
        for label, arrays in probes(point.leaves, point.arrays, self._probe_start):
            if len({fault.probe for fault in outcome.faults}) >= _MAX_FAILED_PROBES:
                break
            if label in self._nonsmooth_probes:
                continue
            there = self._check_elsewhere(point, label, arrays, is_probe=True)
            if there is not None:
                probed += 1
            if there is None or not there.is_smooth:
                self._nonsmooth_probes.add(label)
        at_order = " at second order" if subject.order > 1 else ""
        outcome.notes.append(f"{probed} special inputs were probed{at_order}")
        if outcome.faults and not outcome.undecided:
            outcome.notes.append("the gradient is right at the point that you gave")

    def _check_elsewhere(
        self,
        origin: Point,
        label: str,
        arrays: Sequence[Array],
        is_probe: bool,
        subject: Subject | None = None,
    ) -> Outcome | None:
        """Check at other inputs than the user's, and add any faults to `self.outcome`.

        Args:
            origin: The user's point.
            label: Describes the other inputs in a report.
            arrays: The other inputs.
            is_probe: Whether they are special inputs, at which only gross errors count.
            subject: The function to check there. The default is `origin.subject`.

        Returns:
            All that was learned there, or None if f or its rule refuses those inputs.
        """
        subject = subject or origin.subject
        outputs = _finite_outputs(subject.evaluate, arrays)
        if subject.reference:
            expected = _finite_outputs(subject.reference, list(map(widen, arrays)))
            if expected is None or max(map(largest, expected)) > origin.precision.largest:
                return None
            if outputs is None:
                finding = Finding("", "f has no finite value, although the reference has one")
                self._record(subject, [finding], label, arrays)
        if outputs is None:
            return None
        there = Outcome()
        try:
            point = Point(subject, arrays, outputs, self.random, self.options, is_probe)
            if is_probe:
                point.negligible_error = _negligible_error_at_probe(point, origin)
            has_wrong_values = self._record(subject, check_against_reference(point), label, arrays)
            if has_wrong_values or not point.components.count:
                return there
            if is_probe and _passes_screening(point):
                return there
            self._record(subject, check_values_of_claim(point), label, arrays)
            check = PointCheck(point, there)
            check.run()
            there.undecided += check.undecided_at_kinks
        except (BrokenContract, NotDifferentiable):
            return None  # a backward may refuse an input, such as a singular matrix
        finally:  # the faults count even if the calls run out
            for fault in there.faults:
                self.outcome.faults.append(Fault(fault.what, label, _by_name(subject, arrays)))
        return there

    def _record(
        self,
        subject: Subject,
        findings: Iterable[Finding],
        probe: str | None = None,
        arrays: Sequence[Array] = (),
    ) -> bool:
        """Record `findings` as faults, and return whether there were any.

        `probe` and `arrays` are the description and the values of inputs other than the user's.
        """
        earlier_faults = len(self.outcome.faults)
        for finding in findings:
            finding = dataclasses.replace(finding, order=subject.order, forward=subject.forward)
            self.outcome.faults.append(Fault(finding, probe, _by_name(subject, arrays) or None))
        return len(self.outcome.faults) > earlier_faults

    def _record_missing_rule(self, subject: Subject, error: MissingRule) -> None:
        """Record a missing rule, which is a fault only for the first-order backward."""
        if subject.forward:
            self.outcome.undecided.append(f"f has no forward rule to check: {error}")
        elif subject.order > 1:
            self._record_not_differentiable(subject.order, error)
        else:
            self._record(subject, [Finding("", f"{RULE_RAISES} {error}")])

    def _record_not_differentiable(self, order: int, error: NotDifferentiable) -> None:
        what = "f" if order == 1 else "the first order is right, but the backward"
        self.outcome.undecided.append(f"{what} cannot be differentiated: {error}")


def _has_derivatives(point: Point) -> bool:
    """Return whether neither the checked inputs nor the outputs are empty."""
    return bool(point.size and point.components.count)


def _negligible_error_at_probe(probe: Point, origin: Point) -> float:
    """Return an error that is no larger than the rounding of the gradient at the user's point.

    At a large x, 1 - sigmoid(x) has no correct digit, but that changes no sum that it goes into.
    """
    growth = max(float(leaf.magnitudes().max(initial=1)) for leaf in probe.leaves)
    return _UNMEASURED_MARGIN * probe.precision.eps * origin.largest_derivative * growth


def _passes_screening(point: Point) -> bool:
    """Return whether one central difference through all inputs finds f smooth and the claim right.

    Most probes are harmless, and this spares them a full check.
    """
    f = point.accurate_f
    leaves = [leaf for leaf in point.leaves if leaf.size]
    weights = point.balanced_random_weights()
    is_small = [False] * len(point.leaves)  # so a forward-mode rule runs along one direction only
    claim = Claim(
        point.subject, point.arrays, point.leaves, is_small, point.components, weights[None]
    )
    signs = [signed_weights(point.random, leaf.size) for leaf in leaves]
    step = f.precision.eps ** (1 / 3)
    truncation = _UNMEASURED_MARGIN * step**2
    tolerance = max(_SCREENING_TOLERANCE, point.precision.rounding, truncation)
    noise = 4 * float(np.abs(weights) @ f.rounding) / step  # of both sides, doubled
    # Tiny inputs may need a second try, with steps as for inputs of size 1. Only then does noise
    # excuse a gap, since at tiny steps it could excuse anything.
    for min_magnitude, allowed_noise in (0, 0.0), (1, noise):
        magnitudes = [
            np.maximum(leaf.magnitudes(), max(leaf.typical_magnitude, min_magnitude))
            for leaf in leaves
        ]
        vectors = [sign * magnitude for sign, magnitude in zip(signs, magnitudes)]
        direction = whole_input_direction(leaves, vectors)
        claimed, term_norm = (each.item() for each in claim.along([direction]))
        if not matches_outputs(point, claim.outputs):
            return False
        right = np.sum(weights * f.change(direction, step)) / step
        left = np.sum(weights * f.change(direction, -step)) / -step
        allowed = tolerance * max(term_norm, abs(claimed)) + allowed_noise + point.negligible_error
        if abs(claimed - (right + left) / 2) <= allowed < np.inf:
            largest_input = max(float(each.max()) for each in magnitudes)
            # Curvature parts the two sides in proportion to the step, and a kink by far more.
            return bool(abs(right - left) <= step**0.5 * (term_norm + largest_input) + noise)
    return False


def _by_name(subject: Subject, arrays: Sequence[Array]) -> dict[str, Array]:
    return {source.name: array for source, array in zip(subject.inputs, arrays)}


def _finite_outputs(evaluate: FlatFunction, arrays: Sequence[Array]) -> list[Array] | None:
    """Return `evaluate(arrays)`, or None if it raises or is not finite."""
    try:
        outputs = evaluate(arrays)
    except Exception:
        return None
    return outputs if all_finite(outputs) else None


def require_finite(names: Sequence[str], outputs: Sequence[Array]) -> None:
    """Raise `ArgumentError` if an output of f has a NaN or an infinity."""
    for name, output in zip(names, outputs):
        nonfinite = np.argwhere(~np.isfinite(output))
        if len(nonfinite):
            index = nonfinite[0].tolist()
            raise ArgumentError(
                f"f is not finite at this point: {name}{index or ''} is {output[tuple(index)]}. "
                "Check f at inputs where it is finite, or leave that result out with `outputs`."
            )


@contextlib.contextmanager
def quietly(budget: Budget) -> Iterator[None]:
    """Mute numerical warnings, and close the budget's progress bar at the end.

    Steps and probes leave the domain of f on purpose, so the warnings would mean nothing.
    """
    with contextlib.closing(budget), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield
