"""Learning rates as functions of the number of steps that have been taken."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from unified_api.core import Data, Operand, Tensor, current, dtypes
from unified_api.errors import ArgumentError, TracedValueError
from unified_api.ops.conversion import cast, to_tensor
from unified_api.ops.elementwise import cos, maximum, minimum
from unified_api.tracing.nested.custom_op import custom_op

Schedule: TypeAlias = Callable[[Any], Data]


def cosine(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """From `lr` down to `final` along half a cosine, over so many steps. There it stays.

    >>> [ua.optim.cosine(1.0, 4)(step).item() for step in (0, 2, 4, 9)]
    [1.0, 0.5, 0.0, 0.0]
    """
    if not steps > 0:
        raise ArgumentError(f"cosine: steps must be positive, got {steps!r}")
    return functools.partial(_cosine, lr, steps, final)


def warmup(lr: float | Schedule, steps: int) -> Schedule:
    """A linear rise over so many steps, and then a rate, or a schedule from its own start.

    >>> [ua.optim.warmup(1.0, 4)(step).item() for step in range(5)]
    [0.25, 0.5, 0.75, 1.0, 1.0]
    """
    if not steps >= 0:
        raise ArgumentError(f"warmup: steps cannot be negative, got {steps!r}")
    return functools.partial(_warmup, lr, steps)


def rate_at(schedule: Schedule, step: Tensor) -> Tensor:
    """A schedule that is written in ops runs as ops. Any other is given an `int` at each step."""
    with contextlib.suppress(TracedValueError):  # from an `if`, or `math.cos`
        # A plain number may come of a look-up in a set or a dict, where no tensor is ever found.
        if isinstance(rate := schedule(step), Operand):
            return cast(rate, dtypes.float64)
    if not current().tracing:
        return cast(schedule(int(step)), dtypes.float64)
    host = lambda step: np.asarray(schedule(int(step)), np.float64)
    op = custom_op(host, infer=lambda spec: spec.with_dtype(dtypes.float64), name="schedule")
    return to_tensor(op(step))


def _cosine(lr: float, steps: int, final: float, step: Data) -> Tensor:
    progress = minimum(cast(step, dtypes.float64) / steps, 1)
    return final + (lr - final) * (1 + cos(math.pi * progress)) / 2


def _warmup(lr: float | Schedule, steps: int, step: Any) -> Tensor:
    rate = rate_at(lr, maximum(step - steps, 0)) if callable(lr) else lr
    return minimum((cast(step, dtypes.float64) + 1) / max(steps, 1), 1) * rate
