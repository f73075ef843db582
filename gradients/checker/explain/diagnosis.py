"""Names the mistake. A guess is offered only if undoing it would make every claim right."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import Array, as_reals
from unified_api.gradients.checker.judge.claimed import project
from unified_api.gradients.checker.judge.comparison import Comparison
from unified_api.gradients.checker.measure.directions import Leaf

_SHARP = 0.1  # the relative error of a factor that is worth stating
_SLIGHT = 1e-3  # errors below this come from constants and tolerances, and not from a formula


def diagnose(witnesses: Sequence[tuple[Comparison, Array]]) -> str | None:
    """What the errors along some lines of one leaf look like. The last witness is the sharpest."""
    case = _Case(witnesses)
    if not np.isfinite(case.claimed[case.off]).all():
        return (
            "the backward is not finite although f has a finite slope: look for 0/0, 0 * inf or "
            "an overflow in an intermediate value"
        )
    if case.comparison.narrow:
        return "the backward is right in float64, but not in this dtype"
    if not case.by_entry and case.point.has_ties and _jumps_at_point(case):
        return "tied entries do not share the gradient between them"
    if len(case.comparison.lines[case.numbers[0]].moves) > 1 or not case.point.claim.has(case.leaf):
        return None
    guesses = _scaled, _rearranged, _misused_cotangent, _overwritten, _confined, _stairs, _slight
    return next((text for guess in guesses for text in guess(case)), None)


class _Case:
    """The claims and measurements for one leaf, by cotangent and line."""

    def __init__(self, witnesses: Sequence[tuple[Comparison, Array]]) -> None:
        self.witnesses = witnesses
        self.comparison, self.numbers = witnesses[-1]
        self.point = self.comparison.point
        lines = [self.comparison.lines[number] for number in self.numbers]
        self.leaf: Leaf = lines[0].moves[0].leaf
        self.entries = np.array([line.entry for line in lines if line.entry is not None], int)
        self.by_entry = len(self.entries) == len(lines)
        self.complete = self.by_entry and len(lines) == self.leaf.size
        found = self.comparison.assess()
        self.claimed = self.comparison.claimed[:, self.numbers]
        self.measured = found.measured[:, self.numbers]
        self.tolerance = (found.tolerance + found.kink)[:, self.numbers]
        self.off = found.off[:, self.numbers]
        self.jacobian = self.comparison.local.value[self.numbers]

    def matches(self, expected: Array) -> bool:
        """Whether the claims are `expected`, as far as the measurements can tell."""
        slack = 2 * self.tolerance + self.point.precision.rounding * np.abs(self.claimed)
        slack[self.off] = np.minimum(slack, np.abs(self.claimed - self.measured) / 4)[self.off]
        return not (np.abs(self.claimed - expected) > slack).any()

    def mended_by(self, mend: Callable[[list[Array]], Array]) -> bool:
        """Whether all is well if the gradient of this leaf is replaced by `mend` of them all."""
        mended = list(self.point.claim.gradients)
        mended[self.leaf.slot] = mend(mended)
        return not any(
            comparison.assess(project(comparison.lines, mended)[0]).off[:, numbers].any()
            for comparison, numbers in self.witnesses
        )


def _jumps_at_point(case: _Case) -> bool:
    """Whether the claims that are off are nothing like those a few ulps away."""
    comparison = case.comparison
    jump = np.abs(comparison.claimed - comparison.beside) - comparison.spread / 2
    return bool((jump > comparison.assess().excess / 2)[:, case.numbers][case.off].all())


def _scaled(case: _Case) -> Iterator[str]:
    slot = case.leaf.slot
    if not case.point.claim.gradients[slot].any():
        yield "the gradient is missing: it is zero or None, although f depends on this input"
    if case.mended_by(lambda gradients: -gradients[slot]):
        yield "the sign is flipped"
    sharpest = np.argmax(np.nan_to_num(np.abs(case.measured) / case.tolerance))
    factor = case.claimed.flat[sharpest] / case.measured.flat[sharpest]
    blur = 2 * case.tolerance.flat[sharpest] / abs(case.measured.flat[sharpest])
    # A single slope is some multiple of any other, so only a round factor means anything then.
    several = np.count_nonzero(case.off.any(axis=0)) > 1 or len(case.witnesses) > 1
    is_round = any(abs(each / np.round(each) - 1) < blur for each in (factor, 1 / factor))
    if not (factor and blur < _SHARP and (several or is_round)):
        return
    if not case.matches(factor * case.measured):
        return
    if len(case.witnesses) > 1 and not case.mended_by(lambda each: each[slot] / factor):
        return
    digits = int(np.clip(2 - np.log10(abs(factor - 1)), 4, 12))
    text = f"every entry is {factor:.{digits}g} times the true value"
    arrays = [case.leaf.array, *case.point.outputs]
    ratios = [case.leaf.array.size // max(output.size, 1) for output in case.point.outputs]
    for count in sorted({n for a in arrays for n in (a.size, *a.shape)} | set(ratios)):
        if count > 2 and abs(factor * count - 1) < blur:
            yield f"{text}: a mean over {count} where f takes a sum"
        if count > 2 and abs(factor / count - 1) < blur:
            yield f"{text}: a sum over {count} where f takes a mean"
    yield text


def _rearranged(case: _Case) -> Iterator[str]:
    leaf, slot, array = case.leaf, case.leaf.slot, case.leaf.array
    if not case.by_entry:  # one slope along a line fits too many guesses
        return
    for other in case.point.leaves:
        alike = other is not leaf and other.size == leaf.size
        if alike and case.mended_by(lambda gradients: gradients[other.slot]):  # noqa: B023
            yield f"the gradients of {leaf.name} and {other.name} are swapped"
    if leaf.size != as_reals(array).size:  # only half of a symmetric matrix is at hand
        return
    places = np.arange(leaf.size).reshape(*array.shape, -1)
    if array.ndim > 1:
        swapped = np.swapaxes(places, -2, -3)
        for order in swapped.ravel(), np.argsort(swapped.ravel()):
            if case.mended_by(lambda gradients: gradients[slot][:, order]):  # noqa: B023
                yield "the gradient is transposed"
    if leaf.is_complex:
        signs = np.resize([1.0, -1.0], leaf.size)
        if case.mended_by(lambda gradients: gradients[slot] * signs):
            yield "a conjugate is missing: the gradient is the conjugate of the true one"
        if all(output.dtype.kind == "c" for output in case.point.outputs):
            conjugated = case.point.weights * np.resize([1.0, -1.0], case.point.channels.count)
            if case.matches(conjugated @ case.jacobian.T * signs[case.entries]):
                yield "a conjugate is missing: the cotangent is multiplied by f', not by conj(f')"
    square = case.complete and case.jacobian.shape[0] == case.jacobian.shape[1] > 1
    if square and case.matches(case.point.weights @ case.jacobian):
        yield "a transpose is missing: the backward applies the Jacobian, not its transpose"


def _misused_cotangent(case: _Case) -> Iterator[str]:
    first, *others = case.point.claim.gradients[case.leaf.slot]
    if others and all(np.array_equal(first, other) for other in others):
        yield "the cotangent is ignored"
    owners = case.point.channels.owners
    for owner, name in enumerate(case.point.subject.output_names):
        without = (case.point.weights * (owners != owner)) @ case.jacobian.T
        if owners.any() and case.matches(without):
            yield f"the cotangent of {name} is ignored"


def _overwritten(case: _Case) -> Iterator[str]:
    """Of the outputs that an entry feeds, only the first or the last one counts."""
    feeds = np.abs(case.jacobian) > case.comparison.local.error[case.numbers]
    if not case.by_entry or feeds.all():
        return
    for order in slice(None), slice(None, None, -1):
        only = (np.cumsum(feeds[:, order], axis=1) == 1)[:, order] & feeds
        if case.matches(case.point.weights @ (case.jacobian * only).T):
            yield (
                "an entry that is used several times keeps only one contribution: the backward "
                "overwrites where it should accumulate (`np.add.at`, not `[index] +=`)"
            )


def _confined(case: _Case) -> Iterator[str]:
    """Patterns in which entries are wrong."""
    wrong = case.off.any(axis=0)
    if not case.by_entry or wrong.all():
        return
    values = case.leaf.values[case.entries].astype(np.float64)
    special = values[wrong][0]
    if special in (0, 1, -1) and np.array_equal(wrong, values == special):
        yield f"only entries that are exactly {special + 0:g} are wrong"
    indices = np.array([case.leaf.locate(entry)[0] for entry in case.entries])
    shape = np.array(case.leaf.array.shape)
    at_edge = (((indices == 0) | (indices == shape - 1)) & (shape > 3)).any(axis=1)
    if at_edge[wrong].all() and np.count_nonzero(~at_edge) > 2:
        yield "only entries at the boundary of the array are wrong"
    if case.complete and min(wrong.sum(), (~wrong).sum()) > 1:
        for side, chosen in ("negative", values < 0), ("positive", values > 0):
            if np.array_equal(wrong, chosen):
                yield f"only {side} entries are wrong"


def _stairs(case: _Case) -> Iterator[str]:
    if not case.jacobian.any():
        yield (
            "f is flat here. If this is a straight-through estimator, mark it with "
            "`surrogate=True`; otherwise a mask is missing from the backward"
        )


def _slight(case: _Case) -> Iterator[str]:
    error = (np.abs(case.claimed - case.measured).max(0) / np.abs(case.measured).max(0)).max()
    if error < _SLIGHT and case.off.any(axis=0).mean() > 0.5:
        yield (
            f"no entry is off by more than {error:.0e} of itself, as from a rounded constant, a "
            "different epsilon or a solver's tolerance"
        )
