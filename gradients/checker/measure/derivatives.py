"""Chooses the steps: three rungs for a glance, a whole geometric ladder for a climb."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.measure.directions import Line
from unified_api.gradients.checker.measure.local_function import Surface
from unified_api.gradients.checker.measure.richardson import Slopes, Table

GLANCE_CALLS = 6
CLIMB_CALLS = 50  # about

_CELLS_PER_RUNG = 4096  # lines times channels, which bounds the memory of a table
_FEWEST_RUNGS = 5  # two more than one extrapolated reading takes
_RUNGS_PER_STAGE = 4
_FIRST_TOP = 0.3  # of x: up to here a step keeps its sign
_FARTHEST = 2.0**24  # times x, for an f that is linear far out under a large constant
_HOPELESS = 1e-4, 1e-6  # the errors, relative and absolute, above which it is worth going so far
_NUDGES = 3
_SAME_TREAD = 0.02  # of a jump's height: how closely the slopes on its two sides must agree
_CLEAR_TREND = 20  # error bars by which a flight rises, if it is more than the teeth of a saw
_MANY_CHANNELS = 16  # enough for a median
_CANCELLED_REACH = 8  # times x: how far away the size of terms that cancel is looked for
_MOST_CANCELLED = 2.0**30  # times f, beyond which f is taken to grow and not to cancel

# A staircase in f is rounding if its treads are narrower than this, relative to x: float32 inside
# float64, or a solver's tolerance. Treads wider than those of bfloat16 are meant, as in `floor`.
# In between it could be either, and both readings are offered.
_ROUNDING_TREAD = 2.0**-19
_INTENDED_TREAD = 2.0**-5.5


@dataclasses.dataclass(frozen=True)
class Reading:
    """The slopes along some lines. A claim may match either `local` or `trend`.

    They differ on a staircase, where `on_tread` is the slope of one tread and `trend` that of the
    whole flight. `local` is the former, unless the stairs are fine enough to be rounding.
    """

    on_tread: Slopes
    local: Slopes
    trend: Slopes
    table: Table


def batches(lines: Array, channels: int) -> Iterator[Array]:
    """Splits line numbers into groups whose tables are small."""
    size = max(_CELLS_PER_RUNG // channels, 1)
    return (lines[start : start + size] for start in range(0, len(lines), size))


def glance(
    surface: Surface, lines: Sequence[Line], random: np.random.Generator, step: float | None = None
) -> Reading:
    """Slopes from three rungs where a well-behaved f is best measured, or from `step` upwards.

    The error bar can be too narrow, which is safe: that only calls for a climb.
    """
    ladder = _Ladder(surface, lines, skip_flat=True)
    # The cube root balances rounding against the truncation of a central difference.
    start = max(ladder.eps, surface.output_eps) ** (1 / 3) * random.uniform(0.5, 0.7)
    lowest = ladder.scales * start if step is None else np.full(len(lines), step)
    ladder.add(lowest * ladder.ratio ** np.arange(3)[:, None], np.ones(len(lines), bool))
    table = ladder.table()
    slopes = table.read(surface.rounding)
    # An output may stay put by cancellation, and no climb could then do better than this.
    hidden = (slopes.value == 0) * surface.output_eps / ladder.ordinary
    return Reading(slopes, slopes, dataclasses.replace(slopes, error=slopes.error + hidden), table)


def climb(
    surface: Surface, lines: Sequence[Line], random: np.random.Generator, goal: float
) -> Reading:
    """Slopes from steps of one ulp upwards, until their relative error is below `goal`.

    A goal of zero takes every rung.
    """
    ladder = _Ladder(surface, lines, skip_flat=goal > 0)
    lowest = ladder.eps * random.uniform(1, 1.5)  # so that no two climbs share a step
    count = max(int(np.log(_FIRST_TOP / lowest) / np.log(ladder.ratio)) + 1, _FEWEST_RUNGS)
    rising = np.ones(len(lines), bool)
    ladder.add(ladder.scales * lowest * ladder.ratio ** np.arange(count)[:, None], rising)
    while True:
        reading = ladder.read()
        rising &= ladder.worth_rising(reading, goal)
        if not rising.any():
            return reading
        stage = ladder.ratio ** np.arange(1, _RUNGS_PER_STAGE + 1)[:, None]
        ladder.add(ladder.steps[-1, :, 0] * stage, rising)


class _Ladder:
    def __init__(self, surface: Surface, lines: Sequence[Line], skip_flat: bool) -> None:
        self.surface, self.lines, self.skip_flat = surface, lines, skip_flat
        self.eps = max(surface.step_eps(line) for line in lines)
        # About twenty rungs span float64. An irrational ratio cannot lock on to a period of f.
        self.ratio = 1.3 - np.log2(self.eps) / 12.9
        # A stair this many times the noise stands out from a smooth rise. Lower ones pass as noise.
        self.window = 4 * self.ratio**3
        self.scales = np.array([line.scale for line in lines])
        # A tiny x often sits in a function of ordinary scale, so steps may have to grow to that.
        self.ordinary = np.maximum(self.scales, 1)[:, None]
        self.steps = np.empty((0, len(lines), 1))
        self.forward = self.backward = np.empty((0, len(lines), surface.channels.count))
        self._ends: dict[tuple[int, int], list[tuple[Any, Any]]] = {}  # steps and rises

    def add(self, wanted: Array, active: Array) -> None:
        columns = [line.realised(x, self.surface.arrays) for line, x in zip(self.lines, wanted.T)]
        steps = np.stack(columns, axis=1)
        forward, backward = np.full((2, *steps.shape, self.forward.shape[2]), np.nan)
        for number in np.flatnonzero(active).tolist():
            line = self.lines[number]
            for rung in reversed(range(len(steps))):
                step = float(steps[rung, number])
                forward[rung, number] = self.surface.change(line, step)
                backward[rung, number] = self.surface.change(line, -step)
                moves = forward[rung, number].any() or backward[rung, number].any()
                if self.skip_flat and not moves:  # then smaller steps will not move f either
                    forward[:rung, number] = backward[:rung, number] = 0
                    break
        self.steps = np.concatenate([self.steps, steps[..., None]])
        self.forward = np.concatenate([self.forward, forward])
        self.backward = np.concatenate([self.backward, backward])

    def table(self) -> Table:
        return Table(self.steps, self.forward, self.backward, self.surface.output_eps)

    def read(self) -> Reading:
        """Reads the table at the noise of its lowest rungs, and again at that of any stairs."""
        table, surface, scales = self.table(), self.surface, self.scales[:, None]
        noise = np.maximum(table.lowest_noise(), surface.rounding)
        stairs = self._stairs(table, noise)
        near = table.raised_noise(noise, self.window)
        far = table.raised_noise(np.maximum(near, stairs), self.window)
        on_tread, flight = table.read(noise), table.read(far)
        incline = np.abs(flight.value - on_tread.value)
        height = np.where(stairs > 0, stairs / 2, far)  # both sides may have met a stair
        tread = height / (incline + flight.error)

        # However fine they are, the stairs of `floor` and the teeth of `remainder` are meant.
        whole_numbers = (far >= 0.5) & (surface.values % 1 == 0)
        meant = whole_numbers | (np.abs(flight.value) < _CLEAR_TREND * flight.error)
        stepped = (table.flat() | (stairs > 0)) & (incline > flight.error)
        local = flight.where(stepped & ~meant & (tread < _ROUNDING_TREAD * scales), on_tread)

        widest = _INTENDED_TREAD * self.ordinary
        may_be_rounding = (tread < widest) | (table.bend(on_tread, widest) > 3 * stairs)
        coarse = self._shared(np.where(may_be_rounding, far, near))
        trend = table.read(2 * np.maximum(coarse, self._hidden_rounding(table, local)))
        # Floating-point stairs grow with x, so longer steps do not even them out.
        grain = np.minimum(np.where(stairs > 0, 2 * tread / scales, 0), _INTENDED_TREAD)
        blur = np.nan_to_num(grain * np.abs(trend.value - on_tread.value))
        # A kink that only the longer steps reach is elsewhere, unless stairs hide it from the rest.
        trend = local.where((trend.kink > 0) & (local.kink == 0) & (stairs == 0), trend)
        turn = np.where(local.kink > 0, trend.turn, 0)
        error = trend.error + blur + trend.kink - np.abs(turn)
        trend = dataclasses.replace(trend, error=error, turn=turn)

        unknown = Slopes.unknown(*noise.shape)
        singular = table.singular(surface.sizes)
        on_tread, local, trend = (unknown.where(singular, s) for s in (on_tread, local, trend))
        return Reading(unknown.where(self._off_tread(table), on_tread), local, trend, table)

    def worth_rising(self, reading: Reading, goal: float) -> Array:
        """The lines that larger steps could still improve."""
        trend, top = reading.trend, self.steps[-1]
        known = np.isfinite(trend.error)
        size = (np.abs(trend.value) + trend.kink).max(axis=1, keepdims=True)
        vague = known & (trend.error >= goal * size)
        improving = known & (trend.step >= self.steps[-_RUNGS_PER_STAGE])
        relative, absolute = _HOPELESS
        hopeless = (trend.error > relative * size) & (trend.error * self.ordinary > absolute)
        rising: Array = np.where(
            top < self.ordinary, vague, improving & hopeless & (top < _FARTHEST * self.ordinary)
        ).any(axis=1)
        return rising

    def _off_tread(self, table: Table) -> Array:
        """Where even the lowest rungs cross a stair that is meant, so that no tread is measured.

        What then passes for noise is a step between whole numbers, or all that f ever moves.
        """
        rounding, near = self.surface.rounding, table.lowest_reach()
        rises = np.nan_to_num(np.concatenate([table.forward, table.backward]))
        counts = (near > 0) & (rises % 1 == 0).all(axis=0) & (rounding < 0.25)
        teeth = 4 * near > table.reach(self.scales[:, None])
        teeth &= near > self.window * np.maximum(rounding, self.eps * self.ordinary)
        crossed: Array = counts | teeth
        return crossed

    def _shared(self, noise: Array) -> Array:
        """Among many outputs, a few will hide the coarse rounding that most of them show."""
        if self.surface.channels.count < _MANY_CHANNELS:
            return noise
        ulps = np.median(noise / self.surface.rounding, axis=1, keepdims=True)
        coarse = np.where(ulps > self.window, ulps, 0)
        shared: Array = np.fmax(noise, coarse * self.surface.rounding)
        return shared

    def _hidden_rounding(self, table: Table, slopes: Slopes) -> Array:
        """Rounding within f that need not show as scatter.

        An intermediate value as large as x can round the same way on every rung. And an output
        can stay put by cancellation: tanh(x) - 1 is exactly 0 all around x = 25.
        """
        of_input = self.eps * self.scales[:, None] * np.abs(slopes.value) / 2
        reach, sizes = table.reach(_CANCELLED_REACH * self.ordinary), self.surface.sizes
        # What has cancelled to nothing may have been as large as the outputs beside it.
        reach = np.where(sizes == 0, reach.max(axis=1, keepdims=True), reach)
        reach = np.clip(reach, 1, _MOST_CANCELLED * (sizes + 1))
        stuck = table.flat() & (np.abs(slopes.value) < _CLEAR_TREND * slopes.error)
        hidden: Array = np.fmax(of_input, stuck * self.surface.output_eps * reach)
        return hidden

    def _stairs(self, table: Table, noise: Array) -> Array:
        """The height of the jumps near x.

        Beyond a kink f has another slope. Beyond a jump it has the old one, and yet has moved.
        """
        breaks = table.departures(noise)
        breaks *= self.steps < self.ratio * _INTENDED_TREAD * self.ordinary
        heights = np.zeros_like(noise)
        fraction = 3 / self.window
        for rung, number in np.argwhere(breaks.any(axis=2)):
            size = breaks[rung, number]
            blur = np.minimum(_SAME_TREAD + 2 * noise[number] / (fraction * size), 0.5)
            for nudge in range(_NUDGES):  # one can happen to cross the next stair
                slope = self._tread(rung, number, fraction, nudge)
                turn = np.abs(slope - table.central[rung - 1, number])
                turn *= self.steps[rung, number] / size
                heights[number] = np.maximum(heights[number], 2 * size * (turn < blur))
                size = np.where(turn > 2, size, 0)
                if not size.any():
                    break
        return heights

    def _tread(self, rung: int, number: int, fraction: float, nudge: int) -> Array:
        """The mean of the slopes at the two ends of a rung, over one of several nudges outwards.

        A nudge inwards could cross back over a kink, and find the old slope that marks a jump.
        """
        line, steps = self.lines[number], self.steps[:, number, 0]
        first = steps[rung], self.forward[rung, number] - self.backward[rung, number]
        ends = self._ends.setdefault((rung, number), [first])
        if len(ends) < nudge + 2:
            wanted = ends[-1][0] + max(steps[rung] * fraction, steps[0])
            step = float(line.realised(np.array(wanted), self.surface.arrays))
            ends.append((step, self.surface.change(line, step) - self.surface.change(line, -step)))
        (inner, inner_rise), (outer, outer_rise) = ends[nudge : nudge + 2]
        slope: Array = (outer_rise - inner_rise) / (2 * (outer - inner))
        return slope
