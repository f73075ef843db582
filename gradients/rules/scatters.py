"""The derivatives of the scatters that are not linear: `x.at[i].max`, `.min` and `.multiply`.

Each op combines `updates` into `x` at `indices`, and several updates may have the same index.
"""

from collections.abc import Sequence
from functools import partial

from unified_api.core import Op, Tensor, Tensors, current, dtypes
from unified_api.gradients.cotangents import Cotangents, Masked
from unified_api.gradients.engine.forward import (
    JVP_RULES,
    Tangent,
    jvp_by_transposition,
    program_jvp,
)
from unified_api.gradients.table import define, define_joint
from unified_api.ops.creation import ones, ones_like, zeros_like
from unified_api.ops.elementwise import equal, maximum, multiply, where
from unified_api.ops.indexing.declarations import (
    gather_op,
    scatter_add_op,
    scatter_max_op,
    scatter_min_op,
    scatter_multiply_op,
    scatter_set_op,
)
from unified_api.ops.indexing.reads import small_part_size
from unified_api.ops.manipulation import concat, reshape
from unified_api.ops.repeated_indices import scatter_into_part
from unified_api.ops.scatter_segments import in_same_segment, segment_scan, sort_into_segments
from unified_api.ops.tensor.conversion import cast
from unified_api.tracing.builder import subprogram


@define_joint("scatter_max")
@define_joint("scatter_min")
def _extremum(gs: Tensors, ys: Tensors, xs: Tensors, wanted: Sequence[bool]) -> Cotangents:
    """Share each cotangent evenly among the old element and the updates that equal the result."""
    (g,), (y,), (x, updates, *indices) = gs, ys, xs
    result = gather_op(y, *indices)
    stayed = equal(gather_op(x, *indices), result)
    won = equal(updates, result)
    winners = gather_op(scatter_add_op(zeros_like(x), cast(won, x.dtype), *indices), *indices)
    # The count is 0 where the result is NaN, which nothing equals.
    share = gather_op(g, *indices) / maximum(winners + stayed, 1)
    wants_x, wants_updates, *_ = wanted
    for_x = None
    if wants_x:
        chosen = scatter_set_op(ones(x.shape, dtypes.bool), stayed, *indices)
        for_x = Masked(scatter_set_op(g, where(stayed, share, 0), *indices), chosen)
    for_updates = Masked(where(won, share, 0), won) if wants_updates else None
    return [for_x, for_updates]


def _products_before(values: Tensor, places: Tensor) -> Tensor:
    """Return, for each value, the product of the values before it in its run of equal `places`."""
    products = segment_scan(multiply, values[:-1], places[:-1])
    same = in_same_segment(places[:-1], places[1:], values)
    return concat([ones_like(values[:1]), where(same, products, 1)])


def _multiply_updates(g: Tensor, y: Tensor, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """Return the cotangent of each update: `g` times all the other factors at its index.

    That product is taken as the factors before times the factors after, since dividing fails at 0.
    """
    if not updates.size:
        return zeros_like(updates)
    values, places, order = sort_into_segments(x, updates, indices)
    others = _products_before(values, places) * _products_before(values[::-1], places[::-1])[::-1]
    others = reshape(scatter_set_op(zeros_like(others), others, order), updates.shape)
    return gather_op(g, *indices) * (gather_op(x, *indices) * others)


define("scatter_multiply", lambda g, y, x, *rest: scatter_multiply_op(g, *rest), _multiply_updates)


def _jvp(op: Op, ts: Cotangents, ys: Tensors, xs: Tensors) -> Cotangents:
    """Return the tangent of a scatter. In a graph, a small scatter's JVP touches only its part."""
    x, updates, *_ = xs
    if not current().tracing or not 0 < updates.size <= small_part_size(x.spec):
        return jvp_by_transposition(op, ts, ys, xs, {})
    program = subprogram(lambda *xs: [scatter_into_part(op, *xs)], [x.spec for x in xs])
    _, (tangent,) = program_jvp(program, xs, [Tangent(t) for t in ts])
    return [tangent.value_or_raise()]


for _op in (scatter_max_op, scatter_min_op, scatter_multiply_op):
    JVP_RULES[_op] = partial(_jvp, _op)
