"""Emits shuffles that interleave lanes, which is far quicker than moving each lane through memory.

They load and store every second element, as the parts of a complex array need, and they transpose.
"""

from unified_api.backends.native.codegen.builder import IRType, IRValue, type_of
from unified_api.backends.native.ir.loop_nests import Access, LoopNest, ScheduledNest, Store
from unified_api.core import DType

_CHUNK_BYTES = 16  # x86 shuffles quickly only within such a chunk of a register


def paired_loads(nest: LoopNest) -> dict[tuple[Access, IRType], int]:
    """Find the plain loads of neighbouring elements. Map the first to 0, and the second to 1."""
    loads = [(x.data, x.dtype) for x in nest.instructions if x.op == "load" and not x.arguments]
    present = set(loads)
    parities = {}
    for access, dtype in loads:
        assert isinstance(access, Access)
        following = access._replace(offset=access.offset + dtype.itemsize)
        if (following, dtype) in present and (access, type_of(dtype)) not in parities:
            parities[access, type_of(dtype)] = 0
            parities[following, type_of(dtype)] = 1
    return parities


def load_alternate(pointer: IRValue, type: IRType, itemsize: int, parity: int | None) -> IRValue:
    """Load a vector from every second element, starting at `pointer`.

    With a `parity` from `paired_loads`, both loads of the pair read the same memory, which LLVM
    then reads once. With `None`, nothing beyond the last wanted element may be read.
    """
    width = min(type.lanes, _CHUNK_BYTES // itemsize)
    # The wanted elements of each chunk of the result come from two chunks of memory. These are the
    # starts of the first such pair, in elements from `pointer`.
    first_start = -(parity or 0)
    second_start = width - 1 if parity is None else width - parity

    def alternate_chunks(start: int) -> IRValue:
        """Load every second chunk from element `start` on, and join them into one vector."""
        starts = range(start, start + 2 * type.lanes, 2 * width)
        chunks = [pointer.offset(i * itemsize).load(type.with_lanes(width)) for i in starts]
        while len(chunks) > 1:
            both = range(2 * chunks[0].type.lanes)
            chunks = [a.shuffle(both, b) for a, b in zip(chunks[::2], chunks[1::2])]
        return chunks[0]

    lanes = []
    for chunk in range(0, type.lanes, width):
        lanes += [chunk + i - first_start for i in range(0, width, 2)]
        lanes += [type.lanes + chunk + i - second_start for i in range(width, 2 * width, 2)]
    return alternate_chunks(first_start).shuffle(lanes, alternate_chunks(second_start))


def store_interleaved(pointer: IRValue, even: IRValue, odd: IRValue, itemsize: int) -> None:
    """Store the lanes of two vectors alternately, a chunk at a time."""
    lanes = even.type.lanes
    width = min(lanes, _CHUNK_BYTES // itemsize)
    chunk_starts = range(0, lanes, width)
    for half in (0, width // 2):
        taken = [start + half + i for start in chunk_starts for i in range(width // 2)]
        mixed = even.shuffle([lane + shift for lane in taken for shift in (0, lanes)], odd)
        for start in chunk_starts:
            chunk = mixed.shuffle(range(start, start + width))
            pointer.offset(2 * (start + half) * itemsize).store(chunk)


def interleaved_pairs(scheduled: ScheduledNest) -> dict[Store, Store]:
    """Map each store of the even elements of a vector to a later store of its odd elements."""
    if scheduled.lanes == 1:
        return {}
    pairs = {}
    by_next_element: dict[tuple[Access, DType], Store] = {}
    for store in scheduled.nest.stores:
        target, itemsize = store.target, store.dtype.itemsize
        is_assignment = not store.combine and store.indirect_offset is None
        if not is_assignment or target.strides[scheduled.vector_axis] != 2 * itemsize:
            continue
        even = by_next_element.pop((target, store.dtype), None)
        if even:
            pairs[even] = store
        else:
            by_next_element[target._replace(offset=target.offset + itemsize), store.dtype] = store
    return pairs


def transposed_square(rows: list[IRValue]) -> list[IRValue]:
    """Transpose a square of vectors, by swapping the off-diagonal blocks of side 1, 2, 4, ..."""
    rows = list(rows)
    size = len(rows)
    side = 1
    while side < size:
        upper_lanes = [size + j - side if j & side else j for j in range(size)]
        lower_lanes = [j + side for j in upper_lanes]
        for i in range(size):
            if not i & side:
                upper, lower = rows[i], rows[i + side]
                rows[i] = upper.shuffle(upper_lanes, lower)
                rows[i + side] = upper.shuffle(lower_lanes, lower)
        side *= 2
    return rows
