"""Learning-rate schedules, and how an optimizer evaluates one.

A schedule is any function of the number of steps taken so far. That number is a tensor, so that a
compiled training step traces once. Yet a schedule must give the rate that it would for a Python
`int`. So the schedule is first tried on a `SymbolicStep`, a tensor that raises wherever its
arithmetic could differ from Python's. If that fails, the schedule runs *on the host*: it is called
in Python with an `int` at every step, from inside the graph if there is one.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from unified_api.core import Data, DType, ImmediateContext, Operand, Tensor, current, dtypes
from unified_api.errors import ArgumentError, NumericsError, TracedValueError
from unified_api.modules.symbolic_step import NeedsPythonInt, SymbolicStep
from unified_api.ops.elementwise import cos, isfinite, maximum, minimum
from unified_api.ops.markers import require
from unified_api.ops.tensor.conversion import cast, to_tensor
from unified_api.ops.variable import Variable
from unified_api.tracing.nested.custom_op import custom_op

Schedule: TypeAlias = Callable[[Any], Data]

# The ways in which a schedule that needs a Python `int` fails on a `SymbolicStep`.
_FAILURES_WITHOUT_INT = (
    TracedValueError,  # from an `if`, or from `math.cos`
    NeedsPythonInt,  # from `2**step`
    TypeError,  # from `divmod`
    AttributeError,  # from `step.bit_length()`
)


def cosine(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """Return a schedule that falls along half a cosine wave, and then stays at its final rate.

    Args:
        lr: The rate at step 0.
        steps: The step at which the rate reaches `final`.
        final: The rate from then on.

    Returns:
        A function from the step to the rate, to pass to an optimizer as `lr`.

    Raises:
        ArgumentError: `steps` is not positive.

    Example:
        >>> [ua.optim.cosine(1.0, 4)(step).item() for step in (0, 2, 4, 9)]
        [1.0, 0.5, 0.0, 0.0]
    """
    if not steps > 0:
        raise ArgumentError(f"cosine: steps must be positive, got {steps!r}")
    return functools.partial(_cosine, lr, steps, final)


def warmup(lr: float | Schedule, steps: int) -> Schedule:
    """Return a schedule that rises linearly to a rate, or to the start of another schedule.

    Args:
        lr: The rate after the warm-up, or a schedule, which counts its own steps from there.
        steps: The length of the warm-up. The first step has `1 / steps` of the full rate.

    Returns:
        A function from the step to the rate, to pass to an optimizer as `lr`.

    Raises:
        ArgumentError: `steps` is negative.

    Example:
        >>> [ua.optim.warmup(1.0, 4)(step).item() for step in range(5)]
        [0.25, 0.5, 0.75, 1.0, 1.0]
    """
    if not steps >= 0:
        raise ArgumentError(f"warmup: steps cannot be negative, got {steps!r}")
    return functools.partial(_warmup, lr, steps)


def following(variable: Variable) -> Schedule:
    """Return a schedule whose rate is always the variable's current value."""
    return functools.partial(_value_of, variable)


def rate_at(schedule: Schedule, step: Tensor, dtype: DType = dtypes.float64) -> Tensor:
    """Return the schedule's rate at a step, in `dtype`.

    Schedules compute in float64. Any other `dtype` means that the device lacks float64, so the
    schedule then runs on the host.
    """
    if dtype is dtypes.float64:
        with contextlib.suppress(*_FAILURES_WITHOUT_INT):
            rate = schedule(SymbolicStep(step))
            if isinstance(rate, Operand):
                return _checked_finite(schedule, cast(rate, dtype))
    on_host = functools.partial(_rate_on_host, schedule, dtype)
    if not current().tracing:
        return _checked_finite(schedule, cast(on_host(step), dtype))
    op = custom_op(on_host, infer=lambda spec: spec.with_dtype(dtype), name="schedule")
    return _checked_finite(schedule, to_tensor(op(step)))


def _rate_on_host(schedule: Schedule, dtype: DType, step: Any) -> np.ndarray:
    """Call the schedule with a Python `int`."""
    count = int(step)
    context = contextlib.nullcontext() if dtype is dtypes.float64 else ImmediateContext("numpy")
    with context:
        try:
            rate = schedule(count)
        except AttributeError:  # the schedule calls a tensor's method, such as `astype`
            rate = schedule(to_tensor(count))
        return np.asarray(rate, dtype)


def _checked_finite(schedule: Schedule, rate: Tensor) -> Tensor:
    """Return the rate, after checking that it is finite if the schedule is the user's own.

    Our own schedules go unchecked, since a check makes the caller wait for the graph to finish.
    """
    if getattr(schedule, "func", None) not in (_cosine, _warmup, _value_of):
        require(isfinite(rate), NumericsError, "the schedule's learning rate is not finite")
    return rate


# Schedules are partials of the functions below, and not closures, so that they can be pickled.


def _cosine(lr: float, steps: int, final: float, step: Data) -> Tensor:
    progress = minimum(cast(step, dtypes.float64) / steps, 1)
    return final + (lr - final) * (1 + cos(math.pi * progress)) / 2


def _warmup(lr: float | Schedule, steps: int, step: Any) -> Tensor:
    full_rate = rate_at(lr, maximum(step - steps, 0)) if callable(lr) else lr
    progress = minimum((cast(step, dtypes.float64) + 1) / max(steps, 1), 1)
    return progress * full_rate


def _value_of(variable: Variable, step: Any) -> Tensor:
    return variable.value
