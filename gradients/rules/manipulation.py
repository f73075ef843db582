"""Gradients of the ops that rearrange elements: each is the opposite rearrangement."""

import itertools
from collections.abc import Sequence

from unified_api.core import Tensor, Tensors
from unified_api.gradients.table import define, define_joint
from unified_api.ops.conversion import stack_op
from unified_api.ops.creation import zeros_like
from unified_api.ops.indexing import slice_op
from unified_api.ops.manipulation import permute_op, reshape_op, unstack_op

define("reshape", lambda g, y, x, shape: reshape_op(g, shape=x.shape))
define(
    "permute_dims",
    lambda g, y, x, axes: permute_op(g, axes=tuple(map(axes.index, range(len(axes))))),
)
define("broadcast_to", lambda g, y, x, shape: g)


@define_joint("concat")
def _concat(
    gs: Tensors, ys: Tensors, xs: Tensors, wanted: Sequence[bool], axis: int
) -> list[Tensor | None]:
    whole = tuple((0, n, 1) for n in ys[0].shape[:axis])
    starts = itertools.accumulate([x.shape[axis] for x in xs], initial=0)
    return [
        slice_op(gs[0], window=(*whole, (start, x.shape[axis], 1))) if want else None
        for x, want, start in zip(xs, wanted, starts)
    ]


@define_joint("stack")
def _stack(gs: Tensors, ys: Tensors, xs: Tensors, wanted: Sequence[bool]) -> Tensors:
    return unstack_op.apply(gs[0])


@define_joint("unstack")
def _unstack(
    gs: Sequence[Tensor | None], ys: Tensors, xs: Tensors, wanted: Sequence[bool]
) -> Tensors:
    zeros = zeros_like(ys[0])
    return (stack_op(*[zeros if g is None else g for g in gs]),)
