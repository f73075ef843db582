"""The cost model that picks the order of a nest's loops, and the axis to vectorize.

It estimates the cycles of a few candidates, and takes the cheapest. Each value is computed in the
outermost loop that can compute it, so the order decides how often every operation, load and store
runs. The costs below are rough, and serve mainly to rank the candidates.
"""

import collections
import math
from typing import NamedTuple, final

from unified_api.backends.native.ir.lazy_arrays import footprint
from unified_api.backends.native.ir.loop_nests import NO_AXIS, Access, LoopNest, axis_mask
from unified_api.backends.native.ir.operations import CYCLES
from unified_api.backends.native.ir.rounding import ceil_div, floor_power_of_two
from unified_api.core import Ints

# Only this many last axes are tried as the innermost loop and for vectors, to bound compile time.
_TRIED_AXES = 6
_MAX_LANE_BYTES = 8  # complex128, the only wider dtype, is moved one element at a time

_STORE_CYCLES = 1
_SHUFFLED_ACCESS_CYCLES = 1  # to move elements in reverse, or every second element
_REVISIT_CYCLES = 2  # to load a total from memory and combine with it, before storing it again
_ACCUMULATE_CYCLES = 2  # for each term of a reduction, which must wait for the term before it
_SHUFFLE_CYCLES = 2  # for each halving step that reduces the lanes of a vector to one number
_LANE_STORE_CYCLES = 1  # to store a vector of partial totals, one for each lane
_LANE_TOTAL_CYCLES = 3  # for the later nest that combines those partial totals, for each of them
_FORBIDDEN = 2**60  # a cost so high that the candidate is never chosen


class _CachePenalty(NamedTuple):
    """The extra cycles of an access whose stride and whose array both exceed a size in bytes."""

    stride: int
    array: int
    cycles: float


_CACHE_PENALTIES = (  # the first that applies is charged
    _CachePenalty(stride=1024, array=1 << 21, cycles=10),  # defeats prefetching, beyond L2 cache
    _CachePenalty(stride=64, array=1 << 15, cycles=2),  # a new cache line each time, beyond L1
    _CachePenalty(stride=64, array=0, cycles=0.25),  # a new cache line each time, within L1
)


class LoopOrder(NamedTuple):
    """A candidate for a nest's loops, with its estimated cost."""

    cycles: int
    order: Ints  # the nest's axes, outermost first
    vector_axis: int  # an axis of the nest, and not a position in `order`
    lanes: int


def cheapest_loop_order(
    nest: LoopNest, vector_bytes: int, is_final_stage: bool = False
) -> LoopOrder:
    """Return the order of loops and the vector axis that have the lowest estimated cost.

    `is_final_stage` marks a nest that combines the partial totals of an earlier nest. It must
    finish each total in registers, since no later nest would combine partial totals of its own.
    """
    if not nest.dims:
        cycles = sum([CYCLES[x.op] for x in nest.instructions])
        return LoopOrder(cycles, order=(), vector_axis=NO_AXIS, lanes=1)
    axes = range(len(nest.dims))
    tried = axes[::-1][:_TRIED_AXES]
    # Try moving each axis innermost, and then moving all the reduced axes innermost.
    orders = [(*(axis for axis in axes if axis != inner), inner) for inner in tried]
    is_reduced = lambda axis: not all(store.target.strides[axis] for store in nest.stores)
    orders.append(tuple(sorted(axes, key=is_reduced)))

    model = _CostModel(nest, is_final_stage)
    candidates = []
    for vector_axis in tried:
        lanes = vector_lanes(nest, vector_axis, vector_bytes)
        for order in dict.fromkeys(orders):
            cycles = model.cycles(order, vector_axis, lanes)
            candidates.append(LoopOrder(cycles, order, vector_axis, lanes))
    return min(candidates, key=lambda candidate: candidate.cycles)


