"""Evaluates f on both sides of a point, at a geometric sequence of step sizes."""

from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.measure.directions import Direction
from unified_api.gradients.checker.measure.local_function import LocalFunction
from unified_api.gradients.checker.measure.richardson import DifferenceTable


class StepSequence:
    """The changes of f along some directions, at step sizes that are added in increasing order.

    Args:
        f: The function, around the point that is checked.
        directions: The directions in which to step.
        skip_if_flat: Whether to save calls by assuming that where a step does not change f,
            smaller steps will not change it either.

    Attributes:
        eps: The smallest relative step that f can notice.
        ratio: The factor from each step size to the next.
        scales: For each direction, the step that would about double the inputs that it moves.
        scales_or_one: `scales` as a column, raised to at least 1. A tiny input often goes into a
            function that varies on a scale of 1, so steps may have to grow that far.
        steps: The step sizes so far, with the axes (step, direction, 1).
        forward: `f(x + step) - f(x)`, with the axes (step, direction, output component).
        backward: `f(x - step) - f(x)`, with the same axes.
    """

    def __init__(
        self, f: LocalFunction, directions: Sequence[Direction], *, skip_if_flat: bool
    ) -> None:
        self.f = f
        self.directions = directions
        self._skip_if_flat = skip_if_flat
        self.eps = max(f.step_eps(direction) for direction in directions)
        # The ratio is about 5.3 in float64, so that some twenty steps lead from `eps` to 1. It is
        # less in narrower dtypes. It is not a round number, so that the steps cannot all be
        # multiples of a period of f.
        self.ratio = 1.3 - np.log2(self.eps) / 12.9
        self.scales = np.array([direction.scale for direction in directions])
        self.scales_or_one = np.maximum(self.scales, 1)[:, None]
        self.steps = np.empty((0, len(directions), 1))
        self.forward = np.empty((0, len(directions), f.components.count))
        self.backward = np.empty_like(self.forward)

    def extend(self, wanted_steps: Array, is_active: Array) -> None:
        """Evaluate f at further step sizes, which have the axes (step, direction).

        Directions for which `is_active` is false cost no calls, and get NaN.
        """
        columns = [
            direction.representable_steps(wanted, self.f.arrays)
            for direction, wanted in zip(self.directions, wanted_steps.T)
        ]
        steps = np.stack(columns, axis=1)
        forward = np.full((*steps.shape, self.f.components.count), np.nan)
        backward = forward.copy()
        for column in np.flatnonzero(is_active).tolist():
            direction = self.directions[column]
            for row in reversed(range(len(steps))):
                step = float(steps[row, column])
                forward[row, column] = self.f.change(direction, step)
                backward[row, column] = self.f.change(direction, -step)
                has_changed = forward[row, column].any() or backward[row, column].any()
                if self._skip_if_flat and not has_changed:
                    forward[:row, column] = 0
                    backward[:row, column] = 0
                    break
        self.steps = np.concatenate([self.steps, steps[..., None]])
        self.forward = np.concatenate([self.forward, forward])
        self.backward = np.concatenate([self.backward, backward])

    def table(self) -> DifferenceTable:
        return DifferenceTable(self.steps, self.forward, self.backward, self.f.output_eps)
