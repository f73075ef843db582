"""Liveness analysis over a list of kernel calls, and the memory plan that follows from it.

An *arena* is one block of memory that holds all the large temporaries of a program. Two values can
have the same place in it if the first is last used before the second is computed.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, final

from unified_api.core import Kernel, Location, TensorSpec

ALIGNMENT = 64  # the bytes in a cache line
_MAX_OVERSIZE = 4  # a free slot over this many times a value's size would be wasted on that value


class KernelCall(NamedTuple):
    """One call of a kernel in a compiled program, and what the kernel does with memory.

    Attributes:
        name: The op's name, for tracebacks and for passes that look for certain ops.
        kernel: The function to call.
        inputs, outputs: The numbers of the values in the program.
        multiple: Whether the kernel returns a sequence of arrays, and not one array.
        location: The line of user code that made the op.
        takes_out: Whether the kernel writes into `out` if given, and otherwise makes new arrays.
        is_ufunc: Whether `out` may also be an input of the same shape and dtype.
        returns_views: Whether the outputs are meant to share memory with the inputs.
        may_keep_inputs: Whether the kernel runs a user's code, which may hold on to its inputs.
    """

    name: str
    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    multiple: bool
    location: Location | None
    takes_out: bool = False
    is_ufunc: bool = False
    returns_views: bool = False
    may_keep_inputs: bool = False


class _ArenaSlot(NamedTuple):
    """A range of bytes in the arena."""

    size: int
    offset: int


@final
class ArenaLayout:
    """Gives a place in an arena to each large temporary whose kernel takes `out`.

    Args:
        calls: The program's kernel calls, in order.
        specs: The spec of each value.
        escaping: The values that outlive a run of the program, and so cannot be in the arena.

    Attributes:
        size: The size of the arena, in bytes.
        offsets: Where each planned value starts in the arena.
        may_alias: The indices of the calls that read the arena and do not say what they do with
            memory. A result of such a call may be a view of the arena, and must then be copied.
    """

    def __init__(
        self, calls: Sequence[KernelCall], specs: Sequence[TensorSpec], escaping: Collection[int]
    ) -> None:
        self.size = 0
        self.offsets: dict[int, int] = {}
        self.may_alias: set[int] = set()
        self._specs = specs
        self._bases: dict[int, int] = {}  # for each value, the value whose memory it is or views
        self._last_use: dict[int, int] = {}  # for each value to plan, the last call that needs it
        self._find_lifetimes(calls, escaping)
        if self._last_use:
            self._assign_slots(calls)

    def _bases_read_by(self, call: KernelCall) -> list[int]:
        """Return the candidates for the arena that a call reads, directly or through views."""
        return [self._bases[x] for x in call.inputs if x in self._bases]

    def _find_lifetimes(self, calls: Sequence[KernelCall], escaping: Collection[int]) -> None:
        """Find the values to plan. Each lives until the last use of itself or of a view of it."""
        escaped = list(escaping)
        for index, call in enumerate(calls):
            bases = self._bases_read_by(call)
            self._last_use.update(dict.fromkeys(bases, index))
            if call.takes_out:
                for y in call.outputs:
                    if self._specs[y].large:
                        self._bases[y] = y
                        self._last_use[y] = index
            elif bases and call.returns_views:
                self._bases.update(dict.fromkeys(call.outputs, bases[0]))
            elif bases and call.may_keep_inputs:
                escaped += call.inputs
            elif bases:
                self.may_alias.add(index)
        for x in escaped:
            self._last_use.pop(self._bases.get(x, x), None)

    def _assign_slots(self, calls: Sequence[KernelCall]) -> None:
        """Give each value a slot when it is computed, and free the slot after its last use."""
        specs, last_use = self._specs, self._last_use
        free: list[_ArenaSlot] = []
        occupied: dict[int, _ArenaSlot] = {}
        for index, call in enumerate(calls):
            bases = self._bases_read_by(call)
            dying = [x for x in dict.fromkeys([*bases, *call.outputs]) if last_use.get(x) == index]
            for y in call.outputs:
                if y not in last_use:
                    continue
                # A ufunc may overwrite a dying input, unless it also reads a view of that input.
                candidates = dying if call.is_ufunc else []
                fitting = [x for x in candidates if x in occupied and specs[x] is specs[y]]
                donors = [x for x in fitting if bases.count(x) == call.inputs.count(x)]
                if donors:
                    occupied[y] = occupied.pop(donors[0])
                else:
                    occupied[y] = self._allocate(free, specs[y])
                self.offsets[y] = occupied[y].offset
            free += [occupied.pop(x) for x in dying if x in occupied]

    def _allocate(self, free: list[_ArenaSlot], spec: TensorSpec) -> _ArenaSlot:
        """Take the smallest free slot that fits a value, or else grow the arena."""
        value_bytes = (spec.size or 0) * spec.dtype.itemsize
        needed = (value_bytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        # Among equal slots, the last to be freed comes first, since it may still be in the cache.
        fitting = [slot for slot in reversed(free) if needed <= slot.size <= _MAX_OVERSIZE * needed]
        if fitting:
            slot = min(fitting, key=lambda slot: slot.size)
            free.remove(slot)
        else:
            slot = _ArenaSlot(size=needed, offset=self.size)
            self.size += needed
        return slot


def last_uses(calls: Sequence[KernelCall]) -> dict[int, int]:
    """Return, for each value, the index of the last call that computes or reads it."""
    return {x: index for index, call in enumerate(calls) for x in (*call.outputs, *call.inputs)}
