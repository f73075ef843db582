"""What every backward owes its callers. None of it needs a finite difference."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from unified_api.gradients.checker.engines.layouts import FILLER, LAYOUTS, copy_like
from unified_api.gradients.checker.engines.precision import Array, largest, widen
from unified_api.gradients.checker.engines.subject import BrokenContract, NotDifferentiable, Subject
from unified_api.gradients.checker.judge.claimed import Backward
from unified_api.gradients.checker.judge.point import GROSS_ERROR, Point
from unified_api.gradients.checker.measure.directions import Leaf, coordinates
from unified_api.gradients.checker.measure.outputs import random_like
from unified_api.gradients.checker.report import Finding

_HUGE = 2.0**40  # a cotangent beyond any limit at which one is clipped
_ULPS = 16  # by which two runs may differ, through the order of their sums
_MOST_SUBSETS = 8
_SHAKES = 8  # since one can leave an output that is all rounding error as it was


def breaches(point: Point) -> Iterator[Finding]:
    """The ways in which the backward at `point` breaks the contract."""
    backward = Backward(point.subject, point.arrays, point.leaves)
    yield from _unlike_plain_call(point, backward.outputs)
    seeds = random_like(point.outputs, point.random)
    expected = backward(seeds)
    for leaf in _differing(point, expected, backward(seeds)):
        problem = "the backward gives another result when it is called again"
        yield Finding(leaf.name, problem, diagnosis="it is random, or spoils what it saved")
        return
    yield from _linearity(point, backward, seeds, expected)
    yield from _cotangent_layouts(point, backward, seeds, expected)


def other_values(point: Point) -> Iterator[Finding]:
    """A finding if the rule computes another function than f, as a `custom_jvp` can."""
    if not point.claim.outputs:  # a forward rule has not run yet if no input is small
        point.claim.along(coordinates(next(leaf for leaf in point.leaves if leaf.size), [0]))
    return _unlike_plain_call(point, point.claim.outputs)


def _unlike_plain_call(point: Point, outputs: Sequence[Array]) -> Iterator[Finding]:
    if not same_values(point, outputs):
        yield Finding("", "f returns other values while it is being differentiated")


def unlike_reference(point: Point) -> Iterator[Finding]:
    """The outputs whose values differ from the reference's by more than rounding explains."""
    if not point.subject.reference:
        return
    trusted, names = point.surface, point.subject.output_names
    relative = point.precision.rounding + point.options.tolerance
    shaken = trusted.shaken(point.precision.eps, point.random)
    for name, found, due, shake in zip(names, point.outputs, trusted.outputs, shaken):
        if found.shape != due.shape:
            problem = f"{name} has shape {found.shape}, but the reference's has {due.shape}"
            yield Finding("", problem)
        elif found.size:
            allowed = relative * (np.abs(due) + np.abs(due).mean()) + shake + shake.mean()
            gap = np.abs(widen(found) - due)
            excess = np.nan_to_num(gap - allowed - point.precision.tiny, nan=np.inf)
            if excess.max() > 0:
                index = tuple(map(int, np.unravel_index(excess.argmax(), found.shape)))
                values = f"{widen(found)[index]:.9g}, but the reference gives {due[index]:.9g}"
                yield Finding("", f"the value of {name}{list(index) or ''} is {values}", index)


def variations(point: Point) -> Iterator[tuple[str, Finding]]:
    """The same gradient, asked for in other ways. Each fault comes with a name for its way."""
    subject = point.subject
    seeds = random_like(point.outputs, point.random)
    backward = Backward(subject, point.arrays, point.leaves)
    expected = backward(seeds)
    ways = []
    for label, laid_out in other_layouts(point):
        try:
            outputs = laid_out.evaluate(point.arrays)
        except Exception:  # f may refuse a layout
            continue
        if same_values(point, outputs):
            ways.append((label, laid_out, seeds, expected))
        elif not subject.engine.draws_by_layout:
            problem = "f returns other values for the same inputs in this layout"
            diagnosis = "the forward ignores strides: it assumes one layout, such as contiguous"
            yield label, Finding("", problem, diagnosis=diagnosis)
            return
    if subject.engine.records and len(point.leaves) > 1:
        for leaf in point.leaves[:_MOST_SUBSETS]:
            alone = subject.only([leaf.position])
            ways.append((f"only {leaf.name} needs a gradient", alone, seeds, expected))
    if subject.engine.records and len(seeds) > 1:
        for n, name in enumerate(subject.output_names[:_MOST_SUBSETS]):
            alone = dataclasses.replace(subject, function=lambda xs, n=n: [subject.function(xs)[n]])  # type: ignore[misc]
            zeros = [seed if seed is seeds[n] else np.zeros_like(seed) for seed in seeds]
            ways.append((f"only {name} has a cotangent", alone, [seeds[n]], backward(zeros)))
    for label, varied, cotangents, due in ways:
        leaves = [leaf for leaf in point.leaves if leaf.position in varied.checked]
        try:
            found = Backward(varied, point.arrays, leaves)(cotangents)
            for leaf in _differing(point, due, found, leaves):
                yield label, Finding(leaf.name, "the gradient is not what it is otherwise")
        except BrokenContract as error:
            yield label, Finding(error.argument, str(error))
        except NotDifferentiable:
            continue


def other_layouts(point: Point) -> Iterator[tuple[str, Subject]]:
    """The subject with its inputs in each layout, if f can tell them apart, and a name for it."""
    if point.subject.engine.has_layouts and any(array.size > 1 for array in point.arrays):
        for layout in LAYOUTS:
            yield f"{layout} inputs", dataclasses.replace(point.subject, layout=layout)


