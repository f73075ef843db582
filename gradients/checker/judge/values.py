"""Checks the values that f returns: while it is being differentiated, and against a reference.

A rule that computes other values than f does, as a `custom_jvp` can, is differentiating another
function, however right its derivatives look.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import Array, largest, widen
from unified_api.gradients.checker.judge.point import Point
from unified_api.gradients.checker.measure.directions import coordinate_directions
from unified_api.gradients.checker.report import Finding

# At second order f is a gradient, whose terms may cancel. They leave this many units in the last
# place of a typical input.
_CANCELLATION_ULPS = 64
_SENSITIVITY_TRIES = 8  # one perturbation can leave an output that is all rounding error unchanged


def check_values_of_claim(point: Point) -> Iterator[Finding]:
    """Yield a finding if the rule under test computed other values of f than a plain call does."""
    if not point.claim.outputs:  # a forward-mode rule has not run yet if no input is small
        leaf = next(leaf for leaf in point.leaves if leaf.size)
        point.claim.along(coordinate_directions(leaf, [0]))
    return check_differentiated_values(point, point.claim.outputs)


def check_differentiated_values(point: Point, outputs: Sequence[Array]) -> Iterator[Finding]:
    """Yield a finding if `outputs`, from a differentiated call, are not those of a plain call."""
    if not matches_outputs(point, outputs):
        yield Finding("", "f returns other values while it is being differentiated")


def check_against_reference(point: Point) -> Iterator[Finding]:
    """Yield a finding for each output that differs from the reference's by more than rounding."""
    if not point.subject.reference:
        return
    reference = point.accurate_f
    relative = point.precision.rounding + point.options.tolerance
    sensitivities = reference.sensitivity_to_rounding(point.precision.eps, point.random)
    outputs = zip(point.subject.output_names, point.outputs, reference.outputs, sensitivities)
    for name, actual, expected, sensitivity in outputs:
        if actual.shape != expected.shape:
            problem = f"{name} has shape {actual.shape}, but the reference's has {expected.shape}"
            yield Finding("", problem)
            continue
        if not actual.size:
            continue
        # The means allow for entries that are small only because their terms cancel.
        magnitude = np.abs(expected) + np.abs(expected).mean()
        allowed = relative * magnitude + sensitivity + sensitivity.mean()
        gap = np.abs(widen(actual) - expected)
        excess = np.nan_to_num(gap - allowed - point.precision.tiny, nan=np.inf)
        if excess.max() > 0:
            index = tuple(map(int, np.unravel_index(excess.argmax(), actual.shape)))
            values = f"{widen(actual)[index]:.9g}, but the reference gives {expected[index]:.9g}"
            yield Finding("", f"the value of {name}{list(index) or ''} is {values}", index)


def matches_outputs(point: Point, outputs: Sequence[Array]) -> bool:
    """Return whether `outputs` are those of `point`, up to another order of f's arithmetic."""
    if [y.shape for y in outputs] != [y.shape for y in point.outputs]:
        return False
    eps = point.precision.eps
    differences = [widen(a) - widen(b) for a, b in zip(point.outputs, outputs)]
    gaps = np.array([float(np.abs(each).max(initial=0)) for each in differences])
    # A fused forward may lose half of its digits.
    allowed = np.array([eps**0.5 * largest(widen(y)) for y in point.outputs])
    cancelled = 0.0
    if point.subject.order > 1:
        cancelled = _CANCELLATION_ULPS * eps * max(leaf.typical_magnitude for leaf in point.leaves)
    allowed += cancelled + point.negligible_error + point.precision.tiny
    if (gaps <= allowed).all():
        return True
    # Where f is ill-conditioned, it may lose all of its digits.
    for _ in range(_SENSITIVITY_TRIES):
        with contextlib.suppress(Exception):  # a perturbation may leave the domain of f
            sensitivities = point.f.sensitivity_to_rounding(eps, point.random)
            if (gaps <= allowed + np.array([largest(each) for each in sensitivities])).all():
                return True
    return False
