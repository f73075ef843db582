"""The function under test, f, near one point: how its outputs change for a step along a direction.

Every finite difference is taken through a `LocalFunction`. `in_double_precision` gives the same
function in float64, where differences are far more accurate. An ulp is a unit in the last place.

The outputs of f are reduced to a short vector of real *components*, each of which has its own
measured derivative.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import (
    DOUBLE,
    Array,
    Precision,
    coarsest,
    precision_of,
    widen,
)
from unified_api.gradients.checker.engines.subject_under_test import Subject
from unified_api.gradients.checker.measure.directions import Direction
from unified_api.gradients.checker.measure.outputs import (
    OutputComponents,
    concatenated_reals,
    rounding_scale,
)

_BACKWARD_ERROR_ULPS = 4  # rounding inside f is taken to act like moving its inputs this far
_SENSITIVITY_MARGIN = 8  # one random perturbation can happen to change an output very little
_CANCELLATION_ULPS = 16  # what rounding leaves of terms of magnitude 1 that should cancel


class LocalFunction:
    """A function, the point `arrays` around which it is evaluated, and its `outputs` there.

    Args:
        evaluate: The function, from a list of arrays to a list of arrays.
        arrays: The inputs at the point.
        outputs: The outputs at the point.
        components: Reduces the outputs to the short vector of reals that is watched.
        inner: The lowest precision in which f computes internally, as far as is known.

    Attributes:
        precision: The lowest precision among the inputs, the outputs and `inner`.
        output_eps: The relative rounding error of the outputs.
        values: The value of each component at the point.
        magnitudes: The magnitude of each component, before any pooled terms cancel.
        rounding: The absolute error of each component that rounding the outputs alone causes.
    """

    def __init__(
        self,
        evaluate: Callable[[Sequence[Array]], list[Array]],
        arrays: Sequence[Array],
        outputs: Sequence[Array],
        components: OutputComponents,
        inner: Precision = DOUBLE,
    ) -> None:
        self.evaluate = evaluate
        self.arrays = arrays
        self.outputs = outputs
        self.components = components
        self.precision = coarsest([*arrays, *outputs]) | inner
        # The inputs' own dtype adds no noise, since every step is exact in it. So `inner` counts
        # only if it is lower than that.
        self._inner = inner if inner.eps > coarsest(arrays).eps else DOUBLE
        self.output_eps = (coarsest(outputs) | self._inner).eps
        self._output_reals = concatenated_reals(outputs)
        self.values = components.pool(self._output_reals)
        self.magnitudes = components.norms(concatenated_reals([rounding_scale(y) for y in outputs]))
        precisions = [precision_of(output.dtype) | self._inner for output in outputs]
        eps = np.array([each.eps for each in precisions])[components.owners]
        tiny = np.array([each.tiny for each in precisions])[components.owners]
        self.rounding = eps * self.magnitudes / 2 + tiny

    def step_eps(self, direction: Direction) -> float:
        """Return the smallest relative step along `direction` that f can notice."""
        moved = coarsest(self.arrays[part.leaf.position] for part in direction.parts)
        return (moved | self._inner).eps

    def inputs_after(self, direction: Direction, step: float) -> list[Array] | None:
        """Return the inputs after a step, or None if an input that must be positive is not."""
        arrays = list(self.arrays)
        for leaf, support, vector in direction.parts:
            offsets = np.multiply(vector, step, dtype=np.float64)
            arrays[leaf.position] = leaf.shifted(arrays[leaf.position], support, offsets)
            if leaf.stays_positive and not (arrays[leaf.position] > 0).all():
                return None
        return arrays

    def change(self, direction: Direction, step: float) -> Array | float:
        """Return `f(x + step * direction) - f(x)` by component, or NaN outside f's domain."""
        arrays = self.inputs_after(direction, step)
        if arrays is None:
            return np.nan
        try:
            # Subtracting before pooling lets the outputs that do not change cancel exactly.
            changes = concatenated_reals(self.evaluate(arrays)) - self._output_reals
            return self.components.pool(changes)
        except Exception:
            return np.nan

    def sensitivity_to_rounding(self, eps: float, random: np.random.Generator) -> list[Array]:
        """Estimate how far each output may be off if f rounds with the relative error `eps`.

        It calls f once, at inputs a few ulps away. An ill-conditioned f changes a lot there.
        """
        radius = _BACKWARD_ERROR_ULPS * eps
        nearby = [
            np.asarray(x * random.uniform(1 - radius, 1 + radius, x.shape), x.dtype)
            for x in self.arrays
        ]
        pairs = zip(self.evaluate(nearby), self.outputs)
        return [_SENSITIVITY_MARGIN * np.abs(widen(there) - widen(here)) for there, here in pairs]


def in_double_precision(
    subject: Subject, narrow: LocalFunction, random: np.random.Generator
) -> LocalFunction | None:
    """Return a float64 version of `narrow`, which is the function `subject` in its own dtype.

    Returns None if it is in float64 already, or if f refuses float64 or computes something else
    in it. If wider inputs are not enough, the engine is told to override f's own casts as well.
    """
    if narrow.precision.eps <= DOUBLE.eps:
        return None
    engine = subject.engine
    subject = dataclasses.replace(subject, wide=True)
    wide = _try_wide_inputs(subject, narrow, random)
    if wide is None and engine.has_autodiff and not engine.must_override_casts:
        engine.must_override_casts = True
        wide = _try_wide_inputs(subject, narrow, random)
        engine.must_override_casts = wide is not None
    return wide


def _try_wide_inputs(
    subject: Subject, narrow: LocalFunction, random: np.random.Generator
) -> LocalFunction | None:
    """Return f at float64 inputs, if it is more precise there and agrees with `narrow`."""
    eps = narrow.precision.eps
    arrays = [widen(array) for array in narrow.arrays]
    try:
        inner = subject.inner_precision(arrays)
        outputs = subject.evaluate(arrays)
        wide = LocalFunction(subject.evaluate, arrays, outputs, narrow.components, inner)
        if wide.precision.eps >= eps:
            return None  # f casts back down, so smaller steps would gain nothing
        gaps = _max_norms([a - widen(b) for a, b in zip(outputs, narrow.outputs, strict=True)])
        # The narrow f may have lost half of its digits, or more if it is ill-conditioned.
        allowed = 2 * eps**0.5 * _max_norms(outputs) + _CANCELLATION_ULPS * eps
        if not (gaps <= allowed).all():
            allowed += _max_norms(narrow.sensitivity_to_rounding(eps, random))
    except Exception:
        return None
    return wide if (gaps <= allowed).all() and np.isfinite(allowed).all() else None


def _max_norms(arrays: Sequence[Array]) -> Array:
    """Return the largest magnitude among the real numbers of each array."""
    return np.array([np.abs(concatenated_reals([array])).max(initial=0) for array in arrays])
