"""Names the kind of mistake in a wrong gradient, such as a flipped sign or a missing transpose.

Each guess is a function that returns a sentence or None, and the first sentence is reported. A
guess is made only if it fits all the data for the input: undoing that mistake would make every
claimed derivative match its measurement, or the wrong entries form exactly that pattern.
"""

from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import Array, as_reals
from unified_api.gradients.checker.judge.claimed import project
from unified_api.gradients.checker.judge.resolution import LeafDirections

_MAX_FACTOR_ERROR = 0.1  # a common factor that is known less precisely is not worth stating
_SMALL_ERROR = 1e-3  # relative errors below this come from constants, and not from a wrong formula

# Patterns in fewer entries than these arise by chance.
_MIN_COUNT_FOR_MEAN = 3  # a factor of 2 has many other causes than a mean
_MIN_AXIS_WITH_INTERIOR = 4
_MIN_INTERIOR_ENTRIES = 3
_MIN_ENTRIES_OF_EACH_SIGN = 2


def diagnose(compared: Sequence[LeafDirections]) -> str | None:
    """Return what the errors along some directions of one input look like, or None.

    The last item of `compared` is the most detailed.
    """
    gradient = _WrongGradient(compared)
    if not np.isfinite(gradient.claimed[gradient.is_off]).all():
        return (
            "the backward is not finite although f has a finite slope: look for 0/0, 0 * inf or "
            "an overflow in an intermediate value"
        )
    if gradient.comparison.in_own_dtype:
        return "the backward is right in float64, but not in this dtype"
    if not gradient.is_by_entry and gradient.point.has_ties and _is_wrong_only_at_point(gradient):
        return "tied entries do not share the gradient between them"
    if gradient.moves_several_leaves or not gradient.point.claim.has_gradient(gradient.leaf):
        return None
    for guess in (
        _missing_or_negated,
        _scaled,
        _rearranged,
        _ignored_cotangent,
        _overwritten,
        _wrong_in_some_entries,
        _flat,
        _slightly_off,
    ):
        if diagnosis := guess(gradient):
            return diagnosis
    return None


class _WrongGradient:
    """The claimed and the measured derivatives for one input, whose gradient is wrong.

    Attributes:
        leaf: The input.
        rows: Its whole claimed gradient, with a row for each cotangent.
        claimed: The claimed derivatives, with the axes (cotangent, direction).
        measured: The measured derivatives, with the same axes.
        tolerance: How far `claimed` may be from `measured`.
        is_off: Where `claimed` is outside that tolerance.
        jacobian: The measured derivatives, with the axes (direction, output component).
        jacobian_error: Their error bars.
        entries: For the directions that move a single number, its index in `leaf.values`.
        is_by_entry: Whether every direction moves a single number.
        has_every_entry: Whether, in addition, every number of the input is moved.
    """

    def __init__(self, compared: Sequence[LeafDirections]) -> None:
        self.compared = compared
        comparison, indices = compared[-1]
        self.comparison = comparison
        self.indices = indices
        self.point = comparison.point
        directions = [comparison.directions[index] for index in indices]
        self.leaf = directions[0].leaf
        self.moves_several_leaves = len(directions[0].parts) > 1
        self.rows = self.point.claim.gradients[self.leaf.slot]
        self.entries = np.array([each.entry for each in directions if not each.is_dense], int)
        self.is_by_entry = len(self.entries) == len(directions)
        self.has_every_entry = self.is_by_entry and len(directions) == self.leaf.size
        assessment = comparison.assess()
        self.claimed = comparison.claimed[:, indices]
        self.measured = assessment.measured[:, indices]
        self.tolerance = (assessment.tolerance + assessment.kink)[:, indices]
        self.is_off = assessment.is_off[:, indices]
        self.jacobian = comparison.local.value[indices]
        self.jacobian_error = comparison.local.error[indices]

    def claims_equal(self, predicted: Array) -> bool:
        """Return whether the claims are what a guess predicts, within the measurements' errors."""
        allowed = 2 * self.tolerance + self.point.precision.rounding * np.abs(self.claimed)
        # Where a claim is off, the guess must also explain three quarters of the gap.
        quarter_gap = np.abs(self.claimed - self.measured) / 4
        allowed[self.is_off] = np.minimum(allowed, quarter_gap)[self.is_off]
        return not (np.abs(self.claimed - predicted) > allowed).any()

    def would_pass(self, rows: Array) -> bool:
        """Return whether no derivative would be off if the claimed gradient were `rows`."""
        gradients = list(self.point.claim.gradients)
        gradients[self.leaf.slot] = rows
        for comparison, indices in self.compared:
            claimed, _ = project(comparison.directions, gradients)
            if comparison.assess(claimed).is_off[:, indices].any():
                return False
        return True


