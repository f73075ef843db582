"""How long each large value lives, and so where in one arena it can be put."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, final

from unified_api.core import Kernel, Location, TensorSpec

ALIGNMENT = 64


class KernelCall(NamedTuple):
    """One call of a kernel, and what it does with memory."""

    name: str
    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    multiple: bool
    location: Location | None
    fills: bool = False  # it takes `out`, and otherwise gives new arrays
    views: bool = False  # its outputs are meant to share memory with its inputs
    keeps: bool = False  # it runs a user's code, which may hold on to its inputs
    in_place: bool = False  # its output may overwrite an input of the same layout


@final
class ArenaLayout:
    """A place for each large value that a step can fill and that does not leave the program.

    `offsets` are in an arena of `size` bytes. `unsure` are the steps that read the arena and do not
    say what they do with memory, so that a result of theirs may turn out to be a view of it.
    """

    def __init__(
        self, steps: Sequence[KernelCall], specs: Sequence[TensorSpec], escaping: Collection[int]
    ) -> None:
        self.offsets: dict[int, int] = {}
        self.unsure: set[int] = set()
        self.size = 0
        owners, last_use = self._lifetimes(steps, specs, escaping)
        free: list[tuple[int, int]] = []  # (size, offset)
        held: dict[int, tuple[int, int]] = {}
        for index, step in enumerate(steps if last_use else ()):
            owned = [owners[x] for x in step.inputs if x in owners]
            dying = [x for x in dict.fromkeys([*owned, *step.outputs]) if last_use.get(x) == index]
            for y in (y for y in step.outputs if y in last_use):
                alike = [x for x in dying if step.in_place and x in held and specs[x] is specs[y]]
                donors = [x for x in alike if owned.count(x) == step.inputs.count(x)]
                held[y] = held.pop(donors[0]) if donors else self._take(free, specs[y])
                self.offsets[y] = held[y][1]
            free += [held.pop(x) for x in dying if x in held]

    def _lifetimes(
        self, steps: Sequence[KernelCall], specs: Sequence[TensorSpec], escaping: Collection[int]
    ) -> tuple[dict[int, int], dict[int, int]]:
        """The value that owns each one's memory, and the last step to use each plannable owner."""
        owners: dict[int, int] = {}
        last_use: dict[int, int] = {}
        escaped = list(escaping)
        for index, step in enumerate(steps):
            owned = [owners[x] for x in step.inputs if x in owners]
            last_use.update(dict.fromkeys(owned, index))
            if step.fills:
                for y in step.outputs:
                    if specs[y].large:
                        owners[y], last_use[y] = y, index
            elif owned and step.views:
                owners.update(dict.fromkeys(step.outputs, owned[0]))
            elif owned and step.keeps:
                escaped += step.inputs
            elif owned:
                self.unsure.add(index)
        for x in escaped:
            last_use.pop(owners.get(x, x), None)
        return owners, last_use

    def _take(self, free: list[tuple[int, int]], spec: TensorSpec) -> tuple[int, int]:
        """The smallest free slot that fits, the last freed among equals as it is still in cache."""
        need = -(-(spec.size or 0) * spec.dtype.itemsize // ALIGNMENT) * ALIGNMENT
        fitting = [slot for slot in reversed(free) if need <= slot[0] <= 4 * need]
        if fitting:
            free.remove(slot := min(fitting, key=lambda slot: slot[0]))
            return slot
        self.size += need
        return need, self.size - need


def last_uses(steps: Sequence[KernelCall]) -> dict[int, int]:
    """For each value, the last step to make or read it."""
    return {x: i for i, step in enumerate(steps) for x in (*step.outputs, *step.inputs)}
