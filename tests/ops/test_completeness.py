"""Tests that every op has a kernel, a gradient rule and a row in the table of ops."""

import pytest

import unified_api as ua
from tests.ops.table import all_rows, is_op_function
from unified_api.core import OPS, Layer
from unified_api.core.backend import get_backend
from unified_api.gradients.table import NO_GRADIENT, RULES

ROWS = all_rows()

# These are gone once all shapes are known, which is before any kernel or rule runs.
UNTIL_SPECIALIZED = {"deferred", "deferred_gradient", "deferred_tangent", "ensure_shape", "shape"}
# A tape and `vmap` make these for themselves, and consume them.
NEVER_RUN = {"segment", "any_example", "stand_in", "mapped"}

# Ops that no row can reach. Each is tested with the feature that it serves.
OUTSIDE_THE_TABLE = {
    *("call", "cond", "scan", "while_loop", "fixed_point", "remat"),  # hold programs
    "second_run",  # for `remat`
    *("fail", "guarded", "guarded_effect"),  # made by lowering
    *UNTIL_SPECIALIZED,
    *NEVER_RUN,
    "rewind",  # the backward pass of a `while_loop`
    "mapped_loop",  # a `while_loop` under `vmap`
    *("new_buffer", "save_slot", "load_slot"),  # made by the pass that replaces `rewind`
    "missed",  # stands on a tape for another thread's op
    *("custom_gradient", "custom_op", "custom_vjp"),  # hold a user's code
    "check_fits",  # for `dynamic` arguments
    *("moved", "random_bits"),  # devices and generators
    *("cos_of_turns", "gamma_quantile", "gamma_quantile_slope", "log_ndtr_inverse"),  # draws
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


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_every_primitive_has_a_kernel(backend):
    needed = [op for op in OPS.values() if not (op.definition or op.transparent or op.host)]
    lacking = [op for op in needed if not get_backend(backend).supports(op)]
    from_scipy, never_run = {"erf", "ndtr"}, UNTIL_SPECIALIZED | NEVER_RUN
    assert set(names(lacking)) <= from_scipy | never_run | {"fail"}  # JAX's is a status


def test_every_differentiable_primitive_has_a_rule_or_says_why_not(spy):
    unseen = {op for op in OPS.values() if op not in spy.ran and not (op.error or op.effect)}
    exempt = {OPS[name] for name in (*UNTIL_SPECIALIZED, *NEVER_RUN, "log_results", "guarded")}
    needed = {op for op in spy.differentiable | (unseen - exempt) if op.definition is None}
    assert names(needed - {*RULES, *NO_GRADIENT}) == []


def test_every_op_is_reached_by_a_row(spy):
    assert set(names(set(OPS.values()) - spy.ran)) <= OUTSIDE_THE_TABLE


def test_every_public_op_function_has_a_row():
    """A row's name starts with that of its function."""
    public = {
        name
        for module in (ua, ua.nn, ua.linalg, ua.fft, ua.special)
        for name in module.__all__
        if is_op_function(getattr(module, name))
    }
    assert sorted(public - {row.name.split()[0] for row in ROWS}) == sorted(WITHOUT_A_ROW)
