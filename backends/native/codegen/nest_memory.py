"""Emits the loads, stores and functions of the index in a loop nest, for its current iteration.

A vector is moved whole if its lanes are neighbours in memory, in either direction, or are every
second element. Otherwise it is moved lane by lane.
"""

from collections.abc import Sequence
from typing import TypeAlias, final

from unified_api.backends.native.codegen import interleaving
from unified_api.backends.native.codegen.builder import (
    BYTE,
    INT,
    WORD,
    FunctionBuilder,
    IRType,
    IRValue,
)
from unified_api.backends.native.ir.lazy_arrays import extent
from unified_api.backends.native.ir.loop_nests import (
    Access,
    IndexFormula,
    ScheduledNest,
    Store,
    axis_mask,
)
from unified_api.backends.native.ir.rounding import ceil_div
from unified_api.core import Ints

# The index of a loop. It is a Python integer if the loop is written out.
LoopIndex: TypeAlias = IRValue | int

_MAX_NARROW_INDEX = 1 << 30  # up to here positions are computed in 32 bits, for more lanes
# LLVM's time grows steeply with the number of single lanes that one iteration stores. Beyond the
# first limit the stores are volatile, so that it does not try to merge them. Beyond the second,
# each vector is stored by a loop over its lanes.
_MAX_MERGED_LANE_STORES = 64
_MAX_UNROLLED_LANE_STORES = 512


