"""Grouping the updates of a scatter by their target, for `x.at[i].max`, `.min` and `.multiply`.

Several updates may have the same target, the place in `x` that they go to. Sorting by target makes
those updates neighbours, and such a run is called a segment. The definitions and gradients of these
scatters then combine the updates within each segment.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from unified_api.core import Tensor
from unified_api.ops.elementwise import where
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.manipulation import reshape
from unified_api.ops.repeated_indices import flat_targets
from unified_api.ops.sorting import argsort_op

Combine: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # associative, such as `multiply`


def sort_into_segments(
    x: Tensor, updates: Tensor, indices: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the updates by their targets. `indices` has a tensor for each leading axis of `x`.

    Returns:
        Three tensors, each with an entry for each update along its first axis. They are the sorted
        updates, their targets as flat indices into the indexed axes of `x`, and the flat positions
        that the updates had before the sort.
    """
    targets = flat_targets(x.shape, indices)
    order = argsort_op(targets, axis=0)
    values = reshape(updates, (len(order), *x.shape[len(indices) :]))
    return gather_op(values, order), gather_op(targets, order), order


def in_same_segment(a: Tensor, b: Tensor, values: Tensor) -> Tensor:
    """Return where two vectors of targets are equal, shaped to broadcast against `values`."""
    return reshape(a == b, a.shape + (1,) * (values.ndim - 1))


def segment_scan(combine: Combine, values: Tensor, targets: Tensor) -> Tensor:
    """Return the running totals of `values` under `combine`, starting afresh at each segment.

    This is a parallel prefix scan, whose work is proportional to the number of values. It combines
    neighbours in pairs and scans the pairs, which gives the totals at the odd positions. The total
    at an even position is then the total before it, combined with one more value.
    """

    def extend(totals: Tensor, targets_of_totals: Tensor, following: slice) -> Tensor:
        """Combine each total with the value that follows it, unless that starts a new segment."""
        same = in_same_segment(targets_of_totals, targets[following], values)
        return where(same, combine(totals, values[following]), values[following])

    if len(values) < 2:
        return values
    pairs = extend(values[:-1:2], targets[:-1:2], slice(1, None, 2))
    odd = segment_scan(combine, pairs, targets[1::2])
    even = extend(odd[: (len(values) - 1) // 2], targets[1:-1:2], slice(2, None, 2))
    return values.at[1::2].set(odd).at[2::2].set(even)
