"""The updates of a scatter, sorted so that those of one place are neighbours: a segment."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from unified_api.core import Tensor
from unified_api.ops.elementwise import where
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.manipulation import reshape
from unified_api.ops.sorting import argsort_op

Combine: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def sort_into_segments(
    x: Tensor, updates: Tensor, indices: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The updates along one axis, their flat places in `x`, and the positions that they had."""
    places = indices[0] % x.shape[0]
    for index, size in zip(indices[1:], x.shape[1:]):
        places = places * size + index % size
    places = reshape(places, -1)
    order = argsort_op(places, axis=0)
    values = reshape(updates, (len(order), *x.shape[len(indices) :]))
    return gather_op(values, order), gather_op(places, order), order


def in_same_segment(a: Tensor, b: Tensor, values: Tensor) -> Tensor:
    """Where two vectors of places are equal, shaped to broadcast against the values."""
    return reshape(a == b, a.shape + (1,) * (values.ndim - 1))


def segment_scan(combine: Combine, values: Tensor, places: Tensor) -> Tensor:
    """The running totals within each segment, in work that is proportional to their number.

    The totals at odd positions are those of the pairs, and each even one is a step further.
    """

    def joined(earlier: Tensor, their_places: Tensor, later: slice) -> Tensor:
        same = in_same_segment(their_places, places[later], values)
        return where(same, combine(earlier, values[later]), values[later])

    if len(values) < 2:
        return values
    pairs = joined(values[:-1:2], places[:-1:2], slice(1, None, 2))
    odd = segment_scan(combine, pairs, places[1::2])
    even = joined(odd[: (len(values) - 1) // 2], places[1:-1:2], slice(2, None, 2))
    return values.at[1::2].set(odd).at[2::2].set(even)