def _is_wrong_only_at_point(gradient: _WrongGradient) -> bool:
    """Return whether the claims that are off are nothing like the claims very close by."""
    comparison = gradient.comparison
    jump = np.abs(comparison.claimed - comparison.nearby_claim) - comparison.spread / 2
    explains_gap = jump > comparison.assess().excess / 2
    return bool(explains_gap[:, gradient.indices][gradient.is_off].all())


def _missing_or_negated(gradient: _WrongGradient) -> str | None:
    if not gradient.rows.any():
        return "the gradient is missing: it is zero or None, although f depends on this input"
    if gradient.would_pass(-gradient.rows):
        return "the sign is flipped"
    return None


def _scaled(gradient: _WrongGradient) -> str | None:
    """Guess that every entry is off by one factor, perhaps from confusing a sum with a mean."""
    best = np.argmax(np.nan_to_num(np.abs(gradient.measured) / gradient.tolerance))
    factor = gradient.claimed.flat[best] / gradient.measured.flat[best]
    factor_error = 2 * gradient.tolerance.flat[best] / abs(gradient.measured.flat[best])

    def is_about_one(ratio: float) -> bool:
        return bool(abs(ratio - 1) < factor_error)

    # A single wrong derivative is always some multiple of the true derivative. In that case only a
    # round factor is a clue.
    has_other_directions = len(gradient.compared) > 1
    several_are_off = np.count_nonzero(gradient.is_off.any(axis=0)) > 1 or has_other_directions
    is_round = any(is_about_one(each / np.round(each)) for each in (factor, 1 / factor))
    if not (factor and factor_error < _MAX_FACTOR_ERROR and (several_are_off or is_round)):
        return None
    if not gradient.claims_equal(factor * gradient.measured):
        return None
    if has_other_directions and not gradient.would_pass(gradient.rows / factor):
        return None
    digits = int(np.clip(2 - np.log10(abs(factor - 1)), 4, 12))  # enough to tell it from 1
    text = f"every entry is {factor:.{digits}g} times the true value"
    for count in _counts_for_a_mean(gradient):
        if is_about_one(factor * count):
            return f"{text}: a mean over {count} where f takes a sum"
        if is_about_one(factor / count):
            return f"{text}: a sum over {count} where f takes a mean"
    return text


