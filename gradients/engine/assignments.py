"""What both directions of differentiation make of a variable that is assigned under them."""

from typing import Self

from unified_api.core import Cell, Tensor, Tensors
from unified_api.core.attributes import NO_ATTRS
from unified_api.core.layer import Transform
from unified_api.core.tensor import Key, Successor, with_key
from unified_api.ops.markers import identity, reassign

CUT = (
    "a variable was assigned a value that is being differentiated, and then used, but no gradient "
    "flows through an assignment. Use the value itself, or assign ua.stop_gradient(value) if none "
    "should."
)


class Differentiator(Transform):
    """A transform that marks its tensors with keys, and links a variable's reads to its writes.

    A read after the assignment of an owned value descends from a `reassign` op, whose rules raise
    if a derivative would have to pass through it.
    """

    def __init__(self) -> None:
        self._assigned: dict[Cell, Key | None] = {}

    def read(self, variable: Cell) -> Tensor:
        value = self.parent.read(variable)
        if variable in self._assigned:
            return self.execute(identity, (with_key(value, self._assigned[variable]),), NO_ATTRS)[0]
        self._note_read(variable, value)
        return value

    def write(self, variable: Cell, value: Tensor) -> None:
        self.parent.write(variable, value)
        self._note_write(variable, value)

    def declare(self, variable: Cell, value: Tensor) -> None:
        self.parent.declare(variable, value)
        self._note_write(variable, value)

    def _note_read(self, variable: Cell, value: Tensor) -> None:
        """Called for a read that descends from nothing that this layer owns."""

    def _note_write(self, variable: Cell, value: Tensor) -> None:
        self._assigned.pop(variable, None)
        if self.owns(value):
            if type(value) is not Successor:
                (value,) = self.execute(reassign, (value, self.read(variable)), NO_ATTRS)
            self._assigned[variable] = value._key

    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None:
        """Note an op that ran in another thread. `other_threads` calls this and the next three."""

    def _would_miss(self, x: Tensor) -> bool:
        return self.owns(x)

    def _missed_read(self, variable: Cell, value: Tensor) -> None:
        if variable in self._assigned:
            self._missed_op((with_key(value, self._assigned[variable]),), (value,))

    def _missed_write(self, variable: Cell, value: Tensor) -> None:
        if self._would_miss(value):
            assigned = with_key(value, None)
            self._missed_op((value,), (assigned,))
            self._assigned[variable] = assigned._key

    def __enter__(self) -> Self:
        self._assigned.clear()  # they may have been assigned again since it was last open
        return super().__enter__()