@final
class NestMemory:
    """Knows where each access of a nest is, given a pointer for each of the nest's operands.

    Attributes:
        lanes: The lanes of the vectors that are being emitted, which are fewer in a loop's tail.
    """

    def __init__(
        self, f: FunctionBuilder, scheduled: ScheduledNest, operands: Sequence[IRValue]
    ) -> None:
        self.lanes = scheduled.lanes
        self._f = f
        self._scheduled = scheduled
        self._operands = operands
        self._all_strides = scheduled.nest.all_strides()
        # `sum(index * strides)` over the open loops, for each prefix of an access's strides.
        self._offsets: dict[Ints, LoopIndex] = {(): 0}
        self._load_parities = interleaving.paired_loads(scheduled.nest)
        self._odd_stores = interleaving.interleaved_pairs(scheduled)
        # For a store of odd elements, the address and the vector of the waiting even ones.
        self._even_elements: dict[Store, tuple[IRValue, IRValue]] = {}
        self._lane_stores = self._count_lane_stores()

    def set_index(self, axis: int, index: LoopIndex) -> None:
        """Move to an iteration of the loop over an axis, whose outer loops are already open."""
        for strides in dict.fromkeys(strides[: axis + 1] for strides in self._all_strides):
            offset = self._offsets[strides[:axis]]
            if index and strides[axis]:
                distance = index * strides[axis]
                offset = offset + distance if offset else distance
            self._offsets[strides] = offset

    def position(self, formula: IndexFormula) -> IRValue:
        """Return a function of the index, in 32 bits if it fits."""
        f = self._f
        offset, strides, limit = formula
        ends = extent(self._scheduled.nest.dims, offset, strides)
        type = INT if max(limit, *map(abs, ends)) <= _MAX_NARROW_INDEX else WORD
        first = self._loop_offset(strides) + offset
        first_lane = first.cast(type) if isinstance(first, IRValue) else f.constant(type, first)
        stride = self._lane_stride(strides)
        if not stride:
            return first_lane
        return first_lane + f.constant_vector(type, [i * stride for i in range(self.lanes)])

    def load(
        self,
        access: Access,
        type: IRType,
        indirect_offset: IRValue | None = None,
        mask: IRValue | None = None,
    ) -> IRValue:
        """Load a vector, or a scalar if all the lanes would be the same."""
        first = self.pointer(access, indirect_offset)
        itemsize = ceil_div(type.bits, 8)
        vector = type.with_lanes(self.lanes)
        stride = self._lane_stride(access.strides)
        is_gathered = indirect_offset is not None and indirect_offset.type.lanes > 1
        if not is_gathered:
            if not stride:
                return first.load_if(mask.any(), type) if mask else first.load(type)
            if stride == itemsize:
                return first.load_if(mask, vector) if mask else first.load(vector)
            if stride == -itemsize and not mask:
                return self._reversed(first.offset((self.lanes - 1) * stride).load(vector))
            if stride == 2 * itemsize and not (mask or indirect_offset):
                parity = self._load_parities.get((access, type))
                return interleaving.load_alternate(first, vector, itemsize, parity)
        pointers = self._lane_pointers(first, stride, indirect_offset)
        if mask:
            return self._f.vector([x.load_if(mask.lane(i), type) for i, x in enumerate(pointers)])
        return self._f.vector([x.load(type) for x in pointers])

    def store(self, store: Store, value: IRValue, indirect_offset: IRValue | None) -> None:
        """Write a value to a store's target. Lanes with no stride are stored side by side."""
        first = self.pointer(store.target, indirect_offset)
        itemsize = store.dtype.itemsize
        stride = self._lane_stride(store.target.strides)
        if stride in (0, itemsize):
            first.store(value)
        elif stride == -itemsize:
            first.offset((self.lanes - 1) * stride).store(self._reversed(value))
        elif store in self._odd_stores:
            self._even_elements[self._odd_stores[store]] = first, value
        elif store in self._even_elements:
            interleaving.store_interleaved(*self._even_elements.pop(store), value, itemsize)
        else:
            self._store_lanes(first, stride, value)

    def _store_lanes(self, first: IRValue, stride: int, vector: IRValue) -> None:
        """Store each lane of a vector separately, `stride` bytes after the lane before it."""
        if (
            vector.type.kind == "b"
        ):  # a lane of bytes is much quicker to extract than a lane of bits
            vector = vector.cast(BYTE)
        if self._lane_stores <= _MAX_UNROLLED_LANE_STORES:
            is_volatile = self._lane_stores > _MAX_MERGED_LANE_STORES
            for lane in range(self.lanes):
                first.offset(lane * stride).store(vector.lane(lane), is_volatile)
            return
        itemsize = vector.type.bits // 8
        spilled = self._f.alloca(self.lanes * itemsize)
        spilled.store(vector)
        with self._f.loop(0, self.lanes) as loop:
            element = spilled.offset(loop.index * itemsize).load(vector.type.with_lanes(1))
            first.offset(loop.index * stride).store(element)

    def pointer(self, access: Access, indirect_offset: IRValue | None) -> IRValue:
        """Return the first lane's address, without any indirect offset that differs by lane."""
        base = self._operands[access.operand].offset(self._loop_offset(access.strides))
        if indirect_offset and indirect_offset.type.lanes == 1:
            base = base.offset(indirect_offset)
        return base.offset(access.offset)

    def _count_lane_stores(self) -> int:
        """Return about how many lanes are stored one by one, in an iteration of the nest."""
        strided = [
            store
            for store in self._scheduled.nest.stores
            if abs(self._lane_stride(store.target.strides)) > store.dtype.itemsize
        ]
        return self.lanes * (len(strided) - 2 * len(self._odd_stores))

    def _lane_pointers(
        self, first: IRValue, stride: int, indirect_offset: IRValue | None
    ) -> list[IRValue]:
        """Return the address of each lane, given what `pointer` returned for the first."""
        pointers = [first.offset(lane * stride) for lane in range(self.lanes)]
        if indirect_offset and indirect_offset.type.lanes > 1:
            return [x.offset(indirect_offset.lane(lane)) for lane, x in enumerate(pointers)]
        return pointers

    def _loop_offset(self, strides: Ints) -> LoopIndex:
        """Return `sum(index * strides)`, which needs only the loops up to the last stride."""
        return self._offsets[strides[: axis_mask(strides).bit_length()]]

    def _lane_stride(self, strides: Ints) -> int:
        """Return the distance between neighbouring lanes, or 0 in scalar code."""
        return strides[self._scheduled.vector_axis] if self.lanes > 1 else 0

    def _reversed(self, vector: IRValue) -> IRValue:
        return vector.shuffle(range(self.lanes)[::-1])
