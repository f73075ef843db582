"""Learning rates as functions of the number of steps that have been taken."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from unified_api.core import Data, DType, ImmediateContext, Operand, Tensor, current, dtypes
from unified_api.errors import ArgumentError, NumericsError, TracedValueError
from unified_api.modules.symbolic_step import NeedsPython, Step
from unified_api.ops.elementwise import cos, isfinite, maximum, minimum
from unified_api.ops.markers import require
from unified_api.ops.tensor.conversion import cast, to_tensor
from unified_api.ops.variable import Variable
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


def value_of(variable: Variable, step: Any) -> Tensor:
    """The schedule that follows a variable."""
    return variable.value


def rate_at(schedule: Schedule, step: Tensor, dtype: DType = dtypes.float64) -> Tensor:
    """A schedule runs as ops where those give what Python would. Otherwise it is given an `int`.

    Either way it computes in float64, so for a rate of another `dtype` it runs on the host.
    """
    if dtype is dtypes.float64:
        # These come of an `if` or `math.cos`, of `2**step`, of `divmod`, and of `bit_length`.
        with contextlib.suppress(TracedValueError, NeedsPython, TypeError, AttributeError):
            if isinstance(rate := schedule(Step(step)), Operand):
                return _checked(schedule, cast(rate, dtype))
    if not current().tracing:
        return _checked(schedule, cast(_in_python(schedule, dtype, step), dtype))
    host = functools.partial(_in_python, schedule, dtype)
    op = custom_op(host, infer=lambda spec: spec.with_dtype(dtype), name="schedule")
    return _checked(schedule, to_tensor(op(step)))


def _in_python(schedule: Schedule, dtype: DType, step: Any) -> np.ndarray:
    count = int(step)
    with contextlib.nullcontext() if dtype is dtypes.float64 else ImmediateContext("numpy"):
        try:
            rate = schedule(count)
        except AttributeError:  # it calls a tensor's method, such as `astype`
            rate = schedule(to_tensor(count))
        return np.asarray(rate, dtype)


def _checked(schedule: Schedule, rate: Tensor) -> Tensor:
    """A graph with a check has to be waited for, so our own schedules have none."""
    if getattr(schedule, "func", None) not in (_cosine, _warmup, value_of):
        require(isfinite(rate), NumericsError, "the schedule's learning rate is not finite")
    return rate


def _cosine(lr: float, steps: int, final: float, step: Data) -> Tensor:
    progress = minimum(cast(step, dtypes.float64) / steps, 1)
    return final + (lr - final) * (1 + cos(math.pi * progress)) / 2


def _warmup(lr: float | Schedule, steps: int, step: Any) -> Tensor:
    rate = rate_at(lr, maximum(step - steps, 0)) if callable(lr) else lr
    return minimum((cast(step, dtypes.float64) + 1) / max(steps, 1), 1) * rate