def same_values(point: Point, outputs: Sequence[Array]) -> bool:
    """Whether these are the point's outputs, as another order of f's sums might give them."""
    if [y.shape for y in outputs] != [y.shape for y in point.outputs]:
        return False
    # A fused forward may lose half its digits, and all where its terms cancel.
    eps = point.precision.eps
    typical = max(leaf.typical for leaf in point.leaves)
    cancelled = 4 * _ULPS * eps * typical if point.subject.order > 1 else 0
    gaps = np.array([_peak(widen(a) - widen(b)) for a, b in zip(point.outputs, outputs)])
    allowed = np.array([eps**0.5 * largest(widen(y)) for y in point.outputs])
    allowed += cancelled + point.negligible + point.precision.tiny
    if (gaps <= allowed).all():
        return True
    for _ in range(_SHAKES):
        with contextlib.suppress(Exception):  # a shake may leave the domain of f
            shaken = np.array([largest(y) for y in point.native.shaken(eps, point.random)])
            if (gaps <= allowed + shaken).all():
                return True
    return False


def _peak(values: Array) -> float:
    return float(np.abs(values).max(initial=0))


def _linearity(
    point: Point, backward: Backward, seeds: Sequence[Array], expected: Sequence[Array]
) -> Iterator[Finding]:
    def times(factor: float) -> list[Array]:
        return backward([(widen(seed) * factor).astype(seed.dtype) for seed in seeds])

    problem = "the backward is not linear in its cotangent: it is wrong when that is"
    negated = times(-1)
    for leaf in _differing(point, expected, [-each for each in negated]):
        ignored = np.array_equal(negated[leaf.slot], expected[leaf.slot])
        diagnosis = "the cotangent, or its sign, is ignored" if ignored else None
        yield Finding(leaf.name, f"{problem} negated", diagnosis=diagnosis)
        return
    for leaf in _differing(point, [0 * each for each in expected], times(0)):
        yield Finding(leaf.name, f"{problem} zero")
        return
    # A huge cotangent may overflow, lose digits or be refused. Only a clipped one stops mattering.
    huge = min(_HUGE, 2.0 ** np.floor(np.log2(point.precision.largest) / 4))
    try:
        first = times(huge)
        shrunk = [
            np.where(np.isfinite(a), a / np.float32(huge), b) for a, b in zip(first, expected)
        ]
        suspects = list(_differing(point, expected, shrunk))
        second = times(2 * huge) if suspects else first
    except BrokenContract:
        return
    for leaf in suspects:
        a, b = widen(first[leaf.slot]), widen(second[leaf.slot])
        due = huge * largest(widen(expected[leaf.slot]))
        if largest(b - a) < largest(a) / 2 and largest(a) < due:
            diagnosis = "the cotangent is clipped or normalized"
            yield Finding(leaf.name, f"{problem} {huge:.0e} times as large", diagnosis=diagnosis)
            return


def _cotangent_layouts(
    point: Point, backward: Backward, seeds: Sequence[Array], expected: Sequence[Array]
) -> Iterator[Finding]:
    """The cotangents that a transpose, a slice or a sum further on would send back."""
    if all(seed.size <= 1 for seed in seeds):
        return
    names = ["strided", "transposed"] if any(seed.ndim > 1 for seed in seeds) else ["strided"]
    trials = {name: ([copy_like(seed, seed, name) for seed in seeds], expected) for name in names}
    constants = [_broadcast(seed) for seed in seeds]
    trials["broadcast (stride 0)"] = constants, backward(constants)
    for label, (cotangents, due) in trials.items():
        problem = f"the backward goes wrong when its cotangent is {label} in memory"
        diagnosis = "it assumes a contiguous cotangent"
        try:
            found = backward(cotangents, as_they_are=True)
        except BrokenContract as error:
            yield Finding("", f"{problem}: {error}", diagnosis=diagnosis)
            return
        for leaf in _differing(point, due, found, beside=expected):
            yield Finding(leaf.name, problem, diagnosis=diagnosis)
            return


def _differing(
    point: Point,
    expected: Sequence[Array],
    found: Sequence[Array],
    leaves: Sequence[Leaf] = (),
    beside: Sequence[Array] = (),
) -> Iterator[Leaf]:
    """The leaves in which two gradients differ grossly. Finer errors are for the slopes to find."""
    eps, size = point.precision.eps, float(point.native.sizes.max(initial=0))
    relative = max(GROSS_ERROR, _ULPS * eps, point.options.tolerance)
    for leaf, theirs in zip(leaves or point.leaves, found):
        ours = expected[leaf.slot]
        if np.array_equal(ours, theirs):
            continue
        finite = np.isfinite(ours)
        ours, theirs = widen(ours[finite]), widen(theirs[finite])
        peak = max(largest(ours), largest(widen((beside or expected)[leaf.slot])))
        # The second term is for a gradient that is all rounding error, since it should be zero.
        allowed = relative * peak + _ULPS * eps * size / leaf.typical + point.precision.underflow
        if not np.abs(ours - theirs).max(initial=0) <= allowed:
            yield leaf


def _broadcast(array: Array) -> Array:
    """One value seen at every index. A backward that ignores strides finds others behind it."""
    memory = np.full(array.size + 1, FILLER, array.dtype)
    memory[0] = FILLER / 4
    return np.lib.stride_tricks.as_strided(memory, array.shape, (0,) * array.ndim)
