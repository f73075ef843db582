"""The VJPs of the ops that mark, move or index elements.

Nearly all of these ops are linear, so each formula applies the op's transpose to the cotangent `g`
of the output `y`. A formula of just `g` leaves the work to the backward pass, which sums over
broadcast axes and casts back to the input's dtype.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from unified_api.core import Tensor, Tensors, current
from unified_api.errors import GradientError
from unified_api.gradients.analysis.repeats import may_repeat
from unified_api.gradients.analysis.traits import ARITHMETIC, COPIES, KEEPS_INFINITY, MOVES, SELECTS
from unified_api.gradients.cotangents import Cotangents, selected, unmasked
from unified_api.gradients.engine.assignments import THROUGH_ASSIGNMENT
from unified_api.gradients.engine.forward import JVP_RULES
from unified_api.gradients.sparse_cotangents import SparseCotangent
from unified_api.gradients.table import define, define_joint
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import equal, where
from unified_api.ops.indexing.declarations import gather_op, scatter_set_op, set_slice_op, slice_op
from unified_api.ops.manipulation import moveaxis, reshape, reshape_op, unstack_op
from unified_api.ops.markers import reassign
from unified_api.ops.repeated_indices import last_updates, update_numbers
from unified_api.ops.tensor import devices
from unified_api.ops.tensor.conversion import stack_op
from unified_api.tracing.nested.remat import second_run_op

define("identity", lambda g, y, x: g, traits=KEEPS_INFINITY)
define("stop_gradient", None)
# Under `vmap`, an example that does not take a branch computes on another example's values. So only
# the `active` examples, which do take the branch, get a gradient.
define("stand_in", lambda g, y, x, active: selected(active, g))
define("astype", lambda g, y, x, dtype: g, traits=ARITHMETIC)
# This op returns `new`, a copy of `old` on another device, and the gradient goes back to `old`.
define("moved", None, lambda g, y, new, old, source: devices.to_device(g, source))


def _moved_jvp(ts: Cotangents, ys: Tensors, xs: Tensors, source: object) -> Cotangents:
    _, of_old = ts
    assert of_old is not None  # no derivative passes through the other input
    return [devices.to_device(unmasked(of_old), ys[0].device)]


JVP_RULES[devices.moved_op] = _moved_jvp
JVP_RULES[second_run_op] = lambda ts, ys, xs: ts

define("reshape", lambda g, y, x, shape: reshape_op(g, shape=x.shape), traits=COPIES)
define("permute_dims", lambda g, y, x, axes: moveaxis(g, range(len(axes)), axes), traits=COPIES)
define("broadcast_to", lambda g, y, x, shape: g, traits=MOVES)


@define_joint("reassign", masks=True)
def _reassign(gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool]) -> Cotangents:
    """Pass a variable's cotangent to its old value, and raise if the assigned value needs it."""
    wants_new, _ = wanted
    if wants_new:
        raise GradientError(THROUGH_ASSIGNMENT)
    return [None, gs[0]]


JVP_RULES[reassign] = lambda ts, ys, xs: ts[1:]  # the old value's tangent


@define_joint("concat", traits=COPIES)
def _concat(
    gs: Tensors, ys: Tensors, xs: Tensors, wanted: Sequence[bool], axis: int
) -> list[Tensor | None]:
    leading_axes = tuple((0, n, 1) for n in ys[0].shape[:axis])
    starts = itertools.accumulate([x.shape[axis] for x in xs], initial=0)
    return [
        slice_op(gs[0], window=(*leading_axes, (start, x.shape[axis], 1))) if is_wanted else None
        for x, is_wanted, start in zip(xs, wanted, starts)
    ]


@define_joint("stack", traits=COPIES)
def _stack(gs: Tensors, ys: Tensors, xs: Tensors, wanted: Sequence[bool]) -> Tensors:
    return unstack_op.apply(gs[0])


@define_joint("unstack", traits=MOVES)
def _unstack(
    gs: Sequence[Tensor | None], ys: Tensors, xs: Tensors, wanted: Sequence[bool]
) -> Tensors:
    unused = zeros_like(ys[0])
    return (stack_op(*[unused if g is None else g for g in gs]),)


def _winning_updates(g: Tensor, y: Tensor, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """Return the cotangent of the updates of `scatter_set`, which is 0 for an overwritten one."""
    trailing_axes = x.ndim - len(indices)
    sizes, shape = x.shape[: len(indices)], updates.shape[: updates.ndim - trailing_axes]
    if not may_repeat(sizes, indices, shape):
        return gather_op(g, *indices)
    won = equal(last_updates(sizes, indices, shape), update_numbers(shape))
    won = reshape(won, shape + (1,) * trailing_axes)
    return where(won, gather_op(g, *indices), current().scalar(0, g.dtype))


def _cleared(g: Tensor, y: Tensor, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """Return the cotangent of the first input of `scatter_set`."""
    return scatter_set_op(g, zeros_like(updates, g.dtype), *indices)


define("slice", lambda g, y, x, window: SparseCotangent(g, x, window, indices=()), traits=SELECTS)
define(
    "unslice",
    lambda g, y, x, window, shape: slice_op(g, window=window),
    traits=replace(COPIES, pads=True),
)
define("gather", lambda g, y, x, *indices: SparseCotangent(g, x, (), indices), traits=SELECTS)
define(
    "scatter_add",
    lambda g, *_: g,
    lambda g, y, x, updates, *indices: gather_op(g, *indices),
    traits=COPIES,
)
define(
    "set_slice",
    lambda g, y, x, part, window: set_slice_op(g, zeros_like(part, g.dtype), window=window),
    lambda g, y, x, part, window: slice_op(g, window=window),
    traits=SELECTS,
)
define("scatter_set", _cleared, _winning_updates, traits=SELECTS)