def _counts_for_a_mean(gradient: _WrongGradient) -> list[int]:
    """Return the numbers of entries that f might sum or average over, in increasing order."""
    array, outputs = gradient.leaf.array, gradient.point.outputs
    counts = {count for each in (array, *outputs) for count in (each.size, *each.shape)}
    counts |= {array.size // max(output.size, 1) for output in outputs}
    return sorted(count for count in counts if count >= _MIN_COUNT_FOR_MEAN)


def _rearranged(gradient: _WrongGradient) -> str | None:
    """Guess that the right numbers are in the wrong places, or are conjugated."""
    if not gradient.is_by_entry:  # one sum over all entries fits too many such guesses
        return None
    leaf, point = gradient.leaf, gradient.point
    for other in point.leaves:
        is_alike = other is not leaf and other.size == leaf.size
        if is_alike and gradient.would_pass(point.claim.gradients[other.slot]):
            return f"the gradients of {leaf.name} and {other.name} are swapped"
    if leaf.size != as_reals(leaf.array).size:  # some entries were not moved, as if it is symmetric
        return None
    if leaf.array.ndim > 1:
        # The added last axis holds the two parts of a complex entry.
        offsets = np.arange(leaf.size).reshape(*leaf.array.shape, -1)
        permutation = np.swapaxes(offsets, -2, -3).ravel()
        for order in permutation, np.argsort(permutation):
            if gradient.would_pass(gradient.rows[:, order]):
                return "the gradient is transposed"
    if leaf.is_complex and (diagnosis := _missing_conjugate(gradient)):
        return diagnosis
    inputs, outputs = gradient.jacobian.shape
    is_square = gradient.has_every_entry and inputs == outputs > 1
    if is_square and gradient.claims_equal(point.weights @ gradient.jacobian):
        return "a transpose is missing: the backward applies the Jacobian, not its transpose"
    return None


def _missing_conjugate(gradient: _WrongGradient) -> str | None:
    """Guess that the backward fails to conjugate its result, or the derivative of f."""
    point = gradient.point
    # Real and imaginary parts alternate, so these signs conjugate.
    signs = np.resize([1.0, -1.0], gradient.leaf.size)
    if gradient.would_pass(gradient.rows * signs):
        return "a conjugate is missing: the gradient is the conjugate of the true one"
    if all(output.dtype.kind == "c" for output in point.outputs):
        conjugated = point.weights * np.resize([1.0, -1.0], point.components.count)
        if gradient.claims_equal(conjugated @ gradient.jacobian.T * signs[gradient.entries]):
            return "a conjugate is missing: the cotangent is multiplied by f', not by conj(f')"
    return None


def _ignored_cotangent(gradient: _WrongGradient) -> str | None:
    """Guess that the backward ignores every cotangent, or the cotangent of one output."""
    first, *others = gradient.rows
    if others and all(np.array_equal(first, other) for other in others):
        return "the cotangent is ignored"
    point = gradient.point
    owners = point.components.owners
    if not owners.any():  # there is only one output
        return None
    for owner, name in enumerate(point.subject.output_names):
        other_weights = point.weights * (owners != owner)
        if gradient.claims_equal(other_weights @ gradient.jacobian.T):
            return f"the cotangent of {name} is ignored"
    return None


def _overwritten(gradient: _WrongGradient) -> str | None:
    """Guess that, of the outputs that an entry feeds, only the first or the last one counts."""
    feeds = np.abs(gradient.jacobian) > gradient.jacobian_error
    if not gradient.is_by_entry or feeds.all():
        return None
    for order in slice(None), slice(None, None, -1):
        is_kept = (np.cumsum(feeds[:, order], axis=1) == 1)[:, order] & feeds
        if gradient.claims_equal(gradient.point.weights @ (gradient.jacobian * is_kept).T):
            return (
                "an entry that is used several times keeps only one contribution: the backward "
                "overwrites where it should accumulate (`np.add.at`, not `[index] +=`)"
            )
    return None


def _wrong_in_some_entries(gradient: _WrongGradient) -> str | None:
    """Look for what the wrong entries have in common: a value, a sign, or the array's boundary."""
    is_wrong = gradient.is_off.any(axis=0)
    if not gradient.is_by_entry or is_wrong.all():
        return None
    leaf = gradient.leaf
    values = leaf.values[gradient.entries].astype(np.float64)
    value = values[is_wrong][0]
    if value in (0, 1, -1) and np.array_equal(is_wrong, values == value):
        return f"only entries that are exactly {value + 0:g} are wrong"  # adding 0 turns -0 into 0

    indices = np.array([index for index, _ in map(leaf.locate, gradient.entries)])
    shape = np.array(leaf.array.shape)
    is_at_end = (indices == 0) | (indices == shape - 1)
    is_on_boundary = (is_at_end & (shape >= _MIN_AXIS_WITH_INTERIOR)).any(axis=1)
    has_interior = np.count_nonzero(~is_on_boundary) >= _MIN_INTERIOR_ENTRIES
    if is_on_boundary[is_wrong].all() and has_interior:
        return "only entries at the boundary of the array are wrong"

    smaller_group = min(is_wrong.sum(), (~is_wrong).sum())
    if gradient.has_every_entry and smaller_group >= _MIN_ENTRIES_OF_EACH_SIGN:
        for sign, has_sign in ("negative", values < 0), ("positive", values > 0):
            if np.array_equal(is_wrong, has_sign):
                return f"only {sign} entries are wrong"
    return None


def _flat(gradient: _WrongGradient) -> str | None:
    """Guess that the backward claims a derivative where f is locally constant."""
    if gradient.jacobian.any():
        return None
    return (
        "f is flat here. If this is a straight-through estimator, mark it with "
        "`surrogate=True`; otherwise a mask is missing from the backward"
    )


def _slightly_off(gradient: _WrongGradient) -> str | None:
    """Guess that the formula is right but a constant in it is not, as every error is small."""
    gaps = np.abs(gradient.claimed - gradient.measured).max(axis=0)
    error = (gaps / np.abs(gradient.measured).max(axis=0)).max()
    most_are_off = gradient.is_off.any(axis=0).mean() > 0.5
    if error < _SMALL_ERROR and most_are_off:
        return (
            f"no entry is off by more than {error:.0e} of itself, as from a rounded constant, a "
            "different epsilon or a solver's tolerance"
        )
    return None
