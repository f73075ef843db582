"""`numerical_gradient`: the checker's finite differences, offered as a gradient of their own.

The user's function f is wrapped as a `Subject`, a function from a list of NumPy arrays to another.
The *checked* inputs in that list are the arrays that `argnums` selects. Each of their entries is
first measured with three step sizes, and then with a full sweep of step sizes if need be.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unified_api.core import trees as structure
from unified_api.core.types import P, Tree
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.own_ops.call import OwnOpsCall
from unified_api.gradients.checker.engines.own_ops.engine import OwnOpsEngine
from unified_api.gradients.checker.engines.precision import Array, from_reals, precision_of
from unified_api.gradients.checker.engines.subject_under_test import Subject
from unified_api.gradients.checker.judge.procedure import quietly, require_finite
from unified_api.gradients.checker.measure.derivatives import (
    QUICK_ESTIMATE_CALLS,
    batches,
    quick_estimate,
    sweep,
)
from unified_api.gradients.checker.measure.directions import coordinate_directions
from unified_api.gradients.checker.measure.leaves import CheckedLeaf
from unified_api.gradients.checker.measure.local_function import LocalFunction, in_double_precision
from unified_api.gradients.checker.measure.outputs import OutputComponents
from unified_api.ops.elementwise import real
from unified_api.ops.tensor.conversion import to_tensor
from unified_api.tracing.function.modes import current_mode

_TARGET_ERROR = 1e-9  # a relative error that three step sizes reach for most functions in float64


def numerical_gradient(f: Callable[P, Tree], argnums: int | Sequence[int] = 0) -> Callable[P, Any]:
    """Return a function that computes the gradient of `f` by finite differences.

    It is like `grad`, except that it differentiates the sum of the real parts of all outputs. The
    step sizes are chosen as the checker chooses them, which takes about six calls of f for each
    entry, and more where f is hard to measure. At a kink the result is the mean of the two
    one-sided derivatives. Where f jumps or is infinitely steep, it is NaN.

    Args:
        f: A function in our ops. Its arguments and results may be nested.
        argnums: The position of the argument to differentiate, or a sequence of positions.

    Returns:
        A function with the arguments of f. It returns a gradient with the structure of that
        argument, or a tuple of gradients if `argnums` is a sequence. It raises `ArgumentError` if
        such an argument has no floating-point or complex array, or if f is not finite.

    Example:
        >>> ua.numerical_gradient(lambda x: x**2)(np.array([1.0, 3.0]))
        Tensor([2., 6.], dtype=float64)
    """

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        budget = Budget()
        with quietly(budget):
            call = OwnOpsCall(OwnOpsEngine(current_mode()), f, args, kwargs)
            inputs = call.inputs(argnums, None)
            if not inputs:
                raise call.nothing_to_check_error()
            real_parts = lambda values: list(map(real, call(values)))
            subject = Subject(call.engine, real_parts, inputs, call.output_names, budget)
            by_position = _measure_gradients(subject)
        # A position is an index among the floating-point leaves of `args`, and a place is an index
        # among all its leaves.
        places = list(call.input_values)
        by_place = {places[position]: to_tensor(array) for position, array in by_position.items()}
        _, tree = structure.flatten(args)
        by_argument = tree.unflatten(by_place.get(place) for place in range(tree.num_leaves))
        if isinstance(argnums, Sequence):
            return tuple(by_argument[argnum] for argnum in argnums)
        return by_argument[argnums]

    return gradient


def _measure_gradients(subject: Subject) -> dict[int, Array]:
    """Return the gradient of each checked input, keyed by its position among all the inputs."""
    random = np.random.default_rng(0)
    outputs = subject.evaluate(subject.arrays)
    require_finite(subject.output_names, outputs)
    components = OutputComponents(outputs, random=None)  # with no random weights, for a plain sum
    f = LocalFunction(subject.evaluate, subject.arrays, outputs, components)
    f = in_double_precision(subject, f, random) or f
    subject.budget.expect(sum(QUICK_ESTIMATE_CALLS * array.size for array in subject.arrays))
    gradients = {}
    for slot, position in enumerate(subject.checked):
        leaf = CheckedLeaf(subject.inputs[position], subject.arrays[position], position, slot)
        partials = np.zeros(leaf.size)
        if components.count:
            for entries in batches(np.arange(leaf.size), components.count):
                partials[entries] = _partial_derivatives(f, leaf, entries, random)
        gradients[position] = from_reals(partials, leaf.array)
    return gradients


def _partial_derivatives(
    f: LocalFunction, leaf: CheckedLeaf, entries: Array, random: np.random.Generator
) -> Array:
    """Return the derivatives of the sum of f's outputs with respect to `entries` of `leaf`."""
    directions = coordinate_directions(leaf, entries.tolist())
    target_error = max(precision_of(leaf.array.dtype).eps, _TARGET_ERROR)
    estimates = quick_estimate(f, directions, random).local
    is_accurate = estimates.error.max(axis=1) < target_error * np.abs(estimates.value).max(axis=1)
    inaccurate = np.flatnonzero(~is_accurate)
    if inaccurate.size:
        remeasured = sweep(f, [directions[index] for index in inaccurate], random, target_error)
        estimates.put(inaccurate, remeasured.trend)
    total: Array = np.where(np.isinf(estimates.error), np.nan, estimates.value).sum(axis=1)
    return total
