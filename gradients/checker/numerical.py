"""`numerical_gradient`: the checker's measurements, without any claim to compare them with."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unified_api.core import trees as structure
from unified_api.core.types import P, Tree
from unified_api.gradients.checker.engines.budget import Budget
from unified_api.gradients.checker.engines.native import NativeCall, NativeEngine
from unified_api.gradients.checker.engines.precision import Array, from_reals, precision_of
from unified_api.gradients.checker.engines.subject import Subject
from unified_api.gradients.checker.judge.procedure import quietly, require_finite
from unified_api.gradients.checker.measure import derivatives as ladder
from unified_api.gradients.checker.measure.directions import Leaf, coordinates
from unified_api.gradients.checker.measure.local_function import Surface, widened
from unified_api.gradients.checker.measure.outputs import Channels
from unified_api.ops.elementwise import real
from unified_api.ops.tensor.conversion import to_tensor
from unified_api.tracing.function.modes import current_mode

_GOAL = 1e-9  # the relative error at which three rungs are enough


def numerical_gradient(f: Callable[P, Tree], argnums: int | Sequence[int] = 0) -> Callable[P, Any]:
    """Like `grad`, but by finite differences, and of the sum of all outputs.

    The steps are chosen as the checker chooses them, at six or more calls of f per entry. At a
    kink the result is the mean of the two slopes. Where f jumps or is infinitely steep it is NaN.

    >>> ua.numerical_gradient(lambda x: x**2)(np.array([1.0, 3.0]))
    Tensor([2., 6.], dtype=float64)
    """

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        budget = Budget()
        with quietly(budget):
            call = NativeCall(NativeEngine(current_mode()), f, args, kwargs)
            inputs = call.inputs(argnums, None)
            if not inputs:
                raise call.nothing_to_check()
            real_parts = lambda values: list(map(real, call(values)))
            subject = Subject(call.engine, real_parts, inputs, call.output_names, budget)
            found = _measure(subject)
        places = list(call.values)
        leaves = {places[position]: to_tensor(array) for position, array in found.items()}
        tree = structure.flatten(args)[1]
        trees = tree.unflatten(leaves.get(place) for place in range(tree.num_leaves))
        return tuple(trees[n] for n in argnums) if isinstance(argnums, Sequence) else trees[argnums]

    return gradient


def _measure(subject: Subject) -> dict[int, Array]:
    """The gradient of each checked input, by position."""
    random = np.random.default_rng(0)
    outputs = subject.evaluate(subject.arrays)
    require_finite(subject.output_names, outputs)
    surface = Surface(subject.evaluate, subject.arrays, outputs, Channels(outputs, None))
    surface = widened(subject, surface, random) or surface
    subject.budget.expect(sum(ladder.GLANCE_CALLS * array.size for array in subject.arrays))
    gradients = {}
    for slot, position in enumerate(subject.checked):
        leaf = Leaf(subject.inputs[position], subject.arrays[position], position, slot)
        slopes = np.zeros(leaf.size)
        if surface.channels.count:
            for entries in ladder.batches(np.arange(leaf.size), surface.channels.count):
                slopes[entries] = _slopes(surface, leaf, entries, random)
        gradients[position] = from_reals(slopes, leaf.array)
    return gradients


def _slopes(surface: Surface, leaf: Leaf, entries: Array, random: np.random.Generator) -> Array:
    lines = coordinates(leaf, entries.tolist())
    goal = max(precision_of(leaf.array.dtype).eps, _GOAL)
    slopes = ladder.glance(surface, lines, random).local
    vague = np.flatnonzero(~(slopes.error.max(axis=1) < goal * np.abs(slopes.value).max(axis=1)))
    if vague.size:
        slopes.put(vague, ladder.climb(surface, [lines[n] for n in vague], random, goal).trend)
    total: Array = np.where(np.isinf(slopes.error), np.nan, slopes.value).sum(axis=1)
    return total
