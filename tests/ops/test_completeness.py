"""No op lacks a kernel, a gradient rule or a test, and no public op function lacks a row."""

import inspect

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table import all_rows
from unified_api.backends.jax import kernels as jax_kernels
from unified_api.backends.numpy.kernels import PLANNERS
from unified_api.backends.shared import find_kernel
from unified_api.core import OPS, Layer
from unified_api.gradients.table import JOINT_RULES, NO_GRADIENT, RULES

ROWS = all_rows()

# Each compiler lowers these itself, since their work is that of the programs that they hold.
HOLD_PROGRAMS = {"call", "cond", "scan", "while_loop"}

# These are gone once all shapes are known, which is before any kernel or rule runs.
UNTIL_SPECIALIZED = {"deferred", "deferred_gradient", "ensure_shape", "shape"}

# Ops that no row can reach. Each is tested with the feature that it serves.
OUTSIDE_THE_TABLE = {
    *HOLD_PROGRAMS,
    *UNTIL_SPECIALIZED,
    "unbounded_loop",  # marks a `while_loop`
    *("custom_gradient", "custom_op", "custom_vjp"),  # hold a user's code
    "check_fits",  # for `dynamic` arguments
    *("moved", "random_bits"),  # devices and generators
    *("check_numerics", "dump", "log_results", "print"),  # debugging
}

# Public functions that cannot have a row.
WITHOUT_A_ROW = {
    # The size of the result depends on values, so they cannot be traced.
    *("nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"),
    *("broadcast_shapes", "ensure_shape", "shape"),  # about shapes, not values
    *("can_cast", "finfo", "iinfo", "isdtype", "result_type", "from_dlpack"),  # no arithmetic
    "dropout",  # tested with generators
    "stop_gradient",  # its gradient is meant to differ from its slope
}


class Spy(Layer):
    """Notes each op that runs, and whether it ever took inexact inputs to inexact outputs."""

    def __init__(self):
        self.ran, self.differentiable = set(), set()

    def execute(self, op, inputs, attrs):
        outputs = self.parent.execute(op, inputs, attrs)
        self.ran.add(op)
        if all(any(x.spec.inexact for x in side) for side in (inputs, outputs)):
            self.differentiable.add(op)
        return outputs


def gradient_of(f):
    def gradient(*args):
        y, pullback = ua.vjp(f, *args)
        return pullback(ua.tree.map(ua.ones_like, y))

    return gradient


@pytest.fixture(scope="module")
def spy():
    """What runs for the table's samples, and for their first and second gradients."""
    with ua.ImmediateContext("numpy"), Spy() as spy:
        for row in ROWS:
            f = gradient_of(gradient_of(row.function)) if row.differentiable else row.function
            for sample in row.samples:
                ua.run(f, *sample, mode="numpy-eager")
    return spy


def names(ops):
    return sorted(op.name for op in ops)


def test_every_op_has_a_kernel_on_each_backend():
    for op in OPS.values():
        if not (op.transparent or op.host or op.name in HOLD_PROGRAMS | UNTIL_SPECIALIZED):
            assert op.name in PLANNERS or find_kernel(np, "scipy.special", op, {})
            assert jax_kernels.select(op, {})


def test_every_differentiable_op_has_a_rule_or_says_why_not(spy):
    unseen = {op for op in OPS.values() if op not in spy.ran and not (op.error or op.effect)}
    no_inexact_results = "log_results", "random_bits"
    exempt = {OPS[name] for name in (*UNTIL_SPECIALIZED, *no_inexact_results)}
    needed = spy.differentiable | (unseen - exempt)
    assert names(needed - {*RULES, *JOINT_RULES, *NO_GRADIENT}) == []


def test_every_op_is_reached_by_a_row(spy):
    assert names(set(OPS.values()) - spy.ran) == sorted(OUTSIDE_THE_TABLE)


def test_every_public_op_function_has_a_row():
    """A row's name starts with that of its function."""
    public = {
        name
        for module in (ua, ua.nn, ua.linalg, ua.fft)
        for name in module.__all__
        if inspect.isfunction(f := getattr(module, name))
        and f.__module__.startswith("unified_api.ops.")
    }
    assert sorted(public - {row.name.split()[0] for row in ROWS}) == sorted(WITHOUT_A_ROW)
