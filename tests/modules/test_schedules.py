"""Tests that a schedule gives what it would for a Python `int`, and compiles where that is safe."""

import math

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import NumericsError


def rates(schedule, steps):
    """The rate that a compiled step applies at each of the steps."""
    w = ua.Variable(0.0)
    optimizer = ua.optim.SGD(w, schedule)
    run = ua.function(lambda: optimizer.step(-1.0))
    found = []
    for step in steps:
        w.assign(0.0)
        optimizer.steps.assign(step)
        run()
        found.append(w.item())
    assert run.trace_count <= 1
    return found


PYTHON = [
    "0.1 / 2 ** (step // 10)",
    "0.1 / 3 ** min(step // 10, 80)",
    "0.1 / (1 << step // 10)",
    "10 ** -(step // 300)",
    "1 / (1 + step**8)",
    "1 / (1 + step * step * step * step * step * step * step)",
    "1 / (1 + step * 10**17)",
    "(step + 10**30) / 10**31",
    "(step + 1) ** -1",
    "0.1 ** ((step >= 30) + (step >= 600))",
    "1.0 - (step > 5) - (step > 650)",
    "{0: 1.0, 64: 0.5}.get(step // 10, 0.1) / (1 + step)",
    "0.5 ** divmod(step, 100)[0]",
    "1 / (1 + step.bit_length())",
]
OPS = [
    "0.1 / (1 + step)",
    "0.1 * 0.5 ** (step // 100) * (step % 7 + 1)",
    "0.1 / 2.0 ** (step // 10)",
    "1 - 3 * step / 10_000",
    "0.1 ** sum(step >= x for x in (30, 600))",
    "0.1 ** (step >= np.array([30, 600])).sum()",
    "ua.where((step > 5) & (step < 650), 0.5, 0.1)",
]


@pytest.mark.parametrize("formula", PYTHON + OPS)
def test_a_schedule_gives_what_python_does(formula, ua_mode):
    schedule, steps = eval(f"lambda step: {formula}"), [0, 31, 630, 640, 700]
    expected = [float(schedule(step)) for step in steps]
    np.testing.assert_allclose(rates(schedule, steps), expected, rtol=1e-12)


def test_the_same_holds_after_a_warmup(ua_mode):
    schedule = ua.optim.warmup(lambda step: 0.1 / 2 ** (step // 10), 10)
    np.testing.assert_allclose(rates(schedule, [4, 650]), [0.05, 0.1 / 2**64], rtol=1e-12)


@pytest.mark.parametrize("formula", OPS)
def test_plain_arithmetic_stays_in_the_graph(formula):
    optimizer = ua.optim.SGD(ua.Variable(0.0), eval(f"lambda step: {formula}"))
    graph = ua.function(lambda: optimizer.step(1.0)).trace()
    assert "custom_op" not in [node.op.name for node in graph.nodes]


def test_a_schedule_may_use_a_tensors_methods(ua_mode):
    found = rates(lambda step: 1 / (1 + (step**2).astype(ua.float64)), [0, 3])
    np.testing.assert_allclose(found, [1, 0.1], rtol=1e-12)


@pytest.mark.parametrize("schedule", [lambda step: 0.1 / step, lambda step: math.nan])
def test_a_rate_that_is_not_finite_raises_and_changes_nothing(schedule, ua_mode):
    w = ua.Variable(1.0)
    optimizer = ua.optim.SGD(w, schedule)
    with pytest.raises(NumericsError, match="not finite"):
        ua.function(lambda: optimizer.step(1.0))()
    assert w.item() == 1 and optimizer.steps.item() == 0


def test_a_variable_as_the_rate_is_followed(ua_mode):
    w, rate = ua.Variable(0.0), ua.Variable(1.0)
    optimizer = ua.optim.SGD(w, rate)
    step = ua.function(lambda: optimizer.step(-1.0))
    step()
    rate.assign(0.5)
    step()
    assert w.item() == 1.5 and step.trace_count == ua_mode.traced
