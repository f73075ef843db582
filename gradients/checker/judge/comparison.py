"""Claimed slopes against measured ones. Each is an interval, and a claim is off if they are apart.

The measured interval comes from f alone. The claimed one is as wide as the backward's own rounding,
which running it again shows. Neither depends on the gap between them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.judge.point import Point
from unified_api.gradients.checker.measure import derivatives as ladder
from unified_api.gradients.checker.measure.directions import Line, displaced
from unified_api.gradients.checker.measure.richardson import Slopes

_PAIRS = 6  # of reruns, one to either side
_PAIRS_AT_TIES = 12
_PAIRS_IF_COSTLY = 2
_PAIRS_IF_ROUGH = 32
_WORTH_RERUNS = 64  # a gap within so many times the leaf's rounding counts as rough
_SPREAD_MARGIN = 3  # the point's own rounding can lie outside the range of the reruns
_RESCALING = 1 / 16  # redraws rounding in bfloat16 too, yet adds little for a nonlinear mistake
_LONG_LINE = 16  # one wrong entry is a small part of a long line, so its allowance is cut by this
_TERMS_MARGIN = 4  # independent errors in terms add up to at most so many times their norm
_ROUGHNESS = 4  # times the error of f over a unit step, which its backward may have too
_FIRM = 0.03  # a slope with a smaller relative error is surely finite
_PLACED = 0.03  # of x: a kink that may be further off than this is not known to be at x


class Assessment(NamedTuple):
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
        return Assessment(*(np.where(condition, a, b) for a, b in zip(self, other)))


class Comparison:
    """Some lines through a point. With `narrow`, f and its backward stay in their own dtype."""

    def __init__(self, point: Point, lines: Sequence[Line], narrow: bool = False) -> None:
        self.point, self.lines, self.narrow = point, lines, narrow
        self.everything = np.arange(len(lines))
        self.claimed, self._terms = point.claim.along(lines)
        self.surface = point.native if narrow else point.surface
        self.wide = None if narrow else point.wide_claim
        self.origin = self.surface if self.wide else point.native  # where the backward is rerun
        # What the formula gives, apart from the rounding of a narrow dtype.
        formula = self.wide.along(lines)[0] if self.wide else self.claimed
        self.formula = np.where(np.isfinite(formula + self.claimed), formula, self.claimed)
        self.local = Slopes.unknown(len(lines), point.channels.count)
        self.trend = Slopes.unknown(len(lines), point.channels.count)
        self.curves: dict[int, tuple[Array, Array]] = {}  # steps and central differences
        # The width and the middle of the range of the claims a few ulps away.
        self.spread, self.beside = np.zeros_like(self.claimed), self.formula
        self.undecided = np.zeros(len(lines), bool)
        self.in_double: Array | None = None  # the slopes that a narrow f has when it is widened
        self._reruns: list[Array] = []
        self._is_long = np.array([line.entry is None for line in lines])
        self._rounding = np.full(len(lines), point.precision.rounding)
        if self.wide and not point.precision.is_half:
            self._rounding[self._is_long] /= _LONG_LINE
        self._peers = np.unique([line.name for line in lines], return_inverse=True)[1]

    def glance(self, numbers: Array, step: float | None = None) -> None:
        self._measure(numbers, functools.partial(ladder.glance, step=step), ladder.GLANCE_CALLS)

    def climb(self, numbers: Array, goal: float) -> None:
        self._measure(numbers, functools.partial(ladder.climb, goal=goal), ladder.CLIMB_CALLS)

    def settled(self, numbers: Array | None = None, goal: float = 0) -> Self:
        """Measures those lines, or all, to the point's goal where f allows it."""
        numbers = self.everything if numbers is None else numbers
        goal = max(goal, self.point.goal)
        self.glance(numbers)
        found = self.assess()
        scale = np.fmax(found.scale, np.where(found.off, 0, self._terms))
        sharp: Any = (found.error < goal * scale)[self.point.weights.all(axis=1)].all(axis=0)
        # One sharp direction covers a leaf, and a climb along a long line is costly.
        vague = [n for n in numbers.tolist() if not sharp[n]]
        first = {self.lines[n].name: n for n in reversed(vague) if self.lines[n].entry is None}
        vague = [n for n in vague if self.lines[n].entry is not None or n in first.values()]
        self.climb(np.array(vague, int), goal)
        return self

    def gauge(self) -> None:
        """Learns how rough the backward is, so that a pass can say what would have been excused."""
        if not self._reruns and (self.point.has_ties or not self.wide):
            self._rerun(1)
            size = self._largest(np.nan_to_num(self._terms).max(axis=0, keepdims=True))
            if (_LONG_LINE * _SPREAD_MARGIN * self.spread > self._rounding * size).any():
                self._rerun()

    def assess(self, claimed: Array | None = None) -> Assessment:
        """Under the reading of f that is kinder to each claim. They differ on a staircase."""
        local = self._against(self.local, claimed)
        if not local.off.any():
            return local
        trend = self._against(self.trend, claimed)
        return trend.where(local.off & ~trend.off, local)

    def matched(self) -> Slopes:
        """The local slopes, or the trend along those lines on which the formula misses them."""
        misses: Any = self._against(self.local, self.formula).off.any(axis=0)
        return self.trend.where(misses[:, None], self.local)

    def only_blurred(self) -> Array:
        """Where the claim is off locally, and the trend is too vague to contradict that reading."""
        local, trend = self._against(self.local, None), self._against(self.trend, None)
        blurred: Array = local.off & (np.abs(trend.measured - local.measured) <= trend.tolerance)
        return blurred

    def blind_spot(self, spare: float = 0, *, strict: bool = False) -> Array:
        """The largest error in the formula's slope that is not off, plus `spare` error bars.

        With `strict`, nothing is allowed for rounding, which leaves the error that it may have.
        """

        def room(x: Assessment) -> Array:
            unseen: Array = x.tolerance + np.maximum(x.excess, 0) + spare * np.nan_to_num(x.error)
            return unseen - self._allowance(x.scale) if strict else unseen

        local = self._against(self.local, self.formula)
        trend = self._against(self.trend, self.formula)
        blind = np.maximum(np.where(local.off, 0, room(local)), np.where(trend.off, 0, room(trend)))
        blind = np.where(local.off & trend.off, room(local), blind)
        # Any subgradient is right at a kink, but not beside one that f is too coarse to place.
        kink = self.local.kink
        scales = np.array([[line.scale] for line in self.lines])
        is_vague = self.local.error * self.local.step > _PLACED * scales * kink
        blind += 2 * np.abs(self.point.weights) @ (is_vague * kink).T
        return np.nan_to_num(blind, nan=np.inf, posinf=np.inf)

    def hidden_pieces(self, kink: Array, turn: Array) -> Array:
        """How much more the claim varies around the point than f turns along each line.

        Of three tied entries, one that is moved comes first or last, and never in the middle.
        """
        hidden: Array = np.maximum(self.spread - 2 * (turn if self.point.has_ties else kink), 0)
        return hidden

    def lost_to_rounding(self, numbers: Array) -> tuple[Array, Array]:
        """The lines that are right only in float64, and those of them that lose more than f."""
        found = self.assess(self.claimed)
        allowed = self.point.precision.rounding * np.fmax(found.scale, self._terms)
        # 1 - tanh(x)² is 0 in float32 at x = 10, and so is every difference of tanh there.
        error = np.abs(self.point.weights) @ np.abs(self.point.native.values - self.surface.values)
        allowed += _ROUGHNESS * np.outer(error, 1 / np.minimum([x.scale for x in self.lines], 1))
        # Terms as large as the steepest slope of the leaf may have cancelled within the backward.
        steepest = self._largest(np.nan_to_num(self._terms, posinf=0).max(axis=0, keepdims=True))
        allowed += _ROUGHNESS * self.point.precision.eps * steepest
        rough = found.excess > found.tolerance + allowed
        numbers = numbers[~self.undecided[numbers] & (self.wide is not None)]
        return numbers[found.off[:, numbers].any(axis=0)], numbers[rough[:, numbers].any(axis=0)]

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

    def _against(self, slopes: Slopes, claimed: Array | None) -> Assessment:
        point, weights = self.point, self.point.weights
        unknown = np.isinf(slopes.error)
        measured = weights @ slopes.value.T
        kink = np.abs(weights) @ slopes.kink.T
        turn = np.abs(weights @ slopes.turn.T)
        error = _combined(weights, np.where(unknown, 0, slopes.error))
        error[(weights != 0) @ unknown.T] = np.inf
        scale = np.maximum(_norm(weights, slopes.value), kink)
        terms = np.nan_to_num(self._terms, posinf=0)
        tolerance = error + self._allowance(scale)
        tolerance += point.precision.underflow + point.negligible
        # The variation across a measured kink is allowed for already.
        varying = _SPREAD_MARGIN * (self.spread - 2 * kink)
        tolerance += np.maximum(varying, self.hidden_pieces(kink, turn))
        if self.in_double is not None:  # the backward may lose as much of a slope as f does
            tolerance += np.abs(measured - self.in_double)
        if point.options.tolerance:
            sizes = np.fmax(np.abs(measured), np.where(self._is_long, _TERMS_MARGIN * terms, scale))
            tolerance += point.options.tolerance * self._largest(sizes.max(axis=0, keepdims=True))
        claims = (self.claimed, self.formula) if claimed is None else (claimed, claimed)
        excess = np.minimum(*[np.abs(each - measured) for each in claims]) - kink
        finite = np.isfinite(claims[0])
        if not finite.all():
            # An infinity is fair where the slope may be infinite, or is too large for the dtype.
            firm = error <= np.maximum(_FIRM * scale, point.precision.eps**0.5)
            firm &= np.abs(measured) + kink < point.precision.largest / _TERMS_MARGIN**2
            excess[~finite] = np.inf
            # 0 * inf under a sparse cotangent says nothing that the dense ones do not.
            tolerance[~finite & ~(firm & weights.all(axis=1, keepdims=True))] = np.inf
        return Assessment(measured, error, kink, turn, scale, tolerance, excess)

    def _allowance(self, scale: Array) -> Array:
        """For the rounding of a correct backward in its own dtype."""
        allowance: Array = self._rounding * np.fmax(scale, np.nan_to_num(self._terms, posinf=0))
        return allowance

    def _largest(self, values: Array) -> Array:
        """For each line, the largest among those of its leaf."""
        peaks = np.zeros((self._peers.max() + 1, len(values)))
        np.maximum.at(peaks, self._peers, values.T)
        return peaks[self._peers].T

    def suspects(self, numbers: Array) -> Array:
        """The lines that are off once the backward's own rounding is known, worst first."""
        numbers = numbers[~self.undecided[numbers]]
        found = self.assess()
        if found.off[:, numbers].any() and not (self.wide and self.point.is_costly):
            self._rerun()
            found = self.assess()
            # Rounding that is this large in one entry may just not have struck yet in another.
            rough = found.excess < _WORTH_RERUNS * self._largest(self.spread).max(axis=0)
            if (found.off & rough)[:, numbers].any() and not self.point.is_costly:
                self._rerun(_PAIRS_IF_ROUGH)
                found = self.assess()
        gaps = np.where(found.off, found.excess, 0)[:, numbers]
        order = np.lexsort(-gaps[::-1])
        suspects: Array = numbers[order][gaps[:, order].any(axis=0)]
        return suspects

    def claimed_at(self, arrays: Sequence[Array] | None, lines: Sequence[Line]) -> Array:
        """The formula's slopes there, with its rounding drawn afresh. NaN if it has none."""
        factor = 1 + self.point.random.uniform(-_RESCALING, _RESCALING)
        claim = arrays and self.point.claim_at(arrays, bool(self.wide), factor)
        return claim.along(lines)[0] if claim else np.full((len(self.claimed), len(lines)), np.nan)

    def _rerun(self, pairs: int | None = None) -> None:
        """Finds how the claim varies among inputs a few ulps away, and with rescaled cotangents.

        That is its rounding error. It also spans subgradients that no one line reveals, such as
        those of a median of ties. The point itself is not among the samples, so a backward that
        is wrong only there gains nothing.
        """
        point, origin = self.point, self.origin
        usual = _PAIRS_IF_COSTLY if point.is_costly else _PAIRS
        pairs = pairs or (_PAIRS_AT_TIES if point.has_ties else usual)
        if len(self._reruns) >= 2 * pairs:
            return
        for number in range(len(self._reruns) // 2, pairs):
            # Unequal, or all could be one period of a fast wave.
            distance = origin.precision.few_ulps * (point.random.uniform(0.7, 1.4) if number else 1)
            signs = point.signs(in_order=number == 0)
            for side in distance, -distance:
                arrays = displaced(origin.arrays, point.leaves, side, signs)
                self._reruns.append(self.claimed_at(arrays, self.lines))
        samples = np.where(np.isfinite(self._reruns), self._reruns, np.nan)
        lowest, highest = np.fmin.reduce(samples), np.fmax.reduce(samples)
        self.beside, self.spread = (highest + lowest) / 2, np.nan_to_num(highest - lowest)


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
