"""Checks the *contract*: what any backward must do, whichever function it belongs to.

It must be repeatable and linear in its cotangent. Its result must not depend on how arrays lie in
memory, or on which other gradients are asked for. These checks compare the backward with itself,
so they need no finite differences, and they look only for gross errors.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unified_api.gradients.checker.engines.interface import BrokenContract, NotDifferentiable
from unified_api.gradients.checker.engines.memory_layouts import FILLER, LAYOUTS, copy_like
from unified_api.gradients.checker.engines.precision import Array, largest, widen
from unified_api.gradients.checker.engines.subject_under_test import Subject
from unified_api.gradients.checker.judge.claimed import CheckedPullback
from unified_api.gradients.checker.judge.point import GROSS_ERROR, Point
from unified_api.gradients.checker.judge.values import check_differentiated_values, matches_outputs
from unified_api.gradients.checker.measure.leaves import CheckedLeaf
from unified_api.gradients.checker.measure.outputs import random_like
from unified_api.gradients.checker.report import Finding

_HUGE_COTANGENT = 2.0**40  # beyond any limit at which code clips a gradient
_REORDERING_ULPS = 16  # units in the last place by which the order of sums can change a result
_MAX_SUBSETS = 8  # how many inputs, and how many outputs, are tried alone; each takes a run of f

_NOT_LINEAR = "the backward is not linear in its cotangent: it is wrong when the cotangent is"


class _Variation(NamedTuple):
    """Another way to ask for a gradient, and the gradients that it should give."""

    label: str
    subject: Subject
    cotangents: Sequence[Array]
    expected: Sequence[Array]


def check_contract(point: Point) -> Iterator[Finding]:
    """Yield a finding for each way in which the backward at `point` breaks the contract."""
    pullback = CheckedPullback(point.subject, point.arrays, point.leaves)
    yield from check_differentiated_values(point, pullback.outputs)
    cotangents = random_like(point.outputs, point.random)
    expected = pullback(cotangents)
    if differing := _differing_leaves(point, expected, pullback(cotangents)):
        problem = "the backward gives another result when it is called again"
        diagnosis = "it is random, or spoils what it saved"
        yield Finding(differing[0].name, problem, diagnosis=diagnosis)
        return
    for check in _check_linearity, _check_cotangent_layouts:
        if finding := check(point, pullback, cotangents, expected):
            yield finding


def check_variations(point: Point) -> Iterator[tuple[str, Finding]]:
    """Ask for the same gradient in other ways, and yield `(description of the way, finding)`.

    The inputs are laid out differently in memory, or only one input or one output takes part.
    """
    subject = point.subject
    cotangents = random_like(point.outputs, point.random)
    pullback = CheckedPullback(subject, point.arrays, point.leaves)
    expected = pullback(cotangents)
    variations = []
    for label, laid_out in other_layouts(point):
        try:
            outputs = laid_out.evaluate(point.arrays)
        except Exception:  # f may refuse a layout
            continue
        if matches_outputs(point, outputs):
            variations.append(_Variation(label, laid_out, cotangents, expected))
        elif not subject.engine.randomness_follows_layout:
            problem = "f returns other values for the same inputs in this layout"
            diagnosis = "the forward ignores strides: it assumes one layout, such as contiguous"
            yield label, Finding("", problem, diagnosis=diagnosis)
            return
    if subject.engine.has_autodiff:  # a plain `vjp` is never told which gradients are wanted
        variations += _subset_variations(point, pullback, cotangents, expected)
    for variation in variations:
        leaves = [leaf for leaf in point.leaves if leaf.position in variation.subject.checked]
        try:
            actual = CheckedPullback(variation.subject, point.arrays, leaves)(variation.cotangents)
        except BrokenContract as error:
            yield variation.label, Finding(error.argument, str(error))
        except NotDifferentiable:
            continue
        else:
            problem = "the gradient changes when it is asked for in this way"
            for leaf in _differing_leaves(point, variation.expected, actual, leaves):
                yield variation.label, Finding(leaf.name, problem)


def other_layouts(point: Point) -> Iterator[tuple[str, Subject]]:
    """Yield a description and the function for each memory layout of the inputs that f can see."""
    if point.subject.engine.has_layouts and any(array.size > 1 for array in point.arrays):
        for layout in LAYOUTS:
            yield f"{layout} inputs", dataclasses.replace(point.subject, layout=layout)


def _subset_variations(
    point: Point, pullback: CheckedPullback, cotangents: Sequence[Array], expected: Sequence[Array]
) -> Iterator[_Variation]:
    """Yield the variations in which one input needs a gradient, or one output has a cotangent."""
    subject = point.subject
    if len(point.leaves) > 1:
        for leaf in point.leaves[:_MAX_SUBSETS]:
            label = f"only {leaf.name} needs a gradient"
            yield _Variation(label, subject.checking_only([leaf.position]), cotangents, expected)
    if len(cotangents) > 1:
        for output, name in enumerate(subject.output_names[:_MAX_SUBSETS]):
            others_zero = [np.zeros_like(each) for each in cotangents]
            others_zero[output] = cotangents[output]
            yield _Variation(
                label=f"only {name} has a cotangent",
                subject=_with_one_output(subject, output),
                cotangents=[cotangents[output]],
                expected=pullback(others_zero),
            )


def _with_one_output(subject: Subject, output: int) -> Subject:
    def function(inputs: Sequence[Any]) -> list[Any]:
        return [subject.function(inputs)[output]]

    return dataclasses.replace(subject, function=function)


def _check_linearity(
    point: Point, pullback: CheckedPullback, cotangents: Sequence[Array], expected: Sequence[Array]
) -> Finding | None:
    """Check the backward with negated, zero and huge cotangents. `expected` is its usual result."""
    negated = pullback(_scaled(cotangents, -1))
    if differing := _differing_leaves(point, expected, [-each for each in negated]):
        leaf = differing[0]
        is_ignored = np.array_equal(negated[leaf.slot], expected[leaf.slot])
        diagnosis = "the cotangent, or its sign, is ignored" if is_ignored else None
        return Finding(leaf.name, f"{_NOT_LINEAR} negated", diagnosis=diagnosis)
    zeros = [0 * each for each in expected]  # NaN where the gradient is not finite, to skip it
    if differing := _differing_leaves(point, zeros, pullback(_scaled(cotangents, 0))):
        return Finding(differing[0].name, f"{_NOT_LINEAR} zero")
    return _check_clipping(point, pullback, cotangents, expected)


def _check_clipping(
    point: Point, pullback: CheckedPullback, cotangents: Sequence[Array], expected: Sequence[Array]
) -> Finding | None:
    """Check that the backward does not clip or normalize a huge cotangent.

    A huge cotangent may fairly overflow, lose digits or be refused. Only a clipped one stops
    mattering, so that doubling it changes the gradient little.
    """
    fourth_root_of_max = 2.0 ** np.floor(np.log2(point.precision.largest) / 4)
    huge = min(_HUGE_COTANGENT, fourth_root_of_max)
    try:
        at_huge = pullback(_scaled(cotangents, huge))
        scaled_back = [
            np.where(np.isfinite(gradient), gradient / np.float32(huge), usual)
            for gradient, usual in zip(at_huge, expected)
        ]
        differing = _differing_leaves(point, expected, scaled_back)
        if not differing:
            return None
        at_double = pullback(_scaled(cotangents, 2 * huge))
    except BrokenContract:
        return None
    for leaf in differing:
        gradient = widen(at_huge[leaf.slot])
        growth = widen(at_double[leaf.slot]) - gradient
        is_saturated = largest(growth) < largest(gradient) / 2
        is_too_small = largest(gradient) < huge * largest(widen(expected[leaf.slot]))
        if is_saturated and is_too_small:
            problem = f"{_NOT_LINEAR} {huge:.0e} times as large"
            return Finding(leaf.name, problem, diagnosis="the cotangent is clipped or normalized")
    return None


def _scaled(arrays: Sequence[Array], factor: float) -> list[Array]:
    return [(widen(array) * factor).astype(array.dtype) for array in arrays]


def _check_cotangent_layouts(
    point: Point, pullback: CheckedPullback, cotangents: Sequence[Array], expected: Sequence[Array]
) -> Finding | None:
    """Check the backward with the cotangents that a later slice, transpose or sum sends back."""
    if all(each.size <= 1 for each in cotangents):
        return None
    layouts = ["strided"]
    if any(each.ndim > 1 for each in cotangents):
        layouts.append("transposed")
    # For each layout: the cotangents in it, and the gradients for contiguous copies of them.
    trials = {name: ([copy_like(x, x, name) for x in cotangents], expected) for name in layouts}
    constants = [_broadcast_constant(each) for each in cotangents]
    trials["broadcast (stride 0)"] = constants, pullback(constants)
    diagnosis = "it assumes a contiguous cotangent"
    for label, (laid_out, if_contiguous) in trials.items():
        problem = f"the backward goes wrong when its cotangent is {label} in memory"
        try:
            actual = pullback(laid_out, keep_layout=True)
        except BrokenContract as error:
            return Finding("", f"{problem}: {error}", diagnosis=diagnosis)
        if differing := _differing_leaves(point, if_contiguous, actual, typical=expected):
            return Finding(differing[0].name, problem, diagnosis=diagnosis)
    return None


def _broadcast_constant(like: Array) -> Array:
    """Return a constant array with strides of 0, and with other values in the memory behind it."""
    memory = np.full(like.size + 1, FILLER, like.dtype)
    memory[0] = FILLER / 4
    return np.lib.stride_tricks.as_strided(memory, like.shape, (0,) * like.ndim)


def _differing_leaves(
    point: Point,
    expected: Sequence[Array],
    actual: Sequence[Array],
    leaves: Sequence[CheckedLeaf] = (),
    typical: Sequence[Array] = (),
) -> list[CheckedLeaf]:
    """Return the inputs whose two gradients differ grossly.

    Args:
        point: Where the gradients were taken.
        expected: A gradient for each checked input. Entries that are not finite are skipped.
        actual: A gradient for each of `leaves`.
        leaves: The inputs to compare. The default is all the checked inputs.
        typical: Gradients that give the scale for a difference, in case `expected` cancels to 0.
    """
    eps = point.precision.eps
    output_size = float(point.f.magnitudes.max(initial=0))
    relative = max(GROSS_ERROR, _REORDERING_ULPS * eps, point.options.tolerance)
    differing = []
    for leaf, gradient in zip(leaves or point.leaves, actual):
        if np.array_equal(expected[leaf.slot], gradient):
            continue
        is_finite = np.isfinite(expected[leaf.slot])
        finite_expected = widen(expected[leaf.slot][is_finite])
        gap = np.abs(finite_expected - widen(gradient[is_finite])).max(initial=0)
        scale = max(largest(finite_expected), largest(widen((typical or expected)[leaf.slot])))
        # A gradient that should be zero is all rounding error, of about this size.
        noise = _REORDERING_ULPS * eps * output_size / leaf.typical_magnitude
        if not gap <= relative * scale + noise + point.precision.underflow:
            differing.append(leaf)
    return differing