def vector_lanes(nest: LoopNest, axis: int, vector_bytes: int) -> int:
    """Return how many elements of an axis to compute at a time, at most the axis's length.

    The lanes of the nest's widest float fill one register. Integers count only if there is no
    float, since they are mostly indices and masks.
    """
    sizes = [x.dtype.itemsize for x in nest.instructions]
    if max(sizes) > _MAX_LANE_BYTES:
        return 1
    float_sizes = [x.dtype.itemsize for x in nest.instructions if x.dtype.kind == "f"]
    return min(vector_bytes // max(float_sizes or sizes), floor_power_of_two(nest.dims[axis]))


def trip_counts(dims: Ints, vector_axis: int, lanes: int) -> list[int]:
    """Return the number of iterations of each axis's loop."""
    return [ceil_div(n, lanes) if axis == vector_axis else n for axis, n in enumerate(dims)]


class _AccessPattern(NamedTuple):
    """What the cost of a load or a store depends on."""

    axis_mask: int  # a bit for each axis along which the address varies
    strides: Ints
    itemsize: int
    indirect_mask: int = 0  # a bit for each axis along which an indirect offset varies


@final
class _CostModel:
    """Estimates the cycles of one nest for many candidates.

    It sorts the nest's work once, by the axes along which each piece varies.
    """

    def __init__(self, nest: LoopNest, is_final_stage: bool) -> None:
        self._dims = nest.dims
        self._is_final_stage = is_final_stage
        self._arithmetic = collections.Counter[int]()  # cycles, by axis mask
        self._loads = collections.Counter[_AccessPattern]()
        self._stores = collections.Counter[_AccessPattern]()
        masks = nest.axis_masks()
        for instruction, mask in zip(nest.instructions, masks):
            self._arithmetic[mask] += CYCLES[instruction.op]
            if isinstance(instruction.data, Access):
                offset = instruction.indirect_offset
                load = _AccessPattern(
                    axis_mask=mask,
                    strides=instruction.data.strides,
                    itemsize=instruction.dtype.itemsize,
                    indirect_mask=0 if offset is None else masks[offset],
                )
                self._loads[load] += 1
        for store in nest.stores:
            strides = store.target.strides
            self._stores[_AccessPattern(axis_mask(strides), strides, store.dtype.itemsize)] += 1

    def cycles(self, order: Ints, vector_axis: int, lanes: int) -> int:
        """Estimate the cost of the whole nest for one candidate."""
        trips = trip_counts(self._dims, vector_axis, lanes)
        iterations = math.prod(trips)

        def placement(mask: int) -> tuple[Ints, int]:
            """Return the loops around code that varies along some axes, and how often it runs."""
            depth = len(order)
            while depth and not mask & (1 << order[depth - 1]):
                depth -= 1
            loops = order[:depth]
            return loops, math.prod([trips[axis] for axis in loops])

        # Loop overhead: a cycle for each iteration of the innermost loop, and for each entry to it.
        total = iterations + iterations // trips[order[-1]]
        for mask, cycles in self._arithmetic.items():
            _, runs = placement(mask)
            total += runs * cycles
        for load, count in self._loads.items():
            loops, runs = placement(load.axis_mask)
            total += count * int(runs * self._access_penalty(load, loops, vector_axis, lanes))
        for store, count in self._stores.items():
            loops, runs = placement(store.axis_mask)
            cycles = runs * _STORE_CYCLES
            cycles += int(runs * self._access_penalty(store, loops, vector_axis, lanes))
            if not all(store.strides):
                cycles += iterations * _ACCUMULATE_CYCLES
                cycles += self._reduction_cycles(store.strides, loops, runs, vector_axis, lanes)
            total += count * cycles
        return total

    def _access_penalty(
        self, access: _AccessPattern, loops: Ints, vector_axis: int, lanes: int
    ) -> float:
        """Return the extra cycles of one access inside `loops`, if it is not contiguous."""
        if not loops:
            return 0
        penalty = 0
        if access.axis_mask >> vector_axis & 1:
            is_strided = access.strides[vector_axis] not in (0, access.itemsize)
            is_gathered = access.indirect_mask >> vector_axis & 1
            is_shuffled = access.strides[vector_axis] in (-access.itemsize, 2 * access.itemsize)
            if is_shuffled and not is_gathered:
                penalty = _SHUFFLED_ACCESS_CYCLES
            elif is_strided or is_gathered:
                penalty = lanes  # each lane is moved separately
        stride = abs(access.strides[loops[-1]])
        array_bytes = footprint(self._dims, access.strides) * access.itemsize
        for miss in _CACHE_PENALTIES:
            if stride > miss.stride and array_bytes > miss.array:
                return penalty + miss.cycles
        return penalty

    def _reduction_cycles(
        self, strides: Ints, loops: Ints, runs: int, vector_axis: int, lanes: int
    ) -> int:
        """Return the cost of merging a reduction's totals, which are stored `runs` times."""
        cycles = 0
        revisits_target = not all(strides[axis] for axis in loops)
        if revisits_target:
            cycles += _FORBIDDEN if self._is_final_stage else 0
            cycles += runs * _REVISIT_CYCLES
        if strides[vector_axis]:
            return cycles  # each lane has a result of its own
        if vector_axis in loops:
            partial_totals = footprint(self._dims, strides) * lanes
            return cycles + runs * _LANE_STORE_CYCLES + partial_totals * _LANE_TOTAL_CYCLES
        return cycles + runs * _SHUFFLE_CYCLES * lanes.bit_length()
