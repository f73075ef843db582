"""What every backward owes its callers. None of it needs a finite difference."""

from collections.abc import Iterator, Sequence

import numpy as np

from unified_api.gradients.checker.point import Gradients, Point, random_like
from unified_api.gradients.checker.precision import coarsest, widen
from unified_api.gradients.checker.report import Finding
from unified_api.gradients.checker.subject import Array, BrokenContract


def same_values(first: Sequence[Array], second: Sequence[Array], ulps: float = 64) -> bool:
    """Whether two results differ by no more than a change in the order of a sum could make."""
    allowed = ulps * coarsest(first).eps
    return len(first) == len(second) and all(
        a.shape == b.shape
        and np.abs(widen(a) - widen(b)).max(initial=0) <= allowed * np.abs(widen(a)).max(initial=0)
        for a, b in zip(first, second)
    )


def breaches(point: Point) -> Iterator[Finding]:
    """The ways in which the backward at `point` breaks the contract."""
    order = point.subject.order
    if _value_differs(point):
        yield Finding("", "f returns other values while it is being differentiated", order=order)
    seeds = random_like(point.outputs, point.random)
    reference = point.backward(seeds)
    for name in _differing(point, reference, point.backward(seeds)):
        problem = "the backward gives another result when it is called again"
        yield Finding(name, problem, diagnosis="it is random, or spoils what it saved", order=order)
        return
    yield from _linearity(point, seeds, reference)
    yield from _layouts(point, seeds, reference)


def _value_differs(point: Point) -> bool:
    # A fused forward may round differently, all the more where its terms cancel.
    allowed = max(point.precision.eps**0.5, 8 * point.precision.eps)
    rounding = 64 * point.precision.eps * max(leaf.typical for leaf in point.leaves)
    return any(
        a.shape != b.shape
        or not np.abs(widen(a) - widen(b)).max(initial=0)
        <= allowed * np.abs(widen(a)).max(initial=0) + (rounding if point.subject.order > 1 else 0)
        for a, b in zip(point.outputs, point.backward.outputs)
    )


def _linearity(point: Point, seeds: Sequence[Array], reference: Gradients) -> Iterator[Finding]:
    # Scaling by a power of two is exact, so rounding in the backward scales along.
    huge = 2.0 ** min(np.floor(np.log2(point.precision.largest) / 4), 40)
    for factor, label in (-1.0, "negated"), (0.0, "zero"), (huge, f"{huge:.0e} times as large"):
        found = point.backward([(widen(seed) * factor).astype(seed.dtype) for seed in seeds])
        if factor:
            expected = reference
            found = [widen(gradient) / factor for gradient in found]
            if factor == huge:  # it may overflow
                found = [np.where(np.isfinite(a), a, b) for a, b in zip(found, expected)]
        else:
            expected = [0 * gradient for gradient in reference]
        for name in _differing(point, expected, found):
            slot = [leaf.name for leaf in point.leaves].index(name)
            ignored = factor == -1 and np.array_equal(found[slot], -reference[slot])
            diagnosis = "the cotangent, or its sign, is ignored" if ignored else None
            yield Finding(
                name,
                f"the backward is not linear in its cotangent: it is wrong when that is {label}",
                diagnosis="the cotangent is clipped or normalized" if factor > 1 else diagnosis,
                order=point.subject.order,
            )
            return


def _layouts(point: Point, seeds: Sequence[Array], reference: Gradients) -> Iterator[Finding]:
    """The cotangents that a transpose, a slice or a sum further on would send back."""
    if all(seed.size <= 1 for seed in seeds):
        return
    trials = {"strided": ([_strided(seed) for seed in seeds], reference)}
    if any(seed.ndim > 1 for seed in seeds):
        trials["transposed"] = [np.array(seed, order="F") for seed in seeds], reference
    constants = [_constant(seed) for seed in seeds]
    trials["broadcast (stride 0)"] = constants, point.backward(constants)
    for label, (cotangents, expected) in trials.items():
        problem = f"the backward goes wrong when its cotangent is {label} in memory"
        diagnosis = "it assumes a contiguous cotangent"
        try:
            found = point.backward(cotangents, as_they_are=True)
        except BrokenContract as error:
            yield Finding("", f"{problem}: {error}", diagnosis=diagnosis, order=point.subject.order)
            return
        for name in _differing(point, expected, found, beside=reference):
            yield Finding(name, problem, diagnosis=diagnosis, order=point.subject.order)
            return


def _differing(
    point: Point, expected: Gradients, found: Gradients, beside: Gradients | None = None
) -> Iterator[str]:
    """The leaves in which two gradients differ grossly. Finer errors are for the slopes to find."""
    eps = point.precision.eps
    size = float(point.native.sizes.max(initial=0))
    underflow = point.precision.tiny / eps**0.5  # it can strike before a large factor does
    for leaf, ours, theirs in zip(point.leaves, expected, found):
        if np.array_equal(ours, theirs):
            continue
        finite = np.isfinite(ours)
        ours, theirs = widen(ours[finite]), widen(theirs[finite])
        others = np.nan_to_num(widen((beside or expected)[leaf.slot]), posinf=0, neginf=0)
        largest = max(np.abs(ours).max(initial=0), np.abs(others).max(initial=0))
        # The second term is for a gradient that is all rounding error, since it should be zero.
        allowed = max(1e-3, 16 * eps) * largest + 16 * eps * size / leaf.typical
        if not np.abs(ours - theirs).max(initial=0) <= allowed + underflow:
            yield leaf.name


def _strided(array: Array) -> Array:
    """The same values, with a gap after each."""
    spaced = np.full((*array.shape, 2), 3, array.dtype)
    spaced[..., 0] = array
    return spaced[..., 0]


def _constant(array: Array) -> Array:
    """One value seen at every index. A backward that ignores strides finds others behind it."""
    memory = np.full(array.size + 1, 3, array.dtype)
    memory[0] = 0.75
    return np.lib.stride_tricks.as_strided(memory, array.shape, (0,) * array.ndim)
