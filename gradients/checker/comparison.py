"""Claimed slopes against measured ones, and the cross-examination before any is called wrong."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from unified_api.gradients.checker import ladder
from unified_api.gradients.checker.lines import Line, Move
from unified_api.gradients.checker.point import Gradients, Point
from unified_api.gradients.checker.slopes import Slopes
from unified_api.gradients.checker.subject import Array
from unified_api.gradients.checker.surface import Surface

_JITTER_REACHES = (1.0, 0.7, 1.4)  # unequal, or all could be one period of a fast wave
_RESCALINGS = 4


@dataclasses.dataclass(frozen=True)
class Assessment:
    """How claims fare. Each array has a row per cotangent and a column per line."""

    measured: Array
    error: Array
    kink: Array
    turn: Array  # the kink of the weighted sum itself, in which those of outputs may cancel
    scale: Array  # the size of the terms that were summed to `measured`
    tolerance: Array
    excess: Array  # the distance of the claim from the measured slope, or from its subgradients

    @property
    def off(self) -> Array:
        return self.excess > self.tolerance

    def where(self, condition: Array, other: "Assessment") -> "Assessment":
        pairs = zip(vars(self).values(), vars(other).values())
        return Assessment(*(np.where(condition, mine, theirs) for mine, theirs in pairs))


class Comparison:
    """Some lines through a point, with what has been measured and claimed along them."""

    def __init__(self, point: Point, lines: Sequence[Line], surface: Surface | None = None) -> None:
        self.point, self.lines = point, lines
        self.surface = surface or point.surface
        self.upcast = self.surface is not point.native
        self.everything = np.arange(len(lines))
        self.claimed, self._claimed_size = self.project(point.gradients)
        self._narrow_claimed = self.claimed.copy()
        self.local = Slopes.unknown(len(lines), point.channels.count)
        self.trend = Slopes.unknown(len(lines), point.channels.count)
        self.curves: dict[int, tuple[Array, Array]] = {}  # steps and central differences
        # Three allowances for the claim, each worked out only once a claim is off.
        self.spread = np.zeros_like(self.claimed)  # how it varies among inputs a few ulps away
        self.residue = np.zeros_like(self.claimed)  # how much of it is sheer rounding
        self.unseen = np.zeros_like(self.claimed)  # how much of it f is too coarse to show
        self.rounded_off = np.zeros(len(lines), bool)  # these are judged by their wide claim
        self.right_when_wide = np.zeros(len(lines), bool)
        self._jitter_mean: Array | None = None
        self._rounding = np.full(len(lines), point.precision.rounding)
        if self.upcast and point.precision.eps < 1e-6:
            # One wrong entry is a small part of a long line. Rounding is told from it later.
            self._rounding[[line.entry is None for line in lines]] /= 16

    def project(self, gradients: Sequence[Gradients]) -> tuple[Array, Array]:
        pairs = np.array([[line.project(each) for line in self.lines] for each in gradients])
        return pairs[..., 0], pairs[..., 1]

    def glance(self, numbers: Array, step: float | None = None) -> None:
        self._measure(numbers, functools.partial(ladder.glance, step=step), ladder.GLANCE_CALLS)

    def climb(self, numbers: Array, goal: float) -> None:
        self._measure(numbers, functools.partial(ladder.climb, goal=goal), ladder.CLIMB_CALLS)

    def settle(self, goal: float) -> None:
        """Measures every line, to a relative error of `goal` where f allows it."""
        self.glance(self.everything)
        found = self.assess()
        scale = np.fmax(found.scale, np.where(found.off, 0, self._claimed_size))
        dense = self.point.weights.all(axis=1)
        settled = np.asarray((found.error < goal * scale)[dense].all(axis=0))
        # One sharp direction covers a leaf, and a climb along a long line is costly.
        long = [n for n in np.flatnonzero(~settled).tolist() if self.lines[n].entry is None]
        first = {self.lines[number].name: number for number in reversed(long)}
        settled[[number for number in long if number not in first.values()]] = True
        self.climb(np.flatnonzero(~settled), goal)

    def assess(self, claimed: Array | None = None) -> Assessment:
        claimed = self.claimed if claimed is None else claimed
        local = self._against(self.local, claimed)
        if local.off.any():
            trend = self._against(self.trend, claimed)
            local = trend.where(local.off & ~trend.off, local)
        # The variation across a measured kink is allowed for already.
        varying = np.maximum(3 * (self.spread - 2 * local.kink), self.hidden_pieces(local))
        loosened = local.tolerance + varying + self.residue + self.unseen
        return dataclasses.replace(local, tolerance=np.where(local.off, loosened, local.tolerance))

    def hidden_pieces(self, found: Assessment) -> Array:
        """How much more the claim varies around the point than f turns along each line.

        Of three tied entries, one that is moved comes first or last, and never in the middle.
        """
        kink = found.turn if self.point.has_ties else found.kink
        hidden: Array = np.maximum(self.spread - 2 * kink, 0)
        return hidden

    def convict(self, numbers: Array) -> int | None:
        """A line among `numbers` whose claim is wrong beyond doubt. None if all can be cleared."""
        while (suspects := self._suspects(numbers)).size:
            worst = suspects[:1]
            for _ in range(2):  # each time with fresh steps
                self.climb(worst, goal=0)
                if not self._suspects(worst).size:
                    break
            else:
                if not self._hidden_by_noise(int(worst[0])):
                    return int(worst[0])
                self.unseen[:, worst] = 2 * np.nan_to_num(self.assess().excess[:, worst], nan=0)
        return None

    def shown_cotangent(self, found: Assessment, number: int) -> int:
        """The simplest cotangent under which a line is off: ones, one output, or a random one."""
        counts = np.count_nonzero(self.point.weights, axis=1)
        off = np.flatnonzero(found.off[:, number])
        if off[0] == 0 and not self.point.channels.pooled:
            return 0
        return int(min(off, key=lambda row: (counts[row], -found.excess[row, number])))

    def jumps_at_point(self, numbers: Array) -> bool:
        """Whether the claims that are off are nothing like those a few ulps away."""
        found = self.assess()
        jump = np.abs(self.claimed - self._jitter_mean) - self.spread / 2
        return bool((jump > found.excess / 2)[:, numbers][found.off[:, numbers]].all())

    def _measure(self, numbers: Array, method: Callable[..., ladder.Reading], calls: int) -> None:
        self.point.subject.budget.expect(calls * len(numbers))
        eps = np.array([self.surface.step_eps(self.lines[number]) for number in numbers])
        for alike in (numbers[eps == each] for each in set(eps)):
            for batch in ladder.batches(alike, self.point.channels.count):
                reading = method(self.surface, [self.lines[n] for n in batch], self.point.random)
                self.local.put(batch, reading.on_tread if self.point.is_probe else reading.local)
                self.trend.put(batch, reading.trend)
                central = reading.table.central @ self.point.weights[:3].T
                for column, number in enumerate(batch):
                    self.curves[number] = reading.table.steps[:, column, 0], central[:, column]

    def _against(self, slopes: Slopes, claimed: Array) -> Assessment:
        weights, precision = self.point.weights, self.point.precision
        unknown = np.isinf(slopes.error)
        measured = weights @ slopes.value.T
        kink = np.abs(weights) @ slopes.kink.T
        turn = np.abs(weights @ slopes.turn.T)
        error = _combined(weights, np.where(unknown, 0, slopes.error))
        error[(weights != 0) @ unknown.T] = np.inf
        scale = np.maximum(_norm(weights, slopes.value), kink)
        finite = np.isfinite(claimed)
        largest = np.where(finite & (self._claimed_size < np.inf), self._claimed_size, 0)
        size = np.fmax(scale, largest)
        tolerance = error + self._rounding * size + 4 * precision.tiny + self.point.negligible
        excess = np.abs(claimed - measured) - kink
        if not finite.all():
            # An infinity is fair where the slope may be infinite, or is too large for the dtype.
            firm = error <= np.maximum(0.03 * scale, precision.eps**0.5)
            firm &= np.abs(measured) + kink < precision.largest / 16
            excess[~finite] = np.inf
            # 0 * inf under a sparse cotangent says nothing that the dense ones do not.
            tolerance[~finite & ~(firm & weights.all(axis=1, keepdims=True))] = np.inf
        return Assessment(measured, error, kink, turn, scale, tolerance, excess)

    def _suspects(self, numbers: Array) -> Array:
        """The lines that are off once the backward's own rounding is allowed for, worst first."""
        found = self.assess()
        if self.upcast and found.off[:, numbers].any():
            self._allow_for_narrow_dtype(numbers[found.off[:, numbers].any(axis=0)], found)
            found = self.assess()
        if self._jitter_mean is None and found.off[:, numbers].any():
            self._allow_for_jitter()
            found = self.assess()
        gaps = np.where(found.off, found.excess, 0)[:, numbers]
        order = np.lexsort(-gaps[::-1])
        suspects: Array = numbers[order][gaps[:, order].any(axis=0)]
        return suspects

    @functools.cached_property
    def _wide_claimed(self) -> Array | None:
        gradients = self.point.gradients_at(self.surface.arrays)
        return None if gradients is None else self.project(gradients)[0]

    def _allow_for_narrow_dtype(self, suspects: Array, found: Assessment) -> None:
        """Clears a backward that is right in float64, and no rougher than f in the real dtype.

        1 - tanh(x)² is 0 in float32 at x = 10, and so is every difference of tanh there.
        """
        wide = self._wide_claimed
        fresh = ~self.right_when_wide[suspects] & np.isfinite(self.claimed[:, suspects]).all(axis=0)
        suspects = suspects[fresh]
        if wide is not None:
            suspects = suspects[~self.assess(wide).off[:, suspects].any(axis=0)]
            self.right_when_wide[suspects] = True
        else:  # the slopes of f in the real dtype have the last word
            wide = found.measured
        allowed = self.point.precision.rounding * np.fmax(found.scale, self._claimed_size)
        f_error = np.abs(self.point.native.values - self.surface.values)
        lengths = np.minimum([line.scale for line in self.lines], 1)
        allowed += found.error + 4 * np.outer(np.abs(self.point.weights) @ f_error, 1 / lengths)
        rough = suspects[(found.excess > allowed)[:, suspects].any(axis=0)]
        if rough.size:
            narrow = Comparison(self.point, [self.lines[n] for n in rough], self.point.native)
            narrow.glance(narrow.everything)
            vague = ~np.isfinite(narrow.assess().tolerance).all(axis=0)
            narrow.climb(np.flatnonzero(vague), self.point.precision.rounding)
            if narrow.convict(narrow.everything) is not None:
                suspects = np.setdiff1d(suspects, rough[narrow.assess().off.any(axis=0)])
        if self._wide_claimed is None:
            self.unseen[:, suspects] = 2 * np.abs(found.excess[:, suspects])
        else:
            self.claimed[:, suspects] = wide[:, suspects]
            self.rounded_off[suspects] = True

    def _allow_for_jitter(self) -> None:
        """Lets a claim be off by as much as it varies among inputs a few ulps away.

        That is its rounding error. It also spans subgradients that no one line reveals, such as
        those of a median of ties. The point itself is not among the samples, so a backward that
        is wrong only there gains nothing.
        """
        point, samples = self.point, []
        for number, reach in enumerate(_JITTER_REACHES * (4 if point.has_ties else 1)):
            signs = point.tie_breaking_signs(in_order=number == 0)
            for distance in np.array([reach, -reach]) * point.precision.eps ** (7 / 8):
                gradients = point.gradients_at(point.displaced(distance, signs))
                if gradients is not None:
                    samples.append(self.project(gradients)[0])
        lowest, highest = _range(samples or [self.claimed])
        self._jitter_mean = (highest + lowest) / 2
        self.spread = np.nan_to_num(highest - lowest)
        for tied in self._ties():
            self.spread[:, tied] = self.spread[:, tied].max(axis=1, keepdims=True)
        # Terms that should cancel leave a residue that, unlike a mistake, is not linear.
        factors = (np.arange(_RESCALINGS) + point.random.random(_RESCALINGS)) / _RESCALINGS + 1
        rescaled = [self.project(point.gradients_scaled(each))[0] / each for each in factors]
        lowest, highest = _range([self._narrow_claimed, *rescaled])
        residue = 3 * np.nan_to_num(highest - lowest)
        # Such terms can also cancel exactly, and swallow a small slope as they do.
        self.residue = np.where(self._narrow_claimed == 0, residue.max(axis=0), residue)

    def _ties(self) -> list[list[int]]:
        groups: dict[float, list[int]] = {}
        for number, line in enumerate(self.lines):
            if line.entry is not None:
                groups.setdefault(float(line.moves[0].leaf.values[line.entry]), []).append(number)
        return [group for group in groups.values() if len(group) > 1]

    def _hidden_by_noise(self, number: int) -> bool:
        """Whether the claim describes a feature too small to show in f, as in 1e20 + sin(x).

        A claim is only refuted if it varies smoothly over the shortest step that could refute it.
        """
        found, line, point = self.assess(), self.lines[number], self.point
        row = int(np.nan_to_num(found.excess / found.tolerance)[:, number].argmax())
        claimed, gap = self.claimed[row, number], found.excess[row, number]
        if self.spread[row, number] - 2 * found.kink[row, number] > gap / 16:
            return True  # a few ulps are enough to change it
        if 1000 * gap * line.scale < np.abs(point.weights[row]) @ self._lost_digits:
            return True  # terms that have cancelled were large enough to swallow it
        assert self._jitter_mean is not None
        beside = self._jitter_mean[row, number]
        if not abs(beside - claimed) < abs(beside - found.measured[row, number]):
            return False  # it is wrong at the point, and only there
        weighed = point.weights[row] != 0
        errors, steps = self.trend.error[number, weighed], self.trend.step[number, weighed]
        noise = np.hypot.reduce(np.abs(point.weights[row, weighed] * errors * steps))
        step = min(2 * noise / gap, steps.max())
        if not step > point.precision.eps * line.scale:
            return False
        # A smooth claim bends with the square of the distance, which extrapolation allows for.
        bends = [
            (self._claimed_around(line, row, step / divisor) - claimed) * divisor**2
            for divisor in np.sqrt([1, 2, 5, 11])  # no wave has a period that divides them all
        ]
        return bool(np.ptp(bends) > gap / 4)

    @functools.cached_property
    def _lost_digits(self) -> Array:
        """How much a few ulps in all inputs change each output, where that is most of its size."""
        pairs = zip(self.point.leaves, self.point.random_signs())
        line = Line([Move(leaf, slice(None), signs * leaf.sizes()) for leaf, signs in pairs], 1.0)
        step = self.surface.step_eps(line) ** (7 / 8)
        noise = np.fmax(*(np.abs(self.surface.change(line, each)) for each in (step, -step)))
        return np.where(16 * noise > self.surface.sizes, noise, 0)

    def _claimed_around(self, line: Line, row: int, step: float) -> float:
        """The mean of the claims a step to either side, of those sides that have one."""
        ends = []
        for arrays in self.point.native.moved(line, step), self.point.native.moved(line, -step):
            gradients = None if arrays is None else self.point.gradients_at(arrays)
            if gradients is not None and np.isfinite(slope := line.project(gradients[row])[0]):
                ends.append(slope)
        return sum(ends) / len(ends) if ends else np.nan


def _range(samples: Sequence[Array]) -> tuple[Array, Array]:
    stack = np.where(np.isfinite(samples), samples, np.nan)
    return np.fmin.reduce(stack), np.fmax.reduce(stack)


def _norm(weights: Array, values: Array) -> Array:
    """The norm of the terms of `weights @ values.T`, without overflow."""
    largest = np.abs(values).max(axis=1, keepdims=True)
    squares = np.square(values / np.where(largest > 0, largest, 1))
    norm: Array = np.sqrt(np.square(weights) @ squares.T) * largest.T
    alone = np.count_nonzero(weights, axis=1) == 1
    norm[alone] = np.abs(weights[alone] @ values.T)  # its square may have underflowed
    return norm


def _combined(weights: Array, errors: Array) -> Array:
    """Errors add in quadrature under random signs. Under one sign they may all pull one way."""
    one_sign = (weights >= 0).all(axis=1, keepdims=True) | (weights <= 0).all(axis=1, keepdims=True)
    return np.where(one_sign, np.abs(weights) @ errors.T, _norm(weights, errors))
